"""Decides whether ozaki takes a caught call, and runs it, in the helper or in the program's own Python."""

import functools
import pkgutil
from collections.abc import Callable, Sequence

from ozaki.api import level3
from ozaki.core.backend import Backend
from ozaki.core.cache import cached
from ozaki.core.context import Context
from ozaki.core.layout import Device, Layout
from ozaki.core.library import Library
from ozaki.core.raw import Raw
from ozaki.core.settings import Settings, from_environment
from ozaki.engine.placement import Placement, method_for, place
from ozaki.engine.problem import Problem
from ozaki.hooks.preload import decompositions, margins, notes
from ozaki.hooks.preload.arguments import Arguments
from ozaki.hooks.preload.estimates import Call
from ozaki.hooks.preload.structs import Outcome, Request, Scope, fitted
from ozaki.linalg import LinAlgError
from ozaki.linalg import task as tasks
from ozaki.linalg.decomposition import HandOver, NotFinite
from ozaki.linalg.task import Task
from ozaki.planning.dispatch import Card
from ozaki.report import record

# Beyond this order a solve's Python is hidden behind the GPU's work, and making a trace would only stall it.
LARGEST_TRACED = 8192

_handler = functools.cache(pkgutil.resolve_name)


class Declined(Exception):
    """The original routine should run, for this reason. The `scope` says for which later calls that holds."""

    def __init__(self, why: str, scope: Scope = Scope.THIS_SHAPE) -> None:
        self.why, self.scope = why, scope


def run_settings() -> Settings:
    """Returns the run's options. The C side chooses by those alone, so no `options` block applies."""
    settings = from_environment()
    return settings._replace(fallback="warn") if settings.fallback == "raise" else settings


def answer(request: Request, work: Callable[[], object]) -> str:
    """Does some work for a request, and notes in it why that was declined. Returns any failure's message."""
    request.outcome = Outcome.FAILED
    try:
        work()
    except Declined as refusal:
        request.outcome, request.refused, request.why = Outcome.DECLINED, refusal.scope, fitted(refusal.why)
    except (HandOver, LinAlgError) as error:
        why = "it has an Inf or a NaN" if isinstance(error, NotFinite) else "our method failed its own check"
        request.outcome, request.why = Outcome.DECLINED, fitted(str(error) or why)
    except Exception as error:
        if isinstance(error, MemoryError) and not request.forced:
            request.outcome, request.why = Outcome.DECLINED, fitted("there is too little memory free")
        else:
            return f"{type(error).__name__}: {error}"
    finally:
        notes.note_compiling(request)
    return ""


