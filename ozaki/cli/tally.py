"""Writes the closing table of `ozaki run`: what the run has saved or would save, and where its time went."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ozaki.api.arguments import TYPES
from ozaki.cli.forecast import ACCURACIES, WORTH_SAYING, Forecast
from ozaki.cli.table import format_table
from ozaki.hooks.preload import notes
from ozaki.hooks.preload.estimates import Call
from ozaki.hooks.preload.ledger import Account
from ozaki.hooks.preload.routines import ROUTINES
from ozaki.hooks.preload.structs import Outcome, Row
from ozaki.planning.dispatch import HOST_FLOPS

ROWS_SHOWN = 10
# The table mentions a routine that gains nothing, or what `normwise` would save, only if that comes to this
# share of the calls' time.
NOTABLE_SHARE = 0.05
HOST_TRIAL_ORDER = 1024  # The CPU's rate is measured on a product of this order.
_SETTINGS = "the default accuracy", "--accuracy normwise", "--accuracy 32"
# A decomposition is also given the name by which array libraries know it.
_FAMILIAR_NAMES = {"geqrf": "qr", "orgqr": "qr", "gesvd": "svd", "syevd": "eigh"}
_WHY = {
    Outcome.SMALL: "too small to gain",
    Outcome.EMPTY: "there is nothing to multiply",
    Outcome.DECLINED: notes.NATIVE_IS_FASTER,
    Outcome.NOT_UNDERSTOOD: "its arguments are illegal, or ask for what ozaki does not do",
    Outcome.FAILED: "ozaki failed: see the warning above",
}
_NOTHING_CAUGHT = (
    "no matrix product was caught. A BLAS or cuBLAS that is linked statically, or opened by name as Julia "
    "does, is out of reach: link the program to a shared one, or call ozaki's functions. JAX's products are "
    "caught if they are large, in double precision and on one GPU, from JAX 0.7.2 on."
)


@dataclass
class _Line:
    """Sums up rows of the ledger that differ only in why they ran natively. The slowest gives the reason."""

    slowest: Row
    why: str
    calls: int = 0
    seconds: float = 0
    native_seconds: float = 0  # This is the time from which the saving comes.
    saved: float = 0
    native_entries: int = 0


class Tally:
    """Sums up the ledger of a finished run. It prints as the closing table. A dry run has a `forecast`."""

    def __init__(self, account: Account, wall_seconds: float, forecast: Forecast | None = None) -> None:
        self.processes, self.wall_seconds, self.forecast = account.processes, wall_seconds, forecast
        self._rows = rows = account.rows
        self.compile_seconds = sum(row.compile_nanoseconds for row in rows) / 1e9
        self._start_seconds = sum(row.start_nanoseconds for row in rows) / 1e9
        self.saved_seconds = sum(map(_saved, rows)) - self._start_seconds
        # The calls' time is summed over the processes, so it is compared with their summed lifetimes.
        self._run_seconds = max(account.seconds, wall_seconds) if account.processes > 1 else wall_seconds
        self._calls = sum(row.calls for row in rows)
        self._call_seconds = sum(row.seconds for row in rows)
        self._lines = self._merged()

    def by_routine(self) -> dict[str, Counter[str]]:
        """Returns the counts and the seconds of each routine, as the summary file holds them."""
        routines: dict[str, Counter[str]] = defaultdict(Counter)
        for row in sorted(self._rows, key=lambda row: row.name):
            counts = {
                "calls": row.calls,
                "emulated": row.calls if row.outcome > Outcome.NATIVE else 0,
                "empty": row.calls if row.outcome == Outcome.EMPTY else 0,
                "seconds": row.seconds,
            }
            routines[row.name.decode()].update(counts)
        return routines

    def __str__(self) -> str:
        if not self._calls:
            return _NOTHING_CAUGHT
        verdict = self._forecast_lines(self.forecast) if self.forecast else self._verdict_lines()
        return "\n".join(
            [*verdict, *self._without_gain(), self._headline(), self._table(), self._share_of_run()]
        )

    def _merged(self) -> list[_Line]:
        """Returns the lines that the table could show, with the slowest first."""
        lines: dict[object, _Line] = {}
        for row in sorted(self._rows, key=lambda row: -row.seconds):
            prospect = self.forecast.for_this_run(row) if self.forecast else None
            line = lines.setdefault(row.table_key, _Line(row, prospect.why if prospect else _reason(row)))
            line.calls += row.calls
            line.seconds += row.seconds
            line.native_seconds += prospect.native_seconds if prospect else row.seconds
            line.saved += prospect.saved["entrywise"] if prospect else _saved(row)
            line.native_entries += row.native_entries
        return sorted(lines.values(), key=lambda line: -line.seconds)

    def _verdict_lines(self) -> list[str]:
        """Returns the lines that say what the run has saved or lost, and what `normwise` would add."""
        saved, compiling, starting = self.saved_seconds, self.compile_seconds, self._start_seconds
        verdict = f"{'saved' if saved >= 0 else 'lost'} an estimated {abs(saved):.3f} s"
        if starting:
            verdict += f", counting {starting:.3f} s for ozaki's own start"
        if compiling:
            net = saved - compiling
            verdict += f". Compiling took {compiling:.3f} s apart from that, which later runs are spared"
            verdict += f", so this run lost {-net:.3f} s" if net < 0 else ""
        lines = [f"{verdict}."]
        more = sum(row.normwise_saving for row in self._rows) / 1e9
        if more > NOTABLE_SHARE * self._call_seconds:
            lines.append(
                f"--accuracy normwise would save an estimated {more:.3f} s more, if it suits the work."
            )
        return lines

    def _forecast_lines(self, forecast: Forecast) -> list[str]:
        """Returns the lines that say what each accuracy would save."""
        card, native = forecast.profile.name, forecast.native_seconds
        if forecast.is_for_own_card:
            lines = [f"dry run. Estimated saving on this {card}:"]
            whole, name_of_whole = self._run_seconds, "the run"
        elif (moved := sum(forecast.saved_by_moving.values())) > 0:
            lines = [
                f"dry run. Estimated saving if this machine had the {card}: {moved:.3g} s, or "
                f"{moved / self._run_seconds:.0%} of the run, by moving large calls from the CPU to the GPU.",
                f"If the operands were on the card already, the calls would take {native:.3g} s natively, "
                "and ozaki would save:",
            ]
            whole, name_of_whole = native, "that"
        else:
            lines = [
                f"dry run. Estimated saving on the {card}, with the operands already there, "
                f"where the calls would take {native:.3g} s natively:"
            ]
            whole, name_of_whole = native, "that"
        table = []
        for setting, accuracy in zip(_SETTINGS, ACCURACIES, strict=True):
            saved = forecast.saved[accuracy]
            share, gain = (saved / whole, native / (native - saved)) if saved else (0, 1)
            table.append(
                (
                    f"  {setting}",
                    f"{saved:.3f} s",
                    f"{share:.0%} of {name_of_whole},",
                    f"products {gain:.2f}× as fast",
                )
            )
        lines.append(format_table(table, "<>><"))
        if forecast.rehearsed:
            samples = "1 sample" if forecast.rehearsed == 1 else f"{forecast.rehearsed} samples"
            lines.append(f"The default accuracy's saving rests on {samples} of the data.")
        if forecast.is_for_stand_in:
            lines.append(
                'No GPU was found here. For another card, give an option such as --profile "RTX 4090".'
            )
        return [
            *lines,
            "This leaves out up to 1 s for ozaki's start in each process, and a first run's compiling.",
        ]

    def _without_gain(self) -> list[str]:
        """Returns a sentence for each routine that took a notable time in calls that gain nothing."""
        by_name: dict[str, list[_Line]] = defaultdict(list)
        for line in self._lines:
            if line.saved <= WORTH_SAYING * line.native_seconds:
                by_name[_known_as(line.slowest)].append(line)
        totals = Counter({name: sum(line.seconds for line in lines) for name, lines in by_name.items()})
        return [
            f"No gain in {seconds:.3f} s of {name}: {_why_no_gain(by_name[name][0])}."
            for name, seconds in totals.most_common()
            if seconds > NOTABLE_SHARE * self._call_seconds and seconds > WORTH_SAYING * self._run_seconds
        ]

    def _headline(self) -> str:
        """Returns text such as "17 matrix products in 1.097 s, 12 emulated (75.0% of the arithmetic)"."""
        noun = "matrix product" if self._calls == 1 else "matrix products"
        text = f"{self._calls} {noun} in {self._call_seconds:.3f} s"
        if self.forecast:
            return text
        emulated = [row for row in self._rows if row.outcome > Outcome.NATIVE]
        all_multiply_adds = sum(row.multiply_adds for row in self._rows)
        share = sum(row.emulated_multiply_adds for row in emulated) / max(all_multiply_adds, 1)
        return f"{text}, {sum(row.calls for row in emulated)} emulated ({share:.1%} of the arithmetic)"

    def _share_of_run(self) -> str:
        """Returns the sentence that says what share of the run's time the calls took."""
        whose = f"the {self.processes} processes'" if self.processes > 1 else "the run's"
        share = self._call_seconds / self._run_seconds
        summed = ", summed over threads" if share > 1 else ""
        return f"Products took {share:.0%} of {whose} {self._run_seconds:.3f} s{summed}."

    def _table(self) -> str:
        """Returns a line for each of the shapes that took the most time, and one line for all the others."""
        shown = [line for line in self._lines if line.slowest.m or line.slowest.n or line.slowest.k][
            :ROWS_SHOWN
        ]
        saved_title = "would save" if self.forecast else "saved"
        table: list[Sequence[str]] = [
            (saved_title, "seconds", "count", "m×n×k", "type", "ran as", "routine", "why")
        ]
        table += map(_cells, shown)
        if other_calls := self._calls - sum(line.calls for line in shown):
            other_seconds = max(self._call_seconds - sum(line.seconds for line in shown), 0)
            other_saved = sum(line.saved for line in self._lines) - sum(line.saved for line in shown)
            table.append(
                (f"{other_saved:z.3f}", f"{other_seconds:.3f}", str(other_calls), "others", *[""] * 4)
            )
        return format_table(table, ">>><<<<<")


