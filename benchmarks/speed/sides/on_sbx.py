"""SBX: Stable-Baselines3's loop, with updates in JAX. It always steps Gymnasium's environments."""

import jax
import sbx
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.speed.protocol import Job, serve


class Learner:
    def __init__(self, job: Job) -> None:
        settings = dict(job.settings)
        del settings["env_backend"]
        if settings.pop("activation") != "relu":
            raise ValueError("This side has ReLU alone.")
        widths = {"pi": settings.pop("net_arch"), "qf": settings.pop("critic_net_arch")}
        policy = {"net_arch": widths} | {
            name: settings.pop(name) for name in settings.keys() & {"n_quantiles"}
        }
        envs = make_vec_env(job.env, settings.pop("n_envs"), seed=job.seed, env_kwargs={"render_mode": None})
        self.model = getattr(sbx, job.algorithm)(
            "MlpPolicy", envs, policy_kwargs=policy, seed=job.seed, **settings
        )

    def run(self, steps: int) -> None:
        self.model.learn(steps, reset_num_timesteps=False)
        jax.block_until_ready(self.model.policy.actor_state)


if __name__ == "__main__":
    serve(Learner)
