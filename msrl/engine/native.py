"""The native engine from end to end: a Cell's graph in, a function on the Parameters' own memory out."""

import contextlib
import ctypes
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from msrl.engine import cache, ir, locations, mindir, private, verify
from msrl.engine.c.build import build
from msrl.engine.c.layout import Layout
from msrl.engine.c.render import HOST_FAILED, Rendered, header, render
from msrl.engine.errors import AmbiguousParameter, BrokenProgram, IndexOutOfRange, NativeUnavailable
from msrl.engine.ir import Buffer, HostCall, Port, Program, Role
from msrl.engine.lower import lower
from msrl.engine.memory import NativeBinding
from msrl.engine.passes import optimize
from msrl.engine.passes.arena import ALIGNMENT
from msrl.engine.threads import thread_count as thread_count
from msrl.errors import UsageError

_HOST_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
_ENTER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
DICT = "<dict>"  # a result (DICT, keys, *values) is given back as a dict


class _Context(ctypes.Structure):
    """`struct Context` of interface.h."""

    _fields_ = (
        ("runtime", ctypes.c_void_p),
        ("arena", ctypes.c_void_p),
        ("outside", ctypes.c_void_p),
        ("host", _HOST_FUNCTION),
        ("bad_index", ctypes.c_int64),
        ("float_mode", ctypes.c_uint64),
    )


def runtime_source() -> str:
    names = ("interface", "matrices", "windows", "bfloat16", "threads", "pacing", "runtime")
    return "\n".join(header(f"{name}.h") for name in names)


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16, and the C compiler knows how."""
    return bool(ctypes.c_int.in_dll(_load(build(runtime_source())), "msrl_has_bfloat16").value)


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
    """All that running a graph takes: its C, and what the program has of Python's. The cache holds these."""

    rendered: Rendered
    arguments: list[Port]
    result: Any
    parameters: list[Parameter]
    written: list[Parameter]
    operators: set[str]
    parsed: private.Parsed  # without its functions


def compile_cell(
    cell: nn.Cell, arguments: Sequence[Tensor], function: Any, bfloat16: bool = False
) -> "Executable":
    """`cell.construct` as native code, for arguments of these shapes and dtypes. It calls `function`."""
    threads, mode = thread_count(), cache.mode()
    with _without_garbage_collection(), ThreadPoolExecutor(1) as background:
        runtime = background.submit(build, runtime_source())
        entry = None if mode == "off" else cache.Entry(cell, function, arguments, (threads, bfloat16))
        with entry.claim() if entry else contextlib.nullcontext() as plan:
            if plan and mode == "on":
                for effect, given in plan.parsed.effects:
                    effect(*given)
            else:
                kept, (plan, parsed) = plan, _planned(cell, arguments, threads, Layout(bfloat16))
                if kept and _outline(kept) != _outline(plan):
                    raise BrokenProgram(f"The cache has a stale program for {function.__qualname__}.")
                if entry:
                    entry.keep(plan, parsed)
        return Executable(plan, runtime.result())