def _saved(row: Row) -> float:
    """Returns the seconds that a row's calls have saved, apart from compiling and ozaki's start."""
    if row.outcome < Outcome.NATIVE or row.inner_work:
        return row.saving_in_passing / 1e9
    native = row.native_nanoseconds / 1e9
    if row.on_host and row.ran_on_gpu:
        return native * HOST_FLOPS / _host_flops() - row.seconds
    if row.outcome == Outcome.NATIVE and (row.on_host or not ROUTINES[Call.of(row).routine].is_solver):
        # The library did the work, as it would have without us.
        return 0 if row.on_host else min(native - row.seconds, 0)
    return native - row.seconds


@functools.cache
def _host_flops() -> float:
    """Measures the rate of NumPy's products, with the cores and the threads that the program had."""
    matrix, times = np.ones((HOST_TRIAL_ORDER, HOST_TRIAL_ORDER)), []
    other, result = matrix.copy(), matrix.copy()
    for _ in range(4):
        began = time.perf_counter()
        np.matmul(matrix, other, out=result)
        times.append(time.perf_counter() - began)
    return 2 * HOST_TRIAL_ORDER**3 / min(times)


def _known_as(row: Row) -> str:
    """Returns a routine's name, as in "dgemm" or "zheevd (eigh)"."""
    call, name = Call.of(row), row.name.decode()
    familiar = ROUTINES[call.routine].is_decomposition and _FAMILIAR_NAMES.get(call.task_type.name)
    return f"{name} ({familiar})" if familiar else name


