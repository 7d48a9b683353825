"""Records calls on the C target, each with the CUDA of the same graph, as cases for run.py."""

import contextlib
import json
import os
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from msrl.engine import ir, native, plans, ports
from msrl.engine.cuda import render as cuda
from msrl.engine.cuda.launcher import INCOMING, OUTGOING


@dataclass
class Call:
    """`given` and `expected` have the arrays of each launch. The last expected are the results."""

    program: ir.Program
    rendered: cuda.ForCard
    given: list
    before: dict
    expected: list = field(default_factory=list)
    host_calls: list = field(default_factory=list)
    after: dict = field(default_factory=dict)

    def save(self, folder, keys=None):
        """`keys` numbers the Parameters, where several cases share some."""
        rendered, keys = self.rendered, {} if keys is None else keys

        def places(some, slot):
            assert all(rendered.places[port.buffer][0] == slot for port in some)
            return [rendered.places[port.buffer][1] for port in some]

        calls = [rendered.host_calls[number] for number in self.host_calls]
        results = list(ir.ports(self.program.result))
        arrays = {f"given {k} {i}": x for k, each in enumerate(self.given) for i, x in enumerate(each)}
        arrays |= {f"expected {k} {i}": x for k, each in enumerate(self.expected) for i, x in enumerate(each)}
        state = []
        for buffer, value in self.before.items():
            slot = rendered.places[buffer][0]
            state.append([slot, keys.setdefault(id(buffer.source), len(keys)), buffer.source.name])
            arrays[f"before {slot}"] = value
            if buffer in self.after and self.after[buffer].tobytes() != value.tobytes():
                arrays[f"after {slot}"] = self.after[buffer]
        description = {
            "manifest": rendered.manifest,
            "state": state,
            "host_calls": self.host_calls,
            "given": [places(x, INCOMING) for x in (self.program.arguments, *(c.outputs for c in calls))],
            "expected": [places(x, OUTGOING) for x in (*(c.inputs for c in calls), results)],
        }
        folder.mkdir(parents=True)
        (folder / "case.json").write_text(json.dumps(description))
        (folder / "program.cu").write_text(rendered.source)
        np.savez_compressed(
            folder / "data.npz", constants=np.frombuffer(rendered.constants, np.uint8), **arrays
        )


def _state(rendered):
    return {b: b.source.asnumpy().copy() for b in rendered.external if b.role is ir.Role.STATE}


@contextlib.contextmanager
def recording(bfloat16=False):
    """Gives a list that gets each call of a method that is compiled inside."""
    calls, lowered, backend = [], [], cuda.backend(bfloat16)
    lower, caller = plans.lower, ports.caller
    start, run = native.Executable.__init__, native.Executable.__call__

    def lower_for_both(model, state, arguments, layout):
        lowered.append(lower(model, state, arguments, backend.layout))
        return lower(model, state, arguments, layout)

    def started(executable, plan, *others):
        def noting(call, memory):
            number, usual = plan.rendered.host_calls.index(call), caller(call, memory)

            def call_host():
                calls[-1].expected.append([ports.array(port, memory).copy() for port in call.inputs])
                usual()
                calls[-1].given.append([ports.array(port, memory).copy() for port in call.outputs])
                calls[-1].host_calls.append(number)

            return call_host

        with mock.patch.object(ports, "caller", noting):
            start(executable, plan, *others)
        backend.optimize(program := lowered.pop())
        executable.twin = program, backend.render(program), list(ir.ports(plan.result))

    def called(executable, *arguments):
        program, rendered, results = executable.twin
        calls.append(
            call := Call(program, rendered, [[x.asnumpy().copy() for x in arguments]], _state(rendered))
        )
        result = run(executable, *arguments)
        call.expected.append([ports.array(port, executable._memory).copy() for port in results])
        call.after = _state(rendered)
        return result

    with (
        mock.patch.dict(os.environ, MSRL_PROGRAM_CACHE="off", MSRL_ENGINE="native"),
        mock.patch.object(plans, "lower", lower_for_both),
        mock.patch.multiple(native.Executable, __init__=started, __call__=called),
    ):
        yield calls
