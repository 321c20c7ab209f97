import numpy as np
import pytest
from api_helpers import assert_close, assert_equal, emulated, host, integers, normal
from scipy.special import erf

import ozaki

SHAPES = [
    ((7, 61), (61, 68)),
    ((5,), (5,)),
    ((5,), (5, 3)),
    ((4, 5), (5,)),
    ((1, 1), (1, 1)),
    ((4, 1), (1, 3)),
    ((2, 4, 5), (2, 5, 3)),
    ((2, 4, 5), (5, 3)),
    ((4, 5), (2, 5, 3)),
    ((5,), (2, 3, 5, 4)),
    ((2, 3, 4, 5), (5,)),
    ((2, 1, 4, 5), (3, 5, 2)),
]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + erf(x / 2**0.5)),
}


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_vectors_and_broadcasting_as_numpy(left, right, dtype, device, xp):
    a, b = normal(0, left, dtype), normal(1, right, dtype)
    with emulated(device):
        result = ozaki.matmul(xp.asarray(a), xp.asarray(b))
    assert type(result) is (type(a @ b) if xp is np else xp.ndarray)
    assert result.flags.c_contiguous
    assert_close(result, a @ b, np.abs(a) @ np.abs(b))


@pytest.mark.parametrize(
    ("left", "right"), [((0, 3), (3, 2)), ((2, 0), (0, 3)), ((0,), (0,)), ((0, 2, 3), (1, 3, 2))], ids=str
)
def test_empty_sizes(left, right, xp):
    assert_equal(ozaki.matmul(xp.ones(left), xp.ones(right), method="ozaki2"), np.ones(left) @ np.ones(right))


@pytest.mark.parametrize(
    "types",
    ["f f", "F F", "f d", "d D", "D d", "F d", "f F", "l d", "b f", "i f", "e f", "l F"],
)
def test_type_promotion_as_numpy(types, device, xp):
    a, b = (integers(seed, (6, 6), dtype) for seed, dtype in enumerate(types.split()))
    with emulated(device):
        assert_equal(ozaki.matmul(xp.asarray(a), xp.asarray(b)), a @ b)


def test_lists_swapped_bytes_and_memory_maps(tmp_path):
    a = integers(0, (3, 3))
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", a.dtype, a.shape)
    mapped[...] = a
    with emulated("cpu", 2):
        assert_equal(ozaki.matmul(a.tolist(), a.astype(">f8")), a @ a)
        assert ozaki.matmul(mapped, a, mapped) is mapped
    assert_equal(mapped, a @ a)


@pytest.mark.parametrize("dtype", ["int64", "int8", "bool", "float16"])
def test_other_types_get_their_librarys_result(dtype, xp):
    a = xp.asarray((integers(0, (2, 4, 4)) * 3).astype(dtype))
    with ozaki.record() as log:
        assert_equal(ozaki.matmul(a, a, method="ozaki2", fallback="raise"), host(xp.matmul(a, a)))
    assert log == [ozaki.explain(a, a)]
    assert (log[0].method, log[0].batch, log[0].reason) == ("native", 2, f"{dtype} is not emulated")


def test_objects_and_long_doubles_keep_their_digits():
    huge = np.array([[10**30 + 1]], object)
    assert ozaki.matmul(huge, huge)[0, 0] == (10**30 + 1) ** 2
    third = np.ones((2, 2), "longdouble") / 3
    assert_equal(ozaki.matmul(third, third), third @ third)


def test_views_give_the_bits_of_a_contiguous_copy(device, xp):
    x = xp.asarray(normal(0, (4, 12, 18), "complex128"))
    a = x[::-2, ::2, ::3].swapaxes(1, 2)
    b = xp.broadcast_to(x[1:2, 5::-1, 7:8], (2, 6, 5))
    with emulated(device, 2):
        assert_equal(ozaki.matmul(a, b), host(ozaki.matmul(a.copy(), b.copy())))


