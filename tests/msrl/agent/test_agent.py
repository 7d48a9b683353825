import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from mindspore import nn

import msrl
from msrl.blocks.state import named_state, write
from msrl.blocks.storage.disk import StorageWarning
from msrl.blocks.storage.metrics import read_metrics
from msrl.blocks.storage.run_folder import RunFolder, RunLockedError
from msrl.callbacks import Callback
from msrl.callbacks.loss import DivergedError

FAR = 20_000  # steps that a test does not reach, unless it fails


class After(Callback):
    """Calls `act(params)` after the third episode."""

    def __init__(self, act):
        self.act, self.count = act, 0

    def episode_end(self, params):
        self.count += 1
        if self.count == 3:
            self.act(params)


def values(cell):
    return {key: parameter.asnumpy().copy() for key, parameter in named_state(cell).items()}


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def assert_same(first, second):
    assert first.keys() == second.keys()
    assert [key for key in first if not np.array_equal(first[key], second[key])] == []


def assert_rows_whole(agent):
    rows = read_metrics(agent.path / "metrics.csv")
    assert rows["episode"] == list(range(1, agent.trainer.episodes_done + 1))
    assert rows["steps"][-1] == agent.steps and (np.diff(rows["steps"]) > 0).all()


@pytest.fixture(scope="module")
def begun(tmp_path_factory, small):
    cfg = {**small, "total_steps": FAR}
    agent = msrl.DQNAgent("CartPole-v1", exp_name=tmp_path_factory.mktemp("begun"), cfg=cfg)
    agent.train(300, progress=False)
    return agent


