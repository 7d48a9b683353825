"""The operators that an environment step runs, with its share of learning. On a card each is a launch."""

import pytest

from benchmarks.speed.workloads import WORKLOADS
from msrl import algorithms
from tests.devices.operator_count import counting
from tests.former_defaults import as_before

# Off-policy, a step has one update. On-policy, it is a step of all the environments.
MOST = {"DQN": 200, "C51": 250, "SQL": 230, "DDPG": 445, "TD3": 445, "SAC": 660}
MOST |= {"PG": 120, "A2C": 140, "PPO": 370, "PPOOffPolicy": 395}
MOST |= {"PQN": 165, "Rainbow": 940, "TQC": 670, "CrossQ": 885, "TD7": 835}


def test_every_algorithm_has_a_bound():
    assert set(MOST) == set(algorithms.NAMES)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", MOST)
def test_a_step_stays_lean(name):
    # The graph is the one that a card gets. The native engine runs it, and does the counting.
    kind = algorithms.trainer_class(name)
    settings = {"learning_starts": 200} if "learning_starts" in kind.Settings.model_fields else {}
    env = "Pendulum-v1" if name in ("DDPG", "TD3", "SAC", "TQC", "CrossQ", "TD7") else "CartPole-v1"
    settings |= {"net_arch": [16, 16], "embedding_dim": 16} if name == "TD7" else {}
    with counting() as runs:
        trainer = kind.build(
            env, as_before(name, WORKLOADS["A"].settings if name == "DQN" else settings), engine="native"
        )
        # The first round is a warm-up. An episode's end costs about 60 operators, and the lengths of the
        # first episodes vary with a machine's rounding. So DQN, whose bound is tight, is followed for longer.
        for steps in (512, 8192) if name == "DQN" else (256, 400):
            runs.clear()
            before = trainer.steps
            while trainer.steps < before + steps * trainer.n_envs:
                trainer.train_one_episode()
    count = runs.total() * trainer.n_envs / (trainer.steps - before)
    trainer.close()
    assert 0.9 * MOST[name] < count <= MOST[name], "docs/devices.md has these figures too"
