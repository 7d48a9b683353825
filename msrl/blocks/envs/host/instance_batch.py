"""The training batch whose environments are, or are copies of, instances that their user can still change."""

import contextlib
from collections.abc import Iterator

from msrl.blocks.envs.host.batch import HostBatch


class InstanceBatch(HostBatch):
    """Tells the user's changes from its own: those that it makes happen within `playing`."""

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        originals = self.runner.originals
        originals.pass_on_changes()
        try:
            with super().playing():
                yield
        finally:
            originals.accept()

    def restart_from_python(self) -> None:
        with self.playing():
            super().restart_from_python()
