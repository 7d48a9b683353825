"""Ways to change weights: Adam with gradient clipping, and a target network that follows another."""

import copy
from collections.abc import Iterable
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.cluster import Average
from msrl.blocks.state import CheckpointKeys, borrow, named_state, set_hyperparameters, variable, write, zeros

_BETA1, _BETA2 = 0.9, 0.999
_each = ops.Map()  # over tuples; it compiles ten times faster than a comprehension
_adam = ops.Adam()
_half_sum_of_squares = ops.L2Loss()


def clip_by_norm(gradients: tuple[Tensor, ...], max_norm: Tensor | float) -> tuple[Tensor, ...]:
    """The gradients, scaled down together so that their joint norm is at most `max_norm`."""
    norm = ops.sqrt(2.0 * ops.addn(_each(_half_sum_of_squares, gradients)))
    return _each(ops.partial(ops.mul, max_norm / ops.maximum(norm, max_norm)), gradients)


def _adam_step(
    scalars: tuple[Any, ...], weight: Tensor, first: Tensor, second: Tensor, gradient: Tensor
) -> Any:
    return _adam(weight, first, second, *scalars, gradient)


def _move(share: Tensor, replaces: Tensor, own: Tensor, source: Tensor) -> Tensor:
    """`replaces` says that the share is 1, where `own + (source - own)` would round."""
    if not ops.is_floating_point(own):
        return ops.assign(own, source)
    # Every operator follows from `source`, so the native engine fuses them all with the step that wrote it.
    moved = (own + share * (source - own)).astype(own.dtype)
    return ops.assign(own, ops.select(ops.broadcast_to(replaces, own.shape), source, moved))


class _Moments(nn.Cell):
    def __init__(self, weight: Parameter) -> None:
        super().__init__()
        self.first = zeros(weight.shape)
        self.second = zeros(weight.shape)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"first": self.first, "second": self.second}


class Adam(nn.Cell):
    """Adam as Kingma and Ba give it. Call it with the gradients of `weights` and the learning rate."""

    def __init__(
        self, weights: Iterable[Parameter], max_grad_norm: float | None = None, epsilon: float = 1e-8
    ) -> None:
        super().__init__()
        borrow(self, weights=tuple(weights))
        self.moments = nn.CellList([_Moments(weight) for weight in self.weights])
        borrow(self, firsts=tuple(moments.first for moments in self.moments))
        borrow(self, seconds=tuple(moments.second for moments in self.moments))
        self.decay1 = variable(1.0)
        self.decay2 = variable(1.0)
        set_hyperparameters(self, max_grad_norm=max_grad_norm)
        self.epsilon = epsilon
        self.average = Average()

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"moments": self.moments, "decay1": self.decay1, "decay2": self.decay2}

    def construct(self, gradients: tuple[Tensor, ...], learning_rate: Tensor) -> Any:
        gradients = self.average(gradients)
        if self.max_grad_norm is not None:
            gradients = clip_by_norm(gradients, self.max_grad_norm)
        decay1, decay2 = self.decay1 * _BETA1, self.decay2 * _BETA2
        ops.assign(self.decay1, decay1)
        ops.assign(self.decay2, decay2)
        # ops.Adam adds epsilon before the bias correction; this moves it after.
        epsilon = self.epsilon * ops.sqrt(1.0 - decay2)
        step = ops.partial(_adam_step, (decay1, decay2, learning_rate, _BETA1, _BETA2, epsilon))
        return _each(step, self.weights, self.firsts, self.seconds, gradients)


class Target(nn.Cell):
    """A slow copy of a network, in `net`."""

    def __init__(self, source: nn.Cell, tau: float) -> None:
        super().__init__()
        self.net = copy.deepcopy(source)
        set_hyperparameters(self, tau=tau)
        borrow(
            self, sources=tuple(named_state(source).values()), copies=tuple(named_state(self.net).values())
        )
        for parameter in self.copies:
            parameter.requires_grad = False

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"net": self.net}

    def follow(self) -> Any:
        """Move a share `tau` of the way to the source."""
        return _each(ops.partial(_move, self.tau, self.tau >= 1.0), self.copies, self.sources)

    def match(self) -> None:
        """Become equal to the source. Call it from Python, not from a graph."""
        for source, own in zip(self.sources, self.copies, strict=True):
            write(own, source.asnumpy())
