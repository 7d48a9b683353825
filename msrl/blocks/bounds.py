"""Which entries of a space have bounds, and keeping tensors within bounds."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.envs.spaces.parts import NO_BOUND
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.blocks.state import variable

_WIDE = 5.0  # a bound beyond this may be nominal
_KNEE, _RAMP = 1.5, 1.5  # in a new policy's standard deviations: to the knee, and from there to the bound
_LARGEST_EXPONENT = 80.0  # whose power is still a float32


def has_bounds(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(low), np.abs(high)) < NO_BOUND


def clip(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    return ops.minimum(ops.maximum(x, low), high)


def is_wide(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Which entries reach far from 0, and to both sides. The useful range may be far smaller.

    One that begins at 0, as for a power or an order, is taken to be real.
    """
    return _reach_far(low, high) & (low < 0) & (high > 0)


def _reach_far(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return has_bounds(low, high) & (low <= 0) & (high >= 0) & (np.maximum(-low, high) > _WIDE)


def _is_open(actions: ActionSpec, action_limit: object) -> bool:
    return bool(actions.dtype == np.float32 and action_limit == "auto")


def may_be_nominal(actions: ActionSpec, action_limit: object) -> bool:
    """Whether some bounds are wide, and the setting has not said what they mean."""
    return _is_open(actions, action_limit) and bool(is_wide(actions.low, actions.high).any())


class Stretch(nn.Cell):
    """Takes a policy's output u to the action sinh(u), for the entries whose bounds are wide.

    Near 0 that is u itself, which suits nominal bounds. Beyond a knee a parabola is added that soon reaches
    the bounds, whatever their unit. So a new policy tries real ones too.
    """

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        self.chosen = variable(is_wide(low, high))
        self.chosen.zero_if_absent = True  # a file without it was trained with linear actions
        self.reach = variable(np.maximum(-low, high).clip(0, NO_BOUND) / _RAMP**2)
        self.reach.zero_if_absent = True

    def construct(self, output: Tensor, linear: Tensor) -> Tensor:
        """`linear` is the action for the other entries."""
        output = clip(output, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        above, below = ops.relu(output - _KNEE), ops.relu(-output - _KNEE)
        stretched = 0.5 * (ops.exp(output) - ops.exp(-output)) + self.reach * (above * above - below * below)
        return self.chosen * stretched + (1.0 - self.chosen) * linear


def stretch(actions: ActionSpec, action_limit: object) -> Stretch | None:
    """Also for a range that begins at 0, since a stored policy may have chosen that entry."""
    is_needed = _is_open(actions, action_limit) and _reach_far(actions.low, actions.high).any()
    return Stretch(actions.low, actions.high) if is_needed else None


class Unscaled(nn.Cell):
    """Takes a policy's output u to the action `origin` + u, for the `chosen` entries."""

    def __init__(self, chosen: np.ndarray, origin: np.ndarray) -> None:
        super().__init__()
        self.chosen, self.origin = variable(chosen), Tensor(origin, ms.float32)
        self.chosen.zero_if_absent = True  # a file without it was trained with none chosen

    def construct(self, output: Tensor, scaled: Tensor) -> Tensor:
        """`scaled` is the action for the other entries."""
        return self.chosen * (self.origin + output) + (1.0 - self.chosen) * scaled


def unscaled(actions: ActionSpec, scale_actions: bool) -> Unscaled | None:
    """For the entries that count in their own units: those without bounds, or all without `scale_actions`.

    They count from 0. Where the space excludes 0, all noise around it would be clipped away, so they count
    from its middle, or from its only bound. None if a Policy's own scaling does just that.
    """
    bounded = has_bounds(actions.low, actions.high)
    low, high = np.where(bounded, actions.low, -1.0), np.where(bounded, actions.high, 1.0)
    centre, radius = (high + low) / 2, (high - low) / 2
    origin = np.where((actions.low > 0) | (actions.high < 0), np.clip(centre, actions.low, actions.high), 0.0)
    chosen = ((origin != centre) | (radius != 1)) & ~(bounded & scale_actions)
    return Unscaled(chosen, origin) if actions.dtype == np.float32 and chosen.any() else None
