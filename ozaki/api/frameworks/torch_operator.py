"""The PyTorch operator `ozaki::product`, and its rules.

It is imported by `ozaki.torch`, or once a tensor is transformed. Saved programs hold the operator's name, its
schema and the text of its options, so every later release must be able to read those.
"""

import ast
import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx

from ozaki.api.frameworks import delegation
from ozaki.api.frameworks.pair import Pair
from ozaki.arrays import torch_internals
from ozaki.arrays.torch_tensors import LIBRARY, torch_type
from ozaki.core.profile import Profile
from ozaki.core.settings import Settings

_library = torch.library.Library("ozaki", "DEF")
# The operator takes any strides. An emulated product waits for its selection, which a CUDA graph cannot do.
_TAGS = [getattr(torch.Tag, x) for x in ("flexible_layout", "cudagraph_unsafe") if hasattr(torch.Tag, x)]
_library.define("product(Tensor a, Tensor b, str subscripts, str options) -> Tensor", tags=_TAGS)
_operator = torch.ops.ozaki.product.default
_NOT_IN_GRAPHS = "cannot pass through ozaki in a finished graph: differentiate first, then compile or export"

# A result that is already known is wrapped in a function, so that autograd does not take it for an input.
_KnownResult: TypeAlias = Callable[[], torch.Tensor] | None


def product(a: torch.Tensor, b: torch.Tensor, pair: Pair, known: torch.Tensor | None = None) -> torch.Tensor:
    """Applies the operator to two tensors, with its derivatives.

    If the product has been computed already, `known` is its value, and only the derivatives are attached.
    """
    if torch_internals.is_in_functionalize():
        raise ValueError("ozaki does not support torch.func.functionalize: use torch.compile or torch.export")
    return _Product.apply(a, b, pair, None if known is None else lambda: known.detach())


def _as_text(pair: Pair) -> tuple[str, str]:
    """Returns the operator's two text arguments, `subscripts` and `options`.

    They must describe the product in full, because graphs are cached on disk and exported.
    """
    profile = pair.settings.profile
    fields = pair.settings._asdict()
    fields |= {"profile": profile and tuple(profile), "dtype": pair.dtype.name, "alpha": repr(pair.alpha)}
    return pair.subscripts, repr(fields)


@functools.lru_cache(maxsize=1024)
def _from_text(subscripts: str, options: str) -> Pair:
    """Returns the product that the operator's two text arguments describe. It undoes `_as_text`."""
    fields = ast.literal_eval(options)
    left, right, out = subscripts.replace("->", ",").split(",")
    dtype = np.dtype(fields.pop("dtype"))
    alpha = complex(fields.pop("alpha"))
    profile = fields.pop("profile")
    settings = Settings(**fields, profile=profile and Profile(*profile))
    return Pair(left, right, out, dtype, alpha if alpha.imag else alpha.real, settings)


def _compute(a: torch.Tensor, b: torch.Tensor, subscripts: str, options: str) -> torch.Tensor:
    """Returns the operator's value, for tensors that hold their data."""
    return delegation.compute(LIBRARY, _from_text(subscripts, options), a, b)


def _fake_result(a: torch.Tensor, b: torch.Tensor, subscripts: str, options: str) -> torch.Tensor:
    """Returns an empty tensor with the result's shape and type, for operands that have no data."""
    pair = _from_text(subscripts, options)
    # The sizes may be symbols, and this tells the compiler which of them are equal.
    for letter in set(pair.left) & set(pair.right):
        torch_internals.require_same_size(a.shape[pair.left.index(letter)], b.shape[pair.right.index(letter)])
    return a.new_empty(pair.result_shape(a.shape, b.shape), dtype=torch_type(pair.dtype))


