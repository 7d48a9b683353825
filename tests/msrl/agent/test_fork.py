"""A fork goes on from all of a run's state."""

import json
import math

import gymnasium
import numpy as np
import pytest
from mindspore import Tensor
from typer.testing import CliRunner

import msrl
from msrl.blocks.state import named_state
from msrl.blocks.storage.metrics import read_metrics
from msrl.cli import app
from msrl.errors import UsageError

QUIET = {"progress": False, "eval_every": 0}
TINY = {"net_arch": [8], "batch_size": 8, "learning_starts": 50, "buffer_size": 500, "total_steps": 1000}


def learnt(agent, *prefixes):
    prefixes = prefixes or ("msrl.actor.", "msrl.learner.", "msrl.buffer.", "msrl.env.", "rewards.")
    state = named_state(agent.trainer)
    return {key: p.asnumpy().tobytes() for key, p in state.items() if key.startswith(prefixes)}


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def sac(tmp_path_factory):
    """No test may train it further."""
    cfg = TINY | {"normalize_observations": True, "normalize_rewards": True, "prioritized_replay": True}
    agent = msrl.SACAgent("Pendulum-v1", exp_name=tmp_path_factory.mktemp("sac"), cfg=cfg, recipe=False)
    agent.train(700, **QUIET)
    return agent


def test_with_no_change_it_has_the_bits_of_the_unbroken_run(unbroken, small, tmp_path):
    old = msrl.DQNAgent("CartPole-v1", seed=3, exp_name="old", cfg=small)
    old.train(3333, **QUIET)  # the buffer has wrapped
    before = files(old.path)
    new = old.fork("new")
    new.train(**QUIET)
    assert learnt(new) == learnt(unbroken) and files(old.path) == before
    source = json.loads((new.path / "run.json").read_text())["extras"]["forked_from"]
    assert 0 < source.pop("seconds") < read_metrics(new.path / "metrics.csv")["seconds"][0]
    assert source == {"run": str(tmp_path / "old"), "steps": 3333, "changed": {}}
    assert read_metrics(new.path / "metrics.csv")["steps"][0] > 3333


def test_an_on_policy_fork_goes_on_alike_and_takes_other_sizes():
    cfg = {"net_arch": [8], "n_steps": 16, "n_envs": 4, "n_epochs": 2, "normalize_rewards": True}
    old = msrl.PPOAgent("Pendulum-v1", exp_name="old", cfg=cfg, recipe=False)
    old.train(256, **QUIET)
    new, wider = old.fork("new"), old.fork("wider", {"n_envs": 6, "n_steps": 5})
    shared = ("msrl.actor.", "msrl.learner.", "rewards.moments.")
    assert learnt(wider, *shared) == learnt(old, *shared)
    for agent in (old, new):
        agent.train(512, **QUIET)
    assert learnt(new) == learnt(old)


@pytest.mark.parametrize(
    "opened", [lambda agent: agent, lambda agent: msrl.load(agent.path)], ids=["live", "loaded"]
)
def test_a_fork_is_whole_on_disk_before_it_trains(sac, opened):
    new = opened(sac).fork("new", cfg={"learning_rate": 1e-5})
    assert learnt(new) == learnt(sac) and new.steps == 700 and type(new) is msrl.SACAgent
    again = msrl.load("new")
    assert again.settings.learning_rate == 1e-5
    assert learnt(again.fork("newer")) == learnt(sac)


def test_all_that_fits_may_change_at_once(sac):
    cfg = {"learning_rate": 0.0, "ent_coef": 0.25, "n_envs": 3, "buffer_size": 2000, "total_steps": 5000}
    new = sac.fork("new", cfg, env=lambda: gymnasium.make("Pendulum-v1", g=4.0))
    assert int(new.trainer.msrl.buffer.size) == 498 and new.envs.get_attr("g") == [4.0] * 3
    new.train(850, **QUIET)
    table = read_metrics(new.path / "metrics.csv")
    assert table["updates"][-1] == 650 + 50 and table["ent_coef"][-1] == pytest.approx(0.25)
    assert math.isfinite(table["q_value"][-1])
    for old, kept in zip(sac.policy.trainable_params(), new.policy.trainable_params(), strict=True):
        assert np.array_equal(old.asnumpy(), kept.asnumpy())


