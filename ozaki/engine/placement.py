"""Which device computes a product, and by which method it first tries."""

import functools
from dataclasses import dataclass

from ozaki.core.cache import cached
from ozaki.cuda import availability
from ozaki.engine.problem import Problem
from ozaki.planning import dispatch

HOST_ROOM = 2**29


@dataclass(frozen=True, eq=False)
class Placement:
    card: dispatch.Card | None
    why: str = ""  # for the CPU
    obstacle: str | None = None  # what keeps this call from emulating

    @functools.cached_property
    def room(self) -> int:
        """The most scratch to take when there is no cap."""
        return self.card.memory // 3 if self.card else HOST_ROOM


def place(problem: Problem) -> Placement:
    """Device arrays decide; for host arrays the `device` option does, and the current GPU."""
    device, why = problem.settings.device, "copies to a GPU would cost more than it saves"
    if problem.device is not None or ":" in device:
        number = int(device[5:]) if problem.device is None else problem.device
        problem.placement = cached(Placement, availability.card(number))
    elif device == "cpu" or (device == "auto" and not problem.may_gain_by_a_gpu):
        problem.placement = cached(Placement, None, 'device="cpu"' if device == "cpu" else why)
    elif device == "auto" and (missing := availability.missing()):
        problem.placement = cached(Placement, None, missing)
    else:
        card, emulated = availability.card(availability.current()), problem.must_emulate
        gains = not (emulated and card.obstacle) and cached(
            dispatch.worth_a_gpu, card.profile, problem.work, emulated
        )
        return cached(Placement, card) if gains or device == "cuda" else cached(Placement, None, why)
    return problem.placement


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
