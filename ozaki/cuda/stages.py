"""Each kind of step, as a GPU carries it out. cpu/stages.py has the twin's."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import cupy

from ozaki.core import epilogue, steps
from ozaki.core.site import Action, Frame
from ozaki.cuda import cublas, transfer
from ozaki.cuda.driver import Launcher, in_turn
from ozaki.cuda.launches import MAILBOX, launches
from ozaki.cuda.site import out_of_memory_as_such
from ozaki.planning.dispatch import Card

_OPERATIONS: dict[type, Callable[..., Any]] = {
    steps.Copy: epilogue.copy,
    steps.Finish: epilogue.finish,
    steps.Send: transfer.send,
    steps.Fetch: transfer.fetch,
    steps.Release: transfer.release,
}
_thread = threading.local()  # a thread waits for one verdict before it asks for the next


def link(step: steps.Step, card: Card) -> Action:
    if isinstance(step, steps.Blas):
        return cublas.link(step, card.number)
    if type(step) in _OPERATIONS:
        return functools.partial(_OPERATIONS[type(step)], step)
    action = in_turn([Launcher(launch, card) for launch in launches(step, card)])
    return functools.partial(_judge, action, card.number) if isinstance(step, steps.Judge) else action


def _judge(launch: Action, device: int, frame: Frame) -> None:
    mailboxes, site = vars(_thread), frame.site
    if device not in mailboxes:
        with out_of_memory_as_such():
            mailboxes[device] = (
                cupy.cuda.alloc_pinned_memory(steps.VERDICT.size),
                cupy.cuda.Event(disable_timing=True),
            )  # type: ignore[index]
    mailbox, posted = mailboxes[device]  # type: ignore[index]
    site.check_may_wait()
    frame.addresses[MAILBOX.name] = mailbox.ptr
    launch(frame)
    site.record(posted)

    def verdict() -> tuple[Any, ...]:
        posted.synchronize()
        return steps.VERDICT.unpack_from(mailbox)

    frame.verdict = verdict
