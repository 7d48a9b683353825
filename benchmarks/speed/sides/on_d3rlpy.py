"""d3rlpy, on a dataset of random numbers."""

import d3rlpy
import numpy as np
import torch

from benchmarks.speed.protocol import Job, serve
from benchmarks.speed.workloads import RANDOM_STEPS


class Learner:
    def __init__(self, job: Job) -> None:
        torch.set_num_threads(job.options["threads"])
        torch.set_flush_denormal(True)
        torch.distributions.Distribution.set_default_validate_args(False)
        episodes, length, observation, action = RANDOM_STEPS.values()
        s, rng, rows = job.settings, np.random.default_rng(0), episodes * length
        self.dataset = d3rlpy.dataset.MDPDataset(
            *(rng.uniform(-1, 1, (rows, width)).astype(np.float32) for width in (observation, action, 1)),
            terminals=np.zeros(rows),
            timeouts=np.arange(1, rows + 1) % length == 0,
        )
        encoder = d3rlpy.models.VectorEncoderFactory(s["net_arch"], s["activation"])
        self.algorithm = d3rlpy.algos.IQLConfig(
            **{f"{part}_encoder_factory": encoder for part in ("actor", "critic", "value")},
            **{f"{part}_learning_rate": s["learning_rate"] for part in ("actor", "critic")},
            **{
                name: s[name]
                for name in ("gamma", "batch_size", "tau", "expectile", "weight_temp", "max_weight")
            },
        ).create(device="cpu:0")

    def run(self, steps: int) -> None:
        quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
        self.algorithm.fit(self.dataset, steps, steps, **quiet)


if __name__ == "__main__":
    serve(Learner)
