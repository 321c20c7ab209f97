"""Lays out rows of text in columns."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Returns the rows as lines with their columns lined up. `alignments` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
