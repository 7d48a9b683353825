"""Hyperparameters reach the graph when it runs, so runs that differ only in them share their code."""

import pytest

from msrl import algorithms
from msrl.engine.jit import compiled_methods

COMMON = {"total_steps": 777, "gamma": 1.0, "learning_rate": 0.02, "learning_rate_final": 0.0}
OTHER_NUMBERS = {
    "C51": {"tau": 0.5, "max_grad_norm": 1, "exploration_final_eps": 1.0}
    | {"exploration_fraction": 0.7, "prioritized_replay_alpha": 1.0, "prioritized_replay_beta": 1.0},
    "SQL": {"alpha": 1.0, "exploration_initial_eps": 0.5},
    "PPO": {"clip_range": 0.1, "clip_range_final": 0.0, "ent_coef": 0.01, "vf_coef": 1.0, "gae_lambda": 0.0},
    "TD3": {"tau": 1.0, "action_noise": 0.0, "target_policy_noise": 0.0, "target_noise_clip": 1.0},
    "SAC": {"ent_coef_init": 0.1, "target_entropy": 0.0},
}
STRUCTURE = {
    "C51": {"prioritized_replay": True, "n_step": 3},
    "PPO": {"normalize_rewards": True, "n_steps": 16},
}


def source_of(name, numbers, seed):
    env = "Pendulum-v1" if name in ("TD3", "SAC") else "CartPole-v1"
    settings = {"net_arch": [8], **STRUCTURE.get(name, {}), **numbers}
    trainer = algorithms.trainer_class(name).build(env, settings, seed=seed, engine="native")
    trainer.train_one_episode()
    (compiled,) = compiled_methods(trainer)
    return compiled.source_path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_NUMBERS)
def test_other_numbers_and_another_seed_give_the_same_c(name):
    assert source_of(name, {}, 0) == source_of(name, COMMON | OTHER_NUMBERS[name], 5)
