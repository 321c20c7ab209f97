"""What a run says that it has saved, and what a dry run samples and forecasts."""

import math
import os
import re
import sys

import numpy as np
import pytest

import ozaki
from ozaki.cli.forecast import Forecast
from ozaki.cli.tally import Tally
from ozaki.core.cards import PROFILES
from ozaki.core.settings import Settings
from ozaki.cuda import binaries
from ozaki.cuda.compiler import cache_directory
from ozaki.hooks.preload import estimates, ledger, library, notes, rehearsal
from ozaki.hooks.preload.ledger import Account, Sample
from ozaki.hooks.preload.routines import ROUTINES
from ozaki.hooks.preload.structs import SAMPLE_COLUMNS, SAMPLE_ROWS, SAMPLES, Outcome, Request, Row

H100 = PROFILES["H100"]
SECOND = 10**9


def row_of(name, routine, order, work, calls=1, **fields):
    kind = {"name": name.encode(), "routine": list(ROUTINES).index(routine), "type": "sdcz".index(name[0])}
    sizes = {"m": order, "n": order, "k": order, "batch": 1, "work": int(calls * work * order**3)}
    return Row(**kind, **sizes, calls=calls, ran_on_gpu=True, **fields)


def sampled_rows(decay):
    """Returns rows that fall by so many decades over their whole length, each from a peak of its own."""
    random = np.random.default_rng(0)
    peaks = random.integers(0, SAMPLE_COLUMNS, (2, SAMPLE_ROWS, 1))
    values = random.standard_normal((2, SAMPLE_ROWS, 2 * SAMPLE_COLUMNS)).view(complex)
    return values * 10.0 ** (-decay * abs(np.arange(SAMPLE_COLUMNS) - peaks) / SAMPLE_COLUMNS)


def test_the_verdict_comes_first_and_keeps_compiling_apart():
    spent = {"first_nanoseconds": 9 * SECOND, "compile_nanoseconds": 6 * SECOND, "start_nanoseconds": SECOND}
    emulated = row_of(
        "zgemm", "gemm", 8192, 4, outcome=Outcome.OZAKI2, native_nanoseconds=7 * SECOND, **spent
    )
    passed_on = row_of("zheevd", "syevd", 8000, 9, outcome=Outcome.DECLINED, why=b"it is faster")
    passed_on.first_nanoseconds, passed_on.saving_in_passing = 5 * SECOND, -SECOND // 4
    tally = Tally(Account([emulated, passed_on], 1, 15), 15)
    assert (tally.saved_seconds, tally.compile_seconds) == (7 - 2 - 1 - 0.25, 6)
    verdict, without_gain, *_ = str(tally).splitlines()
    assert re.match(r"saved an estimated 3.750 s.* 1.000 s .*Compiling took 6.000 s.*lost 2.250 s", verdict)
    assert without_gain == "No gain in 5.000 s of zheevd (eigh): it is faster."
    assert re.search(r"5.000 +2.000 +1 +8192×8192×8192", str(tally))


def test_emulating_on_the_cpu_is_called_a_loss(runner):
    path = runner.script("import numpy as np; np.random.rand(200, 200) @ np.random.rand(200, 200)")
    done = runner.run("--accuracy", "exact", "--device", "cpu", path)
    assert done.errors.startswith("\nozaki: lost an estimated") and "ozaki's own start" in done.errors
    assert done.summary["saved_seconds"] < 0 == done.summary["compile_seconds"]
    assert "forecast" not in done.summary


def test_a_wait_for_the_compiler_is_charged_once(monkeypatch):
    monkeypatch.setattr(notes, "_charged_seconds", 1.0)
    monkeypatch.setattr(binaries, "seconds_waited", lambda: 3.0)
    first, second = Request(), Request()
    notes.note_compiling(first)
    notes.note_compiling(second)
    assert (first.compile_nanoseconds, second.compile_nanoseconds) == (2 * SECOND, 0)


def test_the_engines_reasons_are_cut_to_a_few_words():
    small, decaying = np.ones((8, 8)), np.tile(sampled_rows(65)[0], (8, 1))
    assert notes.in_few_words(ozaki.explain(small, small, profile="H100").reason) == notes.NATIVE_IS_FASTER
    report = ozaki.explain(decaying, decaying.T, profile="H100", method="ozaki2", max_bits=20)
    assert notes.in_few_words(report.reason) == notes.HARD_DATA


