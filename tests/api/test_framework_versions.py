"""What must hold on every PyTorch and JAX that ozaki supports. CI also runs this file on the oldest JAX."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg.blas
from api_helpers import PRODUCTS, assert_close, each_of, emulated, integers
from transformed_calls import every_routine_and_solver, jax_doubles

import ozaki

A, B = 300 * np.eye(20) + integers(0, (20, 20)), integers(1, (20, 20))
A += A.T


@pytest.fixture(params=["torch", "jax"])
def convert(request):
    """Returns a function that makes a framework's array, on the CPU, from a NumPy array."""
    framework = pytest.importorskip(request.param)
    if request.param == "torch":
        yield framework.tensor
        return
    with jax_doubles():
        yield lambda array: framework.device_put(array, framework.devices("cpu")[0])


@each_of(PRODUCTS | every_routine_and_solver())
def test_a_plain_call_gives_what_it_gives_for_numpy_arrays(call, convert):
    a, b = convert(A), convert(B)
    for options in {}, {"accuracy": "exact"}:
        with ozaki.options(device="cpu", **options):
            expected = call(A, B)
            with ozaki.record() as log:
                result = call(a, b)
        assert type(result) is type(a)
        assert_close(result, expected)
    assert any(report.int8_gemms for report in log)


def test_blocks_and_explain_reach_a_plain_call(convert):
    a, b = convert(A), convert(B)
    with ozaki.patch(accuracy="normwise"), emulated("cpu", 2) as log:
        results = ozaki.matmul(a, b), scipy.linalg.blas.dgemm(1, a, b)
        explained = ozaki.explain(a, b)
    assert {(report.method, report.accuracy) for report in (*log, explained)} == {("ozaki2", "normwise")}
    for result in results:
        assert_close(result, A @ B)
    assert_close(ozaki.transpose(b), B.T)


@each_of(PRODUCTS, "matmul", "grouped_matmul", "einsum", "tensordot", "dot")
def test_a_transformation_on_an_old_jax_names_the_version_that_it_needs(call, monkeypatch):
    jax, x = pytest.importorskip("jax"), np.ones((2, 2), "float32")
    monkeypatch.setattr(jax, "__version_info__", min(jax.__version_info__, (0, 7, 1)))

    def total(x):
        return call(x, x).sum()

    for transformed in jax.jit(total), jax.grad(total), jax.jacfwd(total), lambda x: jax.vmap(total)(x[None]):
        with ozaki.options(method="ozaki2"), pytest.raises(RuntimeError, match=r"needs JAX 0\.7\.2 or later"):
            transformed(x)
    with emulated("cpu"):
        assert total(jax.device_put(x, jax.devices("cpu")[0])) == 8


def test_a_plain_call_on_constants_works_inside_any_jit():
    jax = pytest.importorskip("jax")
    constant = jax.device_put(B.astype("float32"), jax.devices("cpu")[0])
    with emulated("cpu"):
        result = jax.jit(lambda x: x + ozaki.matmul(constant, constant))(constant)
    assert result.tolist() == (B + B @ B).tolist()


@pytest.mark.parametrize(
    ("homes", "private_name"),
    [
        (["torch_internals.py"], r"\btorch(\.\w+)*\._[a-zA-Z]|\bforward_ad\._|\bfrom torch\S* import _"),
        (
            ["jax_internals.py", "jax_interception.py"],
            r"\bjax(lib)?\.(_src|core|extend|interpreters|lib)\b|(from|import) jax\.experim",
        ),
    ],
    ids=["torch", "jax"],
)
def test_a_frameworks_private_names_are_used_only_in_their_own_modules(homes, private_name):
    package = Path(ozaki.__file__).parent
    users = {path for path in package.rglob("*.py") if re.search(private_name, path.read_text("utf-8"))}
    assert users == {package / "arrays" / home for home in homes}
