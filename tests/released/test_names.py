"""The release's names import, and take the arguments that they took."""

import functools
import importlib
import inspect
import json

import pytest

from msrl.algorithms.ppo import PPOLearner, PPOTrainer
from tests.released import surface
from tests.released.cases import FIXTURES

SURFACE = json.loads((FIXTURES / "format-1" / "surface.json").read_text())
RENAMED = {"now": "scheduled", "thrifty": "skip_if_slow", "race": "halving"}


def names_in(parameters):
    return [RENAMED.get(name.rstrip("="), name.rstrip("=")) for name in parameters]


def still_fits(before, function):
    """Whether every call that was right for the parameters `before` is right for `function`."""
    old, new = ([*filter(None, text.split(", "))] for text in (before, surface.parameters(function)))
    by_place = names_in(old[: old.index("*")] if "*" in old else old)
    needed = names_in(name for name in new if not name.endswith("=") and not name.startswith("*"))
    return (
        names_in(new)[: len(by_place)] == by_place
        and set(names_in(old)) - {"*"} <= set(names_in(new))
        and set(needed) <= set(names_in(name for name in old if not name.endswith("=")))
    )


@pytest.mark.parametrize("module", SURFACE["names"])
def test_names_and_signatures(module):
    home = importlib.import_module(module)
    for name, before in SURFACE["names"][module].items():
        found = functools.reduce(getattr, name.split("."), home)
        if before is not None:
            assert still_fits(before, found.__func__ if inspect.ismethod(found) else found), name


def test_flags():
    present = surface.flags()
    assert [
        (name, x) for name, flags in SURFACE["flags"].items() for x in flags if x not in present[name]
    ] == []


def test_a_renamed_keyword_is_taken_under_both_names():
    from types import SimpleNamespace

    from msrl.agent.pacing import Evaluation

    record = SimpleNamespace(steps=0)
    assert Evaluation(record, 1, 2, thrifty=True).skip_if_slow
    assert Evaluation(record, 1, 2, skip_if_slow=True).skip_if_slow


class SaysNow(PPOLearner):
    def policy_loss(self, log_prob, advantage, batch, now):
        return super().policy_loss(log_prob, advantage, batch=batch, now=now)

    def construct(self, batch, now):
        return super().construct(batch, now=now)


class SaysNowTrainer(PPOTrainer):
    learner_class = SaysNow


def test_a_learner_may_pass_the_scheduled_values_as_now():
    losses = [
        float(kind.build("CartPole-v1", {"net_arch": [4], "n_steps": 8}).train_one_episode()[0])
        for kind in (SaysNowTrainer, PPOTrainer)
    ]
    assert losses[0] == losses[1] != 0
