"""Every private name of PyTorch's that ozaki uses, so that a new release of PyTorch can break only this file.

Importing it does not import PyTorch. Its functions are for use once something else has.
"""

from contextlib import AbstractContextManager
from sys import modules
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import SymInt, Tensor
    from torch._dynamo.comptime import ComptimeContext

COMPILER = "torch._dynamo"  # PyTorch imports this module only when it is about to compile or export.


def break_graph(reason: str) -> None:
    """Makes `torch.compile` end its graph here, or under `fullgraph=True` raise an error with this reason."""
    modules[COMPILER].graph_break(msg=reason)


def break_graph_before_2_7(reason: str) -> None:
    """Does what `break_graph` does, for a PyTorch whose `graph_break` takes no reason."""
    modules["torch._dynamo.comptime"].comptime(_break_for_local_reason)


def _break_for_local_reason(compiler: "ComptimeContext") -> None:
    """Ends the graph, giving as the reason the variable `reason` of the function being compiled."""
    compiler.graph_break(compiler.get_local("reason").as_python_constant())


def is_tracing() -> bool:
    """Returns whether `torch.jit.trace`, `make_fx` or the compiler's second stage is recording operations."""
    torch = modules["torch"]
    if torch._C._is_tracing():
        return True
    if "torch.fx.experimental.proxy_tensor" not in modules:  # The checks below take a microsecond.
        return False
    key = torch._C._TorchDispatchModeKey.PROXY
    return (
        torch._C._get_dispatch_mode(key) is not None
        or torch._ops._get_dispatch_mode_pre_dispatch(key) is not None
    )


def is_in_func_transform() -> bool:
    """Returns whether the call is inside a transformation of `torch.func`."""
    return modules["torch._C"]._are_functorch_transforms_active()


def is_in_functionalize() -> bool:
    """Returns whether the call is inside `torch.func.functionalize`, at any depth."""
    transforms = modules["torch._C"]._functorch.get_interpreter_stack() or ()
    return any(transform.key().name == "Functionalize" for transform in transforms)


def is_wrapped(tensor: "Tensor") -> bool:
    """Returns whether `torch.func`, or autograd's batched gradients, have wrapped the tensor."""
    functorch = modules["torch._C"]._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def is_wrapped_by_func(tensor: "Tensor") -> bool:
    """Returns whether a transformation of `torch.func` has wrapped the tensor."""
    return modules["torch._C"]._functorch.is_functorch_wrapped_tensor(tensor)


def unwrapped(constant: "Tensor") -> "Tensor":
    """Returns the tensor without the wrappers that `torch.func.grad` puts on whatever is made inside it."""
    functorch = modules["torch._C"]._functorch
    while functorch.is_functorch_wrapped_tensor(constant):
        constant = functorch.get_unwrapped(constant)
    return constant


def is_stand_in(cls: type) -> bool:
    """Returns whether this is a class of the tensors without data that the compiler works on."""
    return cls.__module__.startswith("torch._subclasses.")


def is_implicit_zero(tensor: "Tensor") -> bool:
    """Returns whether this is one of the tensors of zeros, without memory, that autograd passes on."""
    return tensor._is_zerotensor()


def opts_out_of_overrides(cls: type["Tensor"]) -> bool:
    """Returns whether PyTorch treats this subclass as a plain tensor, as it does `Parameter`."""
    return cls.__torch_function__ is modules["torch._C"]._disabled_torch_function_impl


def has_tangent(tensor: "Tensor") -> bool:
    """Returns whether the tensor carries a forward-mode tangent that nothing has dealt with yet."""
    forward_ad = modules["torch.autograd.forward_ad"]
    core = modules["torch._C"]
    if forward_ad._current_level < 0:  # No tangent exists outside `dual_level`.
        return False
    # Inside a dispatch mode, tangents have been dealt with, and asking for one fails.
    if core._dispatch_tls_is_dispatch_key_excluded(core.DispatchKey.ADInplaceOrView):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def forward_mode_enabled() -> AbstractContextManager[None]:
    """Returns a block that computes tangents, even inside the `jvp` of an autograd function."""
    return modules["torch.autograd.forward_ad"]._set_fwd_grad_enabled(True)


def below_autograd() -> AbstractContextManager[None]:
    """Returns a block in which an operator skips its autograd kernel."""
    return modules["torch._C"]._AutoDispatchBelowAutograd()


def require_same_size(first: "int | SymInt", second: "int | SymInt") -> None:
    """Raises if the sizes differ. If they are symbols, the compiler learns that they are equal."""
    modules["torch"]._check(first == second)


def example_size(size: "SymInt") -> int | None:
    """Returns the value that a symbolic size has in this call, without making the graph depend on it."""
    return size.node.hint
