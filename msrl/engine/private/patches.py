"""Takes over, while a method is recorded, what MindSpore does with tensors without an operator.

Each replacement is used by the recording thread alone. Afterwards MindSpore is as it was.
"""

import contextlib
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common._grad_function import _Function
from mindspore.graph.api import _JitExecutor
from mindspore.ops import auto_generate
from mindspore.ops.auto_generate import pyboost_inner_prim
from mindspore.ops.composite.base import GradOperation, _Grad, _Vmap

from msrl.engine import private
from msrl.engine.private import dispatch
from msrl.engine.private.eager import IN_PLACE, repeat, replacing
from msrl.engine.recording import flow, gradients, indexing, joins, numbers, operators, rewriting, structures
from msrl.engine.recording.joins import Number
from msrl.engine.recording.places import is_engine, is_library
from msrl.engine.recording.recorder import Recorder, current, describe

_REPLACEMENTS: list[tuple[Any, str, Any]] = []
missed: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()  # the watcher does not meet these in time


class Missed(BaseException):
    """A tensor decides something in a function that was not rewritten. The recording starts again."""


def _replaces(owner: Any, names: str) -> Callable[[Any], Any]:
    """For a function that takes the recorder and the original, and then the original's arguments."""

    def register(function: Any) -> Any:
        _REPLACEMENTS.extend((owner, name, function) for name in names.split())
        return function

    return register


# Reading a tensor's data.


def _known(
    recorder: Recorder, x: Tensor, purpose: str, advice: str, is_rewritable: bool = False
) -> np.ndarray:
    if recorder.is_known(x):
        return recorder.data(recorder.read(x))
    frames = (x for x in recorder.frames() if not is_engine(x.f_code.co_filename))
    code = next(
        (x.f_code for x in frames if x.f_code.co_name not in ("<listcomp>", "<dictcomp>", "<genexpr>")), None
    )
    if is_rewritable and code and not rewriting.is_rewritten(code):
        functions = [x for x in gc.get_referrers(code) if isinstance(x, types.FunctionType)]
        late = [x for x, own in recorder.watcher.functions.items() if own is code and x.__code__ is not code]
        functions += late  # they were rewritten when this call had begun
        new = late[0].__code__ if late else functions and rewriting.rewritten(functions[0])
        if new and rewriting.is_rewritten(new) and not missed.issuperset(functions):
            missed.update(functions)
            raise Missed
        if functions and not new and rewriting.decides(code):
            advice = "That takes the function's source, which is missing or has changed since it was loaded."
    recorder.refuse(
        f"{purpose} needs the data of a tensor, which a compiled method has only when it runs. {advice}"
    )


@_replaces(Tensor, "__bool__")
def _truth(recorder: Recorder, original: Any, x: Tensor) -> bool:
    advice = "Use `ops.where`, or an `if` or `while` statement that holds no `yield` and no `:=`."
    return bool(_known(recorder, x, "this decision", advice, True))


@_replaces(Tensor, "__int__ __float__ __index__")
def _plain_number(recorder: Recorder, original: Any, x: Tensor) -> Any:
    data = _known(recorder, x, "a Python number", "Use MindSpore's operators on it.", True)
    with recorder.unrecorded():
        return original(Tensor(data))


@_replaces(Tensor, "asnumpy tolist get_bytes _item _tolist")
def _data(recorder: Recorder, original: Any, x: Tensor) -> Any:
    data = _known(
        recorder, x, "NumPy or Python", "Use MindSpore's operators, an `ops.PyFunc`, or engine='eager'."
    )
    with recorder.unrecorded():
        result = original(Tensor(data))
    if isinstance(result, np.ndarray):
        result.flags.writeable = False  # the tensor would not see a write
    return result


@_replaces(Tensor, "item")
def _item(recorder: Recorder, original: Any, x: Tensor) -> Any:
    return original(x) if recorder.is_known(x) else flow.as_number(recorder, x)


@_replaces(Tensor, "__str__ __repr__ __format__")
def _text(recorder: Recorder, original: Any, x: Tensor, *form: str) -> str:
    if is_library(recorder.caller().f_code.co_filename):  # for a message of MindSpore's
        return describe(x)
    data = _known(recorder, x, "text", "Give `print` the tensor itself, or use engine='eager'.")
    return format(data, *form)


# Making tensors.


