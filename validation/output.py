"""Markdown tables and JSON files, in UTF-8."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

Row: TypeAlias = dict[str, Any]  # results, as saved in a JSON file
# What reading and laying out results raises when the file holds something else.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def use_utf8() -> None:
    """Sets the encoding of a command's output, whatever the locale."""
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]


def legible(name: str) -> str:
    """A file's name as text that can be drawn and saved: an ASCII locale leaves its bytes undecoded."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table_head(titles: Collection[str]) -> str:
    return table_row(titles) + "\n" + table_row(["---"] * len(titles))


def write_json(path: Path, content: object) -> None:
    """Replaces the file in one step, so that a run cut short leaves the last complete version."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(_strict(content), indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)


def _strict(value: object) -> object:
    """Plain Python values. JSON has no Inf or NaN, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
