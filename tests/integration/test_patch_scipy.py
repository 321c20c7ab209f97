import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import blas, get_blas_funcs

import ozaki

FORCED = {"method": "ozaki2", "fallback": "raise"}
A = np.random.default_rng(0).standard_normal((9, 40))
B = np.random.default_rng(1).standard_normal((40, 7))


def accuracy_of_a_product():
    with ozaki.record() as log:
        blas.dgemm(1.0, A, B)
    return log[0].accuracy if log else None


@pytest.mark.parametrize("name", ["dgemm", "zgemm", "sgemm", "cgemm", "dsyrk", "zsyrk", "zherk"])
def test_each_routine_is_emulated(name):
    a = A + 1j * A[::-1] if name[0] in "cz" else A
    operands = {"a": a, "b": B} if name.endswith("gemm") else {"a": a, "lower": 1}
    expected = getattr(blas, name)(alpha=2.0, **operands)
    with ozaki.patch(**FORCED), ozaki.record() as log:
        result = getattr(blas, name)(alpha=2.0, **operands)
    assert [report.method for report in log] == ["ozaki2"]
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, rtol=0, atol=500 * np.finfo(result.dtype).eps)


class Metres(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        raise TypeError("the unit would be lost")


KINDS = {
    "list": np.ndarray.tolist,
    "masked": lambda x: np.ma.array(x, mask=x > 1),
    "matrix": lambda x: x.view(np.matrix),
    "with units": lambda x: x.view(Metres),
    "pandas": lambda x: pytest.importorskip("pandas").DataFrame(x, index=range(len(x), 0, -1)),
    "torch": lambda x: pytest.importorskip("torch").from_numpy(x),
    "jax": lambda x: pytest.importorskip("jax.numpy").asarray(x),
    "strings": lambda x: x.astype(str),
    "objects": lambda x: x.astype(object),
}


@pytest.mark.parametrize("overwrite_c", [0, 1])
@pytest.mark.parametrize("name", ["dgemm", "zherk"])
@pytest.mark.parametrize("kind", KINDS)
def test_other_operands_give_what_scipy_gives(kind, name, overwrite_c):
    def call():
        a, c = KINDS[kind](A.copy()), KINDS[kind](A[:, :9].copy("F"))
        factors = (a, KINDS[kind](A.T.copy())) if name == "dgemm" else (a,)
        result = getattr(blas, name)(2, *factors, 3, c=c, overwrite_c=overwrite_c)
        written = np.asarray(c) if overwrite_c else result
        mask = np.ma.getmask(result).tolist()
        return (type(result), result.dtype, result is c, mask), np.array([result, written], complex)

    expected_form, expected_values = call()
    with ozaki.patch(**FORCED), ozaki.record() as log:
        form, values = call()
    assert form == expected_form
    np.testing.assert_allclose(values, expected_values, rtol=0, atol=1e-12)
    if not overwrite_c:
        assert bool(log) == (kind not in ("strings", "objects"))


@pytest.mark.parametrize("arguments", [("2", A, B), (1, A, B, "2", A @ B), (1, None, None)])
def test_what_is_not_a_number_is_left_to_scipy(arguments):
    expected = blas.dgemm(*arguments)
    with ozaki.patch(**FORCED):
        np.testing.assert_array_equal(blas.dgemm(*arguments), expected, strict=True)


def test_wrong_calls_fail_as_in_scipy():
    with ozaki.patch(**FORCED):
        with pytest.raises(ValueError, match="with a sequence"):
            blas.dgemm(1, sparse.csr_array(A), B)
        with pytest.raises(TypeError, match="at most 8"):
            blas.dgemm(1, A, B, 0, None, 0, 0, 0, 0)
        with pytest.raises(TypeError, match="alpha"):
            blas.dgemm(1, A, B, alpha=2)


def test_get_blas_funcs_follows_the_patch_though_it_memoises():
    original = get_blas_funcs("gemm", (A, B))
    with ozaki.patch(**FORCED), ozaki.record() as log:
        gemm, nrm2 = get_blas_funcs(("gemm", "nrm2"), (A, B))
        get_blas_funcs("gemm", (A, B))(1.0, A, B)
        gemm(1.0, A, B)
    assert [report.method for report in log] == ["ozaki2"] * 2
    assert (gemm.typecode, gemm.dtype) == ("d", np.float64)
    assert nrm2 is blas.dnrm2
    assert get_blas_funcs("gemm", (A, B)) is original


def test_native_products_do_not_come_round_again():
    with ozaki.patch(method="native"), ozaki.record() as log:
        blas.dgemm(1.0, A, B)
        ozaki.dgemm(1.0, A, B)
    assert [report.method for report in log] == ["native"] * 2


def test_everything_is_restored_after_an_error():
    original, finders = blas.dgemm, list(sys.meta_path)
    with pytest.raises(KeyError), ozaki.patch(accuracy=20):
        assert blas.dgemm is not original
        raise KeyError
    assert blas.dgemm is original
    assert sys.meta_path == finders
    assert ozaki.explain(A, B).accuracy == "entrywise"


def test_a_bad_option_patches_nothing():
    original = blas.dgemm
    with pytest.raises(ValueError, match="accuracy"), ozaki.patch(accuracy="good"):
        pass
    assert blas.dgemm is original


def test_a_function_kept_from_the_block_acts_as_the_original_after_it():
    with ozaki.patch(**FORCED):
        kept = blas.dgemm
    with ozaki.record() as log:
        result = kept(1.0, A, B)
    assert log == []
    np.testing.assert_array_equal(result, blas.dgemm(1.0, A, B))


def test_patches_nest_and_options_beat_them():
    with ozaki.patch(accuracy=20):
        with ozaki.patch(accuracy=30):
            assert accuracy_of_a_product() == 30
            with ozaki.options(accuracy=40):
                assert accuracy_of_a_product() == 40
            with ozaki.record() as log:
                blas.dgemm(1.0, A, B, accuracy="normwise")
            assert log[0].accuracy == "normwise"
        assert accuracy_of_a_product() == 20
    assert accuracy_of_a_product() is None


def test_options_and_records_cover_other_threads():
    with ThreadPoolExecutor(4) as pool, ozaki.record() as log, ozaki.patch(accuracy=24, **FORCED):
        list(pool.map(lambda _: blas.dgemm(1.0, A, B), range(8)))
    assert [(report.method, report.accuracy) for report in log] == [("ozaki2", 24)] * 8


def test_patches_on_two_threads_may_end_in_the_order_they_began():
    original = blas.dgemm
    entered, may_leave = threading.Event(), threading.Event()

    def hold_a_patch():
        with ozaki.patch(accuracy=30):
            entered.set()
            may_leave.wait(60)

    with ThreadPoolExecutor(1) as pool:
        with ozaki.patch(accuracy=20):
            pool.submit(hold_a_patch)
            entered.wait(60)
        still_patched = accuracy_of_a_product()
        may_leave.set()
    assert still_patched == 30
    assert blas.dgemm is original


def test_a_patched_routine_may_be_a_class_attribute():
    with ozaki.patch(method="ozaki2", device="cpu"), ozaki.record() as log:

        class Model:
            gemm = blas.dgemm
            syrk = get_blas_funcs("syrk", dtype=float)

        assert Model().gemm(1.0, [[2.0]], [[3.0]]) == Model.gemm(1.0, [[2.0]], [[3.0]]) == 6
        assert Model().syrk(1.0, [[3.0]]) == 9
    assert [report.method for report in log] == ["ozaki2"] * 3
