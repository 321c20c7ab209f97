"""Calls each symbol that some libraries have, through ours and directly, and compares the results.

    every_symbol.py (host | cuda) LIBRARY...

Prints how often each routine was called, as JSON. It must run with emulation forced.
"""

import ctypes
import json
import sys
from collections import Counter

import numpy as np

from ozaki.hooks.preload.routines import ROUTINES
from ozaki.hooks.preload.symbols import symbols

on_gpu = sys.argv[1] == "cuda"
xp = __import__("cupy") if on_gpu else np
libraries = [ctypes.CDLL(path) for path in sys.argv[2:]]
preloaded = ctypes.CDLL(None)
rng = np.random.default_rng(0)
LETTERS = {"side": "LR", "lower": "UL", "trans": "NTC", "trans_a": "NTC", "trans_b": "NTC", "unit": "NU"}
CBLAS_FIRSTS = {"side": 141, "lower": 121, "trans": 111, "trans_a": 111, "trans_b": 111, "unit": 131}
DTYPES, CUDA_TYPES = dict(zip("sdcz", "fdFD", strict=True)), {"s": 0, "d": 1, "c": 4, "z": 5}
BATCH = 3


def library_with(name):
    return next((library for library in libraries if hasattr(library, name)), None)


def address(array):
    return array.data.ptr if hasattr(array.data, "ptr") else array.ctypes.data


def new_handle(create):
    handle = ctypes.c_void_p()
    assert not getattr(library_with(create), create)(ctypes.byref(handle))
    return handle


def draw(symbol, letter):
    """Flags, sizes and matrices. Small integers make every product exact."""
    routine, names, dtype = symbol.routine, symbol.arguments.split(), np.dtype(DTYPES[letter])
    given = {flag: int(rng.integers(len(LETTERS[flag]))) if flag in names else 0 for flag in LETTERS}
    if routine.endswith("k") and letter in "cz":
        given["trans"] = given["trans"] and 1 + routine.startswith("he")
    m, n, k = map(int, rng.integers(17, 24, 3))
    order = n if given["side"] else m
    flipped = lambda shape, flag: shape[::-1] if given[flag] else shape  # noqa: E731
    if routine == "gemm":
        shapes = flipped((m, k), "trans_a"), flipped((k, n), "trans_b"), (m, n)
    elif routine.endswith("k"):
        shapes = flipped((n, k), "trans"), flipped((n, k), "trans"), (n, n)
    else:
        shapes = (
            {"potrf": (n, n), "getri": (n, n), "getrf": (m, n)}.get(routine, (order, order)),
            (m, n),
            (m, n),
        )
    by_rows = symbol.convention == "CBLAS" and bool(rng.integers(2))
    given |= {"m": m, "n": n, "k": k, "order": 101 if by_rows else 102, "batch": BATCH}

    def integers(*shape):
        values = rng.integers(-4, 5, shape) + (1j * rng.integers(-4, 5, shape) if dtype.kind == "c" else 0)
        return np.asarray(values, dtype)

    arrays = {}
    for name, shape in zip("abc", shapes, strict=True):
        lines, length = shape if by_rows else shape[::-1]
        arrays[name] = integers(BATCH, lines, length + 3)
        given[f"ld{name}"], given[f"stride_{name}"] = length + 3, lines * (length + 3)
        given[f"type_{name}"] = CUDA_TYPES[letter]
    if routine in ("trsm", "potrf", "getri"):
        np.einsum("bii->bi", arrays["a"][:, :, :-3])[:] = 256
        arrays["a"] /= 256
    elif routine in ("getrf", "gesv"):  # far from singular, and with no ties among the pivots
        arrays["a"] += rng.random(arrays["a"].shape)
        arrays["a"][0, range(min(shapes[0])), rng.permutation(min(shapes[0]))] = 200
    for name in "alpha", "beta":
        value = integers() * int(name == "alpha" or rng.integers(3) > 0) + 5 * (name == "alpha")
        arrays[name] = np.array(value.real if name in ROUTINES[routine].real_scalars else value)
    given["compute"] = (
        CUDA_TYPES[letter]
        if symbol.convention == "CUSOLVER" or rng.integers(2)
        else 68 + 2 * (letter in "dz")
    )
    pivots = rng.integers(np.arange(n), n) + 1 if routine == "getri" else np.full(32, -1)
    arrays |= {"pivots": pivots.astype(f"i{symbol.width or 4}"), "workspace": np.zeros(64 * n, dtype)}
    return given | {"lwork": 64 * n}, arrays | {"info": np.full(1, -1)}


