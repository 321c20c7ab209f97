import itertools

import numpy as np
import pytest
from api_helpers import assert_close, assert_equal, emulated, host, integers, normal
from scipy.linalg import blas

import ozaki

TYPES = {"dgemm": "float64", "zgemm": "complex128", "sgemm": "float32", "cgemm": "complex64"}
both = pytest.mark.parametrize("name", ["dgemm", "zgemm"])

VIEWS = {
    "row-major": lambda xp, x: x[:6, :6].copy(),
    "column-major": lambda xp, x: xp.asfortranarray(x[:6, :6]),
    "submatrix": lambda xp, x: x[1:7, 3:9],
    "strided": lambda xp, x: x[::2, ::3],
    "reversed": lambda xp, x: x[:6, :6][::-1, ::-1],
    "broadcast": lambda xp, x: xp.broadcast_to(x[0, :6], (6, 6)),
}


@both
@pytest.mark.parametrize(("trans_a", "trans_b"), list(itertools.product(range(3), repeat=2)))
def test_scales_follow_the_right_axis_in_every_transposition(name, trans_a, trans_b, device, xp):
    left = normal(1, (7, 61), TYPES[name]) * 10.0 ** np.arange(-30, 40, 10)[:, None]
    right = normal(2, (61, 9), TYPES[name]) * 10.0 ** np.arange(20, -25, -5)
    a, b = (left.T.copy() if trans_a else left), (right.T.copy() if trans_b else right)
    with emulated(device):
        result = getattr(ozaki, name)(1.0, xp.asarray(a), xp.asarray(b), trans_a=trans_a, trans_b=trans_b)
    assert isinstance(result, xp.ndarray) and result.flags.f_contiguous
    expected = getattr(blas, name)(1.0, a, b, trans_a=trans_a, trans_b=trans_b)
    assert_close(result, expected, np.abs(left) @ np.abs(right))


@both
@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_bits_of_a_contiguous_copy(name, view, device, xp):
    a, b, c = (VIEWS[view](xp, xp.asarray(normal(seed, (12, 18), TYPES[name]))) for seed in range(3))
    copies = [host(x).copy() for x in (a, b, c)]
    gemm = getattr(ozaki, name)
    with emulated(device, 2):
        result = gemm(0.7, a, b, -1.3, c)
        plain = gemm(0.7, xp.asarray(copies[0]), xp.asarray(copies[1]), -1.3, xp.asarray(copies[2]))
    assert_equal(result, host(plain))
    assert_close(result, getattr(blas, name)(0.7, *copies[:2], -1.3, copies[2]))
    for operand, copy in zip((a, b, c), copies, strict=True):
        assert_equal(operand, copy)


@pytest.mark.parametrize("name", TYPES)
def test_alpha_and_beta_in_each_precision(name, device, xp):
    a, b, c = (normal(seed, shape, TYPES[name]) for seed, shape in enumerate([(17, 40), (16, 40), (17, 16)]))
    alpha, beta = (0.3 - 2j, 1.5j) if a.dtype.kind == "c" else (0.3, -1.5)
    with emulated(device) as log:
        result = getattr(ozaki, name)(alpha, xp.asarray(a), xp.asarray(b), beta, xp.asarray(c), 0, 2)
    assert_close(result, getattr(blas, name)(alpha, a, b, beta, c, 0, 2))
    assert (log[0].shape, log[0].batch, log[0].dtype) == ((17, 16, 40), 1, a.dtype)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(
    "call",
    [
        (3, [3], [-4], 3, [5]),
        (3, 3, -4, 3, 5),
        (3, 3, -4),
        (1, [1, 2], [[3, 4]]),
        (1, [1, 2], [3, 4], 0, None, 1),
        (1, [[1, 2], [3, 4]], [5, 6], 2, [7, 8]),
        (2, [[1, 2]], [[3], [4]], 5),
        (2, [[1, 2]], [[3], [4]], None, None, None, None),
        ([2.0], [[1, 2]], [[3, 4]], np.float32(1), [[1]], False, True),
        (np.array(2), np.ones((2, 2), bool), np.arange(1, 5, dtype="uint8").reshape(2, 2)),
        (1, np.full((2, 2), 1.5, "float32"), np.full((2, 2), 2.5, "float16")),
        (1, np.full((2, 2), 3, object), np.full((2, 2), 2, "longdouble")),
        (1, np.full((2, 2), 3, ">f8"), np.full((2, 2), 2, ">f4"), 1, np.ones((2, 2), ">f8"), 0, 0, 1),
    ],
    ids=lambda call: str(len(call)),
)
def test_odd_calls_agree_with_scipy(name, call):
    with emulated("cpu"):
        result = getattr(ozaki, name)(*call)
    assert type(result) is np.ndarray
    assert_equal(result, getattr(blas, name)(*call))


