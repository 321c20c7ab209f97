"""The adapter through which products take a `Raw`, an array that is known only by its address."""

from typing import NoReturn

from ozaki.core.layout import Layout
from ozaki.core.library import Description, Library
from ozaki.core.raw import Raw


class RawPointers(Library):
    def describe(self, value: Raw) -> Description:
        return (value.library, *value.layout), value.address, value

    def empty(self, layout: Layout, order: str) -> NoReturn:
        raise TypeError("a product of raw pointers must be given the memory for its result")


LIBRARY = RawPointers()
