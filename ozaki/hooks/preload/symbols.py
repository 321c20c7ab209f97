"""Every name under which the table's routines are caught, with its calling convention and its arguments."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ozaki.hooks.preload.routines import ROUTINES, TYPES, CaughtRoutine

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
_LT = "_ descriptor alpha a type_a b type_b beta addend type_addend c type_c _ _ _ stream"


class Symbol(NamedTuple):
    name: str
    routine: str
    type: str  # This is "" if an argument gives the type.
    convention: str
    width: int
    arguments: str  # One that is only passed on is named "_".
    listed: bool = False  # This says whether a, b and c are lists of addresses.


def symbols() -> Iterator[Symbol]:
    for name, routine in ROUTINES.items():
        for letter in routine.types:
            yield from _typed_symbols(name, letter, routine)
        if routine.cusolver:
            yield Symbol(f"cusolverDnX{name}", name, "", "CUSOLVER", 8, f"handle {routine.cusolver[1]}")
    yield from _cublas_gemm_symbols()


def _typed_symbols(name: str, letter: str, routine: CaughtRoutine) -> Iterator[Symbol]:
    def symbol(full_name: str, convention: str, width: int, arguments: str) -> Symbol:
        return Symbol(full_name, name, letter, convention, width, arguments)

    for pattern, width in _FORTRAN_NAMES.items() if routine.library != "none" else ():
        yield symbol(pattern.format(letter + name), "FORTRAN", width, routine.arguments)
    if routine.offered:
        yield symbol(f"ozaki_offer_{letter}{name}", "OFFER", 8, routine.offered)
    if routine.cusolver:
        yield symbol(f"cusolverDn{letter.upper()}{name}", "CUSOLVER", 4, f"handle {routine.cusolver[0]}")
    if routine.library != "BLAS":
        return
    for pattern, width in _CBLAS_NAMES.items():
        yield symbol(pattern.format(letter + name), "CBLAS", width, f"order {routine.arguments}")
    yield symbol(legacy := f"cublas{letter.upper()}{name}", "LEGACY_CUBLAS", 4, routine.arguments)
    arguments = f"handle {routine.arguments}" + " c ldc" * (name == "trmm")
    for ending, width in _CUBLAS_ENDINGS.items():
        yield symbol(f"{legacy}_v2{ending}", "CUBLAS", width, arguments)


def _cublas_gemm_symbols() -> Iterator[Symbol]:
    plain = f"handle {ROUTINES['gemm'].arguments}"
    strided = re.sub(r"ld(\w)", r"ld\1 stride_\1", plain)
    forms = {"": plain, "Batched": f"{plain} batch", "StridedBatched": f"{strided} batch"}
    for form, arguments in forms.items():
        typed, listed = re.sub(r"ld(\w)", r"type_\1 ld\1", arguments) + " compute _", form == "Batched"
        for ending, width in _CUBLAS_ENDINGS.items():
            yield Symbol(f"cublasGemm{form}Ex{ending}", "gemm", "", "CUBLAS", width, typed, listed)
            for letter in TYPES if form else ():
                name = f"cublas{letter.upper()}gemm{form}{ending}"
                yield Symbol(name, "gemm", letter, "CUBLAS", width, arguments, listed)
    yield Symbol("cublasLtMatmul", "gemm", "", "CUBLAS_LT", 8, _LT)
