"""The work of real programs, each against the CuPy or cuBLAS call that does the same."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

import ozaki
from benchmarks import columns
from benchmarks.case import Case, Settings, Suite
from benchmarks.job import Job, gemm_job, random_array, random_matmul_job
from benchmarks.measure import against_native
from validation.cublas import Cublas
from validation.device import Device
from validation.random_matrices import DTYPES


def ladder(subscripts: str, occupied: int, virtual: int, device: Device) -> Job:
    """The particle-particle ladder, the largest contraction of coupled cluster."""
    amplitudes = random_array(device, (occupied, occupied, virtual, virtual), np.float64)
    integrals = random_array(device, (virtual,) * 4, np.float64)
    return Job(
        functools.partial(ozaki.einsum, subscripts, amplitudes, integrals),
        functools.partial(device.xp.einsum, subscripts, amplitudes, integrals),
        (amplitudes, integrals),
        subscripts,
    )


def rank_k(kind: str, n: int, k: int, device: Device) -> Job:
    a = random_array(device, (k, n), DTYPES[kind]).T
    return Job(
        functools.partial(ozaki.zherk if kind == "complex" else ozaki.dsyrk, 1.0, a),
        functools.partial(Cublas(device).rank_k, a),
        (a, a.T),
        conjugate=(False, True),
        upper_only=True,
    )


def prepared(m: int, n: int, device: Device) -> Job:
    job = random_matmul_job(device, "real", m, n, m)
    a, b = job.operands
    return replace(job, ours=functools.partial(ozaki.matmul, ozaki.prepare(a, "left"), b))


def from_host(n: int, device: Device) -> Job:
    xp = device.xp
    a, b = (device.to_host(random_array(device, (n, n), np.complex128)).T for _ in range(2))
    return Job(
        functools.partial(ozaki.zgemm, 1.0, a, b, device=device.kind),
        lambda: device.to_host(xp.matmul(xp.asarray(b.T), xp.asarray(a.T))).T,
        (a, b),
    )


def cases(settings: Settings) -> list[Case]:
    case, partial = functools.partial(against_native, settings=settings), functools.partial
    small, medium, large = map(settings.size, (2048, 8192, 16384))
    # Each axis of the contraction's matrices is two axes of a tensor.
    occupied, virtual = (max(1, round(size / settings.shrink**0.5)) for size in (42, 128))
    workspace = max(2**31 // settings.shrink**2, 2**24)
    return [
        *(
            case(
                f"einsum {pattern}, o = {occupied}, v = {virtual}",
                partial(ladder, pattern, occupied, virtual),
                goal=1.2,
            )
            for pattern in ("ijcd,abcd->ijab", "ijcd,acbd->ijab")
        ),
        case(f"zherk {medium}, k = {large}", partial(rank_k, "complex", medium, large), goal=2.2),
        case(f"dsyrk {medium}, k = {large}", partial(rank_k, "real", medium, large), goal=1.2),
        case(
            f"batch of 16 complex {small}",
            lambda device: random_matmul_job(device, "complex", small, small, small, batch=16),
            goal=1.5,
        ),
        case(f"sgemm {medium}", lambda device: gemm_job(device, np.float32, medium), goal=2),
        case(f"prepared {large}² by {small} columns", partial(prepared, large, small), goal=1.3),
        case(
            f"dgemm {large} in {workspace / 2**30:.2g} GiB",
            lambda device: gemm_job(device, np.float64, large),
            goal=1.4,
            workspace=workspace,
        ),
        case(f"zgemm {large}, NumPy in and out", partial(from_host, large), goal=1.5),
    ]


SUITE = Suite(
    "contractions, rank-k updates, batches, prepared operands, little memory and host arrays",
    cases,
    columns.SPEED | columns.GOAL | columns.PLAN | columns.TIME_BY_STAGE | columns.ERROR,
)
