"""What to write here for names that users bring from Stable-Baselines3 and its Zoo.

Without these, the nearest spelling would mislead: `n_timesteps` looks like `n_steps`, the rollout's length.
"""

from collections.abc import Collection

_COUNTERPARTS = {
    "activation_fn": ["activation"],
    "betas": ["adam_beta1", "adam_beta2"],
    "dropout": ["dropout_rate"],
    "lr": ["learning_rate"],
    "n_steps": ["n_step"],
    "n_timesteps": ["total_steps"],
    "noise_std": ["action_noise"],
    "normalize": ["normalize_observations", "normalize_rewards", "scale_observations"],
    "policy_kwargs": ["net_arch", "activation", "log_std_init"],
    "replay_buffer_class": ["her"],
    "steps": ["total_steps"],
    "total_timesteps": ["total_steps"],
    "use_rms_prop": ["optimizer"],
}
_ELSEWHERE = {
    "device": "Give it as --device, or device=.",
    "env_wrapper": "Wrap the environment in a function, and name that as the environment.",
    "patience": "Give it as --patience, or to train as patience=.",
    "policy": "Remove it: the network follows from the observation space.",
    "seed": "Give it as --seed, or seed=.",
}
_ABSENT = {"optimize_memory_usage"}


def advice(name: str, known: Collection[str]) -> str | None:
    """A sentence for `name`, if it is foreign, to an algorithm that has the settings `known`."""
    if counterparts := [each for each in _COUNTERPARTS.get(name, ()) if each in known]:
        return f"Here that is {' or '.join(counterparts)}."
    return "Remove it: msrl has no such feature." if name in _ABSENT else _ELSEWHERE.get(name)
