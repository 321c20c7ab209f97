"""A repeated solve on a GPU runs from a trace, and must give just what the solver's Python gives."""

import concurrent.futures
import contextlib
import warnings
import weakref

import numpy as np
import pytest
from linalg_helpers import assert_close, conditioned, definite, dominant, use_triangle_kernel
from oracle import host, sample

import ozaki
from ozaki import linalg
from ozaki.core import observers
from ozaki.core.cache import cached
from ozaki.core.context import OutOfMemory
from ozaki.cuda import solver_launches
from ozaki.linalg import task

pytestmark = pytest.mark.gpu

ORDER = 40


def blas_trsm(alpha, a, b, *flags, **keywords):
    return (ozaki.ztrsm if a.dtype.kind == "c" else ozaki.dtrsm)(alpha, a, b, *flags, **keywords)


def some_pivots(a):
    pivots = np.broadcast_to(np.minimum(np.arange(ORDER) + 3, ORDER - 1), a.shape[:-1])
    return pytest.importorskip("cupy").asarray(pivots.astype(np.int32, order="C"))


CALLS = {
    "trsm": lambda a, b: blas_trsm(3, a, b, lower=1, overwrite_b=1),
    "solve_triangular": lambda a, b: linalg.solve_triangular(a, b, "C"),
    "solve_triangular in place": lambda a, b: linalg.solve_triangular(a, b, 1, True, False, True, False),
    "cholesky": lambda a, b: linalg.cholesky(a),
    "cho_factor in place": lambda a, b: linalg.cho_factor(a, True, overwrite_a=True, check_finite=False)[0],
    "cho_solve": lambda a, b: linalg.cho_solve((a, True), b),
    "cho_solve in place": lambda a, b: linalg.cho_solve((a, False), b, overwrite_b=True, check_finite=False),
    "lu_factor": lambda a, b: linalg.lu_factor(a),
    "lu_factor in place": lambda a, b: linalg.lu_factor(a, overwrite_a=True, check_finite=False),
    "lu_solve": lambda a, b: linalg.lu_solve((a, some_pivots(a)), b, 2),
    "solve": lambda a, b: linalg.solve(a, b),
    "solve in place": lambda a, b: linalg.solve(a, b, overwrite_a=True, overwrite_b=True, transposed=True),
    "solve definite": lambda a, b: linalg.solve(a, b, assume_a="pos"),
    "inv": lambda a, b: linalg.inv(a),
}


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def python_runs(cupy, monkeypatch):
    """Lists the kind of queue for each run of a solver's Python."""
    from ozaki.cuda.replay import Replay

    kinds, run_python = [], Replay.run_python

    def listed(self, context, addresses, scalars, queue):
        kinds.append(type(queue).__name__)
        run_python(self, context, addresses, scalars, queue)

    monkeypatch.setattr(Replay, "run_python", listed)
    return kinds


@pytest.fixture(params=["library", "wavefronts", "own kernels", "emulated"])
def route(request, cupy, monkeypatch):
    if request.param in ("library", "wavefronts"):
        use_triangle_kernel(monkeypatch, None if request.param == "library" else solver_launches.WAVEFRONT)
    if request.param == "own kernels":
        monkeypatch.setattr(task.Task, "leaf_order", lambda *_: 10**6)
        use_triangle_kernel(monkeypatch, solver_launches.SUBSTITUTE)
        monkeypatch.setattr("ozaki.cuda.tracing.SHARED_BYTES", 1024)  # So most temporaries have their own.
    with ozaki.options(method="ozaki2" if request.param == "emulated" else "auto"):
        yield


def system(seed, dtype=float):
    rng = np.random.default_rng(seed)
    return definite(rng, ORDER, dtype) + np.eye(ORDER), sample(rng, (ORDER, 5), dtype)


def by_columns(cupy, array):
    return cupy.asarray(np.ascontiguousarray(array.mT)).swapaxes(-1, -2)


