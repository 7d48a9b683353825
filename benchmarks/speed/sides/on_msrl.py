"""msrl, through Agent.train with its usual callbacks and logs."""

from pathlib import Path
from typing import Any

import mindspore  # noqa: F401  # imported before the clock starts, as every side's framework is

import msrl
from benchmarks.speed.protocol import Job, serve
from msrl.algorithms import trainer_class

LONGER_THAN_ANY_RUN = 10**8


class Learner:
    def __init__(self, job: Job) -> None:
        if job.options.get("recipe"):
            cfg = {"eval_episodes": job.settings["eval_episodes"]}
        else:
            # Every setting is given, so that the environment's recipe cannot change the work.
            defaults = trainer_class(job.algorithm).Settings().model_dump()
            cfg = {**defaults, "total_steps": LONGER_THAN_ANY_RUN, **job.settings}
        self.steps = 0
        self.agent = getattr(msrl, f"{job.algorithm}Agent")(
            env_id=job.env,
            seed=job.seed,
            exp_name=str(Path(job.folder, "run")),
            cfg=cfg,
            engine=job.options["engine"],
        )

    def run(self, steps: int) -> None:
        self.steps += steps
        self.agent.train(step=self.steps)

    def solve(self, target: float, every: int, limit: int) -> dict[str, Any]:
        self.agent.train(step=limit, target_return=target, eval_every=every)
        return {"solved": self.agent.steps < limit, "steps": self.agent.steps}


if __name__ == "__main__":
    serve(Learner)
