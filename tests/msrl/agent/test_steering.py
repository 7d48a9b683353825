"""`agent.set`, schedules and `patience`."""

import json

import numpy as np
import pytest

import msrl
from msrl import algorithms
from msrl.blocks.state import hyperparameters, named_state, set_hyperparameters
from msrl.blocks.storage.metrics import read_metrics
from msrl.callbacks import Callback
from msrl.engine.jit import _Cache
from msrl.errors import UsageError
from tests.msrl.blocks.envs.host import kit

CFG = {"total_steps": 900, "learning_starts": 100, "net_arch": [8], "batch_size": 8, "buffer_size": 1000}


def dqn(name, **more):
    return msrl.DQNAgent("CartPole-v1", exp_name=name, cfg=CFG | more)


def weights(agent):
    return {key: value.asnumpy().tobytes() for key, value in named_state(agent.policy).items()}


def rates(agent):
    metrics = read_metrics(agent.path / "metrics.csv")
    return np.array(metrics["steps"]), np.array(metrics["learning_rate"])


class At(Callback):
    def __init__(self, agent, steps, action):
        self.agent, self.steps, self.action = agent, steps, action

    def episode_end(self, params):
        if self.action and self.agent.steps >= self.steps:
            action, self.action = self.action, None
            action()


def test_a_set_value_holds_without_compiling_and_through_a_resume(monkeypatch):
    agent = dqn("run")  # its recipe lowers the rate
    agent.train(300, **kit.QUIET)
    with monkeypatch.context() as patch:
        patch.setattr(_Cache, "add", None)
        agent.set(learning_rate=1e-4, gamma=0.5)
        agent.train(500, **kit.QUIET)
    agent.set(tau=0.5)
    again = msrl.load("run")
    assert (again.settings.learning_rate, again.settings.gamma, again.settings.tau) == (1e-4, 0.5, 0.5)
    fork = agent.fork("fork")
    again.train(**kit.QUIET)
    fork.train(**kit.QUIET)
    steps, logged = rates(again)
    assert logged[steps > 300] == pytest.approx(1e-4) and logged[steps <= 300].min() > 5e-4
    assert weights(again) == weights(fork)
    assert json.loads((again.path / "run.json").read_text())["extras"]["changes"] == [
        {"steps": 300, "set": {"gamma": 0.5, "learning_rate": 1e-4, "learning_rate_final": None}},
        {"steps": 500, "set": {"tau": 0.5}},
    ]
    assert msrl.DQNAgent("CartPole-v1", exp_name="run", cfg=CFG, resume=True).settings.gamma == 0.5
    assert msrl.load_policy("run").settings.gamma == 0.5


def test_a_change_by_a_callback_goes_back_with_the_checkpoint():
    agent = dqn("run")
    agent.train(300, At(agent, 200, lambda: agent.set(gamma=0.8)), **kit.QUIET)
    with pytest.raises(ZeroDivisionError):
        agent.train(900, [At(agent, 400, lambda: agent.set(gamma=0.1)), At(agent, 600, lambda: 1 / 0)])
    assert msrl.load("run").settings.gamma == 0.8
    agent.set(learning_rate=0)  # after the error, and so for step 300
    before = weights(msrl.load("run"))
    agent.train(500, **kit.QUIET)
    assert agent.settings.gamma == 0.8 and weights(agent) == before


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"net_arch": [4]}, "net_arch is fixed.*fork"),
        ({"gamma": 0.5, "batch_size": 4}, "batch_size is fixed.*fork"),
        ({"weight_decay": 0.1}, "weight_decay is fixed.*fork"),
        ({"max_grad_norm": None}, "max_grad_norm=None would change.*fork"),
        ({"learning_rte": 0.1}, "Did you mean learning_rate"),
        ({"gamma": 2}, "gamma should be less than or equal to 1"),
        ({"gamma": {"linear": [0.9, 2], "steps": 9}}, "gamma should be less than or equal to 1"),
    ],
)
def test_a_refused_change_changes_nothing(unbroken, values, message):
    before = unbroken.settings
    with pytest.raises(UsageError, match=message):
        unbroken.set(**values)
    assert unbroken.settings is before and "changes" not in (unbroken.path / "run.json").read_text()


