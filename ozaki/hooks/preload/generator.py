"""Writes the C that follows from the table: shared declarations, readers of arguments and entry points."""

import ctypes
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ozaki.hooks.preload import structs
from ozaki.hooks.preload.routines import FLAGS, ROUTINES, SIZES, CaughtRoutine
from ozaki.hooks.preload.symbols import Symbol, symbols

_SCALARS = {"s": "float", "d": "double", "c": "struct float_pair", "z": "struct double_pair"}
_C_TYPES: dict[type, str] = {
    ctypes.c_int64: "word",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_int32: "int32_t",
    ctypes.c_int8: "int8_t",
    ctypes.c_bool: "bool",
    ctypes.c_char: "char",
}


def header() -> str:
    """Returns table.h."""
    lines = ["#pragma once", _enumeration("routine", [*map(str.upper, ROUTINES), "ROUTINES"])]
    for name, routine in ROUTINES.items():
        lines.append(_enumeration("", (f"{name}_{operand}".upper() for operand in routine.operands)))
    for kind in structs.Outcome, structs.Scope, structs.Phase, structs.Element:
        lines.append(_enumeration(kind.__name__.lower(), kind.__members__))
    lines += [f"#define {name} {getattr(structs, name)}" for name in ("LANES", "SHAPES", "MOST_OPERANDS")]
    lines.append(f"struct operand {{ {_members(structs.Operand)} }};")
    lines.append(f"#define REQUEST_FIELDS {_members(structs.Request)}")
    lines.append(f"#define REQUEST_BYTES {ctypes.sizeof(structs.Request)}")
    for shared in structs.Row, structs.Ledger:  # Every process of a run adds to their words.
        lines.append(f"struct {shared.__name__.lower()} {{ {_members(shared, atomic=True)} }};")
    names = ", ".join(f'"{routine.counted_as or name}"' for name, routine in ROUTINES.items())
    return "\n".join([*lines, f"#define ROUTINE_NAMES {{{names}}}", ""])


def _enumeration(name: str, members: Iterable[str]) -> str:
    return f"enum {name} {{ {', '.join(members)} }};"


def _members(struct: Any, atomic: bool = False) -> str:
    def member(name: str, kind: Any) -> str:
        if issubclass(kind, ctypes.Array):
            return member(f"{name}[{kind._length_}]", kind._type_)
        c_type = _C_TYPES.get(kind) or f"struct {kind.__name__.lower()}"
        return "_Atomic " * (atomic and c_type in ("word", "uint64_t")) + f"{c_type} {name};"

    return " ".join(member(*field) for field in struct._fields_)


def source() -> str:
    """Returns entry_points.c."""
    readers = (_reader(name, routine) for name, routine in ROUTINES.items())
    return "\n".join(
        ['#include "arguments.h"', '#include "catch.h"', *readers, *map(_entry_point, symbols()), ""]
    )


def _reader(name: str, routine: CaughtRoutine) -> str:
    """Returns the function that decodes a routine's arguments, and says whether they are legal."""
    body = "\n    ".join(_reader_lines(name, routine))
    return f"\nstatic enum reading read_{name}(struct call *call) {{\n    {body}\n}}"


