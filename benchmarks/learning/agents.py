"""Train the recipes for several agents and for games, and update the table of their page in the manual."""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msrl
from benchmarks import pages
from benchmarks.learning import record
from benchmarks.learning.tasks import Task

ROOT = Path(__file__).parents[2]
SEEDS = range(11, 14)  # none of which the recipes were tuned on
EPISODES, GAMES = 200, 1000


class Row(NamedTuple):
    algorithm: str
    env: str
    cfg: str | None = None  # in examples/settings, for a task that has no recipe


ROWS = [
    Row("QMIX", "examples/teams.py:TwoStep", "two_step.yaml"),
    Row("VDN", "examples/teams.py:TwoStep", "two_step.yaml"),
    Row("MAPPO", "simple_spread_v4"),
    Row("QMIX", "simple_spread_v4"),
    Row("MAPPO", "simple_speaker_listener_v4"),
    Row("MAPPO", "Foraging-8x8-2p-2f-coop-v3"),
    Row("PPO", "tictactoe_v3"),
    Row("PPO", "connect_four_v3"),
]


def measure(row: Row, seed: int) -> tuple[int, dict]:
    """The steps taken, and the final policy's statistics."""
    env = str(ROOT / row.env) if row.cfg else row.env
    cfg = row.cfg and ROOT / "examples" / "settings" / row.cfg
    with (
        tempfile.TemporaryDirectory() as folder,
        msrl.supported_algo[row.algorithm](env, seed=seed, exp_name=folder, cfg=cfg) as agent,
    ):
        agent.train(eval_every=0, progress=False)
        episodes = GAMES if agent.agents.takes_turns else EPISODES
        return agent.steps, agent.batch_evaluate(n_evaluator_episode=episodes, seed=seed).stats


def result(stats: tuple[dict, ...]) -> str:
    def each(key: str, form: str) -> str:
        return ", ".join(format(one[key], form) for one in stats)

    if "win_rate" in stats[0]:
        return f"wins {each('win_rate', '.1%')}; losses {each('loss_rate', '.1%')}"
    return f"{each('mean_return', '.2f')} ({stats[0]['return_of']})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.agents", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on one core")
    os.environ.setdefault("MSRL_THREADS", "1")
    lines = ["| Algorithm | Task | Steps | Each seed's result |", "|---|---|---:|---|"]
    with ProcessPoolExecutor(parser.parse_args().jobs, multiprocessing.get_context("spawn")) as workers:
        for row, due in [(row, [workers.submit(measure, row, seed) for seed in SEEDS]) for row in ROWS]:
            steps, stats = zip(*(each.result() for each in due), strict=True)
            cells = [row.algorithm, f"`{row.env}`", f"{steps[0]:,}", result(stats)]
            lines.append(f"| {' | '.join(cells)} |")
            print(lines[-1], flush=True)
            if row.cfg is None:  # for `msrl list`
                task, scores = Task(*row[:2], SEEDS, None), [each["mean_return"] for each in stats]
                record.save_scores(ROOT, task, steps[0], scores, digits=2)
    pages.fill(ROOT / "docs" / "several-agents.md", "\n".join(lines))


if __name__ == "__main__":
    main()
