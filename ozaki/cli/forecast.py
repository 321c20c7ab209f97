"""Works out from a dry run's ledger what ozaki would save at each accuracy."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ozaki.cli.compile import present_card
from ozaki.core.profile import Profile
from ozaki.core.settings import Accuracy, Settings
from ozaki.hooks.preload import estimates, notes, rehearsal
from ozaki.hooks.preload.estimates import Call, Difficulty
from ozaki.hooks.preload.ledger import Account, Sample
from ozaki.hooks.preload.routines import ROUTINES
from ozaki.hooks.preload.structs import Outcome, Row
from ozaki.planning import dispatch

ACCURACIES: tuple[Accuracy, ...] = "entrywise", "normwise", 32
ROWS_PRICED = 300  # Only so many of the slowest rows are priced.
# Samples are rehearsed for so many seconds, or for this share of the run if that is longer.
REHEARSING_SECONDS, REHEARSING_SHARE = 0.8, 0.02
# A measured time may include the library's own start, or the work of another stream. So it is believed only
# up to these multiples of the estimate. The second is for an SVD, whose time depends on its data.
MOST_EXCESS, MOST_EXCESS_OF_SVD = 1.3, 5
WORTH_SAYING = 0.02  # A row counts as gaining if it would save more than this share of its time.

# These are the difficulties among a row's calls, each after its weight.
_Shares: TypeAlias = Sequence[tuple[float, Difficulty]]


class Prospect(NamedTuple):
    """Holds the forecast for one row of the ledger."""

    native_seconds: float  # This is the time from which the savings come.
    saved: Mapping[Accuracy, float]
    why: str  # This is for the default accuracy.


class Forecast:
    """Holds the forecast for a dry run.

    With a card in this machine and no `profile` named, the savings are against the measured times.
    Otherwise they are against native calls on the card, with the operands already there.
    """

    def __init__(self, account: Account, settings: Settings, wall_seconds: float) -> None:
        rows = [row for row in account.rows if row.outcome == Outcome.DRY_RUN and not Call.of(row).is_empty]
        rows = sorted(rows, key=lambda row: -row.seconds)[:ROWS_PRICED]
        own_profile = _own_profile(settings) if rows and not settings.profile else None
        self.is_for_own_card = own_profile is not None
        self.profile = settings.profile or own_profile or dispatch.H200
        self.is_for_stand_in = bool(rows) and not (settings.profile or own_profile)
        deadline = time.monotonic() + max(REHEARSING_SECONDS, REHEARSING_SHARE * wall_seconds)
        found = _difficulties(rows, account.samples, self.profile, deadline)
        self.rehearsed = sum(map(len, found.values()))
        # A row without a sample is taken to be like the others.
        typical = _typical(rows, found)
        self.prospects = {row.key: self._prospect(row, found.get(row.key, typical)) for row in rows}
        self.native_seconds = sum(prospect.native_seconds for prospect in self.prospects.values())
        self.saved = {each: sum(x.saved[each] for x in self.prospects.values()) for each in ACCURACIES}
        # This is what each row of host calls would save by going to the card, with their copies.
        self.saved_by_moving = {
            row.key: _saving_on_host(
                row, self.profile, self._ours(row, "entrywise", found.get(row.key, typical))
            )
            for row in rows
            if row.on_host
        }

    def for_this_run(self, row: Row) -> Prospect | None:
        """Returns a row's forecast for the table, which sets host calls that would move against the CPU."""
        if (moved := self.saved_by_moving.get(row.key, 0)) > 0:
            return Prospect(row.seconds, {"entrywise": moved}, notes.GPU_IS_FASTER)
        if row.stays_on_host:
            return Prospect(row.seconds, {"entrywise": 0}, notes.STAYS_ON_HOST)
        return self.prospects.get(row.key)

    def _ours(self, row: Row, accuracy: Accuracy, shares: _Shares) -> float | None:
        """Returns the mean time of a row's calls on the card with ozaki, or None if they are passed on."""
        call = Call.of(row)
        times = [estimates.our_seconds(call, self.profile, accuracy, difficulty) for _, difficulty in shares]
        if None in times:
            return None
        total = sum(weight * (seconds or 0) for (weight, _), seconds in zip(shares, times, strict=True))
        return total / sum(weight for weight, _ in shares)

    def _prospect(self, row: Row, shares: _Shares) -> Prospect:
        """Returns the forecast for a row whose calls have these difficulties."""
        call = Call.of(row)
        native = estimates.library_seconds(call, self.profile)
        ours = {accuracy: self._ours(row, accuracy, shares) for accuracy in ACCURACIES}
        if not self.is_for_own_card:
            whole = row.calls * native
            saved = {each: 0.0 if x is None else row.calls * (native - x) for each, x in ours.items()}
        elif row.on_host:
            whole, saved = (
                row.seconds,
                {each: _saving_on_host(row, self.profile, x) for each, x in ours.items()},
            )
        else:
            whole, saved = row.seconds, {each: _saving_on_card(row, native, x) for each, x in ours.items()}

        if self.is_for_own_card and row.on_host:
            why = notes.GPU_IS_FASTER if saved["entrywise"] else notes.COPIES_COST_MORE
        elif ours["entrywise"] is None:
            why = notes.why_library_is_faster(call)
        elif saved["entrywise"] > WORTH_SAYING * whole:
            why = "ozaki should be faster"
        else:
            is_hard = saved["normwise"] > saved["entrywise"] + WORTH_SAYING * whole
            why = notes.HARD_DATA if is_hard else notes.NATIVE_IS_FASTER
        return Prospect(whole, saved, why)


