"""PyTorch gradients of `matmul`. Imported only once a tensor asks for one."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from ozaki.api.prepared import Prepared
from ozaki.arrays import door
from ozaki.arrays.torch_tensors import check_plain

# `matmul` under the forward call's settings. The backward pass runs later, often on another thread.
Multiply: TypeAlias = Callable[[Any, Any], torch.Tensor]


def product(a: Any, b: Any, multiply: Multiply) -> torch.Tensor:
    for tensor in filter(door.is_tensor, (a, b)):
        check_plain(tensor)
    return _Product.apply(*(x if isinstance(x, Prepared) else as_tensor(x) for x in (a, b)), multiply)


def as_tensor(value: Any) -> torch.Tensor:
    value = value._snapshot() if isinstance(value, Prepared) else value
    if isinstance(value, torch.Tensor):
        return value
    door.describe(value)  # which refuses a mask, a unit or a sparse array
    # A copy, since PyTorch takes no negative strides and cannot see later writes to another library's array.
    is_array = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    return torch.from_dlpack(value.copy()) if is_array else torch.from_numpy(np.array(value))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, multiply: Multiply) -> torch.Tensor:
        ctx.multiply = multiply
        ctx.prepared = [x if isinstance(x, Prepared) else None for x in (a, b)]
        ctx.save_for_backward(*(None if isinstance(x, Prepared) else x for x in (a, b)))
        return multiply(a, b)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gradient,) = gradients
        a, b = (as_tensor(x or y) for x, y in zip(ctx.prepared, ctx.saved_tensors, strict=True))
        left, right = a, b
        if b.ndim == 1:
            right, gradient = b.unsqueeze(-1), gradient.unsqueeze(-1)
        if a.ndim == 1:
            left, gradient = a.unsqueeze(0), gradient.unsqueeze(-2)

        def cast(x: torch.Tensor) -> torch.Tensor:
            return x if x.is_floating_point() or x.is_complex() else x.to(gradient.dtype)

        left, right = cast(left), cast(right)
        of_a = of_b = None
        if ctx.needs_input_grad[0]:
            of_a = _like(a, _summed_product(gradient, right.mH, left.shape, ctx.multiply))
        if ctx.needs_input_grad[1]:
            of_b = _like(b, _summed_product(left.mH, gradient, right.shape, ctx.multiply))
        return of_a, of_b, None


def _summed_product(x: torch.Tensor, y: torch.Tensor, shape: torch.Size, multiply: Multiply) -> torch.Tensor:
    """x @ y, summed over the batch axes that an operand of `shape` was broadcast along."""
    if len(shape) == 2 and x.ndim > 2:
        # One long product instead of a batch of results to add up: less memory, and one rounding.
        return multiply(x.movedim(-2, 0).flatten(1), y.flatten(0, -2))
    return multiply(x, y).sum_to_size(shape)


def _like(operand: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient if operand.is_complex() else gradient.real
    return gradient.reshape(operand.shape).to(operand.device, operand.dtype)
