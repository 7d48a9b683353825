"""A loop over time that has a gradient. MindSpore has none through `while`, and unrolls a `for`."""

import inspect
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from msrl.engine.private import for_bprop
from msrl.errors import UsageError

Tensors = tuple[Tensor, ...]
_each = ops.Map()


def _row(time: Tensor, sequence: Tensor) -> Tensor:
    return ops.gather(sequence, time, 0)


def _with_row(time: Tensor, sequence: Tensor, row: Tensor) -> Tensor:
    return ops.tensor_scatter_update(sequence, time.reshape(1, 1), row.expand_dims(0))


@ops.constexpr
def _check(dtypes: tuple[Any, ...], lengths: tuple[tuple[int, ...], ...]) -> None:
    if any(dtype != ms.float32 for dtype in dtypes):
        raise UsageError(f"A Scan takes float32 tensors, not {dtypes}. Convert them with astype.")
    if len(set(lengths)) != 1 or lengths[0] in ((), (0,)):
        raise UsageError(f"A Scan needs inputs whose first axes, the time, are equally long, not {lengths}.")


@ops.constexpr
def _check_state(before: tuple[int, ...], after: tuple[int, ...]) -> None:
    if before != after:
        raise UsageError(f"A Scan's step must return a state of shape {before}, not {after}.")


def _dtype(x: Tensor) -> Any:
    return x.dtype


def _length(x: Tensor) -> tuple[int, ...]:
    return x.shape[:1]


def _shape(x: Tensor) -> tuple[int, ...]:
    return x.shape


@ops.constexpr
def _are_alike(shapes: tuple[tuple[int, ...], ...]) -> bool:
    return len(set(shapes)) == 1


def _zeros_to_carry(like: Tensors) -> Tensors:
    """MindSpore loses the length of a loop's tuple whose members are all alike, so that gets an odd one."""
    zeros = _each(ops.zeros_like, like)
    if _are_alike(tuple(map(_shape, like))):
        return zeros + (ops.zeros((1,) * (like[0].ndim + 1)),)
    return zeros


def _padded(members: Tensors) -> Tensors:
    """With an odd member at its end, for the same reason. Without one, the graph engine fails at random."""
    return members + (ops.zeros((1,) * (members[0].ndim + 1 if members else 1)),)


class _Loops(nn.Cell):
    """One loop forwards, and one backwards that computes each step again from the state before it.

    The inputs and the weights come `_padded`.
    """

    def __init__(self, step: Callable[..., Tensor]) -> None:
        super().__init__()
        self.step = step
        self.pull_back = ops.GradOperation(get_all=True, sens_param=True)(for_bprop(step))
        self.zero = Tensor(0, ms.int32)

    def construct(self, state: Tensor, inputs: Tensors, weights: Tensors) -> Tensor:
        length, time = inputs[0].shape[0], self.zero
        states = ops.zeros((length,) + state.shape, state.dtype)
        while time < length:
            following = self.step(state, *_each(ops.partial(_row, time), inputs[:-1]), *weights[:-1])
            _check_state(state.shape, following.shape)
            state, states, time = following, _with_row(time, states, following), time + 1
        return states

    def bprop(
        self, start: Tensor, inputs: Tensors, weights: Tensors, states: Tensor, d_states: Tensor
    ) -> Any:
        of_padding = ops.zeros_like(inputs[-1]), ops.zeros_like(weights[-1])
        inputs, weights = inputs[:-1], weights[:-1]
        before, count, end = ops.concat((start.expand_dims(0), states)), len(inputs), 1 + len(weights)
        time = self.zero + (states.shape[0] - 1)
        d_inputs, sums = _zeros_to_carry(inputs), _zeros_to_carry((start,) + weights)
        while time >= 0:
            rows, d_state = _each(ops.partial(_row, time), inputs), sums[0] + _row(time, d_states)
            found = self.pull_back(_row(time, before), *rows, *weights, d_state)
            written = _each(ops.partial(_with_row, time), d_inputs[:count], found[1 : 1 + count])
            of_weights = _each(ops.add, sums[1:end], found[1 + count :]) if weights else ()
            d_inputs = written + d_inputs[count:] if len(d_inputs) > count else written
            sums = found[:1] + of_weights + sums[end:] if len(sums) > end else found[:1] + of_weights
            time = time - 1
        return sums[0], d_inputs[:count] + of_padding[:1], (sums[1:end] if weights else ()) + of_padding[1:]


class Scan(nn.Cell):
    """Runs `state = step(state, *rows, *weights)` for each row of `inputs`. Returns the states [T, ...].

    `inputs` are float32 tensors [T, ...]. The gradient reaches the first state, the inputs and the weights,
    so `step` is a plain function that gets every Parameter through `weights`. T does not change the
    compile time.
    """

    def __init__(self, step: Callable[..., Tensor]) -> None:
        super().__init__()
        if not inspect.isfunction(step):
            raise UsageError(
                f"A Scan's step must be a plain function, not {step!r:.60}: the Parameters of a Cell would "
                "get no gradient. Pass them as weights."
            )
        reached = inspect.getclosurevars(step)
        for name, value in {**reached.globals, **reached.nonlocals}.items():
            if isinstance(value, Parameter) or (isinstance(value, nn.Cell) and value.trainable_params()):
                raise UsageError(
                    f"A Scan's step uses {name}, which would get no gradient. Pass it among the weights."
                )
        self.loops = _Loops(step)

    def construct(self, state: Tensor, inputs: Tensors, weights: Tensors = ()) -> Tensor:
        inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
        weights = (weights,) if isinstance(weights, Tensor) else tuple(weights)
        _check(tuple(map(_dtype, (state,) + inputs + weights)), tuple(map(_length, inputs)))
        return self.loops(state, _padded(inputs), _padded(weights))
