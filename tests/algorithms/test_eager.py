"""`engine="eager"` runs any agent uncompiled, on the same state as the other engines."""

import numpy as np
import pytest

import msrl
from msrl import algorithms
from msrl.algorithms.dqn import DQNLearner, DQNTrainer
from msrl.blocks.state import named_state
from tests.devices.cases import CASES, settings_of
from tests.devices.turns import in_turns

SMALL = {"net_arch": [8], "learning_starts": 4, "n_epochs": 1, "buffer_size": 256, "eval_max_steps": 4}
SMALL |= {"eval_episodes": 1, "n_steps": 4, "batch_size": 4, "n_envs": 1}
QUIET = {"eval_every": 0, "progress": False}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("case", in_turns(2))
def test_an_algorithm_learns_as_it_does_compiled(case, tmp_path):
    found, kind = {}, algorithms.trainer_class(case.split()[0])
    settings = {key: x for key, x in SMALL.items() if key in kind.Settings.model_fields}
    settings |= settings_of(case, tmp_path)
    for engine in ("native", "eager"):
        trainer = kind.build(CASES[case][0], settings, engine=engine)
        trainer.stop_at(8 * trainer.n_envs)
        while trainer.steps < 8 * trainer.n_envs:
            trainer.train_one_episode()
        assert trainer.engine_used == engine
        found[engine] = {key: x.asnumpy().copy() for key, x in named_state(trainer.policy).items()}
        found[engine]["updates"] = int(trainer.msrl.actor.commander.updates)
        trainer.close()
    assert found["eager"]["updates"] > 0
    for key, value in found["native"].items():
        np.testing.assert_allclose(found["eager"][key], value, atol=5e-3, rtol=5e-3, err_msg=key)


def test_a_loss_sees_its_numbers_and_the_run_goes_on_compiled(tmp_path, own_catalogue):
    seen = []

    class Learner(DQNLearner):
        def loss(self, batch, targets):
            if watching:
                seen.append(targets.asnumpy().max())
            return super().loss(batch, targets)

    kind = msrl.register_algorithm("Watched", type("Watched", (DQNTrainer,), {"learner_class": Learner}))
    cfg = {"net_arch": [8], "learning_starts": 8, "batch_size": 4}
    for watching, engine, steps in ((True, "eager", 16), (False, "native", 64)):
        with kind("CartPole-v1", exp_name=tmp_path, cfg=cfg, engine=engine, resume=not watching) as agent:
            assert agent.steps == (0 if watching else 16)
            assert agent.train(steps, **QUIET).engine == engine
            assert agent.predict([0.0] * 4) in (0, 1)
    assert "grad_norm" in (tmp_path / "metrics.csv").read_text().splitlines()[0]
    assert len(seen) == 8 and min(seen) > 0