@pytest.mark.parametrize(("decays", "share"), [([0], 1), ([65], 0), ([0, 65], 0.25)])
def test_the_forecast_for_the_default_accuracy_follows_the_samples(decays, share):
    product = row_of(
        "zgemm", "gemm", 8000, 4, calls=4, key=1, outcome=Outcome.DRY_RUN, later_nanoseconds=SECOND
    )
    eigh = row_of("zheevd", "syevd", 8000, 9, key=2, outcome=Outcome.DRY_RUN, later_nanoseconds=SECOND)
    samples = [Sample(1, call, sampled_rows(decay)) for call, decay in enumerate(decays, 1)]
    account = Account([product, eigh], 1, 2, samples)
    forecast = Forecast(account, Settings(profile=H100), wall_seconds=math.inf)
    assert forecast.saved["entrywise"] / forecast.saved["normwise"] == pytest.approx(share, abs=0.07)
    assert forecast.saved[32] > forecast.saved["normwise"] > 0
    text = str(Tally(account, 2, forecast))
    assert "of zheevd (eigh)" in text and (notes.HARD_DATA in text) == (share == 0)


def test_a_forecast_for_a_program_on_the_cpu_starts_with_what_moving_its_calls_would_save():
    fields = {"key": 1, "outcome": Outcome.DRY_RUN, "first_nanoseconds": 100 * SECOND, "on_host": True}
    account = Account([row_of("zheevd", "syevd", 8000, 9, **fields)], 1, 200)
    text = str(Tally(account, 200, Forecast(account, Settings(profile=H100), wall_seconds=200)))
    assert re.match(r"dry run. Estimated saving .*H100: 9\d.\d s, or 49% of the run, by moving", text)
    assert "No gain" not in text and re.search(rf"9\d.\d+ +100.000 .* {notes.GPU_IS_FASTER}", text)


@pytest.mark.parametrize("has_card", [False, True])
def test_a_forecast_does_not_move_the_calls_that_a_real_run_leaves_on_the_cpu(has_card, monkeypatch):
    monkeypatch.setattr("ozaki.cli.forecast._own_profile", lambda settings: H100 if has_card else None)
    fields = {"key": 1, "outcome": Outcome.DRY_RUN, "first_nanoseconds": 100 * SECOND, "on_host": True}
    account = Account([row_of("zgemm", "gemm", 8000, 4, stays_on_host=True, **fields)], 1, 200)
    forecast = Forecast(account, Settings(), wall_seconds=200)
    text = str(Tally(account, 200, forecast))
    assert "by moving" not in text and f"No gain in 100.000 s of zgemm: {notes.STAYS_ON_HOST}" in text
    assert (forecast.saved["entrywise"] == 0) == has_card


def test_a_routine_with_no_fitted_costs_is_still_priced(monkeypatch):
    for table in estimates._LIBRARY_COSTS, estimates._OUR_COSTS:
        monkeypatch.delitem(table, "potrf")
    call = estimates.Call("potrf", np.dtype(complex), 16384, 16384, 16384, 1, 4 * 16384**3 / 6)
    ours = estimates.our_seconds(call, H100, "entrywise", estimates.Difficulty())
    assert 0 < ours < estimates.library_seconds(call, H100) < 1


def test_hard_data_is_slower_than_easy_data_with_the_same_blocks_of_zeros():
    call = estimates.Call("gemm", np.dtype(complex), 8000, 8000, 8000, 1, 4 * 8000**3)
    is_kept = np.arange(SAMPLE_COLUMNS) < SAMPLE_COLUMNS // 3
    easy, hard = (rehearsal.difficulty(call, sampled_rows(decay) * is_kept, H100) for decay in (0, 30))
    assert easy.fill == hard.fill < 0.5
    assert 1 <= easy.slowdown < 1.1 < hard.slowdown < 2


def test_samples_that_are_alike_share_one_rehearsal():
    product = row_of(
        "zgemm", "gemm", 8000, 4, calls=30, key=1, outcome=Outcome.DRY_RUN, later_nanoseconds=SECOND
    )
    samples = [Sample(1, call, sampled_rows(65 if call % 3 else 0)) for call in range(1, 31)]
    forecast = Forecast(Account([product], 1, 2, samples), Settings(profile=H100), wall_seconds=math.inf)
    assert forecast.rehearsed == 2
    assert forecast.saved["entrywise"] / forecast.saved["normwise"] == pytest.approx(1 / 3, abs=0.07)


