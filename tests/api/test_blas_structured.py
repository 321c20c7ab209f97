"""Tests of symm, hemm, syr2k, her2k and trmm."""

import itertools

import numpy as np
import oracle
import pytest
from api_helpers import assert_equal, emulated, host, integers, normal
from scipy.linalg import blas

import ozaki
from ozaki.api import level3
from ozaki.core.settings import resolve
from ozaki.core.steps import Blas, Copy

TYPES = dict(zip("sdcz", "fdFD", strict=True))
NAMES = [x + kind for kind in ("symm", "syrk", "syr2k", "trmm") for x in "sdcz"]
NAMES += [x + kind for kind in ("hemm", "herk", "her2k") for x in "cz"]
NEW = ["dsymm", "zhemm", "dsyr2k", "zher2k", "dtrmm", "ztrmm"]


def each_flags(name):
    if name.endswith("mm"):
        more = {"trans_a": (0, 1, 2), "diag": (0, 1)} if "tr" in name else {}
        choices = {"side": (0, 1), "lower": (0, 1), **more}
    else:
        choices = {"trans": (0, 1, 2) if name[0] in "sd" else (0, 1 + ("he" in name)), "lower": (0, 1)}
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


def arguments(name, flags, m, n, values=integers):
    """Returns the routine's arguments by name, with NaN in every entry that must not be read."""
    dtype, kind = TYPES[name[0]], name[1:]
    alpha = 2 - 3j if name[0] in "cz" and kind != "herk" else 3
    if kind.endswith("k"):
        a, b = (values(seed, (n, m) if flags["trans"] else (m, n), dtype) for seed in (0, 1))
        beta = -2 if "he" in kind else -alpha
        given = {"alpha": alpha, "a": a, "beta": beta, "c": values(2, (m, m), dtype)}
        return given | {"b": b} if "2" in kind else given
    size = n if flags["side"] else m
    a, b, c = values(0, (size, size), dtype), values(1, (m, n), dtype), values(2, (m, n), dtype)
    (a if flags["lower"] else a.T)[np.triu_indices(size, 1 - flags.get("diag", 0))] = np.nan
    if kind == "hemm":
        a.imag[np.diag_indices(size)] = np.nan
    return {"alpha": alpha, "a": a, "b": b} | ({} if kind == "trmm" else {"beta": 2 * alpha, "c": c})


def ours(name, given, flags, convert=np.asarray, **options):
    converted = {key: convert(x) if isinstance(x, np.ndarray) else x for key, x in given.items()}
    return getattr(ozaki, name)(**converted, **flags, **options)


def scipys(name, given, flags):
    return getattr(blas, name)(**{key: np.nan_to_num(x) for key, x in given.items()}, **flags)


