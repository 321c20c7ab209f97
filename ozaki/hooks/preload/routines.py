"""The one table of the routines that are caught. The C entry points and the Python calls both follow from it.

Strings that describe sizes or conditions are C expressions in the routine's own sizes and flags. `is_complex`
tells the type, `on_gpu` where the operands are, and `has_alpha` and `has_beta` say that those scalars are not
zero. c/arguments.h and c/workspaces.h have the functions that they call.
"""

import enum
from collections.abc import Mapping
from typing import Literal, NamedTuple

TYPES = "sdcz"
Element = Literal["SCALAR", "REAL", "INTEGER", "STATUS"]


class Flag(NamedTuple):
    """An argument that is a letter in Fortran. Handlers get the letter's index, as SciPy's wrappers do."""

    letters: str
    first_in_cblas: int = 0
    in_cuda: Literal["INDEX", "REVERSED_INDEX", "LETTER"] = "INDEX"


class SvdJob(enum.IntEnum):
    """Says which singular vectors an SVD gives: none, the leading ones in place of a or apart, or all."""

    NO_VECTORS, OVERWRITES, SOME, ALL = range(4)


class Subset(enum.IntEnum):
    """Says which eigenvalues are wanted."""

    SPECTRUM, BY_VALUE, BY_INDEX = range(3)


_TRANSPOSITION = Flag("NTC", 111)
_JOB = Flag("NOSA", in_cuda="LETTER")
FLAGS = {
    "side": Flag("LR", 141),
    "lower": Flag("UL", 121, in_cuda="REVERSED_INDEX"),
    "trans": _TRANSPOSITION,
    "trans_a": _TRANSPOSITION,
    "trans_b": _TRANSPOSITION,
    "unit": Flag("NU", 131),
    "vectors": Flag("NV"),
    "subset": Flag("AVI"),
    "job": _JOB,
    "job_v": _JOB,
}
SIZES = "m", "n", "k"  # A negative one is illegal.
INTEGERS = "kind", "first", "last", "econ"  # Handlers get these too.
WORKSPACE_LENGTHS = {"workspace": "lwork", "real_workspace": "lrwork", "integer_workspace": "liwork"}


class OperandRule(NamedTuple):
    """An array that a routine reads or writes. It has a leading dimension if the arguments name one."""

    shape: str  # These are its rows and columns, before any transposition.
    read: str = "true"
    written: str = "false"
    transposed: str = "false"
    part: str = "WHOLE"  # It may be "LOWER" or "UPPER", if the rest is neither read nor written.
    element: Element = "SCALAR"
    default: str = ""  # If only some conventions have the operand, this names the one that it then is.
    used: str = "true"  # If this is false, the routine never touches it, and its handler does not get it.


class CaughtRoutine(NamedTuple):
    """One row of the table."""

    # These are in the Fortran order. Only complex types have those in brackets, and "_" is only passed on.
    arguments: str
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
    # These are the arguments of cuSOLVER's routines, by name. In a name, "{}" stands for the typed routine's.
    cusolver: Mapping[str, str] = {}
    offered: str = ""  # These are the arguments with which hooks/startup offers a call of its own.
    counted_as: str = ""
    complex_name: str = ""  # This is its name for the complex types, if that is another.
    # The products inside a decomposition that is passed on may still be taken, and count under its name.
    is_decomposition: bool = False
    adapter: str = ""  # This names the function of decompositions.py that gives the results in its format.
    takeable: str = "true"  # A legal call for which this is false is listed, and always passed on.

    @property
    def argument_names(self) -> list[str]:
        """The names of the arguments that the row's conditions and its handler may use."""
        arguments = self.arguments or self.offered or self.cusolver["{}"]
        return [name.strip("[]") for name in arguments.split()]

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
_WORKSPACE = OperandRule("1, 1", "false", "true")  # Only its first entry is a result.
_GENERIC_END = "compute _ _ _ _ info"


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


def _result(shape: str, used: str = "true", element: Element = "SCALAR") -> OperandRule:
    """Returns the rule of an operand that is only written."""
    return OperandRule(shape, "false", "true", element=element, used=used)


def _decomposition(
    arguments: str, operands: Mapping[str, OperandRule], sizes: str, work: str, task: str
) -> CaughtRoutine:
    """Returns what the rows of all decompositions share: `info`, and the workspaces with their query."""
    operands, names = dict(operands), arguments.split()
    queries = []
    if "lwork" in names:
        queries.append("lwork == -1")
    if "workspace" in names:
        operands["workspace"] = _WORKSPACE
    if "[lrwork]" in names:
        operands["real_workspace"] = _result("1, 1", element="REAL")
        queries.append("(is_complex && lrwork == -1)")
    if "liwork" in names:
        operands["integer_workspace"] = _result("1, 1", element="INTEGER")
        queries.append("liwork == -1")
    return CaughtRoutine(
        arguments,
        operands | {"info": _INFO},
        sizes,
        work,
        handler=f"ozaki.linalg.{task}",
        query=" || ".join(queries) or "false",
        library="LAPACK" if arguments else "none",
        is_decomposition=True,
    )


