"""With accuracy="exact", every public function rounds no input, and rounds its result only once."""

from fractions import Fraction

import numpy as np
import pytest
from api_helpers import PRODUCTS, WRITERS, assert_equal, each_of, emulated, host

import ozaki

EXACT = {"accuracy": "exact"}
CANCELLING = [1e20, 1, -1e20]
wide_long_double = pytest.mark.skipif(np.finfo("g").nmant < 63, reason="long double is float64 here")

# Each sums the rows of a matrix into the column `out`.
SUMS = {
    "matmul": lambda a, ones, out: ozaki.matmul(a, ones, out),
    "relu": lambda a, ones, out: ozaki.matmul(a, ones, out, activation="relu"),
    "prepare": WRITERS["prepare"],
    "einsum": lambda a, ones, out: ozaki.einsum("ij,jk", a, ones, out=out, casting="same_kind"),
    "lone sum": lambda a, ones, out: ozaki.einsum("ij->i", a, out=out[:, 0], casting="same_kind"),
    "residual": lambda a, ones, out: ozaki.einsum(
        "ij,jk", a[:, 1:], ones[1:], out=out, beta=1, casting="same_kind"
    ),
}


def just_past_a_tie(dtype):
    """Returns terms whose sum float64 rounds to a tie of `dtype`, and the sum that `dtype` should hold."""
    eps = float(np.finfo(dtype).eps)
    return np.array([[1, eps / 2, 2.0**-60]]), np.full((1, 1), 1 + eps, dtype)


@each_of(SUMS)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_a_narrower_out_is_rounded_to_once(call, dtype, device, xp):
    (terms, expected), out = just_past_a_tie(dtype), xp.ones((1, 1), dtype)
    with emulated(device, **EXACT):
        call(xp.asarray(terms), xp.ones((3, 1)), out)
    assert_equal(out, expected)


@each_of(SUMS)
@pytest.mark.parametrize("dtype", ["f2", ">f4"])
def test_an_out_that_no_kernel_writes_is_rounded_to_once(call, dtype):
    (terms, expected), out = just_past_a_tie(dtype), np.ones((1, 1), dtype)
    with ozaki.options(**EXACT):
        call(terms, np.ones((3, 1)), out)
    assert_equal(out, expected)


def test_both_parts_of_a_narrower_out_and_a_narrower_dtype(device, xp):
    terms, expected = just_past_a_tie("c8")
    a, ones, out = xp.asarray(terms * (1 - 2j)), xp.ones((3, 1)), xp.zeros((1, 1), "c8")
    with emulated(device, 2, **EXACT):
        assert_equal(ozaki.matmul(a, ones, out), expected * (1 - 2j))
        assert_equal(ozaki.einsum("ij,jk", a, ones, dtype="c8", casting="same_kind"), expected * (1 - 2j))


@each_of(WRITERS, "matmul", "prepare", "einsum")
def test_a_wider_out_gets_all_its_bits(call, device, xp):
    with emulated(device, **EXACT):
        out = call(xp.asarray([[1, 2.0**-40]], "f4"), xp.ones((2, 1), "f4"), xp.zeros((1, 1)))
    assert host(out).item() == 1 + 2.0**-40


@wide_long_double
@each_of(SUMS, "matmul", "prepare", "einsum", "lone sum")
@pytest.mark.parametrize("dtype", ["g", "G"])
def test_a_long_double_out_gets_all_its_bits(call, dtype):
    out = np.zeros((2, 1), dtype)
    with ozaki.options(**EXACT):
        call(np.array([[1e30, 1, -1e30], [1, 2.0**-64, 2.0**-200]]), np.ones((3, 1)), out)
    assert (out - 1).ravel().tolist() == [0, 2.0**-63]


