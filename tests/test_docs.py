"""Runs the Python examples of the manual. A page is one program: a block may use the names of those above."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
IMPORTS_CUPY = re.compile(r"^\s*(import|from) cupy\b", re.MULTILINE)
OPTIONAL_PACKAGES = {"dask", "distributed", "jax", "mpmath", "pyscf", "torch"}


def blocks(page):
    """Each block, padded so that a traceback shows the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        yield "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])


def programs():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        every_block = list(blocks(page))
        on_cpu = [block for block in every_block if not IMPORTS_CUPY.search(block)]
        if on_cpu:
            yield pytest.param(page, on_cpu, id=page.name)
        if on_cpu != every_block:
            yield pytest.param(page, every_block, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "sources"), list(programs()))
def test_examples_run(page, sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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
    if absent:
        pytest.skip(f"ran all but the examples that need {', '.join(sorted(absent))}")
