"""One run of `msrl train --seeds`, as a task of the pool."""

import time
from typing import Any

from msrl.callbacks.callback import Callback, CallbackParam
from msrl.callbacks.loss import DivergedError
from msrl.errors import MsrlError
from msrl.jobs.pool import tell
from msrl.jobs.training import Job

_REPORT_SECONDS = 0.2


class _Report(Callback):
    def __init__(self, agent: Any) -> None:
        self.agent, self.due = agent, 0.0

    def episode_end(self, params: CallbackParam) -> None:
        if (now := time.monotonic()) >= self.due:
            self.due = now + _REPORT_SECONDS
            tell("steps", self.agent.steps)


def train_seed(job: Job) -> tuple[str, Any]:
    """Returns "done" and a report, or "diverged" or "error" and why. It tells "begun", and then "steps"."""
    try:
        job = job.continued()
        with job.agent() as agent:
            goal = agent.settings.total_steps if job.plan.steps is None else job.plan.steps
            tell("begun", (job.beginning(agent), agent.steps, goal))
            result = job.train(agent, [_Report(agent)], progress=False)
            is_scored = result.eval_steps == result.steps
            score = result.eval_return if is_scored else float(agent.trainer.evaluate())
        return "done", job.report(agent, result) | {"final_return": score}
    except MsrlError as error:
        return "diverged" if isinstance(error, DivergedError) else "error", str(error)