def outcome(cupy, call, *arrays):
    """The bits of the results and operands, any error, the warnings, and the number of products."""
    operands, results, error = [by_columns(cupy, each) for each in arrays], (), None
    with warnings.catch_warnings(record=True) as caught, ozaki.record() as log:
        warnings.simplefilter("always")
        try:
            results = call(*operands)
        except (ValueError, linalg.LinAlgError) as raised:
            error = repr(raised)
    results = results if isinstance(results, tuple) else (results,)
    bits = [host(each).tobytes() for each in (*results, *operands)]
    return bits, error, [str(each.message) for each in caught], len(log)


def first_outcome(cupy, call, *arrays):
    """The outcome with no trace. It leaves the signature to be traced by the next call."""
    cached.cache_clear()
    return outcome(cupy, call, *arrays)


@pytest.mark.parametrize("dtype", "dD")
@pytest.mark.parametrize("name", CALLS)
def test_a_trace_serves_other_data_with_the_same_bits(cupy, python_runs, route, name, dtype):
    expected = first_outcome(cupy, CALLS[name], *system(1, dtype))
    outcome(cupy, CALLS[name], *system(2, dtype))
    assert outcome(cupy, CALLS[name], *system(1, dtype)) == expected
    assert expected[1:3] == (None, [])
    assert python_runs == ["Queue", "Tracer"]


@pytest.mark.parametrize("name", [name for name in CALLS if name != "trsm"])
@pytest.mark.parametrize("spoiler", [None, 0, np.nan])
def test_a_batch_is_traced(cupy, python_runs, name, spoiler):
    a, b = map(np.stack, zip(*map(system, range(3)), strict=True))
    if spoiler is not None:
        a[1, :, 4] = a[1, 4, :] = spoiler
    expected = first_outcome(cupy, CALLS[name], a, b)
    assert outcome(cupy, CALLS[name], a, b) == expected
    assert python_runs[:2] == ["Queue", "Tracer"]
    assert spoiler is not None or len(python_runs) == 2


def unusual_matrices():
    a, _ = system(3)
    singular, spoiled = a.copy(), a.copy()
    singular[:, 7] = singular[7, :] = 0
    spoiled[5, 5] = np.nan
    return {"singular": singular, "NaN": spoiled, "subnormal": a * 2.0**-1040}


@pytest.mark.parametrize("kind", unusual_matrices())
@pytest.mark.parametrize("name", CALLS)
def test_the_solver_takes_over_at_a_failed_guard(cupy, python_runs, route, name, kind):
    usual, unusual = system(3), (unusual_matrices()[kind], system(3)[1] * 2.0**-100)
    expected_usual, expected = (first_outcome(cupy, CALLS[name], *each) for each in (usual, unusual))
    assert outcome(cupy, CALLS[name], *usual) == expected_usual
    assert outcome(cupy, CALLS[name], *unusual) == expected
    assert outcome(cupy, CALLS[name], *usual) == expected_usual
    is_unnoticed = name.startswith(("cholesky", "cho_factor")) and expected[1] is None
    if (name, kind) == ("lu_factor in place", "NaN"):  # cuSOLVER may turn the NaN into finite numbers.
        is_unnoticed = np.isfinite(np.frombuffer(expected[0][0])[:: ORDER + 1]).all()
    assert python_runs == ["Queue", "Queue", "Tracer"] + ["Resumer"] * (not is_unnoticed)


@pytest.fixture
def events(cupy, monkeypatch):
    """Lists each call of cuBLAS or cuSOLVER, and each wait of a guard."""
    from ozaki.cuda.binding import Binding
    from ozaki.cuda.solver_steps import Guard

    use_triangle_kernel(monkeypatch, None)
    seen, invoke_on, run = [], Binding.invoke_on, Guard.run
    monkeypatch.setattr(Binding, "invoke_on", lambda *given: seen.append("call") or invoke_on(*given))
    monkeypatch.setattr(Guard, "run", lambda *given: seen.append("wait") or run(*given))
    return seen


