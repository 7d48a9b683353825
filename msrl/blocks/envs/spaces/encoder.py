"""Observations and action masks, checked and encoded step by step. MindSpore is not imported here."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec


class Encoder:
    """For training and for scoring alike, so that neither lets a policy choose a forbidden action."""

    def __init__(self, name: str, observations: ObservationSpec, actions: ActionSpec) -> None:
        self._name, self._spec, self._discrete = name, observations, bool(actions.choices)
        self._starts = np.cumsum((0, *actions.choices[:-1]))
        self.resets_forbid = self.steps_have_masks = False

    def first(self, obs: Any, info: Any) -> np.ndarray:
        """What a reset gave."""
        encoded, mask = self._encode(obs, info, ended=False)
        if (size := self._spec.mask_size) and not self._spec.masks_may_lapse:
            if mask is None:
                raise self._fault(
                    "The policy takes action masks, but reset() gave none. Where every action is allowed, "
                    f"give ones in info[{MASK_KEY!r}]."
                )
            self.resets_forbid = self.resets_forbid or not encoded[-size:].all()
        return encoded

    def following(self, obs: Any, info: Any, ended: bool) -> np.ndarray:
        """What a step gave. One without a mask allows everything, if steps give masks at all."""
        encoded, mask = self._encode(obs, info, ended)
        if mask is not None:
            self.steps_have_masks = True
        elif self.resets_forbid and not self.steps_have_masks and not ended:
            raise self._fault(
                f"reset() forbade some actions, but step() gives no mask. Give info[{MASK_KEY!r}] there too, "
                "with ones where every action is allowed."
            )
        return encoded

    def _encode(self, obs: Any, info: Any, ended: bool) -> tuple[np.ndarray, Any]:
        mask = info.get(MASK_KEY) if self._discrete and isinstance(info, Mapping) else None
        try:
            encoded = self._spec.encode(obs, mask)
        except EnvError as error:
            raise self._fault(str(error)) from None
        if mask is None:
            return encoded, None
        if not self._spec.mask_size:
            raise self._fault(
                "It gave an action mask, and the policy takes none: there was none in training, "
                "or not from its first reset(). Train in an environment that gives masks from the start."
            )
        flags = encoded[-self._spec.mask_size :]
        if not np.maximum.reduceat(flags, self._starts).all():
            if not ended:
                raise self._fault(f"The action mask {mask!r:.120} allows no action, yet the episode goes on.")
            flags[:] = 1  # Nothing acts on a final observation, but a maximum over no actions is NaN.
        return encoded, mask

    def _fault(self, message: str) -> EnvError:
        return EnvError(f"{self._name}: {message}")
