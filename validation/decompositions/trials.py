"""The decompositions on hard matrices, with emulation forced, beside SciPy and against mpmath."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np
import scipy.linalg

import ozaki
from validation.decompositions import backward_errors, families, forward_errors
from validation.decompositions.backward_errors import Errors, in_mpmath
from validation.device import Device
from validation.output import Row
from validation.random_matrices import DTYPES, generator_for

GROUPS = {
    "decompositions": ("random", "graded spectrum", "graded entries", "clustered", "singular"),
    "exponentials": ("norm 30", "large corner", "stiff", "triangular"),
}


@dataclass(frozen=True)
class DecompositionTrial:
    group: str
    kind: str
    family: str
    order: int
    seed: int

    @property
    def name(self) -> str:
        return f"{self.group}: {self.family}, {self.kind}"

    def record(self, device: Device) -> Row:
        """Runs ozaki. Judging takes far longer, so it is left to the functions under "judges"."""
        rng = generator_for(self.name, self.seed)

        def draw(table: dict[str, families.Family], rows: int = self.order) -> np.ndarray:
            return families.draw(table[self.family], rng, rows, self.order, DTYPES[self.kind])

        if self.group == "exponentials":
            a = draw(families.EXPONENTS)
            judges = [functools.partial(_exponential, a, *_forced("expm", a, device))]
        else:
            tall, hermitian = draw(families.GENERAL, self.order * 5 // 4), draw(families.HERMITIAN)
            judges = _backward_stable(tall, hermitian, device)
            judges.append(
                functools.partial(_refined, hermitian, *_forced("eigh", hermitian, device, refine=True))
            )
        return {"name": self.name, "group": self.group, "order": self.order, "judges": judges}


def trials(order: int, seed: int) -> Iterator[DecompositionTrial]:
    for group, names in GROUPS.items():
        yield from (DecompositionTrial(group, kind, name, order, seed) for kind in DTYPES for name in names)


def _forced(function: str, a: np.ndarray, device: Device, **keywords: Any) -> tuple[list[np.ndarray], Row]:
    """Returns our results on the host, and a row that is `broken` after a warning or with no emulation."""
    with (
        ozaki.options(method="ozaki2", accuracy="entrywise", device=device.kind),
        ozaki.record() as log,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        results = getattr(ozaki.linalg, function)(device.xp.asarray(a), **keywords)
    on_host = list(map(device.to_host, results if isinstance(results, tuple) else [results]))
    if not any(report.method == "ozaki2" for report in log):
        return on_host, {"broken": "no product was emulated"}
    return on_host, {"broken": str(caught[0].message)} if caught else {}


def _result(ours: Errors, lapack: float, limit: float) -> Row:
    name, error = max(ours.items(), key=lambda item: item[1])
    message = f'"{name}" has an error of {error:.3g} u, over the bound of {limit:.3g} u'
    return {"max": error, "lapack": lapack} | ({} if error <= limit else {"broken": message})


def _by_lapack(function: str, a: np.ndarray, **keywords: Any) -> Sequence[np.ndarray]:
    if function not in ("eigh", "spectral_projector"):
        return getattr(scipy.linalg, function)(a, **keywords)
    values, vectors = scipy.linalg.eigh(a, driver="evd")  # The default driver is far less orthogonal.
    if function == "eigh":
        return values, vectors
    lowest = vectors[:, : keywords["count"]]
    return [lowest @ lowest.conj().T]


def _backward_stable(tall: np.ndarray, hermitian: np.ndarray, device: Device) -> list[functools.partial[Row]]:
    """Runs each decomposition, and returns the functions that judge the results."""

    def judge(
        label: str, function: str, errors_of: Callable[..., Errors], a: np.ndarray, **keywords: Any
    ) -> functools.partial[Row]:
        ours, mishap = _forced(function, a, device, **keywords)
        return functools.partial(
            _judged, label, errors_of, a, ours, _by_lapack(function, a, **keywords), mishap
        )

    count = int(backward_errors.gaps(hermitian).argmax()) + 1
    of_projector = functools.partial(backward_errors.of_projector, count=count)
    return [
        judge("QR", "qr", backward_errors.of_qr, tall, mode="economic"),
        judge("SVD", "svd", backward_errors.of_svd, tall, full_matrices=False),
        judge("polar", "polar", backward_errors.of_polar, tall),
        judge("eigh", "eigh", backward_errors.of_eigh, hermitian),
        judge("projector", "spectral_projector", of_projector, hermitian, count=count),
    ]


def _judged(
    label: str,
    errors_of: Callable[..., Errors],
    a: np.ndarray,
    ours: Sequence[np.ndarray],
    theirs: Sequence[np.ndarray],
    mishap: Row,
) -> Row:
    with mpmath.workprec(forward_errors.BITS):
        our_errors, their_errors = (errors_of(a, *found, widen=in_mpmath) for found in (ours, theirs))
    return {label: mishap | _result(our_errors, max(their_errors.values()), backward_errors.limit(a))}


def _refined(a: np.ndarray, ours: Sequence[np.ndarray], mishap: Row) -> Row:
    values, vectors = ours
    true, (their_values, their_vectors) = forward_errors.TrueEigenpairs(a), _by_lapack("eigh", a)
    of_values = _result(
        {"Λ": true.value_error(values)}, true.value_error(their_values), forward_errors.EIGENVALUE_LIMIT
    )
    of_vectors = _result(
        {"X": true.vector_error(vectors)}, true.vector_error(their_vectors), forward_errors.EIGENVECTOR_LIMIT
    )
    return {"refined eigenvalues": mishap | of_values, "refined eigenvectors": of_vectors}


def _exponential(a: np.ndarray, ours: Sequence[np.ndarray], mishap: Row) -> Row:
    true = forward_errors.TrueExponential(a)
    scipy_error = true.error(scipy.linalg.expm(a))
    limit = forward_errors.exponential_limit(len(a), scipy_error)
    return {"expm": mishap | _result({"exp(A)": true.error(ours[0])}, scipy_error, limit)}
