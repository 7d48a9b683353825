"""Policies with a memory: their state in training, in evaluation, in use and in an exported model."""

import gymnasium
import mindspore as ms
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete
from mindspore import Tensor, ops

import msrl
from examples.tasks import Cue
from msrl.algorithms import A2CTrainer, PPOTrainer
from msrl.blocks.state import named_state, write
from msrl.blocks.storage.checkpoint_folder import CheckpointFolder
from msrl.blocks.storage.run_record import load_state, state_parts
from msrl.errors import UsageError


class Recall(msrl.CompiledEnv):
    """Shows a sign once, and pays 1 for naming it at each later step. Only a time limit or chance ends it.

    Under gamma 0.5 and a chance of 0.2, a later step is worth 1 / (1 - 0.4), but only to one who remembers.
    """

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)
    state_size, noise_size, max_episode_steps = 2, 1, 5

    def initial_state(self, uniform):
        return ops.concat((ops.sign(uniform[:, :1] - 0.5), ops.ones_like(uniform[:, :1])), 1)

    def observation(self, state):
        return state[:, :1] * state[:, 1:]

    def transition(self, state, action, noise):
        right = ((state[:, 0] > 0) == (action == 1)).astype(ms.float32)
        following = ops.concat((state[:, :1], ops.zeros_like(state[:, 1:])), 1)
        return following, right * (1.0 - state[:, 1]), noise[:, 0] < 0.2


SMALL = {"gamma": 0.5, "net_arch": [16], "lstm_hidden_size": 8, "n_envs": 8, "n_steps": 12}
SMALL |= {"total_steps": 60_000, "learning_rate_final": 0, "normalize_rewards": False}
CASES = {
    "PPO": {
        "recurrent": "lstm",
        "sequence_length": 6,
        "batch_size": 50,
        "n_epochs": 2,
        "learning_rate": 0.01,
    },
    "A2C": {"recurrent": "gru", "learning_rate": 0.02},
}


@pytest.fixture(scope="module", params=CASES)
def rig(request, make_rig):
    return make_rig(request.param, Recall, SMALL | CASES[request.param])


@pytest.mark.slow
def test_it_learns_what_to_remember_and_what_that_is_worth(rig):
    policy = rig.trainer.policy
    for seed in range(3):
        rig.start(seed).run(SMALL["total_steps"])
        state, obs = ops.zeros((2, policy.recurrent_state_size)), Tensor([[-1.0], [1.0]])
        state = policy.outputs(obs, state)[-1]
        for _ in range(4):  # the last of these bootstraps through the time limit
            action, value, _, state = policy.outputs(obs * 0, state)
            assert action.asnumpy().tolist() == [0, 1]
            np.testing.assert_allclose(value.asnumpy(), 1 / 0.6, atol=0.2)
    assert rig.trainer.engine_used == "native"


def test_a_sequence_replays_what_was_collected_through_resets(rig):
    trainer = rig.trainer
    rig.start().run(3000)
    before = rig.state(trainer.policy)
    rig.run(trainer.steps + 1)
    for key, parameter in named_state(trainer.policy).items():
        write(parameter, before[key])
    rows = trainer.msrl.buffer.rows_of(Tensor([5, 0, 7], ms.int32))
    batch = trainer.msrl.buffer.table.read(rows)
    first, state = batch["begins_episode"].asnumpy(), batch["state"].asnumpy()
    assert first[3:].any() and not first[:3].all()
    assert not state[first].any() and state[~first].any(1).all()
    head, value = trainer.policy.replay(batch)
    log_prob = trainer.policy.distribution.log_prob(head, batch["action"])
    np.testing.assert_allclose(value.asnumpy(), batch["value"].asnumpy(), atol=2e-3)
    np.testing.assert_allclose(log_prob.asnumpy(), batch["log_prob"].asnumpy(), atol=2e-3)
    assert {"entropy", "policy_loss", "value_loss", "grad_norm"} <= trainer.logged_values().keys()


