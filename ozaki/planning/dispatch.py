"""The cost model behind method="auto". It picks native, Ozaki-I or Ozaki-II, and for host arrays CPU or GPU.

Estimates follow from the shape and a fixed profile of the card, never from timings.
"""

import math
import os
from typing import NamedTuple

from ozaki.core.cards import PROFILES
from ozaki.core.profile import CUBLAS_BYTES, Profile
from ozaki.core.stack import Shape
from ozaki.planning import budgets
from ozaki.planning.proof import Promise
from ozaki.planning.tiling import STRIP, TILE, TILE_OVERHEAD, padded
from ozaki.schemes.scheme import CHUNK, Kinds, Scheme

# This profile stands in where no card is known.
H200 = PROFILES["H200"]
# This maps each of a profile's ways of making INT8 products to its kernel's source file, or to "cublas".
GEMMS = {"wgmma": "multiply_hopper", "mma": "multiply_ampere", "cublas": "cublas"}

# The host's own work makes every emulated call take at least this long.
HOST_WORK_SECONDS = 60e-6
# That least time is raised by this margin where FP64 is strong, since so short a product has little to gain.
STRONG_FP64_MARGIN_SECONDS = 50e-6
# The GPU stands idle for this long between the kernels of an emulated product.
LAUNCH_SECONDS = 26e-6
# It stands idle this much longer when the host must pick the budget.
PLANNING_SECONDS = 120e-6
# The host takes this long to queue one of cuBLAS's INT8 products, and the reduction that follows it.
CUBLAS_CALL_SECONDS = 23e-6
# A triangular factor's short rows always need a proof entry by entry, and repairs. That takes a fixed time,
# plus the time to move so many bytes for each entry of the result.
SHORT_ROWS_SECONDS = 300e-6
SHORT_ROWS_BYTES = 20

# Every native call takes this long besides its arithmetic.
NATIVE_CALL_SECONDS = 5e-6
# cuBLAS works in square tiles of this side, and each tile costs as much as so many further columns of k.
NATIVE_TILE = 64
NATIVE_TILE_OVERHEAD = 45
# A tile of double-precision complex numbers is only this long on one of its sides.
NARROW_NATIVE_TILE = 32
# cuBLAS takes longer by these shares if the result's leading dimension is odd, or for real data if k is.
ODD_REAL_PENALTY = 0.33
ODD_COMPLEX_PENALTY = 0.15
# For real data that is not odd, it takes longer by this share if m or n is no multiple of the tile.
PARTIAL_TILE_PENALTY = 0.1
# ZGEMM with k under 512 takes longer by this share on a result of side 16384, and no longer up to 4096.
SHORT_COMPLEX_PENALTY = 0.2
# trmm takes this share of gemm's time.
TRMM_SHARE = 0.56

# These rates are those of a fast CPU, so that a product of host arrays leaves it only for a sure gain.
HOST_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
HOST_FLOPS = 7e10 * HOST_CORES
HOST_BANDWIDTH = 2e10
# Host arrays cross to the GPU at so many bytes a second, and a call that sends them takes this long besides.
HOST_LINK = 7.5e9
HOST_CALL_SECONDS = 5e-4
# Emulating on the CPU, with the NumPy reference, takes this many times as long as the CPU's BLAS.
REFERENCE_SLOWDOWN = 50


class Card(NamedTuple):
    """All that a program depends on about one GPU.

    Attributes:
        number: Its CUDA device number.
        name: The driver's name for it.
        capability: Its compute capability.
        memory: Its memory, in bytes.
        profile: The rates by which its products are planned.
        gemm: The source file of the kernel that makes its INT8 products, or "cublas".
        multiprocessors: How many it really has, whatever the profile says.
    """

    number: int
    name: str
    capability: tuple[int, int]
    memory: int
    profile: Profile
    gemm: str
    multiprocessors: int = H200.multiprocessors

    @property
    def stages(self) -> list[str]:
        """Returns the ways of making INT8 products that this card can run, as keys of `GEMMS`."""
        return [stage for stage in GEMMS if stage != "wgmma" or self.capability == (9, 0)]

    def planned_as(self, profile: Profile | None) -> "Card":
        """Returns this card with another profile, and the fastest of its INT8 kernels that can run here."""
        if profile is None:
            return self
        gemm = next((GEMMS[stage] for stage, _ in profile.stages if stage in self.stages), self.gemm)
        return self._replace(profile=profile, gemm=gemm)

    @property
    def architecture(self) -> str:
        """Returns the name that NVRTC compiles for, such as "sm_80". Hopper's wgmma needs "sm_90a"."""
        major, minor = self.capability
        return "sm_90a" if self.capability == (9, 0) else f"sm_{major}{minor}"

    @property
    def obstacle(self) -> str | None:
        """Returns why this card cannot emulate, or None if it can."""
        if self.capability >= (8, 0):
            return None
        return f"there is no INT8 kernel for {self.name} ({self.architecture}); the oldest is for sm_80"


