"""PyTorch's derivatives, `torch.func`, `torch.compile` and tracing."""

import threading

import numpy as np
import pytest
from api_helpers import integers, normal
from transformed_calls import CANCELLING, CASES, delegate_on_the_cpu_too, each_case, emulating

import ozaki

torch = pytest.importorskip("torch")
func, forward_ad = torch.func, torch.autograd.forward_ad

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.fixture
def tensor(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    return lambda array, grad=False: torch.tensor(array, device=device, requires_grad=grad)


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda function, **more: torch.compile(
        function, **{"backend": "aot_eager", "fullgraph": True} | more
    )


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def with_gradients(function, operands):
    result = function(*operands)
    weights = torch.tensor(integers(9, tuple(result.shape), "D" if result.is_complex() else "d"))
    return result, torch.autograd.grad(result, operands, weights.to(result))


@each_case
def test_gradients_tangents_and_batches_are_pytorchs(case, tensor, device):
    operands, tangents = (tuple(tensor(x, seed == 0) for x in case.operands(seed)) for seed in (0, 5))
    stacked = torch.stack([operands[0], tangents[0]], -1), *operands[1:]

    def transformed(function):
        yield with_gradients(function, operands)
        yield func.jvp(function, operands, tangents)
        yield func.vmap(function, (-1, *[None] * len(operands[1:])))(*stacked)
        yield func.vmap(function)(*map(torch.stack, zip(operands, tangents, strict=True)))

    ours = transformed(case.call)
    for least, expected in zip((3, 3, 1, 1), transformed(lambda *x: case.expected(torch, *x)), strict=True):
        with emulating(device, least):
            assert_same(next(ours), expected)


@pytest.mark.parametrize("dtype", "dD")
def test_gradcheck_in_both_modes(dtype, tensor, device):
    operands = tensor(normal(0, (1, 2), dtype), True), tensor(normal(1, (2, 2), dtype), True)
    keywords = {"fast_mode": True, "check_batched_grad": True}

    def call(a, b):
        return ozaki.einsum("ij,kj->ik", a, b, alpha=2j if dtype == "D" else 3)

    with emulating(device):
        assert torch.autograd.gradcheck(
            call, operands, check_forward_ad=True, check_batched_forward_grad=True, **keywords
        )
    with emulating(device):
        assert torch.autograd.gradgradcheck(call, operands, check_fwd_over_rev=True, **keywords)


@pytest.mark.parametrize("modes", ["ff", "fr", "rf", "rr", "fff", "frf"])
def test_derivatives_of_any_order_in_any_mix_of_modes(modes, tensor, device):
    def derivative(matmul):
        def function(x):
            return matmul(matmul(x, x.T), x)

        for mode in modes:
            function = (func.jacfwd if mode == "f" else func.jacrev)(function)
        return function(tensor(integers(0, (1, 2))))

    with emulating(device):
        result = derivative(ozaki.matmul)
    assert_same(result, derivative(torch.matmul))
    assert result.any()


def test_constants_and_the_epilogue_under_transformations(tensor, device, compiled):
    weights, bias, x = integers(0, (3, 3), "int32"), integers(1, (3,)), tensor(integers(2, (2, 3)))

    def ours(x, right=weights):
        return ozaki.matmul(x, right, bias=bias, activation="relu").sum()

    expected = func.grad_and_value(lambda x: (x @ tensor(weights * 1.0) + tensor(bias)).relu().sum())(x)
    with emulating(device, 5):
        assert_same(func.grad_and_value(ours)(x), expected)
        assert_same(func.grad_and_value(ours)(x, ozaki.prepare(tensor(weights * 1.0), "right")), expected)
        assert_same(compiled(ours)(x), expected[1])


def test_a_prepared_operand_is_not_encoded_again_for_a_gradient(tensor, device):
    x = tensor(normal(1, (3, 2)), True)
    with emulating(device, 2) as log:
        left = ozaki.prepare(tensor(normal(0, (2, 3))), "left")
        assert_same(ozaki.matmul(left, x), ozaki.matmul(left, x.detach()))
    assert log[0] == log[1] and "prepared" in log[0].reason


def test_an_exact_sum_of_one_operand(tensor):
    x = tensor(CANCELLING)
    assert func.vmap(lambda row: ozaki.einsum("i->", row, accuracy="exact"))(x).item() == 1
    assert_same(func.grad(lambda x: ozaki.einsum("ij->", x, alpha=2))(x), torch.full_like(x, 2))


@pytest.mark.parametrize("name", ["complex", "broadcast", "tensordot", "three operands"])
def test_compiled_in_one_graph(name, tensor, device, compiled):
    case = CASES[name]
    operands = [tensor(x, True) for x in case.operands()]
    with emulating(device, 3):
        result = with_gradients(compiled(case.call), operands)
    assert_same(result, with_gradients(lambda *x: case.expected(torch, *x), operands))


def test_torch_func_inside_a_compiled_function(tensor, device, compiled):
    def gradients(matmul):
        return func.vmap(func.grad(lambda x: matmul(x, x).sum()))

    x = tensor(integers(0, (3, 2, 2)))
    with emulating(device, 2):
        result = compiled(gradients(ozaki.matmul))(x)
    assert_same(result, gradients(torch.matmul)(x))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_inside_a_compiled_function(backend, compiled):
    forward_ad, x = torch.autograd.forward_ad, torch.tensor(integers(0, (2, 2)))

    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(ozaki.matmul(forward_ad.make_dual(x, x.T), x.clone())).tangent

    with emulating("cpu"):
        assert_same(compiled(tangent, backend=backend)(x), x.T @ x)


def test_compiled_by_inductor(tensor, device, compiled):
    operands = [tensor(x, True) for x in CASES["complex"].operands()]
    with emulating(device, 3):
        result = with_gradients(compiled(lambda a, b: ozaki.matmul(b.mH, a.T), backend="inductor"), operands)
    assert_same(result, with_gradients(lambda a, b: b.mH @ a.T, operands))


def test_one_compilation_serves_every_size(tensor, device, compiled):
    function = compiled(lambda a, b, bits: ozaki.einsum("ij,kj", a, b, accuracy=bits), dynamic=True)
    for m in 3, 6:
        operands = [tensor(integers(0, (m, m + 1)), True), tensor(integers(1, (m + 2, m + 1)), True)]
        with torch._dynamo.config.patch(error_on_recompile=m > 3), emulating(device, 3):
            result = with_gradients(lambda a, b: function(a, b, 40), operands)
        assert_same(result, with_gradients(lambda a, b: a @ b.T, operands))


def test_compiled_derivatives_follow_the_options_of_each_call(tensor, compiled, monkeypatch):
    a, b = tensor(np.ones((1, 1)), True), tensor(CANCELLING)

    def with_a_block(a):
        with ozaki.options(accuracy="exact"):
            return ozaki.matmul(a, b)

    def accuracies(function, **options):
        with ozaki.record() as log:
            with ozaki.options(**options):
                result = function(a)
            (gradient,) = torch.autograd.grad(result.sum(), a)
        assert log[0].accuracy != "exact" or gradient.item() == 1
        return [report.accuracy for report in log]

    function = compiled(lambda a: ozaki.matmul(a, b))
    assert accuracies(function, accuracy=20) == [20, 20]
    assert accuracies(function, accuracy="exact", profile="A100") == ["exact", "exact"]
    monkeypatch.setenv("OZAKI_ACCURACY", "normwise")
    assert accuracies(function) == ["normwise", "normwise"]
    if not (reads_blocks := torch.__version__ >= (2, 7)):
        with pytest.raises(Exception, match=r"needs PyTorch 2\.7 or later"):
            compiled(with_a_block)(a)
    assert accuracies(compiled(with_a_block, fullgraph=reads_blocks), accuracy=20) == ["exact", "exact"]


def test_a_backward_pass_on_another_thread_keeps_the_options(tensor):
    a = tensor(np.ones((1, 1)), True)
    with ozaki.options(accuracy="exact"):
        result = ozaki.einsum("ij,jk->", a, tensor(CANCELLING))
    (thread := threading.Thread(target=result.backward)).start()
    thread.join()
    assert a.grad.item() == 1


def test_what_one_graph_cannot_hold_runs_between_graphs(compiled):
    x, out = torch.tensor(integers(0, (2, 2))), torch.empty((2, 2), dtype=torch.float64)
    left = ozaki.prepare(x, "left")

    def function(x):
        with ozaki.options(accuracy="exact"):
            return ozaki.dgemm(1, ozaki.matmul(left, x + 1), ozaki.matmul(x, x, out))

    with ozaki.record() as log:
        assert_same(compiled(function, fullgraph=False)(x), x @ (x + 1) @ x @ x)
    assert [report.accuracy for report in log] == ["exact"] * 3
    on_lists = compiled(lambda x: x * ozaki.dot([2.0], [3.0], method="ozaki2").item(), fullgraph=False)
    assert_same(on_lists(x), 6 * x)
    with pytest.raises(Exception, match="a graph holds only"):
        compiled(lambda x: ozaki.matmul(left, x))(x)


def test_a_solver_runs_between_graphs_and_never_drops_a_gradient(compiled):
    solve = compiled(lambda x: ozaki.linalg.solve(2 * x, x), fullgraph=False)
    assert_same(solve(x := torch.eye(2, dtype=torch.float64)), x / 2)
    with pytest.raises(ValueError, match=r"requires a gradient.*under `ozaki run`"):
        ozaki.linalg.solve(x, x.clone().requires_grad_())


def test_an_exported_graph_holds_the_operator_with_its_gradient():
    class Square(torch.nn.Module):
        def forward(self, x):
            return ozaki.matmul(x, x, method="ozaki2")

    x = torch.tensor(integers(0, (2, 2)), requires_grad=True)
    exported = torch.export.export(Square(), (torch.ones_like(x),)).module()
    assert "ozaki.product" in exported.code
    with emulating("cpu", 3):
        assert_same(with_gradients(exported, [x]), with_gradients(lambda x: x @ x, [x]))
    with emulating("cpu", 2):
        assert_same(func.vmap(exported)(torch.stack([x, 2 * x]).detach())[1], 4 * x @ x)
    with pytest.raises(ValueError, match="forward-mode tangent"):
        tangent_of(exported, x)
    for transform in torch.func.jacfwd, torch.func.jacrev:
        with pytest.raises(ValueError, match="in a finished graph"):
            transform(exported)(x)


@pytest.mark.parametrize("inner", [lambda function: function, func.grad, func.vmap])
def test_functionalize_is_refused_by_name(inner):
    def trace(x):
        return ozaki.einsum("...ij,...ji->...", x, x, method="ozaki2")

    with pytest.raises(ValueError, match=r"does not support torch\.func\.functionalize"):
        func.functionalize(inner(trace))(torch.ones((2, 2, 2) if inner is func.vmap else (2, 2)))


def tangent_of(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x.detach(), x.detach()))).tangent


