"""Calls that NumPy takes, and so must we; and arguments that are not numbers, which we must not."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from api_helpers import PRODUCTS, assert_equal, each_of, emulated, host, integers, normal

import ozaki

A, B = integers(0, (2, 3)), integers(1, (3, 4))


@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize(
    ("subscripts", "spelled", "shapes"),
    [
        ("i...->i", "iab->i", [(2, 3, 4)]),
        ("...->", "ab->", [(2, 3)]),
        ("i...,...j->ij", "iab,abj->ij", [(2, 3, 4), (3, 4, 5)]),
        ("...ij,...jk->ik", "abij,bjk->ik", [(2, 3, 2, 4), (1, 4, 3)]),
        ("...i,...i,i->i", "ai,ai,i->i", [(3, 2), (3, 2), (2,)]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_sum_over_an_ellipsis(subscripts, spelled, shapes, dtype, xp):
    operands = [integers(seed, shape, dtype) for seed, shape in enumerate(shapes)]
    assert_equal(ozaki.einsum(subscripts, *map(xp.asarray, operands)), np.einsum(spelled, *operands))


def test_a_sum_over_an_ellipsis_interleaved_and_emulated(device, xp):
    with emulated(device):
        assert_equal(ozaki.einsum(xp.asarray(A), [0, ...], xp.asarray(B), [..., 1], [0, 1]), A @ B)


@pytest.mark.parametrize("optimize", [0, 1, np.False_, np.True_, np.int64(1)], ids=repr)
def test_optimize_may_be_anything_that_means_a_bool(optimize):
    a, b, c = integers(0, (9, 2)), integers(1, (2, 9)), integers(2, (9, 1))
    with ozaki.record() as log:
        assert_equal(ozaki.einsum("ij,jk,kl", a, b, c, optimize=optimize), a @ b @ c)
    assert sorted(log[0].shape) == ([1, 2, 9] if optimize else [2, 9, 9])


@pytest.mark.parametrize("optimize", [2, -1, 0.5])
def test_any_other_number_as_optimize_is_named(optimize):
    with pytest.raises(ValueError, match="optimize must be"):
        ozaki.einsum("ij,jk", A, B, optimize=optimize)


@pytest.mark.parametrize("subscripts", ["ij,jk", "ij,ij->ij", "ij,jk->k", "ij->ji", "ij,jk,kl"])
@pytest.mark.parametrize(
    ("own", "keywords"),
    [
        ("f8", {"dtype": "c16"}),
        ("f4", {"dtype": float}),
        ("i1", {"dtype": "f4"}),
        ("i1", {"dtype": "i8"}),
        ("f8", {"dtype": "f4", "casting": "same_kind"}),
        ("f8", {"dtype": "i8", "casting": "unsafe"}),
        ("f8", {"out": "f4", "casting": "same_kind"}),
        ("f8", {"out": "i4", "casting": "unsafe"}),
        ("f8", {"casting": "no", "order": "C"}),
        ("f8", {"order": "F"}),
        ("i8", {"order": "F"}),
    ],
    ids=str,
)
def test_numpys_einsum_keywords(subscripts, own, keywords, xp):
    operands = [integers(seed, (3, 3), own) for seed in range(subscripts.count(",") + 1)]
    expected = np.einsum(subscripts, *(x.astype(float) for x in operands))
    expected, keywords = expected.astype(keywords.get("out") or keywords.get("dtype", own)), dict(keywords)
    if "out" in keywords:
        keywords["out"] = xp.zeros(expected.shape, expected.dtype)
    result = ozaki.einsum(subscripts, *map(xp.asarray, operands), **keywords)
    assert_equal(result, expected)
    assert result is keywords.get("out", result)
    if "order" in keywords:
        assert result.flags[keywords["order"] + "_CONTIGUOUS"]


@pytest.mark.parametrize("order", ["A", "K"])
def test_the_order_follows_the_operands_only_on_request(order, device, xp):
    a, b = xp.asarray(np.asfortranarray(A)), xp.asarray(np.asfortranarray(B))
    with emulated(device, 3):
        assert ozaki.einsum("ij,jk", a, b, order=order).flags.f_contiguous
        assert ozaki.einsum("ij,jk", xp.asarray(A), xp.asarray(B), order=order).flags.c_contiguous
        assert ozaki.einsum("ij,jk", a, b).flags.c_contiguous


def test_dtype_widens_the_arithmetic(device, xp):
    with emulated(device):
        result = ozaki.einsum("k,k", xp.asarray([1, 2.0**-30], "f4"), xp.ones(2, "f4"), dtype=float)
    assert host(result).item() == 1 + 2.0**-30


def test_dtype_casts_objects_too():
    result = ozaki.einsum("ij,jk", (A + 0.5).astype(object), B, dtype=int, casting="unsafe")
    assert_equal(result, (A + 0.5).astype(int) @ B.astype(int))


def test_a_real_dtype_keeps_the_imaginary_part_of_an_out_that_is_added(xp):
    out = xp.full((2, 4), 1j)
    assert_equal(
        ozaki.einsum("ij,jk", xp.asarray(A), xp.asarray(B), dtype=float, out=out, beta=1), A @ B + 1j
    )


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"dtype": "f4"}, TypeError, "dtype=float32 under casting='safe'"),
        ({"dtype": "i8", "casting": "same_kind"}, TypeError, "dtype=int64"),
        ({"out": np.zeros((2, 4), "f4")}, TypeError, "cannot safely cast"),
        ({"out": np.zeros((2, 4), "c16"), "casting": "no"}, TypeError, "out's complex128"),
        ({"casting": "any"}, ValueError, "casting"),
        ({"order": "Z"}, ValueError, "order must be"),
    ],
)
def test_a_bad_einsum_keyword_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        ozaki.einsum("ij,jk", A, B, **keywords)


MANY_AXES = {
    **PRODUCTS,
    "einsum": lambda a, b: ozaki.einsum("...ij,...jk", a, b),
    "einsum with an output": lambda a, b: ozaki.einsum("...ij,...jk->...ik", a, b),
    "out and bias": lambda a, b: ozaki.matmul(
        a, b, np.zeros((*a.shape[:-1], 4)), bias=np.zeros((1,) * a.ndim)
    ),
}


@each_of(MANY_AXES, but=["dgemm"])
@pytest.mark.parametrize("count", [33, 60])
def test_more_than_32_batch_axes(call, count, device):
    stack, batch = integers(0, (2, 3, 2, 3)), (2, *(1,) * (count - 2), 3)
    with emulated(device):
        result = call(stack.reshape(*batch, 2, 3), B)
    assert_equal(result, (stack @ B).reshape(*batch, 2, 4))


def test_more_than_32_batch_axes_natively_and_explained():
    shape = (2, *(1,) * 32, 2, 3)
    for dtype in float, int:
        a, b = integers(0, shape, dtype), B.astype(dtype)
        assert_equal(ozaki.matmul(a, b, method="native"), np.matmul(a, b))
        assert ozaki.explain(a, b).batch == 2


def test_more_than_32_batch_axes_in_dask():
    pytest.importorskip("dask.array")
    import ozaki.dask

    a = A.reshape((1,) * 33 + A.shape)
    assert_equal(ozaki.dask.matmul(a, B).compute(scheduler="synchronous"), np.matmul(a, B))


@pytest.mark.parametrize("name", ["alpha", "beta"])
@pytest.mark.parametrize(
    "value", ["2", b"2", np.str_("2"), ["2"], [1, 2], {}, np.datetime64(2, "s")], ids=repr
)
def test_a_scalar_that_is_not_a_number_is_named(name, value):
    scalars, c = {"alpha": 1, "beta": 1, name: value}, np.ones((2, 2), order="F")
    for call in (
        lambda: ozaki.dgemm(a=A, b=A.T, c=c, overwrite_c=1, **scalars),
        lambda: ozaki.zherk(a=A, c=c, **scalars),
        lambda: ozaki.einsum("ij,kj", A, A, out=c, **scalars),
    ):
        with pytest.raises(TypeError, match=f"{name} must be one number"):
            call()
    assert (c == 1).all()


@pytest.mark.parametrize("value", [None, "2", [["2"]], [[None]], {}, np.array([["2"]], object)], ids=repr)
def test_a_blas_operand_that_is_not_numbers_is_refused(value):
    calls = [
        lambda: ozaki.dgemm(1, value, 1),
        lambda: ozaki.cgemm(1, 1, value),
        lambda: ozaki.dsyrk(1, value),
    ]
    for call in calls + [lambda: ozaki.dgemm(1, 1, 1, 1, value)] * (value is not None):
        with pytest.raises(TypeError, match="must hold numbers"):
            call()


@each_of(PRODUCTS)
def test_text_is_not_multiplied(call):
    with pytest.raises(TypeError, match="must hold numbers"):
        call(np.array([["2"]]), np.ones((1, 1)))


@pytest.mark.parametrize(
    "duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy], ids=["pickle", "copy"]
)
@pytest.mark.parametrize(
    ("shape", "side", "dtype"),
    [
        ((3, 3), "left", "f8"),
        ((3, 3), "right", "c16"),
        ((2, 3, 3), "right", "f4"),
        ((3,), "left", "f8"),
        ((3, 3), "left", "i8"),
    ],
    ids=str,
)
def test_a_prepared_operand_can_be_pickled(duplicate, shape, side, dtype, device, xp):
    x, partner = integers(0, shape, dtype), integers(1, (3, 3))
    given = xp.asarray(x.copy())
    prepared = ozaki.prepare(given, side, method="ozaki2", device=device)
    given[...] = 0
    again, order = duplicate(prepared), 1 if side == "left" else -1
    assert (again.shape, again.dtype, again.side) == (shape, dtype, side)
    with emulated(device):
        result = ozaki.matmul(*(again, xp.asarray(partner))[::order])
    assert isinstance(result, xp.ndarray)
    assert_equal(result, np.matmul(*(x, partner)[::order]))


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_a_pickled_operand_remembers_its_library(library):
    x = pytest.importorskip(library).asarray(A.astype("f4"))
    again = pickle.loads(pickle.dumps(ozaki.prepare(x, "left", method="ozaki2", device="cpu")))
    with emulated("cpu"):
        result = ozaki.matmul(again, B.astype("f4"))
    assert type(result) is type(x)
    assert result.tolist() == (A @ B).tolist()


@pytest.mark.parametrize("count", [30_000, 100_000])
@pytest.mark.parametrize(
    "call",
    [
        lambda s, **options: ozaki.matmul(s, s, **options),
        lambda s, **options: ozaki.matmul(s, s[0], **options),
        lambda s, **options: ozaki.explain(s, s, **options),
        lambda s, **options: ozaki.einsum("bij,bkj->bik", s, s, accuracy="exact", **options),
    ],
    ids=["matmul", "broadcast", "explain", "einsum"],
)
def test_many_tiny_matrices_are_refused_before_a_small_cap_is_far_overstepped(call, count):
    stack = normal(0, (count, 2, 2))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"workspace .* too small"):
            call(stack, method="ozaki2", workspace=2**21, device="cpu")
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