@each_of(PRODUCTS, but=["dgemm"])
@pytest.mark.parametrize("dtype", ["e", "g", "G"])
def test_operands_of_types_that_are_not_emulated(call, dtype):
    large = 2.0**15 if dtype == "e" else 2.0**40
    a, b = np.array([[large, 2.0**-7, -large]], dtype), np.array([[large], [2.0**-7], [large]], dtype)
    assert_equal(call(a, b, **EXACT), np.full((1, 1), 2.0**-14, dtype))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: ozaki.matmul(x, y, bias=2.0, **EXACT),
        lambda x, y: ozaki.einsum("k,k", x, y, out=np.full((), 2, "g"), beta=1, **EXACT),
    ],
    ids=["bias", "beta"],
)
def test_a_long_double_inner_product_with_an_addend(call):
    assert call(np.array(CANCELLING, "g"), np.ones(3)) == 3


def test_an_out_of_objects_is_exact_or_refused():
    out = np.zeros((), object)
    assert ozaki.matmul(CANCELLING, np.ones(3), out, **EXACT).item() == 1
    with pytest.raises(TypeError, match="Python objects"):
        ozaki.einsum("k,k", CANCELLING, np.ones(3), out=out, **EXACT)


def test_a_large_product_in_a_type_that_is_not_emulated_is_refused_at_once():
    a = np.ones((200, 200), "g")
    with pytest.raises(ValueError, match="float16 and long double"):
        ozaki.matmul(a, a, **EXACT)


@pytest.mark.parametrize(("dtype", "size"), [(int, 128), (bool, 2)])
def test_a_product_of_whole_numbers_with_a_fractional_bias(dtype, size):
    a = np.ones((size, size), dtype)
    assert_equal(ozaki.matmul(a, a, bias=0.5, **EXACT), a @ a + 0.5)


# Each computes factor · x for a 1×1 matrix.
SCALINGS = {
    "lone operand": lambda factor, x, one: ozaki.einsum("ij->ij", x, alpha=factor),
    "elementwise": lambda factor, x, one: ozaki.einsum("ij,ij->ij", x, one, alpha=factor),
    "three operands": lambda factor, x, one: ozaki.einsum("ij,jk,kl", x, one, one, alpha=factor),
    "einsum's beta": lambda factor, x, one: ozaki.einsum("ij,jk", 0 * one, one, out=x, beta=factor),
    "gemm's alpha": lambda factor, x, one: single_gemm(x)(factor, x, one),
    "gemm's beta": lambda factor, x, one: single_gemm(x)(1, 0 * one, one, factor, x),
}


def single_gemm(x):
    return ozaki.cgemm if x.dtype.kind == "c" else ozaki.sgemm


@each_of(SCALINGS)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize(
    ("factor", "value"), [(2**140, 2.0**-100), (-(2.0**-160), 2.0**100)], ids=["large", "small"]
)
def test_a_power_of_two_outside_the_types_range(call, dtype, factor, value, device, xp):
    with ozaki.options(device=device, **EXACT), ozaki.record() as log:
        result = call(factor, xp.full((1, 1), value, dtype), xp.ones((1, 1), dtype))
    assert {report.method for report in log} <= {"ozaki2", "ozaki1"} and log
    assert_equal(result, np.full((1, 1), factor * value, dtype))


@each_of(SCALINGS)
@pytest.mark.parametrize(
    "factor", [3 * 2**140, 3 * 2.0**-160, 2.0**140 * 1j], ids=["large", "small", "imaginary"]
)
def test_any_other_factor_outside_the_types_range_is_named(call, factor):
    with ozaki.options(**EXACT), pytest.raises(ValueError, match=r"(alpha|beta) must be .* in the range"):
        call(factor, np.ones((1, 1), "c8"), np.ones((1, 1), "c8"))


@pytest.mark.parametrize(("alpha", "k"), [(0, 1), (1, 0)])
def test_a_beta_outside_the_types_range_when_nothing_is_multiplied(alpha, k, xp):
    a, c = xp.ones((1, k), "f4"), xp.full((1, 1), 2.0**-100, "f4")
    assert_equal(ozaki.sgemm(alpha, a, a.T, 2.0**140, c, **EXACT), np.float32([[2.0**40]]))


def test_an_alpha_outside_the_range_of_float16():
    assert_equal(ozaki.einsum("i->i", np.float16([2.0**-10]), alpha=2**20, **EXACT), np.float16([1024]))


