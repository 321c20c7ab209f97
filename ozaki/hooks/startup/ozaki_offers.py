"""Offers whole calls of NumPy and PySCF to the preloaded library, before they are cut up or copied.

An offer that is refused changes nothing, and the original function then runs.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

LEAST_SOLVED = 512  # From this order, NumPy's copies miss the cache.


def install(import_watch: "Any") -> None:
    """Arranges for each library to be adapted as soon as the program imports it."""

    def adapt(name: str) -> None:
        (_adapt_numpy if name.startswith("numpy") else _adapt_pyscf)(sys.modules[name])

    import_watch({"numpy.linalg._linalg", "numpy.linalg.linalg", "pyscf.lib.numpy_helper"}, adapt).start()


def _library() -> "Any":
    """Returns the preloaded library, or None in a process that lacks it."""
    import ctypes

    library = ctypes.CDLL(None)
    if not hasattr(library, "ozaki_least_host_work"):
        return None
    library.ozaki_least_host_work.restype = ctypes.c_uint64
    return library


def _is_taken(library: "Any", routine: str, *arguments: int) -> bool:
    import ctypes

    return not library[f"ozaki_offer_{routine}"](*map(ctypes.c_int64, arguments))


def _adapt_numpy(linalg: "ModuleType") -> None:
    """Offers each large `solve`, before NumPy spends longer on copying it than a GPU would on solving."""
    if (gufuncs := vars(linalg).get("_umath_linalg")) is None:
        return

    def offering(name: str) -> "Callable[..., Any]":
        def solve(a: "Any", b: "Any", signature: str) -> "Any":
            x = _solution(a, b, signature, linalg.LinAlgError) if a.shape[-1] >= LEAST_SOLVED else None
            return getattr(gufuncs, name)(a, b, signature=signature) if x is None else x

        return solve

    # Only `numpy.linalg`'s own functions see this copy of the module.
    vars(linalg)["_umath_linalg"] = copy = type(gufuncs)(gufuncs.__name__)
    vars(copy).update(vars(gufuncs), solve=offering("solve"), solve1=offering("solve1"))


def _solution(a: "Any", b: "Any", signature: str, error: "type[Exception]") -> "Any":
    """Returns the solution if the library takes the system, and otherwise None."""
    import numpy as np

    letter, dtype = ("z", np.complex128) if "D" in signature else ("d", np.float64)
    if not (b.size and b.ndim in (1, 2) and a.shape == (len(b),) * 2 and a.dtype == b.dtype == dtype):
        return None
    if not (a.flags.forc and b.flags.forc and (library := _library())):
        return None
    x, info, order = np.empty(b.shape, dtype), np.zeros(1, np.int64), len(b)
    matrices = []
    for each in a, b, x:
        by_rows = each.flags.c_contiguous
        matrices += [each.ctypes.data, each.size // order if by_rows else order, by_rows]
    if not _is_taken(library, f"{letter}numpy_solve", order, b.size // order, *matrices, info.ctypes.data):
        return None
    if info[0]:
        raise error("Singular matrix")
    return x


def _adapt_pyscf(helper: "ModuleType") -> None:
    """Offers each product before PySCF splits it among threads, and turns off TBLIS, which has no BLAS."""
    library = _library()
    if not library or (least_work := library.ozaki_least_host_work()) == 2**64 - 1:
        return

    def offering(letter: str, original: "Callable[..., Any]") -> "Callable[..., Any]":
        def gemm(
            trans_a: str,
            trans_b: str,
            m: int,
            n: int,
            k: int,
            a: "Any",
            b: "Any",
            c: "Any",
            alpha: complex = 1,
            beta: complex = 0,
            offseta: int = 0,
            offsetb: int = 0,
            offsetc: int = 0,
        ) -> "Any":
            dtype = "complex128" if letter == "z" else "float64"
            is_large = int(m) * int(n) * int(k) * (4 if letter == "z" else 1) >= least_work
            if is_large and all(x.dtype == dtype and x.flags.c_contiguous and x.size for x in (a, b, c)):
                # The arrays lie by rows, so the BLAS is asked for the transposed product.
                scalars = helper.numpy.array([alpha, beta], dtype)
                blocks = [
                    (x.ctypes.data + at * x.itemsize, x.shape[1])
                    for x, at in ((b, offsetb), (a, offseta), (c, offsetc))
                ]
                start = ord(trans_b), ord(trans_a), n, m, k, scalars.ctypes.data
                if _is_taken(
                    library,
                    f"{letter}gemm",
                    *start,
                    *blocks[0],
                    *blocks[1],
                    scalars[1:].ctypes.data,
                    *blocks[2],
                ):
                    return c
            return original(trans_a, trans_b, m, n, k, a, b, c, alpha, beta, offseta, offsetb, offsetc)

        return gemm

    for letter in "dz":
        if original := vars(helper).get(f"_{letter}gemm"):
            vars(helper)[f"_{letter}gemm"] = offering(letter, original)
    vars(helper).update(dict.fromkeys(vars(helper).keys() & {"FOUND_TBLIS", "EINSUM_BACKEND"}))