class _Product(torch.autograd.Function):
    """Wraps the operator with its derivatives and its rule for `vmap`.

    `torch.library` cannot register forward mode, nor gradients that work under `torch.func`.
    """

    @staticmethod
    def forward(a: torch.Tensor, b: torch.Tensor, pair: Pair, known: _KnownResult) -> torch.Tensor:
        """Returns the product. It goes through the operator unless it is known or has a workspace buffer."""
        if known:
            return known()
        if pair.has_buffer and not (LIBRARY.is_traced(a) or LIBRARY.is_traced(b)):
            return delegation.compute(LIBRARY, pair, a, b)
        if pair.has_buffer and a.is_meta:  # Nothing will be computed, so the buffer is not needed.
            pair = pair._replace(settings=pair.settings._replace(workspace=None))
        pair.check_storable()
        return _operator(a, b, *_as_text(pair))

    @staticmethod
    def setup_context(
        ctx: FunctionCtx, inputs: tuple[torch.Tensor, torch.Tensor, Pair, _KnownResult], output: torch.Tensor
    ) -> None:
        """Saves what `backward` and `jvp` will need."""
        a, b, pair, _known = inputs
        ctx.pair = pair
        ctx.shapes_and_types = [(x.shape, x.dtype) for x in (a, b)]
        # Each operand is kept only for the other's gradient, as by PyTorch's own products.
        a_needs_gradient, b_needs_gradient = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if b_needs_gradient else None, b if a_needs_gradient else None)
        ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)  # A tangent of zeros would cost a product, and spread NaN.

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Returns the gradients of the two operands, given that of the result."""
        a, b = ctx.saved_tensors

        def gradient_of(side: int) -> torch.Tensor | None:
            """Returns the gradient of operand 0 or 1, or None if it needs none."""
            if gradient is None or not ctx.needs_input_grad[side]:
                return None
            pair, index = ctx.pair.transposed(side)
            shape, dtype = ctx.shapes_and_types[side]
            operands = (a.conj(), gradient) if side else (gradient, b.conj())
            result = product(*operands, pair._replace(alpha=pair.alpha.conjugate()))
            result = (result if dtype.is_complex else result.real).to(dtype)
            return result[index].expand(shape) if None in index else result

        return gradient_of(0), gradient_of(1), None, None

    @staticmethod
    def jvp(
        ctx: FunctionCtx, a_tangent: torch.Tensor | None, b_tangent: torch.Tensor | None, *_: None
    ) -> torch.Tensor:
        """Returns the tangent of the result, given those of the operands that have one."""
        # PyTorch turns forward mode off here, and an outer jvp would then find a derivative of zero.
        with torch_internals.forward_mode_enabled():
            a, b = (forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors)
            if b_tangent is None:
                return product(a_tangent, b, ctx.pair)
            if a_tangent is None:
                return product(a, b_tangent, ctx.pair)
            return product(a_tangent, b, ctx.pair) + product(a, b_tangent, ctx.pair)

    @staticmethod
    def vmap(
        info: object,
        axes: tuple[int | None, ...],
        a: torch.Tensor,
        b: torch.Tensor,
        pair: Pair,
        known: _KnownResult,
    ) -> tuple[torch.Tensor, int]:
        """Returns the product of operands with a batch along these axes, and the result's batch axis."""
        a_axis, b_axis = axes[:2]
        return product(a, b, pair.batched(a_axis, b_axis)), 0


def _autograd_kernel(a: torch.Tensor, b: torch.Tensor, subscripts: str, options: str) -> torch.Tensor:
    """Applies the operator where a finished graph calls it, and attaches its gradient if one is needed.

    This stands in for `torch.library.register_autograd`, which would silently drop a tangent.
    """
    if any(forward_ad.unpack_dual(x).tangent is not None for x in (a, b)):
        # The graph's other kernels would ignore the tangent, so the derivative would be wrong.
        raise ValueError(f"a forward-mode tangent {_NOT_IN_GRAPHS}")
    if not (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)):
        with torch_internals.below_autograd():
            return _operator(a, b, subscripts, options)
    if any(map(torch_internals.is_wrapped_by_func, (a, b))):
        raise ValueError(f"a gradient of torch.func {_NOT_IN_GRAPHS}")
    return product(a, b, _from_text(subscripts, options))


_library.impl("product", _compute, "CompositeExplicitAutograd")
_library.impl("product", _autograd_kernel, "Autograd")
torch.library.register_fake(_operator, _fake_result, lib=_library)
