"""These tests carry out in NumPy the INT8 calls that cuBLAS would get, and compare the reference's sums."""

import numpy as np
import pytest
from gpu_programs import WORKSPACE_LIMIT, card, first, layout, problem
from numpy.lib.stride_tricks import as_strided

from ozaki.core import windows
from ozaki.core.context import HOST, Frame
from ozaki.core.job import Planes
from ozaki.core.stack import Address
from ozaki.core.steps import Multiply
from ozaki.cpu import encode, multiply
from ozaki.cuda import int8_calls
from ozaki.engine import build
from ozaki.planning.plans import EmulationChoices
from ozaki.planning.tiling import padded
from ozaki.schemes import ozaki1, ozaki2

CUBLAS = card()._replace(gemm="cublas")
REAL = ozaki2.split_capacity(3, (False, False), (np.inf, np.inf), (np.inf, np.inf))


def check(job, setup, budget, workspace_limit=WORKSPACE_LIMIT):
    """Checks a few of the product's Multiply steps on random planes, and returns all of those steps."""
    built = build.emulated(setup, job, EmulationChoices(budget), workspace_limit)
    sizes = {region.name: size for region, size in built.memory} | {"prepared": 2**20}
    steps = [step for step in (built.unroll() if built.unroll else built.head) if type(step) is Multiply]
    for step in steps[:: 1 + len(steps) // 7]:
        reference, gpu = ({name: np.zeros(size, np.int8) for name, size in sizes.items()} for _ in range(2))
        frame = Frame(HOST, {name: array.ctypes.data for name, array in reference.items()})

        def matrices(at, shape, strides, dtype=np.int8, gpu=gpu):
            flat = gpu[at.name][at.offset :].view(dtype)
            assert at.offset % 16 == 0 and np.dot(np.subtract(shape, 1), strides) < len(flat)
            return as_strided(flat, shape, np.multiply(strides, flat.itemsize))

        for seed, planes in enumerate((step.left, step.right)):
            values = encode.stored(planes, frame)
            values[...] = np.random.default_rng(seed).integers(-128, 128, values.shape)
            count, _, rows, k = values.shape
            size = padded(rows, 32) * padded(k, 128)
            matrices(planes.at, values.shape, (size, count * size, padded(k, 128), 1))[...] = values
        multiply.multiply(step, frame)

        count, rows, columns = step.block.out.shape
        sums = step.scheme.sums
        expected = multiply.stored_sums(step.scheme, step.block.out, step.sums, frame)
        height, pitch = padded(rows, 64), padded(columns, 64)
        at = int8_calls.accumulators(step)
        totals = matrices(at, (count, height, pitch), (height * pitch, pitch, 1), np.int32)
        wanted = np.broadcast_to(windows.in_triangle(step.block.out, step.triangle), (rows, columns))
        for number, (plane, gemms) in enumerate(zip(expected, int8_calls.by_plane(step), strict=True)):
            for left, right, out, (m, n, k), batch, adds in gemms:
                a, b = (
                    matrices(x.at, (batch, r, k), (x.stride, x.pitch, 1)) for x, r in ((left, m), (right, n))
                )
                c = matrices(out.at, (batch, m, n), (out.stride, out.pitch, 1), np.int32)
                c[...] = c * adds + a.astype(float) @ b.astype(float).mT
            found = totals[:, :rows, :columns]
            modulus = sums[number % len(sums)].modulus
            np.testing.assert_array_equal(
                (found % modulus if modulus else found)[:, wanted], plane[:, wanted]
            )
    return steps


def setup_of(a, b, dtype=float):
    return first(problem(layout(a, dtype), layout(b, dtype)), CUBLAS).outcome


@pytest.mark.parametrize("batches", [((), ()), ((3,), ()), ((2, 1, 3), (2, 4, 1)), ((2, 3, 1), (2, 3, 2))])
@pytest.mark.parametrize("workspace_limit", [WORKSPACE_LIMIT, 200_000])
def test_batches_and_cuts(batches, workspace_limit):
    setup = setup_of((*batches[0], 70, 300), (*batches[1], 300, 97))
    assert (len(check(setup.job, setup, REAL, workspace_limit)) > 1) == (workspace_limit < WORKSPACE_LIMIT)


def test_slices_of_complex_numbers_add_up_their_terms():
    setup = setup_of((20, 130), (130, 33), complex)
    check(setup.job, setup, ozaki1.triangle(3, (True, True)))


@pytest.mark.parametrize("triangle", ["upper", "lower"])
def test_strips_cover_a_triangle_and_leave_out_some_of_the_rest(triangle, monkeypatch):
    monkeypatch.setattr(int8_calls, "LEAST_STRIP", 256)
    setup = setup_of((530, 9), (9, 530))
    (step,) = check(setup.job._replace(triangle=triangle), setup, REAL)
    assert sum(gemm.sizes[0] * gemm.sizes[1] for gemm in next(int8_calls.by_plane(step))) < 0.8 * 530**2


@pytest.mark.parametrize("plain", [True, False])
def test_prepared_planes_serve_only_the_stage_that_they_were_made_for(plain):
    setup = setup_of((2, 140, 300), (300, 70))
    left = setup.job.left
    planes = Planes(Address("prepared"), left.stack.whole, REAL.scheme.left, REAL.left, plain=plain)
    prepared = left._replace(planes=planes, budget=REAL)
    steps = check(setup.job._replace(left=prepared), setup, REAL, 150_000)
    assert len(steps) > 2 and {step.left == planes for step in steps} == {plain}
