"""A VectorEnv gives the transitions that lone environments would, however it resets."""

import multiprocessing
import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from mindspore import Tensor

import msrl
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.backlog import Backlog
from msrl.blocks.envs.make import make_envs, make_gymnasium
from msrl.blocks.storage.metrics import read_metrics
from msrl.callbacks import Callback
from msrl.engine.jit import compiled_methods
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit


class Counting(gymnasium.Env):
    """Shows (episode, step, last action). An episode of n steps pays n, and terminates if n is odd."""

    observation_space = Box(0, 1, (3,))
    action_space = Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.time, self.length = self.np_random.random(), 0, self.np_random.integers(1, 8)
        return np.float32([self.name, 0, 0]), {}

    def step(self, action):
        self.time += 1
        ended, odd = self.time == self.length, self.length % 2 == 1
        return np.float32([self.name, self.time, action - 5]), 1.0, ended and odd, ended and not odd, {}


class Subclass(SyncVectorEnv):
    """It cannot be told from a simulator that has only the vector's interface."""

    def reset(self, *, seed=None, options=None):
        assert not options or self.autoreset_mode == AutoresetMode.DISABLED
        return super().reset(seed=seed, options=options)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_gymnasiums_own_give_exactly_the_lone_steps(kind, mode):
    vector = kind([Counting] * 3, autoreset_mode=mode)
    found, expected = make_envs(vector, 1, 0), make_envs(Counting, 3, 0)
    for actions in np.random.default_rng(0).integers(2, size=(30, 3), dtype=np.int32):
        np.testing.assert_equal(found.runner.step(actions), expected.runner.step(actions))
    found.close()
    assert not vector.closed
    vector.close()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_any_vector_is_evaluated_by_its_first_environment(mode):
    with make_gymnasium(lambda: Subclass([Counting] * 3, autoreset_mode=mode)) as env:
        for seed in range(8):
            lone = Counting()
            np.testing.assert_equal(env.reset(seed=seed)[0], lone.reset(seed=seed)[0])
            for _ in range(lone.length):
                np.testing.assert_equal(env.step(6)[:4], lone.step(6)[:4])


def test_evaluation_has_what_was_set_on_a_vector_and_takes_any_seed():
    class Signed(Subclass):
        def reset(self, *, seed=None, options=None):
            assert seed + self.num_envs < 2**31
            return super().reset(seed=seed)

    for kind in (SyncVectorEnv, Signed):
        vector = kind([kit.Steps] * 2)
        vector.set_attr("level", 9)
        with msrl.PPOAgent(env=vector, cfg=kit.PPO) as agent:
            assert agent.batch_evaluate().eval_value == 45


def test_a_backlog_drops_nothing_and_stays_short():
    lengths, times, names = np.array([1, 3, 50]), np.zeros(3), np.arange(3.0)
    backlog, obs = Backlog(3), np.stack([names, times], 1)
    pushed, popped = set(), []
    for _ in range(1000):
        resetting = times == lengths
        names, times = names + 3 * resetting, np.where(resetting, 0, times + 1)
        pushed |= {(name, time) for name, time in zip(names, times, strict=True) if time}
        backlog.push([np.stack([names, times], 1), times, times == lengths, np.zeros(3, bool)])
        if result := backlog.pop():
            (next_obs, reward, *_), following_obs = result
            assert (next_obs == obs + [0, 1]).all() and (reward == next_obs[:, 1]).all()
            popped += map(tuple, next_obs)
            obs = following_obs
    assert len(set(popped)) == len(popped) and set(popped) <= pushed
    assert len(pushed) - len(popped) < 50


