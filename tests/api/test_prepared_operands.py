import numpy as np
import pytest
from api_helpers import assert_close, assert_equal, emulated, integers, normal

import ozaki


@pytest.mark.parametrize("sides", [("left",), ("right",), ("left", "right")], ids="+".join)
@pytest.mark.parametrize(
    ("left", "right"),
    [((6, 9), (9, 4)), ((9,), (2, 9, 4)), ((3, 6, 9), (9,)), ((2, 1, 6, 9), (3, 9, 4))],
    ids=str,
)
def test_a_prepared_operand_is_a_snapshot_that_stands_in_for_its_array(left, right, sides, device, xp):
    a, b = normal(0, left), normal(1, right)
    operands = {"left": xp.array(a), "right": xp.array(b)}
    with emulated(device, 2):
        for side in sides:
            original, operands[side] = operands[side], ozaki.prepare(operands[side], side)
            assert (operands[side].shape, operands[side].dtype) == (original.shape, original.dtype)
            original[...] = np.nan
        results = [
            ozaki.matmul(*operands.values()),
            *ozaki.grouped_matmul(*zip(operands.values(), strict=True)),
        ]
        assert ozaki.explain(*operands.values()).method == "ozaki2"
    for result in results:
        assert isinstance(result, xp.ndarray)
        assert_close(result, a @ b)


@pytest.mark.parametrize("types", ["d D", "D d", "f d", "d l", "l d"])
def test_the_partner_may_have_another_type(types, device, xp):
    a, b = (integers(seed, (5, 5), dtype) for seed, dtype in enumerate(types.split()))
    with emulated(device):
        assert_equal(ozaki.matmul(ozaki.prepare(xp.asarray(a), "left"), xp.asarray(b)), a @ b)


def test_unemulated_partners_and_complex_bias(device, xp):
    a, b = integers(0, (3, 4)), integers(1, (4, 2))
    with emulated(device):
        left, right = ozaki.prepare(a, "left"), ozaki.prepare(b, "right")
        assert_equal(ozaki.matmul(left, right, bias=1j), a @ b + 1j)
    assert_equal(ozaki.matmul(a.astype("longdouble"), right), a.astype("longdouble") @ b)
    whole = xp.asarray(a.astype(int))
    snapshot = ozaki.prepare(whole, "left")
    whole[...] = 0
    assert_equal(ozaki.matmul(snapshot, xp.asarray(b.astype(int))), (a @ b).astype(int))


def test_a_later_call_may_ask_for_more_accuracy(device, xp):
    with emulated(device):
        left = ozaki.prepare(xp.asarray([[1e16, 1, -1e16]]), "left", accuracy=16)
        assert_equal(ozaki.matmul(left, xp.ones(3), accuracy="exact"), np.ones(1))


@pytest.mark.gpu
def test_a_host_array_prepared_on_the_gpu_still_gives_host_results():
    a = integers(0, (5, 5))
    with emulated("cuda"):
        result = ozaki.matmul(ozaki.prepare(a, "left"), a)
    assert type(result) is np.ndarray
    assert_equal(result, a @ a)


def test_misuse_is_named():
    a = np.ones((2, 3))
    left = ozaki.prepare(a, "left")
    with pytest.raises(ValueError, match='side must be "left" or "right"'):
        ozaki.prepare(a, "top")
    with pytest.raises(ValueError, match="not a scalar"):
        ozaki.prepare(1.0, "left")
    with pytest.raises(ValueError, match="right operand was prepared for the left"):
        ozaki.matmul(a.T, left)
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 3\)"):
        ozaki.matmul(left, a)
    with pytest.raises(TypeError, match="taken only by matmul"):
        ozaki.dgemm(1, left, a.T)
