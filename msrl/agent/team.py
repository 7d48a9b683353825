"""An Agent on several workers. Each runs the same program: worker 0 decides and keeps the run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msrl.agent.keeper import Keeper
from msrl.algorithms.parts import MAX_STEPS
from msrl.blocks import cluster
from msrl.blocks.storage.run_record import RunRecord
from msrl.blocks.storage.worker_sets import LeadingRecord, WorkerSets, order
from msrl.callbacks.callback import Callback, CallbackParam


class TeamKeeper(Keeper):
    """Worker 0 trains within `training`, and the others within `follow`."""

    record_class = LeadingRecord

    def claim(self, resume: bool, overwrite: bool) -> None:
        with cluster.failing_together():
            if cluster.rank() == 0:
                super().claim(resume, overwrite)

    def read(self) -> None:
        with cluster.failing_together():
            if cluster.rank() == 0:
                super().read()
            self.trainer.align_workers()

    @contextmanager
    def training(self) -> Iterator[RunRecord]:
        with cluster.failing_together(), super().training() as record:
            yield record

    def train(self, callbacks: list[Callback]) -> None:
        order("train")
        super().train([*callbacks, _Lead()])

    def announce(self, result: dict[str, Any]) -> None:
        order("finish", result=result)

    def follow(self, callbacks: list[Callback]) -> dict[str, Any]:
        """Train for as long as worker 0 does. Returns what it announces."""
        sets = WorkerSets(self.run.path, self.trainer)
        try:
            with cluster.failing_together():
                while (given := sets.obey())["do"] == "train":
                    self.trainer.train(MAX_STEPS, [*callbacks, _Follow(sets)])
        finally:
            self.trainer.stop_at(MAX_STEPS)
        return dict(given["result"])


def keeper_for(path: Path, trainer: Any, identity: dict[str, Any], save_buffer: bool) -> Any:
    return (Keeper if cluster.size() == 1 else TeamKeeper)(path, trainer, identity, save_buffer)


class _Lead(Callback):
    """Lets the others go on, once the callbacks that may save have run."""

    order = 9

    def episode_end(self, params: CallbackParam) -> None:
        order("go on")

    end = episode_end


class _Follow(Callback):
    order = _Lead.order

    def __init__(self, sets: WorkerSets) -> None:
        self.sets = sets

    def episode_end(self, params: CallbackParam) -> None:
        self.sets.obey()

    end = episode_end
