"""Saving the networks while they train."""

import math
import os
from pathlib import Path
from typing import Any

from msrl.blocks.storage.disk import warn, writing
from msrl.callbacks.callback import Callback, CallbackParam
from msrl.errors import UsageError, whole_number


class CheckpointCallback(Callback):
    """Every `save_per_episode` episodes (0: never), saves `<directory>/<name>/<name>_<episodes done>.ckpt`.

    It keeps the newest `max_ckpt_nums` of each network. Numbered files that are not this run's move to
    `<directory>/earlier-<n>/`. `save_at_end` also saves after the last episode.
    """

    first_worker_only = True

    def __init__(
        self,
        save_per_episode: int = 10,
        directory: str | os.PathLike[str] | None = None,
        max_ckpt_nums: int = 5,
        *,
        save_at_end: bool = False,
    ) -> None:
        if not isinstance(directory, (str, os.PathLike, type(None))):
            raise UsageError(f"directory must be a path, not {directory!r}.")
        self.save_per_episode = whole_number("save_per_episode", save_per_episode)
        self.directory = Path("ckpt" if directory is None else directory).expanduser().absolute()
        self.max_ckpt_nums = whole_number("max_ckpt_nums", max_ckpt_nums, least=1)
        self.save_at_end = save_at_end
        self._own: set[Any] = set()  # the stamps of the files that this run wrote, or goes on from
        self._unsaved = False

    def begin(self, params: CallbackParam) -> None:
        if not params.vars:
            raise UsageError(
                "CheckpointCallback has nothing to save: the Trainer must define trainable_variables(), "
                'returning {"name": cell, ...}.'
            )
        with writing(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
        is_own = self.directory.resolve() in params._own_folders
        self._own = self._folder(params).stamps(until=params.cur_episode) if is_own else set()
        self._unsaved = False

    def episode_end(self, params: CallbackParam) -> None:
        self._unsaved = True
        if params.is_due(self.save_per_episode):
            self._save(params)

    def end(self, params: CallbackParam) -> None:
        if self.save_at_end and self._unsaved:
            self._save(params)

    def _folder(self, params: CallbackParam) -> Any:
        # Imported here, since it imports MindSpore and the other callbacks need none.
        from msrl.blocks.storage.network_folder import NetworkFolder

        return NetworkFolder(self.directory, params.vars)

    def _save(self, params: CallbackParam) -> None:
        from msrl.blocks.storage.network_writer import find_non_finite

        episode, self._unsaved = params.cur_episode + 1, False
        bad = find_non_finite(params.vars) if math.isfinite(params.loss) else "the loss"
        if bad:
            warn(f"Episode {episode} is not saved: {bad} is NaN or infinite.")
            return
        folder = self._folder(params)
        folder.set_aside(self._own)
        folder.save(episode)
        folder.prune(self.max_ckpt_nums)
        self._own = folder.stamps(until=episode)
        params._own_folders.add(self.directory.resolve())
