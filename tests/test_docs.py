"""Runs the manual's examples and follows its links.

A page's Python blocks are one program: a block may use the names of those above. Its shell lines are run if
they are quick and need no GPU. The project's other commands are stopped once their arguments are parsed.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

import ozaki

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
IMPORTS_CUPY = re.compile(r"^\s*(import|from) cupy\b", re.MULTILINE)
OPTIONAL_PACKAGES = {"dask", "distributed", "jax", "mpmath", "pyscf", "torch"}
SCRIPT = "import numpy as np\na = np.ones((300, 300))\nprint((a @ (a + 1)).sum())\n"
OWN_COMMAND = re.compile(r"\b(ozaki [a-z]+\b[^)]*|python -m (apps|benchmarks|validation).*)")
OTHER_TOOLS = re.compile(r"(python3 -m venv|pip install|export|dask|for|done|CUDA_VISIBLE_DEVICES)\b")
# These scripts stand in for the programs that the examples of `ozaki run` name.
STAND_INS = {
    "ozaki": f'exec {shlex.quote(sys.executable)} -m ozaki "$@"',
    "mpirun": 'shift 2; exec "$@"',
    "pw.x": f"exec {shlex.quote(sys.executable)} script.py",
}


def blocks(page, language):
    """Each block, padded so that a traceback shows the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        if match[2] == language:
            yield "\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3])


def programs():
    for page in PAGES:
        every_block = list(blocks(page, "python"))
        on_cpu = [block for block in every_block if not IMPORTS_CUPY.search(block)]
        if on_cpu:
            yield pytest.param(page, on_cpu, id=page.name)
        if on_cpu != every_block:
            yield pytest.param(page, every_block, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


def shell_lines(pattern=""):
    """Returns the shell examples' lines that hold a pattern, without their comments."""
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    commands = {line.partition("  #")[0].strip().removeprefix(".venv/bin/") for line in lines}
    return sorted(command for command in commands if command and re.search(pattern, command))


def json_example(name):
    (block,) = blocks(ROOT / "docs" / name, "json")
    return block


@pytest.fixture
def jax_precision_restored():
    """An example enables JAX's double precision for good, as a program would."""
    before = "jax" in sys.modules and sys.modules["jax"].config.jax_enable_x64
    yield
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_enable_x64", before)


@pytest.mark.parametrize(("page", "sources"), list(programs()))
@pytest.mark.usefixtures("jax_precision_restored")
def test_examples_run(page, sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the card
    names = {"__name__": "__main__"}
    absent = set()
    for source in sources:
        try:
            exec(compile(source, page, "exec"), names)
        except ModuleNotFoundError as error:
            package = (error.name or "").partition(".")[0]
            if package not in OPTIONAL_PACKAGES:
                raise
            absent.add(package)
        except RuntimeError as error:
            if not (newer := re.search(r"ozaki needs (JAX \S+ or later)", str(error))):
                raise
            absent.add(newer[1])
    if absent:
        pytest.skip(f"ran all but the examples that need {', '.join(sorted(absent))}")


def run_in_shell(line, folder):
    """Runs a line in a folder that holds script.py and the stand-ins, and checks what the script printed."""
    (folder / "script.py").write_text(SCRIPT)
    for name, text in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{folder}:{os.environ['PATH']}"}
    done = subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{2.0 * 300**3}\n"), done.stderr
    return done


@pytest.mark.parametrize("line", shell_lines("ozaki run"))
def test_programs_run_as_shown_and_get_a_verdict(line, tmp_path):
    verdict = (
        "ozaki: dry run. Estimated saving" if "--dry-run" in line else "ozaki: (saved|lost) an estimated"
    )
    assert re.search(verdict, run_in_shell(line, tmp_path).stderr)


@pytest.mark.parametrize("line", shell_lines("ozaki env"))
def test_a_job_script_is_covered_as_shown(line, tmp_path):
    run_in_shell(f'{line} && test -f "${{LD_PRELOAD%%:*}}" && pw.x', tmp_path)


def test_a_summary_has_the_fields_shown(tmp_path):
    run_in_shell("ozaki run --summary summary.json script.py", tmp_path)
    shown = json.loads(json_example("existing-programs.md"))
    written = json.loads((tmp_path / "summary.json").read_bytes())
    assert shown.keys() == written.keys()
    assert shown["routines"]["dgemm"].keys() == written["routines"]["dgemm"].keys()


def test_the_profile_shown_can_be_planned_by(tmp_path):
    (tmp_path / "card.json").write_text(json_example("cards.md"))
    ozaki.explain([[1.0]], [[1.0]], profile=str(tmp_path / "card.json"))


@pytest.mark.parametrize("line", shell_lines(r"^ozaki check|^python -m apps(?!.*--compare)"))
def test_quick_commands_succeed(line, monkeypatch):
    monkeypatch.setenv("OZAKI_DEVICE", "cpu")
    monkeypatch.chdir(ROOT)
    name, *arguments = shlex.split(line.removeprefix("python -m "))
    assert not pytest.importorskip(f"{name}.cli").main(arguments)


class Parsed(BaseException):
    pass


@pytest.mark.parametrize("line", shell_lines(OWN_COMMAND))
def test_commands_are_accepted(line, tmp_path, monkeypatch):
    """Most need a GPU or take minutes, so each is stopped once its arguments are parsed."""
    name, *arguments = shlex.split(OWN_COMMAND.search(line)[0].removeprefix("python -m "))
    parse = argparse.ArgumentParser.parse_args

    def stop(*given):
        parse(*given)
        raise Parsed

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    monkeypatch.setattr("validation.cublas_folder._choose", Path)
    monkeypatch.setattr("validation.cusolver._choose", Path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Parsed):
        pytest.importorskip(f"{name}.cli").main(arguments)


def test_every_other_shell_line_is_another_tool_s():
    for line in shell_lines():
        assert OWN_COMMAND.search(line) or OTHER_TOOLS.match(line), line


def test_the_extras_named_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    named = re.findall(r'"\.\[([\w,]+)\]"', text) + re.findall(r"`(\w+)`\s+extra", text)
    assert set(",".join(named).split(",")) <= project["optional-dependencies"].keys()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    for name in ozaki.__all__:
        assert re.search(rf"\b{name}\b|\?{name[1:]}\b", text), name


def test_one_version_is_stated_everywhere():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    cited = re.search(r"^version: (.*)", (ROOT / "CITATION.cff").read_text(encoding="utf-8"), re.MULTILINE)
    assert cited[1] == project["version"] == ozaki.__version__
