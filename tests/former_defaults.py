"""The upgrade step of the changelog: DQN, PPO and SAC as they were before their defaults became unit-free.

Tests that compare with values worked out by hand use it too, since those count in the rewards' own units.
"""

PLAIN = {"normalize_observations": False, "normalize_rewards": False}
FORMER = {
    "PPO": PLAIN,
    "SAC": PLAIN | {"gamma": 0.99, "ent_coef_init": 1.0},
    "DQN": PLAIN
    | {"gamma": 0.99, "learning_rate": 1e-3, "batch_size": 64, "n_step": 1, "double_q": False}
    | {"target_update_interval": 500},
}


def as_before(algorithm, settings):
    return FORMER[algorithm] | settings if algorithm in FORMER else settings
