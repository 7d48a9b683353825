"""The loops on Gymnasium environments: what they store, count and report, masks, and the host loop."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mindspore import Tensor

import msrl
from msrl.blocks.storage.checkpoint_folder import CheckpointFolder
from msrl.blocks.storage.run_record import load_state, state_parts
from msrl.engine.jit import compiled_methods


class Clock(gymnasium.Env):
    """Shows the step of its episode and pays as much. Episodes are cut short, and terminate, by turns."""

    observation_space = Box(0, 1e6, (1,))
    action_space = Discrete(2)
    length, fuse = 10, None

    def reset(self, *, seed=None, options=None):
        self.time, self.episode = 0, 0 if seed is not None else self.episode + 1
        return np.float32([0]), {}

    def step(self, action):
        if self.time == Clock.fuse:
            raise OSError("the simulator is gone")
        self.time += 1
        ended, odd = self.time == Clock.length, self.episode % 2 == 1
        return np.float32([self.time]), float(self.time), ended and odd, ended and not odd, {}


@pytest.fixture(scope="module")
def dqn(make_rig):
    schedule = {"n_envs": 3, "train_freq": 2, "gradient_steps": 3, "target_update_interval": 17}
    sizes = {"learning_starts": 10, "batch_size": 1, "net_arch": [4], "activation": "tanh"}
    return make_rig("DQN", Clock, schedule | sizes | {"clip_reward": True, "eval_max_steps": 25})


@pytest.fixture(scope="module")
def ppo(make_rig):
    sizes = {"n_envs": 2, "n_steps": 4, "batch_size": 1, "n_epochs": 2, "net_arch": [4]}
    return make_rig("PPO", Clock, sizes | {"gamma": 0.9, "gae_lambda": 0.8})


@pytest.mark.slow
def test_the_buffer_has_true_successors_and_no_resets(dqn):
    calls = dqn.start().run(75)
    stored = {k: v.asnumpy() for k, v in dqn.trainer.msrl.buffer.read(Tensor(np.int32(range(75)))).items()}
    step = np.arange(75) // 3
    np.testing.assert_array_equal(stored["obs"][:, 0], step % 10)
    np.testing.assert_array_equal(stored["next_obs"][:, 0], step % 10 + 1)
    np.testing.assert_allclose(stored["discount"], np.where(step == 19, 0, 0.99))  # step 9 was cut short
    assert (stored["reward"] == 1).all(), "clipped for learning"
    assert calls[-1, 1:5].tolist() == [55, 75, 6, 10], "but not for the report"


def test_updates_and_the_target_keep_their_own_counts(dqn):
    dqn.start()
    target, updates = dqn.trainer.msrl.learner.target, 0
    for steps in range(3, 200, 3):
        old_source, old_copy = target.sources[-1].asnumpy().copy(), target.copies[-1].asnumpy().copy()
        updates += 3 * (steps > 10 and steps % 6 == 0)
        assert dqn.run(steps)[-1, -1] == updates
        due = steps // 17 > (steps - 3) // 17
        np.testing.assert_array_equal(target.copies[-1].asnumpy(), old_source if due else old_copy)
    assert all(np.isfinite(value).all() for value in dqn.state().values())


def test_an_endless_environment_reaches_the_end_of_a_call_and_of_an_evaluation(dqn, monkeypatch):
    assert float(dqn.start().trainer.evaluate()) == 55  # ten episodes, which take over eval_max_steps in all
    monkeypatch.setattr(Clock, "length", None)
    assert float(dqn.trainer.evaluate()) == sum(range(26))
    assert int(dqn.trainer.train_one_episode()[2]) == 128 * 3


@pytest.mark.slow
def test_an_episode_that_spans_three_rollouts_is_reported_whole(ppo):
    calls = ppo.start().run(40)
    assert np.isfinite(calls).all() and calls[-1, -1] == 5 * 2 * 8, "minibatches of one"
    assert calls[:, [1, 3, 4]].tolist() == [[0, 0, 0], [0, 0, 0], [55, 2, 10], [55, 0, 10], [55, 2, 10]]


@pytest.mark.parametrize("rollout", [2, 4], ids=["time limit", "terminal"])
def test_advantages_bootstrap_from_the_true_final_observation(ppo, rollout):
    trainer = ppo.start().trainer
    ppo.run(8 * rollout)
    value = trainer.policy.value(Tensor(np.arange(11, dtype=np.float32)[:, None])).asnumpy().copy()
    before = [(parameter, parameter.asnumpy().copy()) for parameter in trainer.policy.get_parameters()]
    ppo.run(8 * rollout + 8)
    for parameter, weights in before:
        parameter.asnumpy()[...] = weights
    expected, later = [], 0.0
    for step in reversed(range(4 * rollout, 4 * rollout + 4)):
        time = step % 10
        error = time + 1 + 0.9 * value[time + 1] * (step != 19) - value[time]
        later = error + 0.9 * 0.8 * later * (time != 9)
        expected.insert(0, later)
    found = trainer.estimate_advantages(trainer.msrl.replay_buffer_sample()).asnumpy()
    np.testing.assert_allclose(found, np.repeat(expected, 2), rtol=1e-5)


def test_training_goes_on_after_an_exception_in_the_middle_of_a_rollout(ppo, monkeypatch):
    ppo.start().run(40)
    unbroken = ppo.learned()
    with monkeypatch.context() as patch, pytest.raises(Exception, match="the simulator is gone"):
        patch.setattr(Clock, "fuse", 6)
        ppo.start().run(40)
    calls = ppo.run(40)
    assert calls[:, 2].tolist() == [4, 8, 8, 8] and np.isfinite(calls).all()
    assert ppo.learned()["msrl.actor.commander.updates"] == unbroken["msrl.actor.commander.updates"]


def test_going_back_to_a_checkpoint_drops_a_part_of_a_rollout(ppo, monkeypatch, tmp_path):
    saved = CheckpointFolder(tmp_path).save(0, {}, state_parts(ppo.start().trainer, False), {})
    with monkeypatch.context() as patch, pytest.raises(Exception, match="the simulator is gone"):
        patch.setattr(Clock, "fuse", 6)
        ppo.run(40)
    load_state(ppo.trainer, saved)
    assert ppo.run(16)[:, 2].tolist() == [8, 8]


def test_after_a_resume_only_the_episodes_in_flight_start_over(dqn, tmp_path):
    dqn.start().run(45)
    before = dqn.learned()
    saved = CheckpointFolder(tmp_path).save(1, {}, state_parts(dqn.trainer, True), {})
    load_state(dqn.start(1).trainer, saved)
    changed = {key for key, value in dqn.learned().items() if (value != before[key]).any()}
    running = {"statistics.running_return", "statistics.running_length"}
    assert changed == {"msrl.env.obs", "msrl.env.first"} | running
    assert dqn.run(75)[-1, [1, 3, 4]].tolist() == [55, 3, 10]


class Doors(gymnasium.Env):
    """Two halls lead to one room, whose third door pays most. From the second hall that door is locked.

    Only the mask tells, so the network values that door highly even when it is locked.
    """

    observation_space = Discrete(3)
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.mask = int(self.np_random.integers(2)), np.int8([0, 1, 1])
        return self.place, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action], "a forbidden action"
        if self.place == 2:
            return 2, [0.0, 0.5, 2.0][action], True, False, {"action_mask": np.zeros(3, np.int8)}
        self.place, self.mask = 2, np.int8([1, 1, self.place == 0])
        return 2, 0.0, False, False, {"action_mask": self.mask}


COMMON = {"gamma": 0.5, "net_arch": [16], "n_envs": 2, "learning_rate": 0.01, "total_steps": 4000}
MASKED = {
    "DQN": COMMON | {"learning_starts": 40, "target_update_interval": 50, "exploration_final_eps": 0.5},
    "PPO": COMMON | {"n_steps": 25, "batch_size": 25, "n_epochs": 2, "normalize_observations": True},
}


@pytest.fixture(scope="module", params=MASKED)
def masked(make_rig, request):
    return make_rig(request.param, Doors, MASKED[request.param])


@pytest.mark.mostly_slow
def test_masks_bind_actions_and_next_values(masked):
    seen = [(0, [0, 1, 1]), (1, [0, 1, 1]), (2, [1, 1, 1]), (2, [1, 1, 0])]
    obs = Tensor(np.stack([masked.trainer.msrl.env.observation_spec.encode(*pair) for pair in seen]))
    for seed in range(3):
        masked.start(seed).run(4000)
        action, value, _ = (output.asnumpy() for output in masked.trainer.policy.outputs(obs))
        assert action[2:].tolist() == [2, 1]
        if masked.name == "DQN":
            np.testing.assert_allclose(value, [1, 0.25, 2, 0.5], atol=0.05)


@pytest.mark.mostly_slow
def test_the_host_loop_gives_the_same_run_and_compiles_each_part_once(masked, make_rig, monkeypatch):
    monkeypatch.setenv("MSRL_HOST_LOOP", "1")
    driven = make_rig(masked.name, Doors, MASKED[masked.name])
    assert driven.trainer.collector.host_loop and not masked.trainer.collector.host_loop
    np.testing.assert_allclose(driven.run(300), masked.start().run(300), rtol=1e-5, atol=1e-6)
    driven.assert_learned(masked.learned(), rtol=1e-5, atol=1e-6)
    assert float(driven.trainer.evaluate()) == pytest.approx(float(masked.trainer.evaluate()))
    driven.run(400)
    driven.trainer.evaluate()
    collectors = driven.trainer.collector, driven.trainer.eval_collector
    assert [len(compiled_methods(collector)) for collector in collectors] == [4, 3]


def test_a_users_graph_may_call_an_episode_and_an_evaluation(dqn):
    @msrl.jit
    def both(trainer):
        return trainer.train_one_episode()[2], trainer.evaluate()

    assert [float(value) for value in both(dqn.start().trainer)] == [128 * 3, 55]
