"""The decompositions' benchmarks at tiny sizes."""

import numpy as np
import pytest

import ozaki
from benchmarks import tables
from benchmarks.case import Settings
from benchmarks.suites import decompositions
from validation import cusolver, frobenius, spectra
from validation.device import cpu, gpu

CASES = {case.name: case for case in decompositions.cases(Settings(seconds=0, shrink=256))}


def measured(name, where):
    row = {"suite": "decompositions", "name": name, "goal": CASES[name].goal}
    for piece in CASES[name].measure(where):
        row |= piece
    return row


@pytest.mark.parametrize("name", CASES)
def test_every_row_is_measured_and_checked(name, device):
    if device == "cuda" and name.startswith("expm"):
        pytest.importorskip("torch")
    row = measured(name, gpu() if device == "cuda" else cpu())
    assert row["seconds"] > 0 and tables.line(row).endswith("| ok |"), row
    assert name.startswith("polar") or row["native_error"] < 1e-13


def test_an_emulated_row_is_also_timed_with_native_products(device):
    with ozaki.options(method="ozaki2"):
        row = measured("QR 8192, real", gpu() if device == "cuda" else cpu())
    assert row["emulated"] > 0 and row["unemulated_seconds"] > 0 and row["unemulated_error"] < 1e-13


def test_products_are_native_only_inside_the_block():
    a = np.random.default_rng(0).standard_normal((16, 16))
    with ozaki.record() as log, ozaki.options(method="ozaki2", device="cpu"):
        ozaki.matmul(a, a)
        with decompositions.native_products():
            ozaki.matmul(a, a)
        ozaki.matmul(a, a)
    assert [report.method for report in log] == ["ozaki2", "native", "ozaki2"]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("qr", "QR 8192"),
        ("svd", "SVD 4096"),
        ("polar", "polar 8192"),
        ("eigh", "eigh 8192"),
        ("spectral_projector", "projector 8192"),
        ("expm", "expm 8192"),
    ],
)
@pytest.mark.parametrize("factor", [1 + 1e-10, np.nan])
def test_a_few_wrong_digits_fail_the_row(function, name, factor, monkeypatch):
    honest = getattr(ozaki.linalg, function)

    def spoiled(*arguments, **options):
        result = honest(*arguments, **options)
        (result[1] if isinstance(result, tuple) else result)[0] *= factor
        return result

    monkeypatch.setattr(ozaki.linalg, function, spoiled)
    assert "over the limit" in measured(f"{name}, complex", cpu())["failure"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_cusolver_is_called_rightly(dtype):
    where = gpu()
    library, a = cusolver.Cusolver(cusolver.installed(), where), spectra.gaussian(where.rng, 70, 50, dtype)
    assert frobenius.of_svd(a, *library.gesvdp(a)) < 1e-13
    r = where.xp.triu(library.geqrf(a)[0][:50])
    assert frobenius.distance(abs(r), abs(where.xp.linalg.qr(a)[1])) < 1e-13
    hermitian = spectra.hermitian_part(a[:50])
    assert frobenius.of_eigh(hermitian, *library.syevd(hermitian)) < 1e-13
