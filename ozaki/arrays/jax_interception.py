"""Puts a rule in front of JAX's own for each product and solver, through names that JAX may change.

The hook of `ozaki run` loads this file by its path, so it must import nothing of ozaki's.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    from ozaki.core.layout import Array

_PLATFORMS = "cpu", "cuda"
# JAX lowers its QR to the two primitives that stand for LAPACK's geqrf and orgqr.
_SOLVERS = "cholesky", "triangular_solve", "lu", "geqrf", "householder_product", "svd", "eigh"
# XLA applies a function of the program's to the single entries of these, and cannot call back from there.
_ENTRY_BY_ENTRY = "reduce", "reduce_window", "select_and_scatter", "scatter"
_CALLS_BACK = object()  # This is put among the objects that a program keeps alive, if it has been changed.


class Operation:
    """One use of a primitive of JAX's, which is about to be lowered to XLA for one platform.

    `operands` and `results` have shapes and types, and no values.
    """

    def __init__(
        self, rule: _InterceptingRule, context: mlir.LoweringRuleContext, parameters: Mapping[str, Any]
    ) -> None:
        self.name: str = rule.primitive.name
        self.platform, self.parameters = rule.platform, parameters
        self.operands: Sequence[Array] = _without_mesh(context.avals_in)
        self.results: Sequence[Array] = _without_mesh(context.avals_out)
        self._rule = rule

    def by_jax(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """Returns the results for traced operands, as JAX's own rule computes them."""
        return _passing_primitive().bind(*operands, operation=self)


if TYPE_CHECKING:
    # A replacement computes an operation's results from its traced operands.
    Replacement = Callable[..., Sequence[jax.Array]]
    Interceptor = Callable[[Operation], Replacement | None]


@cache
def _passing_primitive() -> Primitive:
    """Returns the primitive that is lowered by JAX's own rule for the `operation` in its parameters."""
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    def lower(context: mlir.LoweringRuleContext, *values: object, operation: Operation) -> Sequence[object]:
        rule = operation._rule
        return rule.original(context.replace(primitive=rule.primitive), *values, **operation.parameters)

    primitive = Primitive("ozaki_passed_on")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *operands, operation: operation.results)
    mlir.register_lowering(primitive, lower)
    return primitive


class _InterceptingRule:
    """A primitive's lowering rule for one platform, which asks an interceptor before it uses JAX's own."""

    def __init__(
        self,
        primitive: Primitive,
        platform: str,
        interceptor: Interceptor,
        failed: Callable[[str], None],
        is_interruption: Callable[[Exception], bool],
    ) -> None:
        from jax._src.interpreters import mlir

        self.primitive, self.platform = primitive, platform
        self._interceptor, self._failed, self._is_interruption = interceptor, failed, is_interruption
        self._common_entries, self._lower_fun = mlir._lowerings, mlir.lower_fun
        self.entries = mlir._platform_specific_lowerings[platform]
        replaced = self.entries.get(primitive)
        # A patch under `ozaki run` finds the hook's rule here, and must not pass its calls on to that.
        rule = replaced and replaced.rule
        self.platforms_rule: Callable[..., Sequence[object]] | None = getattr(rule, "platforms_rule", rule)
        self.entry = mlir.LoweringRuleEntry(self, (replaced or mlir._lowerings[primitive]).inline)

    @property
    def original(self) -> Callable[..., Sequence[object]]:
        """The rule that JAX would have used."""
        return self.platforms_rule or self._common_entries[self.primitive].rule

    def __call__(
        self, context: mlir.LoweringRuleContext, *values: object, **parameters: object
    ) -> Sequence[object]:
        failure = None
        try:
            if _may_call_back(context, self.platform):
                with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                    operation = Operation(self, context, parameters)
                    if replacement := self._interceptor(operation):
                        context.module_context.add_keepalive(_CALLS_BACK)
                        lower = self._lower_fun(replacement, multiple_results=True)
                        return lower(context.replace(avals_in=operation.operands), *values)
        except Exception as error:
            if self._is_interruption(error):
                raise
            failure = f"{type(error).__name__}: {error}"
        results = self.original(context, *values, **parameters)  # If JAX refuses too, its error is raised.
        if failure:
            self._failed(f"JAX's {self.primitive.name} was left to JAX: {failure}")
        return results


def _may_call_back(context: mlir.LoweringRuleContext, platform: str) -> bool:
    """Returns whether a program is sure to run in this process, with its operands whole on one device.

    A callback cannot be exported, and XLA would gather sharded operands for it. Whatever is lowered with
    `_left_to_jax` gets none either.
    """
    module = context.module_context
    parameters = module.lowering_parameters
    if parameters.for_export or parameters.override_lowering_rules is not None:
        return False
    if tuple(module.platforms) != (platform,) or getattr(module.axis_context, "num_devices", None) != 1:
        return False
    return all(each.memory_space.name == "Device" for each in (*context.avals_in, *context.avals_out))


def _left_to_jax(parameters: mlir.LoweringParameters) -> mlir.LoweringParameters:
    """Returns parameters under which nothing is intercepted. To JAX, no overrides are as good as None."""
    return dataclasses.replace(parameters, override_lowering_rules=parameters.override_lowering_rules or ())


