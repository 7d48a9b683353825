"""The native engine on a CPU: a recording in, a function on the Parameters' own memory out."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import Parameter

from msrl.engine import ports
from msrl.engine.c.build import build
from msrl.engine.c.layout import Layout
from msrl.engine.c.render import HOST_FAILED, header, render
from msrl.engine.errors import IndexOutOfRange, NativeUnavailable
from msrl.engine.ir import Buffer, HostCall, Role
from msrl.engine.memory import NativeBinding
from msrl.engine.passes import optimize
from msrl.engine.passes.arena import ALIGNMENT
from msrl.engine.plans import Plan, plan_for
from msrl.engine.recording.source import Source
from msrl.engine.shortcut import WithShortcut
from msrl.engine.target import Backend
from msrl.engine.threads import thread_count

_HOST_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
_ENTER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class _Context(ctypes.Structure):
    """`struct Context` of interface.h."""

    _fields_ = (
        ("runtime", ctypes.c_void_p),
        ("arena", ctypes.c_void_p),
        ("outside", ctypes.c_void_p),
        ("host", _HOST_FUNCTION),
        ("bad_index", ctypes.c_int64),
        ("float_mode", ctypes.c_uint64),
        ("host_calls", ctypes.c_void_p),
        ("calling", ctypes.c_void_p),
        ("needs_python", ctypes.c_int),
    )


def _joined(*names: str) -> str:
    return "\n".join(header(f"{name}.h") for name in ("interface", "vectors", *names))


def runtime_source() -> str:
    return _joined("matrices", "windows", "threads", "pacing", "runtime")


def bfloat16_source() -> str:
    return _joined("bfloat16", "pair_tiles", "matrix_unit", "bfloat16_product")


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 faster than float32, and the C compiler knows how.

    If so, the runtime has the routine from then on.
    """
    table = ctypes.c_void_p.in_dll(_load(build(runtime_source())), "msrl_runtime")
    return bool(_load(build(bfloat16_source())).msrl_add_bfloat16(ctypes.byref(table)))


def compile_source(source: Source, name: str, bfloat16: bool = False) -> "Executable":
    threads = thread_count()
    backend = Backend(("C", threads, bfloat16), Layout(bfloat16), partial(optimize, threads=threads), render)
    with ThreadPoolExecutor(1) as background:
        runtime = background.submit(lambda: _load(build(runtime_source())))
        return Executable(plan_for(source, name, backend), source.parameters, runtime.result())


def _load(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise NativeUnavailable(f"its library does not load: {error}") from error


class Executable(ports.Runnable):
    def __init__(self, plan: Plan, parameters: Sequence[Parameter], runtime: ctypes.CDLL) -> None:
        rendered = plan.rendered
        library = build(rendered.source)
        self.source_path = library.with_suffix(".c")
        self._main = ctypes.cast(_load(library).msrl_run, ctypes.c_void_p)
        table = ctypes.c_void_p.in_dll(runtime, "msrl_runtime")
        self._enter = _ENTER(table.value or 0)
        self._checks = rendered.checks
        self._arena = np.zeros(rendered.arena_bytes + ALIGNMENT, np.uint8)
        self._memory: dict[Buffer, np.ndarray] = {}
        self._pointers = (ctypes.c_void_p * len(rendered.external))()
        self.binding = NativeBinding(
            parameters,
            self._pointers,
            {id(b.source): k for k, b in enumerate(rendered.external) if b.role is Role.STATE},
            set(map(id, plan.written)),
        )
        for k, buffer in enumerate(rendered.external):
            if buffer.role is not Role.STATE:
                data = np.zeros(buffer.size, buffer.dtype) if buffer.source is None else buffer.source.copy()
                self._memory[buffer], self._pointers[k] = data, data.ctypes.data
        super().__init__(plan.arguments, plan.result, self._memory)
        self._failures: list[BaseException] = []
        self._host_calls = [_host_call(call, self._memory) for call in rendered.host_calls]
        self._host_table = np.array(
            [(address, each.ctypes.data) for address, each in self._host_calls], np.int64
        )
        self._context = _Context(
            ctypes.addressof(table),
            -(-self._arena.ctypes.data // ALIGNMENT) * ALIGNMENT,
            ctypes.addressof(self._pointers),
            _host_dispatcher([ports.caller(x, self._memory) for x in rendered.host_calls], self._failures),
            host_calls=self._host_table.ctypes.data,
        )
        self._context_address = ctypes.c_void_p(ctypes.addressof(self._context))

    def _run(self) -> None:
        status = self._enter(self._main, self._context_address)
        if status == HOST_FAILED:
            # Without a recorded failure, Ctrl-C arrived just as Python was entered.
            raise self._failures.pop() if self._failures else KeyboardInterrupt()
        if status:
            check = self._checks[status - 1]
            raise IndexOutOfRange.of(check.operator, self._context.bad_index, check.bound)


def _host_call(call: HostCall, memory: ports.Memory) -> tuple[int, np.ndarray]:
    """The address of its function's Shortcut or 0, and those of its ports."""
    shortcut = ctypes.addressof(call.function.shortcut) if isinstance(call.function, WithShortcut) else 0
    return shortcut, np.array(
        [memory[port.buffer].ctypes.data for port in (*call.inputs, *call.outputs)], np.int64
    )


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