def test_another_seed_has_other_random_numbers_and_the_same_weights(sac):
    new = sac.fork("new", seed=7)
    assert learnt(new, "msrl.actor.policy.") == learnt(sac, "msrl.actor.policy.")
    for stream in ("msrl.actor.random.salt", "msrl.learner.random.salt", "msrl.buffer.random.salt"):
        assert learnt(new, stream) != learnt(sac, stream)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cfg": {"net_arch": [16]}}, "Changed: net_arch"),
        ({"cfg": {"activation": "tanh"}}, "activation is 'relu' there and 'tanh' here"),
        ({"cfg": {"normalize_observations": False}}, "normalize_observations is True there"),
        ({"cfg": {"lerning_rate": 1}}, "Did you mean learning_rate"),
        ({"env": "MountainCarContinuous-v0"}, "another shape"),
    ],
)
def test_what_does_not_fit_is_refused_and_leaves_no_folder(sac, arguments, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        sac.fork("new", **arguments)
    assert not (tmp_path / "new").exists()


def test_a_fork_replaces_no_run(sac):
    with pytest.raises(UsageError, match="a folder of its own"):
        sac.fork(sac.path, overwrite=True)
    sac.fork("new")
    with pytest.raises(UsageError, match="already holds a run"):
        sac.fork("new")


def test_a_schedule_that_is_over_is_pointed_out(unbroken):
    with pytest.warns(UserWarning, match="learning_rate_final=null"):
        unbroken.fork("new", {"learning_rate_final": 0.0}).fork("newer", {"learning_rate": 1e-4})


def test_a_fork_that_was_cut_off_does_not_start_from_nothing(sac):
    new = sac.fork("new")
    new._manager.run.checkpoints.remove(["000001"])
    with pytest.raises(msrl.MsrlError, match="Fork it again"):
        msrl.load("new")


def test_the_command_forks_and_resumes(sac):
    def train(*arguments):
        return CliRunner().invoke(app, ["train", *arguments, "--json"], catch_exceptions=False)

    given = [
        "--from",
        str(sac.path),
        "--out",
        "new",
        "--set",
        "learning_rate=1e-4",
        "--resume",
        "--steps",
        "700",
    ]
    for _ in range(2):
        report = json.loads(train(*given).stdout)
        assert (report["algorithm"], report["env"], report["steps"]) == ("SAC", "Pendulum-v1", 700)
    assert learnt(msrl.load("new").fork("newer")) == learnt(sac)
    with pytest.raises(UsageError, match="a fork keeps that, not TD3"):
        train("TD3", "Pendulum-v1", "--from", str(sac.path))
    with pytest.raises(UsageError, match=r"new holds a fork of .* and not one of .*newer"):
        train("--from", "newer", "--out", "new", "--resume")


def test_clipping_reaches_the_rewards_in_the_buffer(sac):
    def rewards(agent):
        return agent.trainer.msrl.buffer.table.read(Tensor(np.arange(500, dtype=np.int32)))[
            "reward"
        ].asnumpy()

    clipped = sac.fork("new", {"clip_reward": True})
    assert rewards(sac).min() < -2 and np.array_equal(rewards(clipped), np.sign(rewards(sac)))
    with pytest.warns(UserWarning, match="stay clipped"):
        clipped.fork("newer", {"clip_reward": False})


def test_a_fork_of_the_best_checkpoint_says_that_it_has_no_buffer(unbroken):
    arguments = ["train", "--from", str(unbroken.path / "best"), "--out", "new", "--steps", "1"]
    with pytest.warns(UserWarning, match="kept no buffer"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert msrl.load("new").steps == unbroken.best.steps


@pytest.mark.slow
def test_fine_tuning_does_not_undo_a_good_policy():
    """With `load_weights`, the critics would start from nothing, and the return fall below -1,000."""
    old = msrl.SACAgent("Pendulum-v1", cfg={"net_arch": [64, 64]})
    old.train(8000, **QUIET)
    before = old.batch_evaluate().eval_value
    new = old.fork("new", {"learning_rate": 3e-4, "learning_rate_final": None})
    for steps in (8200, 9000, 9500, 11_000):
        new.train(steps, **QUIET)
        assert new.batch_evaluate().eval_value > before - 150 > -450
