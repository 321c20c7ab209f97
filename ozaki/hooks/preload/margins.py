"""Says which solves on device arrays gain too little to be taken from the library.

Catching a call leaves the GPU idle for a moment, which a solve that only just gains cannot make up for.
"""

from ozaki.core.profile import Profile
from ozaki.core.settings import Accuracy
from ozaki.cuda.solver_launches import FEWEST_SIDES
from ozaki.linalg.task import Task
from ozaki.planning import dispatch

CATCHING_SECONDS = 250e-6
# Up to this size, the first `getrf` of a shape, which has no trace, can cost more than our panels save.
LARGEST_UNCAUGHT_LU = 1536


def is_marginal(task: Task, profile: Profile, accuracy: Accuracy) -> bool:
    """Returns whether catching a task could cost more than ozaki's own routine would save."""
    if task.name == "getrf":
        return max(task.m, task.n) <= LARGEST_UNCAUGHT_LU
    if task.name != "trsm" or task.n >= FEWEST_SIDES:
        return False
    # With so few right-hand sides, only the updates gain, and the first of them has half of all the work.
    half = max(task.order // 2, 1)
    seconds = dispatch.estimates(profile, task.product(task.n, half, half), accuracy)
    return seconds["native"] - min(seconds.values()) < CATCHING_SECONDS