@pytest.mark.parametrize(
    ("routine", "dtype", "order", "work", "milliseconds"),
    [
        ("getrf", float, 1024, 1 / 3, 2.4),
        ("getrf", complex, 4096, 4 / 3, 18.9),
        ("potrf", float, 2048, 1 / 6, 0.89),
        ("trsm", complex, 4096, 2, 8.4),
        ("geqrf", float, 4096, 2 / 3, 25.5),
        ("syevd", complex, 8192, 28 / 3, 1194),
        ("gesvd", float, 4096, 5, 1826),
    ],
)
def test_a_librarys_estimate_is_near_what_an_h100_took(routine, dtype, order, work, milliseconds):
    call = estimates.Call(routine, np.dtype(dtype), order, order, order, 1, work * order**3)
    assert 1e3 * estimates.library_seconds(call, H100) == pytest.approx(milliseconds, rel=0.25)


def dry_account(runner, source):
    """Runs a script dry, and returns its ledger's account."""
    file, variable = ledger.create(with_samples=True)
    variables = library.prepended(
        library.loader_variables(library.built(cache_directory())), runner.environment
    )
    path = runner.script(source)
    done = runner.plain(sys.executable, path, **variables, OZAKI_LEDGER=variable, OZAKI_DRY_RUN="1")
    assert done.returncode == 0, done.errors
    account = ledger.read(file)
    os.close(file)
    return account


def test_a_sample_has_rows_of_both_factors_that_line_up_along_k(runner):
    account = dry_account(
        runner,
        """
        import numpy as np
        from scipy.linalg import blas

        # An entry's real part is its place along k, and its imaginary part tells its factor.
        def factor(rows, k, label):
            return np.asfortranarray(np.arange(k) + np.full((rows, 1), label * 1j))

        a, b = factor(60, 5000, 1), factor(70, 5000, 2)
        a @ b.T
        blas.zgemm(1, a[1:].T.copy("F"), b.T.copy("F"), trans_a=2)
        blas.zherk(1, factor(100, 5000, 1))
        for side, lower, trans in np.ndindex(2, 2, 2):
            square, other = factor(201, 201, 1), factor(900 + 4 * side + 2 * lower + trans, 201, 2)
            square = square.T if side != trans else square
            stored = np.tri(201, dtype=bool) if lower else np.tri(201, dtype=bool).T
            square = np.where(stored, square, np.nan)
            blas.ztrmm(1, square, other if side else other.T, side, lower, trans)
            if not trans:
                blas.zsymm(1, square, other if side else other.T, side=side, lower=lower)
        """,
    )
    names = {row.key: row.name.decode() for row in account.rows}
    assert sorted(names[sample.key] for sample in account.samples) == sorted(
        ["zgemm"] * 2 + ["zherk"] + ["ztrmm"] * 8 + ["zsymm"] * 4
    )
    for key, _, (left, right) in account.samples:
        places = left[0].real
        assert (left.real == places).all() and (left.imag == 1).all()
        assert np.ptp(places) > (4990 if names[key] in ("zgemm", "zherk") else 98)
        if names[key] != "ztrmm":  # Its second factor has been overwritten.
            assert (right.real == places).all() and (right.imag == 1 + (names[key] != "zherk")).all()


def test_a_sample_tells_blocks_of_zeros_from_scattered_ones(runner):
    account = dry_account(
        runner,
        """
        import numpy as np

        i, j = np.ogrid[:2048, :2048]
        scattered = np.random.default_rng(0).random((2048, 2048)) < 0.002
        for width, kept in enumerate([scattered, i >= j, (i ^ j) // 256 % 4 == 1], 20):
            kept.astype("f") @ np.ones((2048, width), "f")
        """,
    )
    fills = [rehearsal._fill(sample.factors, 2048) for sample in account.samples]
    assert fills == pytest.approx([1, 9 / 16, 1 / 4], abs=0.15)


def test_a_repeated_call_is_sampled_less_and_less_often(runner):
    source = "import numpy as np\na, b = np.ones((2, 410, 410), 'f')\nfor _ in range(150): a @ b"
    calls = [sample.call for sample in dry_account(runner, source).samples]
    assert calls[:30] == [*range(1, 31)] and calls[-1] > 120 and len(calls) < SAMPLES / 2