@pytest.mark.parametrize("view", [np.s_[1:5, 2:5], np.s_[::2, ::3], np.s_[6:2:-1, 2::-1]], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_out_may_be_any_view_and_nothing_outside_it_is_written(view, order, device, xp):
    a, b = integers(0, (4, 5)), integers(1, (5, 3))
    whole, expected = xp.full((8, 9), np.nan, order=order), np.full((8, 9), np.nan)
    out, expected[view] = whole[view], a @ b
    with emulated(device):
        assert ozaki.matmul(xp.asarray(a), xp.asarray(b), out) is out
    assert_equal(whole, expected)


def test_out_may_overlap_operands_and_bias(device, xp):
    a = integers(0, (6, 6))
    x = xp.array(a)
    with emulated(device):
        ozaki.matmul(x, x.T, x[::-1], bias=x[0])
    assert_equal(x[::-1], a @ a.T + a[0])


@pytest.mark.parametrize(
    ("left", "right", "shape", "dtype"),
    [
        ((4, 5), (5, 3), (4, 3), "float32"),
        ((4, 5), (5, 3), (4, 3), "complex128"),
        ((1, 4, 5), (5, 3), (2, 3, 4, 3), "float64"),
        ((5,), (5,), (), "float64"),
    ],
)
def test_out_casts_and_broadcasts_as_numpy(left, right, shape, dtype, device, xp):
    a, b = integers(0, left), integers(1, right)
    out = xp.zeros(shape, dtype)
    with emulated(device):
        assert ozaki.matmul(xp.asarray(a), xp.asarray(b), out=out) is out
    assert_equal(out, np.matmul(a, b, out=np.zeros(shape, dtype)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bias_shape", [None, (), (3,), (4, 1), (2, 1, 3)], ids=str)
def test_bias_then_activation(activation, bias_shape, device, xp):
    a, b = normal(0, (2, 4, 5)), normal(1, (5, 3))
    bias = None if bias_shape is None else normal(2, bias_shape)
    with emulated(device):
        given = None if bias is None else xp.asarray(bias)
        result = ozaki.matmul(xp.asarray(a), xp.asarray(b), bias=given, activation=activation)
    assert_close(result, ACTIVATIONS[activation](a @ b + (0 if bias is None else bias)))


@pytest.mark.parametrize(
    "bias", [2.5, 1j, [1, 2, 3], np.ones(3), np.ones(3, "int8"), np.float64(2)], ids=repr
)
def test_bias_promotes_as_an_addition_would(bias, device, xp):
    a = integers(0, (3, 3), "float32")
    with emulated(device):
        assert_equal(ozaki.matmul(xp.asarray(a), xp.asarray(a), bias=bias), a @ a + bias)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_epilogue_on_integers(activation):
    a = integers(0, (3, 3), "int64")
    result = ozaki.matmul(a, a, bias=1, activation=activation)
    np.testing.assert_allclose(result, ACTIVATIONS[activation](a @ a + 1), atol=1e-14, strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": np.ones((4, 2))}, ValueError, r"\(2, 3\) and \(4, 2\).*3 and 4"),
        ({"a": np.ones((2, 2, 3)), "b": np.ones((3, 3, 2))}, ValueError, "do not broadcast"),
        ({"a": 2.0}, ValueError, "no scalars"),
        ({"b": np.ones((3, 1))}, ValueError, r"out has shape \(2, 2\).*\(2, 1\)"),
        ({"a": np.ones((5, 2, 3))}, ValueError, r"out has shape \(2, 2\).*\(5, 2, 2\)"),
        ({"a": np.ones((2, 3), complex)}, TypeError, "complex128 result to out's float64"),
        ({"out": [[0, 0], [0, 0]]}, TypeError, "out must be an array"),
        ({"out": np.broadcast_to(0.0, (2, 2))}, ValueError, "read-only"),
        ({"bias": np.ones(3)}, ValueError, r"bias of shape \(3,\)"),
        ({"bias": np.ones((5, 2, 2))}, ValueError, r"bias of shape \(5, 2, 2\)"),
        ({"activation": "tanh"}, ValueError, '"relu" or "gelu"'),
        ({"activation": "relu", "bias": 1j}, ValueError, "needs a real result"),
    ],
)
def test_a_bad_call_names_its_cause_and_leaves_out_alone(changes, error, message):
    out = np.zeros((2, 2))
    with pytest.raises(error, match=message):
        ozaki.matmul(**{"a": np.ones((2, 3)), "b": np.ones((3, 2)), "out": out} | changes)
    assert not out.any()


@pytest.mark.parametrize("method", ["auto", "ozaki2"])
def test_explain_gives_the_report_of_matmul_and_publishes_nothing(method, device, xp):
    a, b = xp.asarray(normal(0, (3, 1, 8, 40))), xp.asarray(normal(1, (2, 40, 6)))
    with ozaki.record() as log:
        explained = ozaki.explain(a, b, method=method, device=device)
        assert log == []
        ozaki.matmul(a, b, method=method, device=device)
    assert (explained.shape, explained.batch, explained.device) == ((8, 6, 40), 6, device)
    for field in ("method", "shape", "batch", "dtype", "int8_gemms", "bits", "native_entries", "reason"):
        assert getattr(explained, field) == getattr(log[0], field)


def test_grouped_matmul_is_a_list_of_products(device, xp):
    cases = [
        ((3, 5), (5, 2), "dd"),
        ((17, 33), (33, 9), "dd"),
        ((4, 4), (4, 4), "ll"),
        ((6, 1), (1, 6), "dD"),
        ((2, 3, 4), (4,), "dd"),
        ((2, 0), (0, 2), "dd"),
        ((5, 7), (7, 3), "ff"),
    ]
    lefts = [integers(0, shape, types[0]) for shape, _, types in cases]
    rights = [integers(1, shape, types[1]) for _, shape, types in cases]
    with ozaki.record() as log:
        results = ozaki.grouped_matmul(map(xp.asarray, lefts), map(xp.asarray, rights), method="ozaki2")
    for result, a, b in zip(results, lefts, rights, strict=True):
        assert isinstance(result, xp.ndarray)
        assert_equal(result, a @ b)
    assert {(3, 2, 5), (17, 9, 33), (6, 6, 1), (5, 3, 7)} <= {x.shape for x in log if x.method == "ozaki2"}
    assert ozaki.grouped_matmul([], []) == []


def test_grouped_matmul_checks_every_pair_before_multiplying_any():
    with ozaki.record() as log:
        with pytest.raises(ValueError, match=r"pair 1: .*\(2, 2\) and \(3, 3\)"):
            ozaki.grouped_matmul([np.ones(2), np.eye(2)], [np.eye(2), np.eye(3)])
        with pytest.raises(ValueError, match="2 left operands but 1 right"):
            ozaki.grouped_matmul([np.eye(2)] * 2, [np.eye(2)])
    assert log == []


@pytest.mark.gpu
def test_host_and_device_arrays_mixed():
    import cupy

    a = integers(0, (4, 4))
    with emulated("cuda", 4):
        results = [
            ozaki.matmul(a, cupy.asarray(a)),
            ozaki.matmul(a, a, cupy.empty((4, 4))),
            ozaki.matmul(a, a, bias=cupy.zeros(4)),
            ozaki.matmul(cupy.asarray(a), a, bias=np.zeros(4)),
        ]
        assert all(isinstance(result, cupy.ndarray) for result in results)
    for result in results:
        assert_equal(result, a @ a)
    with emulated("cuda"):
        assert type(ozaki.matmul(a, a)) is np.ndarray
    with pytest.raises(TypeError, match="out is on the host"):
        ozaki.matmul(cupy.asarray(a), a, np.empty((4, 4)))
