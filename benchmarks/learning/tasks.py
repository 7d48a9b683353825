"""What is measured: each pair, its seeds, and the return that its median should reach."""

from typing import NamedTuple


class Task(NamedTuple):
    algorithm: str
    env: str
    seeds: range
    target: float | None


def _tasks(algorithms: str, env: str, seeds: int, target: float | None = None) -> list[Task]:
    """Seeds from 100 on are for tuning, and are never reported."""
    return [Task(algorithm, env, range(seeds), target) for algorithm in algorithms.split()]


def _near_zoo(env: str, **zoo_returns: float) -> list[Task]:
    """Within 10% of the return in RL Baselines3 Zoo's benchmark.md."""
    return [task for name, zoo in zoo_returns.items() for task in _tasks(name, env, 5, round(1.1 * zoo, 1))]


RACED = ("LunarLander-v3", "HalfCheetah-v5", "Walker2d-v5")  # evaluated along the way, for race.py
SUITES = {
    "basic": [
        *_tasks("DQN", "CartPole-v1", 10, 475),
        *_tasks("C51 SQL PG A2C PPO PPOOffPolicy", "CartPole-v1", 5, 475),
        *_tasks("PQN Rainbow SAC", "CartPole-v1", 3, 475),
        *_near_zoo("Pendulum-v1", A2C=-163, PPO=-172, DDPG=-152, TD3=-152, SAC=-157),
        *_tasks("PG PPOOffPolicy", "Pendulum-v1", 5, -200),
        *_tasks("TQC CrossQ TD7", "Pendulum-v1", 3, -170),
    ],
    "classic": [
        *_near_zoo("Acrobot-v1", DQN=-77, A2C=-83, PPO=-74),
        *_near_zoo("MountainCar-v0", DQN=-101, A2C=-111, PPO=-110),
    ],
    "box2d": [
        *_tasks("DQN PPO PQN Rainbow SAC", "LunarLander-v3", 3, 200),
        *_tasks("C51 SQL A2C PPOOffPolicy", "LunarLander-v3", 3, 150),
        *_tasks("PPO DDPG TD3 SAC TQC CrossQ", "LunarLanderContinuous-v3", 3, 200),
        *_tasks("TD3", "BipedalWalker-v3", 1, 280),
    ],
    "mujoco": [
        *_tasks("PPO", "HalfCheetah-v5", 3, 3000),
        *_tasks("PPO", "Hopper-v5", 3, 2000),
        *_tasks("SAC TD3", "HalfCheetah-v5", 1, 4000),
        *_tasks("TD7", "HalfCheetah-v5", 3, 12_000),
        *_tasks("PPO TD7", "Walker2d-v5", 3, 4718),
    ],
    "others": [
        *_tasks("C51 SQL PG PPOOffPolicy", "Acrobot-v1", 3),
        *_tasks("C51 SQL", "MountainCar-v0", 3),
        *_tasks("PPO", "MountainCarContinuous-v0", 3),
        *_tasks("DDPG TD3 SAC", "MountainCarContinuous-v0", 5, 90),
    ],
    "offline": [*_tasks("BC IQL CQL", "Pendulum-v1", 3), *_tasks("BC CQL", "CartPole-v1", 3)],
}
TASKS = [task for suite in SUITES.values() for task in suite]