@pytest.mark.parametrize(
    ("alpha", "value"),
    [(2**1100, 2.0**-1000), (Fraction(2**1100), 2.0**-1000), (Fraction(1, 2**1100), 2.0**1000)],
    ids=["integer", "large fraction", "small fraction"],
)
def test_an_alpha_outside_the_range_of_float64_is_named(alpha, value):
    with pytest.raises((TypeError, ValueError), match="alpha"):
        ozaki.einsum("i->i", [value], alpha=alpha, **EXACT)


@each_of(PRODUCTS)
@pytest.mark.parametrize(
    ("value", "dtype"), [(2**53 + 1, "i8"), (-(2**53) - 1, "i8"), (2**63 - 1, "i8"), (2**64 - 1, "u8")]
)
def test_integers_that_float64_would_round_are_refused(call, value, dtype, xp):
    integers, ones = xp.asarray(np.array([[value, 1]], dtype)), xp.ones((2, 1))
    for a, b in (integers, ones), (ones.T, integers.T):
        with pytest.raises(ValueError, match="integers that float64 would round"):
            call(a, b, **EXACT)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ozaki.einsum("ij->", x, out=np.zeros(()), **EXACT),
        lambda x: ozaki.dsyrk(1, x, **EXACT),
        lambda x: ozaki.zgemm(1, [[1.0]], [[1.0]], -1, x, **EXACT),
        lambda x: ozaki.dgemm(1, x.astype(object), [[1.0]], **EXACT),
        lambda x: ozaki.matmul(x.astype(object), [[1.0]], **EXACT),
        lambda x: ozaki.matmul([[2**70 + 1]], [[1.0]], **EXACT),
        lambda x: ozaki.matmul(pytest.importorskip("torch").tensor(x), np.ones((1, 1)), **EXACT),
    ],
)
def test_such_integers_are_refused_in_every_other_place(call):
    with pytest.raises((TypeError, ValueError), match=r'"exact" cannot .* integers'):
        call(np.array([[2**53 + 1]]))


@pytest.mark.parametrize(
    "row",
    [[2**53 + 1, -(2.0**53), 0], [2**63 + 1, -(2**63), 0], np.array(CANCELLING, object)],
    ids=["list with a float", "list past int64", "floats as objects"],
)
def test_python_numbers_are_exact_or_refused(row):
    try:
        result = ozaki.matmul(row, np.ones(3, int), **EXACT)
    except (TypeError, ValueError) as error:
        assert "exact" in str(error)
    else:
        assert result == 1


@each_of(PRODUCTS)
def test_large_integers_that_float64_holds_are_multiplied(call, device, xp):
    with emulated(device, **EXACT):
        result = call(xp.asarray(np.array([[2**62, 1, -(2**62)]])), xp.ones((3, 1)))
    assert_equal(result, np.ones((1, 1)))


def test_integers_stay_whole_beside_single_precision_and_among_themselves(device, xp):
    a = xp.asarray(np.array([[2**24 + 1, -(2**24)]]))
    with emulated(device, **EXACT):
        assert_equal(ozaki.sgemm(1, a, xp.ones((2, 1), "f4")), np.ones((1, 1), "f4"))
    assert_equal(
        ozaki.matmul(xp.asarray(np.array([[2**53 + 1, -(2**53)]])), xp.ones(2, int), **EXACT), np.array([1])
    )


@pytest.mark.parametrize("kind", [np.float16, Fraction])
@pytest.mark.parametrize("subscripts", ["i,j,k->k", "i,i,k", "...,j,j", "i,j,k->"])
def test_a_network_whose_intermediate_is_one_number(kind, subscripts):
    x = np.array([kind(1), kind(2), kind(4)])
    expected = np.einsum(subscripts, *[x.astype(float)] * 3)
    assert np.array_equal(ozaki.einsum(subscripts, x, x, x, **EXACT), expected)


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_gelu_of_python_objects_is_refused_by_name(shape):
    with pytest.raises(TypeError, match="gelu needs a floating-point result"):
        ozaki.matmul(np.ones(shape, object), np.ones(shape), activation="gelu")
