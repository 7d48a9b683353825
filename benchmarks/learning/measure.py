"""Trains one recipe on one seed through its Agent, and scores the final policy."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import msrl
from benchmarks.learning.mixed_data import mixed_dataset
from benchmarks.learning.tasks import RACED
from msrl.algorithms import OFFLINE, trainer_class
from msrl.blocks.storage.metrics import read_metrics
from msrl.callbacks import Callback

CURVE_POINTS = 20
EPISODES = 100


@dataclass
class Outcome:
    steps: int
    score: float
    seconds: float  # of CPU time, from making the agent to its last checkpoint
    curve: list[float]  # the mean return of the training episodes in each twentieth of the run
    evaluations: list[tuple[int, float, float]]  # the steps, the CPU seconds and the return of each


class CpuClock(Callback):
    """Notes each evaluation, with the CPU time since the clock was made. Evaluating does not count."""

    def __init__(self) -> None:
        self.start, self.steps = time.process_time(), 0
        self.evaluations: list[tuple[int, float, float]] = []

    def begin(self, params: Any) -> None:
        evaluate = params.evaluate

        def timed() -> float:
            before, result = time.process_time(), evaluate()
            self.evaluations.append((self.steps + params.steps, before - self.start, result))
            self.start += time.process_time() - before
            return float(result)

        params.evaluate = timed

    def episode_end(self, params: Any) -> None:
        self.steps += params.steps


def measure(algorithm: str, env: str, seed: int, runs: Path) -> Outcome:
    """What `msrl train ALGO ENV --seed S` and then `msrl eval RUN --episodes 100 --seed S` do."""
    agent_class, folder = msrl.supported_algo[algorithm], runs / env / algorithm / f"seed-{seed}"
    cfg = {"dataset": mixed_dataset(env, runs)} if algorithm in OFFLINE else {}
    clock = CpuClock()
    with agent_class(env, seed=seed, exp_name=folder, cfg=cfg, overwrite=True, save_buffer=False) as agent:
        every = agent.settings.total_steps // CURVE_POINTS if env in RACED else 0
        steps = agent.train(callbacks=clock, eval_every=every, progress=False).steps
        seconds = time.process_time() - clock.start
        score = agent.batch_evaluate(n_evaluator_episode=EPISODES, seed=seed).eval_value
    return Outcome(steps, score, seconds, curve(read_metrics(folder / "metrics.csv")), clock.evaluations)


def curve(metrics: dict[str, list[float]]) -> list[float]:
    """NaN marks a stretch in which no episode ended."""
    steps, returns, ended = (np.array(metrics[name]) for name in ("steps", "return", "episodes_ended"))
    episodes, totals = (
        np.histogram(steps, CURVE_POINTS, (0, steps[-1]), weights=weights)[0]
        for weights in (ended, np.where(ended > 0, returns * ended, 0))
    )
    return np.where(episodes > 0, totals / np.maximum(episodes, 1), np.nan).tolist()


def try_briefly(algorithm: str, env: str) -> tuple[int, float]:
    """Train a recipe, with a small buffer, until it has made an update. Returns its steps and loss."""
    off_policy = "learning_starts" in trainer_class(algorithm).Settings.model_fields
    cfg = {"learning_starts": 64, "buffer_size": 2048} if off_policy else {}
    with (
        tempfile.TemporaryDirectory() as run,
        msrl.supported_algo[algorithm](env, exp_name=run, cfg=cfg) as agent,
    ):
        while True:
            agent.train(agent.steps + 128, eval_every=0, progress=False)
            metrics = read_metrics(agent.path / "metrics.csv")
            if metrics["updates"][-1]:
                return agent.steps, metrics["loss"][-1]
