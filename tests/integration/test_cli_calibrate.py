import importlib
import json

import pytest

from ozaki.cli.check import describe_mismatch
from ozaki.core import profile
from ozaki.core.cards import PROFILES
from ozaki.core.stack import Shape
from ozaki.cuda import availability
from ozaki.planning import dispatch

H100 = PROFILES["H100"]
calibrate = importlib.import_module("ozaki.cli.calibrate")


@pytest.fixture
def an_h20(monkeypatch):
    card = dispatch.Card(0, "NVIDIA H100", (9, 0), H100.memory, H100, "multiply_hopper")
    monkeypatch.setattr(availability, "card", lambda number: card)
    monkeypatch.setattr(calibrate, "describe_card", lambda card: card.name)
    monkeypatch.setattr(calibrate, "measure_profile", lambda *_: PROFILES["H20"])


def test_the_profile_goes_to_the_file_or_else_is_the_whole_output(an_h20, tmp_path, capsys):
    assert calibrate.calibrate("cuda:0", str(path := tmp_path / "card.json")) == 0
    assert f"OZAKI_PROFILE={path}" in capsys.readouterr().out
    assert profile.read(path).int8 == pytest.approx(PROFILES["H20"].int8, rel=0.01)
    assert calibrate.calibrate("cuda:0", None) == 0
    out, err = capsys.readouterr()
    assert out == path.read_text() and "INT8 by wgmma" in err


@pytest.mark.parametrize("name", [".", "no folder/card.json"])
def test_a_file_that_cannot_be_written_is_named_first(an_h20, tmp_path, capsys, name):
    assert calibrate.calibrate("cuda:0", str(tmp_path / name)) == 1
    assert capsys.readouterr() == ("", f"FAILED: cannot write {tmp_path / name}\n")


def test_without_a_gpu_the_file_is_left_alone(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(availability, "missing", lambda: "the cause")
    (path := tmp_path / "card.json").write_text("old")
    assert calibrate.calibrate("auto", str(path)) == 1
    assert "the cause" in capsys.readouterr().err and path.read_text() == "old"


@pytest.mark.parametrize("name", ["H100", "RTX 3090", "B200"])
def test_a_rate_is_recovered_from_the_time_that_it_gives(name):
    card, work = PROFILES[name], dispatch.Work(Shape(8192, 8192, 8192), (False, False), 53)
    seconds = dispatch.estimates(card, work, "entrywise")["ozaki2"]
    assert calibrate.int8_rate(card, card.stage, 8192, seconds) == pytest.approx(card.int8)


@pytest.mark.parametrize(("factor", "differs"), [(1.4, False), (0.7, False), (1.6, True), (0.6, True)])
def test_check_says_when_a_card_and_its_profile_differ(factor, differs):
    for found in H100._replace(fp64=factor * H100.fp64), H100.with_stages(wgmma=factor * H100.int8):
        assert ("ozaki calibrate" in describe_mismatch(found, H100)) == differs


@pytest.mark.gpu
def test_every_stage_of_this_card_is_measured(monkeypatch, tmp_path):
    monkeypatch.setattr(calibrate, "_SECONDS", 0.01)
    monkeypatch.setattr(calibrate, "_LARGEST_SIZE", 2048)
    assert calibrate.calibrate("auto", str(path := tmp_path / "card.json")) == 0
    card = availability.card(0)
    assert json.loads(path.read_text())["int8_tops"].keys() == set(card.stages)
    assert profile.read(path)[:2] == (card.name, card.multiprocessors)