def _why_no_gain(line: _Line) -> str:
    """Returns why a line's calls gained nothing. The reason of an emulated row does not tell that."""
    row = line.slowest
    if row.outcome > Outcome.NATIVE and not row.inner_work:
        return "native would have been as fast"
    return line.why or _WHY[Outcome.SMALL]


def _cells(line: _Line) -> tuple[str, ...]:
    """Returns a line's cells in the closing table."""
    row = line.slowest
    shape = f"{row.m}×{row.n}×{row.k}"
    if row.batch != 1:
        shape = f"{row.batch} of {shape}"
    if row.rounded:
        shape = f"about {shape}"
    name = row.name.decode()
    method = Outcome(max(row.outcome, Outcome.NATIVE)).name.lower()
    ran_as = f"{method} on {'cuda' if row.ran_on_gpu else 'cpu'}"
    why = f"{line.why}; native entries in all: {line.native_entries}" if line.native_entries else line.why
    return (
        f"{line.saved:z.3f}",
        f"{line.seconds:.3f}",
        str(line.calls),
        shape,
        str(TYPES[name[0]]),
        ran_as,
        name,
        why,
    )


def _reason(row: Row) -> str:
    """Returns why a row's calls ran as they did."""
    reason = row.why.decode(errors="ignore") or _WHY.get(Outcome(row.outcome), "")
    return f"passed on, but for products inside it{reason and ': '}{reason}" if row.inner_work else reason
