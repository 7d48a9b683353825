"""`msrl train --seeds`: a run for each seed, as many at once as there are cores. No MindSpore here."""

import contextlib
import dataclasses
import os
import re
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from msrl.cli.comparison import mean_and_interval
from msrl.cli.output import only_json, print_json
from msrl.cli.seed_display import Display
from msrl.config.names import shell_path
from msrl.engine.threads import available_cores, thread_count
from msrl.errors import MsrlError, UsageError
from msrl.jobs.pool import Pool, sigterm_as_exit
from msrl.jobs.seed import train_seed
from msrl.jobs.training import Job

_MOST_SEEDS = 10_000


def parse_seeds(text: str) -> list[int]:
    """Numbers and ranges, with commas between them. A range includes its end."""
    seeds: list[int] = []
    for part in text.split(","):
        if not (found := re.fullmatch(r"\s*([0-9]{1,18})\s*(?:[-–]\s*([0-9]{1,18})\s*)?", part)):
            raise UsageError(f"--seeds takes numbers and ranges, such as 0-15 or 1,3,5-7, unlike {text!r}.")
        first, last = int(found[1]), int(found[2] or found[1])
        if not 0 <= last - first < _MOST_SEEDS - len(seeds):
            raise UsageError(
                f"--seeds {part.strip()} must count up, to at most {_MOST_SEEDS:,} seeds in all."
            )
        seeds += range(first, last + 1)
    if text.strip().isdecimal():
        raise UsageError(
            f"--seeds {seeds[0]} could be a count or a seed. Write --seeds 0-{max(seeds[0] - 1, 0)}, "
            f"or --seed {seeds[0]}."
        )
    return list(dict.fromkeys(seeds))


class _Runs:
    """`reports` and `failures` are by seed. After an error that another seed would meet too, none starts."""

    def __init__(self, jobs: list[Job], pool: Pool) -> None:
        self.pool, self.display = pool, Display(len(jobs))
        self.reports: dict[int, dict[str, Any]] = {}
        self.failures: dict[int, str] = {}
        pool.waiting |= {job.seed: partial(train_seed, job) for job in jobs}

    def run(self) -> None:
        with self.display.bar or contextlib.nullcontext():
            self.pool.run(self._hear, self.display.refresh)

    def _hear(self, seed: int, kind: str, content: Any) -> None:
        display = self.display
        kind, content = content if kind == "result" else (kind, content)
        if kind == "begun":
            display.begun(seed, *content)
        elif kind == "steps":
            display.steps[seed] = content
        elif kind == "warning":
            if display.is_new(content):
                warnings.warn(content, stacklevel=1)
        elif kind == "done":
            self.reports[seed], score = content, content["final_return"]
            display.end(seed)
            display.say(f"seed {seed}: return {score:,.2f} after {content['steps']:,} steps")
        else:
            self.failures[seed] = content
            display.end(seed)
            if kind != "diverged":
                self.pool.waiting.clear()


def _jobs_for(job: Job, seeds: list[int]) -> list[Job]:
    if job.seed is not None:
        raise UsageError("Give either --seed or --seeds.")
    if "MS_WORKER_NUM" in os.environ:
        raise UsageError("--seeds starts its own processes, so it cannot run under msrun.")
    if job.out is not None and Path(job.out, "run.json").expanduser().exists():
        raise UsageError(f"{job.out} is a run. With --seeds, --out is the folder that holds the runs.")
    jobs = [
        dataclasses.replace(job, seed=n, out=job.out and str(Path(job.out, f"seed{n}").expanduser()))
        for n in seeds
    ]
    for each in jobs if job.out and not (job.resume or job.overwrite) else ():
        if each.begun():
            raise UsageError(f"{each.out} holds a run. Go on with --resume, or replace it with --overwrite.")
    return jobs


def train_seeds(job: Job, seeds: str, at_once: int | None, json: bool) -> None:
    jobs = _jobs_for(job, parse_seeds(seeds))
    if at_once == 0:
        raise UsageError("--jobs must be at least 1.")
    threads = thread_count(sharers=available_cores())  # 1, unless MSRL_THREADS says otherwise
    # Runs would share the one card, or the one simulator.
    take_turns = job.placement[1] != "CPU" or any(layer.get("exclusive") for layer in job.layers)
    at_once = min(at_once or (1 if take_turns else max(available_cores() // threads, 1)), len(jobs))
    started, where = time.monotonic(), shell_path(Path(job.out or "runs").expanduser().absolute())
    with only_json(json), sigterm_as_exit():
        print(
            f"Training {len(jobs)} seed{'s' * (len(jobs) > 1)}, {at_once} at a time, in {where}", flush=True
        )
        runs = _Runs(jobs, Pool(at_once, threads))
        try:
            runs.run()
        except (KeyboardInterrupt, SystemExit):
            print("Stopped. Go on with the same command and --resume.", file=sys.stderr)
            raise
    summary = _summary(runs, time.monotonic() - started)
    if json:
        print_json(summary)
    elif runs.reports:
        _show(summary, where if job.out else "RUN...")
    if runs.failures:
        seed = min(runs.failures)
        others = ", ".join(str(each) for each in sorted(runs.failures) if each != seed)
        also = f", as did {others}" * bool(others)
        unbegun = len(jobs) - len(runs.reports) - len(runs.failures)
        also += f", and the last {unbegun} did not start" * bool(unbegun)
        raise MsrlError(f"Seed {seed} failed{also}: {runs.failures[seed]}")


def _summary(runs: _Runs, seconds: float) -> dict[str, Any]:
    reports = [runs.reports[seed] for seed in sorted(runs.reports)]
    scores = [report["final_return"] for report in reports]
    mean, interval = mean_and_interval(scores) if scores else (None, None)
    return {
        "runs": reports,
        "failed": [{"seed": seed, "error": runs.failures[seed]} for seed in sorted(runs.failures)],
        "mean_return": mean,
        "ci95": interval,
        "median_return": median(scores) if scores else None,
        "seconds": seconds,
    }


def _show(summary: dict[str, Any], where: str) -> None:
    count, interval = len(summary["runs"]), summary["ci95"]
    spread = f" (95% interval {interval[0]:,.2f} to {interval[1]:,.2f})" if interval else ""
    without = f", without the {len(summary['failed'])} that failed" if summary["failed"] else ""
    print(
        f"Done in {summary['seconds']:,.1f} s. Over {count} seed{'s' * (count > 1)}{without}, the mean "
        f"return is {summary['mean_return']:,.2f}{spread}, and the median {summary['median_return']:,.2f}."
    )
    print(f"Draw them with: msrl plot {where}")