def test_single_precision_routines_round_their_operands_first():
    a = np.array([[1 + 2.0**-30, -1]])
    with emulated("cpu", 2):
        assert ozaki.sgemm(1, a, np.ones(2)) == 0
        assert ozaki.dgemm(1, a, np.ones(2)) == 2.0**-30


def test_a_beta_that_rounds_to_zero_in_single_precision_reads_nothing():
    call = 1, [[2]], [[3]], 1e-60, [[np.nan]]
    assert_equal(ozaki.sgemm(*call), blas.sgemm(*call))


def test_unaligned_operands_and_c():
    a = np.zeros(8 * 9 + 1, "uint8")[1:].view("float64").reshape(3, 3).T
    a[...] = integers(0, (3, 3))
    assert not a.flags.aligned
    expected = a @ a + a
    with emulated("cpu"):
        assert_equal(ozaki.dgemm(1, a, a, 1, a, overwrite_c=1), expected)


@pytest.mark.parametrize("complex_argument", range(5))
def test_dgemm_warns_of_imaginary_parts_at_the_callers_line(complex_argument, device, xp):
    call = [2.0, xp.asarray(integers(0, (3, 4))), xp.asarray(integers(1, (4, 2))), 3.0, xp.ones((3, 2))]
    expected = 2 * host(call[1]) @ host(call[2]) + 3
    call[complex_argument] = call[complex_argument] + 1j
    with emulated(device), pytest.warns(np.exceptions.ComplexWarning) as caught:
        assert_equal(ozaki.dgemm(*call), expected)
    assert [warning.filename for warning in caught] == [__file__]


@both
def test_overwrite_c_works_in_place_only_on_a_fortran_array_of_the_right_type(name, device, xp):
    a, b, c = (integers(seed, (5, 5), TYPES[name]) for seed in range(3))
    expected = 2 * a @ b + 3 * c
    a, b, gemm = xp.asarray(a), xp.asarray(b), getattr(ozaki, name)
    narrow = "float32" if name == "dgemm" else "complex64"
    with emulated(device, 4):
        for other, overwrite in [
            (xp.array(c), 1),
            (xp.array(c, narrow, order="F"), 1),
            (xp.array(c, order="F"), 0),
        ]:
            assert_equal(gemm(2, a, b, 3, other, overwrite_c=overwrite), expected)
            assert (host(other) == c).all()
        fortran = xp.array(c, order="F")
        assert gemm(2, a, b, 3, fortran, overwrite_c=1) is fortran
    assert_equal(fortran, expected)


def test_overwritten_c_may_be_a_vector_or_an_operand(device, xp):
    a, x = integers(0, (4, 4)), integers(1, (4,))
    matrix, vector = xp.array(a, order="F"), xp.array(x)
    with emulated(device, 2):
        assert ozaki.dgemm(1, matrix, vector, 1, vector, overwrite_c=1) is vector
        ozaki.dgemm(1, matrix, matrix, 1, matrix, overwrite_c=1)
    assert_equal(vector, a @ x + x)
    assert_equal(matrix, a @ a + a)


