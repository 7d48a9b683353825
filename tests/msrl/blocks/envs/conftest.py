import mindspore as ms
import pytest
from mindspore import Tensor, nn, ops

import msrl


class Loop(nn.Cell):
    def __init__(self, envs):
        super().__init__()
        self.envs = envs

    @msrl.jit
    def step(self, action):
        t = self.envs.step(action)
        return t["obs"], t["first"], t["action"], t["reward"], t["next_obs"], t["terminated"], t["truncated"]

    @msrl.jit
    def from_the_start(self, action):
        self.envs.restart()
        total, count = ops.zeros_like(self.envs.obs), Tensor(0, ms.int32)
        while count < 30:
            total = total + self.envs.step(action)["obs"]
            count = count + 1
        return total


@pytest.fixture
def in_graph():
    """Wraps a batch of environments, to step it from compiled methods."""
    return Loop
