"""The macros that specialise each kernel, tables included. Sizes are never among them. Needs no CuPy."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ozaki.cuda.compiler import Macros
from ozaki.job import FEW_REPAIRS, REPAIR_TILE
from ozaki.schemes import strassen
from ozaki.schemes.scheme import Form, Scheme

# Dynamic shared memory: the stages, and for Hopper the barriers and room to align.
GEMM_SHARED_BYTES = {"multiply_hopper": 4 * 48 * 1024 + 64 + 1024, "multiply_ampere": 3 * 32 * 1024}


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


@functools.cache
def measure(element: np.dtype[Any], balanced: bool) -> Variant:
    return _variant("measure", ELEMENT=element.name, BALANCED=balanced)


@functools.cache
def encode(
    element: np.dtype[Any],
    balanced: bool,
    family: tuple[Form, ...],
    words: int,
    digit_bits: int,
    links: tuple[strassen.Link, ...] = (),
) -> Variant:
    def row(form: Form) -> str:
        p, shares = form.modulus, form[1:] if element.kind == "c" else form[1:2]
        weights = (byte_weights(p, share << 32 * w) for share in shares for w in range(words))
        bias = (128 - (sum(shares) << 32 * words - 1)) % p
        return f"{{{{{_listed(weights)}}},{bias},{{{inverse(p).hex()}f,{-p}}}}}"

    forms = _listed(map(row, family)) or "{}"
    macros = {"ELEMENT": element.name, "BALANCED": balanced, "WORDS": words, "FORMS": forms}
    if links:
        return _variant("encode_halves", **macros, LINKS=_table(links))
    return _variant("encode", **macros, DIGIT_BITS=digit_bits)


@functools.cache
def multiply(source: str, wide: bool, halved: bool = False) -> Variant:
    return _variant(source, WIDE=wide, STRASSEN=halved, STRASSEN_STEPS=_table(strassen.STEPS))


@functools.cache
def decode(result: np.dtype[Any], scheme: Scheme, plain: bool, fused: bool) -> Variant:
    parts = range(2 if result.kind == "c" else 1)
    limbs = 0 if scheme.wide else -(-scheme.product.bit_length() // 16)

    def limb_rows(part: int) -> list[list[int]]:
        rows = [[weight >> 16 * limb & 0xFFFF for weight in scheme.weights[part]] for limb in range(limbs)]
        return [*rows, list(scheme.fractions[part])]

    def in_pairs(row: list[int]) -> tuple[int, ...]:
        row += [0] * (-len(row) % 4)
        return struct.unpack(f"<{len(row) // 2}I", struct.pack(f"<{len(row)}H", *row))

    if scheme.wide:
        weights = _listed(weight for part in parts for weight in scheme.weights[part])
    else:
        weights = _listed(pair for part in parts for row in limb_rows(part) for pair in in_pairs(row))
    return _variant(
        "decode",
        RESULT=result.name,
        PLAIN=plain,
        FUSED=fused,
        SUMS=len(scheme.sums),
        DIAGONALS=len(scheme.diagonals),
        DIGIT_BITS=scheme.digit_bits,
        WORDS=-(-scheme.result_bits // 32),
        LIMBS=limbs,
        WEIGHTS=weights,
        PRODUCT=_listed(scheme.product >> 16 * limb & 0xFFFF for limb in range(limbs)),
    )


@functools.cache
def repair(result: np.dtype[Any], left: np.dtype[Any], right: np.dtype[Any]) -> Variant:
    types = {"RESULT": result.name, "LEFT": left.name, "RIGHT": right.name}
    return _variant("repair", **types, PLAIN=False, SIDE=REPAIR_TILE, FEW=FEW_REPAIRS)


PROVE = _variant("prove", SIDE=REPAIR_TILE, FEW=FEW_REPAIRS)
