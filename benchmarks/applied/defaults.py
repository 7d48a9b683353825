"""Train PPO, SAC and DQN with their defaults on the held-out tasks, and update the results page."""

import argparse
import csv
import functools
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import msrl
from benchmarks import pages
from benchmarks.applied import tasks
from benchmarks.learning.record import PAGE

ROOT = Path(__file__).parents[2]
RESULTS = Path(__file__).with_name("results.csv")
SEEDS, EPISODES = range(5), 100
STEPS = {"PPO": 200_000, "SAC": 100_000, "DQN": 100_000}
# Of observations and rewards alike: the factor, and then the offset.
UNITS = {"as they are": (1.0, 0.0), "x1000 + 1000": (1000.0, 1000.0), "x0.001 + 1": (0.001, 1.0)}


class Row(NamedTuple):
    task: str
    algorithm: str
    actions: str
    units: str = "as they are"


KINDS = [("PPO", "continuous"), ("PPO", "discrete"), ("SAC", "continuous"), ("DQN", "discrete")]
ROWS = [Row(task.__name__, *kind) for task in tasks.HELD_OUT for kind in KINDS]
ROWS += [Row("Heating", *kind, units) for kind in KINDS if kind != KINDS[1] for units in list(UNITS)[1:]]


def measure(row: Row, seed: int) -> float:
    """The final policy's gain over random play, as a share of the rule's."""
    make = functools.partial(getattr(tasks, row.task), row.actions == "discrete", *UNITS[row.units])
    evaluator, task = msrl.Evaluator("applied", make, episodes=EPISODES, seed=seed), make()
    task.action_space.seed(seed)
    agent_class, cfg = msrl.supported_algo[row.algorithm], {"total_steps": STEPS[row.algorithm]}
    with (
        tempfile.TemporaryDirectory() as run,
        agent_class(env=make, seed=seed, exp_name=run, cfg=cfg) as agent,
    ):
        agent.train(eval_every=0, progress=False)
        players: list[Any] = [agent, task.follow_rule, lambda _: task.action_space.sample()]
        learnt, rule, chance = (evaluator.run(each).eval_value for each in players)
    return (learnt - chance) / (rule - chance)


def stored() -> dict[Row, list[float]]:
    lines = csv.reader(RESULTS.read_text().splitlines()[1:]) if RESULTS.exists() else ()
    return {Row(*line[:4]): list(map(float, line[4].split())) for line in lines}


def store(row: Row, gains: list[float]) -> None:
    results = stored() | {row: gains}
    lines = ([*each, " ".join(f"{x:.3f}" for x in results[each])] for each in ROWS if each in results)
    with RESULTS.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([[*Row._fields, "gains"], *lines])


def table(results: dict[Row, list[float]]) -> str:
    """Each cell has the median over the seeds, and the lowest."""
    lines = [f"| Task | Units | {' | '.join(map(', '.join, KINDS))} |", "|---" * (2 + len(KINDS)) + "|"]
    for task, units in dict.fromkeys((row.task, row.units) for row in ROWS):
        gains = [results.get(Row(task, *kind, units)) for kind in KINDS]
        cells = [f"{statistics.median(each):.0%} ({min(each):.0%})" if each else "" for each in gains]
        lines += [f"| {task} | {units} | {' | '.join(cells)} |"] * any(cells)
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.applied.defaults", description=__doc__)
    parser.add_argument("only", nargs="*", help="rows that have all these words, such as PPO Heating")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on one core")
    given = parser.parse_args()
    os.environ.setdefault("MSRL_THREADS", "1")
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as workers:
        for row in (row for row in ROWS if set(given.only) <= set(row)):
            store(row, gains := list(workers.map(functools.partial(measure, row), SEEDS)))
            print(*row, *(f"{gain:.0%}" for gain in gains), flush=True)
    pages.fill(ROOT / PAGE, table(stored()), "applied")


if __name__ == "__main__":
    main()
