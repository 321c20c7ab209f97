"""Which device computes a product, and by which method it first tries."""

from typing import NamedTuple

from ozaki.cuda import availability
from ozaki.engine.problem import Problem
from ozaki.planning import dispatch


class Placement(NamedTuple):
    card: dispatch.Card | None
    why: str = ""  # for the CPU
    obstacle: str | None = None  # what keeps this call from emulating


def place(problem: Problem) -> Placement:
    """Device arrays decide; for host arrays the `device` option does."""
    if problem.device is not None:
        return Placement(availability.card(problem.device))
    if (device := problem.settings.device) == "cpu":
        return Placement(None, 'device="cpu"')
    if device != "auto":
        return Placement(availability.card(int(device.partition(":")[2] or availability.current())))
    if problem.may_gain_by_a_gpu:
        if missing := availability.missing():
            return Placement(None, missing)
        card, emulated = availability.card(availability.current()), problem.must_emulate
        if not (emulated and card.obstacle) and dispatch.worth_a_gpu(card.profile, problem.work, emulated):
            return Placement(card)
    return Placement(None, "copies to a GPU would cost more than it saves")


def method_for(problem: Problem, placement: Placement) -> tuple[str, str]:
    """The method to try, before any data is seen, and why."""
    settings, card = problem.settings, placement.card
    if not problem.multiplies:
        return "native", "there is nothing to multiply"
    if obstacle := placement.obstacle or (settings.method != "native" and card and card.obstacle):
        if not problem.may_be_native:
            raise RuntimeError(f"accuracy={settings.accuracy!r} needs emulation, but {obstacle}")
        return "native", obstacle
    if settings.method != "auto":
        return settings.method, f'method="{settings.method}"'
    if card is None and problem.may_be_native:
        return "native", f"the BLAS is fastest on a CPU, and {placement.why}"
    profile = card.profile if card else dispatch.H200
    return dispatch.choose(profile, problem.work, settings.accuracy, problem.may_be_native)
