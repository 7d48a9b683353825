"""Sampling rows in proportion to their priorities, in logarithmic time."""

import math

import mindspore as ms
from mindspore import Tensor, nn, ops

from msrl.blocks.integers import divide
from msrl.blocks.random import RandomStream
from msrl.blocks.state import zeros

_FAN_OUT = 16


class _Level(nn.Cell):
    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.weights = zeros((nodes, _FAN_OUT))


class SumTree(nn.Cell):
    """A tree with the priorities as leaves. A node is a row with the total under each of its children.

    It is wide, so a million rows take five levels, and each level is a few batched operators.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        nodes = [math.ceil(size / _FAN_OUT)]
        while nodes[-1] > 1:
            nodes.append(math.ceil(nodes[-1] / _FAN_OUT))
        self.levels = nn.CellList([_Level(count) for count in nodes])  # the leaves first
        self.size, self.depth = size, len(nodes)

    def set(self, rows: Tensor, priorities: Tensor) -> None:
        """Give the int32 `rows` [B] new `priorities` [B]. Totals are summed anew, so they never drift."""
        for i in range(self.depth):
            weights, (nodes, children) = self.levels[i].weights, divide(rows, _FAN_OUT, self.size)
            ops.scatter_nd_update(weights, ops.stack((nodes, children), 1), priorities)
            rows, priorities = nodes, ops.gather(weights, nodes, 0).sum(1)

    def highest(self) -> Tensor:
        return ops.amax(self.levels[0].weights)

    def sample(self, size: int, random: RandomStream) -> tuple[Tensor, Tensor]:
        """`size` int32 rows, and their priorities."""
        # A fresh number at each level keeps rounding from ever choosing a child of weight 0.
        uniform = random.uniform((self.depth, size, 1))
        rows = ops.zeros((size,), ms.int32)
        for i in range(self.depth):
            weights = ops.gather(self.levels[self.depth - 1 - i].weights, rows, 0)
            totals = ops.cumsum(weights, 1)
            child = (totals < uniform[i] * totals[:, -1:]).astype(ms.float32).sum(1).astype(ms.int32)
            rows = rows * _FAN_OUT + child
        return rows, ops.gather_nd(self.levels[0].weights, ops.stack(divide(rows, _FAN_OUT, self.size), 1))
