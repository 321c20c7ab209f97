"""Meta tensors, plain subclasses of `Tensor`, and autocast."""

import pickle

import numpy as np
import pytest
from api_helpers import PRODUCTS, WRITERS, each_of, emulated, integers, normal
from transformed_calls import each_case, emulating, every_routine_and_solver

import ozaki

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

A, B = integers(0, (2, 3)), integers(1, (3, 4))
LEFT_OR_RIGHT = pytest.mark.parametrize("side", [0, 1], ids=["left", "right"])


class Plain(torch.Tensor):
    pass


class Derived(Plain):
    pass


class Unrelated(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        return result * 2 if function is torch.matmul else result


@pytest.fixture
def tensor(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    return lambda array, kind=torch.Tensor: torch.tensor(array, device=device).as_subclass(kind)


def meta(array):
    return torch.tensor(array).to("meta")


def assert_meta(result, expected):
    """Checks that the result is a meta tensor with the shape and type of the expected array."""
    expected = torch.as_tensor(expected)
    assert (result.device.type, result.shape, result.dtype) == ("meta", expected.shape, expected.dtype)


def assert_same(result, expected):
    assert type(result) is type(expected)
    assert (result.dtype, result.device, result.tolist()) == (
        expected.dtype,
        expected.device,
        expected.tolist(),
    )


@each_of(PRODUCTS, but=["dgemm"])
@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16", "int32"])
@pytest.mark.parametrize("options", [{}, {"method": "ozaki2"}], ids=["default", "forced"])
def test_meta_tensors_give_what_pytorch_gives_and_no_report(call, dtype, options):
    a, b = meta(A.astype(dtype)), meta(B.astype(dtype))
    with ozaki.record() as log:
        assert_meta(call(a, b, **options), torch.matmul(a, b))
    assert not log


@each_case
def test_meta_tensors_have_the_shapes_and_types_of_real_results_and_gradients(case):
    operands = [meta(x).requires_grad_() for x in case.operands()]
    result = case.call(*operands)
    assert_meta(result, case.call(*case.operands()))
    gradients = torch.autograd.grad(result, operands, torch.empty_like(result))
    for gradient, operand in zip(gradients, operands, strict=True):
        assert_meta(gradient, operand)


@each_of(PRODUCTS, but=["dgemm"])
@LEFT_OR_RIGHT
def test_one_meta_operand_is_enough(call, side, tensor):
    for convert in np.asarray, tensor:
        operands = [meta(x) if number == side else convert(x) for number, x in enumerate((A, B))]
        assert_meta(call(*operands), A @ B)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ozaki.matmul(x, B, bias=1.5, activation="gelu"),
        lambda x: ozaki.matmul(x, B, bias=np.ones(4, complex)),
        lambda x: ozaki.matmul(B.T, B[:, :3], bias=x[0], activation="relu"),
        lambda x: ozaki.matmul(x, B, accuracy="exact"),
        lambda x: ozaki.einsum("ij,jk", x, B, alpha=2j),
        lambda x: ozaki.einsum("ij,jk", x, B, dtype=complex),
        lambda x: ozaki.einsum("ij->j", x),
        lambda x: ozaki.einsum("ij->j", x, accuracy="exact"),
        lambda x: ozaki.einsum("ij->ji", x),
        lambda x: ozaki.dot(x, 2.0),
        lambda x: ozaki.dot(x[:0], B),
        lambda x: ozaki.transpose(x),
    ],
)
def test_a_meta_tensor_in_every_other_place(call):
    assert_meta(call(meta(A)), call(torch.tensor(A)))


def test_meta_tensors_too_large_for_any_memory():
    x = torch.empty((2**22, 2**22), dtype=torch.float64, device="meta")
    assert_meta(ozaki.matmul(x, x, method="ozaki2"), x)
    assert ozaki.matmul(x, x, out := torch.empty_like(x)) is out


def test_a_group_may_mix_meta_pairs_with_real_ones():
    with emulated("cpu"):
        shape_only, real = ozaki.grouped_matmul([meta(A), torch.tensor(A)], [meta(B), torch.tensor(B)])
    assert_meta(shape_only, A @ B)
    assert_same(real, torch.tensor(A @ B))


@each_of(WRITERS)
def test_a_meta_out_is_returned_and_checked_as_a_real_one_is(call):
    out = meta(A @ B)
    for partner in meta(B), B:
        assert call(meta(A), partner, out) is out
    with pytest.raises(ValueError, match="out has shape"):
        call(meta(A), meta(B), meta(B))
    with pytest.raises(TypeError, match="cast the complex128 result"):
        call(meta(A * 1j), meta(B), out)
    with pytest.raises(ValueError, match="share memory"):
        call(meta(A), meta(B), out[:1].expand(2, 4))
    with pytest.raises(ValueError, match="requires a gradient"):
        call(meta(A), meta(B).requires_grad_(), out)


