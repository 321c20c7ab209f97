"""Generates C from the table in routines.py: shared declarations, readers of arguments, and entry points."""

import ctypes
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ozaki.hooks.preload import structs
from ozaki.hooks.preload.routines import (
    FLAGS,
    INTEGERS,
    ROUTINES,
    SIZES,
    WORKSPACE_LENGTHS,
    CaughtRoutine,
    Subset,
    SvdJob,
    name_for,
)
from ozaki.hooks.preload.symbols import Symbol, symbols

_CONSTANTS = (
    "LANES SHAPES MOST_OPERANDS SAMPLES SAMPLE_ROWS SAMPLE_COLUMNS SAMPLED_SLAB SAMPLE_BYTES "
    "SAMPLES_START NOT_ARRIVED"
)
_SCALARS = {"s": "float", "d": "double", "c": "struct float_pair", "z": "struct double_pair"}
_C_TYPES: dict[type, str] = {
    ctypes.c_int64: "word",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_int32: "int32_t",
    ctypes.c_int8: "int8_t",
    ctypes.c_bool: "bool",
    ctypes.c_char: "char",
}
# An argument's name is a prefix and an operand's name. The prefix says which field of the operand it gives.
_OPERAND_FIELDS = {
    "": "address",
    "ld": "leading",
    "type_": "type",
    "stride_": "stride",
    "order_": "row_major",
}


def header() -> str:
    """Returns the text of table.h, which declares the enumerations and structs that C shares with Python."""
    lines = ["#pragma once", _enumeration("routine", [*map(str.upper, ROUTINES), "ROUTINES"])]
    for name, routine in ROUTINES.items():
        lines.append(_enumeration("", (f"{name}_{operand}".upper() for operand in routine.operands)))
    for kind in structs.Outcome, structs.Scope, structs.Phase, structs.Element, SvdJob, Subset:
        lines.append(_enumeration(kind.__name__.lower(), kind.__members__))
    lines += [f"#define {name} {getattr(structs, name)}" for name in _CONSTANTS.split()]
    lines.append(f"struct operand {{ {_members(structs.Operand)} }};")
    lines.append(f"#define REQUEST_FIELDS {_members(structs.Request)}")
    lines.append(f"#define REQUEST_BYTES {ctypes.sizeof(structs.Request)}")
    for shared in structs.Row, structs.Sample, structs.Ledger:  # Every process of a run adds to their words.
        lines.append(f"struct {shared.__name__.lower()} {{ {_members(shared, atomic=True)} }};")
    for kind_of_type, letter in ("REAL", "d"), ("COMPLEX", "z"):
        names = ", ".join(f'"{row.counted_as or name_for(letter, name)}"' for name, row in ROUTINES.items())
        lines.append(f"#define {kind_of_type}_NAMES {{{names}}}")
    lines.append(f"#define QUERY_OPERANDS {{{', '.join(map(_query_operands, ROUTINES.values()))}}}")
    return "\n".join([*lines, ""])


def _query_operands(routine: CaughtRoutine) -> str:
    """Returns the indices of a routine's three workspaces and its `info` in C, with -1 for any it lacks."""
    names = list(routine.operands)
    indices = (names.index(name) if name in names else -1 for name in (*WORKSPACE_LENGTHS, "info"))
    return f"{{{', '.join(map(str, indices))}}}"


def _enumeration(name: str, members: Iterable[str]) -> str:
    """Returns the C declaration of an enumeration."""
    return f"enum {name} {{ {', '.join(members)} }};"


def _members(struct: type[ctypes.Structure], atomic: bool = False) -> str:
    """Returns the C declarations of a struct's members. With `atomic`, its 64-bit integers are `_Atomic`."""

    def member(name: str, kind: Any) -> str:
        if issubclass(kind, ctypes.Array):
            return member(f"{name}[{kind._length_}]", kind._type_)
        c_type = _C_TYPES.get(kind) or f"struct {kind.__name__.lower()}"
        qualifier = "_Atomic " if atomic and c_type in ("word", "uint64_t") else ""
        return f"{qualifier}{c_type} {name};"

    return " ".join(member(name, kind) for name, kind, *_ in struct._fields_)


def sources(count: int) -> list[str]:
    """Returns the reader of each routine and the function of each symbol, as so many files of C."""
    includes = [f'#include "{name}.h"' for name in ("arguments", "catch", "workspaces")]
    every_symbol = list(symbols())
    files = [includes.copy() for _ in range(count)]
    for name, routine in ROUTINES.items():
        entry_points = (_entry_point(symbol) for symbol in every_symbol if symbol.routine == name)
        min(files, key=len).extend([_reader(name, routine), *entry_points])
    return ["\n".join([*parts, ""]) for parts in files]


def _reader(name: str, routine: CaughtRoutine) -> str:
    """Returns the C function that decodes a routine's arguments and says whether they are legal."""
    body = "\n    ".join(_reader_lines(name, routine))
    return f"\nstatic enum reading read_{name}(struct call *call) {{\n    {body}\n}}"


