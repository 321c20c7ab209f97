"""Decides which device computes a product, and which method it tries first."""

from collections.abc import Callable

from ozaki.core.cache import cached
from ozaki.core.context import GpuUnavailable
from ozaki.core.layout import Device
from ozaki.core.profile import Profile
from ozaki.core.settings import Settings
from ozaki.cuda import availability
from ozaki.engine.problem import Problem
from ozaki.planning.dispatch import H200, Card, choose, worth_a_gpu

HOST_WORKSPACE_LIMIT = 2**29
_TOO_SMALL, _CPU_CHOSEN = "copies to a GPU would cost more than it saves", 'device="cpu"'


class Placement:
    """Where a product is computed: on a card, or with no `card` on the CPU."""

    def __init__(
        self, card: Card | None, why: str = "", obstacle: str | None = None, acting: Profile | None = None
    ) -> None:
        """`why` is the reason for the CPU, and `obstacle` what keeps this call from emulating.

        The CPU may be `acting` as a card with that profile, to tell what the card would do.
        """
        self.card, self.why, self.obstacle = card, why, obstacle
        self.profile = card.profile if card else acting
        # This is the most scratch that a product takes, unless the caller sets a limit.
        self.workspace_limit = self.profile.memory // 3 if self.profile else HOST_WORKSPACE_LIMIT
        if card:
            self.workspace_limit = min(self.workspace_limit, card.memory // 3)


def place(problem: Problem) -> Placement:
    """Returns where a product is computed. Device arrays decide that, and for host arrays `choose_card`."""

    def gains(profile: Profile) -> bool:
        return problem.multiplies and cached(worth_a_gpu, profile, problem.work, problem.must_emulate)

    settings = problem.settings
    placement = cached(Placement, *choose_card(problem.device, settings, gains, problem.must_emulate))
    if (
        problem.device is not None
        or settings.device == "cpu"
        or (settings.device == "auto" and not gains(H200))
    ):
        problem.placement = placement  # It depends neither on the current GPU nor on whether that works.
    return placement


def card_of(device: int, settings: Settings) -> Card:
    """Returns the GPU of this number, with the profile that the options name, if they name one."""
    return availability.card(device).planned_as(settings.profile)


def choose_card(
    device: Device, settings: Settings, gains: Callable[[Profile], bool], must_emulate: bool
) -> tuple[Card | None, str]:
    """Returns the card for operands on this device, or else None and the reason for the CPU.

    Host arrays follow the `device` option. With "auto" they go to the current GPU if it works, and if `gains`
    says that a card of its profile is worth the copies.
    """
    wish = settings.device
    if device is not None or wish.startswith("cuda"):
        return card_of(int(wish[5:] or availability.current()) if device is None else device, settings), ""
    if wish == "cpu":
        return None, _CPU_CHOSEN
    if not gains(H200):  # No card would gain, so CUDA need not start.
        return None, _TOO_SMALL
    if why := availability.unusable():
        return None, why
    try:
        card = card_of(availability.current(), settings)
    except RuntimeError as error:  # CUDA's errors are such, as in a child of a process that used PyTorch.
        return None, f"CUDA does not work in this process ({availability.first_line(error)})"
    return (card, "") if gains(card.profile) and not (must_emulate and card.obstacle) else (None, _TOO_SMALL)


def may_move_to_cpu(error: Exception, settings: Settings, must_emulate: bool) -> bool:
    """Returns whether a call on host arrays starts again on the CPU after this error on a GPU."""
    if isinstance(error, GpuUnavailable):
        return settings.device == "auto"
    return not must_emulate or (settings.device == "auto" and isinstance(error, MemoryError))


def rehearsal(problem: Problem) -> Placement | None:
    """Returns a placement that plans for host arrays as if they lay on the card that `profile` names.

    `explain` uses it. It is None if no profile is named, or the product is on a GPU anyway.
    """
    settings = problem.settings
    acts = settings.profile and problem.device is None and not settings.device.startswith("cuda")
    return cached(Placement, None, "", None, settings.profile) if acts else None


def method_for(problem: Problem, placement: Placement) -> tuple[str, str]:
    """Returns the method to try, before any data is seen, and the reason for it."""
    settings, card = problem.settings, placement.card
    if not problem.multiplies:
        return "native", "there is nothing to multiply"
    if obstacle := placement.obstacle or (settings.method != "native" and card and card.obstacle):
        if not problem.may_be_native:
            raise RuntimeError(f"accuracy={settings.accuracy!r} needs emulation, but {obstacle}")
        return "native", obstacle
    if settings.method == "auto" and placement.profile is None and problem.may_be_native:
        return "native", f"the BLAS is fastest on a CPU, and {placement.why}"
    method, reason = str(settings.method), f'method="{settings.method}"'
    if method == "auto":
        profile = placement.profile or settings.profile or H200
        method, reason = choose(profile, problem.work, settings.accuracy, problem.may_be_native)
    if placement.why not in ("", _TOO_SMALL, _CPU_CHOSEN) and not availability.missing():
        reason += f"; it ran on the CPU because {placement.why}"
    return method, reason
