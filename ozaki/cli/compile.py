"""Implements `ozaki compile`, which fills the cache with the code that programs usually need."""

import functools
import sys
import time

from ozaki.cli.usual_kernels import usual_variants
from ozaki.core import cards
from ozaki.core.profile import Profile
from ozaki.core.settings import Settings
from ozaki.cuda import availability, binaries, compiler
from ozaki.hooks.preload import library
from ozaki.hooks.preload.shared_memory import available_bytes
from ozaki.planning.dispatch import GEMMS, Card

_THREAD_BYTES = 2**28  # A thread that compiles takes well under this much memory.
_BAR_WIDTH = 40


def compile_ahead(settings: Settings, is_for_named_card: bool) -> int:
    """Compiles the usual kernels and the library of `ozaki run`, and returns the exit status.

    The kernels are for this machine's GPU, unless they are for the card that the options' profile names.
    """
    try:
        problem = fill_cache(_target(settings, is_for_named_card), settings)
    except (RuntimeError, ValueError) as error:
        problem = str(error)
    except KeyboardInterrupt:
        print("\nozaki: interrupted; what was compiled is kept", file=sys.stderr)
        return 130
    if problem:
        print(f"ozaki: {problem}", file=sys.stderr)
        return 1
    try:
        library.built(compiler.cache_directory())
    except (library.Unavailable, OSError) as cause:
        print(f"The library for `ozaki run` is not compiled: {cause}")
    return 0


def _target(settings: Settings, is_for_named_card: bool) -> Card:
    """Returns the card to compile for, or raises an error that says why none is known."""
    described = settings.profile and _card_like(settings.profile)
    if described and is_for_named_card:
        return described
    missing = 'the option `device` is "cpu"' if settings.device == "cpu" else availability.missing()
    if not missing:
        return present_card(settings)
    if described:
        return described
    if settings.profile:
        missing = f"the profile's card, {settings.profile.name}, is not one that ozaki knows, and {missing}"
    names = ", ".join(cards.PROFILES)
    raise ValueError(f"there is no card to compile for: {missing}. Without a GPU, --profile takes {names}")


def present_card(settings: Settings) -> Card:
    """Returns the GPU that the options choose, as they plan for it. This makes no CUDA context."""
    _, _, number = settings.device.partition(":")
    return availability.card(int(number or 0)).planned_as(settings.profile)


def _card_like(profile: Profile) -> Card | None:
    """Returns the card that a profile describes, or None if its name does not tell the architecture."""
    if not (sheet := cards.datasheet_for(profile.name)):
        return None
    capability, multiprocessors = sheet.card.capability, profile.multiprocessors
    card = Card(0, profile.name, capability, profile.memory, profile, GEMMS["mma"], multiprocessors)
    return card.planned_as(profile)


def fill_cache(card: Card, settings: Settings) -> str | None:
    """Compiles a card's usual kernels on all cores, and shows the progress. Returns what went wrong."""
    if card.obstacle:
        return card.obstacle
    try:
        version = "{}.{}".format(*compiler.nvrtc_version())
    except Exception as error:  # Each release of the bindings has its own error for a missing library.
        return f"NVRTC does not load ({availability.first_line(error)}); {availability.INSTALL}"
    began, architecture = time.monotonic(), card.architecture
    usual = usual_variants(card, settings)
    if missing := [variant for variant in usual if not compiler.stored(*variant, architecture)]:
        if problem := compiler.why_unwritable():
            return f"{problem}; set OZAKI_CACHE_DIR to another folder"
        threads = min(affordable_threads(binaries.usable_cores()), len(missing))
        print(f"Compiling {len(missing)} kernels with NVRTC {version}, {threads} at a time.", flush=True)
        show_progress = functools.partial(_show_progress, total=len(missing))
        outcomes = binaries.compile_together(missing, architecture, threads, show_progress)
        if failures := [outcome for outcome in outcomes.values() if isinstance(outcome, str)]:
            return f"{len(failures)} of {len(missing)} kernels do not compile. {failures[0]}"
        if not all(compiler.stored(*variant, architecture) for variant in missing):
            return f"not every kernel could be written to {compiler.cache_directory()}. Is its disk full?"
    print(
        f"The {len(usual)} usual kernels for {card.name} ({architecture}) are in "
        f"{compiler.cache_directory()}, after {time.monotonic() - began:.1f} s.",
        flush=True,
    )
    return None


def affordable_threads(cores: int) -> int:
    """Returns how many threads may compile on so many cores, within half of the free memory."""
    if sys.platform == "linux":
        cores = min(cores, available_bytes() // 2 // _THREAD_BYTES)
    return max(cores, 1)


def _show_progress(done: int, total: int) -> None:
    """Draws a bar on a terminal. A log gets a line for each quarter instead."""
    if sys.stdout.isatty():
        bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH)
        print(f"\r[{bar}] {done} of {total}", end="\n" if done == total else "", flush=True)
    elif 4 * done // total > 4 * (done - 1) // total:
        print(f"  {done} of {total}", flush=True)
