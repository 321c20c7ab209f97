"""JAX's own products and solvers under `patch`, which shares its mechanism with `ozaki run`."""

import contextlib
import gc
import inspect
import itertools
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.linalg
from oracle import rounded_product, sample

import ozaki

jax = pytest.importorskip("jax", minversion="0.7.2")
jnp, lax = jax.numpy, jax.lax

ORDER = 16  # From this order, a named scheme emulates the solvers.
CANCELLING = np.array([[1e16, 1, -1e16]] * 2), np.ones((3, 2))  # Each entry is 1, and natively 0.


@pytest.fixture(autouse=True)
def on_device(device):
    try:
        place = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("needs JAX built for CUDA")
    with doubles(True), jax.default_device(place):
        yield


@contextlib.contextmanager
def doubles(wanted):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", wanted)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


@pytest.fixture
def taken(monkeypatch, capsys):
    """Lists the routines in which something was emulated. Nothing may be left to JAX with a warning."""
    from ozaki.hooks.preload.structs import Outcome
    from ozaki.hooks.xla import counting

    monkeypatch.setattr("ozaki.hooks.xla.warning._warned_in", set())
    timed, names = counting.timed, []

    @contextlib.contextmanager
    def watched(request):
        with timed(request):
            yield
        if request.outcome > Outcome.NATIVE:
            names.append(list(counting.ROUTINES)[request.routine])

    monkeypatch.setattr(counting, "timed", watched)
    yield names
    assert "ozaki: warning" not in capsys.readouterr().err


def forced(device, function, *operands, **options):
    """Returns a function's results as NumPy's arrays, when it is compiled with emulation forced."""
    with ozaki.patch(**(options or {"method": "ozaki2"}), device=device):
        return jax.tree.map(np.asarray, jax.jit(function)(*operands))


def normal(seed, *shape, dtype=float):
    return sample(np.random.default_rng(seed), shape, dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def definite(a):
    return a @ adjoint(a) + a.shape[-1] * np.eye(a.shape[-1])


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12 * np.abs(expected).max())


def has_callback(function, *operands):
    return "callback" in jax.jit(function).lower(*operands).as_text()


@pytest.mark.parametrize("dtype", "dDf")
def test_a_product_and_its_gradients_are_exactly_rounded(dtype, device):
    a, b, cotangent = (normal(seed, *x, dtype=dtype) for seed, x in enumerate([(5, 40), (40, 7), (5, 7)]))

    def with_gradients(a, b):
        product, pullback = jax.vjp(jnp.matmul, a, b)
        return product, *pullback(cotangent)

    with doubles(dtype != "f"):
        found = forced(device, with_gradients, a, b, accuracy="exact")
    for result, factors in zip(found, [(a, b), (cotangent, b.T), (a.T, cotangent)], strict=True):
        np.testing.assert_array_equal(result, rounded_product(*factors), strict=True)


def test_any_axes_and_mixed_types_are_taken(device, taken):
    rng = np.random.default_rng(0)
    cases = {
        "bikl,lbjk->bij": ((2, 3, 4, 5), "d", (5, 2, 6, 4), "d"),
        "ki,kj->ij": ((4, 3), "d", (4, 5), "D"),
        "ik,k->i": ((4, 3), "i", (3,), "d"),
        "k,k->": ((3,), "f", (3,), "d"),
    }
    operands = {
        subscripts: (rng.integers(-9, 9, a).astype(a_type), rng.integers(-9, 9, b).astype(b_type))
        for subscripts, (a, a_type, b, b_type) in cases.items()
    }
    found = forced(device, lambda pairs: {key: jnp.einsum(key, *pairs[key]) for key in pairs}, operands)
    for subscripts, pair in operands.items():
        np.testing.assert_array_equal(found[subscripts], np.einsum(subscripts, *pair))
    assert taken == ["gemm"] * len(cases)


def test_subnormal_results_survive_xlas_threads(device):
    a, b = np.full((2, 3), 2.0**-540), np.full((3, 2), 2.0**-530)
    assert (forced(device, jnp.matmul, a, b, accuracy="exact") == 3 * 2.0**-1070).all()


def test_other_types_algorithms_and_empty_arrays_stay_jaxs_own(device):
    x, narrow = np.ones((4, 4)), np.ones((4, 4), "f")
    with ozaki.patch(accuracy="exact", device=device):
        assert has_callback(partial(jnp.matmul, precision="F64_F64_F64"), x, x)
        assert not has_callback(partial(jnp.matmul, precision="F32_F32_F32"), narrow, narrow)
        assert not has_callback(partial(lax.dot, preferred_element_type="f"), x, x)
        for dtype in int, np.float16, jnp.bfloat16:
            assert not has_callback(jnp.matmul, x.astype(dtype), x.astype(dtype))
        assert not has_callback(jnp.matmul, x[:, :0], x[:0])
        assert not has_callback(jnp.linalg.cholesky, np.ones((0, ORDER, ORDER)))


