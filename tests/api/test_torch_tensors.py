import numpy as np
import pytest
from api_helpers import assert_equal, emulated, integers, normal

import ozaki

torch = pytest.importorskip("torch")


@pytest.fixture
def tensor(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    return lambda array, **keywords: torch.tensor(array, device=device, **keywords)


def assert_same(result, expected, exactly=True):
    assert isinstance(result, torch.Tensor)
    torch.testing.assert_close(result, expected, **({"rtol": 0, "atol": 0} if exactly else {}))


def test_every_function_returns_a_tensor_on_the_operands_device(tensor, device):
    a, b = tensor(integers(0, (4, 6)))[:, ::2], tensor(integers(1, (5, 3))).T
    with emulated(device, 8):
        results = [
            ozaki.matmul(a, b),
            ozaki.matmul(a.cpu().numpy(), b),
            ozaki.matmul(ozaki.prepare(a, "left"), b.cpu().numpy()),
            ozaki.dgemm(1, a, b),
            ozaki.dot(a, b),
            ozaki.tensordot(a, b, 1),
            ozaki.transpose(ozaki.einsum("ij,jk->ki", a, b)),
            *ozaki.grouped_matmul([a], [b]),
        ]
    for result in results:
        assert_same(result, a @ b)
    assert_same(ozaki.dsyrk(1, a), (a @ a.T).triu())
    assert_same(ozaki.matmul(a[0], a[0]), a[0] @ a[0])
    assert ozaki.explain(a, b.clone().requires_grad_()).shape == (4, 5, 3)


def test_operands_and_result_are_not_copied(tensor, addresses_seen):
    a, b = tensor(normal(0, (4, 6)))[:, ::2], tensor(normal(1, (5, 3))).T
    result = ozaki.matmul(a, b, method="ozaki2")
    assert addresses_seen == [{"a": a.data_ptr(), "b": b.data_ptr(), "out": result.data_ptr()}]


def test_lazy_conjugation_and_negation_are_honoured(tensor, device):
    a = tensor(integers(0, (3, 3), "complex128"))
    negated = a.conj().imag
    assert a.mH.is_conj() and negated.is_neg()
    with emulated(device, 3):
        assert_same(ozaki.matmul(a.mH, a), a.mH @ a)
        assert_same(ozaki.matmul(negated, a.real), -a.imag @ a.real)
        assert_same(ozaki.zgemm(1, a, a, 1, a.mH, overwrite_c=1), a @ a + a.mH)
    with pytest.raises(ValueError, match="lazily conjugated"):
        ozaki.matmul(a, a, a.clone().conj())


def test_writes_in_place_are_seen_by_the_caller_and_by_autograd(tensor, device):
    a = tensor(integers(0, (3, 3)))
    c = a.clone().T
    loss = (c * a.clone().requires_grad_()).sum()
    with emulated(device, 3):
        assert ozaki.matmul(a, a, c) is c
        assert ozaki.einsum("ij,jk", a, a, out=c, beta=1) is c
        assert ozaki.dgemm(1, a, a, 1, c, overwrite_c=1) is c
    assert_same(c, 3 * a @ a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.bfloat16])
def test_other_types_get_pytorchs_result(dtype):
    a = torch.tensor(integers(0, (3, 3))).to(dtype)
    assert_same(ozaki.matmul(ozaki.prepare(a, "left"), a, bias=1, activation="relu"), (a @ a + 1).relu())
    assert_same(ozaki.einsum("ij,jk", a, a, out=torch.ones_like(a), beta=1), a @ a + 1)
    assert_same(ozaki.dot(a, a), a @ a)
    assert_same(ozaki.grouped_matmul([a], [a])[0], a @ a)


@pytest.mark.parametrize("types", ["dd", "DD", "dD", "fd"])
@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 4), (4, 2)), ((4,), (4,)), ((2, 3, 4), (4,)), ((4,), (2, 4, 3)), ((2, 1, 3, 4), (3, 4, 2))],
    ids=str,
)
def test_gradients_are_pytorchs(left, right, types, tensor):
    a, b = (tensor(integers(0, s, t), requires_grad=True) for s, t in zip((left, right), types, strict=True))
    result = ozaki.matmul(a, b, method="ozaki2", fallback="raise")
    expected = a.to(result.dtype) @ b.to(result.dtype)
    weights = tensor(integers(2, tuple(result.shape), types[1]))
    assert_same(result, expected)
    for ours, theirs in zip(
        *(torch.autograd.grad(x, (a, b), weights) for x in (result, expected)), strict=True
    ):
        assert_same(ours, theirs)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_first_and_second_derivatives_through_the_epilogue(activation):
    shapes = [(2, 3), (3, 2), (2,)]
    inputs = [torch.tensor(normal(seed, shape), requires_grad=True) for seed, shape in enumerate(shapes)]

    def layer(a, b, bias):
        return ozaki.matmul(a, b, bias=bias, activation=activation)

    assert_same(layer(*inputs), layer(*(x.detach() for x in inputs)), exactly=False)
    assert torch.autograd.gradcheck(layer, inputs) and torch.autograd.gradgradcheck(layer, inputs)


def test_the_backward_pass_keeps_the_forward_calls_options(tensor):
    a, b = tensor(np.ones((1, 1)), requires_grad=True), tensor(np.array([[1e16, 1, -1e16]]))
    with ozaki.options(accuracy="exact"):
        result = ozaki.matmul(a, b)
    with ozaki.options(method="native"):
        result.sum().backward()
    assert a.grad.item() == 1


def test_gradient_past_a_prepared_or_numpy_partner(tensor):
    values = integers(0, (3, 4))
    for partner in (values[::-1], ozaki.prepare(tensor(values), "left"), ozaki.prepare(values, "left")):
        x = tensor(integers(1, (4, 2)), requires_grad=True)
        ozaki.matmul(partner, x, bias=np.ones(2)).sum().backward()
        assert_equal(x.grad.cpu(), values.T @ np.ones((3, 2)))


def test_a_gradient_is_never_dropped_in_silence():
    a = torch.eye(2, dtype=torch.float64, requires_grad=True)
    calls = [
        lambda: ozaki.einsum("ij,jk", a, a, out=torch.empty_like(a)),
        lambda: ozaki.dgemm(1, a, a),
        lambda: ozaki.matmul(a, a, torch.empty_like(a)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="requires a gradient"):
            call()
        with torch.no_grad():
            assert_same(call(), a)


@pytest.mark.gpu
def test_work_is_ordered_on_pytorchs_current_stream():
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    a = torch.zeros((64, 64), dtype=torch.float64, device="cuda")
    with emulated("cuda", 2):
        ozaki.matmul(a + 1, a + 1)  # Compiling the kernels in the next call would hide the race.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            a += 1
            total = ozaki.matmul(a, a).sum().item()
    assert total == 64**3
