"""Measurements other than the time for a step. Each gives its table as {row: {column: number}}."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.speed.arithmetic import operations
from benchmarks.speed.libraries import LIBRARIES, BenchmarkError
from benchmarks.speed.measure import Plan, runners, take_turns
from benchmarks.speed.process import ROOT, Side
from benchmarks.speed.results import cpu_facts
from benchmarks.speed.workloads import WORKLOADS, Workload, as_the_peers

Rows = dict[str, dict[str, float]]
A = WORKLOADS["A"]
SEEDS, SEEDS_STEPS = 16, 50_000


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


def _share(workload: Workload, microseconds: float, limit_gflops: float) -> dict[str, float]:
    return {"% of float32's product limit": operations(workload) / microseconds / limit_gflops / 10}


def python_environments(plan: Plan) -> Rows:
    """How much is added to the compiled step and the environment's own, by going between the two."""
    d = WORKLOADS["D"]
    rows: Rows = {}
    for title, compiled, in_python in (
        ("D on Gymnasium's vector", d, replace(d, options={"msrl": d.options["msrl"] | {"vector": True}})),
        ("A on Gymnasium's class", A, WORKLOADS["A-gymnasium"]),
    ):
        with runners([("msrl", compiled), ("msrl", in_python)], plan) as (fast, slow):
            samples = [
                (
                    slow.run(),
                    fast.run(),
                    slow.side.call("step_environments", slow.steps)["seconds"] / slow.steps * 1e6,
                )
                for _ in range(plan.repeats)
            ]
            limit = fast.side.call("product_limit")["result"]
        columns = ("µs a step", "With the compiled task", "The environment alone")
        rows[title] = dict(zip(columns, map(median, zip(*samples, strict=True)), strict=True))
        rows[title]["Over their sum"] = median(whole / (learning + env) for whole, learning, env in samples)
        rows[title] |= _share(compiled, rows[title]["µs a step"], limit)
    return rows


def prediction(plan: Plan) -> Rows:
    rows: Rows = {}
    for name in ("A", "C", "D"):
        with Side("msrl", WORKLOADS[name]) as side:
            side.call("run", WORKLOADS[name].unit)
            pairs = side.call("time_predictions", max(1, round(100 * plan.repeats * plan.length)))["result"]
        ours, theirs = map(median, zip(*pairs, strict=True))
        ratio = median(own / other for own, other in pairs)
        rows[f"The policy of {name}"] = {"predict, µs": ours, "ONNX Runtime, µs": theirs, "Ratio": ratio}
    return rows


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
            for seed, samples in enumerate(starts.values()):
                with Side("msrl", A.but(learning_rate=1e-3 / (1 + seed)), seed, cache) as side:
                    parts = side.built, side.call("begin", 2 * A.unit)
                    samples.append(
                        {
                            "From process start, s": time.perf_counter() - side.started,
                            "From making the agent, s": sum(part["seconds"] for part in parts),
                            "Child processes, CPU s": sum(part["child_cpu_seconds"] for part in parts),
                        }
                    )
    rows = {
        label: {column: median(sample[column] for sample in samples) for column in samples[0]}
        for label, samples in starts.items()
    }
    key = "From making the agent, s"
    return {label: row | {"Ratio": row[key] / rows["cold cache"][key]} for label, row in rows.items()}


def many_seeds(plan: Plan) -> Rows:
    """msrl also logs, saves and evaluates each run."""
    steps = max(A.unit, round(SEEDS_STEPS * plan.length))
    vmapped = replace(A, options={"rejax": A.options["rejax"] | {"threads": 2, "seeds": SEEDS}})
    seconds: dict[str, list[float]] = {
        library: [] for library in ("msrl", "rejax") if library in plan.libraries
    }
    for _ in range(plan.repeats):
        for library, samples in seconds.items():
            start = time.perf_counter()
            if library == "msrl":
                _train_seeds(steps)
            else:
                with Side(library, vmapped) as side:
                    side.call("run", steps)
            samples.append(time.perf_counter() - start)
    ours = median(next(iter(seconds.values())))
    return {
        LIBRARIES[library].title: {
            "Median, s": median(s),
            "Fastest": min(s),
            "Slowest": max(s),
            "Ratio": median(s) / ours,
        }
        for library, s in seconds.items()
    }


def _train_seeds(steps: int) -> None:
    with tempfile.TemporaryDirectory(prefix="msrl-speed-") as folder:
        cfg = as_the_peers(A.algorithm) | A.settings | {"total_steps": steps}
        settings = [f"--set={key}={value}" for key, value in cfg.items()]
        command = [sys.executable, "-m", "msrl", "train", A.algorithm, A.env, "--no-recipe", *settings]
        command += [f"--seeds=0-{SEEDS - 1}", "--eval-every=0", "--out", f"{folder}/runs"]
        variables = os.environ | {"MSRL_CACHE_DIR": f"{folder}/cache", "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"msrl train --seeds failed:\n{done.stderr[-3000:]}")


def bfloat16(plan: Plan) -> Rows:
    """No rows on a CPU without the instructions."""
    rows: Rows = {}
    facts = cpu_facts()
    has_bfloat16 = ("avx512_bf16" if "AMD" in facts.get("vendor_id", "") else "amx_bf16") in facts.get(
        "flags", ""
    )
    for name in ("C", "half-cheetah") if has_bfloat16 else ():
        workload = WORKLOADS[name]
        sides = {"bfloat16": ("msrl", workload.but(precision="bfloat16")), "float32": ("msrl", workload)}
        sides |= {"Stable-Baselines3": ("sb3", workload)} if "sb3" in plan.libraries else {}
        found = take_turns(sides, plan, with_limit=True)
        times, limit = (
            {k: median(side["step_us"]) for k, side in found.items()},
            found["float32"]["limit_gflops"],
        )
        for label, time_ in times.items():
            rows[f"{name}, {label}"] = {"µs a step": time_, "Ratio": time_ / times["bfloat16"]}
            rows[f"{name}, {label}"] |= _share(workload, time_, limit)
    return rows


@dataclass(frozen=True)
class Study:
    title: str
    measure: Callable[[Plan], Rows]
    peers: tuple[str, ...] = ()


STUDIES = {
    "engines": Study("The two engines on A", engines),
    "python-environments": Study("Environments that stay in Python", python_environments),
    "predict": Study("An action for one observation", prediction),
    "buffers": Study("A with a small and a large buffer, both full", buffers),
    "memory": Study("Peak memory on A at ten times the steps", memory),
    "two-at-once": Study("Two runs at once", two_at_once),
    "warm-start": Study("Starting A, to its first updates and an evaluation", warm_start),
    "seeds": Study(
        f"{SEEDS} seeds of A, {SEEDS_STEPS:,} steps each, from process start with empty caches",
        many_seeds,
        ("rejax",),
    ),
    "bfloat16": Study("bfloat16 beside float32", bfloat16, ("sb3",)),
}
