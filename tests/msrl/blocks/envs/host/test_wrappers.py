"""Wrappers that keep statistics or change rewards, specs that were changed, and Atari's rules."""

import copy
import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from mindspore import Tensor

import msrl
from msrl.algorithms import DQNTrainer, TD3Trainer
from msrl.blocks.envs.make import make_envs, make_gymnasium
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.tasks import classic_control
from msrl.blocks.state import named_state
from msrl.blocks.storage.metrics import read_metrics
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit


def normalized():
    return wrappers.TimeLimit(wrappers.NormalizeObservation(kit.Steps()), 9)


@pytest.mark.parametrize(
    ("env", "more"),
    [
        (normalized, {}),
        (normalized, {"cfg": {"env_workers": 1}}),
        (kit.Steps, {"eval_env": normalized}),
        (lambda: AsyncVectorEnv([normalized]), {}),
        (lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([kit.Steps])), {}),
    ],
)
def test_running_statistics_are_refused_with_the_setting(env, more):
    with pytest.raises(UsageError, match=r"NormalizeObservation keeps.*normalize_observations: true"):
        msrl.DQNAgent(env=env, **more)


def test_frozen_statistics_are_no_state():
    env = normalized()
    env.env.update_running_mean = False
    with msrl.DQNAgent(env=env) as agent:
        assert agent.observation_spec.shape == (1,)


def test_off_policy_networks_standardise_what_they_see():
    class Far(kit.Steps):
        action_space = Box(-1, 1, (1,))

        def step(self, action):
            obs, *rest = super().step(action)
            return 1000 * obs, *rest

    trainer = TD3Trainer.build(Far, kit.DQN | {"normalize_observations": True, "tau": 1.0})
    while trainer.steps < 100:
        trainer.train_one_episode()
    state = named_state(trainer)
    means = [value.item() for key, value in state.items() if key.endswith("normalizer.moments.mean")]
    assert means == pytest.approx([2000] * 6, rel=0.02), "an actor and two critics, and their targets"
    assert abs(trainer.policy(Tensor(np.float32([[4000]]))).item()) < 0.9, "it would saturate"
    assert any("normalizer" in key for key in named_state(trainer.trainable_variables()["actor"]))


def shaped():
    return wrappers.NormalizeReward(wrappers.TransformReward(kit.Steps(), lambda reward: 10 * reward))


@pytest.mark.parametrize("loop", ["0", "1"], ids=["graph", "host loop"])
def test_returns_are_reported_before_reward_wrappers(loop, monkeypatch):
    monkeypatch.setenv("MSRL_HOST_LOOP", loop)
    env = wrappers.TransformReward(kit.Steps(), lambda reward: 10 * reward)
    with msrl.DQNAgent(env=env, cfg=kit.DQN | {"total_steps": 50, "n_envs": 2, "n_step": 1}) as agent:
        assert agent.train(progress=False).eval_return == 5
        assert set(agent.trainer.msrl.buffer.sample()["reward"].asnumpy()) == {10}
    assert {value for value in read_metrics(agent.path / "metrics.csv")["return"]} == {5}
    assert agent.batch_evaluate().eval_value == 5
    assert env.env.unwrapped is env.env, "the user's chain is as it was"


@pytest.mark.parametrize(
    ("env", "workers"),
    [(shaped, 0), (shaped, 1), (lambda: wrappers.vector.ClipReward(SyncVectorEnv([kit.Steps]), 0, 0.5), 0)],
)
def test_the_raw_reward_comes_beside_the_changed_one(env, workers):
    envs = make_envs(env, 1, 0, workers=workers, options=EnvOptions(raw_returns=True))
    _, reward, *_, raw_reward, _ = envs.runner.step(np.int32([0]))
    assert raw_reward == 1 != reward
    envs.close()


def test_an_environment_may_step_a_copy_of_itself():
    class LooksAhead(kit.Steps):
        def step(self, action):
            kit.Steps.step(copy.copy(self), action)
            return super().step(action)

    env = wrappers.ClipReward(LooksAhead(), 0, 0.5)
    assert msrl.DQNAgent(env=env).deploy().returns == [5]
    assert not {"step", "reset"} & vars(env.env).keys()


def test_returns_can_be_those_of_the_wrappers():
    env = wrappers.TransformReward(kit.Steps(), lambda reward: -reward)
    assert msrl.DQNAgent(env=env, cfg={"raw_returns": False}).deploy().eval_value == -5


@pytest.mark.parametrize("env_id", classic_control.BY_ID)
def test_a_compiled_environment_stands_in_for_the_unchanged_one_alone(env_id, monkeypatch):
    spec = gymnasium.make(env_id).spec
    assert make_envs(spec, 1, 0).compiled
    shorter = dataclasses.replace(spec, max_episode_steps=7)
    wrapped = wrappers.ClipReward(gymnasium.make(env_id), -1, 0).spec
    other = dataclasses.replace(spec, entry_point=gymnasium.spec("Blackjack-v1").entry_point)
    assert not any(make_envs(each, 1, 0).compiled for each in (shorter, wrapped, other))
    monkeypatch.setattr(gymnasium.spec(env_id), "max_episode_steps", 2000)
    assert make_envs(env_id, 1, 0).max_episode_steps == 2000


def test_lives_end_training_episodes_and_returns_stay_whole_games():
    pytest.importorskip("ale_py")
    options = EnvOptions(terminal_on_life_loss=True, fire_on_reset=True)
    envs, ends = make_envs("BreakoutNoFrameskip-v4", 1, 0, options=options), []
    for _ in range(400):  # never FIRE, so only `fire_on_reset` brings a ball into play
        _, _, terminated, _, following_obs, _, game_over = envs.runner.step(np.int32([0]))
        if terminated:
            ends.append(game_over.item())
            assert (following_obs == following_obs[:, :1]).all(), "a new stack of frames"
    assert ends[:10] == [0, 0, 0, 0, 1] * 2
    with make_gymnasium("BreakoutNoFrameskip-v4", options=options) as env:
        env.reset(seed=0)
        assert next(info["lives"] for *_, done, _, info in (env.step(0) for _ in range(400)) if done) == 0
    for env_id in ("CartPole-v1", "Blackjack-v1"):
        with pytest.raises(UsageError, match="fire_on_reset"):
            DQNTrainer.build(env_id, {"fire_on_reset": True})
