import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import msrl

SMALL = {"total_steps": 4000, "learning_starts": 200, "buffer_size": 3000, "batch_size": 32, "n_step": 3}


class Doors(gymnasium.Env):
    """The observation shows which of the doors 10, 11 and 12 pays. One of the others is locked."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = Box(0, 1, (3,))
    action_space = Discrete(3, start=10)
    broken = False

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.view = np.zeros(3, np.float32)  # reused, as many environments do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(2, 7))
        return self._deal()

    def _deal(self):
        self.paying, self.locked = self.np_random.permutation(3)[:2]
        self.view[:] = np.arange(3) == self.paying
        return self.view, {"action_mask": (np.arange(3) != self.locked).astype(np.int8)}

    def step(self, action):
        if Doors.broken:
            raise ZeroDivisionError("the hinge broke")
        assert action in self.action_space and action - 10 != self.locked
        reward = float(action - 10 == self.paying)
        self.left -= 1
        observation, info = self._deal()
        return observation, reward, self.left == 0, False, info

    def render(self):
        """Red, green or blue for the paying door. The sides are odd, which H.264 cannot take."""
        return np.broadcast_to((255 * self.view).astype(np.uint8), (33, 47, 3))


@pytest.fixture(scope="session")
def small():
    return dict(SMALL)


@pytest.fixture(scope="session")
def doors():
    return Doors


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """DQN on the compiled CartPole, trained in one go. No test may train it further."""
    agent = msrl.DQNAgent("cartpole-v1", seed=3, exp_name=tmp_path_factory.mktemp("unbroken"), cfg=SMALL)
    agent.result = agent.train(progress=False)
    return agent


@pytest.fixture(scope="session")
def doorman(tmp_path_factory):
    """DQN on a host environment that has no name and no recipe, trained until it is perfect."""
    cfg = {"total_steps": 2000, "learning_starts": 100, "gamma": 0.0, "batch_size": 16}
    agent = msrl.DQNAgent(env=lambda: Doors(), exp_name=tmp_path_factory.mktemp("门 doors"), cfg=cfg)
    agent.train(progress=False)
    return agent


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