@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_a_vector_that_resets_a_step_late_stores_only_true_steps(name):
    vector = gymnasium.wrappers.vector.TransformReward(Subclass([Counting] * 3), lambda reward: 2 * reward)
    cfg = getattr(kit, name) | {"total_steps": 480}
    with msrl.supported_algo[name](env=vector, cfg=cfg) as agent:
        result = agent.train(eval_every=240, progress=False)
        assert (agent.settings.n_envs, result.steps) == (3, 480) and 1 <= result.eval_return < 8
        rows = Tensor(np.arange(240 if name == "DQN" else 48, dtype=np.int32))
        stored = {key: value.asnumpy() for key, value in agent.trainer.msrl.buffer.table.read(rows).items()}
        assert all(1 <= length < 8 for length in agent.batch_evaluate().lengths)
    obs, action, following = stored["obs"][:-3], stored["action"][:-3], stored["obs"][3:]
    goes_on = following[:, 1] > 0
    assert (stored["reward"] == 2).all() and 0.5 < goes_on.mean() < 0.9
    np.testing.assert_array_equal(following[goes_on], np.c_[obs[:, 0], obs[:, 1] + 1, action][goes_on])
    if name == "DQN":
        np.testing.assert_array_equal(stored["next_obs"][:-3], np.c_[obs[:, 0], obs[:, 1] + 1, action])
    else:
        np.testing.assert_array_equal((stored["terminated"] | stored["truncated"])[:-3], ~goes_on)
    table = read_metrics(agent.path / "metrics.csv")
    np.testing.assert_array_equal(table["return"], table["length"])


def test_such_a_vector_stays_in_the_compiled_loop_and_learns_as_it_does_from_python(monkeypatch):
    weights = []
    for host_loop, engine in (("0", "native"), ("1", "native"), ("0", "graph")):
        monkeypatch.setenv("MSRL_HOST_LOOP", host_loop)
        vector = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
        cfg = {"n_steps": 32, "batch_size": 64, "n_epochs": 1, "net_arch": [8]}
        with msrl.PPOAgent(env=vector, cfg=cfg, recipe=False, engine=engine) as agent:
            agent.train(384, eval_every=0, progress=False)
            assert bool(compiled_methods(agent.trainer.collector)) == (host_loop == "1")
            weights.append(
                np.concatenate([each.asnumpy().ravel() for each in agent.policy.trainable_params()])
            )
    np.testing.assert_allclose(weights[1:], [weights[0]] * 2, atol=1e-5)


def test_ctrl_c_leaves_the_workers_of_a_vector_to_finish_the_call():
    vector = AsyncVectorEnv([Counting] * 2)

    class CtrlC(Callback):
        def episode_begin(self, params):
            if params.cur_episode == 2:
                for process in (*vector.processes, multiprocessing.current_process()):
                    os.kill(process.pid, signal.SIGINT)

    with msrl.PPOAgent(env=vector, cfg=kit.PPO | {"total_steps": 4800}, exp_name="run") as agent:
        with pytest.raises(KeyboardInterrupt):
            agent.train(callbacks=CtrlC(), eval_every=0, progress=False)
        assert msrl.load_policy("run", env=Counting).steps == (steps := agent.steps) > 0
        assert agent.train(steps + 96, eval_every=0, progress=False).steps >= steps + 96
    vector.close()


@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_a_worker_that_has_ended_is_named():
    class Failing(Counting):
        def step(self, action):
            raise ValueError("the pump broke")

    vector = AsyncVectorEnv([Counting, Failing])
    with msrl.PPOAgent(env=vector, cfg=kit.PPO) as agent:
        with pytest.raises(ValueError, match="the pump broke"):
            agent.train(96, eval_every=0, progress=False)
        for again in (agent.train, agent.batch_evaluate):
            with pytest.raises(EnvError, match=r"Worker 1 of this AsyncVectorEnv has ended.*msrl\.load"):
                again()
    vector.close()


def test_what_a_vector_cannot_do_is_named():
    vector = VectorWrapper(SyncVectorEnv([Counting], autoreset_mode="SameStep"))
    for how, message in [({"frame_stack": 2}, "Leave out frame_stack"), ({"workers": 1}, "env_workers=0")]:
        with pytest.raises(UsageError, match=message):
            make_envs(vector, 1, 0, **how)
    vector.metadata = {}
    envs = make_envs(vector, 1, 0)
    with pytest.raises(EnvError, match="mode NEXT_STEP, but its info has final observations"):
        for _ in range(8):
            envs.runner.step(np.int32([0]))
    with pytest.raises(UsageError, match="spends a step on each reset"):
        make_envs(gymnasium.make_vec("CartPole-v1", 2), 1, 0).step(Tensor(np.int32([0, 0])))
