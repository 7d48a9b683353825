"""Train on tasks that need a memory, hindsight or another option, and update the results page."""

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
NO_MEMORY = {"recurrent": None, "sequence_length": None}


class Row(NamedTuple):
    env: str  # of examples/tasks.py, unless it is an id
    algorithm: str
    file: str  # in examples/settings
    variant: str
    changes: dict[str, Any]
    seeds: int = 3


def _rows(env: str, algorithm: str, file: str, **variants: dict[str, Any]) -> list[Row]:
    return [Row(env, algorithm, file, name.replace("_", " "), changes) for name, changes in variants.items()]


MEMORIES: Any = {"LSTM": {}, "GRU": {"recurrent": "gru"}, "no_memory": NO_MEMORY}
HINDSIGHT: Any = {"hindsight": {}, "no_hindsight": {"her": False}}
TEN_TIMES_AS_LONG = {"her": False, "total_steps": 15_000, "learning_starts": 1000, "gradient_steps": 1}
BONUS: Any = {"RND": {}, "no_bonus": {"exploration_bonus": None}}
FEW_STEPS = {"total_steps": 2000, "learning_starts": 400}
PLAIN_SAC = {"gradient_steps": 1, "policy_delay": 1, "critic_layer_norm": None, "critic_dropout_rate": None}
PLAIN_SAC |= {"target_dropout": False}
LANDER = {"learning_starts": 2000, "net_arch": [64, 64]}
ROWS = [
    *_rows("blind_cartpole", "PPO", "blind_cartpole", **MEMORIES),
    *_rows("Cue", "PPO", "cue", **MEMORIES),
    *_rows("Cue", "DQN", "cue_dqn", GRU={}, no_memory=NO_MEMORY),
    *_rows("BitFlip", "DQN", "bit_flip", **HINDSIGHT),
    *_rows("gymnasium_robotics:FetchReach-v4", "SAC", "fetch_reach", **HINDSIGHT),
    *_rows("gymnasium_robotics:FetchReach-v4", "SAC", "fetch_reach", no_hindsight=TEN_TIMES_AS_LONG),
    *_rows("Gearbox", "PPO", "gearbox", mixed_actions={}),
    *(row._replace(seeds=5) for row in _rows("Switchbacks", "PPO", "switchbacks", **BONUS)),
    *_rows("Pendulum-v1", "SAC", "droq", DroQ=FEW_STEPS, one_update_a_step=FEW_STEPS | PLAIN_SAC),
    *_rows("LunarLanderContinuous-v3", "SAC", "droq", DroQ=LANDER | {"total_steps": 15_000}),
    *_rows("CartPole-v1", "DQN", "munchausen", Munchausen={}),
    *_rows("LunarLander-v3", "DQN", "munchausen", Munchausen={}),
]


def measure(row: Row, seed: int) -> tuple[int, float]:
    """The steps taken, and the final policy's mean return."""
    env = row.env if "-v" in row.env else f"{ROOT / 'examples' / 'tasks.py'}:{row.env}"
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
    parser.add_argument("tasks", nargs="*", help="only print the rows of these")
    options = parser.parse_args()
    rows = [row for row in ROWS if row.env in options.tasks or not options.tasks]
    os.environ.setdefault("MSRL_THREADS", "1")
    lines = ["| Task | Algorithm | With | Steps | Returns |", "|---" * 5 + "|"]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as workers:
        for row, due in [
            (row, [workers.submit(measure, row, seed) for seed in range(row.seeds)]) for row in rows
        ]:
            steps, scores = zip(*(each.result() for each in due), strict=True)
            returns = ", ".join(f"{score:.4g}" if abs(score) >= 10 else f"{score:.2f}" for score in scores)
            cells = [row.env.rpartition(":")[2], row.algorithm, row.variant, f"{steps[0]:,}", returns]
            lines.append(f"| {' | '.join(cells)} |")
            print(lines[-1], flush=True)
    if not options.tasks:
        pages.fill(ROOT / PAGE, "\n".join(lines), "features")


if __name__ == "__main__":
    main()
