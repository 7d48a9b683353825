"""A simulator that exists once, and a test set."""

import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import msrl
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.storage.metrics import read_metrics
from msrl.callbacks import Callback
from msrl.cli import main
from msrl.errors import UsageError
from msrl.trainer.turns import Turns
from tests.msrl.blocks.envs.host import kit


class Rig(kit.Steps):
    """Only one may be open. It notes the length of each episode in which something happened."""

    length = 23  # which no rollout ends with
    made, is_open, lengths, time = 0, False, None, 0

    def __init__(self):
        if Rig.is_open:
            raise OSError("the port is taken")
        Rig.made, Rig.is_open, Rig.lengths = Rig.made + 1, True, []
        self.lock = threading.Lock()

    def reset(self, **arguments):
        Rig.lengths += [self.time] * bool(self.time)
        return super().reset(**arguments)

    def close(self):
        Rig.is_open = False


@pytest.fixture(autouse=True)
def _free_rig():
    Rig.made, Rig.is_open = 0, False


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_evaluation_takes_its_turn_between_episodes(name):
    cfg = [getattr(kit, name), {"exclusive": True, "total_steps": 320, "n_step" + "s" * (name == "PPO"): 16}]
    with msrl.supported_algo[name](env=Rig, cfg=cfg) as agent:
        result = agent.train(eval_every=64, progress=False)
        assert [length for length in Rig.lengths if length != 23] == [320 % 23], "only the last is cut"
        assert (result.steps, result.eval_return) == (320, 23)
        assert agent.batch_evaluate().eval_value == agent.best.deploy().eval_value == 23
        assert agent.collect_data(n_episode=1).total_steps == 23
        agent.train(400, **kit.QUIET)
        if name == "DQN":
            stored = agent.trainer.msrl.buffer.table.read(agent.trainer.msrl.buffer.envs * 0 + 320)
            assert (stored["obs"].item(), stored["first"].item()) == (0, 1), "it starts over after a loan"
    table = read_metrics(agent.path / "metrics.csv")
    assert {value for value in table["return"] if np.isfinite(value)} == {23}
    assert np.isfinite(table["eval_return"]).sum() == 5
    assert (Rig.made, Rig.is_open) == (1, False)
    with msrl.load_policy(agent.path, Rig) as player:
        assert player.batch_evaluate().eval_value == 23
    assert (Rig.made, Rig.is_open) == (2, False)
    assert player.deploy().eval_value == 23 and not Rig.is_open


@pytest.mark.parametrize("given", [lambda: Rig, Rig], ids=["class", "instance"])
def test_where_a_second_is_needed_the_error_names_the_setting(given):
    env = given()
    with pytest.raises(UsageError, match="set exclusive: true"):
        msrl.PPOAgent(env=env)
    with msrl.PPOAgent(env=env, cfg={"n_envs": 1}) as agent:
        for needs_one in (agent.train, agent.batch_evaluate, agent.trainer.evaluate):
            with pytest.raises(UsageError, match=r"(port is taken|cannot be copied).*set exclusive: true"):
                needs_one()
        assert agent.steps == 0


def test_a_factory_that_gives_one_object_is_noticed():
    env = kit.Steps()
    with pytest.warns(EnvWarning, match=r"already in use.*exclusive: true"):
        msrl.PPOAgent(env=lambda: gymnasium.Wrapper(env)).close()


@pytest.mark.parametrize(
    ("cfg", "message"), [({"n_envs": 2}, "n_envs is 2"), ({"env_workers": 1}, "Set env_workers=0")]
)
def test_settings_that_need_more_than_one(cfg, message):
    with pytest.raises(UsageError, match=message):
        msrl.PPOAgent(env=Rig, cfg={"exclusive": True, **cfg})
    assert not Rig.is_open


class Days(kit.Steps):
    """Each reset moves on to the next day, which pays its number."""

    level, length, closed = 0, 1, False

    def reset(self, **arguments):
        self.level += 1
        return super().reset(**arguments)

    def close(self):
        self.closed = True


def test_a_test_set_plays_each_day_once():
    days, scores = Days(), []

    class Note(Callback):
        def episode_end(self, params):
            scores.append(params.eval_result)

    with msrl.PPOAgent(env=kit.Steps, eval_env=days, cfg=kit.PPO) as agent:
        agent.train(64, Note(), eval_every=32, progress=False)
        assert scores == [2, 5]
        assert agent.batch_evaluate(4, 5).returns == [7, 8, 9, 10, 11]
    assert agent.deploy(seed=[0, 1]).returns == [12, 13] and not days.closed
    without = msrl.load_policy(agent.path)
    assert without.predict(np.float32([0])) == agent.predict(np.float32([0]))
    with pytest.raises(UsageError, match=r"cannot name \(Days\). Give it again as eval_env="):
        without.deploy()
    assert msrl.load_policy(agent.path, eval_env=Days).batch_evaluate(4, 4).returns == [1, 2, 3, 4]
    assert msrl.load_policy(agent.path, eval_env=days).deploy().eval_value == 14
    with pytest.raises(UsageError, match="the observation has another shape"):
        msrl.PPOAgent(env=kit.Steps, eval_env=kit.with_spaces(Box(0, 1, (2,)), kit.Steps.action_space))


def test_one_instance_for_both_takes_turns():
    env = kit.Steps()
    with msrl.PPOAgent(env=env, eval_env=env, cfg={"n_envs": 1}) as agent:
        assert isinstance(agent.trainer.turns, Turns) and agent.make_eval_env().unwrapped is env


def test_a_named_test_set_stays_with_the_run(tmp_path, capsys):
    (tmp_path / "short.py").write_text(
        "import gymnasium\ndef make(): return gymnasium.make('CartPole-v1', max_episode_steps=3)"
    )
    train = ["train", "A2C", "CartPole-v1", "--out", "run", "--eval-every", "100", "--resume"]
    assert main([*train, "--steps", "200", "--eval-env", "short.py:make"]) == 0
    assert "Last evaluation 3.00" in capsys.readouterr().out
    assert (
        msrl.load("run").batch_evaluate().lengths
        == msrl.load_policy("run").batch_evaluate().lengths
        == [3] * 10
    )
    assert min(msrl.load_policy("run", "CartPole-v1").batch_evaluate().lengths) > 3
    elsewhere = msrl.load("run", eval_env="CartPole-v0")
    assert elsewhere.trainer.msrl.eval_env.compiled
    with pytest.raises(UsageError, match=r"another eval_env: it is .*short.py:make there and CartPole-v0"):
        elsewhere.train(400)