def strided(xp):
    def convert(array):
        view = xp.zeros((2 * len(array), 3 * array.shape[1]), array.dtype)[::-2, ::3]
        view[...] = xp.asarray(array)
        return view

    return convert


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["ozaki2", "native"])
def test_every_flag_and_layout_gives_scipys_integers(name, method, device, xp):
    layouts = [xp.asarray, lambda x: xp.array(x, order="F"), strided(xp)]
    for number, flags in enumerate(each_flags(name)):
        given = arguments(name, flags, 7, 5)
        for convert in layouts if method == "native" else [layouts[number % 3]]:
            with ozaki.record() as log:
                result = ours(name, given, flags, convert, method=method, fallback="raise", device=device)
            assert_equal(result, scipys(name, given, flags))
            assert [report.method for report in log] == [method] and result.flags.f_contiguous


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("workspace", [None, 2**20])
def test_several_tiles_in_place(name, workspace, device, xp):
    size = 131 if device == "cpu" else 531
    for flags in each_flags(name)[1 :: 9 if device == "cpu" else 1]:
        given, updated = arguments(name, flags, size, size + 70), "b" if "tr" in name else "c"
        expected, given[updated] = scipys(name, given, flags), xp.array(given[updated], order="F")
        cap = workspace and workspace // (4 if device == "cpu" else 1)
        with emulated(device):
            result = ours(name, given, flags | {f"overwrite_{updated}": 1}, xp.asarray, workspace=cap)
        assert result is given[updated]
        assert_equal(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("method", ["ozaki2", "native"])
@pytest.mark.parametrize("sizes", [(60, 900), (300, 350)])
def test_host_arrays_are_streamed(name, method, sizes):
    for flags in each_flags(name)[::3]:
        given, updated = arguments(name, flags, *sizes), "b" if "tr" in name else "c"
        expected, given[updated] = scipys(name, given, flags), np.asfortranarray(given[updated])
        with ozaki.options(method=method, device="cuda", workspace=2**23), ozaki.record() as log:
            assert_equal(ours(name, given, flags | {f"overwrite_{updated}": 1}), expected)
        assert (log[0].method, log[0].device) == (method, "cuda")


@pytest.mark.parametrize("name", [*NEW, "zsymm", "zsyr2k", "dsyrk", "zherk"])
def test_a_native_call_is_the_routine_of_its_name_and_copies_nothing(name, device, xp, steps_run):
    for flags in each_flags(name):
        flags |= {"overwrite_b" if "tr" in name else "overwrite_c": 1}
        given = arguments(name, flags, 7, 5)
        expected = scipys(name, given, flags)
        result = ours(name, given, flags, lambda x: xp.array(x, order="F"), method="native", device=device)
        assert_equal(result, expected)
    assert {(type(step), getattr(step, "routine", None)) for step in steps_run} == {(Blas, name[1:])}


def whole(a, name, flags):
    """Returns the whole matrix op(a), built from its one triangle."""
    strict = np.tril(a, -1) if flags["lower"] else np.triu(a, 1)
    if "tr" not in name:
        return strict + (
            strict.conj().T + np.diag(a.diagonal().real) if "he" in name else np.triu(np.tril(a)) + strict.T
        )
    a = strict + np.diag(np.ones(len(a)) if flags["diag"] else a.diagonal())
    return [a, a.T, a.conj().T][flags["trans_a"]]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((name, "outliers") for name in ("dsymm", "zhemm", "dtrmm", "ztrmm")),
        *((name, data) for name in ("zhemm", "dtrmm") for data in ("graded", "exact")),
    ],
)
def test_one_triangle_gives_what_the_whole_matrix_does(name, data, device, xp, steps_run):
    """Outliers that meet zeros need proofs entry by entry and repairs, and graded data needs balancing."""
    size = 40 if device == "cpu" else 300
    options = {"method": "ozaki2", "device": device}
    options |= {"exact": {"accuracy": "exact"}, "outliers": {"max_bits": 80}}.get(data, {})
    for flags in each_flags(name)[:: (14 if data == "graded" else 7) if "tr" in name else 1]:
        given = arguments(name, flags, size, size, normal)
        given = {"alpha": 1, "a": given["a"], "b": given["b"]}
        if data == "outliers":
            given["a"][normal(3, (size, size)) > 0.5] = 0
            given["b"][range(0, size, 8), range(0, size, 8)] *= 2.0**80
        if data == "graded":
            grades = 10.0 ** (9 * (np.arange(size) % 3))
            given["a"] = np.nan_to_num(given["a"]) * np.outer(grades, grades)
            given["b"] /= grades if flags["side"] else grades[:, None]
        a, b = (whole(given["a"], name, flags), given["b"])[:: -1 if flags["side"] else 1]
        with ozaki.record() as log:
            result = host(ours(name, given, flags, xp.asarray, **options))
            dense = host(ours(name[0] + "gemm", {"alpha": 1, "a": a, "b": b}, {}, xp.asarray, **options))
        assert log[0].method == "ozaki2" and log[0].native_entries == log[1].native_entries
        assert np.count_nonzero(result != dense) <= log[0].native_entries
        oracle.check(result[::13, ::7], log[0], a[::13], b[:, ::7])
        assert bool(log[0].native_entries) >= (data == "outliers")
    assert Copy not in map(type, steps_run)


