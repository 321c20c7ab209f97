"""Tensors on PyTorch's meta device, which have a shape and a type but no values.

Importing this module does not import PyTorch.
"""

from ozaki.arrays import adapters
from ozaki.arrays.library import Memory
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.layout import Array, DType
from ozaki.core.raw import Raw


def is_meta(value: object) -> bool:
    """Returns whether the value is a tensor on PyTorch's meta device."""
    return getattr(value, "is_meta", False) is True and adapters.is_tensor(value)


def type_of(value: Array) -> DType:
    """Returns the NumPy dtype of any array, even of a meta tensor, which `adapters.describe` refuses."""
    if is_meta(value):
        return adapters.adapter("torch_tensors").type_of(value)
    return adapters.dtype_of(value)


def stand_ins(values: dict[str, Array]) -> dict[str, Raw] | None:
    """Returns host arrays with the values' layouts but no memory, if "out" and an operand are meta tensors.

    Otherwise returns None. A call can be checked on these arrays, but must never be run on them.
    """
    if not is_meta(values.get("out")) or sum(map(is_meta, values.values())) < 2:
        return None
    return {name: _stand_in(value) for name, value in values.items() if type(value) is not Memory}


def _stand_in(value: Array) -> Raw:
    """Returns a host array at address 0 that has the value's shape, strides and type."""
    if is_meta(value):
        from ozaki.arrays import torch_tensors

        layout = torch_tensors.LIBRARY.layout_of_meta(value)
    else:
        layout = adapters.layout_of(value)._replace(device=None)
    return Raw(0, layout, NUMPY)
