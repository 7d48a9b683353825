"""`msrl train --check`: compares a run's first update with eager mode."""

import warnings
from typing import Any

from mindspore import nn

from msrl.blocks import cluster
from msrl.blocks.losses import named
from msrl.blocks.policy import Fields
from msrl.blocks.state import named_state
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.engine.check import Snapshot, check
from msrl.engine.jit import jit
from msrl.errors import UsageError


class Update(nn.Cell):
    def __init__(self, trainer: Any) -> None:
        super().__init__(auto_prefix=False)
        self.learner, self.engine = trainer.msrl.learner, trainer.engine

    @jit
    def run(self, batch: Fields, scheduled: Fields) -> Any:
        return named(self.learner(batch, scheduled))


class FirstUpdateCheck(Callback):
    """An update lies deep inside a compiled call, so it is made again once that call has ended.

    The learner goes back to how it began, and gets a batch of the run's own data. Then all is put as it was.
    """

    def __init__(self, trainer: Any) -> None:
        if cluster.size() > 1:
            raise UsageError("--check is for one worker. Check the same command without msrun.")
        self.trainer = trainer
        self._start: Snapshot | None = None

    def _updates(self) -> int:
        return int(self.trainer.msrl.actor.commander.updates.asnumpy())

    def begin(self, params: CallbackParam) -> None:
        self._start, self._before = Snapshot(named_state(self.trainer.msrl.learner).items()), self._updates()

    def episode_end(self, params: CallbackParam) -> None:
        if self._start is None or self._updates() == self._before:
            return
        start, self._start, trainer = self._start, None, self.trainer
        buffer = trainer.msrl.buffer  # which may hold gigabytes, and of which a batch changes only the stream
        stored = {id(p) for name, p in named_state(buffer).items() if not name.startswith("random.")}
        present = Snapshot(item for item in named_state(trainer).items() if id(item[1]) not in stored)
        try:
            start.restore()
            scheduled = trainer.msrl.actor.commander()
            report = check(Update(trainer).run, trainer.draw_batch(scheduled), scheduled)
            print(f"Checked the first update. {report}", flush=True)
        finally:
            present.restore()

    def end(self, params: CallbackParam) -> None:
        if self._start is not None:
            warnings.warn("Nothing was checked: the run ended before its first update.", stacklevel=1)