def argument(symbol, name, given, arrays, width):
    integer, convention = {4: ctypes.c_int32, 8: ctypes.c_int64}[width], symbol.convention
    if name in LETTERS:
        letter = ctypes.c_char(LETTERS[name][given[name]].encode())
        as_number = (
            given[name] + CBLAS_FIRSTS[name] if convention == "CBLAS" else given[name] ^ (name == "lower")
        )
        return {"FORTRAN": ctypes.byref(letter), "LEGACY_CUBLAS": letter}.get(convention, as_number)
    if name in ("alpha", "beta"):
        value = arrays[name]
        if convention == "LEGACY_CUBLAS" or (convention == "CBLAS" and value.dtype.kind == "f"):
            part = np.ctypeslib.as_ctypes_type(value.real.dtype)
            pair = type("Pair", (ctypes.Structure,), {"_fields_": [("real", part), ("imag", part)]})
            return (pair if value.dtype.kind == "c" else part).from_buffer_copy(value.tobytes())
    if name in "abc" and symbol.listed:
        members = [0, 1, 2] if given["m"] % 2 else [2, 0, 1]
        arrays[f"list of {name}"] = xp.array([address(arrays[name][member]) for member in members])
        return ctypes.c_void_p(address(arrays[f"list of {name}"]))
    if name in arrays:
        return ctypes.c_void_p(address(arrays[name]))
    if convention == "FORTRAN":
        return ctypes.byref(integer(given[name]))
    return ctypes.c_int64(given[name]) if name.startswith("stride") else integer(given[name])


def unread(symbol, keep):
    """The arguments that ozaki only passes on."""
    if symbol.convention != "CUSOLVER":
        return [-1]
    keep += [xp.empty(2**22, "B"), np.empty(2**22, "B")]
    device, host = (ctypes.c_void_p(address(each)) for each in keep[-2:])
    size = ctypes.c_size_t(2**22)
    return (
        [device, 2**17] if symbol.type else [new_handle("cusolverDnCreateParams"), device, size, host, size]
    )


def outcome(function, symbol, given, arrays, width, scalars_on_device):
    moved = {"a", "b", "c", "pivots", "info"} | ({"alpha", "beta"} if scalars_on_device else set())
    arrays = {name: (xp if name in moved else np).array(each) for name, each in arrays.items()}
    others = iter(unread(symbol, keep := []))
    arguments = [
        handles[symbol.convention]
        if x == "handle"
        else next(others)
        if x == "_"
        else argument(symbol, x, given, arrays, width)
        for x in symbol.arguments.split()
    ]
    status = function(*arguments, *[ctypes.c_size_t(1)] * 4 * (symbol.convention == "FORTRAN"))
    assert not status or symbol.convention not in handles, (symbol.name, status, keep)
    return [arrays[name].get() if on_gpu else arrays[name] for name in ("a", "b", "c", "pivots", "info")]


