"""Records MindSpore's transforms of functions: a gradient, a Cell's own `bprop`, and `vmap`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from msrl.engine.private import dispatch
from msrl.engine.recording import operators
from msrl.engine.recording.recorder import Recorder, numpy_type
from msrl.engine.recording.structures import leaves, mapped
from msrl.engine.recording.tape import Custom, Function, Gradient, Value


def _inputs(recorder: Recorder, given: Any, inputs: list[Value]) -> Any:
    """`given` with a function's input in the place of each tensor. They are added to `inputs`."""

    def fresh(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        inputs.append(recorder.new_value(x))
        return recorder.stand_in(inputs[-1], recorder.slot(x).roots())

    return mapped(fresh, given)


def _refilled(like: Any, tensors: Iterator[Tensor]) -> Any:
    return mapped(lambda x: next(tensors) if isinstance(x, Tensor) else x, like)


def _total(outputs: Any, weights: Any) -> Any:
    """One tensor with the gradient of all these. MindSpore gives each of its entries a weight of 1."""
    tensors = leaves(outputs)
    if weights is not None:
        tensors = [x * weight for x, weight in zip(tensors, leaves(weights), strict=True)]
    tensors = [x for x in tensors if numpy_type(x.dtype).kind == "f"]
    return tensors[0] if len(tensors) == 1 else sum(x.sum() for x in tensors) if tensors else None


def gradient(
    recorder: Recorder, how: Any, function: Any, weights: Any, positions: Any, *given: Any, **keywords: Any
) -> Any:
    """What `how(function, weights, positions)(*given)` gives. `how` is a GradOperation of MindSpore's."""
    if not dispatch.gradients_are_on():
        recorder.refuse("a gradient is taken under `_no_grad`.")
    arguments, sens = list(given), None
    if how.sens_param:
        sens = keywords.pop("sens") if "sens" in keywords else arguments.pop()
    by_position, has_aux = getattr(how, "get_by_position", False), getattr(how, "has_aux", False)
    if how.get_all:
        places = [k for k, x in enumerate(arguments) if leaves(x)]
    else:
        places = (
            ([positions] if isinstance(positions, int) else list(positions))
            if by_position
            else [0] * (not how.get_by_list)
        )
    parameters = (
        [weights] if isinstance(weights, Parameter) else list(weights or ()) if how.get_by_list else []
    )
    for parameter in parameters:
        recorder.watcher.watch_flag(parameter, "requires_grad")
    learned = list({id(x): x for x in parameters if x.requires_grad}.values())

    recorded, region = Function([], [], []), recorder.regions[-1]
    values = [recorder.owned(x) for k in places for x in leaves(arguments[k])]
    for k in places:
        arguments[k] = _inputs(recorder, arguments[k], recorded.inputs)
    recorder.watcher.see(function)
    outer, region.steps = region.steps, recorded.body
    recorder.gradients += 1
    try:
        result = function(*arguments, **keywords)
        total = _total(result[0] if has_aux else result, sens)
        recorded.outputs = [] if total is None else [recorder.owned(total)]
    finally:
        recorder.gradients, region.steps = recorder.gradients - 1, outer

    found = list(map(recorder.new_value, (*values, *learned)))
    if found and recorded.outputs:
        outer.append(Gradient(recorded, values, list(recorder.read(learned)), found, recorder.place()))
        tensors = list(map(recorder.stand_in, found))
    else:
        outer.append(Gradient(recorded, values, [], [], recorder.place()))
        tensors = [operators.full(recorder, x.shape, 0, x.dtype) for x in found]
    of_inputs = _refilled(tuple(arguments[k] for k in places), iter(tensors))
    of_inputs = of_inputs[0] if len(places) == 1 and not how.get_all else of_inputs
    by_id = dict(zip(map(id, learned), tensors[len(values) :], strict=True))
    of_weights: Any = tuple(
        by_id[id(x)] if id(x) in by_id else operators.full(recorder, x.shape, 0, x.dtype) for x in parameters
    )
    of_weights = of_weights[0] if isinstance(weights, Parameter) else of_weights
    slopes = (
        (of_inputs, of_weights)
        if places and how.get_by_list
        else of_weights
        if how.get_by_list
        else of_inputs
    )
    if getattr(how, "return_ids", False):
        slopes = dispatch.with_ids(positions, weights, slopes)
    return (
        (result, slopes) if getattr(how, "get_value", False) else (slopes, result[1:]) if has_aux else slopes
    )


@contextlib.contextmanager
def _function(recorder: Recorder, what: str) -> Iterator[Function]:
    region, depth, recorder.gradients = recorder.open(what), recorder.gradients, 0
    yield Function([], region.steps, [])
    for slot, state in recorder.close(region).items():
        if not slot.is_parameter:
            recorder.refuse(f"a {what} writes to a tensor that it has not made.")
        recorder.set(slot, state.value)
    recorder.gradients = depth


def with_bprop(recorder: Recorder, cell: nn.Cell, *given: Any, **keywords: Any) -> Any:
    bound = inspect.signature(cell.construct).bind(*given, **keywords)
    bound.apply_defaults()
    arguments = [recorder.owned(x) for x in leaves(bound.args)]
    with _function(recorder, "construct with a bprop") as forward:
        result = cell.construct(*_inputs(recorder, bound.args, forward.inputs))
        forward.outputs = list(map(recorder.owned, leaves(result)))
    with _function(recorder, "bprop") as backward:
        inputs = [_inputs(recorder, x, backward.inputs) for x in (bound.args, result, result)]
        slopes = cell.bprop(*inputs[0], *inputs[1:])
        slopes = slopes if isinstance(slopes, tuple) else (slopes,)
        for x, slope in zip(bound.args, slopes, strict=True):
            for like, part in zip(leaves(x), leaves(slope) or [0] * len(leaves(x)), strict=True):
                backward.outputs.append(recorder.owned(recorder.converted(part, like.dtype, like.shape)))
    outputs = list(map(recorder.new_value, forward.outputs))
    recorder.regions[-1].steps.append(Custom(forward, backward, arguments, outputs, recorder.place()))
    return _refilled(result, map(recorder.stand_in, outputs))


def vmap(function: Callable[..., Any], in_axes: Any, out_axes: Any, *given: Any) -> Any:
    """As one call for each row."""
    axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(given)
    count = next(
        x.shape[axis]
        for each, axis in zip(given, axes, strict=True)
        if axis is not None
        for x in leaves(each)
    )

    def row(x: Any, axis: int | None, k: int) -> Any:
        return x if axis is None else mapped(lambda t: t[(*[slice(None)] * (axis % t.ndim), k)], x)

    results = [
        function(*(row(x, axis, k) for x, axis in zip(given, axes, strict=True))) for k in range(count)
    ]
    columns = list(zip(*map(leaves, results), strict=True))
    axes = out_axes if isinstance(out_axes, tuple | list) else [out_axes] * len(columns)
    return _refilled(
        results[0],
        (x[0] if axis is None else ops.stack(x, axis) for x, axis in zip(columns, axes, strict=True)),
    )
