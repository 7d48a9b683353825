"""An Agent on several workers. Each runs the same program: worker 0 decides and keeps the run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msrl.agent.runs.manager import RunManager
from msrl.blocks import cluster
from msrl.blocks.commander import MAX_STEPS
from msrl.blocks.storage.folder import Folder
from msrl.blocks.storage.run_record import RunRecord
from msrl.blocks.storage.worker_checkpoints import DistributedRunRecord, WorkerCheckpoints, broadcast_command
from msrl.callbacks.callback import Callback, CallbackParam


class DistributedRunManager(RunManager):
    """Worker 0 trains within `training`, and the others within `follow`."""

    record_class = DistributedRunRecord

    def claim(self, resume: bool, overwrite: bool) -> None:
        with cluster.failing_together():
            if cluster.rank() == 0:
                super().claim(resume, overwrite)

    def read(self) -> None:
        with cluster.failing_together():
            if cluster.rank() == 0:
                super().read()
            if self.envs.restore(cluster.share(self.envs.record())):  # worker 0 has them already
                self.trainer.drop_episodes()
            self.trainer.align_workers()

    def require_same_task(self) -> None:
        with cluster.failing_together():
            super().require_same_task()

    @contextmanager
    def training(self) -> Iterator[RunRecord]:
        with cluster.failing_together(), super().training() as record:
            yield record

    def train(self, callbacks: list[Callback]) -> None:
        broadcast_command("train")
        super().train([*callbacks, _Lead()])

    def announce(self, result: dict[str, Any]) -> None:
        broadcast_command("finish", result=result)

    def follow(self, callbacks: list[Callback]) -> dict[str, Any]:
        """Train for as long as worker 0 does. Returns what it announces."""
        with Folder(self.run.path / "workers" / str(cluster.rank())) as folder, cluster.failing_together():
            checkpoints = WorkerCheckpoints(folder, self.trainer)
            while (given := checkpoints.serve())["do"] == "train":
                self.trainer.train(MAX_STEPS, [*callbacks, _Follow(checkpoints)])
        return dict(given["result"])


def manager_class() -> Any:
    return RunManager if cluster.size() == 1 else DistributedRunManager


class _Lead(Callback):
    """Lets the others go on, once the callbacks that may save have run."""

    order = 9

    def episode_end(self, params: CallbackParam) -> None:
        broadcast_command("go on")

    end = episode_end


class _Follow(Callback):
    order = _Lead.order

    def __init__(self, checkpoints: WorkerCheckpoints) -> None:
        self.checkpoints = checkpoints

    def episode_end(self, params: CallbackParam) -> None:
        self.checkpoints.serve()

    end = episode_end
