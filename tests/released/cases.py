"""The stored runs, and how each is measured. It uses only what the release has, which runs it too."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from mindspore import ops

import msrl
from msrl.algorithms.dqn import DQNLearner, DQNTrainer
from msrl.blocks.state import named_state, variable

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUIET = {"eval_every": 0, "progress": False}


class Signs(gymnasium.Env):
    """Pays for naming the side of the screen that is lit. With `nested`, a number tells it too."""

    action_space = Discrete(2)

    def __init__(self, nested):
        screen = Box(0, 255, (8, 8, 1), np.uint8)
        self.nested = nested
        self.observation_space = Dict({"screen": screen, "sign": Discrete(2)}) if nested else screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 7
        return self._show(), {}

    def step(self, action):
        reward, self.left = float(action == self.side), self.left - 1
        return self._show(), reward, False, not self.left, {}

    def _show(self):
        self.side, screen = int(self.np_random.integers(2)), np.zeros((8, 8, 1), np.uint8)
        screen[:, 4 * self.side : 4 * self.side + 4] = 200
        return {"screen": screen, "sign": self.side} if self.nested else screen


class Shelves(gymnasium.Env):
    """It has all that later releases read in another way: a mask, a float image, and wrappers with state."""

    observation_space = Box(0, 1, (16, 16))

    def __init__(self, action_space):
        self.action_space = action_space

    @classmethod
    def wrapped(cls, action_space):
        shaped = gymnasium.wrappers.TransformReward(cls(action_space), lambda reward: 3 * reward)
        return gymnasium.wrappers.NormalizeObservation(gymnasium.wrappers.TimeLimit(shaped, 5))

    def action_masks(self):
        return [1, 0, 0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random((16, 16), np.float32), {}

    def step(self, action):
        return self.np_random.random((16, 16), np.float32), float(np.sum(action)) / 10, False, False, {}


class CountingLearner(DQNLearner):
    """A user's learner: it has state of its own, and returns a tuple."""

    def __init__(self, policy, setup):
        super().__init__(policy, setup)
        self.mean_loss = variable(0.0)

    def construct(self, batch, now):
        values = self.learn(batch, now)
        ops.assign(self.mean_loss, 0.9 * self.mean_loss + 0.1 * values["loss"])
        return self.mean_loss * 1.0, values["errors"] * 2.0


class CountingTrainer(DQNTrainer):
    learner_class = CountingLearner


@dataclass
class Case:
    """A run is stored at `stored` steps, and measured again at `later`, a few hundred updates on."""

    algorithm: str
    env: Any
    settings: dict[str, Any]
    stored: int = 256
    later: int = 640
    fork: dict[str, Any] | None = None  # the run is a fork with these settings, from half of `stored`

    def agent_class(self):
        if self.algorithm == "Counting":
            return msrl.register_algorithm("Counting", CountingTrainer)
        return msrl.supported_algo[self.algorithm]

    def new(self, folder):
        cfg = {"net_arch": [8], "eval_episodes": 2, "total_steps": self.later, **self.settings}
        return self.agent_class()(env=self.env, seed=3, exp_name=folder, cfg=cfg, recipe=False)

    def load(self, folder, **more):
        self.agent_class()
        return msrl.load(folder, env=None if isinstance(self.env, str) else self.env, **more)


