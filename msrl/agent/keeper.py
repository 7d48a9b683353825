"""Keeping an agent and its run's folder in step, although the folder is locked only while it trains."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msrl.algorithms.parts import MAX_STEPS
from msrl.blocks.state import named_state, write
from msrl.blocks.storage.run_folder import RunFolder
from msrl.blocks.storage.run_record import RunRecord, load_state
from msrl.callbacks.callback import Callback

_COLUMNS = ("episodes_ended", "length", "updates")  # the fourth result of an Algorithm's episode
_MAY_CHANGE = ("env_workers", "eval_max_steps")  # neither changes what is learnt, or the state's layout


class Keeper:
    """`identity` is what `RunFolder.create` takes to tell this run from another."""

    record_class = RunRecord

    def __init__(self, path: Path, trainer: Any, identity: dict[str, Any], save_buffer: bool) -> None:
        self.run, self.trainer, self.save_buffer = RunFolder(path), trainer, save_buffer
        self._identity = {**identity, "settings": trainer.settings.model_dump(), "may_change": _MAY_CHANGE}
        self._record: RunRecord | None = None
        self._left: Any = None  # the folder as the record left it
        self._held: int | None = 0  # the episode of the set that the trainer holds; None after an error

    def claim(self, resume: bool, overwrite: bool) -> None:
        """Make the folder, or find that it may be used."""
        RunFolder.create(
            self.run.path, **self._identity, resume=resume, overwrite=overwrite, replace_untrained=True
        ).close()

    def read(self) -> None:
        """Put the trainer at the newest set. Its buffer waits until it trains."""
        newest = self.run.checkpoints.newest(skip_parts=["buffer"])
        if newest:
            load_state(self.trainer, newest, buffer=False)
            self._held = newest.episode

    @contextmanager
    def training(self) -> Iterator[RunRecord]:
        """Hold the lock. The trainer goes back to the folder's newest set if it is not there."""
        try:
            record = self._lock()
            self._record = self._held = None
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
            if self._fingerprint() == self._left:
                return self._record
            self.run.close()
        self.run = RunFolder.create(self.run.path, **self._identity, resume=True)
        steps = self.trainer.steps
        weights = [(p, p.asnumpy().copy()) for p in named_state(self.trainer.policy).values()]
        record = self.record_class(self.run, self.trainer, columns=_COLUMNS, save_buffer=self.save_buffer)
        if record.restored is None:
            # A first set gives an error something to go back to, and keeps a warm start's weights.
            record.steps = steps
            record.save()
        elif record.episode == self._held and record.steps == steps:
            for parameter, value in weights:  # the user may have changed them since they were read
                write(parameter, value)
        elif self._held is not None:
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
            self.run.checkpoints.names(),
            self.run.best.names(),
        )
