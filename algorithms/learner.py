"""The part of an algorithm that makes one update from a batch, and names what came of it."""

from typing import Any

from mindspore import Tensor, nn, ops

from msrl.blocks.modes import in_mode
from msrl.blocks.policy import Fields
from msrl.blocks.state import CheckpointKeys, borrow
from msrl.errors import UsageError


class Learner(nn.Cell):
    """A subclass defines `learn`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._has_own_construct = type(self).construct is not Learner.construct

    def checkpoint_keys(self) -> CheckpointKeys:
        """For members that checkpoints know by another name than their attribute's. See `named_state`."""
        return {}

    def keep_policy(self, policy: Any) -> None:
        """Sets `policy`, for losses, and `acting`, for targets. They differ in Dropout and BatchNorm."""
        self.policy = policy
        borrow(self, acting=in_mode(policy, training=False))

    def learn(self, batch: Fields, scheduled: Fields) -> Fields:
        """Make one update. `scheduled` has the schedules' present values, such as "learning_rate".

        Returns the "loss", and any other values to log, by name and in the order of computing: of those that
        go NaN in one update, the first is blamed. Prioritised replay needs "errors" too, one for each row,
        which are not logged.
        """
        raise NotImplementedError("A Learner must define learn(batch, scheduled).")

    def construct(self, batch: Fields, scheduled: Fields) -> Any:
        """`learn`, with its result by position: the loss, or the loss and the errors."""
        values = self.learn(batch, scheduled)
        return (values["loss"], values["errors"]) if "errors" in values else values["loss"]


def inherits(learner: Learner, *methods: str) -> bool:
    """Whether these methods are msrl's own. Diagnostics that repeat a part of a loss hold only for that."""
    return all(getattr(type(learner), name).__module__.startswith("msrl.") for name in methods)


def grad_norm(optimizer: Any) -> Any:
    """Of its last step. None for an optimiser that keeps none, which a subclass may have put in."""
    return getattr(optimizer, "grad_norm", None)


def update_with(learner: Any, batch: Fields, scheduled: Fields) -> Fields:
    """One update, with its values by name, however this learner returns them."""
    if getattr(learner, "_has_own_construct", True):
        return named(learner(batch, scheduled))
    return named(learner.learn(batch, scheduled))


def named(result: Any) -> Fields:
    """A learner's result as a dict. It may be one, or a loss, or the loss and the errors."""
    if isinstance(result, Tensor):
        return {"loss": result}
    if isinstance(result, (tuple, list)):
        return {"loss": result[0], "errors": result[1]} if len(result) > 1 else {"loss": result[0]}
    if isinstance(result, (int, float)):
        return {"loss": result}
    _require_loss(tuple(result.keys()) if isinstance(result, dict) else None)
    return result


@ops.constexpr
def _require_loss(names: tuple[str, ...] | None) -> None:
    if "loss" not in (names or ()):
        found = "no dict" if names is None else f"only {list(names)}"
        raise UsageError(f'A learner must return a dict with a "loss", but this one returned {found}.')


@ops.constexpr
def require_errors(shape: tuple[int, ...] | None, rows: int) -> None:
    """Refuse, while compiling, a learner whose errors cannot serve as priorities."""
    if shape != (rows,):
        found = "none" if shape is None else f"shape {list(shape)}"
        raise UsageError(
            f'prioritized_replay needs the learner to return "errors" of shape [{rows}], one for each row, '
            f"but it returned {found}."
        )