@pytest.mark.parametrize("name", ["dtrmm", "ctrmm"])
@pytest.mark.parametrize("shape", [(9, 6), (1, 1), (9, 1), (200, 150)])
def test_a_nan_does_not_spread_through_the_zeros_of_a_triangle(name, shape, device, xp):
    for flags in each_flags(name)[:: 5 if shape[0] > 9 else 1]:
        given = arguments(name, flags, *shape[:: -1 if flags["side"] else 1])
        b, a = given["b"], whole(given["a"], name, flags)
        (b.T if flags["side"] else b)[shape[0] // 2, ::2] = np.nan
        met = np.isnan(b) @ (a != 0) if flags["side"] else (a != 0) @ np.isnan(b)
        result = host(ours(name, given, flags, xp.asarray, method="ozaki2", device=device))
        assert_equal(np.isnan(result), met)
        assert_equal(result[~met], scipys(name, given, flags)[~met])


@pytest.mark.parametrize("name", ["dsymm", "zhemm", "dsyr2k", "zher2k"])
def test_repairs_use_the_old_c_once(name, device, xp):
    for flags in each_flags(name)[1::2]:
        given = arguments(name, flags, 150, 140)
        given["b"][[3, 133], [3, 133]] = np.nan
        with ozaki.record() as log:
            result = host(
                ours(
                    name,
                    given,
                    flags | {"overwrite_c": 1},
                    lambda x: xp.array(x, order="F"),
                    method="ozaki2",
                    device=device,
                )
            )
        finite = np.isfinite(result)
        assert (
            log[0].method == "ozaki2" and log[0].native_entries in (280, 300) and 270 < np.sum(~finite) <= 300
        )
        assert_equal(result[finite], scipys(name, given, flags)[finite])


@pytest.mark.parametrize("name", ["dsyr2k", "zher2k"])
@pytest.mark.parametrize("accuracy", ["entrywise", "normwise"])
def test_a_rank_2k_update_keeps_the_sum_of_its_products_bounds(name, accuracy, device, xp):
    a, b = (normal(seed, (9, 40), TYPES[name[0]]) * scale for seed, scale in enumerate((1e30, 1e-30)))
    with emulated(device, accuracy=accuracy):
        result = host(getattr(ozaki, name)(1, xp.asarray(a), xp.asarray(b)))
    allowed = oracle.bounds(a, b.conj().T, accuracy).astype(float)
    exact = oracle.rounded_product(np.hstack([a, b]), np.hstack([b, a]).conj().T)
    assert np.all(abs(result - np.triu(exact)) <= allowed + allowed.T)


@pytest.mark.parametrize("name", ["ssyr2k", "dsyr2k", "zsyr2k", "zher2k"])
@pytest.mark.parametrize("trans", [False, True])
def test_an_exact_rank_2k_update_is_rounded_once(name, trans, device, xp):
    a, b, c = (normal(seed, (6, size), TYPES[name[0]]) for seed, size in enumerate((11, 11, 6)))
    a, turned = a * 2**20, (lambda x: x.conj().T) if "he" in name else np.transpose
    b, c = b / 2**20, c + turned(c)
    left, right = np.hstack([-2 * a, -2 * b, c / 4]), np.hstack([b, a, np.eye(6, dtype=a.dtype)])
    given = {
        "alpha": -2,
        "a": turned(a) if trans else a,
        "b": turned(b) if trans else b,
        "beta": 0.25,
        "c": c,
    }
    with emulated(device, accuracy="exact"):
        result = host(ours(name, given, {"trans": trans * (1 + ("he" in name))}, xp.asarray))
    assert_equal(np.triu(result), np.triu(oracle.rounded_product(left, turned(right))))


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("method", ["ozaki2", "native"])
def test_what_a_zero_scalar_multiplies_is_not_read(name, method, device, xp):
    flags = each_flags(name)[0]
    for zeros in ({"alpha": 0}, {"alpha": 0, "beta": 1}, {"beta": 0}, {"alpha": 0, "beta": 0}):
        given = arguments(name, flags, 4, 3)
        given |= {key: value for key, value in zeros.items() if key in given}
        expected = scipys(name, given, flags)
        if zeros.get("beta") == 1 and "c" in given:  # The reference BLAS returns at once.
            expected = given["c"]
        if not given["alpha"]:
            given["a"][...] = given["b"][...] = np.nan
        if given.get("beta") == 0:
            given["c"][np.triu_indices(4) if "2k" in name else ...] = np.nan
        assert_equal(ours(name, given, flags, xp.asarray, method=method, device=device), expected)


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("sizes", [(0, 3), (3, 0), (1, 1), (1, 4), (4, 1)])
def test_sizes_of_zero_and_one(name, sizes, device, xp):
    for flags, method in itertools.product(each_flags(name)[::3], ("ozaki2", "native")):
        given = arguments(name, flags, *sizes)
        result = host(ours(name, given, flags, xp.asarray, method=method, device=device))
        if all(sizes):
            assert_equal(result, scipys(name, given, flags))
        elif result.size:  # The inner size k is 0.
            given["a"] = given["b"] = np.zeros((3, 3))
            assert_equal(result, scipys(name, given, flags))
        else:
            assert result.shape == given.get("c", given["b"]).shape


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("dtrmm", (2, integers(0, (5, 4)), integers(1, (3, 2)))),
        ("dtrmm", (2, [[1, 2], [3, 4]], [5, 6])),
        ("dsymm", (2, [[1, 2], [3, 4]], [5, 6])),
        ("zhemm", (1j, integers(0, (3, 3), "f"), integers(1, (3, 2)))),
        ("ztrmm", (1j, integers(0, (3, 3)), integers(1, (3, 2), "F"), 0, 1, 2)),
        ("zher2k", (1j, integers(0, (3, 2)), integers(1, (3, 2), "D"))),
        ("zher2k", (1j, integers(0, (3, 2)), integers(1, (3, 2)))),
        ("dsyr2k", (1, [1, 2], [3, 4])),
    ],
)
@pytest.mark.parametrize("method", ["ozaki2", "native"])
def test_odd_calls_agree_with_scipy(name, call, method):
    assert_equal(getattr(ozaki, name)(*call, method=method, device="cpu"), getattr(blas, name)(*call))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dsymm", {"side": 1}, r"a must be square of order 3, but has shape \(2, 2\)"),
        ("dsymm", {"a": np.ones((2, 3))}, "a must be square of order 2"),
        ("dsymm", {"c": np.ones((3, 2))}, r"c has shape \(3, 2\)"),
        ("dsymm", {"side": 2}, "side must be 0 or 1"),
        ("dtrmm", {"side": 1}, "a must be square of order 3"),
        ("dtrmm", {"diag": 2}, "diag must be 0 or 1"),
        ("dsyr2k", {}, "a and b must have the same shape"),
        ("zher2k", {"trans": 1}, "zher2k's trans must be 0 or 2"),
        ("zher2k", {"beta": 1j}, "zher2k needs a real beta"),
    ],
)
def test_bad_calls_name_their_cause(name, changes, message):
    with pytest.raises(ValueError, match=message):
        getattr(ozaki, name)(**{"alpha": 1, "a": np.ones((2, 2)), "b": np.ones((2, 3))} | changes)


@pytest.mark.parametrize("method", ["ozaki2", "native"])
@pytest.mark.parametrize(("triangle", "order"), [("lower", "F"), ("upper", "F"), ("lower", "C")])
def test_a_triangle_of_the_product_of_two_factors(method, triangle, order, device, xp):
    size = 530 if method == "native" or device == "cuda" else 70
    a, b, c = (integers(seed, (size, columns), complex) for seed, columns in enumerate((9, 9, size)))
    a[5, 0] = np.nan
    given = [xp.array(each, order=order) for each in (a, b, c)]
    with ozaki.record() as log:
        settings = resolve({"method": method, "device": device})
        level3.gemm(2, *given[:2], -1, given[2], 0, 2, settings, triangle=triangle)
    written = np.tri(size, dtype=bool) if triangle == "lower" else np.tri(size, dtype=bool).T
    assert_equal(given[2], np.where(written, 2 * a @ b.conj().T - c, c))
    assert log[0].method == method
    assert log[0].native_entries == (written if method == "native" else written[5]).sum()
