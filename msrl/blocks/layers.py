"""Linear layers that do more: one renormalises its inputs, and one has noisy weights."""

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.bounds import clip
from msrl.blocks.cluster import Average
from msrl.blocks.random import RandomStream
from msrl.blocks.state import borrow, increase, set_hyperparameters, variable, zeros

_EPSILON = 1e-3
_MOST_RATIO, _MOST_SHIFT = 3.0, 5.0  # of the corrections that Ioffe calls r and d
_times_transposed = ops.MatMul(transpose_b=True)


class RenormalizedDense(nn.Cell):
    """Batch renormalisation (Ioffe, 2017), and then `dense`. `modes.in_mode` sets the mode.

    In training mode, gradients pass through the batch's statistics, as in BatchNorm. After `warmup` batches,
    constants also correct the values to what the running statistics give, so the two modes agree.
    """

    def __init__(self, dense: nn.Dense, momentum: float, warmup: int, training: bool) -> None:
        super().__init__()
        self.dense, width = dense, dense.in_channels
        self.scale, self.shift = (Parameter(Tensor(np.full(width, x, np.float32))) for x in (1, 0))
        self.mean, self.variance, self.batches = zeros((width,)), variable(np.ones(width)), variable(0.0)
        self.average = Average()
        set_hyperparameters(self, momentum=momentum, warmup=warmup)
        borrow(self, model=None, training_twin=(), uses_twin=training)

    @property
    def weight(self) -> Parameter:
        return self.dense.weight

    def construct(self, x: Tensor) -> Tensor:
        std = ops.sqrt(self.variance + _EPSILON)
        if not self.uses_twin:
            return self.dense((x - self.mean) * (self.scale / std) + self.shift)
        mean = x.mean(0)
        centred = x - mean
        variance = ops.square(centred).mean(0)
        batch_std, is_warm = ops.sqrt(variance + _EPSILON), (self.batches >= self.warmup).astype(x.dtype)
        r = ops.stop_gradient(1.0 + is_warm * (clip(batch_std / std, 1 / _MOST_RATIO, _MOST_RATIO) - 1.0))
        d = ops.stop_gradient(is_warm * clip((mean - self.mean) / std, -_MOST_SHIFT, _MOST_SHIFT))
        self._remember(ops.stop_gradient(mean), ops.stop_gradient(variance))
        return self.dense(centred * (self.scale * r / batch_std) + (self.scale * d + self.shift))

    def _remember(self, mean: Tensor, variance: Tensor) -> None:
        for running, now in zip((self.mean, self.variance), self.average((mean, variance)), strict=True):
            ops.assign(running, running + self.momentum * (now - running))
        increase(self.batches, 1.0)


class NoisyDense(nn.Cell):
    """`dense` with factorised Gaussian noise of a learnt size on its weights (Fortunato et al., 2018)."""

    def __init__(self, dense: nn.Dense, std: float) -> None:
        super().__init__()
        self.dense, first = dense, np.float32(std / np.sqrt(dense.in_channels))
        self.weight_std = Parameter(Tensor(np.full(dense.weight.shape, first)))
        self.bias_std = Parameter(Tensor(np.full(dense.bias.shape, first)))

    def construct(self, x: Tensor, random: RandomStream | None = None) -> Tensor:
        """Without `random`, there is no noise."""
        if random is None:
            return self.dense(x)
        outputs, inputs = self.weight_std.shape
        normal = random.normal((outputs + inputs,))
        noise = ops.sign(normal) * ops.sqrt(ops.abs(normal))
        weight = self.dense.weight + self.weight_std * (noise[:outputs].reshape(-1, 1) * noise[outputs:])
        return _times_transposed(x, weight) + (self.dense.bias + self.bias_std * noise[:outputs])
