"""rejax, with gymnax's compiled environments.

Where it cannot do exactly the work as defined, it does its own nearest thing. It clips each element of a
gradient, which is cheaper than clipping the norm. Its DQN loss is squared, not Huber. Its PPO also clips
the value. It samples a batch without replacement, at a cost that grows with the buffer.
"""

from typing import Any

import jax
import rejax

from benchmarks.speed.protocol import Job, serve


def off_policy(job: Job) -> dict[str, Any]:
    settings = job.settings
    if settings["train_freq"] != 1:
        raise ValueError("rejax learns after every step.")
    return {
        "buffer_size": job.options["buffer_size"],
        "fill_buffer": settings["learning_starts"],
        "batch_size": settings["batch_size"],
        "num_epochs": settings["gradient_steps"],
        "target_update_freq": settings.get("target_update_interval", 1),
        "polyak": 1 - settings["tau"],
        "agent_kwargs": {"activation": settings["activation"]},  # swish unless told
    }


def dqn(job: Job) -> dict[str, Any]:
    settings = job.settings
    if settings["net_arch"] != [64, 64]:
        raise ValueError("rejax's DQN is always 64x64.")
    return {
        **off_policy(job),
        "ddqn": settings["double_q"],  # on unless told
        "eps_start": settings["exploration_initial_eps"],
        "eps_end": settings["exploration_final_eps"],
        "max_grad_norm": settings["max_grad_norm"],
    }


def sac(job: Job) -> dict[str, Any]:
    # Beside agent_kwargs, not in it as for PPO: there it would be ignored without a word.
    return {**off_policy(job), "hidden_layer_sizes": job.settings["net_arch"]}


def ppo(job: Job) -> dict[str, Any]:
    settings = job.settings
    if not settings["normalize_advantage"]:
        raise ValueError("rejax always normalises advantages.")
    alike = (
        "gae_lambda",
        "ent_coef",
        "vf_coef",
        "max_grad_norm",
        "normalize_observations",
        "normalize_rewards",
    )
    return {
        "num_steps": settings["n_steps"],
        "num_epochs": settings["n_epochs"],
        "num_minibatches": settings["n_envs"] * settings["n_steps"] // settings["batch_size"],
        "clip_eps": settings["clip_range"],
        "agent_kwargs": {"activation": settings["activation"], "hidden_layer_sizes": settings["net_arch"]},
        **{name: settings[name] for name in alike},
    }


class Learner:
    def __init__(self, job: Job) -> None:
        algorithm = getattr(rejax, job.algorithm).create(
            env=job.env,
            num_envs=job.settings["n_envs"],
            total_timesteps=job.unit,
            eval_freq=job.unit,
            skip_initial_evaluation=True,
            learning_rate=job.settings["learning_rate"],
            gamma=job.settings["gamma"],
            **{"DQN": dqn, "SAC": sac, "PPO": ppo}[job.algorithm](job),
        )
        algorithm = algorithm.replace(eval_callback=lambda *_: None)  # else 128 episodes in every call
        self.unit = job.unit
        start, key = algorithm.init_state, jax.random.PRNGKey(job.seed)

        def train(state: Any) -> Any:
            return algorithm.train(train_state=state)[0]

        if seeds := job.options.get("seeds"):
            start, train, key = jax.vmap(start), jax.vmap(train), jax.random.split(key, seeds)
        self.state = jax.jit(start)(key)
        self.train = jax.jit(train).lower(self.state).compile()

    def run(self, steps: int) -> None:
        for _ in range(steps // self.unit):
            self.state = self.train(self.state)
        jax.block_until_ready(self.state)


if __name__ == "__main__":
    serve(Learner)