def _reader_lines(name: str, routine: CaughtRoutine) -> Iterator[str]:
    arguments = (routine.arguments or routine.offered).split()
    yield "UNUSED const bool is_complex = call->type >= TYPE_C;"
    for each in arguments:
        if flag := FLAGS.get(each):
            how = f'"{flag.letters}", {flag.first_in_cblas}, {int(flag.is_reversed_in_cuda)}'
            yield f"UNUSED const word {each} = call->{each} = flag_value(call, call->{each}, {how});"
        elif each in SIZES:
            yield f"const word {each} = call->{each} = integer_value(call, call->{each});"
    yield f"if ({routine.query}) return NOT_OURS;"
    negative = " || ".join(f"{each} < 0" for each in arguments if each in FLAGS or each in SIZES)
    yield f"if ({negative} || !({routine.legal})) return ILLEGAL;"
    for scalar in (each for each in ("alpha", "beta") if each in arguments):
        is_real = str(scalar in routine.real_scalars).lower()
        yield f"call->{scalar}_bytes = scalar_bytes(call, {is_real});"
        yield f"const bool has_{scalar} = may_be_nonzero(call, call->{scalar}, call->{scalar}_bytes);"
    for operand, (shape, read, written, transposed, part, element, default) in routine.operands.items():
        has_leading = str(f"ld{operand}" in arguments or bool(default)).lower()
        how = f"{shape}, {transposed}, {has_leading}, {part}, {element}, {read}, {written}"
        yield f"if (!describe_operand(call, {name.upper()}_{operand.upper()}, {how})) return ILLEGAL;"
    yield f"if (set_sizes(call, {routine.sizes})) {{"
    yield "    const wide rows = (wide)call->m, columns = (wide)call->n, depth = (wide)call->k;"
    sizes = {"m": "rows", "n": "columns", "k": "depth"}
    yield "    set_work(call, {});".format(re.sub(r"\b[mnk]\b", lambda size: sizes[size[0]], routine.work))
    yield "}"
    yield "return LEGAL;"


def _entry_point(symbol: Symbol) -> str:
    names = [f"unread{number}" if x == "_" else x for number, x in enumerate(symbol.arguments.split())]
    types = {name: _c_type(symbol, name) for name in names}
    values = {
        _field(symbol, x): x if types[x] == "word" else f"(word)&{x}" for x in names if x[:6] != "unread"
    }
    given = {field.replace(".address", ".is_given"): "true" for field in values if field.endswith(".address")}
    fields = ", ".join(f"{field} = {value}" for field, value in (values | given).items())
    # Fortran passes the lengths of strings last.
    lengths = sum(name in FLAGS for name in names) * (symbol.convention == "FORTRAN")
    fixed = {
        "name": f'"{symbol.name}"',
        "read": f"read_{symbol.routine}",
        "routine": symbol.routine.upper(),
        "type": f"TYPE_{symbol.type.upper() or 'UNKNOWN'}",
        "convention": symbol.convention,
        "width": symbol.width,
        "listed": int(symbol.listed),
        "batched": int("batch" in names),
    }
    parameters = ", ".join(f"{kind} {name}" for name, kind in types.items())
    original, arguments = (
        f"int (*original)({', '.join([*types.values(), *['word'] * lengths])})",
        ", ".join(names + ["1"] * lengths),
    )
    short_cut = ""
    if symbol.routine == "gemm" and symbol.convention in ("FORTRAN", "CBLAS"):
        by_reference = int(symbol.convention == "FORTRAN")
        short_cut = f"""{{
        {original} = short_cut(&symbol, {fixed["type"]}, {by_reference}, CALLER, m, n, k);
        if (original) return original({arguments}), inside = false;
    }}"""
    return f"""
EXPORTED int {symbol.name}({parameters}) {{
    static struct symbol symbol = {{{", ".join(f".{field} = {value}" for field, value in fixed.items())}}};
    {short_cut}
    struct call call = {{.symbol = &symbol, {fields}}};
    {original} = begin(&call, CALLER);
    return end(&call, original ? original({arguments}) : call.status);
}}"""


def _c_type(symbol: Symbol, name: str) -> str:
    """Returns an argument's type. Integers and pointers are passed on as whole registers, so none is cut."""
    if name not in ("alpha", "beta") or symbol.convention not in ("CBLAS", "LEGACY_CUBLAS"):
        return "word"
    is_real = name in ROUTINES[symbol.routine].real_scalars
    letter = {"c": "s", "z": "d"}[symbol.type] if is_real else symbol.type
    return "word" if symbol.convention == "CBLAS" and letter in "cz" else _SCALARS[letter]


def _field(symbol: Symbol, name: str) -> str:
    """Returns the designator of the field that an argument is stored in."""
    parts = {None: "address", "ld": "leading", "type_": "type", "stride_": "stride", "order_": "row_major"}
    if found := re.fullmatch(
        f"(ld|type_|stride_|order_)?({'|'.join(ROUTINES[symbol.routine].operands)})", name
    ):
        return f".operands[{symbol.routine.upper()}_{found[2].upper()}].{parts[found[1]]}"
    return f".{name}"
