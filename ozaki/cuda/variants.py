"""The macros that specialise each kernel, tables included. Sizes are never among them. Needs no CuPy."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ozaki.core.layout import DType
from ozaki.core.stack import Stack
from ozaki.core.steps import Panel
from ozaki.cuda.compiler import Macros
from ozaki.planning.proof import CROWDED, FEW_REPAIRS, REPAIR_TILE, TILE_DOTS
from ozaki.schemes import strassen
from ozaki.schemes.scheme import Form, Scheme
from ozaki.schemes.strassen import Links


class Variant(NamedTuple):
    source: str
    macros: Macros


def _variant(source: str, **macros: object) -> Variant:
    return Variant(source, tuple((name, int(v) if isinstance(v, bool) else v) for name, v in macros.items()))


def _listed(numbers: Iterable[object]) -> str:
    return ",".join(map(str, numbers))


def _table(rows: Iterable[Iterable[int]]) -> str:
    return _listed(f"{{{_listed(map(int, row))}}}" for row in rows)


def inverse(modulus: int) -> float:
    """1/modulus rounded up to a float32."""
    nearest = np.float32(1 / modulus)
    return float(nearest if float(nearest) * modulus >= 1 else np.nextafter(nearest, np.float32(1)))


def byte_weights(modulus: int, multiplier: int = 1) -> int:
    """What each byte of a word counts modulo `modulus`, packed for dp4a."""
    return int.from_bytes(bytes((multiplier << 8 * i) % modulus for i in range(4)), "little")


def _factors(left: Stack, right: Stack) -> dict[str, object]:
    return {
        "LEFT": left.dtype.name,
        "RIGHT": right.dtype.name,
        "FLAT": len(left.groups[2] + right.groups[2]) == 2,
        "STRUCTURED": bool(left.structure or right.structure),
    }


def screen(left: Stack, right: Stack) -> Variant:
    return _variant("screen", **_factors(left, right))


class Reading(NamedTuple):
    """How strip.cuh reads a factor."""

    element: DType
    balanced: bool = False
    structured: bool = False

    @staticmethod
    def of(panel: Panel) -> "Reading":
        return Reading(panel.view.stack.dtype, panel.shifts is not None, bool(panel.view.stack.structure))

    @property
    def macros(self) -> dict[str, object]:
        return {"ELEMENT": self.element.name, "BALANCED": self.balanced, "STRUCTURED": self.structured}


@functools.cache
def measure(reading: Reading) -> Variant:
    return _variant("measure", **reading.macros)


@functools.cache
def encode(
    reading: Reading, family: tuple[Form, ...], words: int, digit_bits: int, links: Links = ()
) -> Variant:
    def row(form: Form, following: Form | None) -> str:
        p, shares = form.modulus, (-form.real, -form.imag)[: 2 if reading.element.kind == "c" else 1]
        weights = (byte_weights(p, share << 32 * w) for share in shares for w in range(words))
        offset = 1 << 32 * words - 1
        bias, conjugate_bias = (127 - sum(shares) * offset) % p, 0
        if following == form.conjugate:
            conjugate_bias = -2 * form.imag * offset % p + p * 4 * words * 255
        return f"{{{{{_listed(weights)}}},{bias},{conjugate_bias},{{{inverse(p).hex()}f,{-p}}}}}"

    forms = _listed(map(row, family, (*family[1:], None))) or "{}"
    macros = reading.macros | {"WORDS": words, "FORMS": forms}
    if links:
        return _variant("encode_strassen", **macros, LINKS=_table(links))
    return _variant("encode", **macros, DIGIT_BITS=digit_bits)


@functools.cache
def multiply(source: str, sum_bytes: int, with_strassen: bool) -> Variant:
    sums = {"WIDE": sum_bytes > 1, "MAGNITUDES": sum_bytes == 4}
    return _variant(source, **sums, STRASSEN=with_strassen, STRASSEN_STEPS=_table(strassen.STEPS))


class Term(NamedTuple):
    """Mirrors decode.cu."""

    first: int
    sign: int
    modulus: int


def terms(scheme: Scheme, part: int) -> list[Term]:
    """The sums that count in a part. Folding only drops weights, so the scheme's capacity still holds."""
    found: list[Term] = []
    weights = scheme.weights[part]
    for index, (each, weight) in enumerate(zip(scheme.sums, weights, strict=True)):
        if not weight:
            continue
        alone = found and found[-1] == Term(index - 1, 0, each.modulus)
        signs = {scheme.product - weights[index - 1]: -1, weights[index - 1]: 1}
        if alone and weight in signs and each.modulus < 256:
            found[-1] = found[-1]._replace(sign=signs[weight])
        else:
            found.append(Term(index, 0, each.modulus))
    return found


def _remainder_tables(scheme: Scheme, parts: range) -> dict[str, object]:
    """What the Chinese remainder theorem needs, in 16-bit limbs. Spare terms have no weight."""
    limbs = range(-(-scheme.product.bit_length() // 16))
    chosen = [terms(scheme, part) for part in parts]
    pairs = -(-max(map(len, chosen)) // 2)
    weights = np.zeros((len(parts), len(limbs) + 1, 2 * pairs), "<u2")
    table = np.zeros((len(parts), 2 * pairs, len(Term._fields)), int)
    for part in parts:
        for place, term in enumerate(chosen[part]):
            weight, table[part, place] = scheme.weights[part][term.first], term
            weights[part, :-1, place] = [weight >> 16 * limb & 0xFFFF for limb in limbs]
            weights[part, -1, place] = scheme.fractions[part][term.first]
    return {
        "LIMBS": len(limbs),
        "PAIRS": pairs,
        "TERMS": _listed(table.flat),
        "WEIGHTS": _listed(weights.view("<u4").flat),
        "PRODUCT": _listed(scheme.product >> 16 * limb & 0xFFFF for limb in limbs),
    }


@functools.cache
def decode(result: DType, scheme: Scheme, plain: bool, fused: bool) -> Variant:
    parts = range(2 if result.kind == "c" else 1)
    if scheme.wide:
        tables = {"LIMBS": 0, "WEIGHTS": _listed(weight for part in parts for weight in scheme.weights[part])}
    else:
        tables = _remainder_tables(scheme, parts)
    tables |= {"SUMS": len(scheme.sums), "DIAGONALS": len(scheme.diagonals), "DIGIT_BITS": scheme.digit_bits}
    words = -(-scheme.result_bits // 32)
    return _variant("decode", RESULT=result.name, PLAIN=plain, FUSED=fused, WORDS=words, **tables)


def repair(result: DType, left: Stack, right: Stack, triangular: bool) -> Variant:
    down = [abs(x.groups[1][-1][1]) < abs(x.groups[2][-1][1]) for x in (left, right)]
    order = {"LEFT_DOWN": down[0], "RIGHT_DOWN": down[1]}
    macros = _factors(left, right) | ({"STRUCTURED": True} if triangular else {})
    return _variant("repair", RESULT=result.name, PLAIN=False, **macros, **order)


SELECT_PRECISION = measure(Reading(np.dtype(float)))
PROVE = _variant("prove", SIDE=REPAIR_TILE, TILE_DOTS=TILE_DOTS, FEW=FEW_REPAIRS, CROWDED=CROWDED)
