"""Count a card's barriers and the bytes that cross to it and back, under emulation. It takes some minutes."""

import ctypes
import os
import tempfile
from pathlib import Path

import numpy as np

import msrl
from benchmarks import pages
from benchmarks.speed.tables import table
from benchmarks.speed.workloads import WORKLOADS, Workload, as_the_peers
from msrl.engine.cuda import emulation
from msrl.engine.private.guards import for_reading

COUNTERS = ("barriers", "uploaded", "downloaded", "downloads")
# Emulation is slow. These change how often an update is made, and not what it is.
SHORT = {
    "A": WORKLOADS["A"].but(learning_starts=4),
    "B": WORKLOADS["B"].but(learning_starts=4),
    "C": WORKLOADS["C"].but(learning_starts=4),
    "D": WORKLOADS["D"].but(n_epochs=1),
    "recurrent": WORKLOADS["recurrent"].but(n_epochs=1, n_envs=2),
}


def row_of(workload: Workload, folder: str) -> list[str]:
    """Of the second call, when all Parameters are on the card."""
    library, settings = emulation.install(), as_the_peers(workload.algorithm) | workload.settings
    kind = msrl.supported_algo[workload.algorithm]
    with kind(workload.env, cfg=settings, exp_name=folder, recipe=False, engine="cuda") as agent:
        trainer = agent.trainer

        def counters() -> np.ndarray:
            found = [ctypes.c_uint64.in_dll(library, f"emulated_{name}").value for name in COUNTERS]
            return np.array([trainer.steps, int(for_reading(trainer.msrl.actor.commander.updates)), *found])

        def call(steps: int) -> np.ndarray:
            trainer.stop_at(trainer.steps + steps)
            before = counters()
            trainer.train(1)
            return counters() - before

        call(6)
        steps, updates, barriers, sent, fetched, copies = call(3).tolist()
    return [
        workload.title,
        f"{steps:,}",
        str(updates),
        f"{barriers:,}",
        f"{sent:,}",
        f"{fetched:,}",
        str(copies),
    ]


def main() -> None:
    os.environ["MSRL_EMULATE_GPU"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        rows = [row_of(workload, f"{folder}/{name}") for name, workload in SHORT.items()]
    text = table(
        ["One call of", "Steps", "Updates", "Barriers", "Bytes sent", "Bytes fetched", "In copies"], rows
    )
    print(text)
    pages.fill(Path(__file__).parents[1] / "docs" / "cuda.md", text)


if __name__ == "__main__":
    main()
