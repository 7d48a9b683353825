"""What `msrl doctor` tries on a device. It runs this module once for each."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from msrl.agent.device import engine_on
from msrl.engine.errors import NativeUnavailable
from msrl.errors import UsageError, first_line

_STEPS = 32
# No action follows from learnt weights, so a rounding error cannot grow into another episode.
_TRIALS: dict[str, dict[str, Any]] = {
    "DQN": {"env_backend": "compiled", "learning_starts": 16, "exploration_final_eps": 1, "buffer_size": 64},
    "PPO": {"env_backend": "gymnasium", "n_envs": 2, "n_steps": 16, "n_epochs": 2},
}


def trial(algorithm: str, engine: str) -> dict[str, Any]:
    """How training changed the policy's weights, and the whole numbers of the state that it left."""
    import numpy as np

    from msrl import algorithms
    from msrl.blocks.state import named_state

    settings = {"net_arch": [16], "batch_size": 16, "eval_episodes": 1, **_TRIALS[algorithm]}
    trainer = algorithms.trainer_class(algorithm).build("CartPole-v1", settings, engine=engine)

    def weights() -> np.ndarray:
        return np.concatenate([p.asnumpy().ravel() for p in trainer.policy.trainable_params()])

    before = weights()
    trainer.stop_at(_STEPS)
    while trainer.steps < _STEPS:
        trainer.train_one_episode()
    arrays = [parameter.asnumpy() for parameter in named_state(trainer).values()]
    integers = [array.tolist() for array in arrays if array.dtype == np.int32]
    if not (score := float(trainer.evaluate().asnumpy())) >= 1:
        raise RuntimeError(f"{algorithm} scores {score}, but every step of CartPole is worth 1")
    trainer.close()
    return {"change": (weights() - before).tolist(), "integers": integers}


def start(algorithm: str, engine: str) -> None:
    """Train for a few updates, and evaluate."""
    from msrl import algorithms

    kind = algorithms.trainer_class(algorithm)
    small = {"net_arch": [16], "eval_episodes": 1, "n_envs": 2, "n_steps": 8, "batch_size": 16}
    small |= {"learning_starts": 16, "buffer_size": 64, "embedding_dim": 8, "critic_net_arch": None}
    settings = {name: value for name, value in small.items() if name in kind.Settings.model_fields}
    trainer = kind.build("Pendulum-v1" if kind.needs_bounds else "CartPole-v1", settings, engine=engine)
    trainer.stop_at(_STEPS)
    loss = float(trainer.train_one_episode()[0].asnumpy())
    score = float(trainer.evaluate().asnumpy())
    trainer.close()
    if not math.isfinite(loss + score):
        raise RuntimeError(f"its loss is {loss} and its score {score}")


def findings(device: str, engine: str, device_id: int | None, thorough: bool) -> Iterator[dict[str, Any]]:
    """What is known before each stage, which is under "stage", and at the end. A stage may crash."""
    try:
        engine = engine_on(device, device_id, engine)
    except UsageError as error:
        yield {"missing": str(error)}
        return
    from msrl import algorithms
    from msrl.doctor import numpy_comparison
    from msrl.doctor.operator_trials import TRIALS

    trials: dict[str, Any] = {}
    faults: dict[str, str] = {}
    stages: dict[str, Callable[[], Any]] = {"operators": partial(numpy_comparison.faults, engine, TRIALS)}
    stages |= {name: partial(trial, name, engine) for name in _TRIALS}
    if thorough:
        stages |= {name: partial(start, name, engine) for name in algorithms.NAMES if name not in _TRIALS}
    for name, stage in stages.items():
        yield {"stage": name, "faults": faults}
        try:
            found = stage()
        except NativeUnavailable as error:
            yield {"missing": str(error)}
            return
        except Exception as error:
            faults[name] = f"{type(error).__name__}: {first_line(error)}"
            continue
        if name == "operators":
            faults |= found
        elif name in _TRIALS:
            trials[name] = found
    tried = f"{len(TRIALS)} operator trials and {len(stages) - 1} algorithms"
    yield {"trials": trials, "faults": faults, "tried": tried}


def check(device: str, engine: str, device_id: int | None) -> dict[str, Any]:
    """One key: "trials", or "missing" or "failed" with the reason."""
    *_, outcome = findings(device, engine, device_id, thorough=False)
    if "missing" in outcome:
        return outcome
    if outcome["faults"]:
        return {"failed": "; ".join(f"{name}: {fault}" for name, fault in outcome["faults"].items())}
    return {"trials": outcome["trials"]}


if __name__ == "__main__":
    for outcome in findings(*json.loads(sys.argv[1])):
        Path(sys.argv[2]).write_text(json.dumps(outcome), encoding="utf-8")
