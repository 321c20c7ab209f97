"""Calls each symbol of QR, the SVD and the eigensolvers that some libraries have, in all of their forms.

    every_decomposition.py (host | cuda) LIBRARY...

The original's results and ours must pass the same checks. It must run with emulation forced, and writes to
calls.json how many calls of each routine ozaki should have counted, and how many it should have emulated.
"""

import ctypes
import itertools
import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import scipy.linalg

from ozaki.hooks.preload.routines import ROUTINES, name_for
from ozaki.hooks.preload.symbols import symbols

on_gpu = sys.argv[1] == "cuda"
xp = __import__("cupy") if on_gpu else np
libraries = [ctypes.CDLL(path) for path in sys.argv[2:]]
preloaded = ctypes.CDLL(None)
rng = np.random.default_rng(0)
DTYPES, CUDA_TYPES = dict(zip("sdcz", "fdFD", strict=True)), {"f": 0, "d": 1, "F": 4, "D": 5}
CUDA_FLAGS = {"vectors": "NV", "lower": "LU"}
LENGTHS = {"lwork": "workspace", "lrwork": "real_workspace", "liwork": "integer_workspace"}
AMPLE = 2**14  # No workspace of LAPACK's needs so many entries here.
PADDING, UNWRITTEN = 3, -77
SHAPES = (19, 17), (17, 19), (40, 17), (17, 40)  # LAPACK reduces the longer ones by QR first.


def library_with(name):
    return next((library for library in libraries if hasattr(library, name)), None)


def address(array):
    return ctypes.c_void_p(array.data.ptr if hasattr(array.data, "ptr") else array.ctypes.data)


def created(function):
    made = ctypes.c_void_p()
    assert not getattr(library_with(function), function)(ctypes.byref(made))
    return made


def forms(routine):
    """Returns the flags and sizes with which to call a routine."""
    if routine == "geqrf":
        return [{"m": m, "n": n} for m, n in SHAPES]
    if routine == "orgqr":
        return [{"m": 24, "n": n, "k": k} for n, k in ((17, 17), (24, 17), (20, 18), (24, 24))]
    if routine == "gesdd":
        return [{"job": job, "m": m, "n": n} for job in "NOSA" for m, n in SHAPES]
    if routine == "gesvdj":
        choices = itertools.product((("N", 1), ("V", 0), ("V", 1)), SHAPES[:2])
        return [{"vectors": vectors, "econ": econ, "m": m, "n": n} for (vectors, econ), (m, n) in choices]
    if routine == "gesvd":
        pairs = ["NN", "SS", "AA", "AO", "OS"]  # PyTorch and CuPy use these.
        pairs += [] if on_gpu else ["NO", "NS", "NA", "ON", "OA", "SN", "SO", "SA", "AN", "AS"]
        shapes = itertools.cycle(SHAPES[::2] if on_gpu else SHAPES)
        return [{"job": u, "job_v": v, "m": m, "n": n} for (u, v), (m, n) in zip(pairs, shapes, strict=False)]
    subsets = itertools.cycle([("A", -5, -5), ("I", 3, 7), ("I", 1, 17), ("I", 17, 17), ("A", 0, 99)])
    choices = zip(("VL", "VU", "NL", "VU", "NU", "VL"), (1, 1, 2, 2, 3, 3), subsets, strict=False)
    return [
        {"n": 17, "vectors": vectors, "lower": lower, "kind": kind}
        | dict(zip(("subset", "first", "last"), subset, strict=True))
        for (vectors, lower), kind, subset in choices
    ]


def random(dtype, *shape):
    values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
    return values.astype(dtype)


def adjoint(matrix):
    return matrix.conj().T


def assert_close(actual, right):
    tolerance = 2000 * np.finfo(actual.dtype).eps * max(abs(right).max(), 1)
    np.testing.assert_allclose(actual, right, rtol=0, atol=tolerance, equal_nan=False)


def assert_orthonormal(columns):
    assert_close(adjoint(columns) @ columns, np.eye(columns.shape[1]))


# Each of the next four functions returns a call's operands, and a function that checks them afterwards.
# An operand that is only written is given as its shape and its type.


def qr(dtype, m, n):
    a = random(dtype, m, n)
    (factored, tau), _ = scipy.linalg.qr(a, mode="raw")

    def check(got):
        form_q = scipy.linalg.get_lapack_funcs("orgqr", (a,))
        assert_orthonormal(q := form_q(got["a"][:, : len(tau)], got["tau"][:, 0])[0])
        assert_close(q @ np.triu(got["a"][: len(tau)]), a)
        if not on_gpu:  # The signs are LAPACK's too.
            assert_close(got["a"], factored)

    return {"a": a, "tau": ((len(tau), 1), dtype)}, check


def explicit_q(dtype, m, n, k):
    start = random(dtype, m, k)
    (factored, tau), _ = scipy.linalg.qr(start, mode="raw")
    q, _ = scipy.linalg.qr(start)
    a = np.hstack([factored, np.full((m, n - k), 0 if on_gpu else np.nan, dtype)])
    return {"a": a, "tau": tau[:, None]}, lambda got: assert_close(got["a"], q[:, :n])