def traced_events(cupy, events, call, *arrays):
    """The events of a call that runs from a trace."""
    first_outcome(cupy, call, *arrays)
    outcome(cupy, call, *arrays)
    events.clear()
    outcome(cupy, call, *arrays)
    return events


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("lu_solve", "solve in place")])
def test_a_trace_waits_only_after_its_last_routine(cupy, events, name):
    *calls, last = traced_events(cupy, events, CALLS[name], *system(14))
    assert (set(calls), last) == ({"call"}, "wait")


@pytest.mark.parametrize(
    "call",
    [
        CALLS["lu_solve"],
        lambda a, b: linalg.solve_triangular(a, b, overwrite_b=True),
        lambda a, b: linalg.lu_factor(a, overwrite_a=True),
    ],
    ids=["pivots", "b in place", "a in place"],
)
def test_a_trace_checks_first_where_bad_input_would_do_harm(cupy, events, call):
    assert traced_events(cupy, events, call, *system(15))[:2] == ["wait", "call"]


def test_a_matrix_on_which_the_library_could_hang_is_checked_first(cupy, events, monkeypatch):
    monkeypatch.setattr("ozaki.cuda.backend.GpuBackend.tallest_safe_lu", ORDER - 1)
    monkeypatch.setattr("ozaki.linalg.getrf._leaf_in_place_of_library", lambda *_: None)
    assert traced_events(cupy, events, CALLS["solve"], *system(16))[:2] == ["wait", "call"]


def test_a_large_b_gets_no_backup(cupy, events, monkeypatch):
    a, b = system(17)
    monkeypatch.setattr("ozaki.cuda.tracing.MOST_BACKUP_BYTES", b.nbytes - 1)
    assert traced_events(cupy, events, CALLS["trsm"], a, b) == ["wait", "call"]


def exhaust_memory(monkeypatch):
    def exhausted(*_):
        raise OutOfMemory

    monkeypatch.setattr("ozaki.cuda.context.GpuContext.allocate", exhausted)
    monkeypatch.setattr("ozaki.cuda.mailbox.Workbench.scratch", property(exhausted))


@pytest.mark.parametrize("scratch_bytes", [0, 2**22])
def test_a_solve_needs_no_memory_for_a_backup(cupy, python_runs, monkeypatch, scratch_bytes):
    monkeypatch.setattr("ozaki.cuda.tracing.SCRATCH_BYTES", scratch_bytes)
    expected = first_outcome(cupy, CALLS["trsm"], *system(18))
    exhaust_memory(monkeypatch)
    assert outcome(cupy, CALLS["trsm"], *system(18)) == expected
    assert python_runs == ["Queue", "Tracer", "Queue" if scratch_bytes else "Resumer"]


@pytest.mark.parametrize("dtype", "fdD")
@pytest.mark.parametrize("order", "FC")
@pytest.mark.parametrize("where", [0, 299])
@pytest.mark.parametrize(("is_tiny", "scratch_bytes"), [(False, 0), (True, 2**22)])
def test_b_is_restored_for_any_extreme_pivot(
    cupy, python_runs, monkeypatch, dtype, order, where, is_tiny, scratch_bytes
):
    """The diagonal is so long that two blocks measure it, and b is a window whose margin must stay."""
    monkeypatch.setattr("ozaki.cuda.tracing.SCRATCH_BYTES", scratch_bytes)
    rng, limits = np.random.default_rng(19), np.finfo(dtype)
    a, b = np.tril(dominant(rng, 300, dtype)), sample(rng, (302, 9), dtype)
    a[where, where] = limits.smallest_normal / 4 if is_tiny else limits.max / 4

    def solved():
        whole = by_columns(cupy, b) if order == "F" else cupy.asarray(b.copy("C"))
        window = whole[1:-1, 1:-1]
        assert linalg.solve_triangular(cupy.asarray(a), window, 0, True, False, True, False) is window
        return host(whole).tobytes()

    cached.cache_clear()
    assert solved() == solved()
    assert python_runs == ["Queue", "Tracer", "Resumer"]


