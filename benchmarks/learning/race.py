"""Draw return against CPU time and against steps, beside Stable-Baselines3 with its Zoo's settings.

Our curves are those that `python -m benchmarks.learning` has stored. Stable-Baselines3 is timed here, and its
steps and returns are those of the Zoo's table. Both sides have one thread.
"""

import argparse
import json
import math
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks import pages
from benchmarks.learning import record
from benchmarks.speed.libraries import LIBRARIES
from benchmarks.speed.measure import Plan, steady_state
from benchmarks.speed.workloads import ONE_THREAD, Workload

ROOT = Path(__file__).parents[2]
TIMES, CHART = Path("benchmarks/learning/sb3.json"), Path("docs/images/race.png")


class Rival(NamedTuple):
    """The best agent of RL Baselines3 Zoo's benchmark.md on a task."""

    algorithm: str
    score: float
    steps: int
    settings: dict[str, Any]
    unit: int  # a whole rollout, if on-policy


_PPO = {"n_envs": 16, "n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98}
_PPO |= {"ent_coef": 0.01, "net_arch": [64, 64], "activation": "tanh"}
# Its first 10,000 steps, in which it does not learn, are counted as free.
_TD3 = {"n_envs": 1, "batch_size": 256, "net_arch": [400, 300], "activation": "relu", "learning_starts": 300}
RIVALS = {
    "LunarLander-v3": Rival("PPO", 242, 1_000_000, _PPO, 16 * 1024),
    "HalfCheetah-v5": Rival("TD3", 9656, 990_000, _TD3, 50),
    "Walker2d-v5": Rival("TD3", 4718, 990_000, _TD3, 50),
}


def time_rivals() -> dict[str, float]:
    """Microseconds for a step."""
    LIBRARIES["sb3"].install()
    times = {}
    for env, rival in RIVALS.items():
        workload = Workload(env, rival.algorithm, env, rival.settings, rival.unit, {"sb3": ONE_THREAD})
        times[env] = round(median(steady_state(workload, Plan(("sb3",), 5, 1, 1.0))["sb3"]["step_us"]))
    return times


def curves(root: Path, env: str) -> dict[str, list[np.ndarray]]:
    """For each algorithm, each seed's evaluations as rows of steps, seconds and return."""
    found: dict[str, list[np.ndarray]] = {}
    for row in record.read(root / record.EVALUATIONS):
        if row["env"] == env:
            columns = [row[name].split() for name in ("steps", "cpu_seconds", "returns")]
            found.setdefault(row["algorithm"], []).append(np.array(columns, float).T)
    return found


def first_reaching(runs: list[np.ndarray], score: float) -> tuple[float, float]:
    """The median steps and seconds to an evaluation of `score`. A seed that has none counts as infinite."""
    firsts = [next((row[:2] for row in run if row[2] >= score), (math.inf,) * 2) for run in runs]
    return median(steps for steps, _ in firsts), median(seconds for _, seconds in firsts)


def table(root: Path, times: dict[str, float]) -> str:
    lines = ["| Task | To reach | Algorithm | Steps | CPU seconds | Sooner by |", "|---" * 6 + "|"]
    for env, rival in RIVALS.items():
        theirs = times[env] * rival.steps / 1e6
        lines.append(f"| {env} | {rival.score:,} | SB3's {rival.algorithm} | 1,000,000 | {theirs:,.0f} | |")
        reached = {name: first_reaching(runs, rival.score) for name, runs in curves(root, env).items()}
        for name, (steps, seconds) in sorted(reached.items(), key=lambda item: item[1][1]):
            cells = (
                f"{steps:,.0f} | {seconds:,.0f} | {theirs / seconds:.1f}x"
                if steps < math.inf
                else "| not reached |"
            )
            lines.append(f"| | | {name} | {cells} |")
    return "\n".join(lines)


def draw(root: Path, times: dict[str, float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6), layout="constrained")
    for (env, rival), column in zip(RIVALS.items(), figure.subplots(2, len(RIVALS)).T, strict=True):
        ends = rival.steps, times[env] * rival.steps / 1e6
        for axes, k, label in zip(column, (1, 0), ("CPU seconds", "environment steps"), strict=True):
            for name, runs in curves(root, env).items():
                middle = np.median([run[: min(map(len, runs))] for run in runs], 0)
                axes.plot(middle[:, k], middle[:, 2], label=name)
            axes.plot(ends[k], rival.score, "k*", markersize=11, label=f"SB3's {rival.algorithm}")
            axes.axhline(rival.score, color="grey", linewidth=0.5)
            axes.set(xscale="log", xlabel=label)
            axes.spines[["top", "right"]].set_visible(False)
        column[0].set_title(env)
        column[0].legend(frameon=False, fontsize=8, loc="lower right")
    figure.supylabel("greedy return (median of 3 seeds)", fontsize=10)
    figure.savefig(root / CHART, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.race", description=__doc__)
    parser.add_argument("--report", action="store_true", help="keep the stored times of Stable-Baselines3")
    if not parser.parse_args().report:
        (ROOT / TIMES).write_text(json.dumps(time_rivals(), indent=1) + "\n", encoding="utf-8")
    times = json.loads((ROOT / TIMES).read_text(encoding="utf-8"))
    print(text := table(ROOT, times))
    pages.fill(ROOT / record.PAGE, text, "race")
    draw(ROOT, times)


if __name__ == "__main__":
    main()
