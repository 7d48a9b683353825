"""Each way in which the CUDA target deals out a kernel, at sizes with many blocks and ragged edges."""

import numpy as np
from mindspore import Parameter, Tensor, grad, nn, ops

import msrl
from msrl.blocks.scan import Scan

_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.standard_normal(shape, np.float32)


def integers(bound, *shape):
    return _rng.integers(0, bound, shape, np.int32)


class Sums(nn.Cell):
    ARGUMENTS = floats(70001), floats(3001, 37), floats(5, 211, 43), integers(2**31, 9000)

    @msrl.jit
    def run(self, long, tall, cube, words):
        totals = (
            long.sum(),
            long.max(),
            tall.sum(0),
            tall.sum(1),
            tall.amin(0),
            tall[:40].mean(),
            tall[:300].amax(1),
        )
        more = (
            cube.sum((0, 2)),
            cube.sum(1),
            cube.argmax(1),
            (cube > 3).any((1, 2)),
            words.sum(dtype=words.dtype),
        )
        return (
            totals,
            more,
            words * words + words,
            -words - words,
            ops.cumsum(tall, 0),
            ops.cumsum(long[:5000], 0),
        )


class Products(nn.Cell):
    ARGUMENTS = floats(2311, 45), floats(2311, 70), floats(45, 250), floats(3, 50, 33), floats(3, 33, 65)

    @msrl.jit
    def run(self, x, dy, weight, left, right):
        thin = x @ weight[:, :2], x[:301, :4] @ weight[:4], x[:1] @ weight, x[:, :3].T @ dy
        return x @ weight, x.T @ dy, weight.T[::2] @ x[:77].T, left @ right, left @ right[0], thin


class Scatters(nn.Cell):
    ARGUMENTS = integers(90, 700), floats(700, 9), integers(9, 700, 1), integers(9, 700, 3)

    def __init__(self):
        super().__init__()
        self.long = Parameter(np.zeros((1401, 9), np.float32))
        self.last, self.total = (
            Parameter(np.zeros((90, 9), np.float32)),
            Parameter(np.ones((90, 9), np.float32)),
        )

    @msrl.jit
    def run(self, rows, values, column, columns):
        ops.ScatterUpdate()(self.last, rows, values)
        ops.ScatterAdd()(self.total, rows, values)
        ops.ScatterAdd()(self.long, ops.cumsum(rows % 2 + 1, 0), values)  # rising, and then not quite
        ops.ScatterAdd()(self.long, ops.cumsum(ops.minimum(rows, 1), 0), values)
        for known in ([7, 3, 88, 0], [5, 9, 5, 5]):  # constant rows that differ, and that do not
            ops.ScatterAdd()(self.total, Tensor(np.int32(known)), values[:4])
        return grad(self.picked)(values, column, columns), self.total[rows]

    def picked(self, values, column, columns):
        return (ops.gather_elements(values, 1, columns) * ops.gather_elements(values, 1, column)).sum()


class Sorts(nn.Cell):
    ARGUMENTS = (integers(500, 5003).astype(np.float32), floats(7, 130), floats(300, 5), floats(256))

    @msrl.jit
    def run(self, with_ties, rows, short, even):
        return ops.sort(with_ties), ops.sort(rows, descending=True), ops.sort(short), ops.sort(even)


class Images(nn.Cell):
    ARGUMENTS = (floats(6, 3, 20, 20),)

    def __init__(self):
        super().__init__()
        first = nn.Conv2d(3, 12, 4, 2, weight_init=Tensor(floats(12, 3, 4, 4) / 7))
        second = nn.Conv2d(12, 16, 3, group=2, weight_init=Tensor(floats(16, 6, 3, 3) / 7))
        self.layers = nn.SequentialCell(first, nn.Tanh(), second, nn.AvgPool2d(3, 2))
        self.gradient = grad(self.loss, 0, self.layers.trainable_params())

    def loss(self, x):
        return (self.layers(x) ** 2).sum()

    @msrl.jit
    def run(self, x):
        return self.gradient(x)


class Chains(nn.Cell):
    """Steps that are cut by rows, by columns and in tiles, into parts that fill no tile and no block."""

    ARGUMENTS = floats(90, 21), integers(90, 2600), floats(21, 45) / 5, floats(45, 9), floats(180, 132) / 9

    @msrl.jit
    def run(self, table, rows, first, second, wide):
        hidden = ops.tanh(table[rows] @ first + first[0])
        by_rows = ops.cumsum(ops.softmax(hidden @ second), 1) + hidden.amax(1, keepdims=True)
        in_tiles = ops.relu(wide @ wide.T + wide[:, 0]), ops.relu(wide.T @ wide - wide[0])
        return by_rows, in_tiles, (wide - wide.mean(0)).square().sum(0)


class Scans(nn.Cell):
    """Loops whose rows never meet: an LSTM, a Scan and their gradients, and one that may have no round."""

    ARGUMENTS = floats(9, 12, 5), floats(24, 24) / 5, floats(9, 12, 24), np.int32(7), np.int32(0)

    def __init__(self):
        super().__init__()
        self.lstm, self.scan = nn.LSTM(5, 24), Scan(self.step, is_batched=True)
        for weight in self.lstm.get_parameters():
            weight.set_data(Tensor(floats(*weight.shape) / 5))

    @staticmethod
    def step(state, x, weight):
        return ops.tanh(state @ weight + x)

    def loss(self, xs, weight):
        return self.scan(ops.zeros((12, 24)), (self.lstm(xs)[0],), (weight,)).square().sum()

    def rounds(self, count, weight, inputs):
        state, t, rate = inputs[0], Tensor(np.int32(0)), Tensor(np.float32(1))
        while t < count:
            state, t, rate = self.step(state, inputs[t] * rate, weight), t + 1, rate / 2
        return state, t, rate

    @msrl.jit
    def run(self, xs, weight, inputs, some, none):
        looped = self.rounds(some, weight, inputs), self.rounds(none, weight, inputs)
        return grad(self.loss, (0, 1))(xs, weight), looped


KERNELS = {kind.__name__.lower(): kind for kind in (Sums, Products, Scatters, Sorts, Images, Chains, Scans)}