def plus_dot(x, y):
    return x + jax.jit(jnp.dot)(y[None], jnp.ones(1))


def scattered(a):
    return a.at[jnp.array([0, 2])].apply(lambda x: plus_dot(x, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: lax.reduce(a, 0.0, plus_dot, (0,)),
        lambda a: lax.reduce_window(a, 0.0, plus_dot, (2, 2), (1, 1), "VALID"),
        scattered,
    ],
    ids=["reduce", "reduce_window", "scatter"],
)
def test_a_product_in_a_function_of_single_entries_stays_jaxs_own(function, device, taken):
    def with_the_same_product_outside(a):
        return plus_dot(a[0, 0], a[0, 1]), function(a), plus_dot(a[1, 0], a[1, 1])

    a = np.arange(9.0).reshape(3, 3)
    with ozaki.patch(method="ozaki2", device=device):
        assert not has_callback(function, a)
    if function is scattered and device == "cuda":
        pytest.skip("XLA crashes in compiling this for a GPU, even without ozaki")
    found = forced(device, with_the_same_product_outside, a)
    jax.tree.map(np.testing.assert_array_equal, found, jax.jit(with_the_same_product_outside)(a))
    assert taken == ["gemm"] * 2


def test_small_computations_are_lowered_as_they_are_alone():
    def function(a):
        lower = jnp.linalg.cholesky(a @ a.T).at[a.argmax(0), 0].set(lax.reduce(a, 0.0, jnp.hypot, (0,)))
        return jnp.linalg.solve(lower, a), jnp.linalg.qr(a), jnp.linalg.svd(a), jnp.linalg.eigh(a)

    alone = jax.jit(function).lower(np.eye(64)).as_text()
    with ozaki.patch():
        assert jax.jit(function).lower(np.eye(64)).as_text() == alone


def scanned(a):
    return lax.scan(lambda x, _: (jnp.tanh(x @ a / 4), None), a, length=2)[0]


def lower_factor(a):
    return jnp.linalg.cholesky(a + ORDER * jnp.eye(ORDER))


def triangular_solution(a):
    return jax.scipy.linalg.solve_triangular(a + ORDER * jnp.eye(ORDER), a.T)


def leading_projector(vectors):
    return jnp.outer(vectors[:, 0], vectors[:, 0].conj())


@pytest.mark.parametrize(
    ("function", "dtype", "routines"),
    [
        (scanned, "d", {"gemm"}),
        (lower_factor, "D", {"potrf"}),
        (triangular_solution, "d", {"trsm"}),
        (lambda a: lax.linalg.lu(a)[0], "d", {"getrf"}),
        (lambda a: tuple(jnp.linalg.qr(a)), "d", {"geqrf", "orgqr"}),
        (lambda a: leading_projector(jnp.linalg.svd(a, full_matrices=False).U), "d", {"gesdd", "gesvdj"}),
        (lambda a: leading_projector(jnp.linalg.eigh(a).eigenvectors), "d", {"syevd"}),
    ],
    ids=["scan", "cholesky", "triangular_solve", "lu", "qr", "svd", "eigh"],
)
def test_check_grads_passes_through_each_routine(function, dtype, routines, device, taken):
    from jax.test_util import check_grads

    with ozaki.patch(method="ozaki2", device=device):
        check_grads(jax.jit(function), (normal(0, ORDER, ORDER, dtype=dtype),), order=1, eps=1e-6)
    assert routines - set(taken) <= {"gesvdj" if device == "cpu" else "gesdd"}


def test_cholesky_reads_one_triangle_and_a_member_fails_alone(device, taken):
    a = definite(normal(0, 3, ORDER, ORDER, dtype="D"))
    a[1, -1, -1] = -1
    spoiled = np.where(np.tri(ORDER, dtype=bool), a, np.nan)
    found = forced(device, jax.vmap(partial(lax.linalg.cholesky, symmetrize_input=False)), spoiled)
    assert_near(found[::2], np.linalg.cholesky(a[::2]))
    np.testing.assert_array_equal(found[1], np.tril(np.full((ORDER, ORDER), np.nan)))
    assert taken == ["potrf"]


