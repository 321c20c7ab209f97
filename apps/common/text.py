"""The encoding of what the applications write."""

import sys


def use_utf8() -> None:
    """Sets the encoding of a command's output, whatever the locale."""
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]


def legible(name: str) -> str:
    """A file's name as text that can be drawn and saved: an ASCII locale leaves its bytes undecoded."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
