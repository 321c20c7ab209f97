"""Defines a profile, which holds the rates by which products are planned for one kind of card.

This module also reads and writes the stored form of a profile, which files and pickles share.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

VERSION = 1  # This is the version of the stored form.
STAGES = "wgmma", "mma", "cublas"  # These are the ways to make INT8 products.
CUBLAS_BYTES = 9  # cuBLAS moves so many bytes for each entry, since its INT32 sums go to memory and back.
TYPICAL_K = 8192  # The stages are ranked by their time at this inner size.
STREAMING_SHARE = 0.76 / 0.88  # Measuring, encoding and decoding reach this share of a plain copy's rate.
MULTIPROCESSOR_BANDWIDTH = 11.8 * 1.98e9  # One multiprocessor moves no more, however fast the memory is.

_GIB, _GIGA, _TERA = 2**30, 1e9, 1e12
_LEAST_NUMBER, _GREATEST_NUMBER = 1e-3, 1e6  # Every stored number lies in this range.
_LONGEST_FILE = 2**16


class Profile(NamedTuple):
    """Holds the rates that one kind of card sustains, in operations or bytes per second.

    Pickles from release 0.2.0 and saved PyTorch programs give the fields by position, so their order must
    stay. Those pickles also name this class by its module.
    """

    name: str
    multiprocessors: int
    memory: int
    copy: float  # This counts the bytes that a copy reads plus those that it writes.
    fp64: float
    fp32: float
    stages: tuple[tuple[str, float], ...]  # Each has its INT8 rate at long k, and the fastest comes first.
    from_attributes: bool = False  # This is true of an estimate for a card that is not in the table.

    def with_stages(self, **rates: float) -> "Profile":
        """Returns the finished profile, given the INT8 rate of each stage.

        The stages are ranked by speed. Every rate is rounded, by at most its last bit, to one that the
        units of `as_fields` can express, so that storing the profile changes nothing.
        """

        def seconds_per_entry(stage: str) -> float:
            bytes_moved = CUBLAS_BYTES if stage == "cublas" else 0
            return 2 * TYPICAL_K / rates[stage] + bytes_moved / self.bandwidth

        def storable(rate: float, unit: float) -> float:
            return rate / unit * unit

        ranked = sorted(rates, key=seconds_per_entry)
        return self._replace(
            copy=storable(self.copy, _GIGA),
            fp64=storable(self.fp64, _TERA),
            fp32=storable(self.fp32, _TERA),
            stages=tuple((stage, storable(rates[stage], _TERA)) for stage in ranked),
        )

    @property
    def stage(self) -> str:
        """Returns the name of the fastest way to make INT8 products."""
        name, _ = self.stages[0]
        return name

    @property
    def int8(self) -> float:
        """Returns the INT8 operations per second of the fastest stage."""
        _, rate = self.stages[0]
        return rate

    @property
    def bandwidth(self) -> float:
        """Returns the bytes per second that the kernels which measure, encode and decode can move."""
        return min(STREAMING_SHARE * self.copy, MULTIPROCESSOR_BANDWIDTH * self.multiprocessors)

    @property
    def has_weak_fp64(self) -> bool:
        """Returns whether FP64 is far slower than FP32, as it is on consumer cards."""
        return self.fp64 < self.fp32 / 8

    def as_fields(self) -> dict[str, object]:
        """Returns the fields of a profile file as plain data, unrounded. `from_fields` reverses this.

        An estimate has the further field "from_attributes", which no file has.
        """
        fields: dict[str, object] = {
            "version": VERSION,
            "name": self.name,
            "multiprocessors": self.multiprocessors,
            # A file's least memory is cut to whole bytes when it is read, and so falls just out of range.
            "memory_gib": max(self.memory / _GIB, _LEAST_NUMBER),
            "bandwidth_gb_per_s": self.copy / _GIGA,
            "fp64_tflops": self.fp64 / _TERA,
            "fp32_tflops": self.fp32 / _TERA,
            "int8_tops": {stage: rate / _TERA for stage, rate in self.stages},
        }
        if self.from_attributes:
            fields["from_attributes"] = True
        return fields

    def as_json(self) -> str:
        """Returns the text of a profile file, with the numbers rounded for people to read."""
        fields = self._replace(from_attributes=False).as_fields()
        return json.dumps(_rounded(fields), indent=2)


def _rounded(value: object) -> object:
    """Returns plain data with each float rounded to three digits, or from 100 up to a whole number."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if not isinstance(value, float):
        return value
    short = round(value) if value >= 100 else float(f"{value:.3g}")
    return short if short % 1 else int(short)


class _NewerVersion(Exception):
    """A stored profile has a version that this release cannot read. The argument is that version."""


def read(path: str) -> Profile:
    """Returns the profile in a file, or raises a `ValueError` that names the file and the cause."""
    try:
        with open(path, "rb") as file:
            fields = json.loads(file.read(_LONGEST_FILE))
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
        return _parse(fields)
    except OSError as error:
        raise ValueError(f"the profile {path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the profile {path} is damaged: {error}; `ozaki calibrate` makes one") from None
    except _NewerVersion as version:
        raise ValueError(
            f"the profile {path} has version {version}, which is newer than this ozaki's {VERSION}: "
            "upgrade ozaki, or run `ozaki calibrate` again"
        ) from None


def from_fields(fields: Mapping[str, object]) -> Profile:
    """Returns the profile that `Profile.as_fields` described, as a pickled `Prepared` holds it."""
    try:
        profile = _parse(fields)
    except ValueError as error:
        raise ValueError(f"the profile's fields are damaged: {error}") from None
    except _NewerVersion as version:
        raise ValueError(
            f"the profile has version {version}, which is newer than this ozaki's {VERSION}: upgrade ozaki"
        ) from None
    return profile._replace(from_attributes=fields.get("from_attributes") is True)


def _parse(fields: Mapping[str, object]) -> Profile:
    """Checks the fields of a stored profile, and converts their units."""
    version = _number(fields, "version")
    if version % 1:
        raise ValueError(f'"version" must be a whole number, not {version}')
    if version != VERSION:
        raise _NewerVersion(version)
    multiprocessors = _number(fields, "multiprocessors")
    memory = int(_number(fields, "memory_gib") * _GIB)
    copy = _number(fields, "bandwidth_gb_per_s") * _GIGA
    fp64 = _number(fields, "fp64_tflops") * _TERA
    fp32 = _number(fields, "fp32_tflops") * _TERA
    name, int8_tops = fields.get("name"), fields.get("int8_tops")
    if not isinstance(name, str):
        raise ValueError('"name" must be text')
    if multiprocessors % 1:
        raise ValueError('"multiprocessors" must be a whole number')
    if not (isinstance(int8_tops, dict) and int8_tops and int8_tops.keys() <= set(STAGES)):
        raise ValueError(f'"int8_tops" must give a rate for one or more of {", ".join(STAGES)}, and no other')
    rates = {stage: _number(int8_tops, stage) * _TERA for stage in int8_tops}
    return Profile(name, int(multiprocessors), memory, copy, fp64, fp32, stages=()).with_stages(**rates)


def _number(fields: Mapping[str, object], key: str) -> float:
    """Returns the field with this key, after checking that it is a number of a plausible size."""
    if key not in fields:
        raise ValueError(f'"{key}" is missing')
    value = fields[key]
    if (
        isinstance(value, int | float)
        and type(value) is not bool
        and _LEAST_NUMBER <= value <= _GREATEST_NUMBER
    ):
        return value
    raise ValueError(f'"{key}" must be a number from 0.001 to 1000000, not {json.dumps(value, default=repr)}')
