"""Keeping an agent and its run's folder in step, although the folder is locked only while it trains."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from msrl.agent.runs.origin import Origin
from msrl.agent.runs.stored import find_checkpoint
from msrl.algorithms.parts import MAX_STEPS
from msrl.blocks.state import named_state, write
from msrl.blocks.storage.disk import CheckpointError
from msrl.blocks.storage.metrics import Row
from msrl.blocks.storage.run_folder import RunFolder
from msrl.blocks.storage.run_record import RunRecord, load_state
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.callbacks.run import MetricsCallback

_COLUMNS = ("episodes_ended", "length", "updates")  # the fourth result of an Algorithm's episode
_MAY_CHANGE = ("env_workers", "eval_max_steps")  # neither changes what is learnt, or the state's layout


class Metrics(MetricsCallback):
    """Leaves return and length empty until an episode has ended: 0 is a perfect score in some tasks."""

    def _results(self, params: CallbackParam) -> Row:
        ended, length, updates = params.others
        total, length = (params.total_rewards, length) if length else (None, None)
        return params.loss, total, params.eval_result, ended, length, updates


class RunManager:
    """`identity` is what `RunFolder.create` takes to tell this run from another."""

    record_class = RunRecord

    def __init__(self, path: Path, trainer: Any, identity: dict[str, Any], save_buffer: bool) -> None:
        self.run, self.trainer, self.save_buffer = RunFolder(path), trainer, save_buffer
        may_change = (*_MAY_CHANGE, *trainer.may_change)
        self._identity = {**identity, "settings": trainer.settings.model_dump(), "may_change": may_change}
        self._record: RunRecord | None = None
        self._left: Any = None  # the folder as the record left it
        self._held: int | None = 0  # the episode of the trainer's checkpoint; None after an error
        self._weights_are_new = False  # the user has loaded some since the last training

    def claim(self, resume: bool, overwrite: bool) -> None:
        """Make the folder, or find that it may be used."""
        RunFolder.create(
            self.run.path, **self._identity, resume=resume, overwrite=overwrite, replace_untrained=True
        ).close()

    def read(self) -> None:
        """Put the trainer at the newest checkpoint. Its buffer waits until it trains."""
        newest = self.run.checkpoints.newest(skip_parts=["buffer"])
        if newest:
            load_state(self.trainer, newest, buffer=False)
            self._held = newest.episode

    def origin(self, buffer_was_freed: bool) -> Origin:
        """Where a fork would begin: where training would go on."""
        run = RunFolder.open(self.run.path)
        if self._held is None and not self.run.locked:  # an error left the trainer in the middle of a call
            return Origin.of_checkpoint(*find_checkpoint(run.path))
        holds_buffer = self.run.locked or (self._record is not None and not buffer_was_freed)
        return Origin.of_trainer(run, self.trainer, holds_buffer)

    def save_first_checkpoint(self) -> None:
        with self.training():
            pass

    def weights_loaded(self) -> None:
        """The policy has weights from elsewhere, which the next training keeps, whatever else it restores."""
        self._weights_are_new = True
        self.trainer.networks_loaded()

    @contextmanager
    def training(self) -> Iterator[RunRecord]:
        """Hold the lock. The trainer goes back to the folder's newest checkpoint if it is not there."""
        try:
            record = self._lock()
            self._record = self._held = None
            self._weights_are_new = False
            yield record
            self._record, self._held, self._left = record, record.episode, self._fingerprint()
        finally:
            self.run.close()

    def train(self, callbacks: list[Callback]) -> None:
        """Within `training`: run episodes until a callback stops them."""
        self.trainer.train(MAX_STEPS, callbacks)

    def announce(self, result: dict[str, Any]) -> None:
        """Tell the other workers, where there are any, how training ended."""

    def _lock(self) -> RunRecord:
        if self._record is not None and self.run.path.is_dir():
            self.run.lock()
            # The trainer holds all that a checkpoint does, so it can go on after they were deleted.
            untouched = self._fingerprint() in (self._left, (*self._left[:-1], []))
            if untouched and self._record.steps == self.trainer.steps:
                return self._record
            self.run.close()
        self.run = RunFolder.create(self.run.path, **self._identity, resume=True)
        if not self.run.checkpoints.names() and not self.run.is_untrained():
            raise CheckpointError(
                f"{self.run.path} has trained, but its checkpoints are gone, so it cannot go on. "
                "Start a run in another folder, where load_weights can take this one's best/, "
                "or replace it (--overwrite, overwrite=True)."
            )
        steps, source = self.trainer.steps, self.run.info["extras"].get("forked_from")
        if source and steps < source["steps"] and not self.run.checkpoints.names():
            raise CheckpointError(
                f"{self.run.path} was cut off while being forked from {source['run']}. Fork it again."
            )
        weights = [(p, p.asnumpy().copy()) for p in named_state(self.trainer.policy).values()]
        record = self.record_class(self.run, self.trainer, columns=_COLUMNS, save_buffer=self.save_buffer)
        if record.restored is None:
            # A first checkpoint gives an error something to go back to, and keeps a warm start's weights.
            record.steps, record.seconds = steps, source["seconds"] if source else record.seconds
            record.save()
            return record
        in_step = record.episode == self._held and record.steps == steps
        changed = not all(np.array_equal(parameter.asnumpy(), value) for parameter, value in weights)
        if changed and (in_step or self._weights_are_new):  # by the user, since they were read
            for parameter, value in weights:
                write(parameter, value)
            self.trainer.networks_loaded()
        if not in_step and self._held is not None:
            warnings.warn(
                f"The newest intact checkpoint in {self.run.path} is from step {record.steps:,}, and this "
                f"agent was at step {steps:,}. Going on from the checkpoint.",
                stacklevel=5,
            )
        return record

    def _fingerprint(self) -> Any:
        files = (self.run.config_path, self.run.metrics_path)
        stats = [file.stat() for file in files if file.exists()]
        return (
            [(s.st_size, s.st_mtime_ns) for s in stats],
            self.run.best.names(),
            self.run.checkpoints.names(),
        )
