"""Records an eager operator in the form that graphs have on every device, and notes its views."""

from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from msrl.engine.private import dispatch
from msrl.engine.recording import indexing
from msrl.engine.recording.recorder import Recorder, describe, numpy_type
from msrl.engine.recording.structures import leaves, mapped

_RESHAPES = "Reshape View ExpandDims ExpandDimsView Squeeze Flatten FlattenExt"
_WITH_A_NUMBER = {"Muls": "Mul", "Divs": "Div", "PowTensorScalar": "Pow", "RemainderTensorScalar": "FloorMod"}
_COMPARISONS = {"EqScalar": "Equal", "LessScalar": "Less", "GreaterEqualScalar": "GreaterEqual"}
_PROMOTING = """
    Add AddExt Sub SubExt Mul Div RealDiv FloorDiv FloorMod Pow Maximum Minimum Select
    BitwiseAndTensor BitwiseOrTensor BitwiseXorTensor
""".split()  # noqa: SIM905
_FORMS: dict[str, Callable[..., Any]] = {}


def _form(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _FORMS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def record(recorder: Recorder, operator: Any, arguments: tuple[Any, ...], caller: Any = None) -> Any:
    name = operator if isinstance(operator, str) else operator.name
    if caller and (parameter := dispatch.taken_as_number(arguments, caller)) is not None:
        recorder.refuse(f"{name} takes a Python number where it got the Parameter {parameter.name}.")
    if name in _PROMOTING:
        arguments = weakened(recorder, arguments)
    if name.startswith("Inplace") and name not in _FORMS:
        is_random = any(word in name for word in ("Uniform", "Normal", "Random", "Bernoulli", "Exponential"))
        advice = "Draw from a RandomStream." if is_random else "Use the operator that returns a new tensor."
        recorder.refuse(f"{name} cannot be recorded. {advice}")
    form = _FORMS.get(name)
    result = form(recorder, operator, *arguments) if form else recorder.apply(operator, *arguments)
    return outside_gradients(recorder, result)


def weakened(recorder: Recorder, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A Python number takes the dtype of a tensor of its kind, whether or not it is known yet."""

    def is_number(x: Any) -> bool:
        return isinstance(x, Tensor) and recorder.slot(x).is_number

    def is_float(x: Tensor) -> bool:
        return numpy_type(x.dtype).kind == "f"

    tensors = [x for x in arguments if isinstance(x, Tensor) and not is_number(x) and x.dtype != ms.bool_]
    return tuple(
        recorder.converted(x, tensors[0].dtype)
        if tensors and is_number(x) and is_float(tensors[0]) >= is_float(x)
        else x
        for x in arguments
    )


def outside_gradients(recorder: Recorder, result: Any) -> Any:
    """Under `mindspore._no_grad`, no gradient passes a result."""
    is_off = recorder.gradients and not dispatch.gradients_are_on()
    return _stop_gradient(recorder, "StopGradient", result) if is_off else result


def _result(recorder: Recorder, operator: Any, *arguments: Any) -> Any:
    """The shapes and dtypes that it would give. This also checks its arguments."""
    inputs = recorder.read(arguments)
    return recorder.types(dispatch.operator_for(operator, inputs), inputs)


@_form("Clone Identity TensorMove")
def copy(recorder: Recorder, operator: Any, x: Tensor) -> Tensor:
    return recorder.stand_in(recorder.owned(x))


@_form("Contiguous")
def _contiguous(recorder: Recorder, operator: Any, x: Tensor) -> Tensor:
    return x if recorder.slot(x).is_compact else copy(recorder, operator, x)


@_form("StopGradient")
def _stop_gradient(recorder: Recorder, operator: Any, x: Any) -> Any:
    if isinstance(x, tuple | list):
        return tuple(_stop_gradient(recorder, operator, each) for each in x)
    return recorder.view(x, lambda: recorder.apply(operator, x)) if isinstance(x, Tensor) else x


@_form("Assign InplaceCopy")
def _assign(recorder: Recorder, operator: Any, target: Tensor, value: Any, *_: Any) -> Tensor:
    if operator != "InplaceCopy":
        _result(recorder, operator, target, recorder.converted(value, target.dtype))
    return recorder.write(target, value)


@_form("AssignAdd AssignSub")
def _update(recorder: Recorder, operator: Any, target: Tensor, amount: Any) -> Tensor:
    amount = recorder.converted(amount, target.dtype)
    if recorder.slot(target).is_parameter:
        return recorder.apply(operator, target, amount)
    return recorder.write(target, recorder.apply(operator.name.removeprefix("Assign"), target, amount))


@_form(_RESHAPES)
def _reshape(recorder: Recorder, operator: Any, x: Tensor, *options: Any) -> Tensor:
    shape = _result(recorder, operator, x, *options).shape

    def store(new: Tensor) -> None:
        recorder.write(x, recorder.apply("Reshape", new, x.shape))

    is_view = recorder.slot(x).is_compact
    return recorder.view(x, lambda: indexing.reshaped(recorder, x, shape), store if is_view else None, True)


@_form("Transpose TransposeView TransposeExtView")
def _transpose(recorder: Recorder, operator: Any, x: Tensor, *axes: Any) -> Tensor:
    _result(recorder, operator, x, *axes)
    order = list(range(x.ndim))
    if len(axes) == 1:
        order = [order[axis] for axis in axes[0]]
    elif order:
        order[axes[0]], order[axes[1]] = order[axes[1]], order[axes[0]]

    def store(new: Tensor) -> None:
        recorder.write(x, recorder.apply("Transpose", new, tuple(np.argsort(order).tolist())))

    return recorder.view(x, lambda: recorder.apply("Transpose", x, tuple(order)), store)


@_form("BroadcastTo BroadcastToView")
def _broadcast(recorder: Recorder, operator: Any, x: Tensor, shape: Any) -> Tensor:
    shape = _result(recorder, operator, x, shape).shape
    return recorder.view(x, lambda: recorder.converted(x, x.dtype, shape))


@_form("Split")
def _split(recorder: Recorder, operator: Any, x: Tensor, *options: Any) -> Any:
    return recorder.view(x, lambda: recorder.apply(operator, x, *options))


def _along(recorder: Recorder, x: Tensor, axis: int, index: Any) -> Tensor:
    return indexing.get(recorder, x, (*[slice(None)] * (axis % x.ndim), index))


@_form("SelectExtView NarrowView Narrow")
def _select(recorder: Recorder, operator: Any, x: Tensor, axis: int, start: int, *length: int) -> Tensor:
    _result(recorder, operator, x, axis, start, *length)
    start += x.shape[axis] * (start < 0)
    return _along(recorder, x, axis, slice(start, start + length[0]) if length else start)


@_form("SplitTensorView SplitWithSizeView SplitTensor SplitWithSize UnstackExtView")
def _pieces(recorder: Recorder, operator: Any, x: Tensor, *options: Any) -> tuple[Tensor, ...]:
    pieces, axis = _result(recorder, operator, x, *options), options[-1]
    if len(options) == 1:
        return tuple(_along(recorder, x, axis, k) for k in range(len(pieces)))
    ends = np.cumsum([0, *(piece.shape[axis] for piece in pieces)]).tolist()
    return tuple(_along(recorder, x, axis, slice(*ends[k : k + 2])) for k in range(len(pieces)))


@_form("Chunk ChunkView")
def _chunks(recorder: Recorder, operator: Any, x: Tensor, count: int, axis: int) -> tuple[Tensor, ...]:
    return _pieces(recorder, "SplitTensorView", x, -(-x.shape[axis] // count), axis)


@_form("AddExt SubExt")
def _add(recorder: Recorder, operator: Any, x: Any, y: Any, alpha: Any) -> Tensor:
    return recorder.apply(operator[:3], x, y) if alpha == 1 else recorder.apply(operator, x, y, alpha)


@_form(" ".join(_WITH_A_NUMBER))
def _with_a_number(recorder: Recorder, operator: Any, x: Tensor, number: Any) -> Tensor:
    dtype = _result(recorder, operator, x, number).dtype
    return recorder.apply(
        _WITH_A_NUMBER[operator], *(recorder.converted(each, dtype) for each in (x, number))
    )


@_form(" ".join(_COMPARISONS))
def _compare(recorder: Recorder, operator: Any, x: Tensor, number: Any) -> Tensor:
    kind = numpy_type(x.dtype)
    fits = kind.kind == "f" or np.array(number).astype(kind) == number
    dtype = x.dtype if fits else ms.float32 if isinstance(number, float) else ms.int64
    return recorder.apply(_COMPARISONS[operator], *(recorder.converted(each, dtype) for each in (x, number)))


@_form("MeanExt")
def _mean(recorder: Recorder, operator: Any, x: Tensor, axes: Any, keeps: bool, dtype: Any) -> Tensor:
    x = recorder.converted(x, _result(recorder, operator, x, axes, keeps, dtype).dtype)
    return recorder.apply("ReduceMean", x, axes or (), keeps)


@_form("MatMulExt")
def _product(recorder: Recorder, operator: Any, x: Tensor, y: Tensor) -> Tensor:
    """MindSpore's wheel shows an Ascend kernel only for the operator of plain matrices."""
    _result(recorder, operator, x, y)
    if x.ndim == y.ndim == 2:
        return recorder.apply("MatMul", x, y, False, False)
    return recorder.apply(operator, x, y)


@_form("Concat")
def _concat(recorder: Recorder, operator: Any, tensors: Any, axis: int) -> Tensor:
    if len({x.dtype for x in tensors}) > 1:
        raise TypeError(
            f"Tensors to be joined need one dtype, and these are {', '.join(map(describe, tensors))}."
        )
    return recorder.apply(operator, tensors, axis)


@_form("NewZeros NewOnes")
def _new(recorder: Recorder, operator: Any, *arguments: Any) -> Tensor:
    like = _result(recorder, operator, *arguments)
    return full(recorder, like.shape, operator == "NewOnes", like.dtype)


def full(recorder: Recorder, shape: tuple[int, ...], number: Any, dtype: Any) -> Tensor:
    value = recorder.converted(number, dtype)
    return recorder.apply("FillV2", shape, value) if shape else value


@_form("Any AnyExt")
def _any(recorder: Recorder, operator: Any, x: Tensor, *options: Any) -> Tensor:
    axis, keeps = ((options[0],), options[1]) if options else ((), False)
    return recorder.apply("ReduceAny", recorder.converted(x, ms.bool_), axis, keeps)


def at_run_time(recorder: Recorder, function: Callable[..., Any], *given: Any) -> None:
    """Calls it each time that the program comes here, with arrays in the place of tensors."""
    tensors = [*leaves(given), recorder.converted(0, ms.float32)]  # a PyFunc needs an input

    def call(*arrays: np.ndarray) -> np.ndarray:
        rest = iter(arrays)
        function(*mapped(lambda x: next(rest) if isinstance(x, Tensor) else x, given))
        return arrays[-1]

    operator = ops.PyFunc(call, [x.dtype for x in tensors], [x.shape for x in tensors], [ms.float32], [()])
    operator.add_prim_attr("side_effect_mem", True)  # so no later write comes before it
    operator.only_reports = True
    recorder.apply(operator, *tensors)
