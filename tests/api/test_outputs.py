"""What may be `out` or `c`, and that nothing else is written."""

import numpy as np
import pytest
from api_helpers import WRITERS, assert_equal, each_of, emulated, host, integers
from numpy.lib.stride_tricks import as_strided

import ozaki


def view(xp, buffer, shape, dtype, strides, offset=0):
    if xp is np:
        return np.ndarray(shape, dtype, buffer, offset, strides)
    return xp.ndarray(shape, dtype, buffer.data + offset, strides)


@each_of(WRITERS)
@pytest.mark.parametrize("method", ["native", "ozaki2"])
@pytest.mark.parametrize("dtype", ["c16", "c8"])
@pytest.mark.parametrize("shape", [(2, 1), (1, 2), (2, 2)], ids=str)
def test_out_may_be_a_field_of_records(call, method, dtype, shape, device, xp):
    a, b = integers(0, (shape[0], 2), dtype), integers(1, (2, shape[1]), dtype)
    records = np.zeros(shape, [("z", dtype), ("w", a.real.dtype)])
    buffer = xp.asarray(records.ravel().view("B").copy())
    with ozaki.record() as log:
        out = view(xp, buffer, shape, dtype, records.strides)
        call(xp.asarray(a), xp.asarray(b), out, method=method, device=device)
    assert [report.method for report in log] == [method]
    records["z"] = a @ b
    assert host(buffer).tobytes() == records.tobytes()


@pytest.mark.parametrize("method", ["native", "ozaki2"])
def test_a_field_of_records_as_a_vector_an_operand_and_an_addend(method):
    a, records = integers(0, (3, 3), "c16"), np.zeros(3, [("z", "c16"), ("w", "f8")])
    records["z"] = x = integers(1, (3,), "c16")
    with ozaki.options(method=method, device="cpu"):
        assert_equal(ozaki.zgemm(1, a, records["z"], 1, records["z"], overwrite_c=1), a @ x + x)
        ozaki.matmul(a, records["z"], records["z"], bias=records["z"])
        ozaki.einsum("ij,j", a, x, out=records["z"], beta=2)
    assert_equal(records["z"], 3 * a @ x + 2 * x)
    assert not records["w"].any()


@each_of(WRITERS)
@pytest.mark.parametrize("dtype", ["f8", "i8"])
@pytest.mark.parametrize("strides", [(0, 8), (8, 0), (8, 8), (8, -8), (16, 4), (24, 20)], ids=str)
def test_an_out_whose_entries_share_memory_is_refused(call, dtype, strides, xp):
    a, buffer = xp.ones((2, 2), dtype), xp.zeros(64, "B")
    with pytest.raises(ValueError, match="share memory"):
        call(a, a, view(xp, buffer, (2, 2), dtype, strides, 8))
    assert not host(buffer).any()


@each_of(WRITERS)
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_an_expanded_tensor_is_refused_as_out(call, dtype):
    torch = pytest.importorskip("torch")
    a = torch.ones((2, 2), dtype=getattr(torch, dtype))
    with pytest.raises(ValueError, match="share memory"):
        call(a, a, torch.zeros_like(a[:1]).expand(2, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: ozaki.matmul(x, x, out),
        lambda x, out: ozaki.matmul(x[0], x[0], out),
        lambda x, out: ozaki.einsum("bij->bji", x, out=out),
        lambda x, out: ozaki.einsum("bij,bij->bij", x, x, out=out, alpha=0, beta=2),
    ],
)
def test_a_batch_of_outputs_that_share_memory_is_refused(call):
    with pytest.raises(ValueError, match="share memory"):
        call(np.ones((3, 2, 2)), as_strided(np.zeros(8), (3, 2, 2), (16, 16, 8)))


@each_of(WRITERS)
@pytest.mark.parametrize(
    ("shape", "strides"), [((1, 2), (0, 8)), ((2, 1), (8, 0)), ((3, 2), (16, 24))], ids=str
)
def test_strides_that_only_look_as_if_entries_met(call, shape, strides, device, xp):
    a, b, buffer = integers(0, (shape[0], 2)), integers(1, (2, shape[1])), xp.zeros(64, "B")
    with emulated(device):
        call(xp.asarray(a), xp.asarray(b), view(xp, buffer, shape, "f8", strides))
    assert_equal(view(np, host(buffer), shape, "f8", strides), a @ b)


def test_a_c_whose_entries_share_memory_is_read_and_left_alone():
    a, row = integers(0, (2, 2)), np.array([1.0, 2])
    c = as_strided(row, (2, 2), (8, 0))
    assert_equal(ozaki.dgemm(1, a, a, 1, c, overwrite_c=1), a @ a + [[1], [2]])
    assert_equal(ozaki.dsyrk(1, a, 1, c, overwrite_c=1), np.triu(a @ a.T) + np.array([[1], [2]]))
    assert row.tolist() == [1, 2]


@each_of(WRITERS)
def test_out_may_come_in_a_tuple(call, device, xp):
    a, out = integers(0, (2, 2)), xp.zeros((2, 2))
    with emulated(device):
        assert call(xp.asarray(a), xp.asarray(a), (out,)) is out
    assert_equal(out, a @ a)
    assert_equal(call(a, a, (None,)), a @ a)
    with pytest.raises(TypeError, match="out must be an array, not tuple"):
        call(a, a, (out, out))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(("dtype", "size"), [(object, 2), (complex, 1), (complex, 2), (">f8", 2), (int, 2)])
def test_a_c_of_another_type_is_never_overwritten_or_returned(dtype, size):
    a, c = integers(0, (size, size)), np.ones((size, size), dtype, order="F")
    assert_equal(ozaki.dgemm(1, a, a, 1, c, overwrite_c=1), a @ a + 1)
    assert_equal(ozaki.dsyrk(1, a, 1, c, overwrite_c=1), np.triu(a @ a.T) + 1)
    assert (c == 1).all()


@pytest.mark.parametrize("options", [{"accuracy": 106}, {"method": "ozaki2"}], ids=str)
def test_an_out_of_objects_does_not_switch_emulation_off(options):
    with ozaki.record() as log:
        out = ozaki.matmul([[2.0**55, 1, -(2.0**55)]], np.ones(3), np.zeros(1, object), **options)
    assert (out.tolist(), log[0].method) == ([1], "ozaki2")


@pytest.mark.parametrize("method", ["native", "ozaki2"])
def test_a_host_out_whose_rows_take_two_axes_is_added_to(method, device):
    a, b, out = integers(0, (2, 3, 4)), integers(1, (4, 5)), np.asfortranarray(integers(2, (2, 4, 5)))[:, :3]
    expected = a @ b + out
    with ozaki.record() as log:
        ozaki.einsum("ijk,kl->ijl", a, b, out=out, beta=1, method=method, device=device)
    assert (log[0].method, log[0].device) == (method, device)
    assert_equal(out, expected)
