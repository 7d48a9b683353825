"""BenchMARL, on mpe2's own class, with no logger and no evaluation.

Its shared critic gives one value for all agents, where msrl's has a row for each. It draws each minibatch
anew, and has no setting to standardise advantages.
"""

from dataclasses import replace
from typing import Any

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments import PettingZooTask
from benchmarl.environments.pettingzoo.common import PettingZooClass
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from mpe2 import simple_spread_v4
from torchrl.envs import PettingZooWrapper

from benchmarks.speed.protocol import Job, serve


class Spread(PettingZooClass):
    """TorchRL looks for the task in pettingzoo, which has passed it on to mpe2."""

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int | None, device: Any) -> Any:
        how = {"categorical_actions": True, "return_state": True, "seed": seed, "device": device}
        return lambda: PettingZooWrapper(simple_spread_v4.parallel_env(), **how)


class Learner:
    def __init__(self, job: Job) -> None:
        s = job.settings
        torch.set_num_threads(job.options["threads"])
        config = replace(
            ExperimentConfig.get_from_yaml(),
            loggers=[],  # its default includes Weights & Biases
            create_json=False,
            evaluation=False,
            render=False,
            save_folder=job.folder,
            prefer_continuous_actions=False,
            max_n_frames=10**9,
            gamma=s["gamma"],
            lr=s["learning_rate"],
            clip_grad_val=s["max_grad_norm"],
            on_policy_n_envs_per_worker=s["n_envs"],
            on_policy_collected_frames_per_batch=job.unit,
            on_policy_n_minibatch_iters=s["n_epochs"],
            on_policy_minibatch_size=s["batch_size"],
        )
        algorithm = replace(
            MappoConfig.get_from_yaml(),
            clip_epsilon=s["clip_range"],
            entropy_coef=s["ent_coef"],
            critic_coef=s["vf_coef"],
            lmbda=s["gae_lambda"],
        )
        model = MlpConfig(
            num_cells=s["net_arch"], activation_class=torch.nn.Tanh, layer_class=torch.nn.Linear
        )
        task = Spread("SIMPLE_SPREAD", PettingZooTask.SIMPLE_SPREAD.get_from_yaml().config)
        self.unit, self.experiment = job.unit, Experiment(task, algorithm, model, job.seed, config, model)
        self.experiment.close = lambda: None  # its loop ends with that, and here it is to go on

    def run(self, steps: int) -> None:
        self.experiment.config.max_n_iters = self.experiment.n_iters_performed + steps // self.unit
        self.experiment._collection_loop()


if __name__ == "__main__":
    serve(Learner)