def test_a_repeated_solve_is_right_whether_or_not_its_matrix_is_like_the_last(device, taken):
    def solutions(a):
        lower = jnp.linalg.cholesky(a)
        return jax.scipy.linalg.solve_triangular(lower, a, lower=True), jnp.linalg.solve(a, a @ a)

    with ozaki.patch(method="ozaki2", device=device):
        compiled = jax.jit(solutions)
        for seed, sign in enumerate((1, 1, 1, -1, 1)):  # A GPU runs the later ones from a trace.
            a = sign * definite(normal(seed, ORDER, ORDER))
            upper, again = compiled(a)
            assert_near(again, a)
            if sign > 0:
                assert_near(upper, np.linalg.cholesky(a).T)
            else:
                assert np.isnan(upper).all()
    assert taken.count("getrf") == 5


def test_a_triangle_may_be_its_own_right_hand_side(device, taken):
    def solution(a):
        lower = jnp.tril(a) + ORDER * jnp.eye(ORDER)
        return jax.scipy.linalg.solve_triangular(lower, lower, lower=True)

    assert_near(forced(device, solution, normal(0, ORDER, ORDER)), np.eye(ORDER))
    assert taken == ["trsm"]


def test_a_triangular_solve_has_every_form(device, taken):
    a = normal(0, ORDER, ORDER, dtype="D") / ORDER + 2 * np.eye(ORDER)
    b = normal(1, ORDER, 3, dtype="D")
    names = "left_side", "lower", "transpose_a", "conjugate_a"
    forms = [dict(zip(names, flags, strict=True)) for flags in itertools.product((False, True), repeat=4)]
    for number, form in enumerate(forms):
        form["unit_diagonal"] = number % 3 == 0

    def solutions(a, b):
        return [lax.linalg.triangular_solve(a, b if x["left_side"] else b.T, **x) for x in forms]

    for form, x in zip(forms, forced(device, solutions, a, b), strict=True):
        t = np.tril(a) if form["lower"] else np.triu(a)
        if form["unit_diagonal"]:
            np.fill_diagonal(t, 1)
        t = t.T if form["transpose_a"] else t
        t = t.conj() if form["conjugate_a"] else t
        assert_near(t @ x if form["left_side"] else (x @ t).T, b)
    assert taken == ["trsm"] * len(forms)


@pytest.mark.parametrize("shape", [(ORDER + 3, ORDER), (ORDER, ORDER + 3)])
def test_lu_has_lapacks_pivots_and_a_singular_member_is_no_failure(shape, device, taken):
    a = normal(0, 2, 1, *shape)
    a[1, 0, :, 5] = 0
    factors, pivots, permutation = forced(device, lax.linalg.lu, a)
    for member in np.ndindex(2, 1):
        expected, expected_pivots, _info = scipy.linalg.lapack.dgetrf(a[member])
        assert_near(factors[member], expected)
        np.testing.assert_array_equal(pivots[member], expected_pivots, strict=True)
        lower = np.tril(factors[member], -1)[:, :ORDER] + np.eye(shape[0], ORDER)
        assert_near(lower @ np.triu(factors[member])[:ORDER], a[member][permutation[member]])
    assert taken == ["getrf"]


@pytest.mark.parametrize(
    ("rows", "columns", "full"), [(40, ORDER, False), (20, ORDER, True), (ORDER, 20, True)]
)
def test_qr_and_the_svd_have_numpys_shapes_and_values(rows, columns, full, device, taken):
    a, mode = normal(0, rows, columns, dtype="D"), "complete" if full else "reduced"

    def both(a):
        return jnp.linalg.qr(a, mode), jnp.linalg.svd(a, full), jnp.linalg.svd(a, compute_uv=False)

    qr, (u, s, vh), values = forced(device, both, a)
    for found, expected in zip(qr, np.linalg.qr(a, mode), strict=True):
        assert_near(found, expected)
    expected = np.linalg.svd(a, full)
    assert (u.shape, vh.shape) == (expected.U.shape, expected.Vh.shape)
    assert_near([s, values], [expected.S] * 2)
    assert_near(u[:, :ORDER] * s @ vh[:ORDER], a)
    assert_near(adjoint(u) @ u, np.eye(u.shape[1]))
    assert_near(vh @ adjoint(vh), np.eye(len(vh)))
    assert sorted(name[:3] for name in taken) == ["geq", "ges", "ges", "org"]


@pytest.mark.parametrize("lower", [True, False])
def test_eigh_reads_one_triangle(lower, device, taken):
    a = definite(normal(0, ORDER, ORDER, dtype="D"))
    triangle = np.tril(a) if lower else np.triu(a)
    vectors, values = forced(device, partial(lax.linalg.eigh, lower=lower, symmetrize_input=False), triangle)
    assert_near(values, np.linalg.eigvalsh(a))
    assert_near(a @ vectors, vectors * values)
    assert taken == ["syevd"]