@pytest.fixture
def spare(begun, tmp_path):
    """A new agent on its own copy of a short run. It borrows a compiled trainer, and restores all of it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(msrl.DQNAgent, "_build", lambda *_: begun.trainer)
        agent = msrl.load(shutil.copytree(begun.path, tmp_path / "spare"))
    agent.train(agent.steps + 1, eval_every=0, progress=False)
    return agent


def test_a_run_holds_what_it_was_and_what_it_did(unbroken):
    result, path = unbroken.result, unbroken.path
    assert (result.steps, result.stop_reason, result.engine) == (4000, "steps", "native")
    info = json.loads((path / "run.json").read_text())
    assert (info["algorithm"], info["environment"], info["seed"]) == ("DQN", "CartPole-v1", 3)
    assert info["versions"]["msrl"] == msrl.__version__
    assert type(unbroken.settings).resolve(path / "config.yaml") == unbroken.settings
    assert RunFolder.open(path).settings().keys() == unbroken.settings.model_dump().keys()
    assert list((path / "tensorboard").iterdir())
    assert_rows_whole(unbroken)
    rows = read_metrics(path / "metrics.csv")
    scores = np.array(rows["eval_return"])
    passes_a_twentieth = np.diff(np.array([0, *rows["steps"]]) // 200) > 0
    assert (np.isfinite(scores) == passes_a_twentieth).all()
    assert result.eval_return == pytest.approx(scores[-1])
    assert result.best_return == pytest.approx(np.nanmax(scores))
    assert unbroken.best.steps == rows["steps"][np.nanargmax(scores)]


def test_best_is_another_policy_and_leaves_the_agent_alone(unbroken):
    before = values(unbroken.trainer)
    assert_same(values(unbroken.best.policy), values(msrl.load_policy(unbroken.path / "best").policy))
    assert_same(values(unbroken.policy), values(msrl.load_policy(unbroken.path).policy))
    unbroken.best.batch_evaluate(1, 1)
    assert_same(before, values(unbroken.trainer))


def test_stopping_moving_evaluating_and_saving_change_nothing(unbroken, small, tmp_path):
    first = msrl.DQNAgent("CartPole-v1", seed=3, exp_name="实验 1", cfg=small, resume=True)
    first.train(777, eval_every=0, save_every=100, progress=False)
    first.train(1501, eval_every=0, progress=False)
    assert first.steps == 1501
    shutil.move(first.path, tmp_path / "搬 家")
    second = msrl.load("搬 家")
    assert type(second) is msrl.DQNAgent and second.steps == 1501
    second.train(eval_every=1000, progress=False)
    assert_same(values(second.trainer), values(unbroken.trainer))
    assert_rows_whole(second)


def test_a_checkpoint_goes_from_one_engine_to_the_other_and_ctrl_c_saves_on_the_way(spare):
    start = spare.steps
    other = msrl.load(spare.path, engine="graph")
    with pytest.raises(KeyboardInterrupt):
        other.train(10**5, After(lambda _: os.kill(os.getpid(), signal.SIGINT)), eval_every=0, progress=False)
    assert other.trainer.engine_used == "graph" and start < other.steps <= start + 1500
    with pytest.warns(
        UserWarning, match=f"is from step {other.steps:,}, and this agent was at step {start:,}"
    ):
        assert spare.train(other.steps, progress=False).steps == other.steps
    assert_same(values(spare.trainer.msrl), values(other.trainer.msrl))
    spare.train(other.steps + 50, progress=False)
    assert_rows_whole(spare)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_the_agent_goes_on(spare, number, error):
    episodes = spare.trainer.episodes_done
    with pytest.raises(error):
        spare.train(FAR, After(lambda _: os.kill(os.getpid(), number)), progress=False)
    assert RunFolder.open(spare.path).checkpoints.newest().episode == episodes + 3
    spare.train(spare.steps + 50, progress=False)
    assert_rows_whole(spare)


def test_a_nan_leaves_the_good_checkpoint_and_training_goes_back_to_it(spare):
    start, good = spare.steps, values(spare.policy)
    weight = spare.policy.trainable_params()[0]
    with pytest.raises(DivergedError, match="NaN"):
        spare.train(FAR, After(lambda _: write(weight, np.full(weight.shape, np.nan))), progress=False)
    assert_same(values(msrl.load_policy(spare.path).policy), good)
    assert spare.train(start, progress=False).steps == start
    assert_same(values(spare.policy), good)
    assert_rows_whole(spare)


@pytest.mark.parametrize("before", ["a NaN", "loading the run"])
def test_loaded_weights_are_kept_when_the_rest_is_restored(spare, unbroken, before):
    agent = spare if before == "a NaN" else msrl.load(spare.path)
    start, weight = agent.steps, agent.policy.trainable_params()[0]
    if before == "a NaN":
        with pytest.raises(DivergedError):
            agent.train(10**6, After(lambda _: write(weight, np.full(weight.shape, np.nan))), progress=False)
    own = values(msrl.load_policy(spare.path).policy)
    agent.load_weights(unbroken.path)
    assert agent.train(start, progress=False).steps == start
    assert_same(values(agent.policy), values(unbroken.policy))
    assert_same(values(agent.trainer.msrl.learner.target.net), values(unbroken.policy))
    assert_same(values(msrl.load_policy(spare.path).policy), own)


def test_a_run_whose_checkpoints_are_gone_keeps_its_history(unbroken):
    shutil.copytree(unbroken.path, "run", ignore=shutil.ignore_patterns("checkpoints"))
    files = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    with pytest.raises(ValueError, match="its checkpoints are gone"):
        msrl.DQNAgent("CartPole-v1", seed=3, exp_name="run", resume=True)
    with pytest.raises(ValueError, match="its checkpoints are gone"):
        msrl.load("run")
    assert files == {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    with pytest.raises(ValueError, match="Its best policy is in"):
        msrl.load_policy("run")


def test_a_live_agent_goes_on_after_its_checkpoints_were_deleted(spare):
    shutil.rmtree(spare.path / "checkpoints")
    spare.train(spare.steps + 5, progress=False)
    assert RunFolder.open(spare.path).checkpoints.newest().extras["steps"] == spare.steps
    assert_rows_whole(spare)


def test_the_trainer_is_not_left_at_the_agents_step_limit(spare):
    start = spare.steps
    spare.trainer.train(1)
    assert spare.steps > start
    with pytest.warns(UserWarning, match="Going on from the checkpoint"):
        assert spare.train(start + 5, progress=False).steps == start + 5
    assert_rows_whole(spare)


def test_the_last_step_is_evaluated_whatever_the_interval(spare, monkeypatch):
    end = spare.steps + 300
    monkeypatch.setattr(spare, "settings", spare.settings.model_copy(update={"total_steps": end}))
    assert spare.train(eval_every=10**6, progress=False).eval_steps == end


def test_an_environments_exception_arrives_and_loses_no_checkpoint(doorman, doors, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError, match="hinge"):
        patch.setattr(doors, "broken", True)
        doorman.train(3000, progress=False)
    assert doorman.train(2000, progress=False).steps == doorman.steps == 2000


def test_a_target_or_a_callback_stops_the_run(spare):
    start = spare.steps
    reached = spare.train(FAR, target_return=5, eval_every=100, progress=False)
    assert reached.stop_reason == "target_return" and start < reached.steps <= start + 600
    assert spare.train(FAR, target_return=5, progress=False).steps == reached.steps
    missed = spare.train(reached.steps + 600, target_return=501, eval_every=100, progress=False)
    assert (missed.stop_reason, missed.steps) == ("steps", reached.steps + 600)
    stopped = spare.train(FAR, [After(lambda params: params.request_stop("enough"))], progress=False)
    assert (stopped.stop_reason, stopped.episodes) == ("enough", missed.episodes + 3)


def test_the_folder_is_locked_only_while_training(spare):
    other = msrl.load(spare.path)

    def intrude(params):
        with pytest.raises(RunLockedError):
            other.train(10**6)
        with pytest.raises(RunLockedError):
            msrl.DQNAgent("CartPole-v1", exp_name=spare.path, overwrite=True)
        params.request_stop("refused")

    assert spare.train(FAR, After(intrude), progress=False).stop_reason == "refused"
    with RunFolder.open(spare.path) as run:
        run.lock()
    assert_rows_whole(spare)


def test_a_run_that_is_moved_while_it_trains_goes_on_where_it_is(spare, unbroken, tmp_path):
    place, goal = spare.path, spare.steps + 900

    def move(params):
        place.rename(tmp_path / "moved")
        shutil.copytree(unbroken.path, place)

    spare.train(goal, After(move), eval_every=100, save_every=100, progress=False)
    assert contents(place) == contents(unbroken.path)
    assert spare.path == tmp_path / "moved" and msrl.load_policy(spare.path).steps == goal
    assert_rows_whole(spare)


def test_an_agent_never_takes_the_run_that_replaced_its_own(spare, small, tmp_path):
    spare.path.rename(tmp_path / "moved")
    twin = msrl.DQNAgent("CartPole-v1", exp_name=spare.path, cfg={**small, "total_steps": FAR})
    before = contents(twin.path)
    for use in (spare.train, lambda: spare.best, lambda: spare.fork("fork"), spare.export):
        with pytest.raises(ValueError, match="holds another run now"):
            use()
    assert contents(twin.path) == before


def test_a_best_that_is_gone_is_not_replaced_by_the_newest_in_silence(spare):
    spare.train(spare.steps + 100, eval_every=50, progress=False)
    shutil.rmtree(spare.path / "best")
    with pytest.raises(ValueError, match="best is gone"):
        msrl.load_policy(spare.path, best=True)
    with pytest.warns(StorageWarning, match="the next evaluation becomes the best"):
        result = spare.train(spare.steps + 1, eval_every=1, progress=False)
    assert result.best_return == result.eval_return and spare.best.steps == spare.steps


def test_progress_is_plain_lines_outside_a_terminal(spare, capsys):
    goal = spare.steps + 2000
    spare.train(goal)
    out = capsys.readouterr().out
    assert "Engine: native" in out and "\r" not in out and "\x1b" not in out
    last = out.splitlines()[-1]
    assert last.startswith(f"step {goal:,}  return ") and "steps/s" in last and last.endswith("0:00:00 left")
    assert len(out.splitlines()) <= 13


def test_a_run_without_its_buffer(spare, monkeypatch):
    monkeypatch.setattr(spare._manager._record, "save_buffer", False)
    spare.train(spare.steps + 10, progress=False)
    shutil.copytree(spare.path, "copy")
    assert RunFolder.open("copy").checkpoints.newest().parts == ("state",)
    again = msrl.load("copy", save_buffer=False)
    assert again.train(0, progress=False).steps == spare.steps
    assert again.trainer.msrl.buffer.size.asnumpy() == 0
    assert_same(values(again.policy), values(spare.policy))


def test_a_damaged_checkpoint_is_named_and_passed_over(spare):
    earlier = spare.train(spare.steps + 10, progress=False).steps
    spare.train(earlier + 10, progress=False)
    shutil.copytree(spare.path, "copy")
    (RunFolder.open("copy").checkpoints.newest().path / "state.bin").write_bytes(b"cut")
    with pytest.warns(StorageWarning, match=r"state\.bin is damaged"):
        assert msrl.load("copy").steps == earlier


def test_a_trained_run_is_replaced_only_on_request(unbroken):
    shutil.copytree(unbroken.path, "run")
    with pytest.raises(ValueError, match="already holds a run"):
        msrl.DQNAgent("CartPole-v1", seed=3, exp_name="run")
    with pytest.raises(ValueError, match=r"gamma is 0\.997 there and 0\.5 here"):
        msrl.DQNAgent("CartPole-v1", seed=3, exp_name="run", cfg={"gamma": 0.5}, resume=True)
    with pytest.raises(ValueError, match="algorithm is 'DQN' there and 'PPO' here"):
        msrl.PPOAgent("CartPole-v1", seed=3, exp_name="run", resume=True)
    with pytest.raises(ValueError, match="unknown setting 'gama'"):
        msrl.DQNAgent("CartPole-v1", exp_name="run", cfg={"gama": 0.5}, overwrite=True)
    resumed = msrl.DQNAgent("CartPole-v1", seed=3, exp_name="run", resume=True)
    assert resumed.steps == 4000 and resumed.settings == unbroken.settings

    assert msrl.PPOAgent("CartPole-v1", exp_name="run", overwrite=True).steps == 0
    with pytest.raises(ValueError, match="holds another run"):
        resumed.train(0)
    assert msrl.A2CAgent("CartPole-v1", exp_name="run").steps == 0  # what never trained is no loss
    with pytest.raises(ValueError, match="no trained checkpoint"):
        msrl.load_policy("run")


def test_without_a_name_each_agent_gets_its_own_folder():
    names = [msrl.DQNAgent("CartPole-v1", resume=r).path for r in (False, False, True)]
    runs = Path("runs").absolute()
    assert names == [runs / "dqn-CartPole-v1-seed0", *[runs / "dqn-CartPole-v1-seed0-2"] * 2]
    msrl.DQNAgent("CartPole-v1", exp_name=names[0]).train(0, progress=False)
    assert msrl.DQNAgent("CartPole-v1", resume=True).path == names[0]  # the later one never began


def test_a_recipe_follows_the_id_also_of_an_instance():
    recipe = msrl.DQNAgent("CartPole-v1").settings
    assert recipe != type(recipe)(normalize_observations=False) == msrl.DQNAgent("Blackjack-v1").settings
    assert msrl.DQNAgent(env=gymnasium.make("CartPole-v1")).settings == recipe
    assert msrl.DQNAgent("CartPole-v1", recipe=False).settings == type(recipe)()


def test_load_asks_for_what_a_run_cannot_name(doorman, doors):
    with pytest.raises(ValueError, match=r"msrl\.load\(path, env=\.\.\.\)"):
        msrl.load(doorman.path)
    assert_same(values(msrl.load(doorman.path, env=doors).policy), values(doorman.policy))
    with pytest.raises(ValueError, match="the observation has another shape"):
        msrl.load(doorman.path, env="CartPole-v1")

    own = msrl.DQNAgent("CartPole-v1", model=nn.Dense(4, 7))
    own.train(0, progress=False)
    with pytest.raises(ValueError, match=r"msrl\.load\(path, model=\.\.\.\)"):
        msrl.load(own.path)
    with pytest.raises(ValueError, match=r"no trained checkpoint yet.*resume=True"):
        msrl.load(own.path, model=nn.Dense(4, 7))
    resumed = msrl.DQNAgent("CartPole-v1", exp_name=own.path, model=nn.Dense(4, 7), resume=True)
    assert_same(values(resumed.policy), values(own.policy))


def test_a_warm_start_is_strict_reports_and_is_kept(unbroken):
    student = msrl.C51Agent("CartPole-v1", cfg={"net_arch": unbroken.settings.net_arch})
    with pytest.raises(ValueError, match="Nothing was loaded"):
        student.load_weights(unbroken.path)
    report = student.load_weights(unbroken.path, omit_keys=["net.layers.4"])
    assert set(report.kept) >= {"net.layers.4.weight", "net.layers.4.bias"}
    student.train(0, progress=False)
    stored = msrl.load(student.path)
    (source,) = RunFolder.open(student.path).info["extras"]["warm_starts"]
    assert (source["run"], source["steps"], source["at_step"]) == (str(unbroken.path), 4000, 0)
    assert source["changed"]["buffer_size"][0] == 3000 and source["left_out"] == list(report.kept)
    key = "net.layers.0.weight"
    assert np.array_equal(values(stored.policy)[key], values(unbroken.policy)[key])
    assert np.array_equal(values(stored.trainer.msrl.learner.target.net)[key], values(unbroken.policy)[key])


def test_training_past_a_spent_learning_rate_warns_once(spare, monkeypatch, recwarn):
    short = spare.settings.model_copy(update={"total_steps": 10, "learning_rate_final": 0.0})
    monkeypatch.setattr(spare, "settings", short)
    for _ in range(2):
        spare.train(spare.steps + 5, eval_every=0, progress=False)
    assert sum("total_steps=10" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "needs an environment"),
        ({"env_id": "LunarLander-v2"}, "Use LunarLander-v3"),
        ({"env_id": "Pendulum-v1"}, "These can: .*SAC"),
        ({"env_id": "CartPole-v1", "seed": -1}, "seed must be"),
        ({"env_id": "CartPole-v1", "device": "TPU"}, "no device 'TPU'"),
        ({"env_id": "CartPole-v1", "engine": "fast"}, "no engine"),
        ({"env_id": "CartPole-v1", "exp_name": ""}, "must be a path"),
        ({"env_id": "CartPole-v1", "resume": True, "overwrite": True}, "Choose between"),
        ({"env_id": "CartPole-v1", "cfg": {"buffer_size": 2e9, "n_step": 1, "frame_stack": 64}}, "memory"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_folder(arguments, cause):
    with pytest.raises(msrl.MsrlError, match=cause):
        msrl.DQNAgent(**arguments)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"step": 1.5}, "whole number"),
        ({"step": 10**10}, "at most"),
        ({"target_return": "high"}, "a number"),
        ({"target_return": 1, "eval_every": 0}, "needs evaluations"),
    ],
)
def test_train_refuses_bad_arguments(spare, arguments, cause):
    steps = spare.steps
    with pytest.raises(ValueError, match=cause):
        spare.train(**arguments)
    assert spare.steps == steps


def test_no_return_is_logged_before_an_episode_has_ended():
    agent = msrl.A2CAgent("Pendulum-v1", cfg={"n_envs": 1, "n_steps": 64, "net_arch": []})
    agent.train(320, eval_every=0, progress=False)
    rows = read_metrics(agent.path / "metrics.csv")
    assert np.isnan([*rows["return"][:3], *rows["length"][:3]]).all()
    assert rows["return"][3] == rows["return"][4] < 0 and rows["episodes_ended"] == [0, 0, 0, 1, 0]
