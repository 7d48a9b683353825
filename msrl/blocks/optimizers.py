"""Ways to change weights: optimisers with gradient clipping, and a target network that follows another."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.cluster import Average
from msrl.blocks.losses import named
from msrl.blocks.normalizers import RunningMoments
from msrl.blocks.state import borrow, named_state, set_hyperparameters, variable, write, zeros

USUAL_BETAS = (0.9, 0.999)
_RMS_DECAY = 0.99
_adam = ops.Adam()
_half_sum_of_squares = ops.L2Loss()


def _joint_norm(gradients: Sequence[Tensor]) -> Tensor:
    return ops.sqrt(2.0 * ops.addn([_half_sum_of_squares(gradient) for gradient in gradients]))


def clip_by_norm(gradients: Sequence[Tensor], max_norm: Tensor | float) -> tuple[Tensor, ...]:
    """The gradients, scaled down together so that their joint norm is at most `max_norm`."""
    scale = max_norm / ops.maximum(_joint_norm(gradients), max_norm)
    return tuple(scale * gradient for gradient in gradients)


class Optimizer(nn.Cell):
    """Changes `weights`. Give `minimize` a loss, or call it with their gradients and the learning rate.

    `weight_decay` shrinks the weights apart from their gradient, as in AdamW.
    """

    def __init__(
        self, weights: Iterable[Parameter], max_grad_norm: float | None, weight_decay: float = 0.0
    ) -> None:
        super().__init__()
        borrow(self, weights=tuple(weights))
        set_hyperparameters(self, max_grad_norm=max_grad_norm, weight_decay=weight_decay or None)
        self.average = Average()

    def minimize(self, loss: Callable[..., Any], *arguments: Any, learning_rate: Tensor) -> dict[str, Any]:
        """One step down `loss(*arguments)`, which returns a tensor, or a dict of "loss" and other values.

        Returns those values, and "grad_norm".
        """
        values: dict[str, Any] = {}

        def total() -> Tensor:
            values.update(named(loss(*arguments)))
            return values["loss"]

        values["grad_norm"] = self(ms.grad(total, None, self.weights)(), learning_rate)
        return values

    def construct(self, gradients: Sequence[Tensor], learning_rate: Tensor) -> Tensor:
        """Returns the joint norm of the gradients, averaged over the workers and before clipping."""
        gradients = self.average(tuple(gradients))
        clipped = gradients if self.max_grad_norm is None else clip_by_norm(gradients, self.max_grad_norm)
        for weight in self.weights if self.weight_decay is not None else ():
            ops.assign(weight, weight - learning_rate * self.weight_decay * weight)
        self.step(clipped, learning_rate)
        return _joint_norm(gradients)

    def step(self, gradients: Sequence[Tensor], learning_rate: Tensor) -> None:
        raise NotImplementedError


class _Moments(nn.Cell):
    def __init__(self, weight: Parameter) -> None:
        super().__init__()
        self.first = zeros(weight.shape)
        self.second = zeros(weight.shape)


class Adam(Optimizer):
    """Adam as Kingma and Ba give it."""

    def __init__(
        self,
        weights: Iterable[Parameter],
        max_grad_norm: float | None = None,
        epsilon: float = 1e-8,
        *,
        betas: tuple[float, float] = USUAL_BETAS,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(weights, max_grad_norm, weight_decay)
        self.moments = nn.CellList([_Moments(weight) for weight in self.weights])
        self.decay1, self.decay2 = variable(1.0), variable(1.0)  # each beta to the power of the steps so far
        self.epsilon = epsilon
        set_hyperparameters(self, beta1=betas[0], beta2=betas[1])

    def step(self, gradients: Sequence[Tensor], learning_rate: Tensor) -> None:
        decay1, decay2 = self.decay1 * self.beta1, self.decay2 * self.beta2
        ops.assign(self.decay1, decay1)
        ops.assign(self.decay2, decay2)
        # ops.Adam adds epsilon before the bias correction; this moves it after.
        scalars = decay1, decay2, learning_rate, self.beta1, self.beta2, self.epsilon * ops.sqrt(1.0 - decay2)
        for weight, moments, gradient in zip(self.weights, self.moments, gradients, strict=True):
            _adam(weight, moments.first, moments.second, *scalars, gradient)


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
        *,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(weights, max_grad_norm, weight_decay)
        self.mean_squares = nn.CellList([_MeanSquare(each, like_tensorflow) for each in self.weights])
        inner, outer = (epsilon, 0.0) if like_tensorflow else (0.0, epsilon)
        set_hyperparameters(self, inner_epsilon=inner, outer_epsilon=outer)

    def step(self, gradients: Sequence[Tensor], learning_rate: Tensor) -> None:
        for weight, mean_square, gradient in zip(self.weights, self.mean_squares, gradients, strict=True):
            new = _RMS_DECAY * mean_square.value + (1.0 - _RMS_DECAY) * gradient * gradient
            ops.assign(mean_square.value, new)
            scale = ops.sqrt(new + self.inner_epsilon) + self.outer_epsilon
            ops.assign(weight, weight - learning_rate * gradient / scale)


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
        borrow(self, at_once=tuple(flags.get(id(each)) for each in self.sources))

    def follow(self) -> None:
        """Move a share `tau` of the way to the source. A normaliser's statistics go all the way."""
        is_hard = self.tau >= 1.0  # where `own + (source - own)` would round
        for own, source, at_once in zip(self.copies, self.sources, self.at_once, strict=True):
            if not ops.is_floating_point(own):
                ops.assign(own, source)
                continue
            replaces = is_hard if at_once is None else ops.logical_or(is_hard, at_once > 0.0)
            moved = (own + self.tau * (source - own)).astype(own.dtype)
            ops.assign(own, ops.where(replaces, source, moved))

    def match(self) -> None:
        """Become equal to the source. Call it from Python, not from a graph."""
        for source, own in zip(self.sources, self.copies, strict=True):
            write(own, source.asnumpy())