def _own_profile(settings: Settings) -> Profile | None:
    """Returns the profile of this machine's GPU, if it has one. Asking the driver is quicker than CuPy."""
    with contextlib.suppress(RuntimeError, ImportError, OSError):
        return present_card(settings).profile if settings.device != "cpu" else None
    return None


class _SampledRow:
    """Holds the samples of one row of the ledger. Each stands for the calls up to the next one."""

    def __init__(self, row: Row, samples: Sequence[Sample]) -> None:
        self._call = Call.of(row)
        self._samples = sorted(samples, key=lambda sample: sample.call)
        self._weights = np.maximum(np.diff([*(sample.call for sample in self._samples), row.calls + 1]), 1)
        traits = np.array([rehearsal.traits(sample.factors) for sample in self._samples])
        self._distances = np.linalg.norm(traits[:, None] - traits, axis=-1)
        self._found: dict[int, Difficulty] = {}

    def rehearse_one(self, profile: Profile) -> None:
        """Rehearses the sample that those so far represent worst, unless all are represented already."""
        gaps = self._distances[:, list(self._found)].min(axis=1) if self._found else np.ones(1)
        if gaps.any():
            number = int(np.argmax(self._weights * np.log1p(gaps)))
            self._found[number] = rehearsal.difficulty(self._call, self._samples[number].factors, profile)

    def shares(self) -> _Shares:
        """Returns what has been found. Each other sample adds its weight to the one that is most like it."""
        if not self._found:
            return []
        nearest = self._distances[:, list(self._found)].argmin(axis=1)
        weights = np.bincount(nearest, self._weights, len(self._found))
        return list(zip(weights.tolist(), self._found.values(), strict=True))


def _difficulties(
    rows: Sequence[Row], samples: Sequence[Sample], profile: Profile, deadline: float
) -> dict[int, _Shares]:
    """Rehearses samples until the deadline, and returns what they show of each row, by the row's key.

    The next to be rehearsed is always from the row that has the most time for each of its rehearsals.
    """
    sampled, turns = {}, []
    for row in rows:
        own = [sample for sample in samples if sample.key == row.key]
        if own and estimates.is_taken(Call.of(row), profile, "entrywise"):
            sampled[row.key] = _SampledRow(row, own)
            turns += [(row.seconds / turn, row.key) for turn in range(1, len(own) + 1)]
    for number, (_seconds, key) in enumerate(sorted(turns, reverse=True)):
        if number and time.monotonic() > deadline:
            break
        sampled[key].rehearse_one(profile)
    return {key: shares for key, each in sampled.items() if (shares := each.shares())}


def _typical(rows: Sequence[Row], found: Mapping[int, _Shares]) -> _Shares:
    """Returns the shares of the sampled rows' time that have easy data, and that have hopeless data."""
    easy = hopeless = 0.0
    for row in rows:
        for weight, difficulty in found.get(row.key, ()):
            seconds = row.seconds * weight / row.calls
            if difficulty.slowdown == math.inf:
                hopeless += seconds
            else:
                easy += seconds
    return [(easy, Difficulty()), (hopeless, Difficulty(math.inf))] if hopeless else [(1, Difficulty())]


def _saving_on_card(row: Row, native: float, ours: float | None) -> float:
    """Returns what a row of device calls would save, given the estimated times of one call."""
    if ours is None:
        return 0
    call = Call.of(row)
    is_svd = ROUTINES[call.routine].is_decomposition and call.task_type.name == "gesvd"
    measured = min(row.usual_seconds, native * (MOST_EXCESS_OF_SVD if is_svd else MOST_EXCESS))
    if ours > native:  # Then ozaki's time is mostly that of native products, and errs as the estimate does.
        return row.calls * (native - ours)
    return row.calls * (measured - ours)


def _saving_on_host(row: Row, profile: Profile, ours: float | None) -> float:
    """Returns what a row of host calls would save on a card, where ozaki takes so long for one of them."""
    if row.stays_on_host:
        return 0
    call = Call.of(row)
    routine, whole = ROUTINES[call.routine], estimates.product(call.dtype, call.m, call.n, call.k, call.batch)
    if routine.is_solver:
        moves = call.task.is_faster_on(profile, False) and (routine.adapter or not routine.is_decomposition)
    else:
        moves = dispatch.worth_a_gpu(profile, whole, emulated=False)
    on_card = estimates.library_seconds(call, profile) if ours is None else ours
    copying = dispatch.HOST_CALL_SECONDS + whole.bytes / dispatch.HOST_LINK
    return row.seconds - row.calls * (on_card + copying) if moves else 0
