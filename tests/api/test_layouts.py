"""Random layouts in every public function: no shape, stride, alignment or overlap may change a result.

All the arrays of a case are views of one buffer of bytes, so a stray write shows. The values are small
integers, so every method must give what NumPy gives for contiguous copies.
"""

import math
import re
import string
from typing import NamedTuple

import numpy as np
import pytest

import ozaki

SEEDS = range(150)
MOST_AXES = 12
VALUES = (-3, -2, -1, -1, 1, 1, 2, 3, 9, -17)  # The two large ones make rows differ in scale.
GUARD = 64
POISON = 0xFF  # These bytes make a NaN in every floating-point type.


class View(NamedTuple):
    shape: tuple
    dtype: np.dtype
    offset: int
    strides: tuple

    def of(self, buffer):
        if isinstance(buffer, np.ndarray):
            return np.ndarray(self.shape, self.dtype, buffer, self.offset, self.strides)
        import cupy

        return cupy.ndarray(self.shape, self.dtype, buffer.data + self.offset, self.strides)


class Case:
    """Draws the options and the views of one call, makes the call, and checks the buffer after it."""

    def __init__(self, seed, xp, device):
        self.rng, self.xp, self.device = np.random.default_rng(seed), xp, device
        self.inputs, self.end = [], GUARD
        self.dtype = np.dtype(self.pick("ddddDDDfF"))
        self.method = self.pick(["ozaki2"] * 8 + ["native"] * 4 + ["auto"] * 2 + ["ozaki1"])
        self.capped = self.chance(0.45)
        self.roughness = self.pick([0, 0.2, 0.6])  # This is the chance of each misalignment.

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def sizes(self, count, long):
        """Returns sizes, mostly 2 or 3. The last `long` may pass one tile, so that a cap cuts them."""
        sizes = [self.pick([1, 2, 2, 2, 3, 3, 5] if count > 4 else [1, 2, 3, 7, 17]) for _ in range(count)]
        most = 600 if self.capped else 20_000  # The least workspace makes a block of every matrix.
        while math.prod(sizes) > most:
            sizes[np.argmax(sizes)] -= 1
        for axis in range(count - long, count):
            if math.prod(sizes[:-long]) < most / 30 and self.chance(0.6 if self.capped else 0.05):
                sizes[axis] = self.pick([65, 70, 130])
        if self.chance(0.06):
            sizes[self.rng.integers(count)] = 0
        return sizes

    def scalar(self, dtype):
        return self.pick([1, 1, 1, 0, -1, 3, 2 - 1j if dtype.kind == "c" else 0.5])

    def view(self, shape, dtype, broadcasts=False, over=None, fortran=False):
        """Returns a view in new bytes of the buffer, or one that starts in the view `over`."""
        dtype, strides = np.dtype(dtype), [0] * len(shape)
        axes, packed = range(len(shape)), fortran or self.chance(0.25)
        step = dtype.itemsize
        for axis in axes if fortran else self.pick([axes, axes[::-1], self.rng.permutation(len(shape))]):
            if not packed and broadcasts and self.chance(0.1):
                continue
            if not packed and self.chance(0.5 / len(shape) + 0.1):
                step += (
                    self.pick([1, 4, 8]) if self.chance(self.roughness) else self.pick([dtype.itemsize, step])
                )
            strides[axis] = -step if not packed and self.chance(0.2) else step
            step *= max(shape[axis], 1)
            if shape[axis] == 1 and self.chance(0.5):
                strides[axis] = self.pick([0, 3, -8, 40])
        ends = [stride * max(size - 1, 0) for size, stride in zip(shape, strides, strict=True)]
        below, above = -sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + dtype.itemsize
        offset = over.offset if over else self.end + below + -(self.end + below) % 16
        offset += self.pick([1, 4, 8]) if self.chance(self.roughness) else self.pick([0, 0, dtype.itemsize])
        offset += max(below + GUARD - offset + 15, 0) // 16 * 16
        self.end = max(self.end, offset + above + GUARD)
        return View(tuple(shape), dtype, offset, tuple(strides))

    def input(self, shape, dtype=None):
        """Returns a view for an input, of the case's type or now and then of a narrower one."""
        narrower = [each for each in "dfFeib" if np.can_cast(each, self.dtype)]
        dtype = dtype or (self.pick(narrower) if self.chance(0.25) else self.dtype)
        self.inputs.append(self.view(shape, dtype, broadcasts=True))
        return self.inputs[-1]

    def output(self, shape, dtype, fortran=False):
        over = self.pick(self.inputs) if self.chance(0.5) else None
        return self.view(shape, dtype, over=over, fortran=fortran)

    def fill(self, old=None):
        """Fills the view `old` and then the inputs. Returns whether `old` still holds usable values."""
        self.before = np.full(self.end, POISON, np.uint8)
        for view in [old] * bool(old) + self.inputs:
            real, imaginary = self.rng.choice(VALUES, (2, *view.shape))
            view.of(self.before)[...] = real + 1j * imaginary if view.dtype.kind == "c" else real
        self.buffer = self.xp.asarray(self.before.copy())
        with np.errstate(all="ignore"):
            return bool(old) and np.isin([self.values(old).real, self.values(old).imag], (0, *VALUES)).all()

    def values(self, view):
        return view.of(self.before).copy()

    def array(self, view):
        return view and view.of(self.buffer)

    def bytes(self):
        return self.buffer if self.xp is np else self.buffer.get()

    def run(self, function, emulates=True):
        """Returns `function(**options)`. A capped case gives it the least workspace that it accepts."""
        options = {"method": self.method, "device": self.device, "workspace": 0 if self.capped else None}
        for _ in range(12):
            try:
                with ozaki.record() as log:
                    result = function(**options)
                break
            except ValueError as error:
                if not (needed := re.search(r"at least (\d+) bytes", str(error))):
                    raise
                assert int(needed[1]) > options["workspace"]
                assert np.array_equal(self.bytes(), self.before), "a refused call wrote"
                options["workspace"] = int(needed[1])
        else:
            pytest.fail("no workspace is enough")
        assert not self.capped or all(report.workspace <= options["workspace"] for report in log)
        if emulates and self.method != "auto":
            ran = {(report.method, report.device) for report in log if report.batch * math.prod(report.shape)}
            assert ran == {(self.method, self.device)} or (self.method == "native" and not log)
            assert self.method == "native" or not any(each.native_entries * each.shape[2] for each in log)
        return result

    def check(self, result, expected, out=None):
        after = self.bytes().copy()
        if out:
            result, expected = out.of(after).copy(), expected.astype(out.dtype)
            as_bytes = View((*out.shape, out.dtype.itemsize), np.dtype("B"), out.offset, (*out.strides, 1))
            as_bytes.of(after)[...] = as_bytes.of(self.before)
        elif self.xp is not np:
            result = result.get()
        np.testing.assert_array_equal(result, expected, strict=True)
        assert np.array_equal(after, self.before), "bytes outside the output changed"


