"""Runs a method uncompiled, in MindSpore's eager mode, with that mode's faults mended."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops
from mindspore._c_expression import MSContext, ms_ctx_param
from mindspore.ops import auto_generate
from mindspore.ops.composite.base import _Vmap

from msrl.engine.private import host_function, is_recording
from msrl.engine.recording.gradients import vmap

# On a CPU, eager mode's `x.add_(y)` and the like leave x as it is, or do not exist.
IN_PLACE = """
    add sub mul div remainder floor_divide addmm clamp exp log floor sign sigmoid tanh erfinv masked_fill
    scatter scatter_add index_add
""".split()  # noqa: SIM905

is_running: ContextVar[bool] = ContextVar("running_eagerly", default=False)
_lock = threading.Lock()
_installed: dict[tuple[Any, str], tuple[Any, list[Any]]] = {}  # what was there, and who has replaced it now


def _install(owner: Any, name: str, users: list[Any]) -> None:
    original = inspect.getattr_static(owner, name, None)
    is_property = inspect.isdatadescriptor(original)

    def call(*given: Any, **keywords: Any) -> Any:
        for replacement, context in tuple(users):
            if found := context():
                return replacement(found, original, *given, **keywords)
        if is_property:
            return original.__set__(*given) if given[1:] else original.__get__(*given)
        return getattr(original, "__func__", original)(*given, **keywords)

    call.__wrapped__ = original  # type: ignore[attr-defined]
    is_for_class = isinstance(original, classmethod)
    setattr(owner, name, property(call, call) if is_property else classmethod(call) if is_for_class else call)


@contextlib.contextmanager
def replacing(replacements: Sequence[tuple[Any, str, Any]], context: Callable[[], Any]) -> Iterator[None]:
    """Inside it, a thread for which `context()` is true calls `replacement(context(), original, ...)`."""
    with _lock:
        for owner, name, replacement in replacements:
            if (owner, name) not in _installed:
                _installed[owner, name] = vars(owner).get(name), []
                _install(owner, name, _installed[owner, name][1])
            _installed[owner, name][1].insert(0, (replacement, context))
    try:
        yield
    finally:
        with _lock:
            for owner, name, replacement in replacements:
                own, users = _installed[owner, name]
                users.remove((replacement, context))
                if not users:
                    del _installed[owner, name]
                    delattr(owner, name) if own is None else setattr(owner, name, own)


def _overwrite(_: Any, original: Any, x: Tensor, value: Any, *others: Any, **keywords: Any) -> Tensor:
    """`set_data` would move a Parameter to the memory of the value, which a later write then changes too."""
    value = ops.broadcast_to(
        value.astype(x.dtype) if isinstance(value, Tensor) else Tensor(value, x.dtype), x.shape
    )
    if isinstance(x, Parameter):
        ops.assign(x, value)
    else:
        x[...] = value  # `copy_` fails on a view
    return x


def _in_place(name: str) -> Any:
    return lambda _, original, x, *given, **keywords: _overwrite(
        _, None, x, getattr(x, name)(*given, **keywords)
    )


def _backwards(shape: tuple[int, ...], index: Any) -> tuple[list[int], tuple[Any, ...]]:
    """The axes that slices run backwards along, and the index that gives the same once those are flipped."""
    items, axis, flipped = list(index) if isinstance(index, tuple) else [index], 0, []
    for k, item in enumerate(items):
        if isinstance(item, slice) and (item.step or 1) < 0 and (span := range(shape[axis])[item]):
            items[k] = slice(shape[axis] - 1 - span[0], shape[axis] - span[-1], -span.step)
            flipped.append(axis)
        axis += (
            len(shape) - sum(x is not None and x is not ... for x in items)
            if item is ...
            else item is not None
        )
    return flipped, tuple(items)


def _get(_: Any, original: Any, x: Tensor, index: Any) -> Tensor:
    items = index if isinstance(index, tuple) else (index,)
    if is_recording() and any(isinstance(item, slice) and item.step for item in items):
        # The gradient of a slice with a step is zero, or runs past the end of its memory.
        plain = tuple(item.asnumpy() if isinstance(item, Tensor) else item for item in items)
        return ops.gather(x.reshape(-1), Tensor(np.arange(x.size).reshape(x.shape)[plain].copy()), 0)
    flipped, forwards = _backwards(x.shape, index)
    return original(ops.flip(x, flipped), forwards) if flipped else original(x, index)


def _put(_: Any, original: Any, x: Tensor, index: Any, value: Any) -> None:
    """A negative step misses an entry, and a write to a Parameter can move it."""
    index = slice(None) if index is ... and x.ndim else index  # `...` would part a view from its base
    flipped, forwards = _backwards(x.shape, index)
    if not flipped and not isinstance(x, Parameter):
        return original(x, index, value)
    turned = ops.flip(x, flipped) if flipped else Tensor(x.asnumpy().copy())
    original(turned, forwards if flipped else index, value)
    _overwrite(_, None, x, ops.flip(turned, flipped) if flipped else turned)


def _constant(_: Any, original: Any, operator: Any, size: Any, dtype: Any = None) -> Tensor:
    if isinstance(size, tuple | list) and not size:
        return Tensor(int(operator.name == "Ones"), dtype or ms.float32)
    return original(operator, size, dtype)


def _stack(_: Any, original: Any, operator: Any, tensors: Any) -> Tensor:
    return original(operator, [ops.maximum(x, x) if isinstance(x, Parameter) else x for x in tensors])


def _call_python(_: Any, original: Any, operator: Any, *given: Tensor) -> tuple[Tensor, ...]:
    """On this thread, so that a debugger follows it and its exceptions stay what they are."""
    token = is_running.set(False)
    try:
        results = host_function(operator.fn_id)(*(x.asnumpy().copy() for x in given))
    finally:
        is_running.reset(token)
    results = results if type(results) is tuple else (results,)
    return tuple(Tensor(np.array(x), dtype) for x, dtype in zip(results, operator.out_types, strict=False))


def repeat(_: Any, original: Any, x: Tensor, *counts: Any) -> Tensor:
    """Eager mode has it for Ascend alone."""
    return ops.tile(x, tuple(counts[0]) if isinstance(counts[0], tuple | list) else counts)


_MENDS = [
    (Tensor, "repeat", repeat),
    (Parameter, "set_data", _overwrite),
    *((Tensor, f"{name}_", _in_place(name)) for name in IN_PLACE),
    (Tensor, "fill_", _overwrite),
    (Tensor, "zero_", lambda _, original, x: _overwrite(_, None, x, 0)),
    (Tensor, "clone", lambda _, original, x: x.copy()),
    (Tensor, "__getitem__", _get),
    (Tensor, "__setitem__", _put),
    *(
        (kind, "__call__", _constant)
        for kind in {ops.Zeros, ops.Ones, auto_generate.Zeros, auto_generate.Ones}
    ),
    (_Vmap, "__call__", lambda _, original, how, *given: functools.partial(vmap, *given)),  # it would parse
    (ops.Stack, "__call__", _stack),
    (ops.PyFunc, "__call__", _call_python),
]


def without_queues() -> None:
    """On a CPU, handing each operator to other threads takes longer than running it.

    This lasts for the process, and works only before its first operator.
    """
    if ms.get_context("device_target") == "CPU":
        ms.runtime.launch_blocking()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Inside it, every `@jit` method is plain Python."""
    if is_running.get():
        yield
        return
    token, context = is_running.set(True), MSContext.get_instance()
    # Each operator then ends before the next begins, so an error has its line.
    was_in_step = context.get_param(ms_ctx_param.pynative_synchronize)
    context.set_param(ms_ctx_param.pynative_synchronize, True)
    try:
        with replacing(_MENDS, is_running.get):
            yield
    finally:
        context.set_param(ms_ctx_param.pynative_synchronize, was_in_step)
        is_running.reset(token)
