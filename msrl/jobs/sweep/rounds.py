"""Takes a sweep through its rounds, on this machine's pool or on a cluster's."""

import os
import warnings
from collections import Counter
from functools import partial
from statistics import fmean
from typing import Any

from msrl.blocks.storage.disk import replace_content, writing
from msrl.errors import UsageError
from msrl.jobs.pool import Pool
from msrl.jobs.ray_pool import RayPool
from msrl.jobs.sweep.folder import SweepFolder
from msrl.jobs.sweep.halving import Job, label
from msrl.jobs.sweep.trial import run_trial

_RETRIES = 2  # of a run whose worker died; it goes on from its checkpoint
_DIED = f"Its worker died {_RETRIES + 1} times: out of memory, a crash in the environment, or a lost node."


class Rounds:
    def __init__(self, folder: SweepFolder, pool: Pool | RayPool, engine: str, device: str) -> None:
        self.folder, self.halving, self.pool = folder, folder.halving, pool
        self.placement = {"engine": engine, "device": device}
        self.obstacle: str | None = None  # to the whole sweep, such as a full disk
        self._deaths: Counter[Job] = Counter()
        self._warned: set[str] = set()

    def run(self) -> None:
        while due := self.halving.due():
            step, left = self.halving.plan.marks[due[0].length - 1], len({job.configuration for job in due})
            runs = f"{len(due)} run{'s' * (len(due) > 1)} of {left} configuration{'s' * (left > 1)}"
            print(f"To step {step:,}: {runs}", flush=True)
            self.pool.waiting |= {job: self._task(job) for job in due}
            self.pool.run(self._hear)
            if self.obstacle:
                raise UsageError(f"{self.obstacle} The sweep goes on with --resume.")

    def _task(self, job: Job) -> Any:
        plan = self.halving.plan
        agent = {
            "seed": job.seed,
            "exp_name": str(self.folder.run_path(job.configuration, job.seed)),
            "cfg": plan.configurations[job.configuration]["settings"],
        }
        task = {
            "algorithm": plan.algorithm,
            "environment": plan.environment,
            "agent": agent | self.placement,
            "marks": plan.marks[: job.length],
            "all_marks": plan.marks,
            "plan_file": str(self.folder.plan_file),
            "sweep_id": self.folder.id,
            "cwd": os.getcwd(),
        }
        return partial(run_trial, task)

    def _hear(self, job: Job, kind: str, content: Any) -> None:
        if kind == "warning":
            self._warn(content)
        elif kind == "result":
            self._record(job, content)
        elif kind == "exception":
            self._record(job, {"error": content.splitlines()[-1], "traceback": content})
        elif self._deaths[job] == _RETRIES:
            self._record(job, {"error": f"{_DIED} {content.splitlines()[0]}"})
        elif not self.obstacle:
            self._deaths[job] += 1
            self.pool.waiting[job] = self._task(job)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=1)

    def _record(self, job: Job, outcome: dict[str, Any]) -> None:
        halving, (index, seed, _) = self.halving, job
        for text in outcome.get("warnings", ()):
            self._warn(text)
        if "obstacle" in outcome:
            self.obstacle = outcome["obstacle"]
            self.pool.waiting.clear()
            return
        if "returns" in outcome:
            returns = halving.returns[index, seed] = outcome["returns"]
            said = f"{returns[-1] if halving.plan.score == 'last' else fmean(returns):,.2f}"
        else:
            said = f"failed. {self._fail(job, outcome)}"
        self.folder.save_scores()
        print(
            f"  {label(index, halving.plan.configurations[index]['varied'])}, seed {seed}: {said}", flush=True
        )

    def _fail(self, job: Job, outcome: dict[str, Any]) -> str:
        """One failed seed fails its configuration, so the others need not run."""
        why: str = outcome["error"]
        if "traceback" in outcome:
            file = self.folder.run_path(job.configuration) / f"seed-{job.seed}-error.txt"
            with writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
            replace_content(file, outcome["traceback"])
            why += f" (see {file})"
        self.halving.failures.setdefault(job.configuration, f"Seed {job.seed}: {why}")
        for other in [other for other in self.pool.waiting if other.configuration == job.configuration]:
            del self.pool.waiting[other]
        return why
