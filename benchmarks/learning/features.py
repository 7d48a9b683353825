"""Train on tasks that need a memory, hindsight or mixed actions, and update the results page."""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import msrl
from benchmarks import pages
from benchmarks.learning.measure import EPISODES
from benchmarks.learning.record import PAGE

ROOT = Path(__file__).parents[2]
SEEDS = range(3)
NO_MEMORY = {"recurrent": None, "sequence_length": None}


class Row(NamedTuple):
    env: str  # of examples/tasks.py, unless it has a module
    algorithm: str
    file: str  # in examples/settings
    variant: str
    changes: dict[str, Any]


def _rows(env: str, algorithm: str, file: str, **variants: dict[str, Any]) -> list[Row]:
    return [Row(env, algorithm, file, name.replace("_", " "), changes) for name, changes in variants.items()]


MEMORIES: Any = {"LSTM": {}, "GRU": {"recurrent": "gru"}, "no_memory": NO_MEMORY}
HINDSIGHT: Any = {"hindsight": {}, "no_hindsight": {"her": False}}
TEN_TIMES_AS_LONG = {"her": False, "total_steps": 15_000, "learning_starts": 1000, "gradient_steps": 1}
ROWS = [
    *_rows("blind_cartpole", "PPO", "blind_cartpole", **MEMORIES),
    *_rows("Cue", "PPO", "cue", **MEMORIES),
    *_rows("Cue", "DQN", "cue_dqn", GRU={}, no_memory=NO_MEMORY),
    *_rows("BitFlip", "DQN", "bit_flip", **HINDSIGHT),
    *_rows("gymnasium_robotics:FetchReach-v4", "SAC", "fetch_reach", **HINDSIGHT),
    *_rows("gymnasium_robotics:FetchReach-v4", "SAC", "fetch_reach", no_hindsight=TEN_TIMES_AS_LONG),
    *_rows("Gearbox", "PPO", "gearbox", mixed_actions={}),
]


def measure(row: Row, seed: int) -> tuple[int, float]:
    """The steps taken, and the final policy's mean return."""
    env = row.env if ":" in row.env else f"{ROOT / 'examples' / 'tasks.py'}:{row.env}"
    cfg = [ROOT / "examples" / "settings" / f"{row.file}.yaml", row.changes]
    with (
        tempfile.TemporaryDirectory() as folder,
        msrl.supported_algo[row.algorithm](env, seed=seed, exp_name=folder, cfg=cfg) as agent,
    ):
        agent.train(eval_every=0, progress=False)
        return agent.steps, agent.batch_evaluate(n_evaluator_episode=EPISODES, seed=seed).eval_value


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.features", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on one core")
    os.environ.setdefault("MSRL_THREADS", "1")
    lines = ["| Task | Algorithm | With | Steps | Returns |", "|---" * 5 + "|"]
    with ProcessPoolExecutor(parser.parse_args().jobs, multiprocessing.get_context("spawn")) as workers:
        for row, due in [(row, [workers.submit(measure, row, seed) for seed in SEEDS]) for row in ROWS]:
            steps, scores = zip(*(each.result() for each in due), strict=True)
            returns = ", ".join(f"{score:.4g}" if abs(score) >= 10 else f"{score:.2f}" for score in scores)
            cells = [row.env.rpartition(":")[2], row.algorithm, row.variant, f"{steps[0]:,}", returns]
            lines.append(f"| {' | '.join(cells)} |")
            print(lines[-1], flush=True)
    pages.fill(ROOT / PAGE, "\n".join(lines), "features")


if __name__ == "__main__":
    main()
