"""A user's model: its training mode, and its name on the command line."""

import json

import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from typer.testing import CliRunner

import msrl
from msrl.algorithms import PPOTrainer
from msrl.blocks.state import named_state
from msrl.cli import app
from msrl.errors import UsageError

QUIET = {"progress": False, "eval_every": 0}
TINY = {"batch_size": 32, "learning_starts": 50, "buffer_size": 500, "target_update_interval": 100}
SOURCE = """
from mindspore import nn

def make():
    return nn.SequentialCell(nn.Dense(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(p=0.5))

def sized(width):
    return nn.Dense(4, width)
"""


def values(cell):
    return {key: parameter.asnumpy().copy() for key, parameter in named_state(cell).items()}


def run(*arguments):
    return json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)


@pytest.mark.slow
def test_a_named_model_with_dropout_and_batch_norm_trains_resumes_and_ships(tmp_path):
    (tmp_path / "my net.py").write_text(SOURCE)
    cfg = [f"--set={key}={value}" for key, value in TINY.items()]
    common = ["train", "DQN", "CartPole-v1", "--no-recipe", "--eval-every=0", *cfg]
    run(*common, "--model", "my net.py:make", "--out", "broken", "--steps", "150")
    run(*common, "--out", "broken", "--steps", "301", "--resume")
    agent = msrl.DQNAgent("CartPole-v1", model="my net.py:make", cfg=TINY, recipe=False)
    agent.train(301, **QUIET)
    state, resumed = values(agent.trainer.msrl.learner), values(msrl.load("broken").trainer.msrl.learner)
    assert all(np.array_equal(state[key], resumed[key]) for key in state)
    assert state["dropout_masks.counter"] == 251  # one draw for each update, and none for acting or targets
    mean, target = (state[f"{net}.net.model.1.moving_mean"] for net in ("policy", "target.net"))
    assert np.abs(mean).max() > 0.01 and target == pytest.approx(mean, abs=0.05) and (target != mean).any()

    batch = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    alone = [agent.outputs_for(row[None])["q_values"][0] for row in batch]
    assert agent.outputs_for(batch)["q_values"] == pytest.approx(np.array(alone), abs=1e-5)
    assert run("eval", "broken", "--episodes=3")["returns"] == agent.batch_evaluate(4, 3).returns
    assert run("export", "broken")["steps"] == 301


class Probe(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout = nn.Dense(7, 1), nn.Dropout(p=0.25)

    def construct(self, obs, action):
        return self.dense(self.dropout(ops.concat((obs, obs, action), 1)))


def test_a_critic_has_dropout_in_its_own_loss_and_a_fork_has_its_own_copy():
    models = {"critic": Probe(), "critic2": Probe()}
    agent = msrl.TD3Agent("Pendulum-v1", model=models, cfg={"net_arch": [4]})
    learner, (obs, action) = (
        agent.trainer.msrl.learner,
        (Tensor(np.ones((4000, n), np.float32)) for n in (3, 1)),
    )
    both = learner.critics, learner.steady_critics
    noisy, steady = (each.nets[0](obs, action).asnumpy() for each in both)
    assert noisy.std() > 0.01 and noisy.mean() == pytest.approx(steady.mean(), abs=0.03)
    assert np.ptp(steady) < 1e-6 and np.ptp(learner.critic_target.net.nets[0](obs, action).asnumpy()) < 1e-6
    other = agent.fork("new").trainer.msrl.learner.critics.nets[0].model
    assert other.dense.weight is not models["critic"].dense.weight
    assert np.array_equal(other.dense.weight.asnumpy(), models["critic"].dense.weight.asnumpy())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("net.py", "file.py:factory"),
        ("no.py:make", "does not exist"),
        ("net.py:maek", "Did you mean make"),
        ("net.py:sized", "width"),
    ],
)
def test_a_bad_name_is_refused(name, cause, tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    with pytest.raises(UsageError, match=cause):
        msrl.DQNAgent("CartPole-v1", model=name)


def test_a_frozen_encoder_keeps_its_statistics():
    encoder = nn.SequentialCell(nn.Dense(4, 8), nn.BatchNorm1d(8))
    for weight in encoder.trainable_params():
        weight.requires_grad = False
    model = nn.SequentialCell(encoder, nn.Dense(8, 8), nn.BatchNorm1d(8, affine=False))
    agent, before = msrl.DQNAgent("CartPole-v1", model=model), values(model)
    agent.trainer.msrl.learner.policy.q_values(Tensor(np.random.default_rng(0).random((9, 4), np.float32)))
    changed = [key for key, value in values(model).items() if not np.array_equal(value, before[key])]
    assert changed == ["2.moving_mean", "2.moving_variance"]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("more", [{"clip_range_vf": 0.01}, {"recurrent": "gru", "lstm_hidden_size": 4}])
def test_dropout_and_batch_norm_put_no_noise_into_ppos_ratio(more):
    def noisy():
        return nn.SequentialCell(nn.Dense(4, 8), nn.BatchNorm1d(8), nn.Dropout(p=0.5), nn.Dense(8, 2))

    cfg = {"n_envs": 2, "n_steps": 16, "batch_size": 32, "n_epochs": 1, "normalize_advantage": True}
    models = {"policy": noisy(), "critic": noisy()}
    trainer = PPOTrainer.build("CartPole-v1", cfg | more | {"vf_coef": 0, "ortho_init": False}, model=models)
    before = values(models["policy"])
    loss = trainer.train_one_episode()[0]
    # In a rollout's first update each ratio is 1, and the standardised advantages have a mean of 0.
    assert float(loss) == pytest.approx(0, abs=1e-5) and trainer.logged_values()["clip_fraction"] == 0
    after = values(models["policy"])
    assert all((after[key] != before[key]).any() for key in ("0.weight", "1.moving_mean"))
