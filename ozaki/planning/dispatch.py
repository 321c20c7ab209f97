"""The cost model behind method="auto": native, Ozaki-I or Ozaki-II, and for host arrays, CPU or GPU.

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
from ozaki.planning.tiling import TILE, TILE_OVERHEAD, padded
from ozaki.schemes.scheme import CHUNK, Kinds, Scheme

H200 = PROFILES["H200"]  # stands in where no card is known
GEMMS = {"wgmma": "multiply_hopper", "mma": "multiply_ampere", "cublas": "cublas"}  # for each stage

HOST_WORK_SECONDS = 60e-6  # no emulated call is shorter
CLOSE_RACE_SECONDS = 50e-6  # on top, where FP64 is strong and so short a product has little to gain
LAUNCH_SECONDS = 26e-6  # what the GPU loses between the kernels of one
PLANNING_SECONDS = 120e-6  # and what it loses more when the host must pick the budget
NATIVE_CALL_SECONDS = 5e-6
CUBLAS_CALL_SECONDS = 23e-6  # for the host to queue one INT8 product and its reduction
NATIVE_TILE, NATIVE_TILE_OVERHEAD = 64, 45
# How much longer cuBLAS takes if the result's leading dimension is odd, or for real data if k is.
ODD_REAL, ODD_COMPLEX = 0.33, 0.15
RAGGED_REAL = 0.1  # and if only the result is off its tile grid
# ZGEMM with k under 512 is this much slower on a result of side 16384, and no slower up to 4096.
SHORT_COMPLEX = 0.2
TRMM_SHARE = 0.56  # of gemm's time
# A triangle's short rows always need a proof entry by entry, and repairs: a time, and bytes for each entry.
SHORT_ROWS_SECONDS, SHORT_ROWS_BYTES = 300e-6, 20
# A quick CPU, so that a host product leaves it only for a sure gain.
HOST_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
HOST_FLOPS, HOST_BANDWIDTH, HOST_LINK, HOST_CALL_SECONDS = 7e10 * HOST_CORES, 2e10, 7.5e9, 5e-4
REFERENCE_SLOWDOWN = 50  # beside the CPU's BLAS


class Card(NamedTuple):
    """A GPU, as far as programs depend on it."""

    number: int
    name: str
    capability: tuple[int, int]
    memory: int
    profile: Profile
    gemm: str  # the source file of its INT8 kernel, or "cublas"
    multiprocessors: int = H200.multiprocessors  # its own, whatever the profile

    @property
    def stages(self) -> list[str]:
        """Those that it can run."""
        return [stage for stage in GEMMS if stage != "wgmma" or self.capability == (9, 0)]

    def planned_as(self, profile: Profile | None) -> "Card":
        """With this profile, and the fastest of its stages that the card can run."""
        if profile is None:
            return self
        gemm = next((GEMMS[stage] for stage, _ in profile.stages if stage in self.stages), self.gemm)
        return self._replace(profile=profile, gemm=gemm)

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability) + "a" * (self.capability == (9, 0))

    @property
    def obstacle(self) -> str | None:
        """Why this card cannot emulate, if it cannot."""
        if self.capability >= (8, 0):
            return None
        return f"there is no INT8 kernel for {self.name} ({self.architecture}); the oldest is for sm_80"


class Work(NamedTuple):
    """A product, as far as its cost goes."""

    shape: Shape
    kinds: Kinds
    precision: int
    share: float = 1.0  # of the result that is computed
    prepared: tuple[bool, bool] = (False, False)
    column_major: bool = False  # how the result usually lies; an actual `out` must not sway the plan
    fill: float = 1.0  # the share of its blocks in which neither factor is all zero
    triangular: bool = False  # whether a factor is, so that the BLAS does half the work

    @property
    def real_bytes(self) -> int:
        return 8 if self.precision == 53 else 4

    @property
    def entries(self) -> float:
        return self.shape.count * self.shape.m * self.shape.n * self.share

    @property
    def flops(self) -> float:
        return (8 if any(self.kinds) else 2) * self.entries * self.shape.k

    @property
    def native_flops(self) -> float:
        return self.flops * (TRMM_SHARE if self.triangular else 1)

    @property
    def factor_bytes(self) -> float:
        shape, (left, right) = self.shape, self.shape.factor_counts
        rows = left * shape.m * (1 + self.kinds[0]) + right * shape.n * (1 + self.kinds[1])
        return self.real_bytes * rows * shape.k

    @property
    def bytes(self) -> float:
        return self.factor_bytes + self.real_bytes * self.entries / self.share * (1 + any(self.kinds))


def native_seconds(card: Profile, work: Work) -> float:
    rate = card.fp64 if work.precision == 53 else card.fp32
    m, n, k = work.shape[:3]
    padding = padded(m, NATIVE_TILE) / m * padded(n, NATIVE_TILE) / n * (k + NATIVE_TILE_OVERHEAD) / k
    odd = (m if work.column_major else n) % 2
    real = ODD_REAL if odd or k % 2 else RAGGED_REAL * bool(m % NATIVE_TILE or n % NATIVE_TILE)
    padding *= 1 + (ODD_COMPLEX * odd if any(work.kinds) else real)
    if any(work.kinds) and work.precision == 53 and k < 512:
        padding *= 1 + SHORT_COMPLEX * min(max(math.sqrt(m * n) - 4096, 0) / (16384 - 4096), 1)
    if card.has_weak_fp64 and work.precision == 53:  # those corrections are fitted to cards with strong FP64
        padding = 1
    return NATIVE_CALL_SECONDS + max(work.native_flops * padding / rate, work.bytes / card.bandwidth)


def gemm_seconds(card: Profile, work: Work) -> float:
    """One INT8 product of the whole batch."""
    shape = work.shape
    entries = shape.count * padded(shape.m, TILE) * padded(shape.n, TILE) * work.share
    if card.stage == "cublas":  # which skips no zeros
        return entries * (2 * padded(shape.k, CHUNK) / card.int8 + CUBLAS_BYTES / card.bandwidth)
    return 2 * entries * (max(padded(shape.k, CHUNK) * work.fill, CHUNK) + TILE_OVERHEAD) / card.int8


def emulated_seconds(card: Profile, work: Work, scheme: Scheme) -> float:
    shape = work.shape
    tiles = shape.count * scheme.planes * -(-shape.m // TILE) * -(-shape.n // TILE) * work.share
    waves = tiles / (card.multiprocessors / 2)
    multiply = scheme.gemms * gemm_seconds(card, work) * -(-waves // 1) / waves

    moved, fp64_steps = 0.0, 0.0
    sides = zip((shape.m, shape.n), shape.factor_counts, work.kinds, (scheme.left, scheme.right), strict=True)
    for (rows, count, is_complex, encoding), prepared in zip(sides, work.prepared, strict=True):
        if not prepared:
            entries = count * padded(rows, 32) * padded(shape.k, CHUNK) * work.share
            moved += entries * (2 * work.real_bytes * (1 + is_complex) + encoding.planes)
            fp64_steps += entries * (1 + is_complex) * 6 * encoding.digits
    # Residues are stored while the next tile runs.
    sum_bytes = scheme.planes * scheme.sum_bytes * (2 if scheme.wide else 1.3)
    moved += work.entries * (sum_bytes + work.real_bytes * (1 + any(work.kinds)) * (not scheme.floating))
    idle = LAUNCH_SECONDS + PLANNING_SECONDS * (scheme.method == "ozaki1")
    busy = multiply + max(moved / card.bandwidth, 2 * fp64_steps / card.fp64)
    calls = scheme.gemms * (card.stage == "cublas" and not scheme.floating)
    host = HOST_WORK_SECONDS + calls * CUBLAS_CALL_SECONDS + CLOSE_RACE_SECONDS * (not card.has_weak_fp64)
    return max(idle + busy, host)


def estimates(
    card: Profile, work: Work, accuracy: str | int, native_allowed: bool = True
) -> dict[str, float]:
    """The seconds that each method should take on well-scaled data."""
    seconds = {"native": native_seconds(card, work)} if native_allowed else {}
    for method in ("ozaki2", "ozaki1"):
        promise = Promise(method, accuracy, work.precision, work.kinds, work.shape.k, work.shape.k)
        seconds[method] = emulated_seconds(card, work, budgets.ordinary(promise))
        if work.triangular and accuracy == "entrywise":
            seconds[method] += SHORT_ROWS_SECONDS + work.entries * SHORT_ROWS_BYTES / card.bandwidth
    return seconds


def choose(card: Profile, work: Work, accuracy: str | int, native_allowed: bool) -> tuple[str, str]:
    """The method that should be fastest, and the reason in words."""
    seconds = estimates(card, work, accuracy, native_allowed)
    best = min(seconds, key=seconds.__getitem__)
    times = ", ".join(f"{method} {1e3 * time:.3g} ms" for method, time in seconds.items())
    return best, f"{best} should be fastest: {times}"


def worth_a_gpu(card: Profile, work: Work, emulated: bool) -> bool:
    """Whether host arrays are multiplied sooner on `card`, copies included, than on the CPU."""
    if not work.flops:
        return False
    on_cpu = max(work.native_flops * work.real_bytes / 8 / HOST_FLOPS, work.bytes / HOST_BANDWIDTH)
    scheme = budgets.ordinary(Promise("ozaki2", "normwise", work.precision, work.kinds, 1, 1))
    on_gpu = min(native_seconds(card, work), emulated_seconds(card, work, scheme))
    return HOST_CALL_SECONDS + work.bytes / HOST_LINK + on_gpu < on_cpu * (
        REFERENCE_SLOWDOWN if emulated else 1
    )
