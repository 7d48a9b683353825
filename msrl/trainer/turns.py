"""When training makes way for an evaluation, where both play in one and the same environment."""

from typing import Any

from mindspore import Tensor, nn, ops

from msrl.blocks.policy import Fields
from msrl.blocks.state import borrow, unstored, write


class NoTurns(nn.Cell):
    """Evaluation has environments of its own, and may come at any time."""

    def ready_to_evaluate(self, trainer: Any) -> bool:
        return True

    def evaluation_begins(self) -> None:
        pass

    def ends_call(self, trainer: Any, transition: Fields) -> Tensor | bool:
        """Whether training should pause after this step."""
        return False


class Turns(NoTurns):
    """An evaluation waits for the training episode to end, but not past `eval_max_steps` or the run's end."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting_since: int | None = None  # the step at which an evaluation was put off
        borrow(self, is_waiting=unstored(0.0))

    def ready_to_evaluate(self, trainer: Any) -> bool:
        if trainer.msrl.env.first.asnumpy().all() or trainer.steps >= int(trainer.step_limit):
            return True
        if self._waiting_since is None:
            write(self.is_waiting, 1)
            self._waiting_since = trainer.steps
        return bool(trainer.steps - self._waiting_since >= trainer.settings.eval_max_steps)

    def evaluation_begins(self) -> None:
        write(self.is_waiting, 0)
        self._waiting_since = None

    def ends_call(self, trainer: Any, transition: Fields) -> Tensor:
        waits = ops.logical_and(
            self.is_waiting > 0.0, trainer.msrl.actor.commander.steps < trainer.step_limit
        )
        return ops.logical_and(waits, ops.logical_or(transition["terminated"], transition["truncated"])[0])
