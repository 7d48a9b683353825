"""Measurements of msrl alone. Each gives the rows of its table, as {row: {column: number}}."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.speed.measure import Plan, runners, start_up, take_turns
from benchmarks.speed.process import Side
from benchmarks.speed.workloads import WORKLOADS, Workload

Rows = dict[str, dict[str, float]]
A = WORKLOADS["A"]


def on_engine(workload: Workload, engine: str) -> Workload:
    return replace(workload, options={"msrl": {"engine": engine}})


def against_the_first(variants: dict[str, Workload], plan: Plan) -> Rows:
    sides = take_turns({label: ("msrl", workload) for label, workload in variants.items()}, plan)
    base = median(next(iter(sides.values()))["step_us"])
    return {
        label: {
            "µs a step": median(side["step_us"]),
            "Fastest run": min(side["step_us"]),
            "Slowest run": max(side["step_us"]),
            "Ratio": median(side["step_us"]) / base,
            "Compile, s": side["compile_seconds"],
        }
        for label, side in sides.items()
    }


def engines(plan: Plan) -> Rows:
    return against_the_first({engine: on_engine(A, engine) for engine in ("native", "graph")}, plan)


def buffers(plan: Plan) -> Rows:
    """Learning starts when the buffer is full."""
    rows: Rows = {}
    for sampling, prioritized in (("uniform", False), ("prioritised", True)):
        variants = {
            f"{size:,} rows, {sampling}": A.but(
                buffer_size=size, learning_starts=size, prioritized_replay=prioritized
            )
            for size in (10_000, 1_000_000)
        }
        rows |= against_the_first(variants, plan)
    return rows


def memory(plan: Plan) -> Rows:
    """The buffer is small enough to be full at N, so its pages do not count as growth."""
    rows: Rows = {}
    for engine, full_length in (("native", 20_000), ("graph", 1000)):
        steps = max(A.unit, round(full_length * plan.length))
        with Side("msrl", on_engine(A.but(buffer_size=min(steps, 1000)), engine)) as side:
            early, late = (side.call("run", more)["peak_mib"] for more in (steps, 9 * steps))
        rows[engine] = {"N": steps, "MiB at N": early, "MiB at 10 N": late, "Ratio": late / early}
    return rows


def two_at_once(plan: Plan) -> Rows:
    rows: Rows = {}
    for name in ("A", "C"):
        alone, together = [], []
        with runners([("msrl", WORKLOADS[name])] * 2, plan) as pair:
            for _ in range(plan.repeats):
                alone.append(pair[0].run())
                for runner in pair:
                    runner.begin()
                together.append(max(runner.end() for runner in pair))
        rows[name] = {
            "Alone, µs a step": median(alone),
            "The slower of two": median(together),
            "Ratio": median(together) / median(alone),
        }
    return rows


def warm_start(plan: Plan) -> Rows:
    """The C compiler is a child process, so a start that never runs it shows no time in that column."""
    starts: dict[str, list[dict[str, float]]] = {"cold cache": [], "warm cache": []}
    for _ in range(plan.repeats):
        with tempfile.TemporaryDirectory(prefix="msrl-speed-") as cache:
            for samples in starts.values():
                with Side("msrl", A, cache=cache) as side:
                    spent = start_up(side)
                    samples.append(
                        {
                            "From process start, s": time.perf_counter() - side.started,
                            "After imports, s": spent["seconds"],
                            "Child processes, CPU s": spent["child_cpu_seconds"],
                        }
                    )
    return {
        label: {column: median(sample[column] for sample in samples) for column in samples[0]}
        for label, samples in starts.items()
    }


@dataclass(frozen=True)
class Study:
    title: str
    target: str
    measure: Callable[[Plan], Rows]


STUDIES = {
    "engines": Study("The two engines on A", "", engines),
    "buffers": Study(
        "A with a small and a large buffer, both full",
        "a step within 15%, the same compile time, and prioritised sampling logarithmic",
        buffers,
    ),
    "memory": Study("Peak memory on A at ten times the steps", "the same on both engines", memory),
    "two-at-once": Study("Two runs at once", "on two cores, a ratio of about 2 at most", two_at_once),
    "warm-start": Study(
        "Starting A, to the end of its first steps", "a warm cache runs no C compiler", warm_start
    ),
}