def task_of(arguments: Arguments) -> Task:
    """Returns the solver's task for a request whose routine is a solver."""
    kind, request = _handler(arguments.routine.handler), arguments.request
    if kind.has_sides:
        return kind(request.k, max(request.m * request.n // max(request.k, 1), 1), arguments.dtype)
    # What orgqr gains follows from the number of its reflectors, k, and not from the columns of Q.
    return kind(request.m, request.k if "k" in arguments.names else request.n, arguments.dtype)


def is_worth_catching(task: Task, device: Device, settings: Settings) -> bool:
    """Returns whether a solver's task gains enough to be taken from the library."""
    if not tasks.gains(task, device, settings):
        return False
    if device is None or tasks.must_emulate(task.dtype, settings):
        return True
    card = tasks.card_for(task, device, settings)
    return not (card and cached(margins.is_marginal, task, card.profile, settings.accuracy))


def check_gain(arguments: Arguments, settings: Settings, arrays: dict[str, Raw] | None = None) -> Card | None:
    """Returns the card that the call would use, or raises `Declined` if its shape would gain nothing.

    The `arrays` of one member of a batch may be given in place of the request's.
    """
    request = arguments.request
    if arguments.routine.is_solver:
        task = task_of(arguments)
        if not (is_worth_catching(task, arguments.device, settings) or request.has_no_original):
            on_host = arguments.device is None and not request.forced
            raise Declined(
                notes.COPIES_COST_MORE if on_host else notes.why_library_is_faster(Call.of(request))
            )
        return tasks.card_for(task, arguments.device, settings)
    card, scalars = None, arguments.stand_in_scalars()
    may_decline = not (request.forced or request.has_no_original)
    problems = _product(arguments, settings, scalars, arrays or arguments.arrays, execute=level3.problems)
    for problem in problems or ():
        placement = problem.placement or place(problem)
        card = placement.card
        if may_decline and (why := cached(_why_native, problem, placement)):
            raise Declined(why, Scope.THIS_CALL if arrays else Scope.THIS_SHAPE)
    return card


def _why_native(problem: Problem, placement: Placement) -> str | None:
    """Returns why a product gains nothing. For host operands, even a native product on the GPU is a gain."""
    method, why = method_for(problem, placement)
    gains = method != "native" or (placement.card and problem.device is None)
    return None if gains else notes.in_few_words(why)


def _product(
    arguments: Arguments,
    settings: Settings,
    scalars: dict[str, complex],
    arrays: dict[str, Raw],
    **how: object,
) -> list[Problem] | None:
    """Calls the function of api/level3.py that a request's routine names."""
    routine = arguments.routine
    return _handler(routine.handler)(
        **scalars, **arrays, **arguments.flags(), **routine.constants, settings=settings, **how
    )


def prepare(arguments: Arguments, settings: Settings) -> list[Callable[[], object]]:
    """Returns the steps that carry out a call in place. Until they run, nothing is written."""
    if arguments.routine.is_solver:
        task = task_of(arguments)
        return [_solver_step(task, arguments, settings)] if task.order else []
    scalars, batches = arguments.scalars, arguments.batches()
    if len(batches) > 1:
        check_gain(arguments, settings, batches[0])
    written = (raw for name, raw in batches[0].items() if arguments.operands[name].is_written)
    if any(cached(Layout.overlaps_itself, raw.layout) for raw in written):
        raise Declined("the results of the batch overlap", Scope.THIS_CALL)
    return [functools.partial(_product, arguments, settings, scalars, arrays) for arrays in batches]


def _solver_step(task: Task, arguments: Arguments, settings: Settings) -> Callable[[], object]:
    """Returns the one step of a solver's call. On a GPU, a repeated solve of moderate size is traced."""
    library, context, arrays = arguments.library, arguments.context, arguments.arrays
    if adapter := arguments.routine.adapter:
        solve = functools.partial(decompositions.carry_out, arguments, getattr(decompositions, adapter))
    elif arguments.device is None or task.order > LARGEST_TRACED:
        solve = functools.partial(task.in_place, **arguments.scalars, **arrays, **arguments.flags())
    else:
        layouts = tuple((name, raw.layout) for name, raw in arrays.items())
        flags, scalars = tuple(arguments.flags().items()), arguments.scalars
        replay = cached(_replay, task, library, context, settings, layouts, tuple(scalars), flags)
        return functools.partial(replay, [raw.address for raw in arrays.values()], (*scalars.values(),))
    return functools.partial(tasks.run, task, library, context, settings, solve)


def _replay(
    task: Task,
    library: Library,
    context: Context,
    settings: Settings,
    layouts: tuple[tuple[str, Layout], ...],
    scalar_names: tuple[str, ...],
    flags: tuple[tuple[str, int], ...],
) -> Callable[[list[int], tuple[complex, ...]], object]:
    """Returns the function that does a task in place on a GPU, given the addresses and the scalars."""
    from ozaki.cuda.replay import Replay

    def work(addresses: Sequence[int], scalars: tuple[complex, ...], backend: Backend) -> None:
        arrays = {
            name: Raw(at, layout, library) for at, (name, layout) in zip(addresses, layouts, strict=True)
        }
        task.in_place(backend, **dict(zip(scalar_names, scalars, strict=True)), **arrays, **dict(flags))

    run_task = functools.partial(tasks.run, task, library, settings=settings)
    return Replay(context, run_task, work, results=(), overwrites=True, is_counted=True).run


def carry_out(arguments: Arguments, settings: Settings, steps: list[Callable[[], object]]) -> None:
    """Takes the steps off the list as each is done, and then notes in the request how the call ran."""
    request = arguments.request
    with record(only_own=True) as reports:
        while steps:
            steps[-1]()
            steps.pop()
    on_gpu = arguments.device is not None
    if arguments.routine.is_solver:  # A solver may visit the GPU and make no product of ours there.
        on_gpu = tasks.card_for(task_of(arguments), arguments.device, settings) is not None
    notes.note_outcome(request, reports, settings, on_gpu, arguments.decades)
    if request.forced and reports and arguments.scalars.get("alpha") == 0:  # It took no native product.
        request.outcome = Outcome.OZAKI1 if settings.method == "ozaki1" else Outcome.OZAKI2
