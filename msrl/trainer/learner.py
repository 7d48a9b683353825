"""The part of an algorithm that makes one update from a batch, and names what came of it."""

from typing import Any

from mindspore import nn

from msrl.blocks.modes import in_mode
from msrl.blocks.policy import Fields
from msrl.blocks.state import CheckpointKeys, borrow


class Learner(nn.Cell):
    """A subclass defines `learn`."""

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

    def construct(self, batch: Fields, scheduled: Fields) -> Fields:
        return self.learn(batch, scheduled)

    def stepped(self, steps: int) -> Any:
        """An off-policy loop tells it of every `steps` environment steps, before any learning that is due."""

    def match_targets(self) -> None:
        """Make target networks equal to their sources. Called from Python, after loading weights."""
