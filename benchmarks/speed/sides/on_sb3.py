"""Stable-Baselines3. It always steps Gymnasium's environments."""

from typing import Any

import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

from benchmarks.speed.protocol import Job, serve

ACTIVATIONS = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}
NEVER_DONE = ("double_q", "normalize_observations", "normalize_rewards")
# By default `make_vec_env` prepares to render, and LunarLander then simulates every particle of exhaust.
UNRENDERED = {"render_mode": None}
PLAIN_GAME = {"terminal_on_life_loss": False, "clip_reward": False}


class Learner:
    def __init__(self, job: Job) -> None:
        torch.set_num_threads(job.options["threads"])
        # With the fused Adam below, these are PyTorch's switches for speed that leave the work as it is.
        torch.set_flush_denormal(True)
        torch.distributions.Distribution.set_default_validate_args(False)

        settings = dict(job.settings)
        settings.pop("env_backend", None)
        settings.pop("eval_episodes", None)
        for name in NEVER_DONE:
            if settings.pop(name, False):
                raise ValueError(f"This side cannot do {name}.")
        policy = {
            "net_arch": settings.pop("net_arch"),  # PPO and SAC give each network layers of its own
            "activation_fn": ACTIVATIONS[settings.pop("activation")],
            "optimizer_kwargs": {"fused": True},
        }
        if is_game := "NoFrameskip" in job.env:
            if policy["net_arch"] != [512] or not settings.pop(
                "share_features_extractor", job.algorithm == "DQN"
            ):
                raise ValueError(
                    "This side's CNN ends in a layer of 512, and an actor and a critic share it."
                )
            policy["net_arch"] = []
            kind = SubprocVecEnv if job.options.get("subprocesses") else None
            games = make_atari_env(
                f"ale_py:{job.env}",
                settings.pop("n_envs"),
                job.seed,
                wrapper_kwargs=PLAIN_GAME,
                vec_env_cls=kind,
            )
            envs = VecFrameStack(games, 4)
        else:
            envs = make_vec_env(job.env, settings.pop("n_envs"), seed=job.seed, env_kwargs=UNRENDERED)
        algorithm = getattr(stable_baselines3, job.algorithm)
        name = "CnnPolicy" if is_game else "MlpPolicy"
        if settings.pop("recurrent", None):  # as in msrl, the actor and the critic have an LSTM each
            algorithm, name = sb3_contrib.RecurrentPPO, "MlpLstmPolicy"
            policy["lstm_hidden_size"] = settings.pop("lstm_hidden_size")
            del settings["sequence_length"]
        self.job = job
        self.model = algorithm(
            name,
            envs,
            policy_kwargs=policy,
            seed=job.seed,
            device="cpu",
            **settings,
        )

    def run(self, steps: int) -> None:
        self.model.learn(steps, reset_num_timesteps=False)

    def solve(self, target: float, every: int, limit: int) -> dict[str, Any]:
        episodes = self.job.settings["eval_episodes"]  # side by side is fastest
        evaluation = EvalCallback(
            make_vec_env(self.job.env, episodes, seed=self.job.seed + 1000, env_kwargs=UNRENDERED),
            StopTrainingOnRewardThreshold(target),
            n_eval_episodes=episodes,
            eval_freq=every,
        )
        self.model.learn(limit, evaluation)
        return {"solved": evaluation.best_mean_reward >= target, "steps": self.model.num_timesteps}


if __name__ == "__main__":
    serve(Learner)