def _reader_lines(name: str, routine: CaughtRoutine) -> Iterator[str]:
    """Yields the statements of the C function that decodes a routine's arguments."""
    arguments = routine.argument_names
    yield "UNUSED const bool is_complex = call->type >= TYPE_C, on_gpu = call->device >= 0;"
    for each in arguments:
        if flag := FLAGS.get(each):
            spelling = f'"{flag.letters}", {flag.first_in_cblas}, {flag.in_cuda}'
            yield f"UNUSED const word {each} = call->{each} = flag_value(call, call->{each}, {spelling});"
        elif each in (*SIZES, *INTEGERS, *WORKSPACE_LENGTHS.values()):
            yield f"const word {each} = call->{each} = integer_value(call, call->{each});"
    yield f"if ({routine.query}) return NOT_OURS;"
    negative = " || ".join(f"{each} < 0" for each in arguments if each in FLAGS or each in SIZES)
    yield f"if ({negative} || !({routine.legal})) return ILLEGAL;"
    for scalar in (each for each in ("alpha", "beta") if each in arguments):
        is_real = str(scalar in routine.real_scalars).lower()
        yield f"call->{scalar}_bytes = scalar_bytes(call, {is_real});"
        yield f"const bool has_{scalar} = may_be_nonzero(call, call->{scalar}, call->{scalar}_bytes);"
    for operand, rule in routine.operands.items():
        has_leading = str(f"ld{operand}" in arguments or bool(rule.default)).lower()
        layout = f"{rule.shape}, {rule.transposed}, {has_leading}, {rule.part}, {rule.element}"
        index = f"{name}_{operand}".upper()
        check = f"describe_operand(call, {index}, {layout}, {rule.read}, {rule.written})"
        if rule.used != "true":
            check = f"(({rule.used}) ? {check} : leave_out_operand(call, {index}, {has_leading}))"
        yield f"if (!{check}) return ILLEGAL;"
    yield f"if (set_sizes(call, {routine.sizes})) {{"
    yield "    const wide rows = (wide)call->m, columns = (wide)call->n, depth = (wide)call->k;"
    sizes = {"m": "rows", "n": "columns", "k": "depth"}
    yield "    set_work(call, {});".format(re.sub(r"\b[mnk]\b", lambda size: sizes[size[0]], routine.work))
    yield "}"
    yield f"return ({routine.takeable}) ? LEGAL : ONLY_LISTED;"


def _entry_point(symbol: Symbol) -> str:
    """Returns the exported C function that catches calls of a symbol. c/call.h explains what it does."""
    names = [f"unread{number}" if x == "_" else x for number, x in enumerate(symbol.arguments.split())]
    types = {name: _c_type(symbol, name) for name in names}
    parameters = ", ".join(f"{kind} {name}" for name, kind in types.items())

    # Fortran passes the length of each string after the other arguments, and every flag is one letter long.
    length_count = sum(name in FLAGS for name in names) if symbol.convention == "FORTRAN" else 0
    original = f"int (*original)({', '.join([*types.values(), *['word'] * length_count])})"
    arguments = ", ".join(names + ["1"] * length_count)

    type_constant = f"TYPE_{symbol.type.upper() or 'UNKNOWN'}"
    symbol_fields = {
        ".name": f'"{symbol.name}"',
        ".read": f"read_{symbol.routine}",
        ".routine": symbol.routine.upper(),
        ".type": type_constant,
        ".convention": symbol.convention,
        ".width": symbol.width,
        ".listed": int(symbol.listed),
        ".batched": int("batch" in names),
        ".is_decomposition": int(ROUTINES[symbol.routine].is_decomposition),
    }
    # A scalar that comes by value is stored by its address, as the other conventions give it.
    call_fields = {
        _designator(symbol, name): name if types[name] == "word" else f"(word)&{name}"
        for name in names
        if not name.startswith("unread")
    }
    operands = [field.removesuffix(".address") for field in call_fields if field.endswith(".address")]
    call_fields |= {f"{operand}.is_given": "true" for operand in operands}

    short_cut = ""
    if symbol.routine == "gemm" and symbol.convention in ("FORTRAN", "CBLAS"):
        by_reference = int(symbol.convention == "FORTRAN")
        short_cut = f"""{{
        {original} = short_cut(&symbol, {type_constant}, {by_reference}, CALLER, m, n, k);
        if (original) return original({arguments}), inside = false;
    }}"""
    return f"""
EXPORTED int {symbol.name}({parameters}) {{
    static struct symbol symbol = {{{_initializers(symbol_fields)}}};
    {short_cut}
    struct call call = {{.symbol = &symbol, {_initializers(call_fields)}}};
    {original} = begin(&call, CALLER);
    return end(&call, original ? original({arguments}) : call.status);
}}"""


def _initializers(fields: Mapping[str, object]) -> str:
    """Returns C's designated initializers for these fields, as in ".m = m, .n = n"."""
    return ", ".join(f"{designator} = {value}" for designator, value in fields.items())


def _c_type(symbol: Symbol, name: str) -> str:
    """Returns an argument's C type. Integers and pointers go on as whole registers, so none is cut."""
    if name not in ("alpha", "beta") or symbol.convention not in ("CBLAS", "LEGACY_CUBLAS"):
        return "word"
    is_real = name in ROUTINES[symbol.routine].real_scalars
    letter = {"c": "s", "z": "d"}[symbol.type] if is_real else symbol.type
    return "word" if symbol.convention == "CBLAS" and letter in "cz" else _SCALARS[letter]


def _designator(symbol: Symbol, name: str) -> str:
    """Returns the field of `struct call` that stores an argument, as ".operands[GEMM_A].leading" does lda."""
    operands = "|".join(ROUTINES[symbol.routine].operands)
    found = re.fullmatch(f"(?P<prefix>{'|'.join(_OPERAND_FIELDS)})(?P<operand>{operands})", name)
    if not found:
        return f".{name}"
    index = f"{symbol.routine}_{found['operand']}".upper()
    return f".operands[{index}].{_OPERAND_FIELDS[found['prefix']]}"
