"""Finds the framework, PyTorch or JAX, that a call's operands belong to or are transformed by."""

from ozaki.arrays import adapters
from ozaki.arrays.library import Framework
from ozaki.core.layout import Array


@adapters.cache_by_type
def common_framework(*classes: type) -> Framework | None:
    """Returns the framework that all these classes of arrays belong to, or None if there is no such one."""
    library, *others = {*map(adapters.library_of_type, classes)}
    return library if isinstance(library, Framework) and not others else None


def transforming_framework(*values: Array) -> Framework | None:
    """Returns the framework that is differentiating, mapping or compiling any of the values, or None."""
    for value in values:
        framework = common_framework(type(value))
        if framework and framework.is_transformed(value):
            return framework
    return None
