"""Reads a molecule from an XYZ file or from the S22 set.

An element is a symbol, a numbered symbol such as H2, or an atomic number. A file may be in UTF-8 or UTF-16,
lack its comment line, and have extra columns, or notes after the atoms as QM9's files do. A comment or a note
that resembles an atom is taken for one, and a lone whole number for a second geometry. Extended XYZ needs
pos:R:3, and species:S:1 or Z:I:1. Its Lattice is ignored.
"""

import difflib
import math
import re
from pathlib import Path
from typing import NamedTuple

from apps.common.errors import AppError

# Fortran writes 1.0D-03, and drops the letter when the exponent has three digits. Mathematica writes 1.0*^-3.
NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:(?:[ed]|\*\^)([+-]?\d+)|([+-]\d{3}))?", re.IGNORECASE)
# What a number starts with, even a mistyped one or one that overflowed its format.
NUMBER_LIKE = re.compile(r"[+-]?([.,]?\d|nan$|inf$|\*+$)", re.IGNORECASE)
# A symbol, perhaps numbered as in "H2", or an atomic number.
ELEMENT = re.compile(r"([a-z]{1,2})\d*|0*([1-9]\d*)(?:\.0*)?", re.IGNORECASE)
# Extended XYZ's list of columns. The first branch steps over the quoted values of other keys.
PROPERTIES = re.compile(r"""=\s*"(?:\\.|[^"\\])*"|\bproperties"?\s*=\s*["'{]?\s*(\w+:[^\s"'},;]*)""", re.I)
POSITION_NAMES = ("POS", "POSITION", "POSITIONS", "COORDS", "COORDINATES", "XYZ")
HEAVIEST_ELEMENT = 118
DOS_END_OF_FILE = "\x1a"

Line = tuple[int, list[str]]  # its number, and its fields


class Columns(NamedTuple):
    """Where an atom's line has its element and its x."""

    element: int = 0
    x: int = 1
    total: int | None = None  # None if columns may be added or left off at the end

    def of(self, fields: list[str]) -> list[str]:
        return fields[self.element : self.element + 1] + fields[self.x : self.x + 3]


class Atom(NamedTuple):
    symbol: str
    position: tuple[float, ...]  # ångström


def load_molecule(name: str) -> list[Atom]:
    """`name` is the path of an XYZ file or, failing that, the name of an S22 dimer."""
    path = Path(name)
    if path.exists():
        import webencodings

        # A byte-order mark overrides UTF-8. Only the comment has a use for more than ASCII, so bytes of any
        # other encoding may be replaced.
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="replace")
        try:
            return parse_xyz(text)
        except AppError as error:
            raise AppError(f"{name}: {error}") from error
    if path.suffix or path.name != name:
        raise AppError(f"there is no file {name}")
    return _s22_dimer(name)


def parse_xyz(text: str) -> list[Atom]:
    text = text.rstrip(DOS_END_OF_FILE).replace("\N{MINUS SIGN}", "-")
    numbered = enumerate(re.split(r"\r\n|\r|\n", text), start=1)
    lines = [(number, line.split()) for number, line in numbered if line.strip()]
    if not lines:
        raise AppError("the file is empty")
    (count_line, header), *body = lines
    if _looks_like_atom(header) or not re.fullmatch(r"\d{1,18}", header[0]) or int(header[0]) == 0:
        raise AppError(f"line {count_line} should give the number of atoms, but reads {' '.join(header)!r}")
    count = int(header[0])

    # A line that could be an atom is never skipped as the comment: a wrong count would then lose an atom
    # in silence.
    declared = None
    if body and body[0][0] == count_line + 1 and not _looks_like_atom(body[0][1]):
        declared = _declared_columns(*body.pop(0))
    columns = declared or Columns()
    body = _without_qm9_footer(body)
    for number, fields in body[count:]:
        if fields == header or (len(fields) == 1 and fields[0].isdecimal()):
            raise AppError(f"line {number} starts a second geometry: keep one in the file")

    # For the same reason, the notes that may follow start only after the last line that resembles an atom.
    end = max((i for i, (_, row) in enumerate(body, start=1) if _resembles_atom(columns.of(row))), default=0)
    atoms = [_parse_atom(number, fields, columns) for number, fields in body[:end]]
    if len(atoms) != count:
        problem = f"the atom count on line {count_line} is {count}, but {len(atoms)} atoms follow"
        if end < min(count, len(body)):
            try:
                _parse_atom(*body[end], columns)
            except AppError as error:
                problem += f"; {error}"
        raise AppError(problem)
    if declared is None:
        _refuse_column_before_x(atoms, [fields for _, fields in body[:end]])
    return atoms