_K = "smaller(m, n)"
_QR = f"m, n, {_K}", "m * n * k - k * k * k / 3", "geqrf:Geqrf"


def _svd(arguments: str, has_vectors: str, a: OperandRule, u: OperandRule, v: OperandRule) -> CaughtRoutine:
    """Returns the start of the row of a singular value decomposition."""
    operands = {"a": a, "s": _result(f"{_K}, 1", element="REAL"), "u": u, "v": v}
    work = f"{has_vectors} ? 3 * m * n * k + 2 * k * k * k : 2 * m * n * k - 2 * k * k * k / 3"
    return _decomposition(arguments, operands, f"m, n, {_K}", work, "gesvd:Gesvd")


def _eigensolver(name: str, workspaces: str, least: str, cusolver: Mapping[str, str] = {}) -> CaughtRoutine:
    """Returns the row of a symmetric eigensolver, whose name says which arguments it has.

    `workspaces` are its arguments after `lwork`, and `least` says that all its workspaces are long enough.
    """
    has_b, has_subset = name.startswith("sygv"), name.endswith(("r", "x"))
    count = "(subset == BY_INDEX ? last - first + 1 : n)" if has_subset else "n"
    legal = [f"(on_gpu || ({least}))"]
    operands = {"w": _result(f"{count}, 1", element="REAL")}
    matrices = "a lda b ldb" if has_b else "a lda"
    if has_subset:
        arguments = f"vectors subset lower n {matrices} _ _ first last _ found w z ldz"
        legal.append("(subset != BY_INDEX || is_index_range(first, last, n))")
        operands |= {"z": _result(f"n, {count}", "vectors"), "found": _result("1, 1", element="INTEGER")}
        if name.endswith("r"):
            arguments += " supports"
            operands["supports"] = _result("2, n", f"vectors && {count} == n", "INTEGER")
        else:
            operands["failures"] = _result(f"{count}, 1", "vectors", "INTEGER")
        a = OperandRule("n, n", part=_TRIANGLE)
    else:
        arguments = f"vectors lower n {matrices} w"
        a = OperandRule("n, n", written="vectors", part=f"vectors ? WHOLE : {_TRIANGLE}")
    if has_b:
        arguments = f"kind {arguments}"
        legal.append("1 <= kind && kind <= 3")
        operands["b"] = OperandRule("n, n", written="true", part=_TRIANGLE)
    arguments += f" workspace lwork {workspaces} info"
    thirds = "(vectors ? 10 : 4)" if has_b else "(vectors ? 7 : 2)"
    row = _decomposition(
        arguments, {"a": a} | operands, "n, n, n", f"({thirds} * m * n * k + 2) / 3", "syevd:Syevd"
    )
    return row._replace(
        complex_name=name.replace("sy", "he"),
        legal=" && ".join(legal),
        cusolver=cusolver,
        adapter="eigenpairs",
        # For a range of values, only the caller knows how many vectors it has room for.
        takeable="subset != BY_VALUE" if has_subset else "call->batch == 1",
    )


