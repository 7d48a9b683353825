"""Catches MindSpore's eager operators before they run, and asks it for their shapes and dtypes alone."""

import contextlib
import dis
import functools
import inspect
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops
from mindspore._c_expression import (
    TensorPy,
    _swap_tensor_impl,
    op_enum,
    typing,
)
from mindspore.graph.api import _pynative_executor
from mindspore.ops import auto_generate
from mindspore.ops.composite.base import _combine_with_ids
from mindspore.ops.operations import manually_defined

from msrl.engine.recording.structures import leaves
from msrl.engine.recording.tape import Value, values_in

number_of, with_ids = typing.type_to_type_id, _combine_with_ids
point_at = TensorPy.assign_value_cpp  # gives a tensor the memory of another
gradients_are_on = _pynative_executor.enable_grad
_DTYPES = {number_of(dtype): dtype for dtype in (*ms.dtype.number_type, ms.bool_)}
_BY_NAME = {str(dtype).lower(): dtype for dtype in _DTYPES.values()}
_CHOICES = """
    none mean sum add update multiply floor trunc tanh NCHW NHWC NCDHW pad same valid full constant reflect
    replicate circular zeros border reflection nearest bilinear linear ij xy left right backward forward ortho
""".split()  # noqa: SIM905
_BOOKKEEPING = ("input_names", "output_names", "fn_id", "instance_name")
_COUNTS = ("N", "num")  # which the compiler adds to Stack
_SIZED_BY_DATA = ("Range", "FillV2", "LinSpace", "OneHot", "PadV3", "Eye")
_SIZED_BY_RUNNING = ("AdaptiveMaxPool3D", "MatrixDiagV3", "MatrixSetDiagV3")
_SEVERAL = re.compile("Split|Unstack|Meshgrid")  # a lone result of these is in a tuple too
_NO_DUMMIES = re.compile("NonZero|MaskedSelect|Unique")
_CALLING_C = ("gen_ops_prim.py", "pyboost_inner_prim.py", "functional_overload.py", "private/patches.py")
_FEW = 8  # a constant of at most so many entries may be a shape or a bound


