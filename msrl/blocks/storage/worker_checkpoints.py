"""Checkpoints of a run on several workers.

Worker 0 keeps the run's folder as a lone worker would, and sends the others commands. Each of those keeps
its own state in `workers/<rank>/` below it, which need not be the same disk. They save first, so whenever
worker 0 has a checkpoint, the others have its counterpart.
"""

import uuid
from typing import Any

from mindspore import nn

from msrl.blocks import cluster
from msrl.blocks.storage.checkpoint_folder import CheckpointFolder, Owner
from msrl.blocks.storage.checkpoints import Checkpoint
from msrl.blocks.storage.disk import DamagedError, warn, writing
from msrl.blocks.storage.folder import Folder
from msrl.blocks.storage.run_folder import RunLockedError
from msrl.blocks.storage.run_record import RunRecord, load_state, saved_parts

_CHECKPOINTS_KEPT = 3  # the counterparts of worker 0's two, and one that it may not finish


def broadcast_command(what: str, **details: Any) -> None:
    """Worker 0 tells the others what to do next."""
    cluster.share({"do": what, **details})


class DistributedRunRecord(RunRecord):
    """Saves and restores worker 0's checkpoint, after telling the other workers to do so with theirs."""

    def _command(self, what: str, **details: Any) -> None:
        broadcast_command(what, owner=self.run.owner, **details)

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._command("restore", episode=checkpoint.episode, mark=checkpoint.extras["extras"].get("mark"))
        lacking = [str(worker) for worker, found in enumerate(cluster.gather(True)) if not found]
        if lacking and checkpoint.episode:
            warn(
                f"Worker {', '.join(lacking)} has no state from episode {checkpoint.episode}. Going on with "
                "worker 0's networks, and with empty buffers on all workers."
            )
        # Learning starts when the buffer has filled, so a buffer that one lacks is dropped by all.
        load_state(self.trainer, checkpoint, buffer=not lacking)

    def save(self) -> None:
        if not self.is_saved():
            self.extras["mark"] = uuid.uuid4().hex  # an episode's number may recur, in another history
            self._command("save", episode=self.episode, mark=self.extras["mark"], buffer=self.save_buffer)
            cluster.gather(True)
            super().save()


class WorkerCheckpoints:
    """The saved state of a worker other than 0."""

    checkpoints: CheckpointFolder  # as the last command gave them an owner

    def __init__(self, folder: Folder, trainer: nn.Cell) -> None:
        """`folder` is the run's `workers/<rank>`, which this worker holds."""
        self.folder, self.trainer = folder, trainer

    def serve(self) -> dict[str, Any]:
        """Save and restore as worker 0 says. Returns its first command of another kind."""
        while (given := cluster.share())["do"] in ("save", "restore"):
            if not self.folder.locked:
                self._hold()
            self.checkpoints = CheckpointFolder(self.folder.path, Owner(*given["owner"]), self.folder.anchor)
            if given["do"] == "save":
                self._save(given["episode"], given["mark"], given["buffer"])
            else:
                self._restore(given["episode"], given["mark"])
        return dict(given)

    def _hold(self) -> None:
        with writing(self.folder.path):
            self.folder.path.mkdir(parents=True, exist_ok=True)
        if not self.folder.try_lock():
            raise RunLockedError(f"{self.folder.path} is in use by another training. Wait for its end.")

    def _save(self, episode: int, mark: str, buffer: bool) -> None:
        self.checkpoints.save(episode, {}, saved_parts(self.trainer, buffer), {"mark": mark})
        self.checkpoints.remove(self.checkpoints.names()[:-_CHECKPOINTS_KEPT])
        cluster.gather(True)

    def _restore(self, episode: int, mark: str | None) -> None:
        found = self._find(episode, mark)
        everyone = bool(cluster.gather(found is not None).all())
        if found:
            load_state(self.trainer, found, buffer=everyone)
            self.checkpoints.remove(
                [name for name in self.checkpoints.names() if int(name) > int(found.path.name)]
            )

    def _find(self, episode: int, mark: str | None) -> Checkpoint | None:
        for name in self.checkpoints.names():
            try:
                candidate = Checkpoint(self.checkpoints.path / name)
                if (candidate.episode, candidate.extras["mark"]) == (episode, mark):
                    candidate.verify()
                    return candidate
            except DamagedError as error:
                warn(str(error))
        return None
