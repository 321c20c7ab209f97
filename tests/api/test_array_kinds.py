"""Arrays that are more than their numbers: each gets its own library's result, or an error that names it."""

import numpy as np
import pytest
import scipy.sparse
from api_helpers import PRODUCTS, assert_equal, each_of, emulated, integers

import ozaki

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")

A, B = integers(0, (2, 2)), integers(1, (2, 2))
LEFT_OR_RIGHT = pytest.mark.parametrize("order", [1, -1], ids=["left", "right"])

# Each passes a matrix as some argument other than the two factors of a product.
OTHER_PLACES = {
    "explain": lambda x: ozaki.explain(x, B),
    "bias": lambda x: ozaki.matmul(A, B, bias=x),
    "third operand": lambda x: ozaki.einsum("ij,jk,kl", A, B, x),
    "lone operand": lambda x: ozaki.einsum("ij->i", x),
    "elementwise": lambda x: ozaki.einsum("ij,ij->ij", A, x),
    "c of gemm": lambda x: ozaki.zgemm(1, A, B, 1, x),
    "a of syrk": lambda x: ozaki.dsyrk(1, x),
    "c of herk": lambda x: ozaki.zherk(1, A, 1, x),
}


class Plain(np.ndarray):
    pass


class Metres(np.ndarray):
    """Tracks a unit: its products count their factors' powers of the metre."""

    power = 1

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        result = getattr(ufunc, method)(*map(np.asarray, inputs), **keywords).view(Metres)
        powers = [getattr(x, "power", 0) for x in inputs]
        result.power = sum(powers) if ufunc in (np.matmul, np.multiply) else max(powers)
        return result


class Wrapper:
    """Wraps an array. It is no ndarray, but NumPy hands it every operation."""

    shape, ndim = (2, 2), 2

    def __array__(self, dtype=None, copy=None):
        return A

    def __array_ufunc__(self, *arguments, **keywords):
        return "its own result"

    def __array_function__(self, function, types, arguments, keywords):
        return getattr(self, function.__name__, "its own result")  # numpy.shape comes here too.


def masked(dtype=float):
    return np.ma.array([[1, 99], [3, 4]], dtype, mask=[[0, 1], [0, 0]])


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@each_of(PRODUCTS)
@LEFT_OR_RIGHT
@pytest.mark.parametrize("dtype", [float, int])
def test_a_masked_entry_is_never_multiplied(call, order, dtype, xp):
    with pytest.raises(ValueError, match="masked entries"):
        call(*(masked(dtype), xp.asarray(B, dtype))[::order])


@each_of(OTHER_PLACES)
def test_a_masked_entry_is_refused_in_every_other_place(call):
    with pytest.raises(ValueError, match="masked entries"):
        call(masked())


def test_a_mask_on_out_or_on_a_scalar_is_refused():
    with pytest.raises(ValueError, match="masked entries"):
        ozaki.einsum("ij,jk", A, B, out=masked(), beta=1)
    with pytest.raises(TypeError, match=r"alpha .* masked"):
        ozaki.dgemm(np.ma.masked, A, B)