def test_a_meta_out_with_an_epilogue_or_a_real_prepared_partner():
    out, left = meta(A @ B), ozaki.prepare(A, "left", method="ozaki2")
    assert ozaki.matmul(meta(A), meta(B), out, bias=2, activation="relu") is out
    assert ozaki.matmul(A, B, out, bias=meta(B[0])) is out
    assert ozaki.matmul(left, meta(B), out, method="ozaki2") is out
    assert ozaki.einsum("ij,jk", meta(A), meta(B), out=out, alpha=2, beta=-1) is out


@each_of(WRITERS)
def test_out_is_on_the_meta_device_exactly_when_an_operand_is(call):
    with pytest.raises(TypeError, match="meta device"):
        call(meta(A), meta(B), torch.tensor(A @ B))
    with pytest.raises(TypeError, match="meta device"):
        call(torch.tensor(A), torch.tensor(B), meta(A @ B))


@each_of(PRODUCTS, but=["dgemm"])
def test_meta_tensors_of_the_wrong_shapes_are_refused(call):
    with pytest.raises(ValueError, match="shapes"):
        call(meta(A), meta(A))


@each_of(every_routine_and_solver() | {"explain": ozaki.explain})
def test_what_needs_values_refuses_a_meta_tensor_by_name(call):
    with pytest.raises(TypeError, match="meta device"):
        call(meta(np.eye(2)), meta(np.eye(2)))


def test_a_model_made_on_the_meta_device_is_exported():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty((3, 4), dtype=torch.float64))

        def forward(self, x):
            return ozaki.matmul(x, self.weight, activation="relu")

    with torch.device("meta"):
        layer = Layer()
    exported = torch.export.export(layer, (meta(A),)).module()
    assert "ozaki.product" in exported.code
    assert_meta(exported(meta(A)), A @ B)


@each_of(PRODUCTS)
@pytest.mark.parametrize(
    "kinds",
    [(Plain, torch.Tensor), (torch.Tensor, Plain), (Plain, Derived), (Derived, Plain)],
    ids=["left", "right", "derived right", "derived left"],
)
def test_a_plain_subclass_is_emulated_and_keeps_its_class(call, kinds, tensor, device):
    a, b = tensor(A, kinds[0]), tensor(B, kinds[1])
    with emulated(device):
        assert_same(call(a, b), torch.matmul(a, b))
    assert_same(call(a, b), torch.matmul(a, b))


@each_of(PRODUCTS, but=["dgemm"])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_subclass_of_another_type_or_on_the_meta_device_keeps_its_class(call, dtype):
    a, b = torch.tensor(A.astype(dtype)).as_subclass(Plain), torch.tensor(B.astype(dtype))
    assert_same(call(a, b), torch.matmul(a, b))
    if dtype == "float32":
        assert type(call(a.to("meta"), b.to("meta"))) is Plain


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ozaki.matmul(x, B),
        lambda x: ozaki.matmul(x[0], x[1]),
        lambda x: ozaki.matmul(B.T, B[:, :3], bias=x[0], activation="relu"),
        lambda x: ozaki.matmul(pickle.loads(pickle.dumps(ozaki.prepare(x, "left"))), B),
        lambda x: ozaki.matmul(
            ozaki.prepare(x, "left"), x.new_tensor(B).as_subclass(torch.Tensor).requires_grad_()
        ),
        lambda x: ozaki.einsum("ij,jk,kl", B.T, B[:, :2], x),
        lambda x: ozaki.einsum("ij->j", x),
        lambda x: ozaki.einsum("ij->ji", x),
        lambda x: ozaki.einsum("ij,ij->ij", x, A),
        lambda x: ozaki.dot(2.0, x),
        lambda x: ozaki.dgemm(1, A, B[:, :3], 1, x),
        lambda x: ozaki.zgemm(1, (x * 1j).conj(), B),
        lambda x: ozaki.transpose(x),
    ],
)
def test_a_subclass_in_every_other_place(call, tensor):
    result, expected = call(tensor(A, Plain)), call(tensor(A))
    assert_same(result, expected.as_subclass(Plain))


def test_each_pair_of_a_group_keeps_its_own_class(tensor, device):
    lefts, b = [tensor(A, kind) for kind in (Plain, torch.Tensor, Unrelated, Plain)], tensor(B)
    with emulated(device, 4):
        results = ozaki.grouped_matmul(lefts, [b] * 4)
    for result, a in zip(results, lefts, strict=True):
        assert_same(result, a @ b)


@each_of(WRITERS)
def test_out_is_returned_whatever_the_classes(call, tensor, device):
    for operand, written in (Plain, torch.Tensor), (torch.Tensor, Plain):
        out = tensor(np.zeros((2, 4)), written)
        with emulated(device):
            assert call(tensor(A, operand), tensor(B), out) is out
        assert_same(out, tensor(A @ B, written))


