"""Each stage is run alone on its reference's inputs, and must give its reference's outputs."""

import numpy as np
import pytest
from gpu_programs import WORKSPACE_LIMIT, layout, present, problem
from oracle import sample

from ozaki.core.context import HOST, Frame
from ozaki.core.job import OPEN, Factor, Levels
from ozaki.core.stack import Address, View, Window
from ozaki.core.steps import (
    Decode,
    Encode,
    Ladder,
    Measure,
    MeasuredSide,
    Multiply,
    Prove,
    Reach,
    Repair,
    Rung,
    Sampling,
    Screen,
    SelectPrecision,
    Votes,
)
from ozaki.cpu import stages as reference
from ozaki.engine import emulation
from ozaki.engine.measuring import Measuring
from ozaki.engine.program import ProgramBuilder, Region
from ozaki.planning import budgets, proof, rows, tiling
from ozaki.planning.screening import FILLS, VOTE
from ozaki.schemes import ozaki1, ozaki2
from ozaki.schemes.scheme import MAGNITUDES, Scaling

pytestmark = pytest.mark.gpu

M, N, K = 70, 300, 200
TYPES = [np.float64, np.complex128, np.float32, np.complex64]


def planes_order(planes):
    """Returns where the GPU keeps each byte that the reference has as plane × matrix × row × column."""
    count, (matrices, height, width) = planes.encoding.planes, planes.window.shape
    plane, matrix, row, column = np.ogrid[:count, :matrices, :height, :width]
    if not planes.encoding.family:  # The proof has one plane of two-byte numbers, in half chunks.
        half = matrix * 2 * -(-width // 128) + column // 64
        return (half * -(-height // 32) * 32 + row) * 64 + 8 * (column % 8 ^ row % 8) + column % 64 // 8
    if planes.plain:
        line = (matrix * count + plane) * -(-height // 32) * 32 + row
        return (line * -(-width // 128) + column // 128) * 128 + 16 * (column % 8) + column % 128 // 8
    chunk = (matrix * count + plane) * -(-width // 128) + column // 128
    return (chunk * -(-height // 32) * 32 + row) * 128 + 16 * (column % 8 ^ row % 8) + column % 128 // 8


def sums_order(scheme, out):
    """Returns where the GPU keeps each sum that the reference has as plane × matrix × row × column."""
    matrices, height, width = out.shape
    plane, matrix, row, c = np.ogrid[: scheme.planes, :matrices, :height, :width]
    square = (matrix * -(-height // 64) + row // 64) * -(-width // 64) + c // 64
    within = c % 64 if scheme.wide else c % 8 * 8 + c % 64 // 8
    return ((square * scheme.planes + plane) * 64 + row % 64) * 64 + within


def reordered(step):
    """Returns the step's input buffers and its output buffers whose order differs between the devices."""

    def sums(at, scheme, out):
        return at, {1: "u1", 4: "f4", 8: "i8"}[scheme.sum_bytes], sums_order(scheme, out)

    def plane(planes):
        return planes.at, np.int8 if planes.encoding.family else np.uint16, planes_order(planes)

    match step:
        case Encode():
            return [], [plane(planes) for _, planes in step.sides]
        case Multiply():
            return [plane(step.left), plane(step.right)], [sums(step.sums, step.scheme, step.block.out)]
        case Decode():
            return [sums(step.sums, step.budget.scheme, step.result.block.out)], []
        case Prove(magnitudes=Address()):
            return [sums(step.magnitudes, MAGNITUDES.scheme, step.block.out)], []
    return [], []


def typed(memory, at, dtype):
    return memory[at.name][at.offset :].view(dtype)


def run_on_reference(step, memory):
    frame = Frame(HOST, {name: array.ctypes.data for name, array in memory.items()}, 0.5 - 3j, 2)
    reference.link(step)(frame)
    return frame


def compare(step, memory):
    """Runs the step on both devices. Returns the memory as the GPU leaves it, in the reference's order."""
    import cupy

    from ozaki.cuda import stages
    from ozaki.cuda.context import GpuContext

    inputs, outputs = reordered(step)
    start = {name: array.copy() for name, array in memory.items()}
    for at, dtype, order in inputs:
        values, target = typed(memory, at, dtype)[: order.size], typed(start, at, dtype)
        target[: (order.max() // 4096 + 1) * 4096] = 0
        target[order.ravel()] = values
    on_gpu = {name: cupy.asarray(array) for name, array in start.items()}
    with (context := GpuContext(0)).entered():
        frame = Frame(context, {name: array.data.ptr for name, array in on_gpu.items()}, 0.5 - 3j, 2)
        next(stages.link([step], present()))(frame)
    found = {name: array.get() for name, array in on_gpu.items()}
    expected = run_on_reference(step, memory)
    for at, dtype, order in outputs:
        computed, wanted = typed(found, at, dtype)[order.ravel()], typed(memory, at, dtype)[: order.size]
        if dtype == "f4":  # Tensor cores round in their own way.
            np.testing.assert_allclose(computed, wanted, rtol=K * proof.SUM_ERROR)
        else:
            np.testing.assert_array_equal(computed, wanted)
    if isinstance(step, SelectPrecision):
        assert frame.selection() == expected.selection()
    return found


def prepare(dtype, budget=None, shifts=None, order="C", special=False, trial=None):
    """Returns the steps of a product such as `zgemm` makes, and memory that holds its operands."""
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    a, b, c = (sample(rng, shape, dtype, phi=2) for shape in ((M, K), (N, K), (M, N)))
    a[0], a[3, 130:], a[4] = 0, 0, np.round(a[4])
    a[5] *= info.smallest_subnormal * 100
    a[6] *= info.smallest_normal
    a[7, 9] = info.max / 2**60
    a[8] *= rng.random(K) < 0.03
    if special:
        a[1, 7], a[2, K - 1], b[200, 0] = np.inf, np.nan, -np.inf
    layouts = [layout(x.shape, dtype, order=order) for x in (a, b, c)]
    product = problem(*layouts[:2], (3, 2), c=layouts[2])
    memory = {
        name: x.ravel(order).view(np.uint8)
        for name, x in zip(("a", "b", "c", "out"), (a, b, c, 0 * c), strict=True)
    }
    job = product.job
    builder = ProgramBuilder(present(), WORKSPACE_LIMIT)
    if shifts is not None:
        memory["shifts"] = shifts.view(np.uint8)
        left, right = (Factor(side.stack, shifts=Address("shifts")) for side in (job.left, job.right))
        job = job._replace(left=left, right=right)
    measuring = Measuring(builder, job, Region("tables", lasting=True))
    budget = budget or BUDGETS["moduli"](job.kinds)
    emulated = emulation.Emulation(builder, measuring.job, product.target, budget, repair=True, repairs=None)
    chosen = emulation.choose_tiling(builder, job, list(emulated.footprints.values()))
    steps = [*measuring.unroll(), *emulated.unroll(chosen)]
    if trial:
        steps[1:] = emulation.proof_steps(builder, measuring.job, trial, LEVELS, Address("tallies"))()
    return steps, memory | {region.name: np.zeros(size, np.uint8) for region, size in builder.sizes.items()}


def alone(kind, steps, memory):
    """Lets the reference run up to the first step of this kind, and compares that one."""
    for step in steps:
        if isinstance(step, kind):
            return compare(step, memory)
        run_on_reference(step, memory)
    raise AssertionError(f"no {kind}")


BUDGETS = {
    "moduli": lambda kinds: ozaki2.split_capacity(15, kinds, (np.inf, np.inf), (np.inf, np.inf)),
    "slices": lambda kinds: ozaki1.triangle(3, kinds),
    "bands": lambda kinds: ozaki2.budget_for_size(*[Scaling(2.0**180, True)] * 2, 2.0**360, K, kinds),
}
LEVELS = Levels(Address("levels"), Window(0, (), range(N), range(M)))
each_budget = pytest.mark.parametrize(
    ("dtype", "name"), [*((dtype, "moduli") for dtype in TYPES), (complex, "slices"), (float, "bands")]
)


def budget_for(dtype, name):
    return BUDGETS[name]((np.dtype(dtype).kind == "c",) * 2)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("balanced", [False, True])
def test_measure(dtype, order, balanced):
    shifts = np.random.default_rng(2).integers(-40, 40, K, np.int32) if balanced else None
    steps, memory = prepare(dtype, shifts=shifts, order=order, special=True)
    np.testing.assert_array_equal(alone(Measure, steps, memory)["tables"], memory["tables"])
    assert memory["tables"].any()


@pytest.mark.parametrize("accuracy", ["entrywise", "normwise", "bits"])
def test_select_precision(accuracy):
    rng = np.random.default_rng(3)
    steps, memory = prepare(float)
    run_on_reference(steps[0], memory)
    rungs = tuple(Rung(0.3**level, 0.2**level, 2.0 * level) for level in range(1, 6))
    sides = tuple(
        MeasuredSide(Address(name), x.panel.rows, 1) for name, x in zip("AB", steps[0].sides, strict=True)
    )
    step = SelectPrecision(sides, Votes(), Address("selection"), True, 2, Ladder(accuracy, (0.5, 2.0), rungs))
    levels = set()
    for _ in range(60):
        summaries = 2 ** rng.uniform(-2, 3, (3, len(rows.Summary._fields)))
        summaries[:, 0], summaries[:, 2] = rng.random(3) < 0.1, 9 * rng.random(3) + 3
        summaries[:, -1] = rng.uniform(0, 1.3, 3)
        memory |= zip(("A", "B", "selection"), summaries.view(np.uint8), strict=True)
        level = compare(step, memory)["selection"].view(np.int64)[0]
        assert level == memory["selection"].view(np.int64)[0]
        levels.add(level)
    assert len(levels) > 2 and -1 in levels


@pytest.mark.parametrize("dtypes", ["dd", "DD", "fD", "Fd"])
@pytest.mark.parametrize(("order", "chunk_step"), [("C", 1), ("F", 3)])
def test_screen(dtypes, order, chunk_step):
    """The rows are plain, graded, wild, whole numbers, or in blocks, so that every kind of vote is cast."""
    rng, k = np.random.default_rng(5), 5000
    a, b = (sample(rng, (2, count, k), dtype, phi=0.5) for count, dtype in zip((M, N), dtypes, strict=True))
    grades = np.logspace(-5, 5, k)
    a[:, :20] *= grades
    b[:, :90] /= grades
    a[:, 20:30], b[:, 200:] = np.round(9 * a[:, 20:30]), sample(rng, (2, N - 200, k), b.dtype, phi=4)
    a[:, 40:] *= abs(np.arange(k) - 100 * np.arange(M - 40)[:, None]) < 20 * np.arange(M - 40)[:, None] + 9
    b = b.mT
    job = problem(*(layout(x.shape, x.dtype, order=order) for x in (a, b))).job
    reaches = tuple(Reach(30.0, 3.0 * 2**fill, 2.0**70) for fill in range(len(FILLS)))
    (block,) = tiling.uncut(job.shape).blocks()
    views = View(job.left.stack, block.left), View(job.right.stack, block.right)
    step = Screen(*views, block, Sampling(128, chunk_step, 100.0, reaches, (0, 0, 0)), Address("votes"))
    memory = {
        "a": a.ravel(order).view(np.uint8),
        "b": b.ravel(order).view(np.uint8),
        "votes": np.zeros(128 * VOTE.itemsize, "B"),
    }
    np.testing.assert_array_equal(compare(step, memory)["votes"], memory["votes"])
    votes = memory["votes"].view(VOTE)
    assert all(0 < votes[name].sum() < 480 for name in ("graded", "hard", "stray"))
    assert len(set(votes["occupied"])) > 4 and len(set(votes["expensive"])) > 4


@each_budget
def test_encode(any_gemm, dtype, name):
    alone(Encode, *prepare(dtype, budget_for(dtype, name)))


@each_budget
def test_multiply(any_gemm, dtype, name):
    alone(Multiply, *prepare(dtype, budget_for(dtype, name)))


@each_budget
def test_decode(dtype, name):
    steps, memory = prepare(dtype, budget_for(dtype, name), special=True)
    np.testing.assert_array_equal(alone(Decode, steps, memory)["out"].view(dtype), memory["out"].view(dtype))
    assert np.count_nonzero(memory["out"].view(dtype)) == (M - 2) * (N - 1)


@pytest.mark.parametrize("kinds", [(False, False), (False, True), (True, True)])
def test_decode_serves_every_number_of_moduli(kinds):
    """The sums are the residues of random integers, up to the scheme's capacity."""
    rng, dtype = np.random.default_rng(6), complex if any(kinds) else float
    steps, memory = prepare(dtype)
    run_on_reference(steps[0], memory)
    decode = next(step for step in steps if isinstance(step, Decode))._replace(sums=Address("residues"))
    for count in range(1, ozaki2.most_moduli(kinds) + 1):
        budget = ozaki2.split_capacity(count, kinds, (np.inf, np.inf), (np.inf, np.inf))
        scheme = budget.scheme
        memory["residues"] = np.zeros(scheme.planes * 320 * 128, np.uint8)
        memory["residues"][: scheme.planes * M * N] = np.tile(random_sums(rng, scheme, 3 * M), N // 3).ravel()
        found = compare(decode._replace(budget=budget), memory)
        np.testing.assert_array_equal(found["out"].view(dtype), memory["out"].view(dtype), f"{count} moduli")


def random_sums(rng, scheme, count):
    """Returns each sum's residues for the products of one with so many random integers."""
    real, imag = rng.integers(-(2**62), 2**62, (2, count)).astype(object) * int(scheme.capacity) >> 62
    forms = ((scheme.left.family[a], scheme.right.family[b]) for each in scheme.sums for a, b in each.pairs)
    return np.array([x.real * (y.real * real + y.imag * imag) % x.modulus for x, y in forms], np.uint8)


@pytest.mark.parametrize(("dtype", "moduli"), [("d", 4), ("d", 14), ("d", 15), ("d", 25), ("f", 7)])
def test_decode_rounds_near_ties_at_every_size(dtype, moduli):
    """Each row's integers have one length, and the results run from underflow to overflow."""
    rng, info = np.random.default_rng(4), np.finfo(dtype)
    budget = ozaki2.split_capacity(moduli, (False, False), (np.inf, np.inf), (np.inf, np.inf))
    steps, memory = prepare(dtype, budget)
    for name, count in ("a", M), ("b", N):
        exponents = np.linspace(info.minexp - 60, info.maxexp + 40, count).astype(int) // 2
        memory[name].view(dtype)[:] = np.ldexp(rng.uniform(1, 2, (count, K)), exponents[:, None]).ravel()
    memory["c"][:] = 0
    decode = next(step for step in steps if isinstance(step, Decode))
    for step in steps[: steps.index(decode)]:
        run_on_reference(step, memory)

    longest = int(budget.scheme.capacity).bit_length() - 1
    lengths = np.where(np.arange(N) % 8 < 6, longest - rng.integers(0, 34, N), rng.integers(0, longest, N))
    ties = 2 * rng.integers(2**info.nmant, 2 ** (info.nmant + 1), (N, M)).astype(object) + 1
    integers = (ties << lengths.clip(0).astype(object)[:, None]) >> info.nmant + 2
    integers = (integers + rng.integers(-1, 2, (N, M))) * rng.choice([-1, 1], (N, M))
    residues = np.array([integers % each.modulus for each in budget.scheme.sums], np.uint8)
    typed(memory, decode.sums, np.uint8)[: residues.size] = residues.ravel()

    found, expected = compare(decode, memory)["out"].view(dtype), memory["out"].view(dtype)
    np.testing.assert_array_equal(found, expected)
    assert np.isinf(expected).any() and ((expected > 0) & (expected < info.smallest_normal)).any()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_repair(dtype):
    steps, memory = prepare(dtype, special=True)
    np.testing.assert_array_equal(alone(Repair, steps, memory)["out"].view(dtype), memory["out"].view(dtype))
    assert np.sum(~np.isfinite(memory["out"].view(dtype))) == M * N - (M - 2) * (N - 1)


def prepare_trial(dtype, magnitudes, method="ozaki2", special=False):
    """Returns the steps of a proof entry by entry, and memory for its operands, levels and tallies."""
    promise = proof.Promise(method, "entrywise", 53, (np.dtype(dtype).kind == "c",) * 2, K, K)
    ladder = list(budgets.ladder(promise, budgets.NEVER_EXACT, budgets.NEVER_EXACT, None))[:20]
    steps, memory = prepare(dtype, trial=proof.trial(promise, ladder, magnitudes), special=special)
    return steps, memory | {
        "levels": np.zeros(M * N, np.uint8),
        "tallies": np.zeros(24 * proof.LEVELS, np.uint8),
    }


@pytest.mark.parametrize("dtype", TYPES)
def test_the_product_of_magnitudes(any_gemm, dtype):
    alone(Encode, *prepare_trial(dtype, OPEN))
    alone(Multiply, *prepare_trial(dtype, OPEN))


@pytest.mark.parametrize("magnitudes", [None, OPEN])
@pytest.mark.parametrize(("dtype", "method"), [(float, "ozaki2"), (complex, "ozaki2"), (float, "ozaki1")])
def test_prove(magnitudes, dtype, method):
    steps, memory = prepare_trial(dtype, magnitudes, method, special=True)
    found = alone(Prove, steps, memory)
    for name in "levels", "tallies":
        np.testing.assert_array_equal(found[name], memory[name])
    assert len(np.unique(memory["levels"])) > (3 if magnitudes else 1)