@_replaces(Tensor, "__init__")
def _new_tensor(recorder: Recorder, original: Any, new: Tensor, *given: Any, **keywords: Any) -> None:
    data = keywords.get("input_data", given[0] if given else None)
    if not (isinstance(data, Tensor | list | tuple) and structures.leaves(data)):
        original(new, *given, **keywords)
        if len(recorder.regions) > 1 and data is not None and type(new) is Tensor:
            recorder.slot(new).born = recorder.regions[-1].born  # each turn has its own
        return
    dtype = keywords.get("dtype", given[1] if len(given) > 1 else None)

    def whole(x: Any, kind: Any) -> Any:
        if isinstance(x, list | tuple):
            return ops.stack([whole(each, kind) for each in x])
        return recorder.converted(x, kind)

    x = whole(data, dtype or joins.widest(structures.leaves(data, object)))
    if not isinstance(data, Tensor):  # as in eager mode, which takes their numbers
        x = recorder.apply("StopGradient", x)
    dispatch.become(new, operators.outside_gradients(recorder, recorder.view(x, lambda: x)))


@_replaces(Parameter, "__init__")
def _new_parameter(recorder: Recorder, original: Any, *given: Any, **keywords: Any) -> None:
    if len(recorder.regions) > 1:
        recorder.refuse("a Parameter is made in a compiled loop or branch. Make it in `__init__`.")
    recorder.is_repeatable = False
    with recorder.unrecorded():
        original(*given, **keywords)


@_replaces(auto_generate.Zeros, "__call__")
@_replaces(ops.Zeros, "__call__")
@_replaces(auto_generate.Ones, "__call__")
@_replaces(ops.Ones, "__call__")
def _constant(recorder: Recorder, original: Any, operator: Any, size: Any, dtype: Any = None) -> Tensor:
    shape = tuple(map(int, size if isinstance(size, tuple | list) or np.ndim(size) else [size]))
    return operators.full(recorder, shape, operator.name == "Ones", dtype or ms.float32)


@_replaces(Tensor, "copy __deepcopy__ __copy__")
@_replaces(Parameter, "copy clone __deepcopy__")
def _copy(recorder: Recorder, original: Any, x: Tensor, *_: Any, **__: Any) -> Tensor:
    if isinstance(x, Number):
        return x
    if recorder.gradients and (isinstance(x, Parameter) or not dispatch.gradients_are_on()):
        x = recorder.apply("StopGradient", recorder.owned(x))  # the copy of a Parameter is another one
    return recorder.stand_in(recorder.owned(x))


@_replaces(Tensor, "to")
def _to(recorder: Recorder, original: Any, x: Tensor, *given: Any, **keywords: Any) -> Tensor:
    """A graph has one device."""
    named = [getattr(each, "dtype", each) for each in (*given, *keywords.values())]
    dtype = next((each for each in named if isinstance(each, ms.Type)), x.dtype)
    return x if dtype == x.dtype else operators.outside_gradients(recorder, recorder.converted(x, dtype))


@_replaces(Tensor, "clamp clip")
def _clamp(recorder: Recorder, original: Any, x: Tensor, *given: Any, **keywords: Any) -> Tensor:
    """Beside a bound that is a number, MindSpore would take the other for a number too."""

    def as_tensor(bound: Any) -> Any:
        return recorder.converted(bound, x.dtype) if isinstance(bound, int | float | Number) else bound

    if structures.leaves((given, keywords)):
        given, keywords = structures.mapped(as_tensor, (given, keywords))
    return original(x, *given, **keywords)


@_replaces(Tensor, "add sub addmm addcdiv")
def _with_a_factor(recorder: Recorder, original: Any, *given: Any, **keywords: Any) -> Tensor:
    """This frame shows `dispatch.taken_as_number` what they were given."""
    return original(*given, **keywords)


@_replaces(Tensor, "contiguous")
def _contiguous(recorder: Recorder, original: Any, x: Tensor) -> Tensor:
    return operators.record(recorder, "Contiguous", (x,))


@_replaces(Tensor, "data")
def _own_data(recorder: Recorder, original: Any, x: Tensor, *new: Any) -> Tensor:
    if new:
        return recorder.write(x, *new)
    return recorder.view(
        x, lambda: recorder.apply("StopGradient", x), functools.partial(recorder.write, x), True
    )


def _from_tuple(recorder: Recorder, original: Any, operator: Any, tensors: Any, *given: Any) -> Any:
    """An operator is not caught if its only tensors are in a list."""
    return original(operator, tuple(tensors) if isinstance(tensors, list) else tensors, *given)


for _kind in ("Concat", "StackExt", "Meshgrid"):
    _replaces(getattr(auto_generate, _kind), "__call__")(_from_tuple)
    _replaces(getattr(pyboost_inner_prim, f"_Pyboost{_kind}Prim"), "__call__")(_from_tuple)
_replaces(Tensor, "repeat")(repeat)

# Indexing, and writing in place.


@_replaces(Tensor, "__getitem__")
def _get(recorder: Recorder, original: Any, x: Tensor, index: Any) -> Tensor:
    return operators.outside_gradients(recorder, recorder.watcher.unwatched(indexing.get, recorder, x, index))