@each_of(every_routine_and_solver())
def test_routines_and_solvers_keep_a_subclass_as_pytorchs_do(call, tensor):
    a, b = np.array([[4.0, 1], [1, 3]]), integers(0, (2, 2))
    assert_same(call(tensor(a, Plain), tensor(b)), call(tensor(a), tensor(b)).as_subclass(Plain))


def test_a_subclass_is_overwritten_as_any_tensor_is(tensor):
    a, b = tensor(2 * np.eye(2), Plain), tensor(np.full((2, 2), 4.0), Plain).T
    assert ozaki.dtrsm(1, a, b, overwrite_b=1) is b
    assert ozaki.dtrmm(3, a, b, overwrite_b=1) is b
    assert b.tolist() == [[12, 12], [12, 12]]


@each_of(PRODUCTS, "matmul", "grouped_matmul", "einsum", "tensordot", "dot")
@pytest.mark.parametrize("side", [0, 1], ids=["its gradient", "its partner's"])
def test_a_subclass_keeps_its_class_when_a_gradient_is_taken(call, side, tensor, device):
    operands = tensor(A, Plain), tensor(B)
    leaf = operands[side].requires_grad_()
    with emulated(device, 2):
        (gradient,) = torch.autograd.grad((result := call(*operands)).sum(), leaf)
    assert_same(result, expected := torch.matmul(*operands))
    assert gradient.tolist() == torch.autograd.grad(expected.sum(), leaf)[0].tolist()


@each_of(PRODUCTS, "matmul", "einsum")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_subclass_keeps_its_class_when_compiled(call, tensor, device):
    torch.compiler.reset()
    a, b = tensor(A, Plain), tensor(B)
    # With its other backends, PyTorch 2.13 fails even on torch.matmul of a subclass.
    with emulating(device):
        result = torch.compile(lambda a, b: call(a, b), backend="eager")(a, b)
    assert_same(result, a @ b)


@each_of(PRODUCTS)
def test_unrelated_subclasses_are_refused_as_by_pytorch(call):
    with pytest.raises(TypeError, match="Plain and Unrelated"):
        call(torch.tensor(A).as_subclass(Plain), torch.tensor(B).as_subclass(Unrelated))


@each_of(PRODUCTS)
def test_a_class_that_pytorch_treats_as_a_plain_tensor_gives_one(call):
    class Weight(torch.nn.Parameter):
        pass

    class Marked(torch.Tensor):
        __torch_function__ = torch.nn.Parameter.__torch_function__

    for kind in torch.nn.Parameter, Weight, Marked:
        a, b = torch.tensor(A).as_subclass(kind), torch.tensor(B)
        with emulated("cpu"):
            assert_same(call(a, b), torch.matmul(a, b))


def test_a_class_with_its_own_arithmetic_is_asked_even_as_a_parameter_or_beside_a_mixin():
    class Mixin:
        pass

    class Mixed(Doubling, Mixin):
        pass

    class PlainMixed(torch.Tensor, Mixin):
        pass

    a, b = torch.tensor(A), torch.tensor(B)
    for x in torch.nn.Parameter(a.as_subclass(Doubling), requires_grad=False), a.as_subclass(Mixed):
        assert ozaki.matmul(x, b).tolist() == (2 * A @ B).tolist()
    with emulated("cpu"):
        assert_same(ozaki.matmul(x := a.as_subclass(PlainMixed), b), x @ b)


@pytest.mark.parametrize(
    "call",
    [
        *(lambda x, call=call: call(x, x) for name, call in PRODUCTS.items() if "prepare" not in name),
        lambda x: ozaki.matmul(x, x, bias=x[0], activation="gelu"),
        lambda x: ozaki.einsum("ii,ij->ij", x, x),
        lambda x: ozaki.einsum("ii->i", x),
        lambda x: ozaki.einsum("ij->j", x),
    ],
)
@pytest.mark.parametrize("method", ["auto", "ozaki2"])
def test_autocast_is_ignored(call, method, tensor, device):
    x = tensor(normal(0, (3, 3), "float32"))

    def results():
        with ozaki.options(method=method), ozaki.record() as log:
            found = [call(x)]
            if call(x).dtype == x.dtype:  # This leaves out dgemm, which has no gradient.
                found.append(result := call(leaf := x.clone().requires_grad_()))
                found += torch.autograd.grad(result.sum(), leaf)
        return found, [(report.method, report.dtype) for report in log]

    expected, expected_log = results()
    with torch.autocast(device):
        assert torch.matmul(x, x).element_size() == 2
        found, log = results()
    assert log == expected_log and (method == "auto" or all(used == "ozaki2" for used, _ in log))
    for each in zip(found, expected, strict=True):
        assert_same(*each)
