"""The profiles of the cards that ozaki knows by name, and an estimate for any other from its attributes."""

import math
import os
import re
from typing import NamedTuple

from ozaki.core import profile
from ozaki.core.profile import Profile


class Attributes(NamedTuple):
    """What the driver reports about a card. `fp32_per_fp64` is the ratio of its two rates, where known."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    gigahertz: float
    gigabytes_per_second: float
    gibibytes: float
    fp32_per_fp64: float | None = None


class Datasheet(NamedTuple):
    """A card's published peak rates, and the share of each that it sustains.

    The rates are for dense matrices, in 10¹² operations a second. `fp64` is that of the tensor cores, where
    they are faster. `shares` has the keys "fp64" and "fp32", and one for each way of making INT8 products.
    """

    card: Attributes
    fp64: float
    fp32: float
    int8: float
    shares: dict[str, float]


# These shares were measured on an H100 and an H200, where power is the limit.
_HOPPER = {"fp64": 0.8126, "fp32": 0.762, "wgmma": 0.8188, "mma": 0.45, "cublas": 0.72}
# The rest are estimates.
_CAPPED_HOPPER = _HOPPER | {"fp64": 0.9}
# The mma.sync instruction cannot keep Blackwell's tensor cores busy.
_BLACKWELL = {"fp64": 0.9, "fp32": 0.8, "cublas": 0.65, "mma": 0.18}
_AMPERE = {"fp64": 0.9, "fp32": 0.9, "mma": 0.65, "cublas": 0.65}
_GEFORCE = _AMPERE | {"fp32": 0.6}
# A copy reaches this share of the memory's peak bandwidth.
_COPY_SHARE = 0.88

# The first card of each compute capability stands in for unknown cards that have it. The peaks come from:
#   A100, H100, H200  glennklockwood.com/garden/processors, from NVIDIA's datasheets
#   B200, B300        the same for FP64, and verda.com/blog/gb300-nvl72-architecture
#   H800; H20         tumgag.com/tag/nvidia%20h100; zangshuxian.com/new/674733024499207168
#   L40S              hmc-tech.com/gpu/nvidia-l40s-vs-nvidia-a16
#   RTX 3090          holynerdvana.blogspot.com/2022/10/nvidia-geforce-rtx-3090-specifications.html
#   RTX 4090, 5090    tomshardware.com, "Nvidia GeForce RTX 5090 versus RTX 4090"
#   RTX PRO 6000      topcpu.net, "Nvidia launches 96GB RTX 5090 model"
# An RTX card's FP64 is taken as 1/64 of its FP32, and its INT8 as 8 times, as on the L40S.
DATASHEETS = (
    Datasheet(Attributes("A100", (8, 0), 108, 1.41, 2039, 80), 19.5, 19.5, 624, _AMPERE),
    Datasheet(Attributes("H100", (9, 0), 132, 1.98, 3352, 80), 66.9, 66.9, 1979, _HOPPER),
    Datasheet(Attributes("H200", (9, 0), 132, 1.98, 4800, 140), 66.9, 66.9, 1979, _HOPPER),
    Datasheet(Attributes("H800", (9, 0), 132, 1.98, 3352, 80), 1, 66.9, 1979, _CAPPED_HOPPER),
    Datasheet(Attributes("H20", (9, 0), 78, 1.98, 4000, 96), 1, 44, 296, _CAPPED_HOPPER),
    Datasheet(Attributes("RTX 3090", (8, 6), 82, 1.695, 936, 24), 0.556, 35.6, 285, _GEFORCE),
    Datasheet(Attributes("RTX 4090", (8, 9), 128, 2.52, 1008, 24), 1.29, 82.6, 661, _GEFORCE),
    Datasheet(Attributes("L40S", (8, 9), 142, 2.52, 864, 45), 1.43, 91.6, 733, _GEFORCE),
    Datasheet(Attributes("RTX 5090", (12, 0), 170, 2.407, 1792, 32), 1.64, 104.8, 838, _GEFORCE),
    Datasheet(Attributes("RTX PRO 6000", (12, 0), 188, 2.6, 1792, 96), 1.95, 125, 1000, _GEFORCE),
    Datasheet(Attributes("B200", (10, 0), 148, 1.965, 7700, 180), 37, 75, 4500, _BLACKWELL),
    Datasheet(Attributes("B300", (10, 3), 148, 2.032, 7700, 270), 1.25, 75, 150, _BLACKWELL),
)


def _scaled(sheet: Datasheet, card: Attributes) -> Profile:
    """Returns a card's profile, by scaling a datasheet's rates to its clock and number of multiprocessors."""
    unit = 1e12 * card.multiprocessors / sheet.card.multiprocessors * card.gigahertz / sheet.card.gigahertz
    stages = {
        name: share * sheet.int8 * unit for name, share in sheet.shares.items() if name in profile.STAGES
    }
    return Profile(
        card.name,
        card.multiprocessors,
        memory=int(card.gibibytes * 2**30),
        copy=_COPY_SHARE * 1e9 * card.gigabytes_per_second,
        fp64=sheet.shares["fp64"] * sheet.fp64 * unit,
        fp32=sheet.shares["fp32"] * sheet.fp32 * unit,
        stages=(),
    ).with_stages(**stages)


PROFILES = {sheet.card.name: _scaled(sheet, sheet.card) for sheet in DATASHEETS}


def datasheet_for(name: str) -> Datasheet | None:
    """Returns the datasheet of the card that a name mentions, as "NVIDIA H100 PCIe" does the H100."""
    return next((x for x in DATASHEETS if re.search(rf"\bG?{x.card.name}\b", name, re.I)), None)


def profile_of(card: Attributes) -> Profile:
    """Returns the card's profile from the table, or else an estimate scaled from its nearest relative."""
    sheet = datasheet_for(card.name)
    if sheet and sheet.card.capability == card.capability:
        # The name is not enough, because laptops, PCIe boards and MIG slices bear that of a larger card.
        if (
            card.multiprocessors == sheet.card.multiprocessors
            and math.isclose(card.gigahertz, sheet.card.gigahertz, rel_tol=0.1)
            and math.isclose(card.gigabytes_per_second, sheet.card.gigabytes_per_second, rel_tol=0.1)
        ):
            return PROFILES[sheet.card.name]
    else:
        sheet = _nearest_relative(card)
    # Some devices report no clock for themselves or their memory.
    share = card.multiprocessors / sheet.card.multiprocessors
    card = card._replace(
        gigahertz=card.gigahertz or sheet.card.gigahertz,
        gigabytes_per_second=card.gigabytes_per_second or share * sheet.card.gigabytes_per_second,
    )
    return _scaled(sheet, card)._replace(from_attributes=True)


