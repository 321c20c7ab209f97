"""Each decomposition's matrix, the calls that compete on it, and the residual that judges them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import scipy.linalg

import ozaki
from validation import frobenius, spectra
from validation.device import Array, Device

OCCUPIED_SHARE, GAP = 1 / 4, 0.02  # These describe the projector's spectrum.


@dataclass(frozen=True)
class Problem:
    a: Array
    ours: Callable[[], Any]
    native: Callable[[], Any] | None
    residual: Callable[[Any], float]  # It takes the result of either call.
    limit: float = frobenius.LIMIT
    peer: str | None = None  # This names the method of `Cusolver` that competes too.
    peer_residual: Callable[[Any], float] | None = None  # This is for a peer with another kind of result.


def _general(device: Device, dtype: Any, rows: int, columns: int, decades: int) -> Array:
    if not decades:
        return spectra.gaussian(device.rng, rows, columns, dtype)
    values = spectra.decades(min(rows, columns), decades)
    return spectra.with_singular_values(device.rng, rows, columns, values, dtype, device.xp)


def qr(device: Device, dtype: Any, rows: int, columns: int, decades: int = 0) -> Problem:
    a = _general(device, dtype, rows, columns, decades)

    def gram_residual(packed_and_tau: tuple[Array, Array]) -> float:
        r = device.xp.triu(packed_and_tau[0][:columns])
        return frobenius.distance(r.conj().T @ r, a.conj().T @ a)

    return Problem(
        a,
        lambda: ozaki.linalg.qr(a, mode="economic"),
        lambda: device.xp.linalg.qr(a),
        lambda result: frobenius.of_qr(a, *result),
        peer="geqrf",
        peer_residual=gram_residual,
    )


def svd(device: Device, dtype: Any, order: int, decades: int = 0) -> Problem:
    a = _general(device, dtype, order, order, decades)
    return Problem(
        a,
        lambda: ozaki.linalg.svd(a),
        lambda: device.xp.linalg.svd(a),
        lambda result: frobenius.of_svd(a, *result),
        peer="gesvdp",
    )


def polar(device: Device, dtype: Any, order: int) -> Problem:
    """CuPy has no polar decomposition, so only a newer cuSOLVER competes."""
    a = spectra.gaussian(device.rng, order, order, dtype)
    return Problem(
        a, lambda: ozaki.linalg.polar(a), None, lambda result: frobenius.of_polar(a, *result), peer="polar"
    )


def eigh(device: Device, dtype: Any, order: int) -> Problem:
    a = spectra.hermitian_part(spectra.gaussian(device.rng, order, order, dtype))
    return Problem(
        a,
        lambda: ozaki.linalg.eigh(a),
        lambda: device.xp.linalg.eigh(a),
        lambda result: frobenius.of_eigh(a, *result),
        peer="syevd",
    )


def projector(device: Device, dtype: Any, order: int) -> Problem:
    count = max(1, int(OCCUPIED_SHARE * order))
    levels = spectra.levels_with_gap(order, count, GAP)
    a = spectra.with_eigenvalues(device.rng, levels, dtype, device.xp)
    lowest_sum = float(levels[:count].sum())

    def by_diagonalizing() -> Array:
        occupied = device.xp.linalg.eigh(a)[1][:, :count]
        return occupied @ occupied.conj().T

    def residual(p: Array) -> float:
        # The trace of AP tells the lowest levels from any others.
        energy_error = abs(complex((a.conj() * p).sum()) / lowest_sum - 1)
        return max(frobenius.of_projector(a, p, count), energy_error)

    ours = functools.partial(ozaki.linalg.spectral_projector, a, count)
    return Problem(a, ours, by_diagonalizing, residual, frobenius.PROJECTOR_LIMIT)


def expm(device: Device, dtype: Any, order: int) -> Problem:
    """The matrix has a 2-norm of about 1, so its series gives the right result on some vectors."""
    a = spectra.gaussian(device.rng, order, order, dtype)
    a *= order**0.5 / 2 / frobenius.norm(a)

    def native() -> Array:
        if not device.is_gpu:
            return scipy.linalg.expm(a)
        import torch

        return device.xp.from_dlpack(torch.linalg.matrix_exp(torch.from_dlpack(a)))

    vectors = spectra.gaussian(device.rng, order, 16, dtype)
    term = expected = vectors
    for power in range(1, 30):
        term = a @ term / power
        expected = expected + term
    return Problem(
        a, lambda: ozaki.linalg.expm(a), native, lambda found: frobenius.distance(found @ vectors, expected)
    )
