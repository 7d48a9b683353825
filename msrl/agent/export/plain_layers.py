"""Layers that MindSpore's ONNX exporter lacks or gets wrong, spelled out in operators that it has."""

from typing import Any

from mindspore import Tensor, nn, ops

from msrl.blocks.state import borrow


class _Elu(nn.ELU):
    def construct(self, x: Tensor) -> Tensor:
        return ops.relu(x) + (ops.exp(ops.minimum(x, 0.0)) - 1.0)  # MindSpore's alpha is always 1


def _exact_gelu(x: Tensor) -> Tensor:
    """With formula 7.1.26 of Abramowitz and Stegun for erf, which is good to 1.5e-7."""
    size = ops.abs(x)
    t = ops.pow(1.0 + 0.3275911 * 0.5**0.5 * size, -1.0)
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return ops.relu(x) - 0.5 * size * series * ops.exp(-0.5 * x * x)


class _ExactGelu(nn.GELU):
    def construct(self, x: Tensor) -> Tensor:
        return _exact_gelu(x)


class _Reverse(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        steps: tuple[Tensor, ...] = ()
        for t in range(x.shape[0]):
            steps = (x[t : t + 1],) + steps
        return ops.concat(steps, 0)


class _Unrolled(nn.Cell):
    """One direction of one layer of an nn.RNN, nn.GRU or nn.LSTM, over x [time, batch, features]."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.is_lstm, self.is_gru = isinstance(layer, nn.LSTM), isinstance(layer, nn.GRU)
        self.is_relu, self.width = "Relu" in type(layer.rnn).__name__, layer.hidden_size

    def construct(
        self, x: Tensor, state: Any, lengths: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
    ) -> Any:
        if lengths is not None:
            raise RuntimeError("A recurrent layer with seq_length cannot be exported.")
        outputs: tuple[Tensor, ...] = ()
        for t in range(x.shape[0]):
            hidden = state[0] if self.is_lstm else state
            state = self.step(_affine(x[t], w_ih, b_ih), _affine(hidden, w_hh, b_hh), state)
            outputs += ((state[0] if self.is_lstm else state).expand_dims(0),)
        return ops.concat(outputs, 0), state

    def gate(self, gates: Tensor, number: int) -> Tensor:
        return gates[:, number * self.width : (number + 1) * self.width]

    def step(self, seen: Tensor, kept: Tensor, state: Any) -> Any:
        both = seen + kept
        if self.is_lstm:
            cell = ops.sigmoid(self.gate(both, 1)) * state[1]
            cell = cell + ops.sigmoid(self.gate(both, 0)) * ops.tanh(self.gate(both, 2))
            return ops.sigmoid(self.gate(both, 3)) * ops.tanh(cell), cell
        if self.is_gru:
            new = ops.tanh(self.gate(seen, 2) + ops.sigmoid(self.gate(both, 0)) * self.gate(kept, 2))
            return new + ops.sigmoid(self.gate(both, 1)) * (state - new)
        return ops.relu(both) if self.is_relu else ops.tanh(both)


_times_transposed = ops.MatMul(transpose_b=True)


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _times_transposed(x, weight) if bias is None else _times_transposed(x, weight) + bias


def spell_out(policy: nn.Cell) -> None:
    """Change `policy` in place. Its outputs stay the same."""
    cell: Any
    for _, cell in list(policy.cells_and_names()):
        if type(cell) is nn.ELU:
            cell.__class__ = _Elu
        elif type(cell) is nn.GELU and not cell.approximate:
            cell.__class__ = _ExactGelu
        elif isinstance(cell, nn.RNN | nn.GRU | nn.LSTM):
            cell.rnn = _Unrolled(cell)
            borrow(cell, reverse=_Reverse())
        borrow(cell, **{name: _exact_gelu for name, member in vars(cell).items() if member is ops.gelu})
