"""The defaults of Stable-Baselines3 2 and sb3-contrib, under our names.

They include those that equal ours, since in a fork they replace the old run's values.
"""

from typing import Any

_COMMON = {
    "n_envs": 1,
    "gamma": 0.99,
    "learning_rate_final": None,
    "normalize_observations": False,
    "normalize_rewards": False,
    "clip_reward": False,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "weight_decay": 0.0,
    "dropout_rate": 0.0,
}
_ON_POLICY = _COMMON | {
    "net_arch": [64, 64],
    "activation": "tanh",
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    "sde_sample_freq": -1,
    "scale_actions": False,
}
_OFF_POLICY = _COMMON | {
    "activation": "relu",
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "gradient_steps": 1,
    "n_step": 1,
    "prioritized_replay": False,
}
_CRITICS = _OFF_POLICY | {"batch_size": 256, "train_freq": 1, "max_grad_norm": None}
_DDPG = _CRITICS | {
    "learning_rate": 1e-3,
    "tau": 0.005,
    "net_arch": [400, 300],
    "action_noise": 0.0,
    "action_noise_final": None,
    "noise_floor": False,
}
_SOFT_ACTOR = {
    "net_arch": [256, 256],
    "ent_coef": "auto",
    "ent_coef_init": 1.0,
    "target_entropy": None,
    "sde_sample_freq": -1,
    "use_sde_at_warmup": False,
}
_SAC = _CRITICS | _SOFT_ACTOR | {"learning_rate": 3e-4, "tau": 0.005, "policy_delay": 1}
#: Where it differs from PPO.
RECURRENT_PPO = {"n_steps": 128, "batch_size": 128, "lstm_hidden_size": 256}

#: By our class of settings. None is for one that the Zoo lacks, although it has its base class.
DEFAULTS: dict[str, dict[str, Any] | None] = {
    "A2CSettings": _ON_POLICY
    | {
        "learning_rate": 7e-4,
        "n_steps": 5,
        "gae_lambda": 1.0,
        "normalize_advantage": False,
        "optimizer": "rmsprop",
        "rms_prop_eps": 1e-5,
    },
    "PPOSettings": _ON_POLICY
    | {
        "learning_rate": 3e-4,
        "n_steps": 2048,
        "batch_size": 64,
        "partial_minibatch": True,
        "n_epochs": 10,
        "gae_lambda": 0.95,
        "normalize_advantage": True,
        "clip_range": 0.2,
        "clip_range_final": None,
        "clip_range_vf": None,
        "target_kl": None,
    },
    "DQNSettings": _OFF_POLICY
    | {
        "learning_rate": 1e-4,
        "net_arch": [64, 64],
        "batch_size": 32,
        "train_freq": 4,
        "target_update_interval": 10_000,
        "tau": 1.0,
        "double_q": False,
        "exploration_initial_eps": 1.0,
        "exploration_final_eps": 0.05,
        "exploration_fraction": 0.1,
        "exploration_schedule": "linear",
        "max_grad_norm": 10.0,
    },
    "DDPGSettings": _DDPG,
    "TD3Settings": _DDPG | {"policy_delay": 2, "target_policy_noise": 0.2, "target_noise_clip": 0.5},
    "TD7Settings": None,
    "SACSettings": _SAC,
    "TQCSettings": _SAC | {"n_critics": 2, "n_quantiles": 25, "top_quantiles_to_drop_per_net": 2},
    "CrossQSettings": _CRITICS
    | _SOFT_ACTOR
    | {
        "learning_rate": 1e-3,
        "adam_beta1": 0.5,
        "policy_delay": 3,
        "critic_net_arch": [1024, 1024],
        "batch_norm_momentum": 0.01,
        "renorm_warmup_steps": 100_000,
    },
}
