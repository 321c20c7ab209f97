import pickle

import numpy as np
import pytest
from scipy.linalg import blas

import ozaki

pytestmark = pytest.mark.gpu

FORCED = {"method": "ozaki2", "fallback": "raise", "accuracy": "normwise"}

CALLS = {
    "matmul": lambda xp, a, b: xp.matmul(a, b),
    "matmul into out": lambda xp, a, b: xp.matmul(a, b, out=xp.empty((9, 7), a.dtype)),
    "operator": lambda xp, a, b: a @ b,
    "dot": lambda xp, a, b: xp.dot(a, b),
    "dot method": lambda xp, a, b: a.dot(b),
    "tensordot": lambda xp, a, b: xp.tensordot(a, b, axes=1),
    "einsum": lambda xp, a, b: xp.einsum("ik,kj->ji", a, b, optimize=True),
    "einsum with a dtype": lambda xp, a, b: xp.einsum("ik,kj->ji", a, b, dtype=a.dtype),
    "numpy.matmul": lambda xp, a, b: np.matmul(a, b),
    "numpy.tensordot": lambda xp, a, b: np.tensordot(a, b, 1),
}


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("unit", [0, 1j])
@pytest.mark.parametrize("name", CALLS)
def test_products_are_emulated(cupy, name, unit):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape) + unit * rng.standard_normal(shape) for shape in [(9, 40), (40, 7)])
    with ozaki.patch(**FORCED), ozaki.record() as log:
        result = CALLS[name](cupy, cupy.asarray(a), cupy.asarray(b))
    assert [(report.method, report.device) for report in log] == [("ozaki2", "cuda")]
    np.testing.assert_allclose(result.get(), CALLS[name](np, a, b), rtol=0, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", CALLS)
def test_integers_are_left_to_cupy(cupy, name):
    a, b = np.arange(360).reshape(9, 40), np.arange(280).reshape(40, 7)
    with ozaki.patch(**FORCED), ozaki.record() as log:
        result = CALLS[name](cupy, cupy.asarray(a), cupy.asarray(b))
    assert log == []
    np.testing.assert_array_equal(result.get(), CALLS[name](np, a, b))


def test_native_products_do_not_come_round_again(cupy):
    a = cupy.ones((20, 20))
    with ozaki.patch(method="native"), ozaki.record() as log:
        results = [a @ a, ozaki.matmul(a, a), ozaki.einsum("ij,jk", a, a)]
    assert [report.method for report in log] == ["native"] * 3
    assert all((result.get() == 20).all() for result in results)


def test_cupy_is_restored(cupy):
    def functions():
        return cupy.matmul, cupy.dot, cupy.tensordot, cupy.einsum, cupy.ndarray.dot, cupy.ndarray.__matmul__

    before = functions()
    with ozaki.patch(**FORCED):
        assert not set(functions()) & set(before)
        assert pickle.loads(pickle.dumps(cupy.tensordot)) is cupy.tensordot
    assert functions() == before
    with ozaki.record() as log:
        assert ((cupy.ones((2, 3)) @ cupy.ones((3, 2))).get() == 3).all()
    assert log == []


def test_patched_scipy_takes_cupy_arrays(cupy):
    a = cupy.ones((20, 20))
    with ozaki.patch(**FORCED):
        assert (blas.dgemm(1.0, a, a).get() == 20).all()
