"""Time environments that others wrote, in Python and compiled. Keep the machine idle.

python -m benchmarks.environments
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium
import numpy as np
import platformdirs

from benchmarks import pages
from benchmarks.speed.results import cpu_facts
from benchmarks.speed.workloads import PPO

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
FOLDER = platformdirs.user_cache_path("msrl") / "peers" / "environments"
PACKAGES = (
    "gym-anytrading==2.0.0",
    "gym-simplegrid==1.1.0",
    "gymnasium-2048==0.1.2",
    "flappy-bird-gymnasium==0.4.0",
    "MinAtar==1.0.15",
    "popgym==1.0.7",
)
ENVIRONMENTS = {
    "CartPole": "CartPole-v1",
    "Pendulum": "Pendulum-v1",
    "Acrobot": "Acrobot-v1",
    "Taxi": "Taxi-v4",
    "Blackjack": "Blackjack-v1",
    "gym-anytrading, stocks": "gym_anytrading:stocks-v0",
    "gym-simplegrid, 8x8": "gym_simplegrid:SimpleGrid-8x8-v0",
    "gymnasium-2048": "gymnasium_2048:gymnasium_2048/TwentyFortyEight-v0",
    "flappy-bird-gymnasium": "flappy_bird_gymnasium:FlappyBird-v0",
    "MinAtar, Breakout": "MinAtar/Breakout-v1",
    "POPGym, Battleship": "popgym:popgym-BattleshipMedium-v0",
}
ROLLOUT = PPO["n_envs"] * PPO["n_steps"]
SECONDS = 0.25  # of one timed run


def factory(env_id: str) -> Callable[[], gymnasium.Env]:
    """With its own class, also where msrl has a CompiledEnv for the id."""
    if env_id.startswith("MinAtar") and env_id not in gymnasium.registry:
        __import__("minatar.gym").gym.register_envs()
    return lambda: gymnasium.make(env_id)


def agent_on(env: Any, backend: str, folder: str) -> Any:
    import msrl

    cfg = PPO | {"env_backend": backend, "total_steps": 10**8}
    return msrl.PPOAgent(env=env, cfg=cfg, recipe=False, exp_name=tempfile.mkdtemp(dir=folder))


def training(agent: Any) -> Callable[[int], float]:
    """Seconds for a step of workload D, over so many rollouts."""
    agent.train(ROLLOUT, eval_every=0, progress=False)
    return lambda count: (
        1 / agent.train(agent.steps + (count + 1) * ROLLOUT, eval_every=0, progress=False).steps_per_second
    )


def stepping(agent: Any) -> Callable[[int], float]:
    """The same with random actions, and no policy or learning."""
    from mindspore import Tensor, int32, nn

    import msrl
    from msrl.blocks.envs.host.random_play import random_actions

    envs, random = agent.trainer.msrl.env, np.random.default_rng(0)
    actions = random_actions(envs.runner, np.ones((ROLLOUT, *envs.obs.shape[1:])), random)

    class Rollout(nn.Cell):
        @msrl.jit
        def construct(self, rows: Tensor) -> Tensor:
            k = Tensor(0, int32)
            while k < PPO["n_steps"]:
                envs.step(rows[k])
                k += 1
            return k

    rollout, rows = Rollout(), Tensor(actions.reshape(PPO["n_steps"], PPO["n_envs"], *actions.shape[1:]))

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            with envs.playing():
                rollout(rows)
        return (time.perf_counter() - start) / count / ROLLOUT

    timed(1)
    return timed


def in_turns(first: Callable[[int], float], second: Callable[[int], float], pairs: int) -> tuple[float, ...]:
    """The median µs of each, and the median of their ratios."""
    counts = [max(2, round(SECONDS / ROLLOUT / side(2))) for side in (first, second)]
    times = [(first(counts[0]), second(counts[1])) for _ in range(pairs)]
    return *(1e6 * median(column) for column in zip(*times, strict=True)), median(a / b for a, b in times)


def row_of(name: str, pairs: int, folder: str) -> tuple[str, tuple[float, float] | None]:
    from msrl.errors import UsageError

    make, start = factory(ENVIRONMENTS[name]), time.perf_counter()
    try:
        compiled = agent_on(make, "compiled", folder)
    except UsageError as error:
        reason = error.__context__
        return f"| {name} | In Python: `{reason.place.text}`, {reason.reason} | | | | | | |", None  # type: ignore[union-attr]
    seconds, agents = time.perf_counter() - start, (agent_on(make, "gymnasium", folder), compiled)
    whole, alone = (in_turns(*map(timer, agents), pairs) for timer in (training, stepping))
    cells = [
        f"{seconds:.1f}",
        *(f"{python:.1f} | {ours:.2f} | {gain:.1f}x" for python, ours, gain in (alone, whole)),
    ]
    return f"| {name} | {' | '.join(cells)} |", (alone[2], whole[2])


def start_up(backend: str) -> None:
    """In a process of its own: seconds from making the agent to the end of its first rollout, and MiB."""
    import msrl

    with tempfile.TemporaryDirectory() as folder:
        assert msrl.PPOAgent
        start = time.perf_counter()
        agent_on(factory("CartPole-v1"), backend, folder).train(ROLLOUT, eval_every=0, progress=False)
        status = Path("/proc/self/status").read_text()
        print(json.dumps([time.perf_counter() - start, int(status.split("VmHWM:")[1].split()[0]) / 1024]))


def warm_start(pairs: int) -> list[float]:
    """What compiling adds to each of those."""
    command = [sys.executable, "-m", __spec__.name, "--start-up"]
    runs = [
        [json.loads(subprocess.check_output([*command, x])) for x in ("compiled", "gymnasium")]
        for _ in range(pairs)
    ]
    return [median(compiled[k] - python[k] for compiled, python in runs) for k in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.environments", description=__doc__)
    parser.add_argument("--pairs", type=int, default=7, help="timed runs of each side")
    parser.add_argument("--start-up", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start_up:
        return start_up(options.start_up)
    if not FOLDER.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", FOLDER, *PACKAGES],
            check=True,
        )
    sys.path.append(str(FOLDER))
    lines = [
        "| Environment | Compiling, s | Alone: Python | compiled | gain | On D: Python | compiled | gain |",
        "|---|" + "---:|" * 7,
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MSRL_CACHE_DIR"], gains = f"{folder}/cache", []
        for name in ENVIRONMENTS:
            line, gain = row_of(name, options.pairs, folder)
            lines, gains = [*lines, line], [*gains, *filter(None, [gain])]
            print(line, flush=True)
        sides = (agent_on(env, "compiled", folder) for env in (factory("CartPole-v1"), "CartPole-v1"))
        theirs, ours, ratio = in_turns(*map(training, sides), 3 * options.pairs)
        seconds, mib = warm_start(options.pairs)
    lines += [
        f"| Median | | | | {median(x for x, _ in gains):.1f}x | | | {median(x for _, x in gains):.1f}x |",
        "",
        f"On D, Gymnasium's CartPole takes {theirs:.2f} µs and msrl's `CompiledEnv` {ours:.2f}: "
        f"{ratio:.2f} times as long.",
        f"With a warm cache, compiling adds {seconds:.2f} s to the start and {mib:.0f} MiB of memory.",
        f"Measured on {os.cpu_count()} cores of {cpu_facts()['model name']}, {time.strftime('%Y-%m-%d')}.",
    ]
    print(*lines[-5:], sep="\n")
    pages.fill(PAGE, "\n".join(lines), "environments")


if __name__ == "__main__":
    main()
