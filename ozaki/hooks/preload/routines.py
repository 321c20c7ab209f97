"""The one table of the routines that are caught. The C entry points and the Python calls both follow from it.

Strings that describe sizes or conditions are C expressions in the routine's own sizes and flags. `is_complex`
tells the type, and `has_alpha` and `has_beta` say that those scalars are not zero.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

TYPES = "sdcz"


class Flag(NamedTuple):
    """An argument that is a letter in Fortran. Handlers get the letter's index, as SciPy's wrappers do."""

    letters: str
    first_in_cblas: int = 0
    is_reversed_in_cuda: bool = False


_TRANSPOSITION = Flag("NTC", 111)
FLAGS = {
    "side": Flag("LR", 141),
    "lower": Flag("UL", 121, is_reversed_in_cuda=True),
    "trans": _TRANSPOSITION,
    "trans_a": _TRANSPOSITION,
    "trans_b": _TRANSPOSITION,
    "unit": Flag("NU", 131),
}
SIZES = "m", "n", "k", "lwork"


class OperandRule(NamedTuple):
    """An array that a routine reads or writes. It has a leading dimension if the arguments name one."""

    shape: str  # These are its rows and columns, before any transposition.
    read: str = "true"
    written: str = "false"
    transposed: str = "false"
    part: str = "WHOLE"  # It may be "LOWER" or "UPPER", if the rest is neither read nor written.
    element: Literal["SCALAR", "REAL", "INTEGER", "STATUS"] = "SCALAR"
    default: str = ""  # If only some conventions have the operand, this names the one that it then is.


class CaughtRoutine(NamedTuple):
    """One row of the table."""

    arguments: str  # These are in the Fortran order.
    operands: Mapping[str, OperandRule]
    sizes: str  # These are m, n and k of the product that the routine amounts to.
    work: str  # This counts multiply-adds, in those three sizes.
    # This names a function of `api.level3` or a solver's `Task`. It gets scalars, flags and operands by name.
    handler: str
    types: str = TYPES
    constants: Mapping[str, object] = {}  # These are further arguments of the handler.
    real_scalars: str = ""  # These are real whatever the type.
    legal: str = "true"  # The library itself must refuse a call for which this is false.
    query: str = "false"  # If this is true, the call only asks how much workspace the original needs.
    library: Literal["BLAS", "LAPACK", "none"] = "BLAS"
    cusolver: tuple[str, ...] = ()  # These are the arguments of its typed routine, and of its generic one.
    offered: str = ""  # These are the arguments with which hooks/startup offers a call of its own.
    counted_as: str = ""

    @property
    def is_solver(self) -> bool:
        return self.handler.startswith("ozaki.linalg.")


_TRIANGLE, _ORDER = "lower ? LOWER : UPPER", "side ? n : m"
_HALF = "(m * n * k + 1) / 2"
_PRODUCT = "alpha a lda b ldb beta c ldc"
_RESULT = OperandRule("m, n", read="has_beta", written="true")
_IN_PLACE = OperandRule("m, n", written="true")
_SQUARE = OperandRule(f"{_ORDER}, {_ORDER}", "has_alpha", part=_TRIANGLE)
_PIVOTS = OperandRule("m < n ? m : n, 1", "false", "true", element="INTEGER")
_INFO = OperandRule("1, 1", "false", "true", element="STATUS")


def _symmetric(hermitian: bool) -> CaughtRoutine:
    """Returns the row of symm or hemm."""
    operands = {"a": _SQUARE, "b": OperandRule("m, n", "has_alpha"), "c": _RESULT}
    start = f"side lower m n {_PRODUCT}", operands, f"m, n, {_ORDER}", "m * n * k", "ozaki.api.level3:symm"
    return CaughtRoutine(*start, types="cz" if hermitian else TYPES, constants={"hermitian": hermitian})


def _update(factors: str, hermitian: bool) -> CaughtRoutine:
    """Returns the row of a rank-k update, whose factors are "a", or of a rank-2k one, whose are "ab"."""
    is_2k = factors == "ab"
    return CaughtRoutine(
        f"lower trans n k {_PRODUCT if is_2k else 'alpha a lda beta c ldc'}",
        dict.fromkeys(factors, OperandRule("n, k", "has_alpha", transposed="trans"))
        | {"c": OperandRule("n, n", "has_beta", "true", part=_TRIANGLE)},
        sizes="n, n, k",
        work="m * n * k" if is_2k else _HALF,
        handler="ozaki.api.level3:rank_2k" if is_2k else "ozaki.api.level3:rank_k",
        types="cz" if hermitian else TYPES,
        constants={"hermitian": hermitian},
        real_scalars="" if not hermitian else "beta" if is_2k else "alpha beta",
        legal="trans != 1" if hermitian else "trans != 2 || !is_complex",
    )


ROUTINES = {
    "gemm": CaughtRoutine(
        f"trans_a trans_b m n k {_PRODUCT}",
        {
            "a": OperandRule("m, k", "has_alpha", transposed="trans_a"),
            "b": OperandRule("k, n", "has_alpha", transposed="trans_b"),
            "c": _RESULT,
            "addend": OperandRule("m, n", "has_beta", default="c"),
            "bias": OperandRule("m, 1", default="nothing"),
        },
        sizes="m, n, k",
        work="m * n * k",
        handler="ozaki.api.level3:gemm",
        offered=f"trans_a trans_b m n k {_PRODUCT}",
    ),
    "symm": _symmetric(hermitian=False),
    "hemm": _symmetric(hermitian=True),
    "syrk": _update("a", hermitian=False),
    "herk": _update("a", hermitian=True),
    "syr2k": _update("ab", hermitian=False),
    "her2k": _update("ab", hermitian=True),
    "trmm": CaughtRoutine(
        "side lower trans unit m n alpha a lda b ldb",
        {"a": _SQUARE, "b": _IN_PLACE, "c": OperandRule("m, n", "false", "true", default="b")},
        sizes=f"m, n, {_ORDER}",
        work=_HALF,
        handler="ozaki.api.level3:trmm",
    ),
    "trsm": CaughtRoutine(
        "side lower trans unit m n alpha a lda b ldb",
        {"a": _SQUARE, "b": _IN_PLACE},
        sizes=f"m, n, {_ORDER}",
        work=_HALF,
        handler="ozaki.linalg.trsm:Trsm",
    ),
    "potrf": CaughtRoutine(
        "lower n a lda info",
        {"a": OperandRule("n, n", written="true", part=_TRIANGLE), "info": _INFO},
        sizes="n, n, n",
        work="(m * n * k + 5) / 6",
        handler="ozaki.linalg.potrf:Potrf",
        library="LAPACK",
        cusolver=("lower n a lda _ _ info", "_ lower n type_a a lda compute _ _ _ _ info"),
    ),
    "getrf": CaughtRoutine(
        "m n a lda pivots info",
        {"a": _IN_PLACE, "pivots": _PIVOTS, "info": _INFO},
        sizes="m, n, m < n ? m : n",
        work="(m * n * k + 2) / 3",
        handler="ozaki.linalg.getrf:Getrf",
        library="LAPACK",
        cusolver=("m n a lda _ pivots info", "_ m n type_a a lda pivots compute _ _ _ _ info"),
    ),
    "getri": CaughtRoutine(
        "n a lda pivots workspace lwork info",
        {
            "a": OperandRule("n, n", written="true"),
            "pivots": OperandRule("n, 1", element="INTEGER"),
            "workspace": OperandRule("1, 1", "false", "true"),
            "info": _INFO,
        },
        sizes="n, n, n",
        work="(2 * m * n * k + 2) / 3",
        handler="ozaki.linalg.gesv:Getri",
        legal="lwork >= n",
        query="lwork == -1",
        library="LAPACK",
    ),
    "gesv": CaughtRoutine(
        "m n a lda pivots b ldb info",
        {
            "a": OperandRule("m, m", written="true"),
            "b": _IN_PLACE,
            "pivots": _PIVOTS._replace(shape="m, 1"),
            "info": _INFO,
        },
        sizes="m, n, m",
        work="m * n * k + (m * m * m + 2) / 3",
        handler="ozaki.linalg.gesv:Gesv",
        library="LAPACK",
    ),
    "numpy_solve": CaughtRoutine(
        "",
        {
            "a": OperandRule("m, m"),
            "b": OperandRule("m, n"),
            "c": OperandRule("m, n", "false", "true"),
            "info": _INFO,
        },
        sizes="m, n, m",
        work="m * n * k + (m * m * m + 2) / 3",
        handler="ozaki.linalg.gesv:NumPySolve",
        types="dz",
        library="none",
        offered="m n a lda order_a b ldb order_b c ldc order_c info",
        counted_as="gesv",
    ),
}
