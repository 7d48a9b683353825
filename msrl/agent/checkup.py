"""The short trainings that `msrl doctor` compares between devices. It runs this module once for each."""

import json
import sys
from pathlib import Path
from typing import Any

from msrl.agent.device import select_device
from msrl.engine.errors import NativeUnavailable
from msrl.errors import UsageError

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


def check(device: str, engine: str, device_id: int | None) -> dict[str, Any]:
    """One key: "trials", or "missing" or "failed" with the reason."""
    try:
        select_device(device, device_id)
    except UsageError as error:
        return {"missing": str(error)}
    try:
        return {"trials": {algorithm: trial(algorithm, engine) for algorithm in _TRIALS}}
    except NativeUnavailable as error:
        return {"missing": str(error)}
    except Exception as error:
        return {"failed": f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"}


if __name__ == "__main__":
    outcome = check(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
    Path(sys.argv[4]).write_text(json.dumps(outcome), encoding="utf-8")
