"""Check that msrun workers solve CartPole-v1 with PPO and DQN, and end with the same weights to the bit.

    python scripts/workers_test.py [--workers 2] [--seed 0] [--engine graph] [--device Ascend]

Each algorithm trains with its recipe until an evaluation reaches 500. The policy is then scored on 100 other
episodes of Gymnasium's own CartPole-v1, where 475 counts as solved.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import msrl
from msrl.blocks.storage.array_file import read_array

_SOLVED = 475
_LEARNT = ("msrl.actor.policy.", "msrl.learner.")


def newest_state(checkpoints: Path) -> dict[str, bytes]:
    """The weights, targets and optimiser moments that a worker saved last."""
    folder = max(checkpoints.iterdir())
    state = {}
    with (folder / "state.bin").open("rb") as file:
        for key, entry in json.loads((folder / "manifest.json").read_bytes())["parts"]["state"].items():
            state[key] = np.zeros(entry["shape"], entry["dtype"])
            read_array(file, entry, state[key])
    return {key: array.tobytes() for key, array in state.items() if key.startswith(_LEARNT)}


def check(algorithm: str, workers: int, passed: list[str], folder: Path) -> bool:
    run, launcher = folder / algorithm, Path(__file__).with_name("run_workers.py")
    command = [sys.executable, str(launcher), algorithm, "CartPole-v1", f"--workers={workers}", *passed]
    command += [f"--out={run}", f"--logs={folder / 'logs'}", "--target-return=500", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        return False
    result = json.loads(done.stdout)
    first = newest_state(run / "checkpoints")
    same = bool(first) and all(newest_state(run / "workers" / str(k)) == first for k in range(1, workers))
    score = msrl.load_policy(run).batch_evaluate(n_evaluator_episode=100).eval_value
    print(
        f"{algorithm}: mean return {score:.1f} after {result['steps']:,} steps of each of {workers} workers, "
        f"on the {result['engine']} engine; {len(first)} arrays {'are identical' if same else 'DIFFER'}.",
        flush=True,
    )
    return same and score >= _SOLVED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    options, passed = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        results = [check(algorithm, options.workers, passed, Path(folder)) for algorithm in ("PPO", "DQN")]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
