"""Small runs that have between them every algorithm, kind of space and option."""

import copy
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from tests.datasets import random_dataset
from tests.devices.boxes import Boxes
from tests.teams import Nim, Shifts


def host(observations, actions, mask=0):
    class Still(gymnasium.Env):
        observation_space, action_space = observations, actions

        def __init__(self):
            self.source = copy.deepcopy(observations)
            self.source.seed(0)

        def reset(self, *, seed=None, options=None):
            return self.source.sample(), {"action_mask": np.ones(mask, np.int8)} if mask else {}

        def step(self, action):
            obs, info = self.reset()
            return obs, 0.0, False, False, info

    return Still


def team(*actions):
    """An agent for each of these spaces."""

    class Still(ParallelEnv):
        possible_agents = agents = tuple(range(len(actions)))

        def observation_space(self, agent):
            return VECTOR

        def action_space(self, agent):
            return actions[agent]

        def reset(self, seed=None, options=None):
            return dict.fromkeys(self.agents, np.ones(3)), {}

        def step(self, action):
            return self.reset()[0], *[dict.fromkeys(self.agents, 0)] * 3, {}

    return Still


VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (12, 12, 1), np.uint8)
MIXED = spaces.Dict(image=IMAGE, vector=VECTOR)
COUNTS = spaces.Tuple([spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
PARTS = spaces.Dict(dial=VECTOR, switch=spaces.MultiDiscrete([2, 3]))


class WithGoals(host(spaces.Dict(achieved_goal=VECTOR, desired_goal=VECTOR, observation=VECTOR), VECTOR)):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0 * achieved_goal.sum(-1)


class AnyMove(Nim):
    """For a device that computes nothing, and so keeps to no mask."""

    def step(self, action):
        super().step(action and int(np.clip(action, 1, self.left)))


def settings_of(case, folder):
    """With its dataset, if it has one: a few random steps, stored in `folder`."""
    env, settings = CASES[case]
    if "dataset" not in settings:
        return settings
    env = gymnasium.make(env) if isinstance(env, str) else env()
    return settings | {
        "dataset": random_dataset(Path(folder).absolute(), env.observation_space, env.action_space)
    }


DATA = {"dataset": "random"}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
REGULARIZED = {"critic_net_arch": [6, 4], "critic_layer_norm": True, "critic_dropout_rate": 0.1}
REGULARIZED |= {"weight_decay": 0.01, "adam_beta1": 0.5}
CASES = {
    "DQN": ("CartPole-v1", {"double_q": True, "dueling": True, "n_step": 3, "prioritized_replay": True}),
    "DQN on frames": (
        host(IMAGE, spaces.Discrete(3)),
        {"frame_stack": 2, "n_step": 2, "prioritized_replay": True, "clip_reward": True, "munchausen": True},
    ),
    "C51": (
        host(VECTOR, spaces.Discrete(3), mask=3),
        {"exploration_schedule": "exponential", "action_masks": "info", "raw_returns": False},
    ),
    "Rainbow": ("CartPole-v1", {"n_atoms": 5}),
    "PQN": (host(IMAGE, spaces.Discrete(3)), {"cnn_arch": [[16, 4, 4]], "n_envs": 2}),
    "SQL": ("MountainCar-v0", {"activation": "elu", "tau": 0.5, "scale_observations": True}),
    "DDPG": (
        "MountainCarContinuous-v0",
        {
            "activation": "silu",
            "action_noise_final": 0.0,
            "n_envs": 2,
            "noise_type": "ornstein-uhlenbeck",
            "noise_at_warmup": True,
        },
    ),
    "TD3": (
        lambda: gymnasium.wrappers.ClipReward(host(VECTOR, VECTOR)(), -1, 1),
        {"n_envs": 2, "train_freq": 3, "gradient_steps": 2, "noise_floor": False, **NORMALIZED},
    ),
    "SAC": ("Pendulum-v1", {"target_entropy": -2, "max_grad_norm": 1, "action_limit": None, **REGULARIZED}),
    "SAC with choices": (host(VECTOR, spaces.Discrete(3), mask=3), {}),
    "TQC": (
        "Pendulum-v1",
        {"n_quantiles": 4, "n_critics": 1, "critic_dropout_rate": 0.1, "target_dropout": True},
    ),
    "CrossQ": (
        "Pendulum-v1",
        {"activation": "tanh", "critic_net_arch": [6], "policy_delay": 2, "renorm_warmup_steps": 2},
    ),
    "TD7": (
        "Pendulum-v1",
        {"embedding_dim": 4, "target_update_interval": 2, "policy_checkpoints": True},
    ),
    "PG": ("Acrobot-v1", {"layer_norm": True, "normalize_rewards": False, "max_grad_norm": None}),
    "A2C": (
        host(MIXED, spaces.MultiDiscrete([2, 3]), mask=5),
        {
            "ent_coef": 0.01,
            "share_features_extractor": True,
            "optimizer": "rmsprop",
            "ortho_init": False,
            **NORMALIZED,
        },
    ),
    "PPO": (
        host(spaces.Dict(depth=spaces.Box(0, 5, (8, 8, 2)), vector=VECTOR), spaces.Box(-99, 99, (3,))),
        {
            "ent_coef": 0.01,
            "learning_rate_final": 0.0,
            "clip_range_final": 0.1,
            "clip_range_vf": 0.2,
            "target_kl": 0.01,
            "batch_size": 48,
            "partial_minibatch": True,
            "scale_actions": False,
            "train_mode": False,
            "exclusive": True,
            "float_images": True,
            "features_dim": 8,
            **NORMALIZED,
        },
    ),
    "PPOOffPolicy": (host(COUNTS, spaces.Discrete(2)), {"ent_coef": 0.01, "n_envs": 1}),
    "PPO with a memory": (
        host(VECTOR, PARTS, mask=5),
        {"recurrent": "lstm", "sequence_length": 2, "exploration_bonus": "rnd"},
    ),
    "A2C with a memory": ("CartPole-v1", {"recurrent": "gru"}),
    "A2C with named state": (Boxes, {"info_keys": ["paid"], "n_envs": 2}),
    "A2C with gSDE": ("Pendulum-v1", {"use_sde": True, "use_expln": True}),
    "SAC with goals": (WithGoals, {"her": True, "use_sde": True, "use_sde_at_warmup": True}),
    "PPO in a game": (
        AnyMove,
        {"opponent_pool": 2, "opponent_interval": 8, "eval_opponent": "tests.teams:perfect_nim"},
    ),
    "IPPO": (
        team(VECTOR, spaces.Discrete(2)),
        {"agent_groups": "separate", "team_reward": "all", "reported_return": "sum", "n_envs": 2},
    ),
    "MAPPO": (Shifts, {"recurrent": "gru", "sequence_length": 2, **NORMALIZED}),
    "VDN": (team(spaces.Discrete(3), spaces.Discrete(2)), {"n_envs": 2}),
    "QMIX": (
        Shifts,
        {"global_state": False, "recurrent": "gru", "sequence_length": 2, "burn_in": 1, "n_envs": 2},
    ),
    "BC": ("CartPole-v1", DATA),
    "IQL": ("Pendulum-v1", DATA),
    "CQL": ("Pendulum-v1", DATA | {"n_action_samples": 2}),
    "CQL with choices": ("CartPole-v1", DATA | {"bounded_penalty": False}),
}
