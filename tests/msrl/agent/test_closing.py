"""A closed agent gives its memory back, and can still act."""

import platform
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import msrl

WIDTH, ROWS = 10_000, 2500  # 200 MB, with each observation and its successor


class Wide(gymnasium.Env):
    observation_space, action_space = Box(0, 1, (WIDTH,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(WIDTH, np.float32), {}

    def step(self, action):
        return np.ones(WIDTH, np.float32), 0.0, False, False, {}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="it reads Linux's count of memory")
@pytest.mark.parametrize("engine", ["native", "graph"])
def test_closing_frees_the_buffer(engine):
    cfg = {"buffer_size": ROWS, "learning_starts": ROWS - 2, "net_arch": [4], "batch_size": 2}
    with msrl.DQNAgent(env=Wide, cfg=cfg, engine=engine, save_buffer=False) as agent:
        agent.train(ROWS, progress=False, eval_every=0)
        action, before = agent.predict(np.ones(WIDTH)), resident_bytes()
    assert before - resident_bytes() > 0.9 * 8 * WIDTH * ROWS
    assert agent.predict(np.ones(WIDTH)) == action and agent.trainer.engine_used == engine


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps freed pages")
def test_closing_gives_back_what_was_freed_between_blocks_that_last():
    with msrl.DQNAgent(env="CartPole-v1", cfg={"net_arch": [4]}):
        blocks = [b"x" * 50_000 for _ in range(4000)]  # 200 MB, each too small for a mapping of its own
        blocks, before = blocks[::20], resident_bytes()
    assert before - resident_bytes() > 150e6
