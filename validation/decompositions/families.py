"""Families of hard matrices, in any of the four types. Their ranges follow the type's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from validation import spectra


@dataclass(frozen=True)
class Draw:
    """A source of matrices of one shape. They are made in double precision, and rounded to `dtype` last."""

    rng: np.random.Generator
    rows: int
    columns: int
    dtype: np.dtype[Any]

    @property
    def rank(self) -> int:
        return min(self.rows, self.columns)

    @property
    def digits(self) -> int:
        return np.finfo(self.dtype).precision + 1

    @property
    def double(self) -> np.dtype[Any]:
        return np.result_type(self.dtype, np.float64)

    def gaussian(self) -> np.ndarray:
        return spectra.gaussian(self.rng, self.rows, self.columns, self.double)

    def hermitian(self) -> np.ndarray:
        return spectra.hermitian_part(self.gaussian())

    def singular_values(self, values: np.ndarray) -> np.ndarray:
        return spectra.with_singular_values(self.rng, self.rows, self.columns, values, self.double)

    def eigenvalues(self, values: np.ndarray) -> np.ndarray:
        return spectra.with_eigenvalues(self.rng, values, self.double)

    def signs(self) -> np.ndarray:
        return self.rng.choice([-1.0, 1.0], self.rank)

    def scales(self, count: int) -> np.ndarray:
        """Returns factors in random order, which span twice the type's digits."""
        return self.rng.permutation(spectra.decades(count, 2 * self.digits))

    def clusters(self) -> np.ndarray:
        """Returns values about 1, 2 and 3, at distances that range from 1e-3 down to rounding."""
        offsets = 1e-3 * self.rng.permutation(spectra.decades(self.rank, self.digits - 2))
        return 1 + np.arange(self.rank) % 3 + offsets

    def tiny(self, a: np.ndarray) -> np.ndarray:
        """Scales the matrix so that its entries are barely normal, and their squares underflow."""
        return a * (1e3 * float(np.finfo(self.dtype).smallest_normal))

    def subnormal(self, a: np.ndarray) -> np.ndarray:
        return a * (1e-3 * float(np.finfo(self.dtype).smallest_normal))

    def huge(self, a: np.ndarray) -> np.ndarray:
        """Scales the matrix so that its 2-norm is a quarter of the largest number."""
        return a / np.linalg.norm(a, 2) * (float(np.finfo(self.dtype).max) / 4)


Family = Callable[[Draw], np.ndarray]


def _kahan(draw: Draw) -> np.ndarray:
    """Kahan's triangle is nearly singular, though no entry of its diagonal shows it."""
    shape, sine = (draw.rows, draw.columns), 0.6
    triangle = np.eye(*shape) - np.sqrt(1 - sine**2) * np.triu(np.ones(shape), 1)
    return sine ** np.arange(draw.rows)[:, None] * triangle