@each_of(PRODUCTS, "matmul", "einsum", "dot")
@pytest.mark.parametrize(
    ("partner", "cause"),
    [(masked(), "masked"), (scipy.sparse.csr_array(B), "sparse")],
    ids=["masked", "sparse"],
)
def test_a_partner_with_units_hides_no_mask_and_no_sparse_array(call, partner, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(partner, A.view(Metres))


def test_a_mask_inside_a_list_or_a_dask_array_is_refused():
    with pytest.raises(ValueError, match="masked"):
        ozaki.matmul(pytest.importorskip("dask.array").from_array(masked()), B)
    with pytest.raises(ValueError, match="masked"):
        ozaki.matmul(list(masked()), B)


@each_of(PRODUCTS)
@pytest.mark.parametrize("kind", ["no mask", "empty mask", "subclass", "matrix", "memmap", "frame", "dask"])
def test_kinds_that_are_just_their_numbers_are_emulated(call, kind, device, tmp_path):
    def convert(x, name):
        if kind == "memmap":
            np.save(tmp_path / name, x)
            return np.load(tmp_path / name, mmap_mode="r")
        return {
            "no mask": lambda: np.ma.array(x),
            "empty mask": lambda: np.ma.array(x, mask=False),
            "subclass": lambda: x.view(Plain),
            "matrix": lambda: np.matrix(x),
            "frame": lambda: pytest.importorskip("pandas").DataFrame(x, ["y", "x"], ["y", "x"]),
            "dask": lambda: pytest.importorskip("dask.array").from_array(x, 1),
        }[kind]()

    with emulated(device):
        result = call(convert(A, "a.npy"), convert(B, "b.npy"))
    assert_equal(result, A @ B)
    assert not np.ma.is_masked(result)


@each_of(PRODUCTS, "matmul", "grouped_matmul", "dot")
@LEFT_OR_RIGHT
@pytest.mark.parametrize("kind", [np.matrix, Plain, np.ma.MaskedArray])
@pytest.mark.parametrize("dtype", [float, int])
def test_a_subclass_keeps_its_type_as_in_numpy(call, order, kind, dtype):
    a, b = (A.astype(dtype).view(kind), B.astype(dtype))[::order]
    result = call(a, b)
    assert type(result) is kind
    assert_equal(result, np.asarray(a) @ np.asarray(b))


def test_the_subclass_of_a_bias_or_an_out_counts_too():
    assert type(ozaki.matmul(A, B, bias=B.view(Plain))) is Plain
    assert type(ozaki.matmul(A.view(Plain), np.matrix(B))) is np.matrix
    out = np.zeros((2, 2)).view(Plain)
    assert ozaki.matmul(np.matrix(A), B, out) is out
    assert_equal(out, A @ B)


@each_of(PRODUCTS, "matmul", "dot")
def test_a_matrix_times_a_vector_is_a_row_as_in_numpy(call):
    assert_equal(call(np.matrix(A), B[0]), np.asarray(np.matrix(A) @ B[0]))


@each_of(PRODUCTS, "matmul", "dot")
@pytest.mark.parametrize("rows", [1, 2])
def test_a_stack_times_a_matrix_stays_a_stack(call, rows):
    stack = integers(2, (3, rows, 2))
    assert_equal(call(stack, np.matrix(B)), stack @ B)


@each_of(PRODUCTS, "matmul", "grouped_matmul")
def test_units_are_tracked_by_their_own_class(call):
    for a, b, power in (A.view(Metres), B, 1), (A, B.view(Metres), 1), (A.view(Metres), B.view(Metres), 2):
        result = call(a, b)
        assert (type(result), result.power) == (Metres, power)
        assert_equal(result, A @ B)


def test_units_pass_through_the_epilogue_and_a_prepared_partner():
    result = ozaki.matmul(ozaki.prepare(A, "left"), B, bias=A.view(Metres), activation="relu")
    assert type(result) is Metres
    assert_equal(result, np.maximum(A @ B + A, 0))


@each_of(PRODUCTS, "matmul", "grouped_matmul", "einsum", "tensordot", "dot")
@LEFT_OR_RIGHT
def test_a_class_that_overrides_numpy_is_asked(call, order):
    assert call(*(Wrapper(), B)[::order]) == "its own result"


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ozaki.matmul(x, B, accuracy="exact"),
        lambda x: ozaki.dot(B, x, accuracy=80),
        lambda x: ozaki.matmul(x, B, np.zeros((2, 2))),
        lambda x: ozaki.matmul(A, B, x),
        lambda x: ozaki.einsum("ij,jk", x, B, dtype=complex),
        lambda x: ozaki.prepare(x, "left"),
        lambda x: ozaki.explain(A, x),
        lambda x: ozaki.dgemm(1, x, B),
        lambda x: ozaki.dsyrk(1, A, 1, x),
        lambda x: ozaki.einsum("ij,jk", A, B, alpha=x[0, :1]),
    ],
)
def test_units_are_refused_where_their_class_cannot_do_the_work(call):
    with pytest.raises(TypeError, match="Metres has arithmetic of its own"):
        call(A.copy().view(Metres))


@pytest.mark.parametrize("kind", [masked, lambda: np.matrix(A), lambda: A.view(Metres)])
def test_transpose_keeps_the_class_and_the_mask(kind):
    x = kind()
    result = ozaki.transpose(x)
    assert type(result) is type(x)
    assert result.tolist() == x.T.tolist()


@each_of(PRODUCTS)
def test_labels_in_another_order_are_not_paired_by_position(call, pd):
    left, right = pd.DataFrame([[1.0, 2]], columns=["x", "y"]), pd.DataFrame([[10.0], [1]], index=["y", "x"])
    try:
        result = call(left, right)
    except ValueError as error:
        assert "labels" in str(error)
    else:
        assert_equal(result, (left @ right).to_numpy())


