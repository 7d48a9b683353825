"""A loop over time that has a gradient. MindSpore has none through `while`, and unrolls a `for`."""

import inspect
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from msrl.errors import UsageError

Tensors = tuple[Tensor, ...]


def _row(time: Tensor, sequence: Tensor) -> Tensor:
    return ops.gather(sequence, time, 0)


def _with_row(time: Tensor, sequence: Tensor, row: Tensor) -> Tensor:
    return ops.tensor_scatter_update(sequence, time.reshape(1, 1), row.expand_dims(0))


def _as_batch(sequence: Tensor) -> Tensor:
    return sequence.reshape(-1, *sequence.shape[2:])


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


class _Loops(nn.Cell):
    """One loop forwards, and one backwards that computes each step again from the state before it."""

    def __init__(self, step: Callable[..., Tensor], is_batched: bool) -> None:
        super().__init__()
        self.step, self.is_batched = step, is_batched
        self.pull_back = ops.GradOperation(get_all=True, sens_param=True)(step)
        self.zero = Tensor(0, ms.int32)

    def construct(self, state: Tensor, inputs: Tensors, weights: Tensors) -> Tensor:
        length, time = inputs[0].shape[0], self.zero
        states = ops.zeros((length, *state.shape), state.dtype)
        while time < length:
            following = self.step(state, *[_row(time, each) for each in inputs], *weights)
            _check_state(state.shape, following.shape)
            state, states, time = following, _with_row(time, states, following), time + 1
        return states

    def bprop(
        self, start: Tensor, inputs: Tensors, weights: Tensors, states: Tensor, d_states: Tensor
    ) -> Any:
        before, time = ops.concat((start.expand_dims(0), states)), self.zero + (states.shape[0] - 1)
        d_state, d_inputs = ops.zeros_like(start), tuple(map(ops.zeros_like, inputs))
        d_weights, d_totals = tuple(map(ops.zeros_like, weights)), ops.zeros_like(states)
        while time >= 0:
            rows, d_total = [_row(time, each) for each in inputs], d_state + _row(time, d_states)
            d_state, *found = self.pull_back(_row(time, before), *rows, *weights, d_total)
            if self.is_batched:
                d_totals = _with_row(time, d_totals, d_total)
            else:
                d_inputs = tuple(_with_row(time, d, row) for d, row in zip(d_inputs, found, strict=False))
                d_weights = tuple(map(ops.add, d_weights, found[len(inputs) :]))
            time = time - 1
        if self.is_batched:  # all steps as one batch, so that a weight's gradient is one product
            _, *found = self.pull_back(*map(_as_batch, (before[:-1], *inputs)), *weights, _as_batch(d_totals))
            d_inputs = tuple(d.reshape(each.shape) for d, each in zip(found, inputs, strict=False))
            d_weights = tuple(found[len(inputs) :])
        return d_state, d_inputs, d_weights


class Scan(nn.Cell):
    """Runs `state = step(state, *rows, *weights)` for each row of `inputs`. Returns the states [T, ...].

    `inputs` are float32 tensors [T, ...]. The gradient reaches the first state, the inputs and the weights,
    so `step` is a plain function that gets every Parameter through `weights`. T does not change the
    compile time.

    `is_batched` promises that the state and each input's row are batches, of whose members `step` takes any
    number and mixes none. The gradient is then faster.
    """

    def __init__(self, step: Callable[..., Tensor], *, is_batched: bool = False) -> None:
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
        self.loops = _Loops(step, is_batched)

    def construct(self, state: Tensor, inputs: Tensors, weights: Tensors = ()) -> Tensor:
        inputs = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
        weights = (weights,) if isinstance(weights, Tensor) else tuple(weights)
        _check(tuple([x.dtype for x in (state, *inputs, *weights)]), tuple([x.shape[:1] for x in inputs]))
        return self.loops(state, inputs, weights)
