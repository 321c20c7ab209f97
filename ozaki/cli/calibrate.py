"""Implements `ozaki calibrate`, which measures a card's rates and writes them as a profile."""

import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ozaki
from ozaki.cli.table import format_table
from ozaki.core.layout import Array
from ozaki.core.profile import Profile
from ozaki.core.settings import Settings
from ozaki.core.stack import Shape
from ozaki.cuda import availability
from ozaki.planning import dispatch
from ozaki.planning.dispatch import Card, Work

_SECONDS = 1.0  # Each rate is timed for so long, since a card's first calls run at a clock it cannot hold.
_LARGEST_SIZE = 8192
_WEAK_FP64_SIZE = 4096  # A small card with weak FP64 takes a second for a native product of this size.
_BYTES_PER_ENTRY = 100  # This covers the operands, the results and the workspace, with some to spare.
_COPIES = 8  # So many copies are queued for each wait on the GPU.
# The entries are about 100. This only has to catch a broken stage, since `ozaki check` tests the bound.
_TOLERANCE = 1e-9


def calibrate(device: str, file: str | None) -> int:
    """Measures a GPU, writes its profile to `file`, and returns the exit status.

    Without a file, the profile goes to standard output, and all other text to standard error.
    """
    try:
        if file is not None and not _is_writable(Path(file)):
            raise ValueError(f"cannot write {file}")
        if device == "cpu":
            raise ValueError("calibrate measures a GPU, so the device cannot be the CPU")
        _, _, number = device.partition(":")
        card = availability.card(int(number or availability.current()))
        with contextlib.redirect_stdout(sys.stderr if file is None else sys.stdout):
            print(f"ozaki {ozaki.__version__}\n{describe_card(card)}", flush=True)
            found = measure_profile(card, card.stages, _SECONDS)
            print(f"\n{comparison_table(found, card.profile)}")
        if file is None:
            print(found.as_json())
        else:
            Path(file).write_text(found.as_json() + "\n")
            print(f"\nTo plan by these rates, set OZAKI_PROFILE={os.path.abspath(file)}")
    except (ValueError, RuntimeError, MemoryError, OSError) as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    return 0


def _is_writable(path: Path) -> bool:
    """Returns whether a file could be written at this path, without touching it."""
    if path.exists():
        return not path.is_dir() and os.access(path, os.W_OK)
    return path.parent.is_dir() and os.access(path.parent, os.W_OK)


def describe_card(card: Card) -> str:
    """Returns the lines that name a GPU and say where its profile comes from."""
    origin = "estimated from device attributes" if card.profile.from_attributes else card.profile.name
    major, minor = card.capability
    return (
        f"GPU: {card.name} (cuda:{card.number}, sm_{major}{minor}, "
        f"{card.multiprocessors} multiprocessors, {card.memory / 2**30:.0f} GiB), "
        f"CuPy {sys.modules['cupy'].__version__}\nProfile: {origin}\nA first run also compiles the kernels."
    )


def labelled_rates(profile: Profile) -> dict[str, float]:
    """Returns a profile's rates in units of 10¹² a second, by the labels that they are printed with."""
    rates = {"FP64, TFLOPS": profile.fp64, "FP32, TFLOPS": profile.fp32, "bandwidth, TB/s": profile.copy}
    rates |= {f"INT8 by {stage}, TOPS": rate for stage, rate in profile.stages}
    return {label: rate / 1e12 for label, rate in rates.items()}


def comparison_table(found: Profile, assumed: Profile) -> str:
    """Returns a table of the measured rates beside those of the profile that plans now assume."""
    assumed_rates = labelled_rates(assumed)
    lines = [("", "measured", "profile", "ratio")]
    for label, rate in labelled_rates(found).items():
        if other := assumed_rates.get(label):
            lines.append((label, f"{rate:.4g}", f"{other:.4g}", f"{rate / other:.2f}"))
        else:
            lines.append((label, f"{rate:.4g}", "", ""))
    return format_table(lines, "<>>>")


