"""The operator `ozaki::product`, and its rules.

It is imported by `ozaki.torch`, or once a tensor is transformed. Saved programs hold the operator's name, its
schema and the text of its options, so every later release must be able to read those.
"""

import ast
import functools
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ozaki.api.frameworks import delegation
from ozaki.api.frameworks.pair import Pair
from ozaki.arrays import torch_internals
from ozaki.arrays.torch_tensors import LIBRARY, torch_type
from ozaki.core.profile import Profile
from ozaki.core.settings import Settings

_library = torch.library.Library("ozaki", "DEF")
# It takes any strides. An emulated product waits for its selection, which a CUDA graph cannot.
_TAGS = [getattr(torch.Tag, x) for x in ("flexible_layout", "cudagraph_unsafe") if hasattr(torch.Tag, x)]
_library.define("product(Tensor a, Tensor b, str subscripts, str options) -> Tensor", tags=_TAGS)
_operator = torch.ops.ozaki.product.default
_NOT_IN_GRAPHS = "cannot pass through ozaki in a finished graph: differentiate first, then compile or export"


def product(a: torch.Tensor, b: torch.Tensor, pair: Pair, known: torch.Tensor | None = None) -> torch.Tensor:
    if torch_internals.is_in_functionalize():
        raise ValueError("ozaki does not support torch.func.functionalize: use torch.compile or torch.export")
    return _Product.apply(a, b, pair, None if known is None else lambda: known.detach())


def _as_text(pair: Pair) -> tuple[str, str]:
    """The operator's arguments. They say all, since graphs are cached on disk and exported."""
    fields, profile = pair.settings._asdict(), pair.settings.profile
    fields |= {"profile": profile and tuple(profile), "dtype": pair.dtype.name, "alpha": repr(pair.alpha)}
    return pair.subscripts, repr(fields)


@functools.lru_cache(maxsize=1024)
def _from_text(subscripts: str, options: str) -> Pair:
    fields, (left, right, out) = ast.literal_eval(options), subscripts.replace("->", ",").split(",")
    dtype, alpha, profile = np.dtype(fields.pop("dtype")), complex(fields.pop("alpha")), fields.pop("profile")
    settings = Settings(**fields, profile=profile and Profile(*profile))
    return Pair(left, right, out, dtype, alpha if alpha.imag else alpha.real, settings)


def _compute(a: torch.Tensor, b: torch.Tensor, subscripts: str, options: str) -> torch.Tensor:
    return delegation.compute(LIBRARY, _from_text(subscripts, options), a, b)


def _without_data(a: torch.Tensor, b: torch.Tensor, subscripts: str, options: str) -> torch.Tensor:
    pair = _from_text(subscripts, options)
    for letter in {*pair.left} & {*pair.right}:  # sizes may be symbols, which this ties together
        torch_internals.require_same_size(a.shape[pair.left.index(letter)], b.shape[pair.right.index(letter)])
    return a.new_empty(pair.shape(a.shape, b.shape), dtype=torch_type(pair.dtype))


class _Product(torch.autograd.Function):
    """The operator with what `torch.library` cannot register: forward mode, and `torch.func`'s gradients."""

    @staticmethod
    def forward(a: torch.Tensor, b: torch.Tensor, pair: Pair, known: Any) -> torch.Tensor:
        if known:
            return known()
        if pair.has_buffer and not (LIBRARY.is_traced(a) or LIBRARY.is_traced(b)):
            return delegation.compute(LIBRARY, pair, a, b)
        if pair.has_buffer and a.is_meta:  # nothing will be computed
            pair = pair._replace(settings=pair.settings._replace(workspace=None))
        pair.check_storable()
        return _operator(a, b, *_as_text(pair))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        a, b, ctx.pair, _ = inputs
        ctx.kinds = [(x.shape, x.dtype) for x in (a, b)]
        # Each operand is kept only for the other's gradient, as by PyTorch's own products.
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)  # a tangent of zeros would cost a product, and spread NaN

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        a, b = ctx.saved_tensors

        def of(side: int) -> torch.Tensor | None:
            if gradient is None or not ctx.needs_input_grad[side]:
                return None
            (pair, index), (shape, dtype) = ctx.pair.transposed(side), ctx.kinds[side]
            operands = (a.conj(), gradient) if side else (gradient, b.conj())
            result = product(*operands, pair._replace(alpha=pair.alpha.conjugate()))
            result = (result if dtype.is_complex else result.real).to(dtype)
            return result[index].expand(shape) if None in index else result

        return of(0), of(1), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        # PyTorch turns forward mode off here, and an outer jvp would then find a derivative of zero.
        with torch_internals.forward_mode_enabled():
            a, b = (forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors)
            terms = (tangents[0], b), (a, tangents[1])
            first, *second = (product(x, y, ctx.pair) for x, y in terms if x is not None and y is not None)
            return sum(second, first)

    @staticmethod
    def vmap(info: Any, axes: Any, a: torch.Tensor, b: torch.Tensor, pair: Pair, known: Any) -> Any:
        return product(a, b, pair.batched(*axes[:2])), 0


def _differentiated(a: torch.Tensor, b: torch.Tensor, subscripts: str, options: str) -> torch.Tensor:
    """The operator in a graph. `register_autograd` would drop a tangent without a word."""
    if any(forward_ad.unpack_dual(x).tangent is not None for x in (a, b)):
        raise ValueError(f"a forward-mode tangent {_NOT_IN_GRAPHS}")  # whose other kernels would ignore it
    if not (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)):
        with torch_internals.below_autograd():
            return _operator(a, b, subscripts, options)
    if any(map(torch_internals.is_wrapped_by_func, (a, b))):
        raise ValueError(f"a gradient of torch.func {_NOT_IN_GRAPHS}")
    return product(a, b, _from_text(subscripts, options))


_library.impl("product", _compute, "CompositeExplicitAutograd")
_library.impl("product", _differentiated, "Autograd")
torch.library.register_fake(_operator, _without_data, lib=_library)
