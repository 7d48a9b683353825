"""Timing sides against each other. A machine's speed drifts, so they take turns within one run."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.speed.libraries import LIBRARIES, WARM
from benchmarks.speed.process import Side
from benchmarks.speed.workloads import SOLVE, SOLVED, Workload

Result = dict[str, Any]
SETTLE_SECONDS = 0.1  # for the last side's threads to stop spinning


@dataclass(frozen=True)
class Plan:
    libraries: tuple[str, ...]
    repeats: int
    seeds: int
    length: float  # scales every timed run; 0 makes it as short as can be


def start_up(side: Side) -> Result:
    """What a new side spent on building its learner, compiling, and its first few steps."""
    first = side.call("run", side.workload.unit)
    return {name: side.built[name] + first[name] for name in ("seconds", "child_cpu_seconds")}


class Runner:
    """A side that is past compiling and has begun to learn, with a number of steps that fills a timed run."""

    def __init__(self, side: Side, plan: Plan) -> None:
        self.side, unit = side, side.workload.unit
        self.compile_seconds = start_up(side)["seconds"]
        if filling := side.workload.settings.get("learning_starts"):
            side.call("run", -(-filling // unit) * unit)
        wanted = LIBRARIES[side.library].seconds * plan.length
        self.steps, seconds = unit, 0.0
        while seconds < wanted / 5:  # shorter probes would mostly time the call itself
            seconds = side.call("run", self.steps)["seconds"]
            self.steps = unit * max(1, round(self.steps / unit * min(wanted / seconds, 20)))

    def begin(self) -> None:
        self.side.send("run", self.steps)

    def end(self) -> float:
        """Microseconds for each step of the run that `begin` started."""
        reply = self.side.receive()
        self.peak_mib = reply["peak_mib"]
        return reply["seconds"] / self.steps * 1e6

    def run(self) -> float:
        time.sleep(SETTLE_SECONDS)
        self.begin()
        return self.end()


@contextmanager
def runners(entries: list[tuple[str, Workload]], plan: Plan) -> Iterator[list[Runner]]:
    """Started one after another, so that each has the machine to itself while it compiles."""
    with ExitStack() as stack:
        yield [Runner(stack.enter_context(Side(library, workload)), plan) for library, workload in entries]


def take_turns(entries: dict[str, tuple[str, Workload]], plan: Plan, with_limit: bool = False) -> Result:
    with runners(list(entries.values()), plan) as ready:
        samples: dict[Runner, list[float]] = {runner: [] for runner in ready}
        for repeat in range(plan.repeats):
            for runner in reversed(ready) if repeat % 2 else ready:
                samples[runner].append(runner.run())
        ours = [runner for runner in ready if with_limit and runner.side.library == "msrl"]
        limits = {runner: runner.side.call("product_limit")["result"] for runner in ours}
    return {
        label: {
            "step_us": samples[runner],
            "steps": runner.steps,
            "compile_seconds": runner.compile_seconds if LIBRARIES[runner.side.library].compiles else None,
            "peak_mib": runner.peak_mib,
            "limit_gflops": limits.get(runner),
        }
        for label, runner in zip(entries, ready, strict=True)
    }


def chosen(workload: Workload, plan: Plan) -> list[str]:
    return [library for library in workload.options if library in plan.libraries]


def steady_state(workload: Workload, plan: Plan) -> Result:
    return take_turns({library: (library, workload) for library in chosen(workload, plan)}, plan, True)


def time_to_solve(plan: Plan) -> Result:
    """From before the interpreter starts until the library says that it is done."""
    runs: dict[str, list[Result]] = {library: [] for library in chosen(SOLVE, plan)}
    with tempfile.TemporaryDirectory(prefix="msrl-speed-") as cache:
        if "msrl" in runs:
            runs[WARM] = []
            _solve("msrl", plan.seeds, cache)  # a seed that is not timed
        for seed in range(plan.seeds):
            for name, found in runs.items():
                found.append(_solve("msrl", seed, cache) if name == WARM else _solve(name, seed, None))
    return runs


def _solve(library: str, seed: int, cache: str | None) -> Result:
    with Side(library, SOLVE, seed, cache) as side:
        outcome = side.call("solve", SOLVED["target"], SOLVED["every"], SOLVED["limit"])["result"]
        return {"seed": seed, "seconds": time.perf_counter() - side.started, **outcome}