@pytest.mark.parametrize(
    "call",
    [
        lambda xy, yx: ozaki.explain(xy, yx),
        lambda xy, yx: ozaki.matmul(xy, yx["x"]),
        lambda xy, yx: ozaki.matmul(xy["x"], yx),
        lambda xy, yx: ozaki.dot(xy["x"], yx["x"]),
        lambda xy, yx: ozaki.matmul(xy, xy, bias=yx["x"]),
        lambda xy, yx: ozaki.matmul(xy, A, bias=yx),
        lambda xy, yx: ozaki.einsum("ij,ij->ij", xy, yx),
        lambda xy, yx: ozaki.einsum("ii", yx),
        lambda xy, yx: ozaki.tensordot(xy, yx, (0, 0)),
        lambda xy, yx: ozaki.dgemm(1, yx, xy, trans_a=1),
        lambda xy, yx: ozaki.dgemm(1, xy, xy, 1, yx),
        lambda xy, yx: ozaki.dsyrk(1, xy, 1, yx),
    ],
)
def test_labels_are_compared_on_every_axis_that_is_paired(call, pd):
    with pytest.raises(ValueError, match="labels are not aligned"):
        call(pd.DataFrame(A, ["x", "y"], ["x", "y"]), pd.DataFrame(B, ["y", "x"], ["x", "y"]))


def test_labels_are_compared_when_a_bias_needs_a_gradient(pd):
    bias = pytest.importorskip("torch").zeros(2, requires_grad=True)
    with pytest.raises(ValueError, match="labels are not aligned"):
        ozaki.matmul(pd.DataFrame(A, columns=["x", "y"]), pd.DataFrame(B, ["y", "x"]), bias=bias)


def test_labels_on_axes_that_are_not_paired_may_differ(pd):
    left, right = pd.DataFrame(A, ["y", "x"], ["x", "y"]), pd.DataFrame(B, ["x", "y"], ["y", "x"])
    assert_equal(ozaki.matmul(left, right), (left @ right).to_numpy())
    assert_equal(ozaki.dgemm(1, left, left, trans_b=1), (left @ left.T).to_numpy())
    assert_equal(ozaki.einsum("ij,ki->jk", left, right), (left.T @ right.T).to_numpy())


@each_of(PRODUCTS)
@LEFT_OR_RIGHT
@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_matrix, scipy.sparse.dok_array])
def test_a_sparse_factor_is_named(call, order, kind):
    with pytest.raises(TypeError, match="is sparse"):
        call(*(kind(A), B)[::order])


@each_of(OTHER_PLACES)
def test_a_sparse_array_is_named_in_every_other_place(call):
    with pytest.raises(TypeError, match="is sparse"):
        call(scipy.sparse.csr_array(A))


def test_the_transpose_of_a_sparse_array_is_sparse():
    assert_equal(ozaki.transpose(scipy.sparse.csr_array(A)).toarray(), A.T)


@each_of(PRODUCTS, "matmul", "dot")
def test_a_sum_of_python_integers_stays_a_python_integer(call):
    result = call(np.array([2**40], object), np.array([3], object))
    assert type(result) is int and result == 3 * 2**40


def test_an_inner_product_of_objects_can_be_activated():
    assert ozaki.matmul(np.array([1, -2], object), np.ones(2), activation="relu") == 0


@each_of(PRODUCTS, "matmul", "dgemm")
def test_a_numpy_array_of_bfloat16_holds_numbers(call):
    assert_equal(call(A.astype(pytest.importorskip("ml_dtypes").bfloat16), B), A @ B)


@each_of(PRODUCTS, "matmul", "einsum", "tensordot")
def test_a_list_times_a_jax_array_of_integers(call):
    jnp = pytest.importorskip("jax.numpy")
    assert call([[1, 2]], jnp.asarray([[3], [4]])).tolist() == [[11]]


def test_a_sparse_jax_array_is_named():
    with pytest.raises(TypeError, match="is sparse"):
        ozaki.matmul(pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(A), B)


@pytest.mark.gpu
@each_of(PRODUCTS)
def test_an_object_with_nothing_but_the_cuda_array_interface(call):
    class Lent:
        def __init__(self, values):
            self.array = pytest.importorskip("cupy").asarray(values)
            self.__cuda_array_interface__ = self.array.__cuda_array_interface__

    with emulated("cuda"):
        assert_equal(call(Lent(A), Lent(B)), A @ B)
