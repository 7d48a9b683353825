"""PufferLib's own trainer, on a native environment of its kind that steps all CartPoles at once in NumPy."""

import os
import tempfile
from itertools import pairwise
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from benchmarks.speed.protocol import Job, serve

os.chdir(tempfile.gettempdir())  # importing it leaves a link in the working folder
import pufferlib  # noqa: E402
from pufferlib import pufferl  # noqa: E402


class CartPoles(pufferlib.PufferEnv):
    def __init__(self, env_id: str, count: int) -> None:
        self.vector = gymnasium.make_vec(env_id, count, vectorization_mode="vector_entry_point")
        self.single_observation_space = self.vector.single_observation_space
        self.single_action_space, self.num_agents = self.vector.single_action_space, count
        super().__init__()

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, list[Any]]:
        self.observations[:] = self.vector.reset(seed=seed)[0]
        return self.observations, []

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        results = self.observations, self.rewards, self.terminals, self.truncations
        for own, found in zip(results, self.vector.step(actions), strict=False):
            own[:] = found
        return *results, []


def network(*widths: int) -> nn.Sequential:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class ActorCritic(nn.Module):
    def __init__(self, env: CartPoles, hidden: list[int]) -> None:
        super().__init__()
        (inputs,), actions = env.single_observation_space.shape, int(env.single_action_space.n)
        self.actor, self.critic = network(inputs, *hidden, actions), network(inputs, *hidden, 1)

    def forward(self, observations: torch.Tensor, state: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
        return self.actor(observations), self.critic(observations)

    forward_eval = forward


class Quiet(pufferl.PuffeRL):
    def print_dashboard(self, *_: Any, **__: Any) -> None:
        """The other sides draw none either."""


class Learner:
    def __init__(self, job: Job) -> None:
        s, self.unit = job.settings, job.unit
        config = {
            "env": job.env,
            "seed": job.seed,
            "data_dir": job.folder,
            "device": "cpu",
            "precision": "float32",
            "optimizer": "adam",
            "total_timesteps": 10**9,
            "checkpoint_interval": 10**9,
            "batch_size": s["n_envs"] * s["n_steps"],
            "bptt_horizon": s["n_steps"],
            "minibatch_size": s["batch_size"],
            "max_minibatch_size": s["batch_size"],
            "update_epochs": s["n_epochs"],
            "clip_coef": s["clip_range"],
            "vf_clip_coef": s["clip_range"],
            "adam_beta1": 0.9,
            "adam_beta2": 0.999,
            "adam_eps": 1e-5,
            "vtrace_rho_clip": 1.0,
            "vtrace_c_clip": 1.0,
            "prio_alpha": 0.0,
            "prio_beta0": 1.0,
        }
        config |= dict.fromkeys(
            ("torch_deterministic", "cpu_offload", "use_rnn", "anneal_lr", "compile"), False
        )
        config |= {key: s[key] for key in ("learning_rate", "gamma", "gae_lambda", "ent_coef", "vf_coef")}
        env = CartPoles(job.env, s["n_envs"])
        self.trainer = Quiet(
            config | {"max_grad_norm": s["max_grad_norm"]}, env, ActorCritic(env, s["net_arch"])
        )

    def run(self, steps: int) -> None:
        for _ in range(steps // self.unit):
            self.trainer.evaluate()
            self.trainer.train()


if __name__ == "__main__":
    serve(Learner)
