"""Draws the output of `--compare --json`: `python -m apps.common.plot RESULT.json PICTURE.svg`."""

import argparse
import json
from pathlib import Path

from apps.common.comparison import Json
from apps.common.errors import AppError
from apps.common.text import use_utf8

NATIVE_COLOUR, EMULATED_COLOUR = "#8a8f98", "#2a6fbb"


def check_destination(path: Path) -> None:
    """Raises now what would otherwise go wrong after the calculation."""
    from matplotlib.backend_bases import FigureCanvasBase

    if not path.parent.is_dir():
        raise AppError(f"cannot write {path}: there is no folder {path.parent}")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise AppError(f"cannot write {path}: give it a picture's extension, such as .svg, .png or .pdf")


def draw_comparison(result: Json, path: Path | str) -> None:
    """One bar of time for each setting, labelled with its speed-up and its difference from native."""
    from matplotlib.figure import Figure

    native, *others = rows = result["comparison"]
    figure = Figure(figsize=(7.5, 2.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [row["setting"] for row in rows],
        [row["seconds"] for row in rows],
        color=[NATIVE_COLOUR] + [EMULATED_COLOUR] * len(others),
        height=0.6,
    )
    labels = [f"{row['speedup']:.2f}×, {_in_words(row['difference'])}" for row in others]
    axes.bar_label(bars, [f"{native['seconds']:.3g} s", *labels], padding=5)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.45 * max(row["seconds"] for row in rows))
    axes.set_xlabel(f"{result['timed']} on {result['hardware']}")
    axes.set_title(result["title"], loc="left", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)


def _in_words(difference: float) -> str:
    """Returns a difference from native's result as the end of a bar's label."""
    return f"differs by {difference:.0e}" if difference else "same result"


if __name__ == "__main__":
    use_utf8()
    parser = argparse.ArgumentParser(prog="python -m apps.common.plot", description=__doc__)
    parser.add_argument("result", type=Path, help="the output of --compare --json")
    parser.add_argument("picture", type=Path, help="the file to write")
    arguments = parser.parse_args()
    try:
        check_destination(arguments.picture)
        draw_comparison(json.loads(arguments.result.read_bytes()), arguments.picture)
    except (LookupError, TypeError, ValueError, RecursionError):
        parser.error(f"{arguments.result} is not the output of --compare --json")
    except (AppError, OSError) as error:
        parser.error(str(error))
