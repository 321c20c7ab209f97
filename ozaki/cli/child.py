"""Runs a program as if in this process's place: its streams, signals and way of ending are its own."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_NOT_FORWARDED = "KILL STOP CHLD CONT TSTP TTIN TTOU SEGV BUS FPE ILL TRAP SYS"
_SET_PARENT_DEATH_SIGNAL = 1
_GROUP_SECONDS = 0.02  # Within this time, a scheduler has signalled every process of a job.


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Runs a command, forwarding signals. Returns its exit status, or minus the signal that ended it."""
    if sys.platform != "linux":
        return subprocess.call(command, env=environment)
    forwarded = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _NOT_FORWARDED.split()}
    awaited = forwarded | {signal.SIGCHLD}
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    # If SIGCHLD were ignored, the program's exit status would be lost.
    original_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    prctl = ctypes.CDLL(None).prctl

    def set_up_child() -> None:
        # SIGKILL cannot be forwarded, so the kernel is asked to kill the program when this process dies.
        prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        signal.signal(signal.SIGCHLD, original_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)

    environment = _with_original_locale(environment)
    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=set_up_child)
    witness = _GroupSignalWitness()
    # A signal may go to a thread of the BLAS, which does not block it. It is then raised again on this one.
    for number in forwarded:
        signal.signal(number, lambda number, _: signal.raise_signal(number))
    while child.poll() is None:
        sent = signal.sigtimedwait(awaited, 0.1)
        if sent and sent.si_signo in forwarded and not witness.also_received(sent.si_signo):
            child.send_signal(sent.si_signo)
    witness.close()
    return child.returncode


class _GroupSignalWitness:
    """Tells signals to the whole process group, which the program gets anyway, from those to ozaki alone.

    It keeps an idle process in the group. That process has its signals blocked, so they stay pending.
    """

    def __init__(self) -> None:
        self._received: set[int] = set()
        self._process = self._start_idle_process()

    def _start_idle_process(self) -> "subprocess.Popen[bytes]":
        program = shutil.which("cat", path=os.defpath) or "cat"
        return subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    def also_received(self, number: int) -> bool:
        """Returns whether the idle process got this signal too. Each one that it got counts only once."""
        time.sleep(_GROUP_SECONDS)
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        if pending := sum(int(bits, 16) for bits in re.findall(r"ShdPnd:\s*(\w+)", status)):
            self._received |= {each for each in signal.valid_signals() if pending >> (each - 1) & 1}
            self.close()  # The only way to clear its pending signals is to replace it.
            self._process = self._start_idle_process()
        was_received = number in self._received
        self._received.discard(number)
        return was_received

    def close(self) -> None:
        """Ends the idle process, and waits for that."""
        self._process.communicate()


def _with_original_locale(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment with LC_CTYPE as this process got it. Python changes it in the C locale."""
    restored = {name: value for name, value in environment.items() if name != "LC_CTYPE"}
    for entry in Path("/proc/self/environ").read_bytes().split(b"\0"):
        name, _, value = os.fsdecode(entry).partition("=")
        if name == "LC_CTYPE":
            restored[name] = value
    return restored


def end_like(status: int) -> int:
    """Ends this process by the signal that ended the program, if one did. Otherwise returns the status."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A second core file would replace the program's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    return status
