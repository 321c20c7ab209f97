"""Rows of text in columns."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """`alignments` has a "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
