"""Ways to change weights: optimisers with gradient clipping, and a target network that follows another."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.cluster import Average
from msrl.blocks.normalizers import RunningMoments
from msrl.blocks.state import (
    borrow,
    named_state,
    set_hyperparameters,
    unstored,
    variable,
    write,
    zeros,
)

_O = TypeVar("_O", bound="Optimizer")
_BETA1, _BETA2, _RMS_DECAY = 0.9, 0.999, 0.99
_each = ops.Map()  # over tuples
_adam = ops.Adam()
_half_sum_of_squares = ops.L2Loss()


def _joint_norm(gradients: tuple[Tensor, ...]) -> Tensor:
    return ops.sqrt(2.0 * ops.addn(_each(_half_sum_of_squares, gradients)))


def clip_by_norm(gradients: tuple[Tensor, ...], max_norm: Tensor | float) -> tuple[Tensor, ...]:
    """The gradients, scaled down together so that their joint norm is at most `max_norm`."""
    return _each(ops.partial(ops.mul, max_norm / ops.maximum(_joint_norm(gradients), max_norm)), gradients)


def _adam_step(
    scalars: tuple[Any, ...], weight: Tensor, first: Tensor, second: Tensor, gradient: Tensor
) -> Any:
    return _adam(weight, first, second, *scalars, gradient)


def _move(share: Tensor, replaces: Tensor, own: Tensor, source: Tensor, at_once: Any) -> Tensor:
    """`replaces` says that the share is 1, where `own + (source - own)` would round.

    `at_once` is False, or a flag that makes it so for this Parameter.
    """
    if not ops.is_floating_point(own):
        return ops.assign(own, source)
    if not isinstance(at_once, bool):
        replaces = ops.logical_or(replaces, at_once > 0.0)
    # Every operator follows from `source`, so the native engine fuses them all with the step that wrote it.
    moved = (own + share * (source - own)).astype(own.dtype)
    return ops.assign(own, ops.select(ops.broadcast_to(replaces, own.shape), source, moved))


class _Moments(nn.Cell):
    def __init__(self, weight: Parameter) -> None:
        super().__init__()
        self.first = zeros(weight.shape)
        self.second = zeros(weight.shape)


class Optimizer(nn.Cell):
    """Call it with the gradients of `weights` and the learning rate."""

    def __init__(self, weights: Iterable[Parameter], max_grad_norm: float | None) -> None:
        super().__init__()
        borrow(self, weights=tuple(weights), grad_norm=None)
        set_hyperparameters(self, max_grad_norm=max_grad_norm)
        self.average = Average()

    def keeping_norm(self: _O) -> _O:
        """From now on, `grad_norm` is the joint norm of the last step's gradients, before clipping."""
        borrow(self, grad_norm=unstored(0.0))
        return self

    def prepared(self, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The gradients, averaged over the workers and clipped."""
        gradients = self.average(gradients)
        if self.grad_norm is not None:
            ops.assign(self.grad_norm, _joint_norm(gradients))
        return gradients if self.max_grad_norm is None else clip_by_norm(gradients, self.max_grad_norm)


class Adam(Optimizer):
    """Adam as Kingma and Ba give it."""

    def __init__(
        self, weights: Iterable[Parameter], max_grad_norm: float | None = None, epsilon: float = 1e-8
    ) -> None:
        super().__init__(weights, max_grad_norm)
        self.moments = nn.CellList([_Moments(weight) for weight in self.weights])
        borrow(self, firsts=tuple(moments.first for moments in self.moments))
        borrow(self, seconds=tuple(moments.second for moments in self.moments))
        self.decay1 = variable(1.0)
        self.decay2 = variable(1.0)
        self.epsilon = epsilon

    def construct(self, gradients: tuple[Tensor, ...], learning_rate: Tensor) -> Any:
        gradients = self.prepared(gradients)
        decay1, decay2 = self.decay1 * _BETA1, self.decay2 * _BETA2
        ops.assign(self.decay1, decay1)
        ops.assign(self.decay2, decay2)
        # ops.Adam adds epsilon before the bias correction; this moves it after.
        epsilon = self.epsilon * ops.sqrt(1.0 - decay2)
        step = ops.partial(_adam_step, (decay1, decay2, learning_rate, _BETA1, _BETA2, epsilon))
        return _each(step, self.weights, self.firsts, self.seconds, gradients)


def _rms_prop_step(scalars: tuple[Any, ...], weight: Tensor, mean_square: Tensor, gradient: Tensor) -> Tensor:
    learning_rate, inner_epsilon, outer_epsilon = scalars
    new = _RMS_DECAY * mean_square + (1.0 - _RMS_DECAY) * gradient * gradient
    ops.assign(mean_square, new)
    return ops.assign(
        weight, weight - learning_rate * gradient / (ops.sqrt(new + inner_epsilon) + outer_epsilon)
    )


class _MeanSquare(nn.Cell):
    def __init__(self, weight: Parameter, start: float) -> None:
        super().__init__()
        self.value = variable(np.full(weight.shape, start))


class RMSprop(Optimizer):
    """RMSprop as PyTorch has it, with a decay of 0.99.

    `like_tensorflow` starts the mean squares at 1 and puts epsilon under the root, as A2C's authors did.
    """

    def __init__(
        self,
        weights: Iterable[Parameter],
        max_grad_norm: float | None = None,
        epsilon: float = 1e-5,
        like_tensorflow: bool = False,
    ) -> None:
        super().__init__(weights, max_grad_norm)
        self.mean_squares = nn.CellList([_MeanSquare(each, like_tensorflow) for each in self.weights])
        borrow(self, values=tuple(each.value for each in self.mean_squares))
        inner, outer = (epsilon, 0.0) if like_tensorflow else (0.0, epsilon)
        set_hyperparameters(self, inner_epsilon=inner, outer_epsilon=outer)

    def construct(self, gradients: tuple[Tensor, ...], learning_rate: Tensor) -> Any:
        step = ops.partial(_rms_prop_step, (learning_rate, self.inner_epsilon, self.outer_epsilon))
        return _each(step, self.weights, self.values, self.prepared(gradients))


class Target(nn.Cell):
    """A slow copy of a network, in `net`."""

    def __init__(self, source: nn.Cell, tau: float) -> None:
        super().__init__()
        self.net = copy.deepcopy(source)
        set_hyperparameters(self, tau=tau)
        borrow(
            self, sources=tuple(named_state(source).values()), copies=tuple(named_state(self.net).values())
        )
        for original, parameter in zip(self.sources, self.copies, strict=True):
            parameter.requires_grad = False
            parameter.zero_if_absent = getattr(original, "zero_if_absent", False)  # a copy loses attributes
        # A slow copy of a mean or a scale would be far off at first, and stall short of a large one.
        # A run whose normaliser has no factor began with slow copies, and keeps them.
        moments = [cell for _, cell in source.cells_and_names() if isinstance(cell, RunningMoments)]
        flags = {id(each): cell.has_factor for cell in moments for each in named_state(cell).values()}
        borrow(self, at_once=tuple(flags.get(id(each), False) for each in self.sources))

    def follow(self) -> Any:
        """Move a share `tau` of the way to the source. A normaliser's statistics go all the way."""
        return _each(ops.partial(_move, self.tau, self.tau >= 1.0), self.copies, self.sources, self.at_once)

    def match(self) -> None:
        """Become equal to the source. Call it from Python, not from a graph."""
        for source, own in zip(self.sources, self.copies, strict=True):
            write(own, source.asnumpy())