def test_a_nan_or_a_graded_matrix_for_gesvd_gets_jaxs_own_result(device, taken, capsys):
    a = normal(0, 2, ORDER, ORDER)
    graded, spoiled = a[0] * np.logspace(0, -30, ORDER), a.copy()
    spoiled[0, 3, 2] = np.nan

    def both(graded, spoiled):
        values = lax.linalg.svd(graded, compute_uv=False, algorithm=lax.linalg.SvdAlgorithm.QR)
        return values, tuple(jnp.linalg.qr(spoiled, "raw"))

    jax.tree.map(
        np.testing.assert_array_equal, forced(device, both, graded, spoiled), jax.jit(both)(graded, spoiled)
    )
    assert not taken and capsys.readouterr().err.count("was left to JAX") == 1


def test_a_call_that_fails_before_it_writes_is_computed_natively(device, taken, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("nothing is emulated today")

    monkeypatch.setattr("ozaki.engine.build.emulated", fail)
    a = normal(0, ORDER, ORDER)
    product, (factors, _, _), values = forced(
        device, lambda a: (a @ a, lax.linalg.lu(a), jnp.linalg.svdvals(a)), a, accuracy="exact"
    )
    assert_near(product, a @ a)
    assert_near(factors, scipy.linalg.lu_factor(a)[0])
    assert_near(values, np.linalg.svdvals(a))
    assert not taken and "RuntimeError: nothing is emulated today" in capsys.readouterr().err


def test_a_failure_part_way_is_an_error_and_never_a_wrong_result(device, monkeypatch):
    def fail(*_):
        raise RuntimeError("the update failed")

    monkeypatch.setattr("ozaki.engine.product.multiply", fail)
    with pytest.raises(Exception, match="the update failed"):
        forced(device, jnp.linalg.cholesky, definite(normal(0, ORDER, ORDER)))


def test_a_handlers_exception_during_lowering_is_not_taken_for_our_own_failure(device, monkeypatch, capsys):
    def handler(*_):
        raise TimeoutError("time is up")

    def interrupted(*_):
        monkeypatch.undo()
        handler(signal.SIGALRM, inspect.currentframe())  # A real signal would need the main thread.

    monkeypatch.setattr("ozaki.hooks.xla.lowering._replacement", interrupted)
    with pytest.raises(TimeoutError, match="time is up"):
        forced(device, lambda a, b: a @ b, *CANCELLING)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("matmul", [jnp.matmul, ozaki.matmul], ids=["patched", "called"])
def test_a_signal_in_a_callback_reaches_the_program_as_it_would_alone(matmul, device, taken, monkeypatch):
    from ozaki.engine import product

    multiply, a = product.multiply, 2 * np.eye(3)
    power = jax.jit(lambda a: lax.scan(lambda x, _: (matmul(x, a), None), a, length=3)[0])

    def signalling(*arguments):
        signal.raise_signal(signal.SIGINT)
        return multiply(*arguments)

    def time_out(*_):
        raise TimeoutError

    monkeypatch.setattr(product, "multiply", signalling)
    handled = []
    usual = signal.signal(signal.SIGINT, lambda *_: handled.append(True))
    try:
        with ozaki.patch(method="ozaki2", device=device):
            np.testing.assert_array_equal(power(a), 16 * np.eye(3))
            assert handled
            for handler, error in (signal.default_int_handler, KeyboardInterrupt), (time_out, TimeoutError):
                signal.signal(signal.SIGINT, handler)
                with pytest.raises(error):
                    power(a).block_until_ready()
    finally:
        signal.signal(signal.SIGINT, usual)


def test_a_failed_attempt_has_freed_its_scratch_when_the_native_product_starts(device, monkeypatch):
    from ozaki.engine import product

    multiply, attempts, leaks = product.multiply, [], []

    def failing_once(*arguments):
        if attempts:
            leaks.append(attempts[0]())
            return multiply(*arguments)
        scratch = np.empty(1)
        attempts.append(weakref.ref(scratch))
        raise MemoryError

    monkeypatch.setattr(product, "multiply", failing_once)
    gc.disable()
    try:
        forced(device, lambda a, b: a @ b, *CANCELLING)
    finally:
        gc.enable()
    assert leaks == [None]


def test_a_record_may_end_where_jit_is_off(device):
    with jax.disable_jit(), ozaki.patch(method="ozaki2", device=device), ozaki.record() as log:
        jnp.ones((5, 7)) @ jnp.ones((7, 3))
    assert [report.method for report in log] == ["ozaki2"]


def test_jaxs_own_refusals_stay(device, taken):
    with pytest.raises(NotImplementedError, match="subset_by_index"):
        forced(device, partial(lax.linalg.eigh, subset_by_index=(0, 2)), np.eye(ORDER))


def test_each_patch_and_block_has_its_own_programs_on_every_thread(device):
    from jax._src.interpreters import mlir

    traces, rules = [], dict(mlir._platform_specific_lowerings[device])

    @jax.jit
    def product(a, b):
        traces.append(None)
        return a @ b

    def entries():
        with ThreadPoolExecutor(1) as pool:
            return float(product(*CANCELLING)[0, 0]), pool.submit(
                lambda: float(jnp.matmul(*CANCELLING)[0, 0])
            ).result()

    with ozaki.patch():  # The first patch of a process makes JAX forget what it has compiled.
        pass
    native = entries()
    for _ in range(2):
        with ozaki.patch(accuracy="exact", device=device):
            assert entries() == (1, 1) != native
            with ozaki.options(accuracy="entrywise"):
                assert entries() == (native[0], 1)
            with ozaki.patch(accuracy="entrywise"):
                assert entries() == native
            assert entries() == (1, 1)
        assert entries() == native
    assert len(traces) == 4 and dict(mlir._platform_specific_lowerings[device]).items() >= rules.items()


def test_a_record_gets_the_reports_and_a_keyword_beats_the_patch(device):
    a, b = map(jnp.asarray, CANCELLING)
    with ozaki.patch(method="ozaki2", device=device), ozaki.record() as log:
        a @ b
        jax.jit(partial(ozaki.matmul, method="native"))(a, b)
        ozaki.matmul(a, b, method="native")
    assert sorted(report.method for report in log) == ["native", "native", "ozaki2"]


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_mesh_of_one_device_is_no_obstacle(axis_type, device, taken):
    sharding = jax.sharding
    mesh = sharding.Mesh(jax.devices(device)[:1], "rows", axis_types=(sharding.AxisType[axis_type],))
    a = normal(0, ORDER, ORDER)
    rows, whole = (sharding.NamedSharding(mesh, sharding.PartitionSpec(x)) for x in ("rows", None))
    with jax.set_mesh(mesh):
        operands = jax.device_put(a, rows), jax.device_put(a, whole)
        product, values = forced(device, lambda x, y: (x @ y, jnp.linalg.svdvals(y)), *operands)
    assert_near(product, a @ a)
    assert_near(values, np.linalg.svdvals(a))
    assert len(taken) == 2


def test_an_exported_function_is_jaxs_own(device):
    from jax import export

    with ozaki.patch(accuracy="exact", device=device):
        rows = jax.ShapeDtypeStruct(export.symbolic_shape("n, 3"), float)
        exported = export.export(jax.jit(jnp.matmul), platforms=("cpu", "cuda"))(rows, CANCELLING[1])
        assert "callback" not in export.export(jax.jit(jnp.matmul))(*CANCELLING).mlir_module()
        np.testing.assert_array_equal(exported.call(np.ones((5, 3)), CANCELLING[1]), np.full((5, 2), 3))


def test_a_serialized_function_is_jaxs_own_and_the_compiled_one_is_not(device, taken):
    from jax.experimental.serialize_executable import deserialize_and_load, serialize

    lower, operands = jax.stages.Traced.lower, jax.tree.map(jnp.asarray, CANCELLING)
    with ozaki.patch(accuracy="exact", device=device):
        lowered = jax.jit(lambda a, b: a @ b).lower(*operands)
    compiled = lowered.compile()
    with doubles(False):
        stored = serialize(compiled)
    loaded = deserialize_and_load(*stored, backend=device, execution_devices=jax.devices(device)[:1])
    np.testing.assert_array_equal(loaded(*operands), jnp.matmul(*operands))
    assert b"ozaki." not in stored[0] and not taken and jax.stages.Traced.lower is lower
    assert (compiled(*operands) == 1).all()


def test_a_jax_with_other_internals_is_left_alone(device, taken, monkeypatch, capsys):
    native = jnp.matmul(*CANCELLING)
    monkeypatch.delattr("jax._src.lax.linalg.geqrf_p")
    np.testing.assert_array_equal(forced(device, lambda a, b: a @ b, *CANCELLING, accuracy="exact"), native)
    assert "its internals have changed" in capsys.readouterr().err


def test_the_solvers_refusal_points_to_this_way():
    with pytest.raises(TypeError, match=r"`ozaki run` or `ozaki.patch\(\)`"):
        jax.jit(ozaki.linalg.cholesky)(np.eye(2))
