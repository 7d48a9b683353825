"""Runs a generated program against eager mode, and shrinks one that goes wrong."""

import copy
import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from mindspore import ops
from mindspore.ops.auto_generate.pyboost_inner_prim import log_softmax_impl

import msrl
from msrl.engine import private
from msrl.engine.errors import (
    BrokenProgram,
    CheckFailed,
    IndexOutOfRange,
    NativeUnavailable,
    Refused,
)
from msrl.engine.jit import in_graph
from msrl.engine.private import eager
from msrl.errors import first_line
from tests.fuzz.program import Line, data, load
from tests.fuzz.worker import Outcome


def _tanh(primitive, x, usual=ops.Tanh.__call__):
    """Eager mode's own is off by 1e-4, which is all of the gradient where it saturates."""
    if in_graph():
        return usual(primitive, x)
    return usual(primitive, x.astype("float64")).astype(x.dtype)


_LogSoftmax = type(log_softmax_impl)


def _log_softmax(primitive, x, axis, usual=_LogSoftmax.__call__):
    """Eager mode's own is a little off, always one way. That shows where a gradient is zero in theory."""
    if in_graph():
        return usual(primitive, x, axis)
    wide = x.astype("float64")
    wide = wide - ops.stop_gradient(wide.max(axis, keepdims=True))
    return (wide - ops.log(ops.exp(wide).sum(axis, keepdims=True))).astype(x.dtype)


@mock.patch.object(_LogSoftmax, "__call__", _log_softmax)
@mock.patch.object(ops.Tanh, "__call__", _tanh)
def attempt(program, folder, engine):
    """In this process, which a wrong program may never give back. Call it through a `Worker`."""
    module = load(program.source(), folder)
    with mock.patch.dict(os.environ, MSRL_THREADS=str(module.THREADS), MSRL_ENGINE=engine, MSRL_VERIFY="1"):
        try:
            cells = [module.Case() for _ in range(program.callers)]
            # Before the check, which gives each Parameter plain memory.
            if program.callers > 1:
                with ThreadPoolExecutor(program.callers) as pool:
                    list(pool.map(lambda cell: cell.run(*module.ARGUMENTS), cells))
            else:
                cells[0].run(*module.ARGUMENTS)
            msrl.check(cells[-1].run, *module.ARGUMENTS)
            for k, change in enumerate(program.changes):
                cells[-1].run(*module.ARGUMENTS)
                exec(change, {"cell": cells[-1], "module": module})
                msrl.check(cells[-1].run, *(data(k, *x.shape) for x in module.ARGUMENTS))
        except (CheckFailed, BrokenProgram, IndexOutOfRange) as error:
            return Outcome("wrong", str(error))
        except (NativeUnavailable, Refused) as error:
            return Outcome("refused", str(error))
        except Exception as error:
            if attempt_eagerly(program, folder).kind == "invalid":
                return Outcome("invalid", first_line(error))
            is_eager = "fails in eager mode" in str(error)
            return Outcome("invalid" if is_eager else "wrong", f"{error!r:.300}")
    return Outcome("right")


def attempt_eagerly(program, folder):
    module = load(program.source(), folder)
    try:
        with eager.running():
            module.Case().run(*module.ARGUMENTS)
        private.finish_eager_work()
    except Exception as error:
        private.reset_eager_mode()
        return Outcome("invalid", first_line(error))
    return Outcome("right")


def _blocks(block):
    yield block
    for line in block:
        for inner in line.blocks:
            yield from _blocks(inner)


def _places(program):
    return [
        (block, k) for m in program.methods.values() for block in _blocks(m.body) for k in range(len(block))
    ]


def _simpler(program):
    """Programs with one result fewer, or with one line dropped, opened up or replaced by data."""
    for k in range(len(results := program.methods["run"].results) * (len(results) > 1)):
        twin = copy.deepcopy(program)
        del twin.methods["run"].results[k]
        yield twin
    for place, (block, k) in reversed(list(enumerate(_places(program)))):
        line = block[k]
        changes = [] if line.text.endswith("+= 1") else [[]]  # a loop keeps its counter
        changes += [inner for inner in line.blocks if inner]
        if line.shape is not None and not line.text.startswith("self.given"):
            changes.append([Line(f"self.given{line.name} * 0.9", line.name, line.shape)])
        for change in changes:
            twin = copy.deepcopy(program)
            _places(twin)[place][0][k : k + 1] = copy.deepcopy(change)
            if line.shape is not None:
                twin.members = {f"given{line.name}": f"weight{(k, *line.shape)!r}"} | twin.members
            yield twin
    if program.threads > 1:
        yield dataclasses.replace(program, threads=1)


def shrunk(program, is_wrong):
    """A program that is wrong too, and none of whose next simpler ones is."""
    tried = {program.source()}
    while True:
        for twin in _simpler(program):
            if (source := twin.source()) not in tried:
                tried.add(source)
                if is_wrong(twin):
                    program = twin
                    break
        else:
            return program
