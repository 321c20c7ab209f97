"""Lists every name under which a routine of routines.py is caught, with its convention and its arguments."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ozaki.hooks.preload.routines import ROUTINES, TYPES, CaughtRoutine, name_for

# Each pattern of names has the bytes in its integers, or 0 where only the library itself can tell.
_FORTRAN_NAMES = {"{}_": 0, "{}_64_": 8, "scipy_{}_": 4, "scipy_{}_64_": 8}
_CBLAS_NAMES = {
    "cblas_{}": 0,
    "cblas_{}64_": 8,
    "cblas_{}_64": 8,
    "scipy_cblas_{}": 4,
    "scipy_cblas_{}64_": 8,
}
_CUBLAS_ENDINGS = {"": 4, "_64": 8}
_CUBLAS_LT_ARGUMENTS = "_ descriptor alpha a type_a b type_b beta addend type_addend c type_c _ _ _ stream"


class Symbol(NamedTuple):
    """Describes one function that the preloaded library exports, such as `dgemm_` or `cublasZherk_v2`."""

    name: str
    routine: str
    type: str  # This is "" if an argument gives the type.
    convention: str  # This names a member of `enum convention` in c/call.h.
    width: int  # This is the size of its integers in bytes, or 0 if only the library can tell.
    arguments: str  # One that is only passed on is named "_".
    listed: bool = False  # This says whether a, b and c are lists of addresses.


def symbols() -> Iterator[Symbol]:
    """Yields every symbol that the preloaded library exports to catch a routine."""
    for name, routine in ROUTINES.items():
        for letter in routine.types:
            yield from _typed_symbols(name, letter, routine)
        for form, arguments in routine.cusolver.items():
            if form != "{}":
                yield Symbol(f"cusolverDn{form}", name, "", "CUSOLVER", 8, f"handle {arguments}")
    yield from _cublas_gemm_symbols()


def _typed_symbols(name: str, letter: str, routine: CaughtRoutine) -> Iterator[Symbol]:
    """Yields a routine's symbols for the one type that `letter` names, in every library that has it."""

    def symbol(full_name: str, convention: str, width: int, arguments: str) -> Symbol:
        return Symbol(full_name, name, letter, convention, width, arguments)

    own_name = name_for(letter, name)
    if routine.library != "none":
        own_arguments = re.sub(r" \[(\w+)\]", r" \1" if letter in "cz" else "", routine.arguments)
        for pattern, width in _FORTRAN_NAMES.items():
            yield symbol(pattern.format(letter + own_name), "FORTRAN", width, own_arguments)
    if routine.offered:
        yield symbol(f"ozaki_offer_{letter}{name}", "OFFER", 8, routine.offered)
    if routine.cusolver:
        typed_arguments = f"handle {routine.cusolver['{}']}"
        yield symbol(f"cusolverDn{letter.upper()}{own_name}", "CUSOLVER", 4, typed_arguments)
    if routine.library != "BLAS":
        return
    for pattern, width in _CBLAS_NAMES.items():
        yield symbol(pattern.format(letter + name), "CBLAS", width, f"order {routine.arguments}")
    legacy = f"cublas{letter.upper()}{name}"
    yield symbol(legacy, "LEGACY_CUBLAS", 4, routine.arguments)
    arguments = f"handle {routine.arguments}"
    if name == "trmm":  # cuBLAS's own trmm takes a separate array for its result.
        arguments += " c ldc"
    for ending, width in _CUBLAS_ENDINGS.items():
        yield symbol(f"{legacy}_v2{ending}", "CUBLAS", width, arguments)


def _cublas_gemm_symbols() -> Iterator[Symbol]:
    """Yields the forms of gemm that only cuBLAS has: the batched ones, the `Ex` ones and cublasLtMatmul."""
    plain = f"handle {ROUTINES['gemm'].arguments}"
    strided = re.sub(r"ld(\w)", r"ld\1 stride_\1", plain)
    forms = {"": plain, "Batched": f"{plain} batch", "StridedBatched": f"{strided} batch"}
    for form, arguments in forms.items():
        ex_arguments = re.sub(r"ld(\w)", r"type_\1 ld\1", arguments) + " compute _"
        listed = form == "Batched"
        for ending, width in _CUBLAS_ENDINGS.items():
            yield Symbol(f"cublasGemm{form}Ex{ending}", "gemm", "", "CUBLAS", width, ex_arguments, listed)
            if not form:  # `_typed_symbols` has the plain form for each type.
                continue
            for letter in TYPES:
                name = f"cublas{letter.upper()}gemm{form}{ending}"
                yield Symbol(name, "gemm", letter, "CUBLAS", width, arguments, listed)
    yield Symbol("cublasLtMatmul", "gemm", "", "CUBLAS_LT", 8, _CUBLAS_LT_ARGUMENTS)
