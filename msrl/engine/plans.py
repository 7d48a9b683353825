"""From a Cell's graph to the source of a program, for any target, or from the cache if it has that."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from msrl.engine import cache, ir, locations, mindir, private, verify
from msrl.engine.errors import AmbiguousParameter, BrokenProgram, NativeUnavailable
from msrl.engine.ir import Port, Program, Role
from msrl.engine.lower import lower
from msrl.engine.target import Backend, Rendered, Target


def _type_of(tensor: Tensor) -> mindir.Type:
    name = str(tensor.dtype).lower()
    if name not in mindir.DTYPES.values():
        raise NativeUnavailable(f"it has no {name} tensors")
    return mindir.Type(np.dtype(name), tuple(tensor.shape))


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Each collection walks all of MindSpore's objects, and together they took a fifth of a compilation."""
    was_enabled = gc.isenabled()
    gc.disable()
    gc.freeze()  # MindSpore asks for one itself
    try:
        yield
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()


@dataclass
class Plan:
    """All that running a graph takes: its source, and what it has of Python's. The cache holds these."""

    rendered: Rendered
    arguments: list[Port]
    result: Any
    parameters: list[Parameter]
    written: list[Parameter]
    operators: set[str]
    parsed: private.Parsed  # without its functions


def plan_for(cell: nn.Cell, arguments: Sequence[Tensor], function: Any, backend: Backend) -> Plan:
    """The plan of `cell.construct`, for arguments of these shapes and dtypes. It calls `function`."""
    mode = cache.mode()
    with _without_garbage_collection():
        entry = None if mode == "off" else cache.Entry(cell, function, arguments, backend.options)
        with entry.claim() if entry else contextlib.nullcontext() as kept:
            if kept and mode == "on":
                for effect, given in kept.parsed.effects:
                    effect(*given)
                return kept
            plan, parsed = _planned(cell, arguments, backend)
            if kept and _outline(kept) != _outline(plan):
                raise BrokenProgram(f"The cache has a stale program for {function.__qualname__}.")
            if entry:
                entry.keep(plan, parsed)
            return plan


def _planned(cell: nn.Cell, arguments: Sequence[Tensor], backend: Backend) -> tuple[Plan, private.Parsed]:
    with private.export(cell, tuple(arguments)) as exported:
        program = _lowered(exported, arguments, backend.layout)
    if verify.is_requested():
        verify.verify(program, "lowering")
    backend.optimize(program)
    written = {buffer for statement in ir.walk(program.body) for buffer in ir.effects(statement).written}
    plan = Plan(
        backend.render(program),
        program.arguments,
        program.result,
        [exported.parameters[name] for name in mindir.parameters(exported.proto).values()],
        [buffer.source for buffer in written if buffer.role is Role.STATE],
        mindir.operators(exported.proto),
        replace(exported.parsed, functions={}),
    )
    return plan, exported.parsed


def _outline(plan: Plan) -> Any:
    """What two plans for one graph have in common."""
    rendered = plan.rendered
    sources = [b.source.tobytes() if b.role is Role.CONSTANT else id(b.source) for b in rendered.external]
    constants = [x for x in _leaves(plan.result) if not isinstance(x, Port)]
    return rendered.source, sources, [call.function for call in rendered.host_calls], repr(constants)


def _leaves(result: Any) -> list[Any]:
    return [leaf for item in result for leaf in _leaves(item)] if isinstance(result, tuple) else [result]


def _lowered(exported: private.Export, arguments: Sequence[Tensor], layout: Target) -> Program:
    try:
        model = mindir.read(exported.proto)
        parameters = {name: exported.parameters[name] for name in model.parameters.values()}
        state = {name: (_type_of(parameter), parameter) for name, parameter in parameters.items()}
        return lower(model, state, [_type_of(argument) for argument in arguments], layout)
    except (NativeUnavailable, AmbiguousParameter) as refusal:
        if refusal.node is not None:
            problem, stop, advice = str(refusal).partition(". ")
            refusal.args = (problem + locations.describe(refusal.node, exported.listing()) + stop + advice,)
        raise