REPLAY = {"buffer_size": 200, "batch_size": 16, "learning_starts": 64, "learning_rate_final": 2e-4}
Q = REPLAY | {"target_update_interval": 50, "exploration_fraction": 0.8, "gamma": 0.95}
ROLLOUT = {"n_envs": 2, "n_steps": 8, "ent_coef": 0.01, "gamma": 0.95}
EPOCHS = ROLLOUT | {"n_steps": 16, "n_epochs": 3, "batch_size": 8, "clip_range_final": 0.1}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
TINY = {"net_arch": [2]}
FIRST = {
    "dqn-prioritized": Case("DQN", "CartPole-v1", Q | {"prioritized_replay": True, "n_step": 3, "tau": 0.5}),
    "c51": Case("C51", "CartPole-v1", Q | {"n_atoms": 11, "v_min": 0, "v_max": 20, "dueling": True}),
    "sql": Case("SQL", "CartPole-v1", Q | {"alpha": 0.3, "exploration_schedule": "exponential"}),
    "ddpg": Case("DDPG", "Pendulum-v1", REPLAY | {"action_noise_final": 0.02, "max_grad_norm": 2}),
    "td3": Case("TD3", "Pendulum-v1", REPLAY | {"target_noise_clip": 0.3, "n_envs": 2}),
    "sac": Case("SAC", "Pendulum-v1", REPLAY | {"target_entropy": -0.5, "clip_reward": True}),
    "pg": Case("PG", "CartPole-v1", ROLLOUT, later=4096),
    "a2c": Case("A2C", "CartPole-v1", ROLLOUT | {"gae_lambda": 0.9, "ent_coef": 0}, later=4096),
    "ppo-normalized": Case("PPO", "Pendulum-v1", EPOCHS | NORMALIZED, later=1024),
    "ppo-off-policy": Case("PPOOffPolicy", "CartPole-v1", REPLAY | {"n_envs": 1, "n_step": 4}),
    "dqn-images": Case("DQN", lambda: Signs(False), Q | {"frame_stack": 2, "buffer_size": 80}, 128, 256),
    "ppo-dict": Case("PPO", lambda: Signs(True), EPOCHS, 64, 256),
    "ppo-wrapped": Case("PPO", lambda: Shelves.wrapped(Discrete(3)), EPOCHS | NORMALIZED | TINY, 64, 128),
    "a2c-wide-bounds": Case("A2C", lambda: Shelves.wrapped(Box(-50, 50)), ROLLOUT | TINY, 64, 128),
    "a2c-changed-spec": Case(
        "A2C", gymnasium.make("CartPole-v1", max_episode_steps=9).spec, ROLLOUT, 64, 128
    ),
    "own-learner": Case("Counting", "CartPole-v1", Q | {"prioritized_replay": True}),
}
DATASET = "swings-v0"  # in the release's datasets/, which MINARI_DATASETS_PATH must name
OFFLINE = {"dataset": DATASET, "batch_size": 16}
SECOND = {
    "ppo-lstm": Case("PPO", "examples.tasks:Cue", EPOCHS | {"recurrent": "lstm", "lstm_hidden_size": 4}),
    "a2c-gru": Case("A2C", "Pendulum-v1", ROLLOUT | NORMALIZED | {"recurrent": "gru", "lstm_hidden_size": 4}),
    "dqn-goals": Case("DQN", "examples.tasks:BitFlip", Q | {"her": True, "env_kwargs": {"bits": 4}}),
    "sac-sde": Case("SAC", "Pendulum-v1", REPLAY | {"use_sde": True, "sde_sample_freq": 8}),
    "ppo-sde": Case("PPO", "Pendulum-v1", EPOCHS | {"use_sde": True, "log_std_init": -1}),
    "td3-drifting": Case("TD3", "Pendulum-v1", REPLAY | NORMALIZED | {"noise_type": "ornstein-uhlenbeck"}),
    "ppo-mixed": Case("PPO", "examples.tasks:Gearbox", EPOCHS),
    "iql": Case("IQL", "Pendulum-v1", OFFLINE),
    "sac-prefilled": Case("SAC", "Pendulum-v1", REPLAY | OFFLINE),
    "ppo-shared-cnn": Case("PPO", lambda: Signs(False), EPOCHS | {"share_features_extractor": True}, 64, 256),
    "dqn-fork": Case("DQN", "CartPole-v1", Q, fork={"gamma": 0.9, "n_envs": 2}),
}
#: The folder in FIXTURES of each release, with its runs.
RELEASES = {"format-1": FIRST, "format-1-075a0fc": SECOND}
TWO_WORKERS = ["DQN", "CartPole-v1", "--no-recipe", "--set", "net_arch=[8]", "--set", "buffer_size=200"]
TWO_WORKERS += ["--set", "learning_starts=64", "--set", "batch_size=16", "--eval-every", "0"]
SWEEP = ["sweep", "A2C", "CartPole-v1", "--space", "space.yaml", "--seeds", "1", "--rounds", "2"]
SWEEP += ["--no-recipe", "--jobs", "1", "--out", "sweep"]
SPACE = "learning_rate: [0, 0.01]\nnet_arch: [8]\nn_envs: 2\nn_steps: 8\ntotal_steps: 1024\n"


def behaviour(player):
    """The policy's outputs, for observations that are the same each time."""
    space = player.observation_spec.space
    space.seed(0)
    mask = np.ones(size) if (size := player.observation_spec.mask_size) else None
    batch = np.clip([player.encode(space.sample(), mask) for _ in range(4)], -3, 255)
    more = (
        {"state": np.full((4, size), 0.5, np.float32)} if (size := getattr(player, "state_size", 0)) else {}
    )
    outputs = player.outputs_for(batch.astype(player.observation_spec.dtype), **more)
    return {name: value.ravel().tolist() for name, value in outputs.items()}


def weights(player):
    """Of each of the policy's tensors, at most 32 evenly spaced elements."""
    arrays = {key: parameter.asnumpy().ravel() for key, parameter in named_state(player.policy).items()}
    return {key: array[:: -(-array.size // 32)].tolist() for key, array in arrays.items()}