@both
@pytest.mark.parametrize("overwrite", [0, 1])
def test_a_zero_factor_never_reads_what_it_scales(name, overwrite, device, xp):
    a, gemm = integers(0, (4, 4), TYPES[name]), getattr(ozaki, name)
    nan = xp.full((4, 4), np.nan, a.dtype, order="F")
    with emulated(device):
        assert_equal(gemm(1, xp.asarray(a), xp.asarray(a), 0, nan.copy("F"), overwrite_c=overwrite), a @ a)
    c = xp.array(a, order="F")
    assert_equal(gemm(0, nan, nan, 2, c, overwrite_c=overwrite, method="ozaki2", fallback="raise"), 2 * a)
    assert_equal(gemm(0, nan, nan, method="ozaki2", fallback="raise"), np.zeros_like(a))


@both
def test_old_c_is_used_once_where_entries_fall_back(name, device, xp):
    a, b, c = (normal(seed, (8, 8), TYPES[name]) for seed in range(3))
    a[0], b[:, 0] = 0, 0
    a[0, :2], b[:2, 0], c[0, 0] = (1, 1e-150), (1e-150, 1), 1e-150
    old = xp.array(c, order="F")
    getattr(ozaki, name)(1, xp.asarray(a), xp.asarray(b), 3, old, overwrite_c=1, method="ozaki2")
    assert_close(old, a @ b + 3 * c, np.abs(a) @ np.abs(b) + 3 * np.abs(c))


@pytest.mark.parametrize(("m", "n", "k"), [(2, 3, 0), (0, 3, 2), (2, 0, 2), (0, 0, 0)])
def test_empty_sizes(m, n, k, xp):
    a, b = xp.ones((m, k)), xp.ones((k, n))
    assert_equal(ozaki.dgemm(1, a, b, method="ozaki2"), np.zeros((m, n)))
    assert_equal(ozaki.dgemm(1, a, b, 2, xp.ones((m, n)), method="ozaki2"), np.full((m, n), 2.0))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": np.ones((4, 2))}, ValueError, r"\(2, 3\) and \(4, 2\)"),
        ({"trans_a": 1}, ValueError, r"\(2, 3\) and \(3, 2\) with trans_a=1"),
        ({"b": np.ones((3, 1))}, ValueError, r"c has shape \(2, 2\).*\(2, 1\)"),
        ({"a": np.ones((2, 3, 1))}, ValueError, r"a must be a matrix.*\(2, 3, 1\)"),
        ({"trans_a": 3}, ValueError, "trans_a must be 0 or 1 or 2"),
        ({"trans_b": "T"}, ValueError, "trans_b must be"),
        ({"alpha": None}, TypeError, "alpha must be one number"),
        ({"beta": [1, 2]}, TypeError, "beta must be one number"),
        ({"accuracy": "high"}, ValueError, "accuracy must be"),
        ({"trans": 1}, TypeError, "unexpected keyword argument 'trans'"),
    ],
)
def test_a_bad_call_names_its_cause_and_leaves_c_alone(changes, error, message):
    c = np.zeros((2, 2), order="F")
    call = {"alpha": 1, "a": np.ones((2, 3)), "b": np.ones((3, 2)), "c": c, "overwrite_c": 1}
    with pytest.raises(error, match=message):
        ozaki.dgemm(**call | changes)
    assert not c.any()


def test_a_read_only_c_is_read_but_never_overwritten():
    c = np.ones((2, 2), order="F")
    c.flags.writeable = False
    assert_equal(ozaki.dgemm(1, c, c, 1, c), np.full((2, 2), 3.0))
    with pytest.raises(ValueError, match="read-only"):
        ozaki.dgemm(1, c, c, 1, c, overwrite_c=1)


@pytest.mark.gpu
@pytest.mark.parametrize("on_device", range(3))
def test_one_device_array_makes_the_result_a_device_array(on_device):
    import cupy

    arrays = [np.asfortranarray(integers(seed, (4, 4))) for seed in range(3)]
    expected = arrays[0] @ arrays[1] + arrays[2]
    arrays[on_device] = cupy.asarray(arrays[on_device])
    with emulated("cuda"):
        result = ozaki.dgemm(1, arrays[0], arrays[1], 1, arrays[2], overwrite_c=1)
    assert isinstance(result, cupy.ndarray)
    assert_equal(result, expected)