def test_a_schedule_does_not_depend_on_pauses():
    schedules = {"learning_rate": {"cosine": [1e-2, 0]}, "gamma": [[200, 0.5], [700, 1]]}
    whole, paused = dqn("whole", **schedules), dqn("paused", **schedules)
    whole.train(**kit.QUIET)
    paused.train(433, **kit.QUIET)
    paused = msrl.load("paused")
    paused.train(**kit.QUIET)
    assert weights(whole) == weights(paused)
    steps, logged = rates(whole)
    assert logged == pytest.approx(5e-3 * (1 + np.cos(np.pi * steps / 900)), abs=2e-4)
    gammas = read_metrics(whole.path / "metrics.csv")["setting/gamma"]
    assert gammas == pytest.approx(np.interp(steps, [200, 700], [0.5, 1]), abs=0.006)


def test_only_an_input_takes_a_schedule():
    with pytest.raises(UsageError, match=r"dropout_rate takes no schedule in this run\. These do: gamma"):
        dqn("run", dropout_rate={"linear": [0.2, 0]})


def numbers(trainer):
    return [each.asnumpy().tolist() for each in hyperparameters(trainer)]


SWITCHED_ON = {
    "PPO": {"target_kl": 0.1, "clip_range_vf": 1.0, "exploration_bonus": "rnd", "weight_decay": 0.1},
    "DQN": {"munchausen": True, "prioritized_replay": True, "n_step": 3},
    "SAC": {"ent_coef": 0.2},
    "A2C": {"optimizer": "rmsprop"},
    "TD3": {},
    "CrossQ": {},
}


@pytest.mark.parametrize("name", SWITCHED_ON)
def test_setting_every_input_equals_building_with_it(name):
    env, kind = "CartPole-v1" if name == "DQN" else "Pendulum-v1", algorithms.trainer_class(name)
    cfg = {"net_arch": [4], **SWITCHED_ON[name]}
    trainer = kind.build(env, cfg)
    new = {key: 0.37 + 0.01 * k for k, key in enumerate(trainer.steering.inputs)}
    assert {"gamma", "learning_rate", *(key for key, x in cfg.items() if type(x) is float)} <= new.keys()
    before = numbers(trainer)
    trainer.steering.adopt(trainer.steering.checked(new))
    assert before != numbers(trainer) == numbers(kind.build(env, cfg | new))


def test_a_users_own_hyperparameter_follows_its_setting():
    class Settings(algorithms.DQNTrainer.Settings):
        pull: float = 0.5
        baked: float = 0.5

    class Learner(algorithms.DQNTrainer.learner_class):
        def __init__(self, policy, setup):
            super().__init__(policy, setup)
            set_hyperparameters(self, strength=setup.settings.pull, half=0.5)

    kind = type("Mine", (algorithms.DQNTrainer,), {"Settings": Settings, "learner_class": Learner})
    trainer = kind.build("CartPole-v1")
    trainer.steering.adopt(trainer.steering.checked({"pull": 2}))
    assert (float(trainer.msrl.learner.strength), float(trainer.msrl.learner.half)) == (2, 0.5)
    assert "baked" not in trainer.steering.inputs


def test_patience_counts_evaluations_without_gain_once_learning_has_begun():
    agent = msrl.DQNAgent(env=kit.Steps, exp_name="run", cfg=kit.DQN | {"total_steps": 500})
    # The return is 5 until the level rises. Learning begins after step 32.
    rise = At(agent, 50, lambda: agent.eval_envs.set_attr("level", 2))
    assert agent.train(80, rise, eval_every=10, patience=3, progress=False).stop_reason == "steps"
    result = msrl.load("run", env=kit.Steps).train(eval_every=10, patience=3, progress=False)
    assert (result.stop_reason, result.steps, result.best_return) == ("patience", 90, 10)
    agent = msrl.load("run", env=kit.Steps)
    assert agent.train(eval_every=10, patience=3, progress=False).steps == 90
    agent.set(learning_rate={"linear": [1e-3, 0], "steps": 100})  # from now on
    assert agent.train(eval_every=10, patience=3, progress=False).steps == 120
    assert rates(agent)[1][-1] == pytest.approx(7e-4, abs=2e-5)
    with pytest.raises(UsageError, match="patience needs evaluations"):
        agent.train(patience=3, eval_every=0)
