"""Files that earlier releases wrote must open whole, and new pickles must name only what is public."""

import copy
import dataclasses
import io
import json
import os
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ozaki
from ozaki.core import cards
from ozaki.core.profile import Profile
from ozaki.core.settings import resolve

OLDEST, SECOND = Path(__file__).with_name("0.1.0"), Path(__file__).with_name("0.2.0")
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


def read_json(path):
    return json.loads(path.read_text())


def load(path):
    return pickle.loads(path.read_bytes())


REPORTS = [
    pytest.param(folder / f"report-{name}.pickle", written, id=f"{folder.name}-{name}")
    for folder in (OLDEST, SECOND)
    for name, written in read_json(folder / "reports.json").items()
]
OPERANDS = read_json(SECOND / "prepared.json")


def load_operand(name):
    if name in ("torch", "pandas"):
        pytest.importorskip(name)
    return load(SECOND / f"prepared-{name}.pickle")


def strings_in(data):
    """Returns every string of a pickle. The older protocols give a global as "module name"."""
    return [argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)]


def assert_names_only(data, public_name):
    strings = " ".join(strings_in(data)).split()
    paths = [text for text in strings if text.partition(".")[0] == "ozaki"]
    assert paths == ["ozaki"] and strings[strings.index("ozaki") + 1] == public_name
    assert not set(strings) & {slot for slot in ozaki.Prepared.__slots__ if slot.startswith("_")}


def assert_is_as_written(operand, name):
    """Compares an operand's attributes, options, values and exact product with those that 0.2.0 saw."""
    with np.load(SECOND / "prepared.npz") as arrays:
        values, partner, product = (arrays[f"{name} {part}"] for part in ("values", "partner", "product"))
    assert (operand.side, operand.shape, operand.dtype) == (
        OPERANDS[name]["side"],
        values.shape,
        values.dtype,
    )
    options = operand._settings._asdict()
    options["profile"] = options["profile"] and options["profile"]._asdict()
    assert json.loads(json.dumps(options)) == OPERANDS[name]["options"]

    def exact_product(other):
        factors = (operand, other) if operand.side == "left" else (other, operand)
        with ozaki.record() as log:
            result = ozaki.matmul(*factors, accuracy="exact", method="ozaki2", device="cpu")
        assert [report.method for report in log] == ["ozaki2"]
        assert type(result).__module__ == ("torch" if name == "torch" else "numpy")
        return np.asarray(result)

    np.testing.assert_array_equal(exact_product(np.eye(5)), values)
    result = exact_product(partner)
    assert (result.dtype, result.shape, result.tobytes()) == (product.dtype, product.shape, product.tobytes())


@pytest.mark.parametrize(("path", "written"), REPORTS)
def test_an_old_report_has_its_fields_and_prints_as_it_did(path, written):
    report, fields = load(path), written["fields"]
    expected = {
        "speedup": None,
        **fields,
        "shape": tuple(fields["shape"]),
        "dtype": np.dtype(fields["dtype"]),
    }
    assert dataclasses.asdict(report) == expected
    assert report == ozaki.Report(**expected) and str(report) == written["line"]


def test_a_report_that_0_1_0_pickled_as_text_loads_and_prints():
    report = load(OLDEST / "report-protocol-0.pickle")
    assert report == ozaki.Report(
        "ozaki2", "cuda", (8, 9, 10), 1, np.dtype("f8"), "entrywise", 14, 52, 11.5, 0, 0, "why"
    )
    assert report.speedup is None and str(report).endswith("0 native entries (why)")
    newer = dataclasses.replace(report, speedup=1.5)
    assert pickle.loads(pickle.dumps(newer)) == newer and "estimated 1.50× native" in str(newer)


@pytest.mark.parametrize("name", OPERANDS)
def test_an_old_prepared_operand_is_whole_whatever_the_options_in_force(name):
    with ozaki.options(accuracy=20, fallback="warn", max_bits=30, profile="A100"):
        operand = load_operand(name)
    assert_is_as_written(operand, name)


