"""Which entries of a space have bounds, and keeping tensors within bounds."""

import numpy as np
from mindspore import Tensor, ops

_NO_BOUND = 1e30  # environments write the largest float for infinity


def has_bounds(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(low), np.abs(high)) < _NO_BOUND


def clip(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    return ops.minimum(ops.maximum(x, low), high)
