"""Alpha and beta, as callers give them."""

from __future__ import annotations

import sys
from typing import Any

from ozaki.arrays import door


def as_number(name: str, value: Any) -> complex:
    """A Python number, complex only if it has an imaginary part."""
    if type(value) is not float and type(value) is not int:
        try:
            held = door.describe(value).value.item()  # which refuses a mask, a unit or a gradient
            if isinstance(held, str | bytes):
                raise TypeError("it is text")
            value = held if isinstance(held, int) else complex(held)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be one number, not {value!r}: {error}") from None
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float64")
    return value if value.imag else value.real