def _declared_columns(line: int, comment: list[str]) -> Columns | None:
    """What extended XYZ's Properties says, if the comment has that key."""
    listing = next(filter(None, PROPERTIES.findall(" ".join(comment))), None)
    if listing is None:
        return None
    from ase.io.extxyz import parse_properties

    where = f"line {line}: Properties={listing}"
    if not re.fullmatch(r"([^:]+:[RISL]:\d{1,4}(:|$))+", listing.upper()):
        raise AppError(f"{where} should be a list of name:type:count, such as species:S:1:pos:R:3")
    try:
        properties, _, row, _ = parse_properties(listing.upper())
    except ValueError as error:
        raise AppError(f"{where} cannot be read: {error}") from error
    position = next((name for name in POSITION_NAMES if name in properties), None)
    if position is None or properties[position][1] != 3:
        raise AppError(f"{where} has no pos:R:3")
    # As in ASE, atomic numbers beat species, which can be mere labels. Failing both, a first column of text.
    candidates = [("Z", "if"), ("NUMBERS", "if"), ("SPECIES", "Oi"), ("SYMBOLS", "O"), (row.names[0], "O")]
    element = next(
        (name for name, kinds in candidates if name in row.names and row[name].kind in kinds), None
    )
    if element is None:
        raise AppError(f"{where} has neither species:S:1 nor Z:I:1")
    columns = Columns(row.names.index(element), row.names.index(f"{position}0"))
    return columns if columns == Columns() else columns._replace(total=len(row.names))


def _without_qm9_footer(body: list[Line]) -> list[Line]:
    """QM9 ends with frequencies, SMILES and InChI, and a first frequency of 100.0 would pass for fermium."""
    if len(body) > 3 and body[-1][1][0].startswith("InChI="):
        frequencies = body[-3][1]
        if all(map(NUMBER.fullmatch, frequencies)) and (len(frequencies) == 1 or "." in frequencies[0]):
            return body[:-3]
    return body


def _looks_like_atom(fields: list[str]) -> bool:
    return len(fields) >= 4 and bool(ELEMENT.fullmatch(fields[0])) and all(map(NUMBER.fullmatch, fields[1:4]))


def _resembles_atom(fields: list[str]) -> bool:
    """Whether this was meant as an element and three coordinates, though it may have a mistake."""
    if sum(bool(NUMBER_LIKE.match(field)) for field in fields[1:]) < 2:
        return False
    if match := ELEMENT.fullmatch(fields[0]):
        return float(match[2] or 0) <= HEAVIEST_ELEMENT
    return bool(re.match(r"[a-z]{1,2}[^a-z:=]", fields[0], re.IGNORECASE))  # a label, such as H_a or C1'


def _parse_atom(line: int, fields: list[str], columns: Columns) -> Atom:
    if columns.total not in (None, len(fields)):
        raise AppError(f"line {line} has {len(fields)} columns, but Properties lists {columns.total}")
    if len(fields) < 4:
        raise AppError(f"line {line} should be an element and three coordinates: {' '.join(fields)!r}")
    element, *position = columns.of(fields)
    return Atom(_parse_element(line, element), tuple(_parse_coordinate(line, x) for x in position))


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


def _refuse_column_before_x(atoms: list[Atom], rows: list[list[str]]) -> None:
    """GAMESS's "O 8.0 x y z" and Gaussian's "1 8 0 x y z" would pass for coordinates and extra columns."""
    from pyscf.data.elements import ELEMENTS

    if any(len(row) == 4 for row in rows):
        return
    if all(atom.position[0] == ELEMENTS.index(atom.symbol) for atom in atoms):
        raise AppError("the second column holds nuclear charges, where XYZ has x: remove it")
    numbered = all(row[0] == str(i) for i, row in enumerate(rows, start=1))
    if len(rows) > 1 and numbered and all(re.fullmatch(r"[1-9]\d*", row[1]) for row in rows):
        raise AppError("the first column numbers the atoms, where XYZ has the element and then x: remove it")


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
