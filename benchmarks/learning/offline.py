"""Train IQL and CQL on narrow, noisy and mixed logs of hand-written rules, and update the results page."""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import msrl
from benchmarks import pages
from benchmarks.learning.measure import EPISODES
from benchmarks.learning.mixed_data import episode, store
from benchmarks.learning.record import PAGE

ROOT = Path(__file__).parents[2]
SEEDS, STEPS, DATA_SEED, SCORING_SEED = range(5), 30_000, 1000, 5000
# Each kind of log has rewards in other units, which should make no difference.
REWARD_SCALES = {"narrow": 1.0, "noisy": 1000.0, "mixed": 0.001}


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Pendulum: hold it near the top, and elsewhere push until it has the energy to get there."""
    cos, sin, speed = observation
    if cos > 0.85:
        return np.float32([np.clip(-10 * np.arctan2(sin, cos) - 2 * speed, -2, 2)])
    missing = 15 * (1 - cos) - 0.5 * speed**2
    return np.float32([np.clip(missing * speed, -2, 2)])


def balance(observation: np.ndarray) -> int:
    """CartPole: push the way that the pole is about to lean."""
    return int(observation @ [0.1, 0.3, 3.0, 1.0] > 0)


RULES: dict[str, Any] = {"Pendulum-v1": swing_up, "CartPole-v1": balance}
PAIRS = [("Pendulum-v1", "IQL"), ("Pendulum-v1", "CQL"), ("CartPole-v1", "CQL")]


def behaviour(env: gymnasium.Env, rule: Any, kind: str, rng: np.random.Generator) -> Callable[..., Any]:
    """The policy of one episode. A mixed log has a random one at every other, on average."""
    space: Any = env.action_space
    if kind == "mixed" and rng.random() < 0.5:
        return lambda _: space.sample()
    if kind != "noisy":
        return rule
    if isinstance(space, gymnasium.spaces.Discrete):
        return lambda observation: space.sample() if rng.random() < 0.5 else rule(observation)
    noise = 0.3 * space.high
    return lambda x: np.clip(rule(x) + rng.normal(0, noise), space.low, space.high).astype(np.float32)


def score(env_id: str, policy_of_episode: Callable[[gymnasium.Env], Any]) -> float:
    """Every policy plays from the same first states."""
    with gymnasium.make(env_id) as env:
        env.action_space.seed(SCORING_SEED)
        played = (episode(env, policy_of_episode(env), SCORING_SEED + k) for k in range(EPISODES))
        return float(np.mean([sum(each.rewards) for each in played]))


def record(env_id: str, kind: str, folder: Path) -> float:
    """Stores a log, and returns the score of its policy."""
    rng, episodes, steps = np.random.default_rng(DATA_SEED), [], 0
    with gymnasium.wrappers.TransformReward(gymnasium.make(env_id), REWARD_SCALES[kind].__mul__) as env:
        env.action_space.seed(DATA_SEED)
        while steps < STEPS:
            episodes.append(episode(env, behaviour(env, RULES[env_id], kind, rng), DATA_SEED + steps))
            steps += len(episodes[-1].rewards)
        store(folder, env, episodes)
    return score(env_id, lambda env: behaviour(env, RULES[env_id], kind, rng))


def measure(env_id: str, algorithm: str, dataset: Path, seed: int, **cfg: Any) -> float:
    with (
        tempfile.TemporaryDirectory() as run,
        msrl.supported_algo[algorithm](env_id, seed=seed, exp_name=run, dataset=dataset, cfg=cfg) as agent,
    ):
        agent.train(eval_every=0, progress=False)
        return score(env_id, lambda _: agent.predict)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.offline", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on one core")
    os.environ.setdefault("MSRL_THREADS", "1")
    lines = ["| Task | Log | Rewards times | Its policy | Algorithm | Returns |", "|---" * 6 + "|"]
    workers = ProcessPoolExecutor(parser.parse_args().jobs, multiprocessing.get_context("spawn"))
    with workers, tempfile.TemporaryDirectory() as logs:
        for env_id, algorithm in PAIRS:
            for kind, scale in REWARD_SCALES.items():
                log = Path(logs, env_id, algorithm, kind)
                own = record(env_id, kind, log)
                due = [workers.submit(measure, env_id, algorithm, log, seed) for seed in SEEDS]
                returns = ", ".join(f"{each.result():.0f}" for each in due)
                lines.append(f"| {env_id} | {kind} | {scale:g} | {own:.0f} | {algorithm} | {returns} |")
                print(lines[-1], flush=True)
    pages.fill(ROOT / PAGE, "\n".join(lines), "offline")


if __name__ == "__main__":
    main()