@pytest.mark.slow
def test_the_engines_agree(rig, make_rig):
    graph = make_rig(rig.name, Recall, SMALL | CASES[rig.name], engine="graph")
    np.testing.assert_allclose(graph.run(192), rig.start().run(192), rtol=1e-3, atol=1e-4)
    graph.assert_learned(rig.learned(), rtol=1e-2, atol=2e-3)


def test_it_resumes_exactly_and_evaluation_disturbs_nothing(rig, tmp_path):
    rig.start().run(2000)
    unbroken = rig.learned()
    rig.start().run(900)
    assert rig.state()["memory.state"].any()
    assert float(rig.trainer.evaluate()) == float(rig.trainer.evaluate())
    trainer = rig.trainer
    saved = CheckpointFolder(tmp_path).save(1, trainer.trainable_variables(), state_parts(trainer, False), {})
    rig.start(1).run(100)
    load_state(trainer, saved)
    rig.run(2000)
    rig.assert_learned(unbroken)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    cfg = {"recurrent": "lstm", "lstm_hidden_size": 16, "net_arch": [16], "n_steps": 32, "n_epochs": 4}
    cfg |= {"learning_rate": 0.005, "env_kwargs": {"delay": 4}, "total_steps": 15_000}
    with msrl.PPOAgent(Cue, cfg=cfg, exp_name=tmp_path_factory.mktemp("cue")) as agent:
        assert agent.train(progress=False).eval_return == 1
        yield agent


def test_every_way_of_playing_keeps_the_state(agent, tmp_path):
    assert agent.batch_evaluate(3, 10).returns == [1] * 10
    assert agent.batch_evaluate(3, 10, deterministic=False).eval_value > 0.7
    assert agent.deploy(seed=range(6)).eval_value == 1
    data = agent.collect_data(n_episode=6, save_data_path=tmp_path / "data")
    assert [episode.rewards.sum() for episode in data] == [1] * 6
    policy = msrl.load_policy(agent.path, env=Cue)
    left, right = policy.begin_episode(), policy.begin_episode()
    for cue in ([1, 0], [0, 0], [0, 0], [0, 0], [0, 1]):
        actions = left.predict(np.float32(cue) * [-1, 1]), right.predict(np.float32(cue))
    assert actions == (0, 1)


def test_plain_prediction_says_what_to_call(agent):
    with pytest.raises(UsageError, match="begin_episode"):
        agent.predict(np.zeros(2))
    with pytest.raises(UsageError, match="begin_episode"):
        agent.predict_batch(np.zeros((3, 2)))


def test_the_exported_model_takes_and_gives_the_state(agent):
    session = onnxruntime.InferenceSession(agent.export().read_bytes())
    state, signs = (
        np.zeros((3, agent.policy.recurrent_state_size), np.float32),
        np.float32([[1, 1], [-1, 1], [1, 1]]),
    )
    for cue in ([1, 0], [0, 0], [0, 0], [0, 0], [0, 1]):
        given = {"observation": np.float32(cue) * signs, "state": state}
        action, state = session.run(["action", "next_state"], given)
    assert action.tolist() == [1, 0, 1]
    assert agent.export(agent.path / "policy.mindir").stat().st_size


def test_an_episode_serves_a_policy_without_a_memory(tmp_path):
    with msrl.DQNAgent("CartPole-v1", exp_name=tmp_path) as agent:
        episode = agent.begin_episode()
        for obs in np.random.default_rng(0).normal(size=(5, 4)):
            assert episode.predict(obs) == agent.predict(obs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence_length": 8}, "set recurrent"),
        ({"recurrent": "rnn"}, "'lstm' or 'gru'"),
        ({"recurrent": "gru", "sequence_length": 20}, "divide n_steps=128"),
        ({"recurrent": "gru", "sequence_length": 128}, "at most batch_size=64"),
        ({"recurrent": "gru", "n_steps": 101}, "sequences of only 1"),
        ({"recurrent": "gru", "use_sde": True}, "turn one off"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        PPOTrainer.Settings.resolve(settings)


def test_a_vector_that_resets_late_is_refused():
    vector = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    with pytest.raises(UsageError, match="autoreset_mode"):
        A2CTrainer.build(vector, {"recurrent": "gru"})
