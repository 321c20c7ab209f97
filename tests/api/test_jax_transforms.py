"""JAX's derivatives, `vmap` and `jit`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from api_helpers import assert_equal, integers, normal
from transformed_calls import CANCELLING, CASES, delegate_on_the_cpu_too, each_case, emulating, jax_doubles

import ozaki

jax = pytest.importorskip("jax", minversion="0.7.2")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def on_device(device):
    try:
        place = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("needs JAX built for CUDA")
    with jax_doubles(), jax.default_device(place):
        yield


def assert_same(result, expected):
    jax.tree.map(lambda x, y: assert_equal(x, np.asarray(y)), result, expected)


def transformed(function, operands, tangents):
    result, pullback = jax.vjp(function, *operands)
    stacked = jnp.stack([operands[0], tangents[0]], -1), *operands[1:]
    return (
        pullback(result % 7 if result.dtype.kind == "f" else jnp.full_like(result, 2 - 3j)),
        jax.jvp(function, operands, tangents),
        jax.vmap(function, (-1, *[None] * len(operands[1:])))(*stacked),
        jax.vmap(function)(*map(jnp.stack, zip(operands, tangents, strict=True))),
    )


@each_case
def test_jitted_gradients_tangents_and_batches_are_jaxs(case, device):
    inputs = case.operands(), case.operands(5)
    with emulating(device, 7):
        result = jax.jit(partial(transformed, case.call))(*inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(result, jax.jit(partial(transformed, partial(case.expected, jnp)))(*inputs))


@pytest.mark.parametrize(("dtype", "wrap"), [("d", jax.jit), ("D", lambda function: function)])
def test_check_grads_in_both_modes(dtype, wrap, device):
    from jax.test_util import check_grads

    def call(a, b):
        return ozaki.einsum("ij,kj->ik", jnp.asarray(a), b, alpha=2j if dtype == "D" else 3)

    with emulating(device, 20):
        check_grads(wrap(call), (normal(0, (2, 2), dtype), normal(1, (2, 2), dtype)), 2, ("fwd", "rev"))


def test_constants_and_the_epilogue_in_a_loop(device):
    weights, bias, x = integers(0, (3, 3), "int32"), integers(1, (3,)), integers(2, (2, 3))

    def gradient(layer):
        def loss(x):
            return jax.lax.scan(lambda x, _: (jax.checkpoint(layer)(x), None), x, length=2)[0].sum()

        return jax.jit(jax.value_and_grad(loss))(x)

    expected = gradient(lambda x: jax.nn.relu(x @ weights + bias))
    for right in weights, ozaki.prepare(jnp.asarray(weights, float), "right"):
        with emulating(device, 4):
            result = gradient(partial(ozaki.matmul, b=right, bias=bias, activation="relu"))
        assert_same(result, expected)


def test_a_jitted_function_follows_the_options_of_each_call(device):
    gradient = jax.jit(jax.grad(lambda a: ozaki.matmul(a, CANCELLING, method="ozaki2").sum()))
    for accuracy, expected in (20, 0), ("exact", 1), (20, 0):
        with ozaki.options(accuracy=accuracy):
            assert gradient(np.ones((1, 1))).item() == expected
    with ozaki.options(accuracy="exact"):
        _, pullback = jax.vjp(lambda a: ozaki.matmul(a, CANCELLING).sum(), jnp.ones((1, 1)))
    assert pullback(1.0)[0].item() == 1


def test_a_record_hears_a_product_that_xla_runs_later(device):
    function, x = jax.jit(lambda x: ozaki.matmul((x @ x)[:2], x[:, :2])), jnp.ones((400, 400))
    for _ in range(4):
        with emulating(device) as log:
            function(x @ x)
        assert len(log) == 1


def test_subnormal_numbers_are_kept_under_jit():
    a, b = np.array([[3e-310, 1e-320]]), np.array([[1e300], [1e300]])
    for options in {}, {"accuracy": "exact"}:
        assert_same(jax.jit(partial(ozaki.matmul, **options))(a, b), ozaki.matmul(a, b, **options))


def test_an_empty_product_and_a_fallback_under_jit():
    assert_same(jax.jit(ozaki.matmul)(np.ones((2, 0)), np.ones((0, 3))), np.zeros((2, 3)))
    strict = jax.jit(partial(ozaki.matmul, method="ozaki2", fallback="raise"))
    with pytest.raises(Exception, match="FallbackError"):
        strict(np.full((2, 2), np.inf), np.ones((2, 2))).block_until_ready()


def test_a_small_product_is_left_to_xla_and_still_reported(monkeypatch):
    a, b = map(jnp.asarray, CASES["matmul"].operands())
    explained, made = ozaki.explain(a, b), delegate_on_the_cpu_too(monkeypatch)
    jax.clear_caches()
    for call in ozaki.matmul, jax.jit(lambda a, b: ozaki.matmul(a, b)):
        assert_same(call(a, b), a @ b)
        with ozaki.record() as log:
            result = call(a, b)
        assert_same(result, a @ b)
        assert log == [explained] and not made
    assert "callback" not in call.lower(a, b).as_text()


FRESH = """
import sys
import numpy as np, pytest, ozaki
assert not {"jax", "torch"} & {*sys.modules}
import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

square, x = jax.jit(lambda x: ozaki.matmul(x, x, method="ozaki2")), np.eye(2, dtype="f") * 1025
with ozaki.options(accuracy=8):  # The very first trace must not outlive its block either.
    assert square(x)[0, 0] != 1025**2
assert square(x)[0, 0] == 1025**2

for kind in AxisType.Auto, AxisType.Explicit:
    mesh, rows = jax.make_mesh((2,), ("rows",), (kind,)), PartitionSpec("rows")
    gram = lambda x: ozaki.einsum("ik,jk->ij", x, x)
    mapped = jax.shard_map(gram, mesh=mesh, in_specs=rows, out_specs=rows)
    beside = jax.jit(lambda x: (gram(jax.numpy.ones((2, 2))), x))
    for call in gram, jax.jit(gram), jax.grad(lambda x: gram(x).sum()), mapped, jax.jit(mapped), beside:
        with pytest.raises(ValueError, match="sharded"):
            call(jax.device_put(x, NamedSharding(mesh, rows)))
with pytest.raises(ValueError, match="pmap"):
    jax.pmap(gram)(np.stack([x, x]))
"""


@pytest.mark.parametrize("device", ["cpu"])
def test_the_first_trace_and_sharded_arrays_in_a_fresh_process():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run([sys.executable, "-c", FRESH], env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr


def test_a_patch_s_options_hold_on_other_threads_and_end_with_it():
    a = jnp.asarray(np.random.default_rng(3).standard_normal((4, 4)))
    square = jax.jit(lambda x: ozaki.matmul(x, x, method="ozaki2"))

    def error():
        return float(abs(square(a) - a @ a).max())

    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(error).result()
        with ozaki.patch(accuracy=10):
            inside = pool.submit(error).result()
        assert before == pool.submit(error).result() < 1e-14 < 1e-5 < inside


def test_taylor_mode_is_refused_by_name():
    from jax.experimental.jet import jet

    x = jnp.ones((2, 2))
    with pytest.raises(ValueError, match=r"does not support jax\.experimental\.jet"):
        jet(lambda x: ozaki.matmul(x, x, method="ozaki2"), (x,), ((x,),))
