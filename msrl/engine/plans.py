"""From a recording to the source of a program, for any target, or from the cache if it has that."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Parameter

from msrl.engine import cache, ir, mindir, private, verify
from msrl.engine.errors import BrokenProgram, NativeUnavailable
from msrl.engine.ir import Port, Role
from msrl.engine.lower import lower
from msrl.engine.recording.source import Source
from msrl.engine.target import Backend, Rendered


def _type_of(tensor: Any) -> mindir.Type:
    name = str(tensor.dtype).lower()
    if name not in mindir.DTYPES.values():
        raise NativeUnavailable(f"it has no {name} tensors")
    return mindir.Type(np.dtype(name), tuple(tensor.shape))


@dataclass
class Plan:
    """All that running a graph takes: its source, and what it has of Python's. The cache holds these."""

    rendered: Rendered
    arguments: list[Port]
    result: Any
    written: list[Parameter]


def plan_for(source: Source, name: str, backend: Backend) -> Plan:
    mode = cache.mode()
    with private.without_garbage_collection():
        entry = None if mode == "off" else cache.Entry(source, name, backend.options)
        with entry.claim() if entry else contextlib.nullcontext() as kept:
            if kept and mode == "on":
                return kept
            plan = _planned(source, backend)
            if kept and kept.rendered.source != plan.rendered.source:
                raise BrokenProgram(f"The cache has another program for {name}.")
            if entry:
                entry.keep(plan)
            return plan


def _planned(source: Source, backend: Backend) -> Plan:
    state = {str(k): (_type_of(parameter), parameter) for k, parameter in enumerate(source.parameters)}
    program = lower(
        mindir.read(private.export(source)), state, list(map(_type_of, source.inputs)), backend.layout
    )
    if verify.is_requested():
        verify.verify(program, "lowering")
    backend.optimize(program)
    written = {buffer for statement in ir.walk(program.body) for buffer in ir.effects(statement).written}
    changed = [buffer.source for buffer in written if buffer.role is Role.STATE]
    return Plan(backend.render(program), program.arguments, program.result, changed)
