"""`python -m ozaki.cuda.compile_all`: compile every kernel for every supported card. Needs no GPU."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ozaki.cuda import compiler, variants
from ozaki.cuda.launches import SHARED_BYTES
from ozaki.cuda.variants import Variant
from ozaki.schemes import ozaki1, ozaki2, strassen

# The shared memory that one block may have, in KiB.
SHARED_LIMITS = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90a": 227, "sm_100": 227, "sm_120": 99}


def _variants(architecture: str) -> Iterator[Variant]:
    """The usual kernels for each card, and for Hopper one of every other sort as well."""
    hopper = architecture == "sm_90a"
    real, double_complex, single_complex = map(np.dtype, (np.float64, np.complex128, np.complex64))
    usual = ozaki2.scheme(14, (False, False))
    for wide in False, True:
        yield variants.multiply("multiply_hopper" if hopper else "multiply_ampere", wide, False)
    yield variants.measure(real, False)
    yield variants.encode(real, False, usual.left.family, 2, 0)
    yield variants.decode(real, usual, True, False)
    yield variants.repair(double_complex, real, double_complex)
    yield variants.JUDGE
    yield variants.PROVE
    if hopper:
        slices, bands = ozaki1.triangle(4, (True, True)).scheme, ozaki2.scheme(27, (False, False), (2, 2))
        yield variants.multiply("multiply_hopper", False, True)
        yield variants.encode(real, False, usual.left.family, 2, 0, strassen.LEFT)
        yield variants.measure(single_complex, True)
        yield variants.encode(single_complex, True, slices.left.family, 1, slices.digit_bits)
        yield variants.encode(real, False, bands.left.family, 3, bands.digit_bits)
        yield variants.decode(double_complex, ozaki2.scheme(15, (True, True)), False, False)
        yield variants.decode(single_complex, slices, False, False)
        yield variants.decode(real, bands, False, True)


def _compiled(architecture: str, variant: Variant) -> bool:
    _, log = compiler.build(*variant, architecture, ("--ptxas-options=-v",))
    registers, static = (
        max(map(int, re.findall(rf"(\d+) {what}", log)), default=0) for what in ("registers", "bytes smem")
    )
    shared = static + SHARED_BYTES.get(variant.source, 0)
    good = registers > 0 and shared <= 1024 * SHARED_LIMITS[architecture] and "warning" not in log.lower()
    print(
        f"{architecture:7}{variant.source:16}{registers:4} registers{shared:7} bytes shared",
        "" if good else f"FAILED\n{log}",
    )
    return good


def main() -> int:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # a cached compilation has no resource report
    print("NVRTC {}.{}".format(*compiler.nvrtc_version()))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(_compiled, card, variant) for card in SHARED_LIMITS for variant in _variants(card)
        ]
    return 0 if all(job.result() for job in jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
