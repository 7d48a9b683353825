"""Reaching environments through wrappers and into workers, and replacing a worker that died."""

import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import TimeLimit
from mindspore import Parameter, Tensor

import msrl
from msrl.blocks.envs.errors import EnvError, EnvWarning
from msrl.blocks.envs.tasks.classic_control import CartPole
from msrl.blocks.storage.metrics import read_metrics
from msrl.callbacks import Callback
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit


class Mortal(kit.Steps):
    def step(self, action):
        if os.path.exists("die"):
            os.remove("die")
            os._exit(3)
        return super().step(action)


def wrapped():
    return TimeLimit(gymnasium.Wrapper(Mortal()), 50)


@pytest.mark.parametrize(
    ("env", "cfg"),
    [(wrapped(), {}), (wrapped, {"env_workers": 2}), (lambda: AsyncVectorEnv([wrapped] * 2), {})],
    ids=["instance", "workers", "vector"],
)
def test_attributes_reach_every_environment_and_no_other(env, cfg):
    with msrl.PPOAgent(env=env, cfg=kit.PPO | cfg) as agent:
        agent.envs.set_attr("level", 2)
        assert agent.envs.call("raise_level", by=1) == agent.envs.get_attr("level") == [3, 3]
        assert agent.envs.call("get_wrapper_attr", "level") == [3, 3]
        assert agent.eval_envs.get_attr("level") == [1] * len(agent.eval_envs.get_attr("level"))
        with pytest.raises(AttributeError, match="levle"):
            agent.envs.set_attr("levle", 2)
        agent.eval_envs.set_attr("level", 7)
        assert agent.batch_evaluate().eval_value == 35
    assert agent.deploy().eval_value == 35


def test_a_callback_raises_the_level_and_a_new_worker_has_it():
    class Harder(Callback):
        def episode_end(self, params):
            agent.envs.set_attr("level", 2)

    with msrl.PPOAgent(env=wrapped, cfg=kit.PPO | {"env_workers": 1, "n_steps": 15}) as agent:
        agent.train(60, Harder(), **kit.QUIET)
        open("die", "w").close()
        with pytest.raises(EnvError, match="exit code 3"):
            agent.train(90, **kit.QUIET)
        assert agent.train(90, **kit.QUIET).steps == 90
        (worker,) = agent.trainer.msrl.env.runner.workers
        worker.process.send_signal(signal.SIGKILL)
        worker.process.wait()
        with pytest.warns(EnvWarning, match=r"by signal 9.*A new one takes its place"):
            assert agent.train(120, **kit.QUIET).steps == 120
    assert list(read_metrics(agent.path / "metrics.csv")["return"]) == [5, 10, 10, 10]


class Paying(CartPole):
    def __init__(self):
        super().__init__(max_episode_steps=2)
        self.level = Parameter(Tensor(1.0), requires_grad=False)

    def transition(self, state, action):
        state, reward, terminated = super().transition(state, action)
        return state, reward * self.level, terminated


def test_of_a_compiled_environment_parameters_can_change():
    with msrl.A2CAgent(env=Paying) as agent:
        assert float(agent.trainer.evaluate()) == 2
        agent.eval_envs.set_attr("level", 3)
        assert float(agent.trainer.evaluate()) == agent.deploy().eval_value == 6
        assert np.array_equal(agent.envs.get_attr("level"), [1] * 8)
        with pytest.raises(UsageError, match=r"only its Parameters can change.*env_backend: gymnasium"):
            agent.envs.set_attr("max_angle", 1.0)
