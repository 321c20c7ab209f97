"""The cache of compiled kernels, and the threads and processes that fill it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from gpu_programs import card, emulated, first, layout, problem

from ozaki.core.context import KernelError
from ozaki.cuda import binaries, claims, compiler
from ozaki.cuda.launches import launches
from ozaki.cuda.variants import Variant

VARIANTS = [Variant("prove", (("FEW", few),)) for few in range(6)]
NEVER = 60  # A wait that takes so many seconds has hung.


@pytest.fixture
def before_each_build(builds, monkeypatch):
    """Gives a function that has `action(variant)` run in the place where NVRTC would."""
    build = compiler.build

    def arrange(action):
        def watched(source, macros, architecture):
            action(Variant(source, macros))
            return build(source, macros, architecture)

        monkeypatch.setattr(compiler, "build", watched)

    return arrange


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(binaries, "usable_cores", lambda: 4)


def built(builds):
    return sorted(Variant(source, macros) for source, macros, _ in builds)


def test_each_variant_is_compiled_once(builds):
    wanted = [("prove", (("FEW", few),), card) for few in (1, 2) for card in ("sm_80", "sm_90a")]
    first = [compiler.cubin(*each) for each in wanted]
    assert [compiler.cubin(*each) for each in wanted] == first
    assert len(set(first)) == len(builds) == 4


@pytest.mark.parametrize(
    "damage", [lambda good: b"", lambda good: good[:-1], lambda good: good[:99] + b"?" + good[100:]]
)
def test_a_corrupt_entry_is_replaced(builds, damage):
    good = compiler.cubin("prove", (), "sm_80")
    (entry,) = compiler.cache_directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.cubin("prove", (), "sm_80") == compiler.cubin("prove", (), "sm_80") == good
    assert len(builds) == 2


def test_an_unwritable_cache_only_costs_time(builds, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert compiler.cubin("prove", (), "sm_80") == compiler.cubin("prove", (), "sm_80")
    assert len(builds) == 2


def test_those_who_want_a_variant_at_once_wait_for_the_first(builds, before_each_build, monkeypatch):
    refused, try_to_lock = set(), claims._try_to_lock
    all_wait = threading.Event()

    def noting_refusals(file):
        if not (is_locked := try_to_lock(file)):
            refused.add(threading.get_ident())
        if len(refused) == 7:
            all_wait.set()
        return is_locked

    monkeypatch.setattr(claims, "_try_to_lock", noting_refusals)
    monkeypatch.setattr(compiler, "PATIENCE_SECONDS", NEVER)
    before_each_build(lambda _: all_wait.wait(NEVER))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: compiler.cubin("prove", (), "sm_80"), range(8)))) == 1
    assert len(builds) == len(list(compiler.cache_directory().iterdir())) == 1


def test_a_claim_that_is_never_given_up_only_costs_time(builds, monkeypatch):
    monkeypatch.setattr(compiler, "PATIENCE_SECONDS", 0.02)
    with claims.claimed(compiler._entry("prove", (), "sm_80"), patience=0):
        assert compiler.cubin("prove", (), "sm_80") == compiler.stored("prove", (), "sm_80")


def test_where_there_are_no_locks_nobody_waits(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("there are no locks")

    monkeypatch.setattr(claims.fcntl, "flock", refuse)
    with claims.claimed(tmp_path / "entry", patience=0) as is_ours:
        assert is_ours


def test_a_full_disk_only_costs_time(builds):
    def fill_disk(path, content):
        with open(path, "wb") as file:
            file.write(content[:50])
        raise OSError("no space is left")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler.Path, "write_bytes", fill_disk)
        binary = compiler.cubin("prove", (), "sm_80")
    assert compiler.stored("prove", (), "sm_80") is None
    assert compiler.cubin("prove", (), "sm_80") == compiler.stored("prove", (), "sm_80") == binary


def test_a_child_that_shares_the_open_file_does_not_keep_a_claim(tmp_path, monkeypatch):
    files, try_to_lock = [], claims._try_to_lock
    monkeypatch.setattr(claims, "_try_to_lock", lambda file: files.append(file.fileno()) or try_to_lock(file))
    with claims.claimed(tmp_path / "entry", patience=0):
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=files)
        with claims.claimed(tmp_path / "entry", patience=0) as is_ours:
            assert not is_ours
    with child, claims.claimed(tmp_path / "entry", patience=0) as is_ours:
        assert is_ours


def test_variants_are_compiled_at_once_and_kept_without_a_cache(
    builds, before_each_build, four_cores, tmp_path
):
    (tmp_path / "cache").write_text("a file is in the way")
    meeting = threading.Barrier(4, timeout=NEVER)
    before_each_build(lambda _: meeting.wait())
    threads = set(threading.enumerate())
    binaries.obtain(VARIANTS[:4] * 2, "sm_80")
    assert set(threading.enumerate()) <= threads
    for variant in VARIANTS[:4]:
        assert binaries.machine_code(variant, "sm_80").startswith(repr((*variant, "sm_80")).encode())
    assert built(builds) == VARIANTS[:4]


def test_only_idle_cores_compile_what_is_likely(builds, four_cores):
    compiler.cubin(*VARIANTS[1], "sm_80")
    binaries.obtain(VARIANTS[1:2], "sm_80", likely=VARIANTS)
    assert built(builds) == VARIANTS[1:2]
    binaries.obtain(VARIANTS[:1], "sm_80", likely=VARIANTS)
    assert built(builds) == VARIANTS[:5]


def test_a_failure_is_remembered_and_spares_the_others(builds, before_each_build, four_cores):
    failed = []

    def fail_on_the_second(variant):
        if variant == VARIANTS[1]:
            failed.append(variant)
            raise KernelError("it does not compile")

    before_each_build(fail_on_the_second)
    binaries.obtain(VARIANTS[:1], "sm_80", likely=VARIANTS)
    assert binaries.machine_code(VARIANTS[0], "sm_80")
    with pytest.raises(KernelError, match="it does not compile"):
        binaries.machine_code(VARIANTS[1], "sm_80")
    assert len(failed) == 1


def test_any_other_error_reaches_the_caller_and_is_not_remembered(builds, before_each_build):
    errors = [MemoryError()]

    def fail_once(_):
        if errors:
            raise errors.pop()

    before_each_build(fail_once)
    with pytest.raises(MemoryError):
        binaries.machine_code(VARIANTS[0], "sm_80")
    assert binaries.machine_code(VARIANTS[0], "sm_80")


def test_only_a_wait_for_the_compiler_is_counted(builds):
    compiler.cubin(*VARIANTS[0], "sm_80")
    before = binaries.seconds_waited()
    binaries.machine_code(VARIANTS[0], "sm_80")
    assert binaries.seconds_waited() == before
    binaries.machine_code(VARIANTS[1], "sm_80")
    assert binaries.seconds_waited() > before


def test_the_caller_compiles_if_no_thread_can_start(builds, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    binaries.obtain(VARIANTS, "sm_80")
    assert built(builds) == VARIANTS


@pytest.mark.parametrize(("quota", "cores"), [("250000 100000", 3), ("max 100000", 16), ("9000 100", 16)])
def test_a_containers_quota_limits_the_threads(monkeypatch, tmp_path, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(binaries, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(binaries, "HOST_CORES", 16)
    assert binaries.usable_cores() == cores


INTERRUPTED = """
import os, signal, threading
from ozaki.cuda import binaries, compiler, variants

def build(*what, real=compiler.build):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    interrupted.wait()
    return real(*what)

interrupted, compiler.build = threading.Event(), build
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    binaries.compile_together([variants.PROVE, variants.SELECT_PRECISION], "sm_80", 1)
except KeyboardInterrupt:
    interrupted.set()
"""


def test_after_an_interrupt_python_finishes_the_kernel_in_hand_and_starts_no_other(tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    environment = {**os.environ, "OZAKI_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", INTERRUPTED], env=environment, check=True, timeout=NEVER)
    (entry,) = tmp_path.iterdir()
    assert entry.name.startswith("prove") and entry.stat().st_size > 0


@pytest.mark.parametrize("device", [0, None])
def test_a_large_products_first_program_foresees_the_kernels_of_its_second(device):
    def variants(steps):
        return list(dict.fromkeys(launch.variant for step in steps for launch in launches(step, card())))

    a = layout((12000, 12000), device=device)
    opening = first(problem(a, a, method="auto"))
    candidates = opening.outcome.candidates
    second = variants(emulated(opening.outcome, candidates.budgets[candidates.likeliest]).head)
    assert opening.title == "measurement"
    assert variants(opening.sequel())[: len(second)] == second
