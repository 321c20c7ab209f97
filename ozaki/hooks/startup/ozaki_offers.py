"""Offers whole calls of NumPy and PySCF to the preloaded library, before they are cut up or copied.

An offer that is refused changes nothing, and the original function then runs.
"""

import sys

TYPE_CHECKING = False  # Importing this from `typing` would load that module at start-up.
if TYPE_CHECKING:
    from collections.abc import Callable
    from ctypes import CDLL
    from types import ModuleType

    from ozaki.core.layout import Array
    from ozaki.hooks.startup.ozaki_import_watch import ImportWatch

LEAST_SOLVED = 512  # From this order, NumPy's copies miss the cache.
_NEVER = 2**64 - 1  # The library gives this as the least work if it would take no call on host arrays.


def install(import_watch: "type[ImportWatch]") -> None:
    """Arranges for each library to be adapted as soon as the program imports it."""

    def adapt(name: str) -> None:
        if name.startswith("numpy"):
            _adapt_numpy(sys.modules[name])
        else:
            _adapt_pyscf(sys.modules[name])

    import_watch({"numpy.linalg._linalg", "numpy.linalg.linalg", "pyscf.lib.numpy_helper"}, adapt).start()


def _preloaded_library() -> "CDLL | None":
    """Returns the preloaded library, or None in a process that lacks it."""
    import ctypes

    library = ctypes.CDLL(None)
    if not hasattr(library, "ozaki_least_host_work"):
        return None
    library.ozaki_least_host_work.restype = ctypes.c_uint64
    return library


def _offer(library: "CDLL", routine: str, *arguments: int) -> bool:
    """Offers a call to the library, and returns whether the library has computed it."""
    import ctypes

    return not library[f"ozaki_offer_{routine}"](*map(ctypes.c_int64, arguments))


def _adapt_numpy(linalg: "ModuleType") -> None:
    """Makes NumPy offer each large `solve`, whose copies would take it longer than a GPU takes to solve."""
    if (gufuncs := vars(linalg).get("_umath_linalg")) is None:
        return

    def offering(name: str) -> "Callable[..., Array]":
        """Returns a stand-in for the ufunc of this name, which runs the ufunc if its offer is refused."""

        def solve(a: "Array", b: "Array", signature: str) -> "Array":
            x = _offer_solve(a, b, signature, linalg.LinAlgError) if a.shape[-1] >= LEAST_SOLVED else None
            return getattr(gufuncs, name)(a, b, signature=signature) if x is None else x

        return solve

    # Only `numpy.linalg`'s own functions see this copy of the module.
    copy = type(gufuncs)(gufuncs.__name__)
    vars(copy).update(vars(gufuncs), solve=offering("solve"), solve1=offering("solve1"))
    vars(linalg)["_umath_linalg"] = copy


def _offer_solve(a: "Array", b: "Array", signature: str, error: "type[Exception]") -> "Array | None":
    """Offers a system to the library, and returns its solution, or None if the library does not take it."""
    import numpy as np

    letter, dtype = ("z", np.complex128) if "D" in signature else ("d", np.float64)
    if not (b.size and b.ndim in (1, 2) and a.shape == (len(b),) * 2 and a.dtype == b.dtype == dtype):
        return None
    if not (a.flags.forc and b.flags.forc and (library := _preloaded_library())):
        return None
    x, info, order = np.empty(b.shape, dtype), np.zeros(1, np.int64), len(b)
    matrices = []
    for each in a, b, x:
        by_rows = each.flags.c_contiguous
        leading_dimension = each.size // order if by_rows else order
        matrices += [each.ctypes.data, leading_dimension, by_rows]
    if not _offer(library, f"{letter}numpy_solve", order, b.size // order, *matrices, info.ctypes.data):
        return None
    if info[0]:
        raise error("Singular matrix")
    return x


def _adapt_pyscf(helper: "ModuleType") -> None:
    """Makes PySCF offer each product before its threads split it. Turns off TBLIS, which calls no BLAS."""
    library = _preloaded_library()
    if not library or (least_work := library.ozaki_least_host_work()) == _NEVER:
        return

    def block(array: "Array", offset: int) -> "tuple[int, int]":
        """Returns the address and leading dimension of the block that starts `offset` entries in."""
        return array.ctypes.data + offset * array.itemsize, array.shape[1]

    def offering(letter: str, original: "Callable[..., Array]") -> "Callable[..., Array]":
        """Returns a stand-in for `_dgemm` or `_zgemm`, which runs the original if its offer is refused."""

        def gemm(
            trans_a: str,
            trans_b: str,
            m: int,
            n: int,
            k: int,
            a: "Array",
            b: "Array",
            c: "Array",
            alpha: complex = 1,
            beta: complex = 0,
            offseta: int = 0,
            offsetb: int = 0,
            offsetc: int = 0,
        ) -> "Array":
            dtype = "complex128" if letter == "z" else "float64"
            is_large = int(m) * int(n) * int(k) * (4 if letter == "z" else 1) >= least_work
            if is_large and all(x.dtype == dtype and x.flags.c_contiguous and x.size for x in (a, b, c)):
                scalars = helper.numpy.array([alpha, beta], dtype)
                alpha_address = scalars.ctypes.data
                beta_address = alpha_address + scalars.itemsize
                # The arrays lie by rows, so the BLAS is asked for the transposed product.
                flags_and_sizes = ord(trans_b), ord(trans_a), n, m, k
                product = alpha_address, *block(b, offsetb), *block(a, offseta)
                result = beta_address, *block(c, offsetc)
                if _offer(library, f"{letter}gemm", *flags_and_sizes, *product, *result):
                    return c
            return original(trans_a, trans_b, m, n, k, a, b, c, alpha, beta, offseta, offsetb, offsetc)

        return gemm

    for letter in "dz":
        if original := vars(helper).get(f"_{letter}gemm"):
            vars(helper)[f"_{letter}gemm"] = offering(letter, original)
    for switch in "FOUND_TBLIS", "EINSUM_BACKEND":  # PySCF 2.12 renamed the first to the second.
        if switch in vars(helper):
            vars(helper)[switch] = None
