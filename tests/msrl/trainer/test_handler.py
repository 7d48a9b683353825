import numpy as np
from mindspore import Tensor

from msrl import COLLECT, EVAL, INIT, MSRL
from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.commander import Commander, Schedule
from msrl.blocks.envs.make import make_envs
from msrl.blocks.policy import Policy
from msrl.blocks.random import RandomStream
from msrl.blocks.schema import Schema
from msrl.trainer.handler import Actor


class Steady(Policy):
    def greedy(self, obs):
        return obs[:, :1]

    def explore(self, obs, random, settings):
        return {"action": self.greedy(obs) + settings["nudge"]}


def test_each_phase_asks_the_policy_for_its_kind_of_action():
    env = make_envs("Pendulum-v1", 1, 0)
    policy = Steady(env.observation_spec, env.action_spec)
    msrl = MSRL(actor=Actor(policy, Commander(nudge=Schedule(0.25)), RandomStream(0, "explore"), Schema(env)))
    obs = Tensor(np.full((1000, 3), 0.5, np.float32))
    assert (msrl.agent_act(EVAL, obs)["action"].asnumpy() == 0.5).all()
    assert (msrl.agent_act(COLLECT, obs)["action"].asnumpy() == 0.75).all()
    assert int(msrl.actor.random.counter) == 0
    at_random = msrl.agent_act(INIT, obs)["action"].asnumpy()
    np.testing.assert_allclose(np.quantile(at_random, [0, 0.5, 1]), [-1, 0, 1], atol=0.1)
    msrl.close()  # it has no environment


def test_a_step_of_the_environment_comes_back_from_the_buffer():
    env = make_envs("CartPole-v1", 1, 0)
    msrl = MSRL(env=env, buffer=ReplayBuffer(env, 10, 2, RandomStream(0, "replay")))
    transition = env.step(Tensor(np.int32([1])))
    msrl.replay_buffer_insert(transition)
    batch = msrl.replay_buffer_sample()
    for name in ("obs", "action", "reward", "next_obs"):
        np.testing.assert_array_equal(batch[name].asnumpy(), transition[name].asnumpy().repeat(2, 0))