@pytest.mark.parametrize("duplicate", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_pandas_labels_are_still_checked(duplicate):
    operand = duplicate(load_operand("pandas"))
    partner = sys.modules["pandas"].DataFrame(np.eye(5), index=[*"abcde"])
    assert ozaki.matmul(operand, partner).shape == (3, 5)
    with pytest.raises(ValueError, match="labels are not aligned"):
        ozaki.matmul(operand, partner[::-1])


def test_an_old_profile_file_is_read_whole_and_planned_by():
    path = SECOND / "profile.json"
    profile = resolve({"profile": path}).profile
    assert profile == load_operand("file-profile")._settings.profile  # This is what 0.2.0 read from it.
    assert profile.as_json() + "\n" == path.read_text()
    a = np.random.default_rng(0).standard_normal((64, 64))
    report = ozaki.explain(a, a, method="ozaki2", profile=path)
    assert report.method == "ozaki2" and report.reason.endswith("planned for the NVIDIA H100 PCIe")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_a_run_adds_its_counts_to_a_summary_that_an_old_rank_wrote(tmp_path):
    stored, path = SECOND / "summary.json", tmp_path / "summary.json"
    # The run empties the file at its start, so the program puts it there, as a rank that ended first would.
    program = (
        "import shutil, sys, numpy as np; shutil.copyfile(*sys.argv[1:]); np.ones((2, 3)) @ np.ones((3, 4))"
    )
    run = sys.executable, "-m", "ozaki", "run", "--accuracy", "exact", "--device", "cpu", "--summary", path
    environment = {**os.environ, "PYTHONPATH": str(Path(ozaki.__file__).parents[1])}
    subprocess.run([*run, sys.executable, "-c", program, stored, path], env=environment, check=True)

    before, after = read_json(stored), read_json(path)
    assert after.keys() == {*before, "saved_seconds", "compile_seconds"}
    assert (after["version"], after["processes"]) == (1, 2)
    assert after["seconds"] >= before["seconds"]
    assert after["routines"]["zgemm"] == before["routines"]["zgemm"]
    dgemm = after["routines"]["dgemm"]
    assert dgemm.pop("seconds") > before["routines"]["dgemm"]["seconds"]
    assert dgemm == {"calls": 3 + 1, "emulated": 2 + 1, "empty": 1}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_new_report_names_only_its_public_path(protocol):
    a = np.random.default_rng(0).standard_normal((2, 4, 4))
    with ozaki.options(device="cpu"), ozaki.record() as log:
        for method in "native", "ozaki2", "ozaki1":
            ozaki.matmul(a, a, method=method)
    assert [report.method for report in log] == ["native", "ozaki2", "ozaki1"]
    for report in *log, ozaki.explain(a, a, method="ozaki2", profile="B200"):
        data = pickle.dumps(report, protocol)
        assert_names_only(data, "Report")
        assert pickle.loads(data) == report


@pytest.mark.parametrize("name", OPERANDS)
def test_a_new_prepared_operand_names_only_its_public_path(name):
    operand = load_operand(name)
    for protocol in PROTOCOLS:
        data = pickle.dumps(operand, protocol)
        assert_names_only(data, "prepare")
        assert_is_as_written(pickle.loads(data), name)


def test_a_new_pickle_holds_a_profile_as_the_fields_of_its_file():
    path = SECOND / "profile.json"

    class KeywordReader(pickle.Unpickler):
        """Loads a prepared operand as the keywords that `prepare` would get."""

        def find_class(self, module, name):
            if (module, name) == ("ozaki", "prepare"):
                return lambda *_, **keywords: keywords
            return super().find_class(module, name)

    data = pickle.dumps(ozaki.prepare(np.eye(2), "left", profile=path))
    fields = KeywordReader(io.BytesIO(data)).load()["profile"]
    assert fields == read_json(path) | {"memory_gib": pytest.approx(79.2, abs=2**-30)}


def assert_survive_pickling(profiles):
    for profile in profiles:
        data = pickle.dumps(ozaki.prepare(np.eye(2), "left", profile=profile, device="cpu"))
        assert_names_only(data, "prepare")
        assert pickle.loads(data)._settings.profile == resolve({"profile": profile}).profile


def test_named_profiles_survive_pickling_exactly():
    assert_survive_pickling(cards.PROFILES)


def test_estimated_profiles_survive_pickling_exactly():
    profiles = [
        cards.profile_of(cards.Attributes("a card", capability, count, 1.755, 2039, 7.9, ratio))
        for capability in ((8, 0), (8, 9), (9, 0), (13, 0))
        for count in range(10, 200, 13)
        for ratio in (2, 64)
    ]
    assert all(profile.from_attributes for profile in profiles)
    assert_survive_pickling(profiles)


def test_calibrated_profiles_survive_pickling_exactly(tmp_path):
    measurements = 10 ** np.random.default_rng(0).uniform(11, 15, (100, 5))
    profiles = [
        Profile("a card", 114, 85_028_372_480, bandwidth, fp64, fp32, ()).with_stages(mma=mma, cublas=cublas)
        for bandwidth, fp64, fp32, mma, cublas in measurements.tolist()
    ]
    assert_survive_pickling(profiles)
    for number, profile in enumerate(profiles):
        (tmp_path / f"{number}.json").write_text(profile.as_json())
    assert_survive_pickling(tmp_path.iterdir())


@pytest.mark.parametrize("number", [0.001, 1_000_000])
def test_the_extremes_that_a_file_may_hold_survive_pickling(tmp_path, number):
    numbers = dict.fromkeys(("memory_gib", "bandwidth_gb_per_s", "fp64_tflops", "fp32_tflops"), number)
    fields = read_json(SECOND / "profile.json") | numbers | {"int8_tops": {"mma": number}}
    (path := tmp_path / "card.json").write_text(json.dumps(fields))
    assert_survive_pickling([path])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2, which is newer .* upgrade ozaki"),
        ({"fp64_tflops": 1j}, 'damaged: "fp64_tflops" must be a number'),
    ],
)
def test_newer_or_damaged_fields_of_a_profile_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        ozaki.prepare(np.eye(2), "left", profile=read_json(SECOND / "profile.json") | change)
