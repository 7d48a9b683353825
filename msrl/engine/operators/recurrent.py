"""An LSTM layer and its gradient, as loops over time. MindSpore unrolls its other recurrent layers."""

from typing import Any

from msrl.engine.array import Array, apply
from msrl.engine.forms import concatenate, counting, matmul, reduce, row, transposed
from msrl.engine.operators.activations import sigmoid
from msrl.engine.operators.shapes import zeros
from msrl.engine.operators.table import Operation, rule


def _weights(op: Operation, packed: Array) -> tuple[Array, Array, Any]:
    """Those of the input [4H, I], those of the hidden state [4H, H], and the bias."""
    if op["num_layers"] != 1 or op["bidirectional"] or op["proj_size"]:
        raise op.unsupported("several layers in one operator, or a projection")
    inputs, hidden, packed = op["input_size"], op["hidden_size"], packed.stored().reshape((packed.size,))
    gates = 4 * hidden
    return (
        packed.slice(0, 0, gates * inputs).reshape((gates, inputs)),
        packed.slice(0, gates * inputs, gates * hidden).reshape((gates, hidden)),
        packed.slice(0, gates * (inputs + hidden), gates) if op["has_bias"] else 0.0,
    )


def _as_rows(x: Array) -> Array:
    """From [T, B, n] to [T * B, n]."""
    return x.reshape((x.shape[0] * x.shape[1], x.shape[2]))


def _linear(x: Array, weight: Array) -> Array:
    return matmul(_as_rows(x), transposed(weight)).reshape((*x.shape[:2], weight.shape[0]))


def _quarters(x: Array) -> list[Array]:
    return [x.slice(-1, k * x.shape[-1] // 4, x.shape[-1] // 4) for k in range(4)]


def _gates(sums: Array) -> tuple[Array, Array, Array, Array]:
    """The input gate, the forget gate, the candidate and the output gate."""
    i, f, g, o = _quarters(sums)
    return sigmoid(i), sigmoid(f), apply("tanh", g), sigmoid(o)


@rule("LSTM")
def _lstm(op: Operation, x: Array, h: Array, c: Array, packed: Array) -> tuple[Array, ...]:
    for_input, for_hidden, bias = _weights(op, packed)
    from_input, for_hidden = (_linear(x, for_input) + bias).stored(), transposed(for_hidden).contiguous()
    h, c = (state.reshape(state.shape[1:]).copy() for state in (h, c))
    outputs = zeros(op)
    with counting(op.builder, x.shape[0]) as t:
        i, f, g, o = _gates(row(from_input, t).copy() + matmul(h, for_hidden))
        new_c = (f * c + i * g).copy()
        new_h = (o * apply("tanh", new_c)).copy()
        for memory, value in ((c, new_c), (h, new_h), (row(outputs, t), new_h)):
            op.builder.store(memory, value)
    scratch = (op.builder.full(declared.shape, 0, declared.dtype) for declared in op.node.type[3:])
    return outputs, h, c, *scratch


@rule("LSTMGrad")
def _lstm_grad(op: Operation, x: Array, h: Array, c: Array, packed: Array, y: Array, *others: Array) -> Any:
    """The gates are computed again, for all steps at once, from the outputs."""
    builder, steps, (dy, dh, dc) = op.builder, x.shape[0], others[2:5]
    for_input, for_hidden, bias = _weights(op, packed)
    h_before = concatenate([h, y.slice(0, 0, steps - 1)], 0, op.dtype)
    gates = [gate.copy() for gate in _gates(_linear(x, for_input) + _linear(h_before, for_hidden) + bias)]
    c, c_before = c.reshape(c.shape[1:]).copy(), zeros(op, y.shape)
    with counting(builder, steps) as t:
        i, f, g = (row(gate, t).copy() for gate in gates[:3])
        builder.store(row(c_before, t), c)
        builder.store(c, f * c + i * g)
    dh, dc = (gradient.reshape(gradient.shape[1:]).copy() for gradient in (dh, dc))
    d_sums, dy = zeros(op, (*y.shape[:2], 4 * y.shape[2])), dy.stored()
    with counting(builder, steps, backwards=True) as t:
        i, f, g, o, old_c, d_output = (row(value, t).copy() for value in (*gates, c_before, dy))
        squashed, d_new_h = apply("tanh", f * old_c + i * g).copy(), (dh + d_output).copy()
        d_new_c = (dc + d_new_h * o * (1 - squashed * squashed)).copy()
        slopes = [g * i * (1 - i), old_c * f * (1 - f), i * (1 - g * g)]
        parts = [*(d_new_c * slope for slope in slopes), d_new_h * squashed * o * (1 - o)]
        d_step = concatenate(parts, 1, op.dtype)
        for memory, value in ((row(d_sums, t), d_step), (dh, matmul(d_step, for_hidden)), (dc, d_new_c * f)):
            builder.store(memory, value)
    d_sums = _as_rows(d_sums)
    d_weights = [matmul(transposed(d_sums), _as_rows(value)) for value in (x, h_before)]
    d_weights += [reduce("add", d_sums, [0])] if op["has_bias"] else []
    d_packed = concatenate([part.reshape((part.size,)) for part in d_weights], 0, op.dtype)
    return matmul(d_sums, for_input), dh, dc, d_packed
