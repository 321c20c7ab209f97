"""Singles and doubles, and the symmetry x[i,a,j,b] = x[j,b,i,a] that halves their storage."""

from typing import NamedTuple

from apps.common.device import Array, namespace


class Amplitudes(NamedTuple):
    singles: Array  # [i,a]
    doubles: Array  # [i,a,j,b], a symmetric matrix over (ia, jb)


def exchanged(x: Array) -> Array:
    """A view y[i,a,j,b] = x[j,a,i,b]."""
    return x.transpose(2, 1, 0, 3)


def symmetrised(x: Array) -> Array:
    """x[i,a,j,b] + x[j,b,i,a]."""
    return x + x.transpose(2, 3, 0, 1)


def from_pairs(pairs: Array, occupied: int) -> Array:
    """Doubles [i,a,j,b] from their blocks [i ≥ j, a, b]."""
    virtual = pairs.shape[1]
    doubles = namespace(pairs).empty((occupied, virtual, occupied, virtual))
    for i in range(occupied):
        blocks = pairs[_pairs_of(i)]
        doubles[i, :, : i + 1] = blocks.transpose(1, 0, 2)
        doubles[:i, :, i] = blocks[:i].transpose(0, 2, 1)
    return doubles


def pack(x: Amplitudes) -> Array:
    """One vector of the singles and of the doubles with i ≥ j."""
    occupied, virtual = x.singles.shape
    vector = namespace(x.singles).empty(x.singles.size + _pairs_of(occupied).start * virtual**2)
    singles, pairs = _parts(vector, occupied, virtual)
    singles[...] = x.singles
    for i in range(occupied):
        pairs[_pairs_of(i)] = x.doubles[i, :, : i + 1].transpose(1, 0, 2)
    return vector


def unpack(vector: Array, occupied: int, virtual: int) -> Amplitudes:
    singles, pairs = _parts(vector, occupied, virtual)
    return Amplitudes(singles, from_pairs(pairs, occupied))


def _parts(vector: Array, occupied: int, virtual: int) -> tuple[Array, Array]:
    split = occupied * virtual
    return vector[:split].reshape(occupied, virtual), vector[split:].reshape(-1, virtual, virtual)


def _pairs_of(i: int) -> slice:
    """Where the pairs (i, 0) to (i, i) lie, in the order of `numpy.tril_indices`."""
    return slice(i * (i + 1) // 2, (i + 1) * (i + 2) // 2)