class Work(NamedTuple):
    """All that the cost model needs to know about a product.

    Attributes:
        shape: Its sizes.
        kinds: Whether each factor is complex.
        precision: The bits in the significand of the result's type.
        share: The share of the result that is computed, which is a half for one triangle.
        prepared: Whether each factor is measured and encoded already.
        column_major: Whether the calling function makes a column-major result when it is given no `out`. The
            layout of an actual `out` must not change the plan.
        fill: The share of the product's blocks in which neither factor is all zero.
        triangular: Whether a factor is triangular, so that the BLAS does half the work.
    """

    shape: Shape
    kinds: Kinds
    precision: int
    share: float = 1.0
    prepared: tuple[bool, bool] = (False, False)
    column_major: bool = False
    fill: float = 1.0
    triangular: bool = False

    @property
    def real_bytes(self) -> int:
        """Returns the size of one real number in the result's precision."""
        return 8 if self.precision == 53 else 4

    @property
    def result_parts(self) -> int:
        """Returns how many real numbers make an entry of the result: 2 if it is complex, and otherwise 1."""
        return 2 if any(self.kinds) else 1

    @property
    def entries(self) -> float:
        """Returns about how many entries are computed, over the whole batch."""
        return self.shape.count * self.shape.m * self.shape.n * self.share

    @property
    def flops(self) -> float:
        """Returns the real operations that those entries take natively, if both factors are dense."""
        return (8 if any(self.kinds) else 2) * self.entries * self.shape.k

    @property
    def native_flops(self) -> float:
        """Returns `flops`, less what the BLAS saves on a triangular factor."""
        return self.flops * (TRMM_SHARE if self.triangular else 1)

    @property
    def factor_bytes(self) -> float:
        """Returns the size of both factors together."""
        left_count, right_count = self.shape.factor_counts
        left_parts, right_parts = (2 if is_complex else 1 for is_complex in self.kinds)
        real_rows = left_count * self.shape.m * left_parts + right_count * self.shape.n * right_parts
        return self.real_bytes * real_rows * self.shape.k

    @property
    def bytes(self) -> float:
        """Returns the size of both factors and the whole result together."""
        return self.factor_bytes + self.real_bytes * self.entries / self.share * self.result_parts


def native_seconds(card: Profile, work: Work) -> float:
    """Returns the estimated time of the product in cuBLAS, which arithmetic or memory may limit."""
    rate = card.fp64 if work.precision == 53 else card.fp32
    arithmetic = work.native_flops * _native_slowdown(card, work) / rate
    return NATIVE_CALL_SECONDS + max(arithmetic, work.bytes / card.bandwidth)


def _native_slowdown(card: Profile, work: Work) -> float:
    """Returns how many times as long cuBLAS's arithmetic takes on this shape as at its sustained rate."""
    m, n, k = work.shape.m, work.shape.n, work.shape.k
    narrow = NARROW_NATIVE_TILE if any(work.kinds) and work.precision == 53 else NATIVE_TILE
    tiled = min(padded(m, NATIVE_TILE) * padded(n, narrow), padded(m, narrow) * padded(n, NATIVE_TILE))
    slowdown = tiled / (m * n) * (k + NATIVE_TILE_OVERHEAD) / k
    is_leading_odd = (m if work.column_major else n) % 2
    if any(work.kinds):
        if is_leading_odd:
            slowdown *= 1 + ODD_COMPLEX_PENALTY
        if work.precision == 53 and k < 512:
            slowdown *= 1 + SHORT_COMPLEX_PENALTY * min(max(math.sqrt(m * n) - 4096, 0) / (16384 - 4096), 1)
    elif is_leading_odd or k % 2:
        slowdown *= 1 + ODD_REAL_PENALTY
    elif m % NATIVE_TILE or n % NATIVE_TILE:
        slowdown *= 1 + PARTIAL_TILE_PENALTY
    # These corrections are fitted to fast arithmetic, and do not hold for weak FP64.
    return 1 if card.has_weak_fp64 and work.precision == 53 else slowdown


def gemm_seconds(card: Profile, work: Work) -> float:
    """Returns the estimated time of one INT8 product, over the whole batch."""
    shape = work.shape
    entries = shape.count * padded(shape.m, TILE) * padded(shape.n, TILE) * work.share
    if card.stage == "cublas":
        # cuBLAS skips no blocks of zeros, so the fill does not count.
        return entries * (2 * padded(shape.k, CHUNK) / card.int8 + CUBLAS_BYTES / card.bandwidth)
    return 2 * entries * (max(padded(shape.k, CHUNK) * work.fill, CHUNK) + TILE_OVERHEAD) / card.int8


