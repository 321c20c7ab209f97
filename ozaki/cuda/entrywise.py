"""The decompositions' passes over a matrix on a GPU. It is imported only once there is one."""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from ozaki.core.matrix import Matrix
from ozaki.core.sums import Sum
from ozaki.cuda import entrywise_launches as launches
from ozaki.cuda.backend import GpuBackend
from ozaki.cuda.queue import Answer, Queue


def _queue(a: Matrix) -> Queue:
    """Returns the queue of a matrix's backend."""
    return cast(GpuBackend, a.backend).queue


def combine(target: Matrix, job: Sum) -> None:
    """Writes a weighted sum to the target. A term may be the target, or in a Hermitian sum its adjoint."""
    context, owners = target.backend.context, []

    def uploaded(weights: NDArray | None) -> int:
        if weights is None:
            return 0
        address, owner = context.allocate(8 * weights.size)
        owners.append(owner)
        context.upload(address, weights.astype(np.float64))
        return address

    weights = uploaded(job.row_weights), uploaded(job.column_weights)
    _queue(target).launch(launches.combine(target.backend.dtype, target, job, *weights))


def sum_squares(a: Matrix) -> float:
    """Waits for the sum of the squared magnitudes of one matrix's entries, and returns it."""
    launch = launches.sum_squares(a.backend.dtype, a)
    size = 8 * launch.blocks
    return float(Answer(_queue(a).post(launch, size), 0, size, np.frombuffer)().sum())


def factor_signed(a: Matrix) -> None:
    """Factors a − S = L·U in place, where each sign on S's diagonal moves its pivot away from zero."""
    _queue(a).launch(launches.factor_signed(a.backend.dtype, a))
