"""Writes the closing table of `ozaki run`: the time that the products took, and what might be saved."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ozaki.api.arguments import TYPES
from ozaki.cli.table import format_table
from ozaki.core.profile import Profile
from ozaki.core.settings import Accuracy, Settings
from ozaki.cuda import availability
from ozaki.hooks.preload import estimates
from ozaki.hooks.preload.ledger import Account
from ozaki.hooks.preload.structs import Outcome, Row
from ozaki.planning.dispatch import H200

ROWS_SHOWN = 10
ROWS_PRICED = 1000  # A dry run estimates the saving for only so many of the slowest rows.
WORTH_SAYING = 0.05  # `normwise` is suggested if it would save more than this share of the products' time.
_FORECASTS: dict[str, Accuracy] = {
    "the default accuracy": "entrywise",
    "--accuracy normwise": "normwise",
    "--accuracy 32": 32,
}
_WHY = {
    Outcome.SMALL: "too small to gain",
    Outcome.EMPTY: "there is nothing to multiply",
    Outcome.DECLINED: "native should be faster",
    Outcome.NOT_UNDERSTOOD: "its arguments are illegal, or ask for what ozaki does not do",
    Outcome.FAILED: "ozaki failed: see the warning above",
}
_NOTHING_CAUGHT = (
    "no matrix product was caught. A BLAS or cuBLAS that is linked statically, or opened by name as JAX and "
    "Julia do, is out of reach: link the program to a shared one, or call ozaki's functions."
)


class Tally:
    """Sums up the ledger of a finished run. It prints as the closing table."""

    def __init__(self, account: Account, wall_seconds: float) -> None:
        self.processes = account.processes
        self.wall_seconds = wall_seconds
        self._ledger_rows = account.rows
        # The products' time is summed over the processes, so it is compared with their summed lifetimes.
        self._run_seconds = max(account.seconds, wall_seconds) if account.processes > 1 else wall_seconds
        self._rows = _merged(account.rows)
        self._calls = sum(row.calls for row in self._rows)
        self._product_seconds = _total_seconds(self._rows)

    def by_routine(self) -> dict[str, Counter[str]]:
        """Returns the counts and the seconds of each routine, as the summary file holds them."""
        routines: dict[str, Counter[str]] = defaultdict(Counter)
        for row in sorted(self._ledger_rows, key=lambda row: row.routine):
            counts = {
                "calls": row.calls,
                "emulated": row.calls if row.outcome > Outcome.NATIVE else 0,
                "empty": row.calls if row.outcome == Outcome.EMPTY else 0,
                "seconds": _total_seconds([row]),
            }
            routines[row.routine.decode()].update(counts)
        return routines

    def __str__(self) -> str:
        if not self._calls:
            return _NOTHING_CAUGHT
        emulated = [row for row in self._rows if row.outcome > Outcome.NATIVE]
        emulated_calls = sum(row.calls for row in emulated)
        all_multiply_adds = sum(row.multiply_adds for row in self._rows)
        share = sum(row.emulated_multiply_adds for row in emulated) / max(all_multiply_adds, 1)
        lines = [
            f"{self._headline()}, {emulated_calls} emulated ({share:.1%} of the arithmetic)",
            self._table(with_reasons=True),
            self._share_of_run(),
        ]
        saving = sum(row.normwise_saving for row in self._rows) / 1e9
        if saving > WORTH_SAYING * self._product_seconds:
            lines.append(
                f"--accuracy normwise would save an estimated {saving:.3f} s more, if it suits the work."
            )
        return "\n".join(lines)

    def forecast(self, settings: Settings) -> str:
        """Returns the closing table of a dry run, with the estimated saving at each accuracy."""
        if not self._calls:
            return _NOTHING_CAUGHT
        lines = [f"dry run: {self._headline()}", self._table(with_reasons=False), self._share_of_run()]
        if settings.profile:
            lines += self._forecast_for_other_card(settings.profile)
        elif own_profile := availability.profile_for(settings):
            lines += self._forecast_for_own_card(own_profile)
        else:
            lines.append(
                f"There is no GPU here, so this is for an {H200.name}; --profile names another card."
            )
            lines += self._forecast_for_other_card(H200)
        return "\n".join(lines)

    def _forecast_for_own_card(self, profile: Profile) -> list[str]:
        """Returns the lines that say how much of the measured time this machine's GPU would save."""
        rows = self._rows[:ROWS_PRICED]
        saved = [sum(estimates.saving(row, profile, each) for row in rows) for each in _FORECASTS.values()]
        table = _savings_table(saved, self._product_seconds, self._run_seconds, "the run")
        return [f"Estimated saving on this {profile.name}:", table]

    def _forecast_for_other_card(self, profile: Profile) -> list[str]:
        """Returns the lines that say what emulation would save over native products on a card not in use."""
        rows = self._rows[:ROWS_PRICED]

        def total_seconds(accuracy: Accuracy) -> tuple[float, float]:
            """Returns the estimated seconds of all the rows on the card, natively and with ozaki."""
            times = [estimates.on_card(row, profile, accuracy) for row in rows]
            return sum(native for native, _ in times), sum(ours for _, ours in times)

        native, _ = total_seconds("entrywise")
        saved = [native - ours for _, ours in map(total_seconds, _FORECASTS.values())]
        lines = [
            f"On the {profile.name} they would take an estimated {native:.3g} s natively.",
            "Estimated saving over that, with the operands already on the card:",
            _savings_table(saved, native, native, "that"),
        ]
        if moved := sum(estimates.saving(row, profile, "entrywise") for row in rows if not row.ran_on_gpu):
            lines.append(f"Copies included, this run would save {moved:.3g} s, most of it by the GPU alone.")
        return lines

    def _headline(self) -> str:
        """Returns text such as "17 matrix products in 1.097 s"."""
        noun = "matrix product" if self._calls == 1 else "matrix products"
        return f"{self._calls} {noun} in {self._product_seconds:.3f} s"

    def _share_of_run(self) -> str:
        """Returns the sentence that says what share of the run's time the products took."""
        whose = f"the {self.processes} processes'" if self.processes > 1 else "the run's"
        share = self._product_seconds / self._run_seconds
        summed = ", summed over threads" if share > 1 else ""
        return f"Products took {share:.0%} of {whose} {self._run_seconds:.3f} s{summed}."

    def _table(self, with_reasons: bool) -> str:
        """Returns a line for each of the shapes that took the most time, and one line for all the others."""
        shown = [row for row in self._rows if row.m or row.n or row.k][:ROWS_SHOWN]
        titles = "seconds", "count", "m×n×k", "type", "ran as", "routine", "why" if with_reasons else ""
        lines: list[Sequence[str]] = [titles]
        lines += [(*_cells(row), _reason(row) if with_reasons else "") for row in shown]
        if other_calls := self._calls - sum(row.calls for row in shown):
            other_seconds = max(self._product_seconds - _total_seconds(shown), 0)
            lines.append((f"{other_seconds:.3f}", str(other_calls), "others", "", "", "", ""))
        return format_table(lines, ">><<<<<")