def test_a_compiled_function_never_drops_a_tangent(compiled):
    x, function = torch.tensor(integers(0, (2, 2))), compiled(lambda x: ozaki.matmul(x, x) + x)
    for _ in range(2):  # From 2.14, PyTorch refuses it before ozaki can.
        with pytest.raises(Exception, match=r"forward-mode tangent|dual tensor"):
            tangent_of(function, x)


def test_a_list_never_drops_a_tangent():
    x = torch.tensor(integers(0, (2, 2)))
    for call in lambda y: ozaki.matmul([*y], x), lambda y: ozaki.matmul(x, x, bias=[*y[0]]):
        with pytest.raises(TypeError, match="stack"):
            tangent_of(call, x)


def test_an_alpha_that_no_graph_can_hold_is_named(compiled):
    x = torch.tensor(integers(0, (2, 2)))
    with pytest.raises(Exception, match="an alpha that is not a Python number"):
        compiled(lambda x: ozaki.einsum("ij,jk", x, x, alpha=1 / np.sqrt(4)))(x)


def test_a_small_product_is_left_to_pytorch_and_still_reported(tensor, compiled, monkeypatch):
    a, b = tensor(integers(0, (2, 3)), True), tensor(integers(1, (4, 3)), True)
    expected, explained = with_gradients(lambda a, b: a @ b.T, [a, b]), ozaki.explain(a, b.T)
    made = delegate_on_the_cpu_too(monkeypatch)
    calls = (
        lambda a, b: ozaki.matmul(a, b.T),
        lambda a, b: ozaki.einsum("ijl,kjl->ik", a[..., None], b[..., None]),
    )
    for call in *calls, compiled(calls[0]):
        assert_same(with_gradients(call, [a, b]), expected)
        assert not made
        with ozaki.record() as log:
            assert_same(with_gradients(call, [a, b]), expected)
        assert log[0] == explained and [sorted(x.shape) for x in log] == [[2, 3, 4]] * 3
        made.clear()
    ozaki.matmul(a.float(), b.T.float())  # PyTorch might make this product in TF32.
    ozaki.matmul(a, b.T, accuracy="exact")
    assert len(made) == 2


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_workspace_buffer_serves_gradients_but_no_compiled_graph(tensor, device, compiled):
    operands, buffer = [tensor(x, True) for x in CASES["matmul"].operands()], tensor(np.zeros(2**18))
    with emulating(device, 3, workspace=buffer):
        result = with_gradients(lambda a, b: ozaki.einsum("ij,jk", a, b), operands)
        with pytest.raises(Exception, match="cannot keep a workspace buffer"):
            compiled(ozaki.matmul)(*operands)
    assert_same(result, with_gradients(torch.matmul, operands))
    assert buffer.count_nonzero()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_compiler_leaves_an_emulated_product_out_of_its_cuda_graphs(tensor, device, compiled):
    function = compiled(lambda x: ozaki.matmul(x, x), backend="inductor", mode="reduce-overhead")
    for seed in range(4):  # The third call would be the first replay.
        x = tensor(integers(seed, (8, 8)))
        with emulating(device):
            assert_same(function(x), x @ x)
