"""Networks with a memory: an LSTM or a GRU, between an encoder and the hidden layers."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.networks import Architecture, Network
from msrl.blocks.scan import Scan
from msrl.blocks.state import write

GATES = {"lstm": 4, "gru": 3}


def state_size(kind: str, width: int) -> int:
    return width * (2 if kind == "lstm" else 1)


def lstm_step(state: Tensor, seen: Tensor, keep: Tensor, weight: Tensor) -> Tensor:
    """`state` [B, 2H] is the output, then the cell. `seen` [B, 4H] is the input's share of the gates.

    `keep` [B, 1] is 0 where an episode begins. `weight` [H, 4H] gives the state's share.
    """
    width = weight.shape[0]
    output, cell = ops.split(state * keep, width, 1)
    admit, retain, candidate, show = ops.split(seen + ops.matmul(output, weight), width, 1)
    cell = ops.sigmoid(retain) * cell + ops.sigmoid(admit) * ops.tanh(candidate)
    return ops.concat((ops.sigmoid(show) * ops.tanh(cell), cell), 1)


def gru_step(state: Tensor, seen: Tensor, keep: Tensor, weight: Tensor) -> Tensor:
    """Like `lstm_step`, with a state [B, H] and three gates: reset, update and candidate."""
    width, state = weight.shape[0], state * keep
    new, old = ops.split(seen, width, 1), ops.split(ops.matmul(state, weight), width, 1)
    candidate = ops.tanh(new[2] + ops.sigmoid(new[0] + old[0]) * old[2])
    return candidate + ops.sigmoid(new[1] + old[1]) * (state - candidate)


class RecurrentNetwork(nn.Cell):
    """`encoder` ends in the linear layer that gives an observation's share of the gates."""

    def __init__(
        self, kind: str, width: int, encoder: Network, architecture: Architecture, outputs: int, gain: float
    ) -> None:
        super().__init__()
        self.width, self.state_size = width, state_size(kind, width)
        self.encoder = encoder
        # The second gate of either kind keeps the state. Half shut, it would forget within a few steps.
        bias = encoder.last_layer().bias
        write(bias, bias.asnumpy() + (np.arange(GATES[kind] * width) // width == 1))
        weight = architecture.dense(width, GATES[kind] * width, gain=1.0).weight.asnumpy()
        self.weight = Parameter(Tensor(weight.T.copy()))
        self.step = lstm_step if kind == "lstm" else gru_step
        self.scan = Scan(self.step, is_batched=True)
        self.layers = architecture.mlp(width, outputs, gain)

    def construct(self, seen: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the outputs [B, outputs] and the next state. `seen` is what the encoder gave."""
        state = self.step(state, seen, 1.0, self.weight)
        return self.outputs(state), state

    def outputs(self, states: Tensor) -> Tensor:
        return self.layers(states[:, : self.width])

    def states(self, seen: Tensor, first: Tensor, state: Tensor) -> Tensor:
        """Those after each step of B sequences that begin in `state`. Step t of b is row t * B + b."""
        shape = (seen.shape[0] // state.shape[0], state.shape[0], -1)
        keep = 1.0 - first.astype(ms.float32)
        states = self.scan(state, (seen.reshape(shape), keep.reshape(shape)), (self.weight,))
        return states.reshape(-1, self.state_size)

    def over_time(self, seen: Tensor, first: Tensor, state: Tensor) -> Tensor:
        """The outputs [T * B, outputs] of such sequences."""
        return self.outputs(self.states(seen, first, state))