def _merged(rows: Sequence[Row]) -> list[Row]:
    """Returns one row for each line that the table could show, with the slowest first.

    Rows that differ only in why they ran natively are added up, and keep the reason of the slowest.
    """
    merged: dict[object, Row] = {}
    for row in sorted(rows, key=lambda row: -row.nanoseconds):
        if row.table_key in merged:
            merged[row.table_key].add(row)
        else:
            merged[row.table_key] = Row.from_buffer_copy(row)
    return sorted(merged.values(), key=lambda row: -row.nanoseconds)


def _total_seconds(rows: Sequence[Row]) -> float:
    """Returns the time that the calls in these rows of the ledger took."""
    return sum(row.nanoseconds for row in rows) / 1e9


def _savings_table(saved: Sequence[float], product_seconds: float, whole: float, name_of_whole: str) -> str:
    """Returns a table of the seconds `saved` at each accuracy, also given as shares of `whole` seconds."""
    rows = []
    for setting, seconds in zip(_FORECASTS, saved, strict=True):
        share = seconds / whole if seconds else 0
        gain = product_seconds / (product_seconds - seconds) if seconds else 1
        rows.append(
            (
                f"  {setting}",
                f"{seconds:.3g} s",
                f"{share:.0%} of {name_of_whole},",
                f"products {gain:.2f}× as fast",
            )
        )
    caveat = "The default gains less on data that decays, as in most chemistry. The others hold for any data."
    return f"{format_table(rows, '<>><')}\n{caveat}"


def _cells(row: Row) -> tuple[str, ...]:
    """Returns a row's cells in the closing table, from "seconds" to "routine"."""
    shape = f"{row.m}×{row.n}×{row.k}"
    if row.batch != 1:
        shape = f"{row.batch} of {shape}"
    if row.rounded:
        shape = f"about {shape}"
    routine = row.routine.decode()
    dtype = TYPES[routine[0]]
    method = Outcome(max(row.outcome, Outcome.NATIVE)).name.lower()
    device = "cuda" if row.ran_on_gpu else "cpu"
    return f"{_total_seconds([row]):.3f}", str(row.calls), shape, str(dtype), f"{method} on {device}", routine


def _reason(row: Row) -> str:
    """Returns a row's cell in the column "why"."""
    reason = row.why.decode(errors="ignore") or _WHY.get(Outcome(row.outcome), "")
    if row.inner_work:
        reason = f"passed on, but for products inside it{reason and ': '}{reason}"
    return f"{reason}; native entries in all: {row.native_entries}" if row.native_entries else reason
