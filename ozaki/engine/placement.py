"""Which device computes a product."""

from __future__ import annotations

from ozaki.cuda import availability
from ozaki.engine.build import Placement
from ozaki.engine.problem import Problem
from ozaki.planning import dispatch

_ASKED_FOR = Placement(None, 'device="cpu"')
_NOT_WORTH_COPIES = Placement(None, "copies to a GPU would cost more than it saves")


def place(problem: Problem) -> Placement:
    """Device arrays decide; for host arrays the `device` option does."""
    if problem.device is not None:
        return Placement(availability.card(problem.device))
    device = problem.settings.device
    if device == "cpu":
        return _ASKED_FOR
    if device != "auto":
        number = device.partition(":")[2]
        return Placement(availability.card(int(number) if number else availability.current()))
    if not problem.may_gain_by_a_gpu:
        return _NOT_WORTH_COPIES
    if missing := availability.missing():
        return Placement(None, missing)
    card = availability.card(availability.current())
    if (problem.must_emulate and card.obstacle) or not dispatch.worth_a_gpu(
        card.profile, problem.work, problem.must_emulate
    ):
        return _NOT_WORTH_COPIES
    return Placement(card)
