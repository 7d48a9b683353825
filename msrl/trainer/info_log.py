"""The columns that come from the environments' `info`: success_rate, and info/KEY for each of info_keys."""

import warnings

from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.host.episode_info import SUCCESS, InfoSums
from msrl.errors import suggestion
from msrl.trainer.update_log import Totals

_PATIENCE = 20  # episodes without a key, before it is taken for a slip of the pen


class InfoLog:
    """`totals` is of the last call. An episode without a key is left out of its mean."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys, self._all, self._warned = keys, InfoSums(), False
        self.totals = self._totals_of(self._all)

    def read(self, env: EnvBatch) -> None:
        """Take in the episodes that have ended since the last time."""
        if not env.has_info:
            return
        sums = env.take_info()
        self._all.merge(sums)
        self.totals = self._totals_of(sums)
        if not self._warned and self._all.episodes >= _PATIENCE:
            self._warned = True
            self._warn_of_missing_keys()

    def _totals_of(self, sums: InfoSums) -> Totals:
        # Many environments set is_success only when it is true. So once it was seen, none is a failure.
        successes = sums.totals.get(SUCCESS, (0.0, 0))[0]
        totals: Totals = {"success_rate": (successes, sums.episodes * (SUCCESS in self._all.totals))}
        return totals | {f"info/{key}": sums.totals.get(key, (0.0, 0)) for key in self.keys}

    def _warn_of_missing_keys(self) -> None:
        found = sorted(self._all.other_keys)
        for key in (key for key in self.keys if key not in self._all.totals):
            warnings.warn(
                f"info_keys names {key!r}, but no episode's last info had it so far. "
                + (suggestion(key, found) if found else "It was empty."),
                EnvWarning,
                stacklevel=1,
            )