def check_lt(letter):
    """cublasLtMatmul, with a separate addend, and with a bias where cuBLASLt has one."""
    lt, dtype, has_bias = library_with("cublasLtMatmul"), DTYPES[letter], letter in "sd"
    a, b, c, bias = (
        xp.array(rng.integers(-4, 5, shape), dtype) for shape in ((24, 32), (16, 32), (16, 24), 24)
    )
    if letter in "cz":
        a, c = a + 1j * a[::-1], c * 1j
    product = ctypes.c_void_p()
    assert not lt.cublasLtMatmulDescCreate(
        ctypes.byref(product), 68 + 2 * (letter in "dz"), CUDA_TYPES[letter]
    )
    attributes = {3: ctypes.c_int(1)} | (
        {7: ctypes.c_int(4), 8: ctypes.c_void_p(address(bias))} if has_bias else {}
    )
    for name, value in attributes.items():
        assert not lt.cublasLtMatmulDescSetAttribute(
            product, name, ctypes.byref(value), ctypes.c_size_t(ctypes.sizeof(value))
        )

    def matrix(array):
        layout, sizes = ctypes.c_void_p(), map(ctypes.c_int64, (*array.shape[::-1], array.shape[1]))
        assert not lt.cublasLtMatrixLayoutCreate(ctypes.byref(layout), CUDA_TYPES[letter], *sizes)
        return ctypes.c_void_p(address(array)), layout

    d, scalars, stream = (
        xp.zeros_like(c),
        np.array([2, 3], dtype),
        ctypes.c_void_p(xp.cuda.get_current_stream().ptr),
    )
    alpha, beta = (ctypes.c_void_p(address(scalars[each:])) for each in (0, 1))
    arguments = (
        product,
        alpha,
        *matrix(a),
        *matrix(b),
        beta,
        *matrix(c),
        *matrix(d),
        None,
        None,
        ctypes.c_size_t(0),
        stream,
    )
    assert not preloaded.cublasLtMatmul(new_handle("cublasLtCreate"), *arguments)
    a, b, c, bias = (each.get() for each in (a, b, c, bias))
    np.testing.assert_array_equal(d.get(), 2 * np.einsum("ik,jk->ji", a, b) + 3 * c + has_bias * bias)


handles, calls = {}, Counter()
if on_gpu:
    (stream := xp.cuda.Stream(non_blocking=True)).use()
    handles = {"CUBLAS": new_handle("cublasCreate_v2"), "CUSOLVER": new_handle("cusolverDnCreate")}
    for convention, name in ("CUBLAS", "cublasSetStream_v2"), ("CUSOLVER", "cusolverDnSetStream"):
        assert not getattr(library_with(name), name)(handles[convention], ctypes.c_void_p(stream.ptr))
    assert not library_with("cublasInit").cublasInit()
    assert not preloaded.cublasSetKernelStream(ctypes.c_void_p(stream.ptr))

for symbol in symbols():
    if not (library := library_with(symbol.name)) or on_gpu != symbol.name.startswith("cu"):
        continue
    if ROUTINES[symbol.routine].is_decomposition:  # every_decomposition.py has these.
        continue
    for letter in symbol.type or "sdcz":
        calls[letter + symbol.routine] += 1
        if symbol.convention == "CUBLAS_LT":
            check_lt(letter)
            continue
        (given, arrays), width = draw(symbol, letter), symbol.width or 4
        scalars_on_device = symbol.convention == "CUBLAS" and bool(rng.integers(2))
        if symbol.convention == "CUBLAS":
            library.cublasSetPointerMode_v2(handles["CUBLAS"], scalars_on_device)
        ours = outcome(preloaded[symbol.name], symbol, given, arrays, width, scalars_on_device)
        preloaded.ozaki_set_inside(True)  # a library's own routines call one another
        theirs = outcome(library[symbol.name], symbol, given, arrays, width, scalars_on_device)
        preloaded.ozaki_set_inside(False)
        tolerance = (
            1e4
            * np.finfo(DTYPES[letter]).eps
            * (symbol.routine in ("trsm", "potrf", "getrf", "getri", "gesv"))
        )
        for mine, right in zip(ours, theirs, strict=True):
            is_exact = right.dtype.kind == "i"
            np.testing.assert_allclose(
                mine, right, *[0 if is_exact else tolerance] * 2, err_msg=f"{symbol} {given}"
            )
print(json.dumps(calls))
