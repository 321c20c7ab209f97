"""An interrupt at any moment leaves the next call right, and is told apart from a failure of ozaki's."""

import functools
import gc
import signal
import time

import numpy as np
import pytest
import scipy.linalg

import ozaki
from ozaki import linalg
from ozaki.core.cache import cached
from ozaki.core.interruptions import is_interruption

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signals")

CALLS = {
    "matmul": lambda a, b: ozaki.matmul(a, b),
    "dgemm": lambda a, b: ozaki.dgemm(2, a, b, 1, a.T),
    "einsum": lambda a, b: ozaki.einsum("ij,kj->ki", a, b, workspace=a.nbytes * (12 if len(a) < 100 else 40)),
    "lu_factor": lambda a, b: linalg.lu_factor(a)[0],
    "cholesky": lambda a, b: linalg.cholesky(b),
    "solve": lambda a, b: linalg.solve(a, b),
}
EXPECTED = {
    "matmul": lambda a, b: a @ b,
    "dgemm": lambda a, b: 2 * a @ b + a.T,
    "einsum": lambda a, b: b @ a.T,
    "lu_factor": lambda a, b: scipy.linalg.lu_factor(a)[0],
    "cholesky": lambda a, b: scipy.linalg.cholesky(b),
    "solve": lambda a, b: np.linalg.solve(a, b),
}


@pytest.fixture
def interrupted():
    """Runs a function, with Ctrl-C after a delay. Returns whether that came in time."""

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    def run(function, seconds):
        try:
            armed.append(True)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            function()
            armed.clear()
        except KeyboardInterrupt:
            return True
        finally:
            armed.clear()
            signal.setitimer(signal.ITIMER_REAL, 0)
        return False

    armed, before = [], signal.signal(signal.SIGALRM, interrupt)
    yield run
    signal.signal(signal.SIGALRM, before)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # It may land in a finalizer.
@pytest.mark.parametrize("name", CALLS)
def test_the_next_call_is_right(interrupted, device, name):
    """On the GPU the arrays are on the host too, and large enough to cross in parcels."""
    rng, n = np.random.default_rng(sorted(CALLS).index(name)), 40 if device == "cpu" else 1600
    first, second = (
        (
            rng.integers(-9, 10, (n, n)) + 10.0 * n * np.eye(n),
            rng.integers(0, 2, (n, n)) + 2.0 * n * np.eye(n),
        )
        for _ in range(2)
    )
    call, count = CALLS[name], 0
    with ozaki.options(method="ozaki2", device=device):
        with ozaki.record() as log:
            right = call(*second)
        assert {(report.method, report.device) for report in log} == {("ozaki2", device)}
        np.testing.assert_allclose(right, EXPECTED[name](*second), rtol=1e-11, atol=1e-13)
        for turn in range(30):
            if turn % 2:  # Half of the interrupts find the programs being built.
                cached.cache_clear()
            began = time.perf_counter()
            assert np.array_equal(call(*second), right)
            seconds = time.perf_counter() - began
            if turn % 2:
                cached.cache_clear()
            count += interrupted(lambda: call(*(each.copy() for each in first)), rng.uniform(1e-6, seconds))
            assert np.array_equal(call(*second), right)
    gc.collect()
    assert count >= 7


def give_up(*_):
    raise TimeoutError


class Deadline:
    def expire(self, _number, _frame):
        give_up()


@pytest.mark.parametrize("handler", [give_up, functools.partial(give_up, "late"), Deadline().expire])
def test_an_error_is_an_interruption_only_if_a_signal_called_the_handler(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError) as signalled:
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(TimeoutError) as called:
        handler(signal.SIGUSR1, None)
    assert is_interruption(signalled.value) and not is_interruption(called.value)