def measure_profile(card: Card, stages: Sequence[str], seconds: float) -> Profile:
    """Times a copy, native products and each of the INT8 `stages` on a card, for `seconds` each.

    Returns the profile with which the cost model gives the times of these whole calls. A stage that fails
    is left out.
    """
    if card.obstacle:
        raise RuntimeError(card.obstacle)
    cupy = sys.modules["cupy"]
    defaults = Settings()._asdict()  # These override whatever the environment says.
    with cupy.cuda.Device(card.number) as gpu, ozaki.options(**defaults):
        cupy.get_default_memory_pool().free_all_blocks()
        free_bytes, _ = gpu.mem_info
        size = min(fitting_size(free_bytes, _BYTES_PER_ENTRY), _LARGEST_SIZE)
        if size < 1024:
            raise MemoryError(f"{card.name} has too little memory free to be measured")
        a = cupy.asarray(np.random.default_rng(0).standard_normal((size, size)))
        out = cupy.empty_like(a)

        def seconds_on_gpu(call: Callable[[], object]) -> float:
            call()  # The first call may have to compile its kernels.
            return seconds_per_call(lambda: (call(), gpu.synchronize()), seconds)

        def copy_repeatedly() -> None:
            for _ in range(_COPIES):
                out.data.copy_from_device_async(a.data, a.nbytes)

        def native_rate(x: Array) -> float:
            return 2 * len(x) ** 3 / seconds_on_gpu(lambda: ozaki.matmul(x, x, method="native"))

        copy = 2 * _COPIES * a.nbytes / seconds_on_gpu(copy_repeatedly)
        fp64 = native_rate(a[:_WEAK_FP64_SIZE, :_WEAK_FP64_SIZE] if card.profile.has_weak_fp64 else a)
        fp32 = native_rate(a.astype("f"))
        found = Profile(card.name, card.multiprocessors, card.memory, copy, fp64, fp32, stages=())

        expected = ozaki.matmul(a[:64], a, method="native")
        int8_rates = {}
        for stage in stages:
            try:
                out.fill(0)
                forced = found.with_stages(**{stage: 1e15})  # A named scheme runs whatever the rate is.
                # The option takes a `Profile` too, though its public type does not say so.
                options: dict[str, Any] = {"method": "ozaki2", "profile": forced}
                taken = seconds_on_gpu(functools.partial(ozaki.matmul, a, a, out, **options))
                if not abs(out[:64] - expected).max() < _TOLERANCE:
                    raise RuntimeError("its product is wrong")
                int8_rates[stage] = int8_rate(found, stage, size, taken)
            except RuntimeError as error:
                print(f"The stage {stage} is left out: {availability.first_line(error)}")
    if not int8_rates:
        raise RuntimeError("no INT8 stage works")
    return found.with_stages(**int8_rates)


def fitting_size(free_bytes: int, bytes_per_entry: int) -> int:
    """Returns the largest power of two n for which n × n entries fit in the free memory, or 0 if none do."""
    largest = math.isqrt(free_bytes // bytes_per_entry)
    return 1 << (largest.bit_length() - 1) if largest else 0


def int8_rate(profile: Profile, stage: str, size: int, seconds: float) -> float:
    """Returns the INT8 rate at which the cost model expects an emulated real product to take `seconds`.

    The product has m = n = k = `size`, and `profile` gives the card's other rates.
    """
    work = Work(Shape(size, size, size), (False, False), 53)

    def estimated_seconds(rate: float) -> float:
        return dispatch.estimates(profile.with_stages(**{stage: rate}), work, "entrywise")["ozaki2"]

    # The estimate is operations / rate + other_seconds, so two rates give both unknowns.
    other_seconds = estimated_seconds(math.inf)
    operations = 1e9 * (estimated_seconds(1e9) - other_seconds)
    return operations / max(seconds - other_seconds, seconds / 4)


def seconds_per_call(call: Callable[[], object], duration: float) -> float:
    """Repeats a call back to back for `duration` seconds, and returns the mean time of the later half."""
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < duration:
        call()
        stamps.append(time.perf_counter())
    count = len(stamps) // 2
    return (stamps[-1] - stamps[-1 - count]) / count