_QR_ITERATION = "[_]", "lwork >= least_length(n, is_complex ? 2 * n - 1 : 3 * n - 1)"
_BISECTION = "[_] _ failures", "lwork >= least_length(n, is_complex ? 2 * n : 8 * n)"
_SIZED_WORKSPACES = "[real_workspace] [lrwork] integer_workspace liwork"
_DIVIDE_AND_CONQUER = _SIZED_WORKSPACES, "suffices_for_syevd(is_complex, vectors, n, lwork, lrwork, liwork)"
_GENERIC_SYEVD = f"_ vectors lower n type_a a lda type_w w {_GENERIC_END}"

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
        cusolver={"{}": "lower n a lda _ _ info", "Xpotrf": f"_ lower n type_a a lda {_GENERIC_END}"},
    ),
    "getrf": CaughtRoutine(
        "m n a lda pivots info",
        {"a": _IN_PLACE, "pivots": _PIVOTS, "info": _INFO},
        sizes="m, n, m < n ? m : n",
        work="(m * n * k + 2) / 3",
        handler="ozaki.linalg.getrf:Getrf",
        library="LAPACK",
        cusolver={"{}": "m n a lda _ pivots info", "Xgetrf": f"_ m n type_a a lda pivots {_GENERIC_END}"},
    ),
    "getri": CaughtRoutine(
        "n a lda pivots workspace lwork info",
        {
            "a": OperandRule("n, n", written="true"),
            "pivots": OperandRule("n, 1", element="INTEGER"),
            "workspace": _WORKSPACE,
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
    "geqrf": _decomposition(
        "m n a lda tau workspace lwork info", {"a": _IN_PLACE, "tau": _result(f"{_K}, 1")}, *_QR
    )._replace(
        legal="on_gpu || lwork >= (m ? larger(n, 1) : 1)",
        cusolver={
            "{}": "m n a lda tau _ _ info",
            "Xgeqrf": f"_ m n type_a a lda type_tau tau {_GENERIC_END}",
        },
        adapter="reflectors",
    ),
    "geqp3": _decomposition("m n a lda _ _ workspace lwork [_] info", {"a": _IN_PLACE}, *_QR)._replace(
        legal=f"lwork >= (!{_K} ? 1 : is_complex ? n + 1 : 3 * n + 1)", takeable="false"
    ),
    "orgqr": _decomposition(
        "m n k a lda tau workspace lwork info",
        {"a": _IN_PLACE, "tau": OperandRule("k, 1")},
        sizes="m, n, k",
        work="2 * m * n * k + (2 * k * k * k + 2) / 3 - (m + n) * k * k",
        task="geqrf:Orgqr",
    )._replace(
        complex_name="ungqr",
        legal="k <= n && n <= m && (on_gpu || lwork >= larger(n, 1))",
        cusolver={"{}": "m n k a lda tau _ _ info"},
        adapter="explicit_q",
    ),
    "gesdd": _svd(
        "job m n a lda s u ldu v ldv workspace lwork [_] _ info",
        has_vectors="job",
        a=OperandRule("m, n", written="job == OVERWRITES"),
        u=_result(f"m, job == ALL ? m : {_K}", "job >= SOME || (job && m < n)"),
        v=_result(f"job == ALL ? n : {_K}, n", "job >= SOME || (job && m >= n)"),
    )._replace(legal="lwork >= least_for_gesdd(is_complex, job, m, n)", adapter="svd_by_one_job"),
    "gesvd": _svd(
        "job job_v m n a lda s u ldu v ldv workspace lwork [_] info",
        has_vectors="job || job_v",
        a=OperandRule("m, n", written="job == OVERWRITES || job_v == OVERWRITES"),
        u=_result(f"m, job == ALL ? m : {_K}", "job >= SOME"),
        v=_result(f"job_v == ALL ? n : {_K}, n", "job_v >= SOME"),
    )._replace(
        legal="(job != OVERWRITES || job_v != OVERWRITES)"
        " && (on_gpu ? m >= n : lwork >= least_for_gesvd(is_complex, job, job_v, m, n))",
        cusolver={
            "{}": "job job_v m n a lda s u ldu v ldv _ _ _ info",
            "Xgesvd": f"_ job job_v m n type_a a lda type_s s type_u u ldu type_v v ldv {_GENERIC_END}",
        },
        adapter="svd_by_two_jobs",
    ),
    "gesvdj": _svd(
        "",
        has_vectors="vectors",
        a=OperandRule("m, n"),
        u=_result(f"m, econ ? {_K} : m", "vectors"),
        v=_result(f"n, econ ? {_K} : n", "vectors"),
    )._replace(
        legal="(econ == 0 || econ == 1) && call->parameters",
        cusolver={"{}": "vectors econ m n a lda s u ldu v ldv _ _ info parameters"},
        counted_as="gesvd",
        adapter="svd_with_plain_v",
    ),
    "syev": _eigensolver("syev", *_QR_ITERATION),
    "syevd": _eigensolver(
        "syevd",
        *_DIVIDE_AND_CONQUER,
        cusolver={
            "{}": "vectors lower n a lda w _ _ info",
            "Xsyevd": _GENERIC_SYEVD,
            "XsyevBatched": f"{_GENERIC_SYEVD} batch",
        },
    ),
    "syevr": _eigensolver(
        "syevr", _SIZED_WORKSPACES, "suffices_for_syevr(is_complex, n, lwork, lrwork, liwork)"
    ),
    "syevx": _eigensolver("syevx", *_BISECTION),
    "sygv": _eigensolver("sygv", *_QR_ITERATION),
    "sygvd": _eigensolver(
        "sygvd",
        *_DIVIDE_AND_CONQUER,
        cusolver={
            "{}": "kind vectors lower n a lda b ldb w _ _ info",
            "Xsygvd": f"_ kind vectors lower n type_a a lda type_b b ldb type_w w {_GENERIC_END}",
        },
    ),
    "sygvx": _eigensolver("sygvx", *_BISECTION),
}


def name_for(letter: str, routine: str) -> str:
    """Returns the name of a row's routine for one type, without the type's letter."""
    return (letter in "cz" and ROUTINES[routine].complex_name) or routine