def _planned(
    cell: nn.Cell, arguments: Sequence[Tensor], threads: int, layout: Layout
) -> tuple[Plan, private.Parsed]:
    with private.export(cell, tuple(arguments)) as exported:
        program = _lowered(exported, arguments, layout)
    if verify.is_requested():
        verify.verify(program, "lowering")
    optimize(program, threads)
    written = {buffer for statement in ir.walk(program.body) for buffer in ir.effects(statement).written}
    plan = Plan(
        render(program),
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


def _lowered(exported: private.Export, arguments: Sequence[Tensor], layout: Layout) -> Program:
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


def _load(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise NativeUnavailable(f"its library does not load: {error}") from error


class Executable:
    """A built Program with its memory. Refresh its `binding`, and call it with its arguments as Tensors."""

    def __init__(self, plan: Plan, runtime: Path) -> None:
        self.parsed, self.operators, rendered = plan.parsed, plan.operators, plan.rendered
        library = build(rendered.source)
        self.source_path = library.with_suffix(".c")
        self._main = ctypes.cast(_load(library).msrl_run, ctypes.c_void_p)
        table = ctypes.c_void_p.in_dll(_load(runtime), "msrl_runtime")
        self._enter = _ENTER(table.value or 0)
        self._checks = rendered.checks
        self._arena = np.zeros(rendered.arena_bytes + ALIGNMENT, np.uint8)
        self._memory: dict[Buffer, np.ndarray] = {}
        self._pointers = (ctypes.c_void_p * len(rendered.external))()
        self.binding = NativeBinding(
            plan.parameters,
            self._pointers,
            {id(b.source): k for k, b in enumerate(rendered.external) if b.role is Role.STATE},
            set(map(id, plan.written)),
        )
        for k, buffer in enumerate(rendered.external):
            if buffer.role is not Role.STATE:
                data = np.zeros(buffer.size, buffer.dtype) if buffer.source is None else buffer.source.copy()
                self._memory[buffer], self._pointers[k] = data, data.ctypes.data
        self._arguments = [self._array(port) for port in plan.arguments]
        self._result = self._reader(plan.result)
        self._failures: list[BaseException] = []
        self._context = _Context(
            ctypes.addressof(table),
            -(-self._arena.ctypes.data // ALIGNMENT) * ALIGNMENT,
            ctypes.addressof(self._pointers),
            _host_dispatcher([self._host_call(call) for call in rendered.host_calls], self._failures),
        )
        self._lock = threading.Lock()

    def __call__(self, *arguments: Tensor) -> Any:
        with self._lock:
            for memory, argument in zip(self._arguments, arguments, strict=True):
                memory[...] = argument.asnumpy()
            status = self._enter(self._main, ctypes.addressof(self._context))
            if status == HOST_FAILED:
                # Without a recorded failure, Ctrl-C arrived just as Python was entered.
                raise self._failures.pop() if self._failures else KeyboardInterrupt()
            if status:
                check = self._checks[status - 1]
                index = self._context.bad_index
                raise IndexOutOfRange(
                    f"{check.operator}: index {index} is outside a dimension of size {check.bound}."
                )
            return self._result()

    def _array(self, port: Port) -> np.ndarray:
        return self._memory[port.buffer].reshape(port.shape)

    def _reader(self, result: Any) -> Callable[[], Any]:
        if isinstance(result, tuple) and result[:1] == (DICT,):
            keys, values = self._reader(result[1]), self._reader(result[2:])
            return lambda: dict(zip(keys(), values(), strict=True))
        if isinstance(result, tuple):
            readers = [self._reader(item) for item in result]
            return lambda: tuple([read() for read in readers])
        if not isinstance(result, Port):
            return lambda: result
        array = self._array(result)
        return array.item if result.is_number else lambda: private.from_numpy(array.copy())

    def _host_call(self, call: HostCall) -> Callable[[], None]:
        function, inputs = call.function, [self._array(port) for port in call.inputs]
        outputs = [self._array(port) for port in call.outputs]
        shapes = [output.shape for output in outputs]

        def run() -> None:
            results = function(*[array.copy() for array in inputs])
            if not outputs:
                return
            results = results if type(results) is tuple else (results,)
            found = [getattr(result, "shape", ()) for result in results]
            if found != shapes:
                raise UsageError(f"A PyFunc was declared to return shapes {shapes}, but returned {found}.")
            for output, result in zip(outputs, results, strict=True):
                output[...] = result

        return run


def _host_dispatcher(calls: list[Callable[[], None]], failures: list[BaseException]) -> Any:
    """What C calls to reach Python. An exception cannot cross C, so it waits in `failures`."""

    def dispatch(index: int) -> int:
        try:
            calls[index]()
        except BaseException as error:
            failures.append(error)
            return 0
        return 1

    return _HOST_FUNCTION(dispatch)
