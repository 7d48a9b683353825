"""Fields that a user adds to a step: they are stored exactly, or refused by name."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, ops

import msrl
from msrl.algorithms.a2c import A2CLearner, A2CTrainer
from msrl.algorithms.actor_critic import ActorCriticPolicy
from msrl.algorithms.dqn import DQNLearner, DQNTrainer, QPolicy
from msrl.blocks.schema import StepField
from msrl.blocks.storage.disk import CheckpointError
from msrl.errors import UsageError

SMALL = {"net_arch": [8], "learning_starts": 8, "batch_size": 4, "n_envs": 2, "buffer_size": 64}
LARGE = 2**30 + 1  # no float32 holds it
FIELDS = (
    StepField("echo", (2, 2)),
    StepField("serial", (), np.int32, "trainer"),
    StepField("bytes", (3,), ms.uint8, "trainer"),
    StepField("leans", (), bool, "trainer"),
)


def with_fields(*fields, base=DQNTrainer, **members):
    def step_fields(cls, setup):
        return base.step_fields(setup) + fields

    return type("Mine", (base,), {"step_fields": classmethod(step_fields), **members})


def add_own_fields(transition, steps):
    transition["serial"] = ops.broadcast_to(steps + LARGE, (2,))
    transition["bytes"] = ops.broadcast_to(transition["action"].reshape(-1, 1) * 255, (2, 3)).astype(ms.uint8)
    transition["leans"] = transition["obs"][:, 2] > 0.0
    return transition


def agreement(batch):
    """1 for each row whose added fields are those of its own step."""
    echoes = ops.abs(batch["echo"].reshape(-1, 4) - batch["obs"]).sum(1) == 0.0
    pixels = batch["bytes"].astype(ms.int32)[:, 2] == batch["action"] * 255
    leans = batch["leans"] == (batch["obs"][:, 2] > 0.0)
    odd = ops.bitwise_and(batch["serial"], Tensor(1, ms.int32)) == 1
    return ops.logical_and(ops.logical_and(echoes, pixels), ops.logical_and(leans, odd))


class EchoingQ(QPolicy):
    def warm_up(self, obs, random, settings):
        return {
            "action": super().warm_up(obs, random, settings)["action"],
            "echo": obs.reshape(-1, 2, 2) * 1.0,
        }

    def explore(self, obs, random, settings):
        return {"action": self.greedy(obs), "echo": obs.reshape(-1, 2, 2) * 1.0}


class ComparingQ(DQNLearner):
    def learn(self, batch, scheduled):
        values = super().learn(batch, scheduled)
        values["agreement"] = agreement(batch)
        return values


class Replayed(with_fields(*FIELDS)):
    policy_class, learner_class = EchoingQ, ComparingQ

    def observe(self, transition):
        return super().observe(add_own_fields(transition, self.msrl.actor.commander.steps))


class EchoingActor(ActorCriticPolicy):
    def explore(self, obs, random, settings):
        choice = super().explore(obs, random, settings)
        choice["echo"] = obs.reshape(-1, 2, 2) * 1.0
        return choice


class ComparingActor(A2CLearner):
    def learn(self, batch, scheduled):
        return super().learn(batch, scheduled) | {"agreement": agreement(batch)}


class RolledOut(with_fields(*FIELDS, base=A2CTrainer)):
    policy_class, learner_class = EchoingActor, ComparingActor

    def observe(self, transition):
        return super().observe(add_own_fields(transition, self.msrl.actor.commander.steps))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("kind", "settings", "engine"),
    [
        (Replayed, SMALL | {"n_step": 3, "prioritized_replay": True}, "native"),
        (RolledOut, {"n_envs": 2, "net_arch": [8]}, "native"),
        (RolledOut, {"n_envs": 2, "net_arch": [8]}, "graph"),
    ],
)
def test_fields_of_any_shape_and_dtype_reach_the_learner_with_their_step(kind, settings, engine):
    trainer = kind.build("CartPole-v1", settings, engine=engine)
    trainer.train(2)
    assert trainer.logged_values()["agreement"] == 1.0


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (StepField("reward"), "already have a field 'reward'"),
        (StepField("weight"), "already have a field 'weight'"),
        (StepField("hidden", 3), "'hidden' needs a shape"),
        (StepField("hidden", (-1, 3)), "'hidden' needs a shape"),
        (StepField("hidden", (), np.float64), "'hidden' cannot be float64"),
        (StepField("hidden", source="polcy"), "'hidden' cannot be filled by 'polcy'.*policy"),
        (
            StepField("hidden"),
            r"EchoingQ.explore gives no tensor for the field 'hidden', which is declared as float32 \[\]",
        ),
        (StepField("echo", (4,)), r"field 'echo' the shape \[2, 2, 2\], which .* \[4\], or \[2, 4\]"),
        (StepField("echo", (2, 2), int), "field 'echo' as float32, which is declared as int32"),
    ],
)
def test_a_wrong_field_is_refused_by_name_while_the_trainer_is_built(field, message):
    with pytest.raises(UsageError, match=message):
        with_fields(field, policy_class=EchoingQ).build("CartPole-v1", SMALL)


def test_the_random_steps_before_learning_need_the_field_too():
    policy = type("Half", (QPolicy,), {"explore": EchoingQ.explore})
    with pytest.raises(UsageError, match=r"Half\.warm_up gives no tensor for the field 'echo'"):
        with_fields(FIELDS[0], policy_class=policy).build("CartPole-v1", SMALL)


def test_a_field_that_the_trainer_forgets_is_named():
    with pytest.raises(UsageError, match="no tensor for the field 'serial'"):
        with_fields(FIELDS[1]).build("CartPole-v1", SMALL).train(1)


class Undeclared(DQNTrainer):
    learner_class = ComparingQ


def test_a_field_that_the_learner_reads_and_nobody_declared_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MindSpore writes a report of the failure there
    with pytest.raises(UsageError, match=r"test_schema.py:\d+ reads 'echo'.*step_fields"):
        Undeclared.build("CartPole-v1", SMALL).train(1)


def test_a_checkpoint_with_other_fields_of_the_same_size_is_refused(tmp_path, own_catalogue):
    one, other = (StepField(name, source="trainer") for name in "ab")
    with msrl.register_algorithm("Mine", with_fields(one, other))("CartPole-v1", exp_name=tmp_path) as agent:
        agent.train(0, progress=False)
    swapped = msrl.register_algorithm("Mine", with_fields(other, one))
    with pytest.raises(CheckpointError, match=r"\(a: float32 \[\]; b: .*have \(b: "):
        swapped("CartPole-v1", exp_name=tmp_path, resume=True).train(10, progress=False)
