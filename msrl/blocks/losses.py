"""Losses and returns that several algorithms share, as pure functions of tensors."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from msrl.errors import UsageError

_SMALLEST = 1e-37  # that a float32 can be divided by


def named(result: Any) -> dict[str, Any]:
    """What a loss or a learner has returned, by name. It may be the loss alone, or with the errors."""
    if isinstance(result, tuple | list):
        return dict(zip(("loss", "errors"), result, strict=False))
    if isinstance(result, Tensor | int | float):
        return {"loss": result}
    if not (isinstance(result, dict) and "loss" in result):
        found = f"only {list(result)}" if isinstance(result, dict) else "no dict"
        raise UsageError(f'A learner must return a dict with a "loss", but this one returned {found}.')
    return result


@ops.constexpr
def same_shape(*shapes: tuple[int, ...]) -> None:
    """Refuse, while compiling, what would broadcast: [B, 1] against [B] trains on nonsense in silence."""
    if len(set(shapes)) > 1:
        raise ValueError(
            f"A loss got tensors of shapes {shapes}, which would broadcast. Give them one shape."
        )


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """The squared difference, element by element."""
    same_shape(prediction.shape, target.shape)
    error = prediction - target
    return error * error


def huber(prediction: Tensor, target: Tensor) -> Tensor:
    """Half the squared difference up to a difference of 1, and linear beyond; element by element."""
    same_shape(prediction.shape, target.shape)
    if prediction.dtype != target.dtype or not ops.is_floating_point(prediction):
        prediction, target = prediction.astype(ms.float32), target.astype(ms.float32)
    return ops.smooth_l1_loss(prediction, target)


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """reward + discount * next_value, all [B]. The discount is 0 after a terminal state."""
    same_shape(reward.shape, discount.shape, next_value.shape)
    return reward + discount * next_value


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


def _without_unweighted(x: Tensor, weight: Tensor | None) -> Tensor:
    """`x` [..., B], where the highest value that counts stands in for those of weight 0."""
    if weight is None:
        return x
    counts = ops.broadcast_to(weight > 0.0, x.shape)
    return ops.where(counts, x, ops.amax(ops.where(counts, x, ops.amin(x)), -1, True))


def standardize(x: Tensor, weight: Tensor | None = None) -> Tensor:
    """`x` [B] with mean 0 and standard deviation 1. Equal values give 0; a batch of one stays as it is.

    `weight` [B] has the mean 1.
    """
    if x.shape[0] == 1:
        return x
    x = _without_unweighted(x, weight)
    x = x - ops.amin(x)  # exactly 0 for equal values, which a rounded mean would not give
    x = x / (ops.amax(x) + _SMALLEST)  # at most 1, so that squares neither overflow nor vanish
    centred = x - _weighted(x, weight).mean()
    return centred / (ops.sqrt(_weighted(centred * centred, weight).sum() / (x.shape[0] - 1.0)) + 1e-8)


def explained_variance(error: Tensor, target: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """1 - var(error) / var(target), both [B], and whether that is defined: the targets may all be equal."""
    both = _without_unweighted(ops.stack((error, target)), weight)
    both = (both - both[:, :1]) / (ops.amax(ops.abs(both)) + _SMALLEST)  # for the reasons of `standardize`
    squares = ops.square(both - _weighted(both, weight).mean(1, True))
    missed, whole = ops.unstack(_weighted(squares, weight).mean(1))
    varies = (whole > 1e-12).astype(ms.float32)  # by more than rounding
    return 1.0 - missed / (whole + (1.0 - varies)), varies


def advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    gamma: Tensor | float,
    gae_lambda: Tensor | float,
) -> Tensor:
    """Generalised advantage estimates. All tensors are float32 [T, n].

    `next_value` is the value of each step's true successor, 0 for a terminal one. `done` is 1 at the last
    step of an episode, however it ended, and cuts the sum there.
    """
    same_shape(reward.shape, value.shape, next_value.shape, done.shape)
    total = reward + gamma * next_value - value
    carry = (gamma * gae_lambda) * (1.0 - done)
    # Each pass doubles the number of later steps that a sum covers, so there are log2(T) passes.
    for span in (2**k for k in range((reward.shape[0] - 1).bit_length())):
        padding = ops.zeros((span, reward.shape[1]), reward.dtype)
        total = total + carry * ops.concat((total[span:], padding))
        carry = carry * ops.concat((carry[span:], padding))
    return total