def svd(dtype, m, n, job=None, job_v=None, vectors=None, econ=None):
    a, k = random(dtype, m, n), min(m, n)
    if vectors:
        job = job_v = "N" if vectors == "N" else "AS"[econ]
    elif not job_v:
        job, job_v = (job, job) if job != "O" else "OS" if m >= n else "SO"
    operands = {"a": a, "s": ((k, 1), a.real.dtype)}
    if job in "SA":
        operands["u"] = (m, m if job == "A" else k), dtype
    if job_v in "SA":
        operands["v"] = (n if job_v == "A" else k, n)[:: -1 if vectors else 1], dtype

    def check(got):
        s = got["s"][:, 0]
        assert_close(s, scipy.linalg.svdvals(a))
        if job != "N":
            assert_orthonormal(u := got["a"][:, :k] if job == "O" else got["u"])
            assert_close(np.linalg.norm(adjoint(u[:, :k]) @ a, axis=1), s)
        if job_v != "N":
            assert_orthonormal(
                v := got["v"] if vectors else adjoint(got["a"][:k] if job_v == "O" else got["v"])
            )
            assert_close(np.linalg.norm(a @ v[:, :k], axis=0), s)
        if "N" not in (job, job_v):
            assert_close(u[:, :k] * s @ adjoint(v[:, :k]), a)

    return operands, check


def eigenproblem(dtype, names, n, vectors, lower, kind, subset, first, last):
    a, b = (x + adjoint(x) for x in random(dtype, 2, n, n))
    b, kind = (b / 40 + np.eye(n, dtype=dtype), kind) if "b" in names else (np.eye(n, dtype=dtype), 1)
    wanted = slice(first - 1, last) if "subset" in names and subset == "I" else slice(None)
    right = scipy.linalg.eigvalsh(a, b, type=kind)[wanted]
    count, is_read = len(right), np.tri(n, dtype=bool) if lower == "L" else np.tri(n, dtype=bool).T
    unread = 99 if on_gpu else np.nan
    operands = {"a": np.where(is_read, a, unread), "b": np.where(is_read, b, unread)}
    operands |= {"w": ((count, 1), a.real.dtype), "found": ((1, 1), int)}
    if vectors == "V":
        operands |= {"z": ((n, count), dtype), "failures": ((count, 1), int)}
        operands |= {"supports": ((2 * n, 1), int)} if count == n else {}

    def check(got):
        assert_close(w := got["w"][:, 0], right)
        assert "found" not in got or got["found"] == count
        assert "failures" not in got or not got["failures"].any()
        assert "supports" not in got or ((got["supports"] >= 1) & (got["supports"] <= n)).all()
        if "b" in got:
            assert_close(got["b"][is_read], scipy.linalg.cholesky(b, lower == "L")[is_read])
            assert on_gpu or np.isnan(got["b"][~is_read]).all()
        if vectors == "V":
            x = got.get("z", got["a"])
            assert_close({1: a, 2: a @ b, 3: b @ a}[kind] @ x, (b @ x if kind == 1 else x) * w)
            assert_close(adjoint(x) @ (np.linalg.inv(b) if kind == 3 else b) @ x, np.eye(count))

    return {name: operand for name, operand in operands.items() if name in names}, check


def problem(symbol, dtype, form):
    if symbol.routine.startswith("sy"):
        return eigenproblem(dtype, symbol.arguments.split(), **form)
    return {"geqrf": qr, "orgqr": explicit_q}.get(symbol.routine, svd)(dtype, **form)


def padded(operand, integer):
    """Returns an operand by columns, with spare rows and a spare column, and then its shape."""
    shape, dtype = operand if isinstance(operand, tuple) else (operand.shape, operand.dtype)
    whole = np.full((shape[0] + PADDING, shape[1] + 1), UNWRITTEN, integer if dtype is int else dtype, "F")
    if not isinstance(operand, tuple):
        whole[: shape[0], : shape[1]] = operand
    return whole, shape