def test_members_that_are_solved_in_turn_are_not_solved_twice(cupy, python_runs, monkeypatch):
    monkeypatch.setattr("ozaki.linalg.runner.LARGEST_BATCHED", 0)
    a, b = map(np.stack, zip(*map(system, range(3)), strict=True))
    a[1] *= 2.0**-1000
    expected = first_outcome(cupy, CALLS["cho_solve in place"], a, b)
    assert outcome(cupy, CALLS["cho_solve in place"], a, b) == expected
    assert python_runs == ["Queue", "Tracer", "Resumer"]


@pytest.mark.parametrize("name", ["solve", "solve in place", "inv"])
def test_the_last_guard_warns_of_the_condition(cupy, python_runs, name):
    a, b = conditioned(np.random.default_rng(4), ORDER, 1e18), system(4)[1]
    expected = first_outcome(cupy, CALLS[name], a, b)
    assert "Ill-conditioned" in expected[2][0]
    assert outcome(cupy, CALLS[name], a, b) == expected
    assert python_runs == ["Queue", "Tracer", "Resumer"]


def test_bad_pivots_are_refused_by_a_trace(cupy, python_runs):
    a, b = map(cupy.asarray, system(5))
    for _ in range(2):
        linalg.lu_solve((a, cupy.arange(ORDER)), b)
    with pytest.raises(ValueError, match="count from 1"):
        linalg.lu_solve((a, cupy.arange(ORDER) + 1), b)
    assert python_runs == ["Queue", "Tracer", "Resumer"]


def test_the_solver_takes_over_at_a_panel_that_the_stream_cannot_run(cupy, python_runs, monkeypatch):
    from ozaki.cuda import driver

    def narrow(*_):
        raise driver.TooManyBlocks

    monkeypatch.setattr(driver, "_launch_cooperatively", narrow)
    monkeypatch.setattr(task.Task, "leaf_order", lambda *_: 10**6)
    expected = first_outcome(cupy, CALLS["solve"], *system(13))
    assert outcome(cupy, CALLS["solve"], *system(13)) == expected
    assert python_runs == ["Queue", "Tracer", "Resumer"]


def test_a_trace_that_keeps_failing_is_seldom_run(cupy, python_runs):
    a = cupy.zeros((4, 4))
    for _ in range(40):
        with pytest.raises(linalg.LinAlgError):
            linalg.cholesky(a)
    assert 1 < python_runs.count("Resumer") < 8


@pytest.mark.parametrize("flags", [(0, 1, 0), (0, 0, 2), (1, 1, 2)])
@pytest.mark.parametrize("order", "FC")
def test_one_trace_serves_every_alpha(cupy, python_runs, route, flags, order):
    rng = np.random.default_rng(6)
    a, b = dominant(rng, ORDER, complex), sample(rng, (ORDER, ORDER), complex)
    on_gpu = cupy.asarray(np.array(a, order=order)), by_columns(cupy, b)
    for alpha in 1, 2j, -3, 1, 0.5 - 4j, 0, 7:
        assert_close(
            host(ozaki.ztrsm(alpha, *on_gpu, *flags)), ozaki.ztrsm(alpha, a, b, *flags, method="native")
        )
    assert python_runs == ["Queue", "Tracer", "Queue"]  # The last is for an alpha of zero.


def test_operands_may_move_and_meet(cupy, python_runs):
    """Windows of one array have one layout, whether they are apart, overlap or are the same."""
    rng = np.random.default_rng(7)
    values = sample(rng, (ORDER, 3 * ORDER + 1)) / ORDER + 2 * np.tile(np.eye(ORDER), 4)[:, : 3 * ORDER + 1]
    starts = [(0, ORDER), (ORDER, 0), (0, 2 * ORDER + 1), (0, 0), (ORDER, ORDER), (0, 3), (ORDER, 1)]
    for a_start, b_start in starts * 2:
        whole, expected = by_columns(cupy, values.copy()), values.copy("F")
        found, wanted = (
            linalg.solve_triangular(x[:, a_start:][:, :ORDER], x[:, b_start:][:, :ORDER], overwrite_b=True)
            for x in (whole, expected)
        )
        assert_close(host(found), wanted)
        assert_close(host(whole), expected)
    assert python_runs.count("Tracer") == 3  # The result is b, or is new beside one operand or two.


