"""The loop with a gradient, against the same steps unrolled."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

import msrl
from msrl.blocks.recurrent import gru_step, lstm_step
from msrl.blocks.scan import Scan
from msrl.engine.jit import compiled_methods
from msrl.errors import UsageError

RNG = np.random.default_rng(0)


def normal(*shape):
    return Tensor(RNG.normal(size=shape).astype(np.float32))


def step(state, x, gate, weight, bias):
    return ops.tanh(ops.matmul(state * gate, weight) + x + bias)


class Net(nn.Cell):
    def __init__(self, engine="native", is_batched=False):
        super().__init__()
        self.weight, self.bias = Parameter(0.2 * normal(24, 24), "weight"), Parameter(normal(24), "bias")
        self.scan, self.engine = Scan(step, is_batched=is_batched), engine
        self.both = ms.value_and_grad(self.looped, (0, 1, 2), (self.weight, self.bias))

    def looped(self, state, xs, gates):
        return ops.sin(self.scan(state, (xs, gates), (self.weight, self.bias))).sum()

    def unrolled(self, state, xs, gates):
        total = 0.0
        for t in range(len(xs)):
            state = step(state, xs[t], gates[t], self.weight, self.bias)
            total = total + ops.sin(state).sum()
        return total

    @msrl.jit
    def run(self, state, xs, gates):
        return self.both(state, xs, gates)


def inputs(length):
    return normal(50, 24), normal(length, 50, 24), normal(length, 50, 1)


@pytest.mark.parametrize(("engine", "length"), [("native", 7), ("native", 1), ("graph", 7), ("eager", 3)])
@pytest.mark.parametrize("is_batched", [False, True])
def test_the_value_and_every_gradient_are_those_of_the_unrolled_steps(engine, length, is_batched):
    net, given = Net(engine, is_batched), inputs(length)
    loss, (of_inputs, of_weights) = (net.both if engine == "eager" else net.run)(*given)
    expected, gradients = ms.value_and_grad(net.unrolled, (0, 1, 2), (net.weight, net.bias))(*given)
    assert float(loss) == pytest.approx(float(expected), rel=1e-3, abs=1e-2)
    for found, wanted in zip((*of_inputs, *of_weights), (*gradients[0], *gradients[1]), strict=True):
        np.testing.assert_allclose(found.asnumpy(), wanted.asnumpy(), atol=2e-3 * float(wanted.abs().max()))


def halves(x):
    return ops.split(x, 12, 1)


def with_library_functions(state, x, gate):
    return ops.softmax(ops.concat(halves(state + x)[::-1], 1), 1) * gate


class Twice(nn.Cell):
    """MindSpore's own functions have branches, which it drops before it compiles a `bprop`."""

    def __init__(self, step):
        super().__init__()
        self.scan, self.engine = Scan(step), "native"

    def loss(self, state, xs, gates):
        return ops.sin(self.scan(state, (self.scan(state, (xs, gates)), gates))).sum()

    @msrl.jit
    def run(self, state, xs, gates):
        return ms.grad(self.loss, (0, 1))(with_library_functions(state, xs[0], 1.0), xs, gates)


def test_a_step_may_call_other_functions_and_have_no_weights():
    assert "agrees" in str(msrl.check(Twice(with_library_functions).run, *inputs(3)))


def leak(state, x, rate):
    return rate * state + x


class Alike(nn.Cell):
    def __init__(self, engine):
        super().__init__()
        self.scan, self.engine = Scan(leak), engine

    def last(self, state, xs, rate):
        return self.scan(state, (xs,), (rate,))[-1].sum()

    @msrl.jit
    def run(self, *arguments):
        return ms.grad(self.last, (0, 1, 2))(*arguments)


@pytest.mark.parametrize("engine", ["native", "graph"])
def test_one_input_and_a_weight_of_the_states_shape(engine):
    found = Alike(engine).run(Tensor([1.0]), ops.ones((2, 1)), Tensor([0.5]))
    assert [each.asnumpy().ravel().tolist() for each in found] == [[0.25], [0.5, 1], [2]]


def test_a_step_cannot_hide_a_parameter_from_the_gradient():
    weight = Parameter(normal(24), "hidden")

    def scaled(state, x, gate):
        return state + weight * x

    with pytest.raises(UsageError, match="Pass it among the weights"):
        Scan(scaled)


def test_the_program_does_not_grow_with_the_length():
    lines = []
    for length in (7, 700):
        (net := Net()).run(*inputs(length))
        lines.append(len(compiled_methods(net)[0].source_path.read_text().splitlines()))
    assert lines[1] < 1.2 * lines[0]


def test_what_would_lose_a_gradient_or_a_step_is_refused():
    with pytest.raises(UsageError, match="plain function"):
        Scan(nn.Dense(2, 2))
    state, xs, gates = inputs(3)
    with pytest.raises(UsageError, match="equally long"):
        Net().looped(state, xs, gates[:2])
    with pytest.raises(UsageError, match="float32"):
        Net().looped(state, xs, gates > 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_the_cells_follow_their_equations_and_forget_where_they_are_told():
    h, c, keep = *RNG.normal(size=(2, 3, 5)), np.array([[1.0], [0.0], [1.0]])
    seen, weight = RNG.normal(size=(3, 20)), RNG.normal(size=(5, 20))

    def found(function, state, gates):
        arrays = state, seen[:, : 5 * gates], keep, weight[:, : 5 * gates]
        return function(*(Tensor(x, ms.float32) for x in arrays)).asnumpy()

    i, f, g, o = np.split(seen + h * keep @ weight, 4, 1)
    cell = sigmoid(f) * c * keep + sigmoid(i) * np.tanh(g)
    expected = np.hstack([sigmoid(o) * np.tanh(cell), cell])
    np.testing.assert_allclose(found(lstm_step, np.hstack([h, c]), 4), expected, atol=1e-3)

    new, old = np.split(seen[:, :15], 3, 1), np.split(h * keep @ weight[:, :15], 3, 1)
    r, z = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
    expected = (1 - z) * np.tanh(new[2] + r * old[2]) + z * h * keep
    np.testing.assert_allclose(found(gru_step, h, 3), expected, atol=1e-3)
