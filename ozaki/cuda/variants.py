"""The variants of each kernel: the macros, tables included, with which its source is compiled.

Sizes are never among the macros, so a new shape compiles nothing. This module does not need CuPy.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ozaki.core.layout import DType
from ozaki.core.stack import Stack
from ozaki.core.steps import Panel
from ozaki.cuda import remainders
from ozaki.cuda.compiler import Macros
from ozaki.cuda.remainders import Run
from ozaki.planning.proof import CROWDED, FEW_REPAIRS, REPAIR_TILE, TILE_DOTS
from ozaki.schemes import strassen
from ozaki.schemes.scheme import Form


class Variant(NamedTuple):
    """The file kernels/<source>.cu, with the macros that it is compiled with."""

    source: str
    macros: Macros


def _variant(source: str, **macros: object) -> Variant:
    """Returns the variant with these macros, in which booleans become 0 or 1."""
    return Variant(source, tuple((name, int(v) if isinstance(v, bool) else v) for name, v in macros.items()))


def _listed(numbers: Iterable[object]) -> str:
    """Returns the items of a C++ initializer list, such as "1,2"."""
    return ",".join(map(str, numbers))


def _table(rows: Iterable[Iterable[int]]) -> str:
    """Returns the rows of a nested C++ initializer list, such as "{1,2},{3,4}"."""
    return _listed(f"{{{_listed(map(int, row))}}}" for row in rows)


def inverse(modulus: int) -> float:
    """Returns 1/modulus, rounded up to a float32."""
    nearest = np.float32(1 / modulus)
    return float(nearest if float(nearest) * modulus >= 1 else np.nextafter(nearest, np.float32(1)))


def byte_weights(modulus: int, multiplier: int = 1) -> int:
    """Returns multiplier · 256ⁱ mod `modulus` for each byte i of a word, packed into a word for dp4a."""
    return int.from_bytes(bytes((multiplier << 8 * i) % modulus for i in range(4)), "little")


def _factor_macros(left: Stack, right: Stack) -> dict[str, object]:
    """Returns the macros of the kernels that read both factors where they lie: screen and repair."""
    _, _, left_k_axes = left.groups
    _, _, right_k_axes = right.groups
    return {
        "LEFT": left.dtype.name,
        "RIGHT": right.dtype.name,
        "FLAT": len(left_k_axes) == len(right_k_axes) == 1,
        "STRUCTURED": bool(left.structure or right.structure),
    }


def screen(left: Stack, right: Stack) -> Variant:
    """Returns the variant of screen.cu for these factors."""
    return _variant("screen", **_factor_macros(left, right))


class FactorKind(NamedTuple):
    """What the measure and encode kernels must know at compile time to read a factor, through strip.cuh."""

    element: DType
    balanced: bool = False  # Its columns are shifted by powers of two.
    structured: bool = False  # Only one triangle of it is stored.

    @staticmethod
    def of(panel: Panel) -> "FactorKind":
        stack = panel.view.stack
        return FactorKind(stack.dtype, panel.shifts is not None, bool(stack.structure))

    @property
    def macros(self) -> dict[str, object]:
        return {"ELEMENT": self.element.name, "BALANCED": self.balanced, "STRUCTURED": self.structured}


@functools.cache
def measure(kind: FactorKind) -> Variant:
    """Returns the variant of measure.cu for this kind of factor."""
    return _variant("measure", **kind.macros)


@functools.cache
def encode(
    kind: FactorKind, family: tuple[Form, ...], words: int, digit_bits: int, with_strassen: bool
) -> Variant:
    """Returns the variant of encode.cu, or `with_strassen` of encode_strassen.cu, for a family of forms.

    A digit takes so many 32-bit `words`. `digit_bits` is 0 if each integer is a single digit. The proof's
    magnitudes have no forms.
    """

    def initializer(form: Form, following: Form | None) -> str:
        """Returns the C++ initializer of a `Form` of planes.cuh."""
        p = form.modulus
        coefficients = (-form.real, -form.imag) if kind.element.kind == "c" else (-form.real,)
        weights = (byte_weights(p, each << 32 * word) for each in coefficients for word in range(words))
        offset = 1 << 32 * words - 1
        bias = (127 - sum(coefficients) * offset) % p
        conjugate_bias = 0
        if following == form.conjugate:
            conjugate_bias = -2 * form.imag * offset % p + p * 4 * words * 255
        return f"{{{{{_listed(weights)}}},{bias},{conjugate_bias},{{{inverse(p).hex()}f,{-p}}}}}"

    forms = _listed(map(initializer, family, (*family[1:], None))) or "{}"
    macros = kind.macros | {"WORDS": words, "FORMS": forms}
    if with_strassen:
        return _variant("encode_strassen", **macros)
    return _variant("encode", **macros, DIGIT_BITS=digit_bits, MAGNITUDES=not family)


@functools.cache
def multiply(source: str, sum_bytes: int, with_strassen: bool) -> Variant:
    """Returns the variant of one of the three multiply kernels, for sums of so many bytes each."""
    sums = {"WIDE": sum_bytes > 1, "MAGNITUDES": sum_bytes == 4}
    return _variant(source, **sums, STRASSEN=with_strassen, STRASSEN_STEPS=_table(strassen.STEPS))


@functools.cache
def decode(result: DType, run: Run, plain: bool, fused: bool) -> Variant:
    """Returns the variant of decode.cu for a run of schemes and a type of result.

    It is `plain` if there is no epilogue, triangle or level to heed. If it is `fused`, alpha and beta are
    applied before the rounding.
    """
    parts, widest = range(2 if result.kind == "c" else 1), run.schemes[-1]
    if widest.wide:
        tables = {"LIMBS": 0, "WEIGHTS": _listed(weight for part in parts for weight in widest.weights[part])}
    else:
        terms = remainders.terms(widest, len(parts))
        _, pairs, *_ = terms.shape
        rows = (remainders.table(scheme, len(parts), run.limbs, pairs) for scheme in run.schemes)
        tables = {"LIMBS": run.limbs, "PAIRS": pairs, "TERMS": _listed(terms.flat), "TABLES": _table(rows)}
    tables |= {"FEWEST_SUMS": len(run.schemes[0].sums), "SUMS": len(widest.sums)}
    tables |= {"DIAGONALS": len(widest.diagonals), "DIGIT_BITS": widest.digit_bits}
    tables |= {"RESULT_BITS": run.result_bits, "THREADS": decode_threads(run, fused)}
    return _variant("decode", RESULT=result.name, PLAIN=plain, FUSED=fused, **tables)


def decode_threads(run: Run, fused: bool) -> int:
    """Returns the threads in a block of decode.cu. Small blocks are faster only where an entry is cheap."""
    return 256 if not run.limbs or fused or run.result_bits > 192 else 128


def repair(result: DType, left: Stack, right: Stack, triangular: bool) -> Variant:
    """Returns the variant of repair.cu for these factors, of which one may be `triangular`."""
    macros = _factor_macros(left, right)
    if triangular:  # A streamed factor arrives as a general matrix, but its zeros must still be left out.
        macros["STRUCTURED"] = True
    order = {"LEFT_DOWN": _is_stored_by_columns(left), "RIGHT_DOWN": _is_stored_by_columns(right)}
    return _variant("repair", RESULT=result.name, PLAIN=False, **macros, **order)


def _is_stored_by_columns(stack: Stack) -> bool:
    """Returns whether the stride from row to row is smaller than that from column to column."""
    _, row_axes, column_axes = stack.groups
    _, row_stride = row_axes[-1]
    _, column_stride = column_axes[-1]
    return abs(row_stride) < abs(column_stride)


# Every variant of measure.cu has the same `select_precision`, so the commonest one is used.
SELECT_PRECISION = measure(FactorKind(np.dtype(float)))
PROVE = _variant("prove", SIDE=REPAIR_TILE, TILE_DOTS=TILE_DOTS, FEW=FEW_REPAIRS, CROWDED=CROWDED)