def matmul_operands(case):
    count = case.pick([0, 0, 1, 2, 3, 7, 8, MOST_AXES - 2])
    *batch, m, n, k = case.sizes(count + 3, long=3)
    # Broadcasts that alternate between the operands keep any two batch axes from merging.
    owners = ["ab"[axis % 2] for axis in range(count)]
    if case.chance(0.5):
        owners = [case.pick(["a", "b", "ab", "ab"]) for _ in batch]
    shapes = [
        [size if name in owner else 1 for size, owner in zip(batch, owners, strict=True)] + matrix
        for name, matrix in (("a", [m, k]), ("b", [k, n]))
    ]
    side = case.pick([0, 1])
    shapes[side] = case.pick([shapes[side]] * 4 + [shapes[side][count // 2 :], [k]])
    return case.input(shapes[0]), case.input(shapes[1], case.dtype)


def matmul(case, prepared=()):
    a, b = matmul_operands(case)
    shape = np.matmul(np.zeros(a.shape), np.zeros(b.shape)).shape
    bias = out = None
    if case.chance(0.35):
        bias = case.input([case.pick([size, size, 1]) for size in shape[case.pick([0, -1, -2]) :]])
    activation = "relu" if case.dtype.kind == "f" and case.chance(0.15) else None
    if case.chance(0.65):
        others = "DF" if case.dtype.kind == "c" else "dfD"
        further = (2,) * (len(shape) >= 2 and case.chance(0.1))
        out = case.output(further + shape, case.pick(others) if case.chance(0.25) else case.dtype)
    case.fill()
    expected = case.values(a) @ case.values(b) + (case.values(bias) if bias else 0)
    expected = np.maximum(expected, 0) if activation else expected

    def call(**options):
        left, right = (
            ozaki.prepare(case.array(view), side, **options) if side in prepared else case.array(view)
            for view, side in ((a, "left"), (b, "right"))
        )
        given = case.array(out)
        result = ozaki.matmul(left, right, given, bias=case.array(bias), activation=activation, **options)
        assert given is None or result is given
        return result

    result = case.run(call, emulates=0 not in a.shape + b.shape)
    case.check(result, np.broadcast_to(expected, out.shape) if out else expected, out)


def prepare(case):
    matmul(case, case.pick([["left"], ["right"], ["left", "right"]]))


def einsum(case):
    # A label's role says which of the two operands and the result have it. One role may have more labels
    # than a kernel takes.
    crowded = case.pick(["abo", "ao", "bo", "ab"])
    roles = [crowded] * case.pick([0, 0, 2, 7, 8]) + ["ab"]
    roles += [case.pick(["abo", "ao", "ao", "bo", "bo", "ab", "a", "b"]) for _ in range(case.pick([1, 2, 3]))]
    labels = string.ascii_letters[: len(roles)]
    sizes = dict(zip(labels, case.sizes(len(roles), long=2), strict=True))
    left, right, output = (
        "".join(case.rng.permutation([x for x, role in zip(labels, roles, strict=True) if name in role]))
        for name in "abo"
    )
    if len(left) < MOST_AXES and sizes[left[0]] < 6 and case.chance(0.15):
        left += left[0]  # A repeated label takes a diagonal.
    a = case.input([sizes[x] for x in left])
    b = case.input([1 if x in left and case.chance(0.05) else sizes[x] for x in right], case.dtype)
    terms, operands = [left, right], [a, b]
    if output and case.chance(0.15):
        terms, operands = [*terms, output[-1]], [*operands, case.input([sizes[output[-1]]])]
    subscripts, alpha, out = f"{','.join(terms)}->{output}", case.scalar(case.dtype), None
    if case.chance(0.65):
        wider = np.promote_types(case.dtype, case.pick("dD"))
        out = case.output([sizes[x] for x in output], wider if case.chance(0.25) else case.dtype)
    beta = case.scalar(case.dtype) if case.fill(out if case.chance(0.6) else None) else 0
    exact = np.zeros([sizes[x] for x in output], complex)
    if exact.size:  # NumPy's einsum can write past an empty result.
        exact += np.einsum(subscripts, *(case.values(view).astype(complex) for view in operands))
    expected = alpha * exact + (beta * case.values(out) if beta else 0)
    expected = expected if (out or case).dtype.kind == "c" else expected.real

    def call(**options):
        arrays = map(case.array, operands)
        return ozaki.einsum(subscripts, *arrays, out=case.array(out), alpha=alpha, beta=beta, **options)

    result = case.run(call, emulates=alpha != 0 and 0 not in sizes.values())
    case.check(result, np.asarray(expected, None if out else case.dtype), out)


def blas(case, name, operands, product, flags, triangle=True):
    """Runs and checks the named BLAS routine. `product` gives the expected product of the operands."""
    shape = product(*(np.zeros(view.shape) for view in operands)).shape
    in_place, c = case.chance(0.5), None
    if in_place:
        c = case.output(shape, case.dtype, fortran=True)
    elif case.chance(0.6):
        c = case.input(shape)
    scalars = np.dtype(float) if name == "zherk" else case.dtype
    alpha, beta = case.scalar(scalars), case.scalar(scalars) if case.fill(c) else 0
    old = case.values(c).astype(case.dtype) if c else np.zeros(shape, case.dtype)
    expected = alpha * product(*(case.values(view).astype(case.dtype) for view in operands))
    expected = expected + beta * old if beta else expected
    multiplies = alpha != 0 and 0 not in sum((view.shape for view in operands), ())
    if name == "zherk" and (multiplies or beta != 1):
        np.fill_diagonal(expected.imag, 0)
    given = case.array(c)

    def call(**options):
        arrays = map(case.array, operands)
        return getattr(ozaki, name)(alpha, *arrays, beta, given, overwrite_c=in_place, **flags, **options)

    result = case.run(call, emulates=multiplies)
    if in_place and c.offset % case.dtype.itemsize == 0:
        assert result is given
    assert in_place or result is not given
    case.check(result, np.where(triangle, expected, old), c if result is given else None)


def transposed(x, flag):
    return (x, x.T, x.T.conj())[flag]


def gemm(case):
    (m, n, k), trans_a, trans_b = case.sizes(3, long=3), case.pick([0, 1, 2]), case.pick([0, 1, 2])
    operands = case.input((k, m) if trans_a else (m, k)), case.input((n, k) if trans_b else (k, n))
    name = {"f": "sgemm", "d": "dgemm", "F": "cgemm", "D": "zgemm"}[case.dtype.char]
    flags = {"trans_a": trans_a, "trans_b": trans_b}
    blas(case, name, operands, lambda a, b: transposed(a, trans_a) @ transposed(b, trans_b), flags)


def rank_k(case):
    name = case.pick(["dsyrk", "zsyrk", "zherk"])
    case.dtype, flag = np.dtype(float if name == "dsyrk" else complex), 2 if name == "zherk" else 1
    (n, k), trans, lower = case.sizes(2, long=2), case.pick([0, flag]), case.pick([0, 1])
    operands, triangle = [case.input((k, n) if trans else (n, k))], np.tri(n, dtype=bool)

    def product(a):
        return transposed(a, flag) @ a if trans else a @ transposed(a, flag)

    blas(case, name, operands, product, {"trans": trans, "lower": lower}, triangle if lower else triangle.T)


def grouped_matmul(case):
    pairs = []
    for _ in range(case.pick([2, 3, 5])):
        m, n, k = case.sizes(3, long=1)
        pairs.append(
            (case.input(case.pick([(m, k)] * 6 + [(k,), (2, m, k)])), case.input((k, n), case.dtype))
        )
    case.fill()
    lefts, rights = ([case.array(view) for view in side] for side in zip(*pairs, strict=True))
    emulates = all(0 not in a.shape + b.shape for a, b in pairs)
    results = case.run(lambda **options: ozaki.grouped_matmul(lefts, rights, **options), emulates)
    for result, (a, b) in zip(results, pairs, strict=True):
        case.check(result, case.values(a) @ case.values(b))


SCENARIOS = [matmul, einsum, gemm, matmul, einsum, rank_k, prepare, matmul, einsum, grouped_matmul]
cases = pytest.mark.parametrize(
    ("scenario", "seed"),
    [(SCENARIOS[seed % len(SCENARIOS)], seed) for seed in SEEDS],
    ids=lambda x: getattr(x, "__name__", x),
)


@cases
def test_views_of_the_devices_own_memory(scenario, seed, xp, device):
    scenario(Case(seed, xp, device))


@pytest.mark.gpu
@cases
def test_views_of_host_memory_multiplied_on_the_gpu(scenario, seed):
    scenario(Case(seed, np, "cuda"))
