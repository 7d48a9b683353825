"""Trains one recipe on several seeds, and scores each final policy."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from msrl import algorithms
from msrl.agent.catalogue import recipe_file
from msrl.agent.evaluator import Evaluator
from msrl.agent.naming import Environment
from msrl.agent.player import Player
from msrl.blocks.state import named_state, write
from msrl.callbacks import Callback, CallbackParam

CURVE_POINTS = 20
EPISODES = 100


@dataclass
class Outcome:
    steps: int
    score: float
    seconds: float  # of the processor, without compiling and scoring: the wall time on a free core
    curve: list[float]  # the mean return of the training episodes in each twentieth of the run


class _Curve(Callback):
    def __init__(self, total: int) -> None:
        self.total, self.steps, self.started = total, 0, 0.0
        self.returns, self.episodes = np.zeros(CURVE_POINTS), np.zeros(CURVE_POINTS)

    def episode_end(self, params: CallbackParam) -> None:
        self.started = self.started or time.process_time()  # the first episode compiles
        point = self.steps * CURVE_POINTS // self.total
        self.returns[point] += params.total_rewards * params.others[0]
        self.episodes[point] += params.others[0]
        self.steps += params.steps
        if self.steps >= self.total:
            params.request_stop("steps")


def _build(algorithm: str, env: str, seed: int, **changes: Any) -> Any:
    trainer_class = algorithms.trainer_class(algorithm)
    return trainer_class.build(
        env, trainer_class.Settings.resolve(recipe_file(algorithm, env), changes), seed=seed
    )


def _restart(trainer: Any, algorithm: str, env: str, seed: int) -> None:
    """Make `trainer` what a new one with `seed` is. That spares compiling again for each seed."""
    fresh = _build(algorithm, env, seed)
    for name, parameter in named_state(fresh).items():
        write(named_state(trainer)[name], parameter.asnumpy())
    trainer.msrl.env.reseed(seed)
    fresh.close()


def measure(algorithm: str, env: str, seeds: Iterable[int]) -> Iterator[Outcome]:
    trainer = _build(algorithm, env, 0)
    player = Player(trainer, trainer.policy, Environment.of(env, None), Path())
    for seed in seeds:
        _restart(trainer, algorithm, env, seed)
        curve = _Curve(trainer.settings.total_steps)
        trainer.stop_at(curve.total)
        trainer.train(curve.total, curve)
        seconds = time.process_time() - curve.started
        score = (
            Evaluator("results", episodes=EPISODES, n_envs=10, seed=seed, stats=None).run(player).eval_value
        )
        means = np.where(curve.episodes > 0, curve.returns / np.maximum(curve.episodes, 1), np.nan)
        yield Outcome(trainer.steps, score, seconds, means.tolist())
    trainer.close()


def try_briefly(algorithm: str, env: str) -> tuple[int, float]:
    """Train a recipe, with a small buffer, until it has made an update. Returns its steps and loss."""
    off_policy = "learning_starts" in algorithms.trainer_class(algorithm).Settings.model_fields
    trainer = _build(
        algorithm, env, 0, **({"learning_starts": 64, "buffer_size": 2048} if off_policy else {})
    )
    updates, loss = 0, 0.0
    while not updates:
        trainer.stop_at(trainer.steps + 128)
        result = trainer.train_one_episode()
        loss, updates = float(result[0].asnumpy()), int(result[3][2].asnumpy())
    trainer.close()
    return trainer.steps, loss
