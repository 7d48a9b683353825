"""Datasets in which a quarter of the steps are a good policy's, and the rest are random."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from filelock import FileLock

import msrl

STEPS, GOOD_SHARE, SEED = 20_000, 0.25, 1000
TEACHERS = {"Pendulum-v1": "SAC", "CartPole-v1": "PPO"}


def episode(env: gymnasium.Env, act: Any, seed: int) -> Any:
    from minari.data_collector import EpisodeBuffer

    observations, steps = [env.reset(seed=seed)[0]], []
    while not steps or not any(steps[-1][2:]):
        action = act(observations[-1])
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        steps.append((action, reward, terminated, truncated))
    actions, rewards, terminations, truncations = map(list, zip(*steps, strict=True))
    return EpisodeBuffer(
        observations=np.array(observations),
        actions=np.array(actions),
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


def store(folder: Path, env: gymnasium.Env, episodes: list[Any]) -> None:
    import minari
    from minari.dataset.minari_storage import MinariStorage

    folder.mkdir(parents=True, exist_ok=True)
    storage = MinariStorage.new(folder / "data", env.observation_space, env.action_space)
    storage.update_episodes(episodes)
    storage.update_metadata({"dataset_id": "benchmark-v0", "minari_version": minari.__version__})


def mixed_dataset(env_id: str, runs: Path) -> Path:
    """Its folder. The first call trains the good policy with its recipe, and records both."""
    folder = runs.absolute() / env_id / "mixed-data"  # Minari mishandles a relative path
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"), gymnasium.make(env_id) as env:
        if (folder / "data").exists():
            return folder
        teacher = msrl.supported_algo[TEACHERS[env_id]]
        with teacher(env_id, seed=SEED, exp_name=folder / "teacher", overwrite=True) as agent:
            agent.train(progress=False)
        env.action_space.seed(SEED)
        episodes, steps = [], 0
        while steps < STEPS:
            act = agent.predict if steps < GOOD_SHARE * STEPS else lambda _: env.action_space.sample()
            episodes.append(episode(env, act, SEED + len(episodes)))
            steps += len(episodes[-1].rewards)
        store(folder, env, episodes)
    return folder
