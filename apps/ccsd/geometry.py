"""Reads a molecule from an XYZ file or from the S22 set."""

import codecs
import difflib
import math
import re
from pathlib import Path
from typing import NamedTuple

from apps.common.errors import AppError

# Fortran writes 1.0D-03, and drops the letter when the exponent has three digits.
NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[ed]([+-]?\d+)|([+-]\d{3}))?", re.IGNORECASE)
# A symbol, perhaps numbered as in "H2", or an atomic number.
ELEMENT = re.compile(r"([a-z]{1,2})\d*|0*([1-9]\d*)(?:\.0*)?", re.IGNORECASE)


class Atom(NamedTuple):
    symbol: str
    position: tuple[float, ...]  # ångström


def load_molecule(name: str) -> list[Atom]:
    """`name` is the path of an XYZ file or, failing that, the name of an S22 dimer."""
    path = Path(name)
    if path.exists():
        try:
            return parse_xyz(_decode(path.read_bytes()))
        except AppError as error:
            raise AppError(f"{name}: {error}") from error
    if path.suffix or path.name != name:
        raise AppError(f"there is no file {name}")
    return _s22_dimer(name)


def parse_xyz(text: str) -> list[Atom]:
    numbered = enumerate(re.split(r"\r\n|\r|\n", text.replace("\N{MINUS SIGN}", "-")), start=1)
    lines = [(number, line.split()) for number, line in numbered if line.strip()]
    if not lines:
        raise AppError("the file is empty")
    (count_line, header), *body = lines
    if _looks_like_atom(header) or not header[0].isdecimal() or int(header[0]) == 0:
        raise AppError(f"line {count_line} should give the number of atoms, but reads {' '.join(header)!r}")
    count = int(header[0])

    # A line that could be an atom is never skipped as the comment: a wrong count would then lose an atom
    # in silence.
    if body and body[0][0] == count_line + 1 and not _looks_like_atom(body[0][1]):
        del body[0]
    if len(body) > count and len(body[count][1]) == 1 and body[count][1][0].isdecimal():
        raise AppError(f"line {body[count][0]} starts a second geometry: keep one in the file")
    atoms = [_parse_atom(number, fields) for number, fields in body]
    if len(atoms) != count:
        raise AppError(f"the atom count on line {count_line} is {count}, but {len(atoms)} atoms follow")
    _refuse_charge_column(atoms, [fields for _, fields in body])
    return atoms


def _decode(data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only the comment has a use for more than ASCII, so its encoding does not matter. \x1a ends DOS files.
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").rstrip("\x1a")


def _looks_like_atom(fields: list[str]) -> bool:
    return len(fields) >= 4 and bool(ELEMENT.fullmatch(fields[0])) and all(map(NUMBER.fullmatch, fields[1:4]))


def _parse_atom(line: int, fields: list[str]) -> Atom:
    if len(fields) < 4:
        raise AppError(f"line {line} should be an element and three coordinates: {' '.join(fields)!r}")
    return Atom(_parse_element(line, fields[0]), tuple(_parse_coordinate(line, x) for x in fields[1:4]))


def _parse_element(line: int, field: str) -> str:
    from pyscf.data.elements import ELEMENTS  # indexed by atomic number

    if match := ELEMENT.fullmatch(field):
        symbol, atomic_number = match.groups()
        if symbol and symbol.capitalize() in ELEMENTS[1:]:
            return symbol.capitalize()
        if atomic_number and int(atomic_number) < len(ELEMENTS):
            return ELEMENTS[int(atomic_number)]
    raise AppError(f"line {line}: unknown element {field!r}")


def _parse_coordinate(line: int, field: str) -> float:
    match = NUMBER.fullmatch(field)
    if match and math.isfinite(value := float(f"{match[1]}e{match[2] or match[3] or 0}")):
        return value
    advice = " (write a decimal point, and spaces between columns)" if "," in field else ""
    raise AppError(f"line {line}: the coordinate {field!r} is not a number{advice}")


def _refuse_charge_column(atoms: list[Atom], rows: list[list[str]]) -> None:
    """GAMESS writes "O 8.0 x y z", which would pass for coordinates and one extra column."""
    from pyscf.data.elements import ELEMENTS

    if all(len(row) > 4 for row in rows) and all(a.position[0] == ELEMENTS.index(a.symbol) for a in atoms):
        raise AppError("the second column holds nuclear charges, where XYZ has x: remove it")


def _s22_dimer(name: str) -> list[Atom]:
    from ase.data import s22
    from ase.symbols import string2symbols

    def plain(text: str) -> str:
        return re.sub(r"[-_ ]+", "_", text.lower())

    names = {plain(known): known for known in s22.s22}
    if plain(name) not in names:
        close = difflib.get_close_matches(plain(name), names) or names
        listing = ", ".join(names[known] for known in close)
        raise AppError(f"{name!r} is neither a file nor an S22 name such as {listing}")
    dimer = s22.data[names[plain(name)]]
    return list(map(Atom, string2symbols(dimer["symbols"]), map(tuple, dimer["positions"])))
