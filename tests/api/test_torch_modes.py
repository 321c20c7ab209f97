"""Tensors that are more, or less, than the numbers at an address, and calls that PyTorch is recording."""

import numpy as np
import pytest
from api_helpers import PRODUCTS, WRITERS, assert_equal, each_of, integers

import ozaki

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Sparse CSR"
)

A, B = torch.tensor(integers(0, (2, 2))), torch.tensor(integers(1, (2, 2)))

# Each passes a tensor as a different argument.
PLACES = {
    **{f"a of {name}": lambda x, call=call: call(x, B) for name, call in PRODUCTS.items()},
    **{f"b of {name}": lambda x, call=call: call(A, x) for name, call in PRODUCTS.items()},
    **{f"out of {name}": lambda x, call=call: call(A, B, x) for name, call in WRITERS.items()},
    "bias": lambda x: ozaki.matmul(A.numpy(), B.numpy(), bias=x),
    "beside a gradient": lambda x: ozaki.matmul(x, B.clone().requires_grad_()),
    "lone operand": lambda x: ozaki.einsum("ij->i", x),
    "c of gemm": lambda x: ozaki.dgemm(1, A, B, 1, x),
    "a of syrk": lambda x: ozaki.dsyrk(1, x),
}


FOLLOWED = [
    f"{x} of {name}" for x in "ab" for name in ("matmul", "grouped_matmul", "einsum", "tensordot", "dot")
]
FOLLOWED += ["bias", "beside a gradient", "lone operand"]


@each_of(PLACES, *FOLLOWED)
def test_a_tangent_and_a_trace_follow_the_operand(call):
    from torch.fx.experimental.proxy_tensor import make_fx

    with forward_ad.dual_level():  # Each call is affine.
        tangent = forward_ad.unpack_dual(call(forward_ad.make_dual(A.clone(), B))).tangent
    assert tangent.tolist() == (call(A + B) - call(A)).tolist()
    for traced in torch.jit.trace(call, A.clone(), check_trace=False), make_fx(lambda x: call(x))(A.clone()):
        assert traced(2 * B).tolist() == call(2 * B).tolist()


@each_of(PLACES, but=[*FOLLOWED, "a of prepare right", "b of prepare left"])
def test_a_tangent_is_never_dropped(call):
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode tangent"):
        call(forward_ad.make_dual(A.clone(), B))


def test_a_scalars_tangent_or_gradient_is_never_dropped():
    with forward_ad.dual_level(), pytest.raises(TypeError, match=r"alpha .* tangent"):
        ozaki.dgemm(forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0)), A, B)
    with pytest.raises(TypeError, match=r"beta .* gradient"):
        ozaki.einsum("ij,jk", A, B, out=A.clone(), beta=torch.tensor(2.0, requires_grad=True))


def test_a_tangent_flows_through_pytorchs_own_products_and_is_not_required():
    with forward_ad.dual_level():
        assert_equal(ozaki.matmul(A, B), (A @ B).numpy())
        dual = forward_ad.make_dual(A.half(), B.half())
        assert forward_ad.unpack_dual(ozaki.matmul(dual, B.half())).tangent.tolist() == (B @ B).tolist()
        assert forward_ad.unpack_dual(ozaki.transpose(dual)).tangent.tolist() == B.T.tolist()


@each_of(PLACES, but=FOLLOWED)
def test_a_trace_never_freezes_a_result(call):
    with pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(call, A.clone())


@each_of(PRODUCTS, "dgemm", "prepare left")
def test_other_tracers_and_transformations_are_named(call):
    from torch.fx.experimental.proxy_tensor import make_fx

    with pytest.raises(RuntimeError, match="cannot be traced"):
        make_fx(lambda x: call(x, B))(A)
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.func.vmap(lambda x: call(x, B))(A[None])
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.func.jvp(lambda x: call(x, B), (A,), (B,))


def test_any_function_takes_constants_inside_a_transformation():
    assert_equal(torch.func.grad(lambda x: (x * ozaki.dgemm(1, A, B)).sum())(A), (A @ B).numpy())


@each_of(PLACES)
def test_a_sparse_tensor_is_named(call):
    for sparse in A.to_sparse(), A.to_sparse_csr():
        with pytest.raises(TypeError, match="is sparse"):
            call(sparse)


def test_a_subclass_with_its_own_arithmetic_is_asked_or_named():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            result = super().__torch_function__(function, types, arguments, keywords)
            return result * 2 if function in (torch.matmul, torch.einsum) else result

    x = A.as_subclass(Doubling)
    assert ozaki.matmul(x, B).tolist() == ozaki.einsum("ij,jk", x, B).tolist() == (2 * A @ B).tolist()
    with pytest.raises(TypeError, match="Doubling has arithmetic of its own"):
        ozaki.dgemm(1, x, B)


def test_a_gradient_of_zeros_that_has_no_memory():
    """The backward pass of `sgn` hands on such a tensor."""
    x = A.clone().requires_grad_()
    ozaki.matmul(x, B).sgn().sum().backward()
    assert_equal(x.grad, np.zeros((2, 2)))


def test_a_tensor_whose_storage_was_freed_is_not_read():
    x = A.clone()
    x.untyped_storage().resize_(0)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=r"storage|memory"):
        ozaki.matmul(x, B)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ozaki.matmul(x, B),
        lambda x: ozaki.matmul(x, B.numpy().astype(int), out=x),
        lambda x: ozaki.einsum("ij,ij->ij", x, x),
        lambda x: ozaki.dot(x, 2.0),
        lambda x: ozaki.dsyrk(1, x),
    ],
    ids=["matmul", "out", "elementwise", "scalar", "syrk"],
)
def test_an_empty_tensor(call):
    result = call(torch.zeros((0, 2), dtype=torch.float64))
    assert (type(result), result.dtype, len(result)) == (torch.Tensor, torch.float64, 0)


def test_a_blas_routine_casts_unsigned_tensors():
    assert_equal(ozaki.dgemm(1, A.abs().to(torch.uint16), B), (A.abs() @ B).numpy())


def test_a_scalar_may_be_a_tensor_of_any_type():
    assert_equal(ozaki.dgemm(torch.tensor(2, dtype=torch.bfloat16), A, B), (2 * A @ B).numpy())


@pytest.mark.parametrize("kind", ["tensor", "list"])
def test_overwriting_c_returns_a_tensor(kind):
    c = [1.0, 1.0] if kind == "list" else torch.ones(2, dtype=torch.float64)
    result = ozaki.dgemm(1, A, B[0], 1, c, overwrite_c=1)
    assert isinstance(result, torch.Tensor) and result.tolist() == (A @ B[0] + 1).tolist()


def test_a_diagonal_is_a_view_as_in_pytorch():
    x = A.clone()
    ozaki.einsum("ii->i", x).zero_()
    assert x.diagonal().tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_compiled_function_computes_each_call_anew():
    compiled = torch.compile(lambda x: ozaki.einsum("ij,ij->ij", x + 1, x), backend="eager")
    for x in A, B:
        assert_equal(compiled(x), ((x + 1) * x).numpy())