def unread_arguments(symbol):
    """Returns an iterator over the arguments that ozaki only passes on."""
    if not on_gpu:
        for each in spare:
            each[:] = 0
        return map(address, spare)
    device, host = address(spare[0]), address(spare[1])
    if symbol.type:
        return iter([device, spare[0].nbytes // 16, None])
    sizes = [ctypes.c_size_t(each.nbytes) for each in spare]
    return iter([created("cusolverDnCreateParams"), device, sizes[0], host, sizes[1]])


def call(function, symbol, dtype, given, operands, is_ours):
    """Returns the operands after a call, with `info`."""
    names, integer, real = symbol.arguments.split(), np.dtype(f"i{symbol.width or 4}"), np.finfo(dtype).dtype
    operands = operands | {"info": ((1, 1), np.int32 if on_gpu else int)}
    for (length, name), kind in zip(LENGTHS.items(), (dtype, real, int), strict=True):
        operands |= {name: ((AMPLE, 1), kind)} if length in names else {}
    stored = {name: padded(operand, integer) for name, operand in operands.items()}
    arrays = {name: xp.array(whole, order="F") for name, (whole, _) in stored.items()}
    if on_gpu:  # cuSOLVER wants room even for the vectors that are not asked for.
        arrays = {name: xp.zeros((64, 64), dtype, "F") for name in "uv"} | arrays
    if on_gpu and not is_ours:  # cuSOLVER need not write an `info` of zero.
        arrays["info"][...] = 0
    if not is_ours and "subset" in names:  # The original may use n entries of w, however few it finds.
        arrays["w"] = np.zeros((64, 2), real, "F")
    others, c_integer = unread_arguments(symbol), np.ctypeslib.as_ctypes_type(integer)

    def argument(name):
        if name in ("_", "handle", "parameters"):
            return next(others) if name == "_" else objects[name]
        if name in ROUTINES[symbol.routine].operands:
            return address(arrays[name]) if name in arrays else None
        if name.startswith("type_") or name == "compute":
            return CUDA_TYPES[(real if name in ("type_s", "type_w") else dtype).char]
        value = len(arrays.get(name[2:], [0])) if name.startswith("ld") else given[name]
        if not on_gpu:
            return value.encode() if isinstance(value, str) else ctypes.byref(c_integer(value))
        if isinstance(value, str):
            return CUDA_FLAGS[name].index(value) if name in CUDA_FLAGS else ord(value)
        return c_integer(value)

    arguments = [argument(name) for name in names] + [ctypes.c_size_t(1)] * 3 * (not on_gpu)
    preloaded.ozaki_set_inside(not is_ours)
    try:
        status = function(*arguments)
    finally:
        preloaded.ozaki_set_inside(True)
    assert not (on_gpu and status), status
    got = {}
    for name, (_, (rows, columns)) in stored.items():
        whole = arrays[name].get(order="F") if on_gpu else arrays[name]
        got[name] = whole[:rows, :columns]
        assert not is_ours or ((whole[rows:] == UNWRITTEN).all() and (whole[:, columns:] == UNWRITTEN).all())
    return got


def least_lengths(original, symbol, dtype, given, operands):
    """Returns the shortest workspaces that the original accepts, which are found by bisection."""
    lengths = {}
    for name in LENGTHS.keys() & set(symbol.arguments.split()):
        refused, accepted = 0, AMPLE
        while accepted - refused > 1:
            middle = (refused + accepted) // 2
            info = call(original, symbol, dtype, given | {name: middle}, operands, False)["info"]
            refused, accepted = (middle, accepted) if info < 0 else (refused, middle)
        lengths[name] = accepted
    return lengths


def try_form(symbol, letter, form):
    dtype, original = np.dtype(DTYPES[letter]), library_with(symbol.name)[symbol.name]
    operands, check = problem(symbol, dtype, form)
    given = form | dict.fromkeys(LENGTHS, AMPLE) | {"batch": 1}
    counts = calls[letter + (ROUTINES[symbol.routine].counted_as or name_for(letter, symbol.routine))]
    if symbol.name.startswith("scipy"):  # The reference LAPACK would end the program at an illegal call.
        given |= (least := least_lengths(original, symbol, dtype, given, operands))
        for name, length in least.items():
            short = given | {name: length - 1}
            assert call(preloaded[symbol.name], symbol, dtype, short, operands, True)["info"] < 0, short
            counts[0] += 1
    for is_ours in False, True:
        got = call(preloaded[symbol.name] if is_ours else original, symbol, dtype, given, operands, is_ours)
        assert got["info"] == 0
        check(got)
    for length, name in LENGTHS.items():
        assert name not in got or got[name][0, 0] == given[length]
    counts[0] += 1
    counts[1] += 1


preloaded.ozaki_set_inside(True)  # Only the calls under test are counted.
calls, cases = defaultdict(lambda: [0, 0]), defaultdict(list)
if on_gpu:
    (stream := xp.cuda.Stream(non_blocking=True)).use()
    objects = {"handle": created("cusolverDnCreate"), "parameters": created("cusolverDnCreateGesvdjInfo")}
    set_stream = library_with("cusolverDnSetStream").cusolverDnSetStream
    assert not set_stream(objects["handle"], ctypes.c_void_p(stream.ptr))
    spare = [xp.zeros(2**28, "B"), np.zeros(2**26, "B")]
else:
    spare = [np.zeros(AMPLE) for _ in range(5)]

for symbol in symbols():
    if (
        ROUTINES[symbol.routine].adapter
        and on_gpu == symbol.name.startswith("cu")
        and library_with(symbol.name)
    ):
        cases[symbol.routine] += [(symbol, letter) for letter in symbol.type or "sdcz"]
for routine, own_cases in cases.items():
    own_forms = forms(routine)
    for turn in range(
        max(len(own_cases), len(own_forms))
    ):  # Each symbol and each form has at least one turn.
        (symbol, letter), form = own_cases[turn % len(own_cases)], own_forms[turn % len(own_forms)]
        try:
            try_form(symbol, letter, form)
        except Exception as error:
            error.add_note(f"in {symbol.name} for {letter}, with {form}")
            raise
Path("calls.json").write_text(json.dumps(calls))