def emulated_seconds(card: Profile, work: Work, scheme: Scheme) -> float:
    """Returns the estimated time to measure, encode, multiply and decode the product under this scheme."""
    shape = work.shape
    # Two multiprocessors share a tile, and a last wave of tiles takes as long as a full one.
    tiles = shape.count * scheme.planes * -(-shape.m // TILE) * -(-shape.n // TILE) * work.share
    waves = tiles / (card.multiprocessors / 2)
    multiplying = scheme.gemms * gemm_seconds(card, work) * math.ceil(waves) / waves
    busy = multiplying + _streaming_seconds(card, work, scheme)
    idle = LAUNCH_SECONDS
    if scheme.method == "ozaki1":
        idle += PLANNING_SECONDS

    host = HOST_WORK_SECONDS
    if card.stage == "cublas" and not scheme.floating:
        host += scheme.gemms * CUBLAS_CALL_SECONDS
    if not card.has_weak_fp64:
        host += STRONG_FP64_MARGIN_SECONDS
    return max(idle + busy, host)


def _streaming_seconds(card: Profile, work: Work, scheme: Scheme) -> float:
    """Returns the estimated time of measuring, encoding and decoding, which memory or weak FP64 limits."""
    shape = work.shape
    bytes_moved = 0.0
    fp64_instructions = 0.0
    sides = zip((shape.m, shape.n), shape.factor_counts, work.kinds, (scheme.left, scheme.right), strict=True)
    for (rows, count, is_complex, encoding), prepared in zip(sides, work.prepared, strict=True):
        if not prepared:
            parts = 2 if is_complex else 1
            entries = count * padded(rows, STRIP) * padded(shape.k, CHUNK) * work.share
            # A factor is read twice, to measure it and to encode it, and its planes are written.
            bytes_moved += entries * (2 * work.real_bytes * parts + encoding.planes)
            fp64_instructions += entries * parts * 6 * encoding.digits
    # The sums are written and read back. Residues count for less, being stored while the next tile runs.
    sum_bytes = scheme.planes * scheme.sum_bytes * (2 if scheme.wide else 1.3)
    result_bytes = 0 if scheme.floating else work.real_bytes * work.result_parts
    bytes_moved += work.entries * (sum_bytes + result_bytes)
    return max(bytes_moved / card.bandwidth, 2 * fp64_instructions / card.fp64)


def estimates(
    card: Profile, work: Work, accuracy: str | int, native_allowed: bool = True
) -> dict[str, float]:
    """Returns the seconds that each method should take on well-scaled data, by the method's name."""
    seconds = {"native": native_seconds(card, work)} if native_allowed else {}
    for method in ("ozaki2", "ozaki1"):
        promise = Promise(method, accuracy, work.precision, work.kinds, k=work.shape.k, least_k=work.shape.k)
        seconds[method] = emulated_seconds(card, work, budgets.ordinary(promise))
        if work.triangular and accuracy == "entrywise":
            seconds[method] += SHORT_ROWS_SECONDS + work.entries * SHORT_ROWS_BYTES / card.bandwidth
    return seconds


def choose(card: Profile, work: Work, accuracy: str | int, native_allowed: bool) -> tuple[str, str]:
    """Returns the method that should be fastest, and the reason in words for the report."""
    seconds = estimates(card, work, accuracy, native_allowed)
    best = min(seconds, key=seconds.__getitem__)
    times = ", ".join(f"{method} {1e3 * time:.3g} ms" for method, time in seconds.items())
    return best, f"{best} should be fastest: {times}"


def worth_a_gpu(card: Profile, work: Work, emulated: bool) -> bool:
    """Returns whether host arrays are multiplied sooner on `card`, copies included, than on the CPU.

    `emulated` says that the CPU would have to emulate the product, and could not use its BLAS.
    """
    if not work.flops:
        return False
    on_cpu = max(work.native_flops * work.real_bytes / 8 / HOST_FLOPS, work.bytes / HOST_BANDWIDTH)
    if emulated:
        on_cpu *= REFERENCE_SLOWDOWN
    scheme = budgets.ordinary(Promise("ozaki2", "normwise", work.precision, work.kinds, k=1, least_k=1))
    on_gpu = min(native_seconds(card, work), emulated_seconds(card, work, scheme))
    return HOST_CALL_SECONDS + work.bytes / HOST_LINK + on_gpu < on_cpu