def _repeated_columns(draw: Draw) -> np.ndarray:
    """Some columns are zero, and the others each come several times."""
    return draw.gaussian()[:, np.arange(draw.columns) // 3] * (np.arange(draw.columns) % 5 != 0)


def _one_entry(draw: Draw) -> np.ndarray:
    a = np.zeros((draw.rows, draw.columns))
    a[-1, -1] = -3
    return a


GENERAL: dict[str, Family] = {
    "random": Draw.gaussian,
    "graded spectrum": lambda d: d.singular_values(spectra.decades(d.rank, d.digits)),
    "half graded spectrum": lambda d: d.singular_values(spectra.decades(d.rank, d.digits / 2)),
    "graded rows": lambda d: d.scales(d.rows)[:, None] * d.gaussian(),
    "graded columns": lambda d: d.gaussian() * d.scales(d.columns),
    "graded entries": lambda d: np.sqrt(np.outer(d.scales(d.rows), d.scales(d.columns))) * d.gaussian(),
    "clustered": lambda d: d.singular_values(d.clusters()),
    "orthonormal": lambda d: d.singular_values(np.ones(d.rank)),
    "singular": lambda d: d.singular_values(np.linspace(1, 2, (d.rank + 1) // 2)),
    "one small value": lambda d: d.singular_values(np.append(np.ones(d.rank - 1), 10.0 ** (2 - d.digits))),
    "rank one": lambda d: d.singular_values(np.ones(1)),
    "constant": lambda d: np.full((d.rows, d.columns), 0.1),
    "repeated columns": _repeated_columns,
    "Kahan": _kahan,
    "shift": lambda d: np.eye(d.rows, d.columns, 1),
    "one entry": _one_entry,
    "tiny": lambda d: d.tiny(d.gaussian()),
    "subnormal": lambda d: d.subnormal(d.gaussian()),
    "huge": lambda d: d.huge(d.gaussian()),
    "zero": lambda d: np.zeros((d.rows, d.columns)),
}


def _graded_hermitian(draw: Draw) -> np.ndarray:
    scales = np.sqrt(draw.scales(draw.rows))
    return np.outer(scales, scales) * draw.hermitian()


def _wilkinson(draw: Draw) -> np.ndarray:
    """Wilkinson's tridiagonal matrix has pairs of eigenvalues that agree to many digits."""
    order = draw.rows
    return np.diag(abs(np.arange(order) - (order - 1) / 2)) + np.eye(order, k=1) + np.eye(order, k=-1)


HERMITIAN: dict[str, Family] = {
    "random": Draw.hermitian,
    "graded spectrum": lambda d: d.eigenvalues(d.signs() * spectra.decades(d.rank, d.digits)),
    "graded entries": _graded_hermitian,
    "clustered": lambda d: d.eigenvalues(d.clusters()),
    "two levels": lambda d: d.eigenvalues((-1.0) ** np.arange(d.rank)),
    "shifted": lambda d: d.hermitian() + 10.0 ** (d.digits / 2) * np.eye(d.rows),
    "singular": lambda d: d.eigenvalues(np.maximum(np.linspace(-1, 1, d.rank), 0)),
    "rank one": lambda d: d.eigenvalues(-np.eye(d.rank)[0]),
    "constant": GENERAL["constant"],
    "Wilkinson": _wilkinson,
    "diagonal": lambda d: np.diag(d.rng.integers(-2, 3, d.rank)),
    "identity": lambda d: np.eye(d.rows),
    "tiny": lambda d: d.tiny(d.hermitian()),
    "subnormal": lambda d: d.subnormal(d.hermitian()),
    "huge": lambda d: d.huge(d.hermitian()),
    "zero": GENERAL["zero"],
}


def _of_norm(draw: Draw, norm: float) -> np.ndarray:
    a = draw.gaussian()
    return a * (norm / np.linalg.norm(a, 2))


def _large_corner(draw: Draw) -> np.ndarray:
    """Scaling this block triangle by its norm would lose the diagonal blocks."""
    a, half = _of_norm(draw, 1), draw.rows // 2
    a[half:, :half] = 0
    a[:half, half:] *= 10.0 ** (0.75 * draw.digits)
    return a


def _markov_generator(draw: Draw) -> np.ndarray:
    rates = 10.0 ** draw.rng.uniform(-3, 2, (draw.rows, draw.rows))
    return rates - np.diag(rates.sum(1))


def _skew_hermitian(draw: Draw) -> np.ndarray:
    a = _of_norm(draw, 50)
    return a - a.conj().T


EXPONENTS: dict[str, Family] = {
    "norm 1e-3": lambda d: _of_norm(d, 1e-3),
    "norm 1": lambda d: _of_norm(d, 1),
    "norm 30": lambda d: _of_norm(d, 30),
    "large corner": _large_corner,
    "large lower corner": lambda d: _large_corner(d).T,
    "stiff": lambda d: d.eigenvalues(-1e4 * spectra.decades(d.rank, 6)),
    "decaying": lambda d: _of_norm(d, 2) - 30 * np.eye(d.rows),
    "near overflow": lambda d: _of_norm(d, 1) + (np.log(np.finfo(d.dtype).max) - 9) * np.eye(d.rows),
    "triangular": lambda d: np.triu(_of_norm(d, 30)),
    "stiff triangular": lambda d: (
        np.tril(_of_norm(d, 10), -1) - np.diag(1e5 * spectra.decades(d.rank, 6)[::-1])
    ),
    "nilpotent": lambda d: np.triu(_of_norm(d, 100), 1),
    "skew-Hermitian": _skew_hermitian,
    "Markov generator": _markov_generator,
}


def draw(family: Family, rng: np.random.Generator, rows: int, columns: int, dtype: Any) -> np.ndarray:
    with np.errstate(under="ignore"):
        return family(Draw(rng, rows, columns, np.dtype(dtype))).astype(dtype)