@_replaces(Tensor, "__setitem__")
def _put(recorder: Recorder, original: Any, x: Tensor, index: Any, value: Any) -> None:
    recorder.watcher.unwatched(indexing.put, recorder, x, index, value)


@_replaces(Parameter, "set_data")
@_replaces(Tensor, "assign_value copy_ fill_")
def _overwrite(recorder: Recorder, original: Any, x: Tensor, value: Any, *_: Any, **__: Any) -> Tensor:
    return recorder.write(x, value)


@_replaces(Tensor, "zero_")
def _clear(recorder: Recorder, original: Any, x: Tensor) -> Tensor:
    return recorder.write(x, 0)


def _in_place(name: str) -> None:
    @_replaces(Tensor, f"{name}_")
    def change(recorder: Recorder, original: Any, x: Tensor, *given: Any, **keywords: Any) -> Tensor:
        return recorder.write(x, getattr(x, name)(*given, **keywords))


def _augmented(name: str) -> None:
    @_replaces(Tensor, f"__i{name}__")
    def combine(recorder: Recorder, original: Any, x: Tensor, y: Any) -> Tensor:
        """As on a CPU, `x += y` binds the name anew."""
        result = getattr(operator, name)(x, y)
        if isinstance(x, Parameter):
            recorder.unused[recorder.slot(result)] = recorder.place().refusal(
                "this binds a name anew, and leaves the Parameter as it is. Use `ops.assign`."
            )
        return result


for _name in IN_PLACE:
    _in_place(_name)
for _name in numbers.ARITHMETIC:
    _augmented(_name)


# Cells and transforms.


@_replaces(nn.Cell, "__call__")
def _call(recorder: Recorder, original: Any, cell: nn.Cell, *given: Any, **keywords: Any) -> Any:
    recorder.watcher.see(cell, "construct", "bprop")
    if cell.mixed_precision_type or cell._backward_hook or cell._backward_pre_hook:
        recorder.refuse(f"{type(cell).__name__} has `to_float` or a backward hook, which cannot be compiled.")
    for hooks in (cell._forward_pre_hook, cell._forward_hook):
        recorder.watcher.see(hooks, is_lasting=True)
    recorder.layers.append(cell)
    try:
        if recorder.gradients and dispatch.gradients_are_on() and hasattr(cell, "bprop"):
            return gradients.with_bprop(recorder, cell, *given, **keywords)
        return cell._run_construct(*given, **keywords)
    finally:
        recorder.layers.pop()


@_replaces(nn.Cell, "parameters_and_names cells_and_names name_cells")
def _members(recorder: Recorder, original: Any, cell: nn.Cell, *given: Any, **keywords: Any) -> Any:
    for table in private.members(cell):
        recorder.watcher.see(table, "requires_grad", is_lasting=True)
    return original(cell, *given, **keywords)


@_replaces(Tensor, "register_hook")
@_replaces(_Function, "apply")
def _eager_gradient(recorder: Recorder, *_: Any, **__: Any) -> None:
    recorder.refuse("this changes a gradient in eager mode alone. Use a Cell with a `bprop`.")


@_replaces(nn.Cell, "add_flags")
def _set_mode(recorder: Recorder, original: Any, cell: nn.Cell, **flags: Any) -> Any:
    recorder.watcher.see(cell, *flags)
    return original(cell, **flags)


@_replaces(_JitExecutor, "__call__")
def _inline(recorder: Recorder, original: Any, executor: Any, *given: Any, **keywords: Any) -> Any:
    recorder.watcher.see(executor.fn)
    return executor.fn(*given, **keywords)


@_replaces(_Grad, "__call__")
@_replaces(GradOperation, "__call__")
def _gradient(
    recorder: Recorder, original: Any, how: Any, fn: Any, weights: Any = None, grad_position: Any = 0
) -> Any:
    def call(*given: Any, **keywords: Any) -> Any:
        if (now := current.get()) is None:  # it was kept
            return original(how, fn, weights, *[grad_position] * isinstance(how, _Grad))(*given, **keywords)
        return gradients.gradient(now, how, fn, weights, grad_position, *given, **keywords)

    return call


@_replaces(_Vmap, "__call__")
def _vmap(recorder: Recorder, original: Any, how: Any, fn: Any, in_axes: Any = 0, out_axes: Any = 0) -> Any:
    return functools.partial(gradients.vmap, fn, in_axes, out_axes)


@_replaces(ops.Print, "__call__")
def _print(recorder: Recorder, original: Any, operator: Any, *items: Any) -> None:
    flow.show(*items)


def patched() -> contextlib.AbstractContextManager[None]:
    return replacing(_REPLACEMENTS, current.get)
