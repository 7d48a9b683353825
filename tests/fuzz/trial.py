"""Runs a generated program against eager mode, and shrinks one that goes wrong."""

import copy
import dataclasses
import inspect
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops
from mindspore.ops.auto_generate.pyboost_inner_prim import log_softmax_impl

import msrl
from msrl.engine import private
from msrl.engine.errors import (
    AmbiguousParameter,
    BrokenProgram,
    CheckFailed,
    IndexOutOfRange,
    NativeUnavailable,
)
from msrl.errors import first_line
from tests.fuzz.program import Line, load
from tests.fuzz.worker import Outcome


def _write_in_place(parameter, index, value):
    """Eager mode's own `p[i] = x` moves the Parameter, after which its `ops.assign` refuses it."""
    index, value = (x.asnumpy() if isinstance(x, Tensor) else x for x in (index, value))
    private.finish_eager_work()
    parameter.asnumpy()[index] = value


def _read(tensor, index, usual=Tensor.__getitem__):
    """Eager mode's own gradient of `x[:, ::2]` can run past the end of its memory."""
    items = index if isinstance(index, tuple) else (index,)
    if not private.is_recording() or not any(isinstance(x, slice) and x.step for x in items):
        return usual(tensor, index)
    items = tuple(x.asnumpy() if isinstance(x, Tensor) else x for x in items)
    return ops.gather(
        tensor.reshape(-1), Tensor(np.arange(tensor.size).reshape(tensor.shape)[items].copy()), 0
    )


def _tanh(primitive, x, usual=ops.Tanh.__call__):
    """Eager mode's own is off by 1e-4, which is all of the gradient where it saturates."""
    return usual(primitive, x.astype("float64")).astype(x.dtype)


def _log_softmax(_, x, axis):
    """Eager mode's own is a little off, always one way. That shows where a gradient is zero in theory."""
    wide = x.astype("float64")
    wide = wide - ops.stop_gradient(wide.max(axis, keepdims=True))
    return (wide - ops.log(ops.exp(wide).sum(axis, keepdims=True))).astype(x.dtype)


def _fails_in_mindspore_too(module, error):
    """Whether MindSpore's own compiler gives the same error: loud, and no fault of the engine's."""
    try:
        ms.jit(inspect.unwrap(module.Case.run))(module.Case(), *module.ARGUMENTS)
    except Exception as own:
        return first_line(own) == first_line(error)
    return False


@mock.patch.object(type(log_softmax_impl), "__call__", _log_softmax)
@mock.patch.object(ops.Tanh, "__call__", _tanh)
@mock.patch.object(Tensor, "__getitem__", _read)
@mock.patch.object(Parameter, "__setitem__", _write_in_place)
def attempt(program, folder, engine):
    """In this process, which a wrong program may never give back. Call it through a `Worker`."""
    module = load(program.source(), folder)
    with mock.patch.dict(os.environ, MSRL_THREADS=str(module.THREADS), MSRL_ENGINE=engine, MSRL_VERIFY="1"):
        try:
            cells = [module.Case() for _ in range(program.callers)]
            if program.callers > 1:
                with ThreadPoolExecutor(program.callers) as pool:
                    list(pool.map(lambda cell: cell.run(*module.ARGUMENTS), cells))
            msrl.check(cells[-1].run, *module.ARGUMENTS)
        except (CheckFailed, BrokenProgram, IndexOutOfRange) as error:
            return Outcome("wrong", str(error))
        except (NativeUnavailable, AmbiguousParameter) as error:
            return Outcome("refused", str(error))
        except Exception as error:
            try:
                inspect.unwrap(module.Case.run)(module.Case(), *module.ARGUMENTS)
                private.finish_eager_work()
            except Exception:
                private.reset_eager_mode()
                return Outcome("invalid", first_line(error))
            if _fails_in_mindspore_too(module, error):
                return Outcome("refused", first_line(error))
            return Outcome("wrong", f"{error!r:.300}")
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
