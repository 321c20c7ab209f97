"""The code that Dynamo, the first stage of `torch.compile`, reads in place of ozaki's public functions.

It is imported only once Dynamo meets one of them.

Each call becomes one node of the graph. The compiler's next stage runs that node on tensors without data,
and so finds the operator.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ozaki.arrays import torch_internals
from ozaki.arrays.torch_tensors import in_graph
from ozaki.core.layout import Array
from ozaki.core.settings import fingerprint
from ozaki.report import reports_wanted

# While Dynamo reads a function, this holds the options of each `ozaki.options` block that is open in it.
blocks: list[dict[str, object]] = []

_IN_GRAPHS = "matmul", "grouped_matmul", "einsum", "tensordot", "dot", "transpose"
_BETWEEN_GRAPHS = (
    "Of ozaki, a graph holds only matmul and the contractions, without out, a prepared operand, "
    "or an alpha that is not a Python number"
)
_BLOCKS_NEED = (
    "An ozaki.options block inside one graph needs PyTorch 2.7 or later: "
    "open it around the compiled function, or give the options as keywords"
)
_IS_BEFORE_2_7 = torch.__version__ < (2, 7)
_break_graph = torch_internals.break_graph_before_2_7 if _IS_BEFORE_2_7 else torch_internals.break_graph
_OPERANDS = "a", "b", "bias", "lefts", "rights"
_CONSTANTS = bool, int, float, complex, str, list, tuple, type(None)


def _options_in_force(name: str) -> str:
    """Returns the value of `_ambient.options`: text that changes with the options and with recording."""
    if name != "options":
        raise AttributeError(name)
    return f"{fingerprint()} {reports_wanted()}"


# The compiler cannot read a context variable. It does check a module's attribute before each run, and
# compiles again when that has changed.
_ambient = ModuleType("ambient")
_ambient.__getattr__ = _options_in_force  # type: ignore[method-assign]


def check_blocks_are_read() -> None:
    """Ends the graph, and says why, if this PyTorch cannot read an `options` block."""
    if _IS_BEFORE_2_7:
        _break_graph(_BLOCKS_NEED)


def in_place_of(
    function: Callable[..., Array], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Array:
    """Calls a public function as one node of the graph, or between two graphs if no node can hold it."""
    for block in blocks[::-1]:
        keywords = {**block, **keywords}
    if keywords.get("dtype") is not None:
        keywords = {**keywords, "dtype": np.dtype(keywords["dtype"]).name}
    tensors = _tensors_of(function.__name__, arguments, keywords)
    if not tensors:
        _break_graph(_BETWEEN_GRAPHS)
        return torch.compiler.disable(function)(*arguments, **keywords)
    accuracy = keywords.get("accuracy", _ambient.options)
    is_exact = isinstance(accuracy, str) and "exact" in accuracy
    widens = any(x.is_floating_point() or x.is_complex() for x in tensors) and not is_exact
    arguments = tuple(_as_tensor(value, widens) for value in arguments)
    keywords = {key: _as_tensor(value, widens) for key, value in keywords.items()}
    return _node(function.__name__, _ambient.options, *arguments, **keywords)


def _tensors_of(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[torch.Tensor]:
    """Returns the tensors among a call's operands, or an empty list if a graph cannot hold the call."""
    has_out = name in ("matmul", "dot") and len(arguments) > 2 and arguments[2] is not None
    others = [value for key, value in keywords.items() if key not in _OPERANDS]
    if name not in _IN_GRAPHS or has_out or not all(isinstance(value, _CONSTANTS) for value in others):
        return []
    operands = [*arguments, *(value for key, value in keywords.items() if key in _OPERANDS)]
    if name == "grouped_matmul":
        operands = [x for side in operands for x in side]
    if not all(isinstance(x, (torch.Tensor, np.ndarray, np.generic, *_CONSTANTS)) for x in operands):
        return []
    return [x for x in operands if isinstance(x, torch.Tensor)]


def _as_tensor(value: object, widens: bool) -> object:
    """Converts a NumPy array or scalar to a tensor, and returns any other value unchanged.

    With `widens`, one of a type that is not emulated becomes float32 or float64, as NumPy would promote it.
    As a tensor of integers, it would make the call go to PyTorch's own product.
    """
    if not isinstance(value, (np.ndarray, np.generic)):
        return value
    tensor = torch.as_tensor(value)
    if not widens or tensor.is_complex() or tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.float() if tensor.element_size() < 4 else tensor.double()


@torch.compiler.allow_in_graph
def _node(name: str, options_in_force: str, *arguments: object, **keywords: object) -> Array:
    """Calls the named public function, as one node of the graph.

    `options_in_force` is only there for the compiler to check. The function finds the options itself.
    """
    return _call(name, arguments, keywords)


# If the compiler cannot make a node of a call, it reads `_node` as it runs. Left to read on, it would come
# to the public function again, and never end.
@torch.compiler.disable
def _call(name: str, arguments: tuple[object, ...], keywords: dict[str, object]) -> Array:
    """Calls the named public function out of Dynamo's sight, and tells it that a graph is the caller."""
    keywords = {key: _specialized(value) for key, value in keywords.items()}
    token = in_graph.set(True)
    try:
        return getattr(sys.modules["ozaki"], name)(*map(_specialized, arguments), **keywords)
    finally:
        in_graph.reset(token)


def _specialized(value: Any) -> object:
    """Replaces each symbolic number in an argument with its value, since the operator takes constants."""
    if isinstance(value, list):
        return [_specialized(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_specialized(item) for item in value)
    if type(value) is torch.SymInt:
        return int(value)
    if type(value) is torch.SymFloat:
        return float(value)
    return value
