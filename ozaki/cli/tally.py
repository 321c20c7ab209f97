"""What a run's products took, and what they might: the closing table of `ozaki run`."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ozaki.cli.table import format_table
from ozaki.core.settings import Accuracy, Settings
from ozaki.cuda import availability
from ozaki.hooks.preload import estimates
from ozaki.hooks.preload.ledger import Account
from ozaki.hooks.preload.structs import Outcome, Row
from ozaki.planning.dispatch import H200

ROWS_SHOWN = 10
ROWS_PRICED = 1000  # the slowest
WORTH_SAYING = 0.05  # of the products' time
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
_NOTHING = (
    "no matrix product was caught. A BLAS or cuBLAS that is linked statically, or opened by name as JAX and "
    "Julia do, is out of reach: link the program to a shared one, or call ozaki's functions."
)


class Tally:
    def __init__(self, account: Account, wall_seconds: float) -> None:
        self.processes, self.wall_seconds = account.processes, wall_seconds
        self._counted = account.rows
        self._lived = max(account.seconds, wall_seconds) if account.processes > 1 else wall_seconds
        merged: dict[object, Row] = {}
        for row in sorted(account.rows, key=lambda row: -row.nanoseconds):
            if row.kind in merged:
                merged[row.kind].add(row)
            else:
                merged[row.kind] = Row.from_buffer_copy(row)
        self._rows = sorted(merged.values(), key=lambda row: -row.nanoseconds)
        self._calls, self._seconds = sum(row.calls for row in self._rows), _seconds(self._rows)

    def by_routine(self) -> dict[str, Counter[str]]:
        routines: dict[str, Counter[str]] = defaultdict(Counter)
        for row in sorted(self._counted, key=lambda row: row.routine):
            emulated, empty = row.outcome > Outcome.NATIVE, row.outcome == Outcome.EMPTY
            counts = {"calls": row.calls, "emulated": row.calls * emulated, "empty": row.calls * empty}
            routines[row.routine.decode()].update(counts | {"seconds": _seconds([row])})
        return routines

    def __str__(self) -> str:
        if not self._calls:
            return _NOTHING
        emulated = [row for row in self._rows if row.outcome > Outcome.NATIVE]
        share = sum(row.multiply_adds for row in emulated) / max(
            sum(row.multiply_adds for row in self._rows), 1
        )
        lines = [
            f"{self._count()}, {sum(row.calls for row in emulated)} emulated ({share:.1%} of the arithmetic)",
            self._table("why", [_why(row) for row in self._shown()]),
            self._share_of_run(),
        ]
        if (saving := sum(row.normwise_saving for row in self._rows) / 1e9) > WORTH_SAYING * self._seconds:
            lines.append(
                f"--accuracy normwise would save an estimated {saving:.3f} s more, if it suits the work."
            )
        return "\n".join(lines)

    def forecast(self, settings: Settings) -> str:
        """The table of a dry run."""
        if not self._calls:
            return _NOTHING
        rows, own = self._rows[:ROWS_PRICED], None if settings.profile else availability.profile_for(settings)
        lines = [f"dry run: {self._count()}", self._table("", [""] * ROWS_SHOWN), self._share_of_run()]
        if own:
            lines.append(f"Estimated saving on this {own.name}:")
            saved = [sum(estimates.saving(row, own, each) for row in rows) for each in _FORECASTS.values()]
            return "\n".join([*lines, _savings(saved, self._seconds, self._lived, "the run")])
        if not (profile := settings.profile):
            lines.append(
                f"There is no GPU here, so this is for an {H200.name}; --profile names another card."
            )
            profile = H200

        def total(accuracy: Accuracy, part: int) -> float:
            return sum(estimates.on_card(row, profile, accuracy)[part] for row in rows)

        native = total("entrywise", 0)
        lines.append(f"On the {profile.name} they would take an estimated {native:.3g} s natively.")
        lines.append("Estimated saving over that, with the operands already on the card:")
        saved = [native - total(each, 1) for each in _FORECASTS.values()]
        lines.append(_savings(saved, native, native, "that"))
        if moved := sum(estimates.saving(row, profile, "entrywise") for row in rows if not row.ran_on_gpu):
            lines.append(f"Copies included, this run would save {moved:.3g} s, most of it by the GPU alone.")
        return "\n".join(lines)

    def _count(self) -> str:
        return f"{self._calls} matrix product{'s' * (self._calls != 1)} in {self._seconds:.3f} s"

    def _share_of_run(self) -> str:
        whose = f"the {self.processes} processes'" if self.processes > 1 else "the run's"
        share = self._seconds / self._lived
        summed = ", summed over threads" * (share > 1)
        return f"Products took {share:.0%} of {whose} {self._lived:.3f} s{summed}."

    def _shown(self) -> list[Row]:
        return [row for row in self._rows if row.m or row.n or row.k][:ROWS_SHOWN]

    def _table(self, title: str, remarks: Sequence[str]) -> str:
        shown = self._shown()
        lines: list[Sequence[str]] = [("seconds", "count", "m×n×k", "type", "ran as", "routine", title)]
        lines += [(*_cells(row), remark) for row, remark in zip(shown, remarks, strict=False)]
        if others := self._calls - sum(row.calls for row in shown):
            lines.append(
                (f"{max(self._seconds - _seconds(shown), 0):.3f}", str(others), "others", "", "", "", "")
            )
        return format_table(lines, ">><<<<<")


def _seconds(rows: Sequence[Row]) -> float:
    return sum(row.nanoseconds for row in rows) / 1e9


def _savings(saved: Sequence[float], products: float, whole: float, name: str) -> str:
    rows = []
    for setting, seconds in zip(_FORECASTS, saved, strict=True):
        share, gain = (seconds / whole, products / (products - seconds)) if seconds else (0, 1)
        rows.append(
            (f"  {setting}", f"{seconds:.3g} s", f"{share:.0%} of {name},", f"products {gain:.2f}× as fast")
        )
    caveat = "The default gains less on data that decays, as in most chemistry. The others hold for any data."
    return f"{format_table(rows, '<>><')}\n{caveat}"


def _cells(row: Row) -> tuple[str, ...]:
    shape = "about " * row.rounded + f"{row.batch} of " * (row.batch != 1) + f"{row.m}×{row.n}×{row.k}"
    routine, method = row.routine.decode(), Outcome(max(row.outcome, Outcome.NATIVE)).name.lower()
    ran = f"{method} on {'cuda' if row.ran_on_gpu else 'cpu'}"
    return f"{_seconds([row]):.3f}", str(row.calls), shape, str(estimates.TYPES[routine[0]]), ran, routine


def _why(row: Row) -> str:
    why = row.why.decode(errors="ignore") or _WHY.get(Outcome(row.outcome), "")
    return why + f"; native entries in all: {row.native_entries}" * bool(row.native_entries)
