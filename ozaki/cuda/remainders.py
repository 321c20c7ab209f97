"""The tables with which decode.cu applies the Chinese remainder theorem, and the schemes that share them.

A scheme's sums are the first of those of any scheme with more moduli. So a kernel that is shaped for many
moduli can decode fewer, given their weights.
"""

import bisect
import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ozaki.schemes import ozaki2
from ozaki.schemes.scheme import Scheme

LIMB_BITS = 16
# Each run of numbers of moduli ends at one of these, or at the most that there are. From 13 to 20, which is
# what double precision commonly takes, those of a run need equally many limbs and pairs, so none is padded.
_REAL_RUN_ENDS = 8, 12, 14, 16, 18, 20, 22, 24, 28, 32, 40
_COMPLEX_RUN_ENDS = 8, 12, 14, 15, 16, 17, 18, 20, 22, 24, 26, 30


class Run(NamedTuple):
    """Schemes with consecutive numbers of moduli, which one variant of decode.cu serves."""

    schemes: tuple[Scheme, ...]

    @property
    def limbs(self) -> int:
        """The limbs that hold the greatest product of moduli. Ozaki-I has none."""
        return -(-self.schemes[-1].product.bit_length() // LIMB_BITS)

    @property
    def result_bits(self) -> int:
        """The bits, sign included, that hold the integers which the kernel rebuilds."""
        return self.schemes[-1].result_bits + shift(self.schemes[-1], self.limbs)


@functools.cache
def run_of(scheme: Scheme) -> tuple[Run, int]:
    """Returns the run that a scheme belongs to, and its place there. Bands and slices share no kernel."""
    if scheme.digit_bits:
        return Run((scheme,)), 0
    kinds, count = ozaki2.kinds_of(scheme), len({each.modulus for each in scheme.sums})
    most = ozaki2.most_moduli(kinds)
    ends = 0, *(_COMPLEX_RUN_ENDS if all(kinds) else _REAL_RUN_ENDS), most
    place = bisect.bisect_left(ends, count)
    counts = range(ends[place - 1] + 1, ends[place] + 1)
    return Run(tuple(ozaki2.scheme(each, kinds) for each in counts)), counts.index(count)


def shift(scheme: Scheme, limbs: int) -> int:
    """Returns the power of two by which the kernel multiplies a scheme's integers, to fill so many limbs."""
    return LIMB_BITS * limbs - scheme.product.bit_length()


class Residue(NamedTuple):
    """A residue of one part of the result: sum number `first`, plus `sign` times the next sum.

    It is one term of the Chinese remainder theorem, and mirrors `Term` in decode.cu.
    """

    first: int
    sign: int
    modulus: int


def _residues(scheme: Scheme, part: int) -> list[Residue]:
    """Returns the residues from which decode rebuilds the real part (0) or the imaginary part (1).

    Two consecutive sums of one modulus are folded into one residue if their weights are equal or opposite.
    That only drops weights, so the scheme's capacity still holds.
    """
    found: list[Residue] = []
    weights = scheme.weights[part]
    for index, (each, weight) in enumerate(zip(scheme.sums, weights, strict=True)):
        if not weight:
            continue
        follows_unfolded = found and found[-1] == Residue(index - 1, 0, each.modulus)
        signs = {scheme.product - weights[index - 1]: -1, weights[index - 1]: 1}
        if follows_unfolded and weight in signs and each.modulus < 256:
            found[-1] = found[-1]._replace(sign=signs[weight])
        else:
            found.append(Residue(index, 0, each.modulus))
    return found


def terms(scheme: Scheme, parts: int) -> NDArray[np.int64]:
    """Returns the fields of each part's residues, in pairs. Zeros pad the parts to equally many pairs."""
    residues = [_residues(scheme, part) for part in range(parts)]
    pairs = -(-max(map(len, residues)) // 2)
    padded = [own + [Residue(0, 0, 0)] * (2 * pairs - len(own)) for own in residues]
    return np.reshape(padded, (parts, pairs, 2, -1))


def table(scheme: Scheme, parts: int, limbs: int, pairs: int) -> list[int]:
    """Returns the words of a `LimbTable` of decode.cu, for a kernel with so many limbs and pairs."""

    def in_limbs(number: int) -> NDArray[np.uint16]:
        return np.frombuffer((number << shift(scheme, limbs)).to_bytes(2 * limbs, "little"), "<u2")

    weights = np.zeros((parts, limbs + 1, 2 * pairs), "<u2")
    for part in range(parts):
        for place, residue in enumerate(_residues(scheme, part)):
            weights[part, :-1, place] = in_limbs(scheme.weights[part][residue.first])
            weights[part, -1, place] = scheme.fractions[part][residue.first]
    words = np.zeros((parts, limbs + 1, pairs + 1), np.int64)
    words[..., :-1] = weights.view("<u4")
    words[:, :-1, -1] -= in_limbs(scheme.product)
    return words.ravel().tolist()
