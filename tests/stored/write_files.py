"""Has a release of ozaki write the files that the tests here open. README.md says how to run it."""

import dataclasses
import importlib
import json
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import ozaki

FOLDER = Path(__file__).parent / ozaki.__version__
SUMMARIZED_PROGRAM = """
import numpy as np, scipy.linalg.blas
a = np.arange(12.0).reshape(3, 4)
a @ np.ones((4, 2)), np.ones((2, 3)) @ a, (1j * a) @ np.ones((4, 2), complex)
scipy.linalg.blas.dgemm(1.0, np.ones((2, 2)), np.ones((2, 0)))
"""
rng = np.random.default_rng(0)


def random(shape, dtype="float64"):
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-8, 8, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def write_json(name, content):
    (FOLDER / name).write_text(json.dumps(content, indent=1) + "\n")


def write_reports():
    """Pickles reports, and lists the fields and the printed line of each in reports.json."""
    with ozaki.options(device="cpu"), ozaki.record() as log:
        ozaki.matmul(random((3, 5)), random((5, 4)), method="native")
        ozaki.matmul(random((3, 5)), random((5, 4)), method="ozaki2")
        ozaki.matmul(random((2, 3, 5), complex), random((2, 5, 4), complex), method="ozaki1", accuracy=40)
    reports = dict(zip(("native", "emulated", "complex-batch"), log, strict=True))
    if ozaki.__version__ != "0.1.0":
        reports["planned"] = ozaki.explain(*rng.standard_normal((2, 640, 640)), profile="RTX 4090")
    listing = {}
    for name, report in reports.items():
        (FOLDER / f"report-{name}.pickle").write_bytes(pickle.dumps(report))
        fields = dataclasses.asdict(report) | {"dtype": report.dtype.name}
        listing[name] = {"fields": fields, "line": str(report)}
    write_json("reports.json", listing)


def write_profile():
    """Runs `ozaki calibrate` with made-up measurements in place of a card."""
    from ozaki.cli import main
    from ozaki.core.cards import PROFILES
    from ozaki.core.profile import Profile
    from ozaki.planning.dispatch import Card

    card = Card(0, "NVIDIA H100 PCIe", (9, 0), 85_028_372_480, PROFILES["H100"], "multiply_hopper", 114)
    rates = Profile(card.name, card.multiprocessors, card.memory, 1.8127e12, 41.37e12, 38.94e12, ())
    rates = rates.with_stages(wgmma=1093.4e12, mma=655.8e12, cublas=987.1e12)
    calibrate = importlib.import_module("ozaki.cli.calibrate")
    with (
        mock.patch("ozaki.cuda.availability.card", return_value=card),
        mock.patch.object(calibrate, "description", return_value=card.name),
        mock.patch.object(calibrate, "measured", return_value=rates),
    ):
        assert main(["calibrate", "--device", "cuda:0", str(FOLDER / "profile.json")]) == 0


def write_prepared_operands():
    """Pickles prepared operands. Their options go to prepared.json, and their products to prepared.npz."""
    import pandas
    import torch

    emulated = {"method": "ozaki2", "device": "cpu"}
    every_option = {"accuracy": 40, "method": "ozaki1", "fallback": "raise", "max_bits": 80, "device": "cpu"}
    rows, columns = pandas.Index([*"xyz"], dtype=object), pandas.Index([*"abcde"], dtype=object)
    cases = {
        "left-real": (random((3, 5)), "left", emulated),
        "right-real": (np.asfortranarray(random((5, 3))), "right", {}),
        "left-complex": (random((2, 3, 5), complex), "left", {"accuracy": "exact"}),
        "right-complex": (random((5, 3), "complex64"), "right", emulated),
        "vector": (random((5,), "float32"), "left", emulated),
        "integers": (rng.integers(-99, 99, (3, 5)), "left", {}),
        "options": (random((3, 5)), "left", every_option),
        "named-profile": (random((3, 5)), "left", emulated | {"profile": "RTX 4090"}),
        "file-profile": (random((5, 3)), "right", emulated | {"profile": FOLDER / "profile.json"}),
        "torch": (torch.from_numpy(random((3, 5))), "left", emulated),
        "pandas": (pandas.DataFrame(random((3, 5)), rows, columns), "left", emulated),
    }
    listing, arrays = {}, {}
    for name, (values, side, options) in cases.items():
        prepared = ozaki.prepare(values, side, **options)
        (FOLDER / f"prepared-{name}.pickle").write_bytes(pickle.dumps(prepared))
        settings = prepared._settings._asdict()
        settings["profile"] = settings["profile"] and settings["profile"]._asdict()
        listing[name] = {"side": side, "options": settings}
        partner = random((5, 5))
        factors = (prepared, partner) if side == "left" else (partner, prepared)
        arrays[f"{name} values"] = np.asarray(values)
        arrays[f"{name} partner"] = partner
        arrays[f"{name} product"] = np.asarray(ozaki.matmul(*factors, accuracy="exact"))
    write_json("prepared.json", listing)
    np.savez_compressed(FOLDER / "prepared.npz", **arrays)


def write_summary():
    options = "--accuracy", "exact", "--device", "cpu", "--summary", FOLDER / "summary.json"
    program = sys.executable, "-c", SUMMARIZED_PROGRAM
    subprocess.run([sys.executable, "-m", "ozaki", "run", *options, *program], check=True)


if __name__ == "__main__":
    FOLDER.mkdir()  # This fails if the release has written its files already. They must never change.
    write_reports()
    if ozaki.__version__ != "0.1.0":
        write_profile()
        write_prepared_operands()
        write_summary()
