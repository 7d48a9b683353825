"""Successive halving on Ray Tune: a Searcher hands out the runs that are due, and workers are used again."""

import json
import os
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import ray
from ray import tune

from msrl.blocks.storage.disk import replace_text, writing
from msrl.cli.sweep.cluster import Resources
from msrl.cli.sweep.folder import SweepFolder
from msrl.cli.sweep.halving import Job
from msrl.cli.sweep.report import label
from msrl.cli.sweep.trial import run_trial
from msrl.errors import MsrlError, UsageError

_RETRIES = 2  # of a run whose worker died; it goes on from its checkpoint
_RUNS_A_WORKER = 12  # MindSpore keeps what it has compiled, tens of MB a run, until its process ends
_DIED = f"Its worker died {_RETRIES + 1} times: out of memory, a crash in the environment, or a lost node."


class _Run(tune.Trainable):
    """Tasks and outcomes travel as JSON text, since Tune flattens and merges the mappings that it sees."""

    def step(self) -> dict[str, Any]:
        return {"outcome": json.dumps(run_trial(json.loads(self.config["task"]))), "done": True}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True  # a worker keeps MindSpore imported for the next run


class _Rounds(tune.search.Searcher):
    def __init__(self, folder: SweepFolder, resources: Resources, engine: str) -> None:
        super().__init__()
        self.folder, self.halving, self.resources, self.engine = folder, folder.halving, resources, engine
        self.allowance = 0  # the runs that may yet go to the present workers
        self.obstacle: str | None = None
        self._given: dict[str, Job] = {}
        self._due = self.halving.due()
        self._round = 0
        self._warned: set[str] = set()

    def set_search_properties(self, *_: Any, **__: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        waiting = (job for job in self._due if job not in self._given.values())
        job = None if self.obstacle or not self.allowance else next(waiting, None)
        if job is None:
            return None if self._given else self.FINISHED
        plan = self.halving.plan
        if job.length != self._round:
            self._round = job.length
            left = len({each.configuration for each in self._due})
            print(
                f"To step {plan.marks[job.length - 1]:,}: {len(self._due)} run{'s' * (len(self._due) > 1)} "
                f"of {left} configuration{'s' * (left > 1)}",
                flush=True,
            )
        self._given[trial_id] = job
        self.allowance -= 1
        agent = {
            "seed": job.seed,
            "exp_name": str(self.folder.run_path(job.configuration, job.seed)),
            "cfg": plan.configurations[job.configuration]["settings"],
            "engine": self.engine,
            "device": self.resources.device,
        }
        task = {
            "algorithm": plan.algorithm,
            "environment": plan.environment,
            "agent": agent,
            "marks": plan.marks[: job.length],
            "all_marks": plan.marks,
            "threads": self.resources.cores,
            "plan_file": str(self.folder.plan_file),
            "sweep_id": self.folder.id,
            "cwd": os.getcwd(),
        }
        return {"task": json.dumps(task)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        job = self._given.pop(trial_id, None)
        if job is None:
            return
        try:
            self._record(job, {"error": _DIED} if error else json.loads(result["outcome"]))
        except MsrlError as problem:  # Tune would wrap it in a traceback of its own
            self.obstacle = str(problem)
        self._due = self.halving.due()
        if self._due and self._due[0].length != self._round:
            self.allowance = 0  # Tune would run the whole next round on the one worker that it has kept

    def _record(self, job: Job, outcome: dict[str, Any]) -> None:
        halving, (index, seed, _) = self.halving, job
        for text in outcome.get("warnings", ()):
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(text, stacklevel=1)
        if "obstacle" in outcome:
            raise UsageError(outcome["obstacle"])
        if "returns" in outcome:
            returns = halving.returns[index, seed] = outcome["returns"]
            said = f"{returns[-1] if halving.plan.score == 'last' else fmean(returns):,.2f}"
        else:
            said = outcome["error"]
            if "traceback" in outcome:
                file = self.folder.run_path(index) / f"seed-{seed}-error.txt"
                with writing(file):
                    file.parent.mkdir(parents=True, exist_ok=True)
                replace_text(file, outcome["traceback"])
                said += f" (see {file})"
            halving.failures.setdefault(index, f"Seed {seed}: {said}")
            said = f"failed. {said}"
        self.folder.save_scores()
        print(
            f"  {label(index, halving.plan.configurations[index]['varied'])}, seed {seed}: {said}", flush=True
        )


def tune_sweep(folder: SweepFolder, resources: Resources, engine: str, scratch: Path) -> None:
    """Run all that is due. Ray must be connected."""
    needs = resources.of_a_run
    slots = _slots(needs)
    if not slots:
        listed = " and ".join(f"{amount} {name}" for name, amount in needs.items())
        if resources.address is None:
            raise UsageError(f"A run needs {listed}, which Ray does not find on this machine.")
        warnings.warn(f"No node has {listed} for a run. Waiting for one to join.", stacklevel=2)
    # With a run waiting behind each one that trains, Tune keeps its worker. A cluster sees a longer
    # queue, so that its autoscaler can answer.
    queue = 2 * slots if resources.address is None else resources.jobs or max(2 * slots, 200)
    searcher = _Rounds(folder, resources, engine)
    while folder.halving.due():
        searcher.allowance = _RUNS_A_WORKER * max(min(_slots(needs), queue), 1)
        tune.run(
            _Run,
            search_alg=tune.search.ConcurrencyLimiter(searcher, queue),
            num_samples=-1,
            resources_per_trial=tune.PlacementGroupFactory([needs]),
            reuse_actors=True,
            max_failures=_RETRIES,
            raise_on_failed_trial=False,
            storage_path=str(scratch / "tune"),
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
        if searcher.obstacle:
            raise UsageError(f"{searcher.obstacle} The sweep goes on with --resume.")


def _slots(needs: dict[str, float]) -> int:
    """How many runs fit at once."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min(node.get(name, 0) // amount for name, amount in needs.items())) for node in nodes)