def _lower_without_callbacks(
    rule: Callable[..., object], context: mlir.LoweringRuleContext, /, *values: object, **parameters: object
) -> object:
    """Applies a rule of JAX's with nothing intercepted inside it, and nothing reused that was intercepted."""
    if not _holds_intercepted(parameters):  # Then the program is lowered exactly as it would be alone.
        return rule(context, *values, **parameters)
    module = context.module_context.replace(
        lowering_parameters=_left_to_jax(context.module_context.lowering_parameters),
        lowering_cache={},
        cached_primitive_lowerings={},
    )
    return rule(context.replace(module_context=module), *values, **parameters)


def _holds_intercepted(parameters: Mapping[str, object]) -> bool:
    """Returns whether a function among a primitive's parameters has a product or a solver at any depth."""
    from jax._src.core import jaxprs_in_params

    return any(
        each.primitive.name in ("dot_general", *_SOLVERS) or _holds_intercepted(each.params)
        for function in jaxprs_in_params(parameters)
        for each in function.eqns
    )


class _StandIn:
    """Stands for an object of JAX's that calls back. `plain` gives what it would be in JAX alone."""

    def __init__(self, calling_back: Any, plain: Callable[[], Any]) -> None:
        self._calling_back, self._plain = calling_back, plain

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_calling_back"), name)


class _Lowering(_StandIn):
    """Stands for a lowered program, and makes its executable one that can be serialized."""

    def compile(self, **options: object) -> object:
        """Returns the executable that calls back. The plain program is compiled only if that is pickled."""
        executable, plain = self._calling_back.compile(**options), self._plain()
        executable._unloaded_executable = _Stored(
            executable._unloaded_executable, lambda: plain.compile(**options)._unloaded_executable
        )
        return executable


class _Stored(_StandIn):
    """Stands for the part of an executable that JAX pickles. What is loaded is plain, and needs no ozaki."""

    def __reduce__(self) -> tuple[object, ...]:
        return copy.copy, (self._plain(),)


def _keeping_serializable(
    lower: Callable[..., Any], failed: Callable[[str], None], is_interruption: Callable[[Exception], bool]
) -> Callable[..., object]:
    """Returns what replaces `Traced.lower`, through which every program is lowered ahead of time.

    A callback cannot be serialized, so a program that has one is also lowered without any. That is done at
    once, since JAX's settings may have changed by the time it is needed.
    """
    from jax.interpreters import mlir

    @wraps(lower)
    def lower_twice(traced: object, **keywords: Any) -> object:
        lowered = lower(traced, **keywords)
        try:
            if any(each is _CALLS_BACK for each in lowered._lowering.compile_args["keepalive"]):
                parameters = keywords.get("_private_parameters") or mlir.LoweringParameters()
                plain = lower(traced, **keywords | {"_private_parameters": _left_to_jax(parameters)})
                lowered._lowering = _Lowering(lowered._lowering, lambda: plain._lowering)
        except Exception as error:
            if is_interruption(error):
                raise
            failed(f"a function that calls ozaki cannot be serialized: {type(error).__name__}: {error}")
        return lowered

    return lower_twice


def _without_mesh(arrays: Sequence[Array]) -> list[jax.core.ShapedArray]:
    """Returns JAX's descriptions of arrays with only their shapes and types, which suffice on one device."""
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in arrays]


def intercept_lowering(
    interceptor: Interceptor, failed: Callable[[str], None], is_interruption: Callable[[Exception], bool]
) -> Callable[[], None]:
    """Offers each product and solver to `interceptor` before JAX lowers it. Returns what undoes that.

    The interceptor returns a function that computes the results in JAX's place, or None. If either raises,
    JAX's own rule is used and `failed` gets a message. An error for which `is_interruption` is true comes
    from a signal's handler, and is raised again instead. A JAX whose internals are unknown is left alone.
    """
    undo = contextlib.ExitStack()
    try:
        from jax._src.interpreters import mlir
        from jax._src.lax import linalg

        primitives = jax.lax.dot_general_p, *(getattr(linalg, f"{name}_p") for name in _SOLVERS)
        rules = [
            _InterceptingRule(x, where, interceptor, failed, is_interruption)
            for x in primitives
            for where in _PLATFORMS
        ]
        entries = {x: mlir._lowerings[x] for x in (getattr(jax.lax, f"{name}_p") for name in _ENTRY_BY_ENTRY)}
        guarded = {
            primitive: dataclasses.replace(entry, rule=partial(_lower_without_callbacks, entry.rule))
            for primitive, entry in entries.items()
        }
        traced, usual_lower = jax.stages.Traced, jax.stages.Traced.lower
        lower = _keeping_serializable(usual_lower, failed, is_interruption)
    except Exception as error:
        failed(f"JAX {jax.__version__} is left alone, since its internals have changed ({error!r})")
        return undo.close
    for primitive, entry in guarded.items():
        undo.callback(_replace(mlir._lowerings, primitive, entry))
    for rule in rules:
        undo.callback(_replace(rule.entries, rule.primitive, rule.entry))
    traced.lower = lower

    @undo.callback
    def put_back_lower() -> None:
        if traced.lower is lower:
            traced.lower = usual_lower

    return undo.close


def _replace(entries: dict[Primitive, object], primitive: Primitive, entry: object) -> Callable[[], None]:
    """Puts a rule in a table of JAX's. Returns what undoes that, unless the program has put another there."""
    replaced, entries[primitive] = entries.get(primitive), entry

    def undo() -> None:
        if entries.get(primitive) is not entry:
            return
        if replaced:
            entries[primitive] = replaced
        else:
            del entries[primitive]

    return undo