def test_an_unaligned_operand_does_not_get_the_aligned_trace(cupy):
    a, _ = system(8)
    memory = cupy.zeros(a.nbytes + 64, np.uint8)
    for offset in 0, 0, 8, 4, 4, 12, 16:
        memory[offset : offset + a.nbytes] = cupy.asarray(np.frombuffer(a.tobytes(), np.uint8))
        given = cupy.ndarray(a.shape, a.dtype, memory[offset:].data)
        assert_close(host(linalg.cholesky(given, lower=True, overwrite_a=True)), np.linalg.cholesky(a))


def test_a_trace_frees_its_temporaries_as_the_solver_does(cupy, python_runs, monkeypatch):
    from ozaki.cuda.context import GpuContext

    class Owner:
        def __init__(self, memory, size):
            self.memory, self.size = memory, size

    alive, held, allocate = weakref.WeakSet(), [], GpuContext.allocate

    def counted(self, size):
        address, memory = allocate(self, size)
        alive.add(owner := Owner(memory, size))
        held.append(sum(each.size for each in alive))
        return address, owner

    monkeypatch.setattr(GpuContext, "allocate", counted)
    monkeypatch.setattr("ozaki.cuda.tracing.SHARED_BYTES", 0)
    histories = []
    for _ in range(2):
        linalg.solve(*map(cupy.asarray, system(9)))
        histories.append(held[:])
        held.clear()
        assert not alive
    assert histories[0] == histories[1] != sorted(histories[0])
    assert python_runs == ["Queue", "Tracer"]


def test_a_lack_of_memory_leaves_the_trace_usable(cupy, python_runs, monkeypatch):
    expected = first_outcome(cupy, CALLS["solve"], *system(10))
    with monkeypatch.context() as patched, pytest.raises(MemoryError):
        exhaust_memory(patched)
        outcome(cupy, CALLS["solve"], *system(10))
    assert outcome(cupy, CALLS["solve"], *system(10)) == expected
    assert python_runs == ["Queue", "Tracer", "Queue"]


def test_an_observer_sees_every_call(cupy, monkeypatch):
    a, seen = cupy.asarray(system(11)[0]), []
    for _ in range(2):
        linalg.cholesky(a)
    monkeypatch.setattr(observers, "observer", lambda work, *_: seen.append(work) or contextlib.nullcontext())
    linalg.cholesky(a)
    assert [work.name for work in seen] == ["potrf"]


def test_refinement_cannot_be_traced_and_still_works(cupy, python_runs):
    a, b = system(12)
    for _ in range(3):
        assert_close(host(linalg.solve(cupy.asarray(a), cupy.asarray(b), refine=True)), np.linalg.solve(a, b))
    assert python_runs == ["Queue", "Tracer", "Queue", "Queue"]


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_share_traces(cupy, own_streams):
    def solve_often(seed):
        a, b = system(seed)
        with cupy.cuda.Stream(non_blocking=True) if own_streams else contextlib.nullcontext():
            for _ in range(6):
                assert_close(host(linalg.solve(cupy.asarray(a), cupy.asarray(b))), np.linalg.solve(a, b))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(solve_often, range(4)))


def test_a_trace_keeps_no_result_alive(cupy, python_runs):
    a = cupy.asarray(system(20)[0])
    for _ in range(3):
        results = [weakref.ref(each) for each in linalg.lu_factor(a)]
        assert [each() for each in results] == [None, None]
    assert python_runs == ["Queue", "Tracer"]


def test_a_trace_on_tensors(cupy, python_runs):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    for seed in range(3):
        a, b = system(seed)
        found = linalg.solve(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda())
        assert_close(found.cpu().numpy(), np.linalg.solve(a, b))
    assert python_runs == ["Queue", "Tracer"]