def _nearest_relative(card: Attributes) -> Datasheet:
    """Returns a datasheet for an unknown card, from the latest compute capability up to its own."""
    earlier = [x for x in DATASHEETS if x.card.capability <= card.capability] or DATASHEETS[:1]
    sheet = max(earlier, key=lambda each: each.card.capability)
    family, known_family = card.capability[0], sheet.card.capability[0]
    if family > 9 and family != known_family:
        # Only cuBLAS may know how to use the tensor cores of a later family.
        sheet = sheet._replace(int8=8 * sheet.fp32, shares=_GEFORCE | {"cublas": 1})
    # The driver's ratio replaces the datasheet's if the two disagree on whether FP64 is weak.
    ratio = card.fp32_per_fp64
    if ratio and (ratio > 8) != (sheet.fp32 > 8 * sheet.fp64):
        return sheet._replace(fp64=sheet.fp32 / ratio)
    return sheet


def named(name: str | os.PathLike[str]) -> Profile:
    """Returns the profile of the card with this name, or else the one in the file with this name.

    A path object is never taken for a card's name.
    """
    for known in PROFILES.values():
        if isinstance(name, str) and _normalized(known.name) == _normalized(name):
            return known
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return profile.read(path)
    raise ValueError(
        f"profile must be None, a file from `ozaki calibrate`, or one of {', '.join(PROFILES)}, "
        f"not {os.fspath(name)!r}, which is no card's name and no file"
    )


def _normalized(name: str) -> str:
    """Returns a card's name in a form in which the table's spelling and the driver's are equal.

    The name of a lesser card of the same family, such as a PCIe board, stays different.
    """
    endings = "80gbhbm3|sxm480gb|sxm6ac|blackwell(workstationedition)?"
    return re.sub(f"nvidia|geforce|({endings})$", "", re.sub(r"[\s_-]", "", name.lower()))
