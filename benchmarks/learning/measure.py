"""Trains one recipe on one seed through its Agent, and scores the final policy."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import msrl
from benchmarks.learning.mixed_data import mixed_dataset
from msrl.algorithms import OFFLINE, trainer_class
from msrl.blocks.storage.metrics import read_metrics

CURVE_POINTS = 20
EPISODES = 100


@dataclass
class Outcome:
    steps: int
    score: float
    seconds: float  # of wall time, from making the agent to its last checkpoint
    curve: list[float]  # the mean return of the training episodes in each twentieth of the run


def measure(algorithm: str, env: str, seed: int, runs: Path) -> Outcome:
    """What `msrl train ALGO ENV --seed S` and then `msrl eval RUN --episodes 100 --seed S` do."""
    agent_class, folder = msrl.supported_algo[algorithm], runs / env / algorithm / f"seed-{seed}"
    cfg = {"dataset": mixed_dataset(env, runs)} if algorithm in OFFLINE else {}
    started = time.perf_counter()
    with agent_class(env, seed=seed, exp_name=folder, cfg=cfg, overwrite=True, save_buffer=False) as agent:
        steps = agent.train(progress=False).steps
        seconds = time.perf_counter() - started
        score = agent.batch_evaluate(n_evaluator_episode=EPISODES, seed=seed).eval_value
    return Outcome(steps, score, seconds, curve(read_metrics(folder / "metrics.csv")))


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
