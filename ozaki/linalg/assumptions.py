"""What `assume_a` says of a matrix: which entries are read, and which factorization suits it."""

from typing import NamedTuple

from numpy.linalg import LinAlgError

from ozaki.core.backend import MOST_INDICES
from ozaki.core.matrix import Matrix
from ozaki.core.raw import Raw
from ozaki.linalg import entries, getrf, potrf
from ozaki.linalg.trsm import Factors, Triangular


class Assumption(NamedTuple):
    """The structure that a square matrix is taken to have."""

    below: int = MOST_INDICES  # So many diagonals are read below the main one.
    above: int = MOST_INDICES  # So many are read above it.
    is_mirrored: bool = False  # This says that only one triangle is read, and the other is its image.
    is_hermitian: bool = False
    is_definite: bool = False

    @property
    def is_triangular(self) -> bool:
        return 0 in (self.below, self.above)

    def complete(self, a: Matrix, lower: bool) -> None:
        """Writes the entries that the structure implies, in place of those that are not to be read."""
        if self.is_mirrored:
            entries.mirror_lower(a if lower else a.T, self.is_hermitian)
        else:
            entries.keep_band(a, self.below, self.above)

    def factor(self, a: Matrix, source: Raw | None) -> Factors:
        """Factors one completed matrix in place, or raises SciPy's error. `getrf.factor` uses `source`."""
        if self.is_triangular:
            return Triangular(a, lower=self.below > 0).checked(refuses_zeros=True)
        if self.is_definite:
            potrf.check_definite(potrf.factor(a))
            return potrf.Cholesky(Triangular(a, lower=True))
        factored = getrf.factor(a, source)
        if info := factored.infos.item():
            raise LinAlgError(f"singular matrix: diagonal number {info} of its factor is exactly zero")
        return factored.lu


GENERAL, LOWER, UPPER = Assumption(), Assumption(above=0), Assumption(below=0)
_DEFINITE = Assumption(is_mirrored=True, is_hermitian=True, is_definite=True)
_BY_NAME: dict[str | None, Assumption | None] = {
    None: None,
    **dict.fromkeys(("gen", "general", "banded"), GENERAL),
    **dict.fromkeys(("sym", "symmetric"), Assumption(is_mirrored=True)),
    **dict.fromkeys(("her", "hermitian"), Assumption(is_mirrored=True, is_hermitian=True)),
    **dict.fromkeys(("pos", "positive definite"), _DEFINITE),
    "diagonal": Assumption(below=0, above=0),
    "tridiagonal": Assumption(below=1, above=1),
    "lower triangular": LOWER,
    "upper triangular": UPPER,
}


def named(assume_a: str | None) -> Assumption | None:
    """Returns the structure that SciPy's `assume_a` stands for, or None if the caller has not stated one.

    An unknown name raises SciPy's error.
    """
    if assume_a not in _BY_NAME:
        raise ValueError(f"{assume_a} is not a recognized matrix structure")
    return _BY_NAME[assume_a]


def noticed(a: Matrix) -> Assumption:
    """Tells a triangle from a general matrix, as SciPy does. Pivoting a triangle can lose every digit."""
    return LOWER if entries.are_lower(a).all() else UPPER if entries.are_lower(a.T).all() else GENERAL
