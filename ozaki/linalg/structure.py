"""What `assume_a` says of a matrix: which entries are read, and which factorization suits it."""

from typing import NamedTuple

from scipy.linalg import LinAlgError

from ozaki.arrays.raw_pointers import Raw
from ozaki.linalg import entries, getrf, potrf
from ozaki.linalg.matrix import Matrix
from ozaki.linalg.trsm import Factors, Triangular

_ALL = 2**31


class Structure(NamedTuple):
    below: int = _ALL  # So many diagonals are read below the main one,
    above: int = _ALL  # and so many above it.
    is_mirrored: bool = False  # Only one triangle is read, and the other is its image.
    is_hermitian: bool = False
    is_definite: bool = False

    @property
    def is_triangular(self) -> bool:
        return 0 in (self.below, self.above)

    def complete(self, a: Matrix, lower: bool) -> None:
        """Writes the entries that the structure implies, in place of those that are not to be read."""
        if self.is_mirrored:
            entries.mirror_lower(a if lower else a.T, self.is_hermitian)
        elif self != GENERAL:
            entries.keep_band(a, min(self.below, a.rows), min(self.above, a.rows))

    def factor(self, a: Matrix, source: Raw | None) -> Factors:
        """Factors one completed matrix in place, or raises SciPy's error. `getrf.factor` uses `source`."""
        if self.is_triangular:
            return Triangular.checked(a, lower=self.below > 0, refuses_zeros=True)
        if self.is_definite:
            potrf.check_definite(potrf.factor(a))
            return potrf.Cholesky(Triangular(a, lower=True))
        _, pivots, (info,) = getrf.factor(a, source)
        if info:
            raise LinAlgError(f"singular matrix: diagonal number {info} of its factor is exactly zero")
        return getrf.LU.of(a, pivots)


GENERAL, LOWER, UPPER = Structure(), Structure(above=0), Structure(below=0)
_BY_NAME = {
    **dict.fromkeys((None, "gen", "general", "banded"), GENERAL),
    **dict.fromkeys(("sym", "symmetric"), Structure(is_mirrored=True)),
    **dict.fromkeys(("her", "hermitian"), Structure(is_mirrored=True, is_hermitian=True)),
    **dict.fromkeys(("pos", "positive definite"), Structure(_ALL, _ALL, True, True, is_definite=True)),
    "diagonal": Structure(0, 0),
    "tridiagonal": Structure(1, 1),
    "lower triangular": LOWER,
    "upper triangular": UPPER,
}


def named(assume_a: str | None) -> Structure:
    if assume_a not in _BY_NAME:
        raise ValueError(f"{assume_a} is not a recognized matrix structure")
    return _BY_NAME[assume_a]


def noticed(a: Matrix) -> Structure:
    """Finds a triangle, as SciPy would: pivoting would mix its rows, and can lose every digit."""
    return LOWER if entries.are_lower(a).all() else UPPER if entries.are_lower(a.T).all() else GENERAL