class Catching(ms.MsDispatchMode):
    """Inside it, `handle(operator, arguments, caller)` takes the place of each operator of this thread.

    The operator is a Primitive or a name. The arguments end with those of its constructor, and have dtypes
    and choices as numbers.
    """

    def __init__(self, handle: Callable[..., Any], is_on: Callable[[], Any]) -> None:
        self._handle, self._is_on = handle, is_on

    def __ms_dispatch__(self, function: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if not self._is_on():
            return function(*arguments)
        if arguments and isinstance(arguments[0], ops.Primitive):
            return self._handle(arguments[0], tuple(arguments[2]), sys._getframe(1))
        return self._handle(function.name, tuple(arguments), sys._getframe(1))


def stand_in(shape: tuple[int, ...], dtype: Any, kind: Any = Tensor) -> Tensor:
    tensor = kind.__new__(kind)
    TensorPy.__init__(tensor, shape=shape, dtype=dtype, device="meta")
    return tensor


def tag(tensor: Tensor, thing: Any) -> None:
    """An operator gets other Python objects than it was called with, but their tags are the same."""
    tensor._set_user_data("msrl", thing)


def tag_of(tensor: Tensor) -> Any:
    return tensor._get_user_data("msrl")


def parameter_of(tensor: Tensor) -> Parameter | None:
    return tensor if isinstance(tensor, Parameter) else getattr(tensor.param_info, "obj", None)


def is_view(parameter: Parameter) -> bool:
    """As after `set_data(x.T)`. An operator then gets a copy, which nothing tells from a constant."""
    given: list[Tensor] = []

    def note(_: Any, arguments: tuple[Tensor], __: FrameType) -> Tensor:
        given.extend(arguments)
        return stand_in(parameter.shape, parameter.dtype)

    with Catching(note, lambda: True):
        auto_generate.neg_op(parameter)
    return parameter_of(given[0]) is None


def data_of(tensor: Tensor) -> np.ndarray:
    return TensorPy.asnumpy(tensor.init_data() if tensor.has_init else tensor)


def lies_in(tensor: Tensor, other: Tensor) -> bool:
    start = other.data_ptr()
    return bool(start and start <= tensor.data_ptr() < start + other.nbytes)


@contextlib.contextmanager
def with_gradients() -> Iterator[None]:
    """A recording serves later calls too, which may not be under `mindspore._no_grad`."""
    were_on = gradients_are_on()
    _pynative_executor.set_enable_grad(True)
    try:
        yield
    finally:
        _pynative_executor.set_enable_grad(were_on)


def taken_as_number(arguments: tuple[Any, ...], caller: FrameType) -> Parameter | None:
    """A Parameter that an operator was given for a number. MindSpore has then read it, without a word."""
    if not caller.f_code.co_filename.endswith(_CALLING_C):
        return None
    used = [id(parameter_of(x)) for x in leaves(arguments)]
    given = (
        x for x in leaves(list(caller.f_locals.values()), Parameter) if x.size == 1 and id(x) not in used
    )
    return next((x for x in given if data_of(x).item() in leaves(arguments, int | float)), None)


def dtype_of(array: np.ndarray) -> Any:
    return _BY_NAME[array.dtype.name]


def become(new: Tensor, other: Tensor) -> None:
    """Initialises `new` as a second name for a stand-in."""
    TensorPy.__init__(new, shape=other.shape, dtype=other.dtype, device="meta")
    tag(new, tag_of(other))


@contextlib.contextmanager
def without_data(tensor: Tensor) -> Iterator[None]:
    """An operator whose inputs are all results of real operators is not caught."""
    other = stand_in(tensor.shape, tensor.dtype)
    tag(other, tag_of(tensor))
    _swap_tensor_impl(tensor, other)
    try:
        yield
    finally:
        _swap_tensor_impl(tensor, other)


@functools.cache
def _class_named(name: str) -> Any:
    return getattr(auto_generate, name, None) or getattr(manually_defined, name, None) or getattr(ops, name)


@functools.cache
def _inputs(kind: Any) -> tuple[str | None, ...] | None:
    """For each input of an operator, the function that makes a number of it, if any. None for any inputs."""
    code = inspect.unwrap(kind.__call__).__code__
    if code.co_flags & inspect.CO_VARARGS:
        return (None,) * 5 if kind is ops.BatchNorm else None
    handlers, named = ("dtype_to_type_id", "str_to_enum"), {}
    if set(handlers) & set(code.co_names):  # they are called as in `str_to_enum("Op", "input", input)`
        words = [each.argval for each in dis.get_instructions(code) if each.opname.startswith("LOAD_")]
        named = {words[k + 2]: word for k, word in enumerate(words) if word in handlers}
    return tuple(map(named.get, code.co_varnames[1 : code.co_argcount]))


@functools.cache
def _made(name: str, settings: tuple[Any, ...], types: tuple[type, ...]) -> ops.Primitive:
    kind = _class_named(name)
    operator = kind.__new__(kind)
    ops.Primitive.__init__(operator, name)
    if not settings:
        operator.__init__()
    for key, value in zip(list(inspect.signature(kind.__init__).parameters)[1:], settings, strict=False):
        operator._set_prim_arg(key, value)  # the constructor would convert them once more
    return operator


def operator_for(operator: Any, arguments: tuple[Any, ...]) -> ops.Primitive:
    if not isinstance(operator, str):
        return operator
    inputs = _inputs(_class_named(operator))
    settings = () if inputs is None else arguments[len(inputs) :]
    return _made(operator, settings, tuple(map(type, settings)))


def as_written(operator: ops.Primitive, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments as source code gives them."""

    def restored(handler: str | None, x: Any) -> Any:
        if handler is None or not isinstance(x, int):
            return x
        if handler == "dtype_to_type_id":
            return _DTYPES[x]
        name = inspect.unwrap(type(operator).__call__).__code__.co_varnames[1 + inputs.index(handler)]  # type: ignore[union-attr]
        for word in _CHOICES:
            with contextlib.suppress(Exception):
                if op_enum.str_to_enum(operator.name, name, word) == x:
                    return word
        raise ValueError(f"{operator.name} has a choice for {name} that cannot be recorded.")

    kind: Any = type(operator)
    inputs = _inputs(kind)
    return arguments if inputs is None else tuple(map(restored, inputs, arguments))


def identity_of(operator: ops.Primitive) -> str:
    """Text that is the same for operators that do the same."""
    skipped = _BOOKKEEPING + _COUNTS * (operator.name == "Stack")
    settings = sorted(item for item in operator.attrs.items() if item[0] not in skipped)
    shown = [(key, data_of(x).tolist() if isinstance(x, Tensor) else x) for key, x in settings]
    return f"{type(operator).__module__}.{operator.name}{shown}"


def is_collective(operator: ops.Primitive) -> bool:
    return type(operator).__module__.endswith("comm_ops")


def has_effect(operator: ops.Primitive) -> bool:
    effects = ("side_effect_mem", "side_effect_io", "side_effect_hidden")
    return any(map(operator.attrs.get, effects)) or operator.name == "PyFunc" or is_collective(operator)


def written_by(operator: ops.Primitive, arguments: tuple[Any, ...]) -> list[int]:
    """The places of the arguments that it changes."""
    if not operator.attrs.get("side_effect_mem") or operator.name == "PyFunc":
        return []
    if operator.name.startswith(("Assign", "Scatter")):
        return [0]
    # Its signature does not tell Python which, so any Parameter may be among them.
    others = [k for k, x in enumerate(arguments) if k and getattr(x, "parameter", None) is not None]
    return others if "BatchNorm" in operator.name else [0, *others]


def _launch(operator: ops.Primitive, arguments: Any, tensor_for: Callable[[Value], Tensor]) -> Any:
    def given(x: Any) -> Any:
        return tuple(map(given, x)) if isinstance(x, tuple) else tensor_for(x) if isinstance(x, Value) else x

    results = _pynative_executor.run_op_async(operator, operator.name, given(arguments))
    _pynative_executor.sync()
    return results


def run(operator: ops.Primitive, arguments: Any, data: Callable[[Value], np.ndarray]) -> list[np.ndarray]:
    results = _launch(operator, arguments, lambda value: Tensor(data(value), value.dtype))
    return [each.asnumpy() for each in (results if isinstance(results, tuple | list) else [results])]


def _signature(x: Any) -> Any:
    if isinstance(x, Value):
        return x.shape, str(x.dtype), None if x.data is None else x.data.tobytes()
    return tuple(map(_signature, x)) if isinstance(x, tuple) else repr(x)


def _types(results: Any) -> Any:
    if isinstance(results, tuple | list):
        return tuple(map(_types, results))
    return Value(tuple(results.shape), results.dtype) if isinstance(results, Tensor) else results


_inferred: dict[Any, Any] = {}


def infer(operator: ops.Primitive, arguments: tuple[Any, ...], data: Callable[[Value], np.ndarray]) -> Any:
    """Its result, with a Value for each tensor. `data` is asked for the constants that decide a shape."""
    if operator.name == "Print":
        return None
    if operator.name == "PyFunc":
        declared = zip(operator.out_shapes, operator.out_types, strict=True)
        return tuple(Value(tuple(shape), dtype) for shape, dtype in declared) or (Value((1,), ms.int32),)

    def attempt(is_wanted: Callable[[Value], bool]) -> Any:
        def plain(x: Any) -> Any:
            if not isinstance(x, Value):
                return tuple(map(plain, x)) if isinstance(x, tuple) else x
            return Value(x.shape, x.dtype, data=data(x) if is_wanted(x) else None)

        key = identity_of(operator), _signature(given := plain(arguments))
        if key not in _inferred:
            found = _infer(operator, given)
            _inferred[key] = (found,) if isinstance(found, Value) and _SEVERAL.match(operator.name) else found
        return _inferred[key]

    def is_bound(x: Value) -> bool:
        return x.is_constant and len(x.shape) < 2 and math.prod(x.shape) <= _FEW

    if operator.name not in _SIZED_BY_DATA + _SIZED_BY_RUNNING:
        try:
            return attempt(lambda x: False)
        except (RuntimeError, ValueError, TypeError):
            if not any(map(is_bound, values_in(arguments[1:]))):
                raise
    # A view of a real tensor crashes on the device "meta".
    return attempt(lambda x: is_bound(x) and (operator.name in _SIZED_BY_DATA or x is not arguments[0]))


def _infer(operator: ops.Primitive, arguments: tuple[Any, ...]) -> Any:
    def given(blank: Callable[[Value], Tensor]) -> dict[Value, Tensor]:
        return {x: blank(x) if x.data is None else Tensor(x.data, x.dtype) for x in values_in(arguments)}

    # MindSpore infers without computing only while the device of the whole process is "meta". Another
    # thread's operators would then compute nothing either, so with other threads about, this uses dummy data.
    if (
        (threading.active_count() > 1 or operator.name in _SIZED_BY_RUNNING)
        and not is_collective(operator)
        and not _NO_DUMMIES.match(operator.name)
    ):
        fill = np.ones if "Div" in operator.name or "Mod" in operator.name else np.zeros
        with contextlib.suppress(Exception):
            dummies = given(lambda x: Tensor.from_numpy(fill(x.shape, str(x.dtype).lower())))
            return _types(_launch(operator, arguments, dummies.__getitem__))
    tensors = given(lambda x: stand_in(x.shape, x.dtype))
    with ms.DeviceCtx("meta"):
        return _types(_launch(operator, arguments, tensors.__getitem__))
