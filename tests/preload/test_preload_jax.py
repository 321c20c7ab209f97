"""Unchanged JAX programs under `ozaki run`. test_patch_jax.py tries each routine's conventions."""

import importlib.metadata
import importlib.util
import json
import re
import sys

import numpy as np
import pytest
from oracle import pair, rounded_product

EXACT = "--accuracy", "exact", "--device", "cpu"
START = """
    import sys
    import jax, jax.numpy as jnp, numpy as np

    jax.config.update("jax_enable_x64", True)
"""

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
needs_cuda = pytest.mark.skipif(
    not any(
        each.name.replace("_", "-").startswith("jax-cuda") for each in importlib.metadata.distributions()
    ),
    reason="needs JAX built for CUDA",
)


def test_an_exact_run_rounds_once_and_leaves_sharded_and_stored_programs_to_jax(runner):
    (a, b), weights = pair(0, 6, 5, 40), pair(1, 6, 5, 5)[0]
    np.savez(runner.folder / "given.npz", a=a, b=b, weights=weights)
    path = runner.script(
        START
        + """
    import json
    import jax.export
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_compilation_cache_dir", "cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    a, b, weights = map(jnp.asarray, np.load("given.npz").values())
    assert "ozaki" not in sys.modules
    print(json.dumps([(a @ b).tolist(), jax.jit(jax.grad(lambda a: ((a @ b) * weights).sum()))(a).tolist()]))
    assert jnp.linalg.cholesky(4 * jnp.eye(16))[-1, -1] == 2

    x, y = np.array([[1e16, 1, -1e16]] * 2), np.ones((3, 2))
    mesh, rows = Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows")
    assert not (jax.device_put(x, NamedSharding(mesh, rows)) @ y).any()
    assert not jax.shard_map(lambda x: x @ y, mesh=mesh, in_specs=rows, out_specs=rows)(x).any()
    assert not jax.pmap(lambda x: x @ y)(x).any()
    assert not jax.export.export(jax.jit(jnp.matmul))(x, y).call(x, y).any()
    assert (jax.device_put(x, jax.devices()[1]) @ y).all()

    import ozaki

    with ozaki.patch(accuracy="entrywise"):
        assert not jnp.matmul(x, y).any()
    with ozaki.patch():
        assert jnp.matmul(x, y).all()
    pending = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x @ x, x)).lower(np.eye(20)).compile()
    compiled = jax.jit(lambda x, y: x @ y).lower(x, y).compile()

    from jax.experimental import serialize_executable

    stored = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:1])
    assert not loaded(x, y).any()
    pending(np.eye(20))
    """
    )
    done = runner.run(*EXACT, path, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    product, gradient = json.loads(done.output)
    np.testing.assert_array_equal(product, rounded_product(a, b))
    np.testing.assert_array_equal(gradient, rounded_product(weights, b.T))
    assert done.counts == {"dgemm": (7, 7), "dpotrf": (1, 1)} and not done.warnings


def test_a_dry_run_changes_no_bit_and_samples_the_data(runner):
    path = runner.script(
        START
        + """
    import hashlib

    a = np.random.default_rng(0).standard_normal((512, 512))
    step = jax.jit(lambda a: jax.lax.scan(lambda x, _: (x + a.T @ x / 30, None), a, length=3)[0])
    assert (jnp.asarray(a[:64, :64]) @ a[:64, :64]).any() and "ozaki" not in sys.modules
    print(hashlib.sha256(step(a).tobytes()).hexdigest(), float(jnp.linalg.slogdet(step(a))[1]))
    compiled = step.lower(a).compile()

    from jax.experimental import serialize_executable

    loaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))
    print(hashlib.sha256(loaded(a).tobytes()).hexdigest())
    """
    )
    done = runner.run_alike(
        sys.executable, path, options=("--dry-run", "--profile", "RTX 4090"), JAX_PLATFORMS="cpu"
    )
    assert done.counts == {"dgemm": (6, 0), "dgetrf": (1, 0)} and not done.warnings
    assert done.summary["forecast"]["entrywise"] > 0 and "samples of the data" in done.errors
    assert re.search(r"dgemm +JAX's calls on the CPU stay there", done.errors)


FROM_A_THREAD = """
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
"""
UNDER_STRICT_SETTINGS = """
    work()
    kept.clear()
    jax.set_mesh(jax.make_mesh((2,), ("x",)))
    jax.config.update("jax_transfer_guard", "disallow_explicit")
    jax.config.update("jax_disable_jit", True)
    jax.config.update("jax_log_compiles", True)
"""


@pytest.mark.parametrize("ending", [FROM_A_THREAD, UNDER_STRICT_SETTINGS], ids=["thread", "settings"])
def test_a_program_may_end_with_a_product_queued(runner, ending):
    beginning = """
    import threading

    slow = jax.jit(lambda a: jax.lax.fori_loop(0, 6000, lambda _, x: jnp.sin(x) + a, a))
    square, a, kept = jax.jit(lambda a: a @ a), jnp.ones((64, 64)), []
    square(slow(a)).block_until_ready()
    work = lambda: kept.append(square(slow(a)))
    """
    path = runner.script(START + beginning + ending)
    done = runner.run(*EXACT, path, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert done.counts == {"dgemm": (2, 2)} and done.errors.lstrip().startswith("ozaki: ")


def test_a_python_with_another_ozaki_gets_jaxs_own_product(runner):
    (runner.folder / "elsewhere" / "ozaki").mkdir(parents=True)
    (runner.folder / "elsewhere" / "ozaki" / "__init__.py").write_text("raise SystemExit(3)")
    path = runner.script(
        START
        + """
    sys.path.insert(0, "elsewhere")
    print(jnp.matmul(np.array([[1e16, 1, -1e16]] * 2), np.ones((3, 2))).sum())
    """
    )
    done = runner.run(*EXACT, path, JAX_PLATFORMS="cpu")
    assert done.output == "0.0\n" and "cannot import the run's ozaki" in "".join(done.warnings)
    assert "JAX's products are caught if" in done.errors


LARGE = (
    START
    + """
    a = jax.random.normal(jax.random.key(0), (4096, 4096), jnp.complex128)
    probe = a[:, 0]

    def error(found, expected):
        return float(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected))

    def solve(a):
        factors = jax.scipy.linalg.lu_factor(a)
        return jax.scipy.linalg.lu_solve(factors, a @ a)
"""
)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_large_calls_on_a_gpu_are_taken_or_listed_and_small_ones_are_not(options, runner):
    path = runner.script(
        LARGE
        + """
    assert (a[:128, :128] @ a[:128, :128]).any() and "ozaki" not in sys.modules
    assert error(jax.jit(solve)(a), a) < 1e-9
    small = a[:512, :512].real
    assert "callback" not in jax.jit(jnp.matmul).lower(small, small).as_text()
    assert jnp.isfinite(jnp.linalg.eigvalsh(a[:2048, :2048].real)).all()
    """
    )
    done = runner.run(*options, path)
    is_taken = int(not options)
    assert done.counts["zgemm"] == done.counts["zgetrf"] == (1, is_taken) and not done.warnings
    assert done.counts["ztrsm"] == (2, 2 * is_taken) and done.counts["dsyevd"][0] == 1
    assert len(done.counts) == 4  # The products inside cuSOLVER's routines are not counted again.
    assert is_taken or done.summary["forecast"]["entrywise"] > 0


@pytest.mark.gpu
@needs_cuda
def test_calls_are_native_when_the_memory_outside_xlas_pool_has_gone(runner):
    path = runner.script(
        LARGE
        + """
    import cupy

    compiled = jax.jit(solve).lower(a).compile()
    cupy.cuda.runtime.memGetInfo = lambda: (2**29, 2**36)
    assert "callback" in compiled.as_text() and error(compiled(a), a) < 1e-9
    assert error((a @ a) @ probe, a @ (a @ probe)) < 1e-13
    """
    )
    done = runner.run(path)
    assert done.counts["zgemm"] == (2, 0) and not done.warnings


@pytest.mark.gpu
@needs_cuda
def test_idle_scratch_goes_back_to_the_card(runner):
    path = runner.script(
        LARGE
        + """
    import time

    assert error((a @ a) @ probe, a @ (a @ probe)) < 1e-13
    from ozaki.cuda import stream_pool

    held = stream_pool.idle_bytes(stream_pool.of(0))
    time.sleep(2)
    print(held > 0, stream_pool.idle_bytes(stream_pool.of(0)))
    """
    )
    assert runner.run(path).output == "True 0\n"
