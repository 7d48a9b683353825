"""The loss: shown, and watched for NaN."""

import math

from msrl.callbacks.callback import Callback, CallbackParam
from msrl.errors import MsrlError, whole_number


class DivergedError(MsrlError, ValueError):
    """The loss or a weight is NaN or infinite."""


def diverged(what: str, episode: int, cause: str = "") -> DivergedError:
    return DivergedError(
        f"Training stopped in episode {episode}: {what}. {cause and cause + ' '}Earlier checkpoints are "
        "kept. Check the size of the rewards and observations, or fork the run with a lower learning rate."
    )


def check_loss(params: CallbackParam) -> None:
    if not math.isfinite(params.loss):
        what = f"the loss is {'NaN' if math.isnan(params.loss) else 'infinite'}"
        raise diverged(what, params.cur_episode + 1, params._cause())


class LossCallback(Callback):
    """Prints every `print_rate` episodes (0: never). Raises DivergedError at any NaN or infinite loss."""

    first_worker_only = True

    def __init__(self, print_rate: int = 1) -> None:
        self.print_rate = whole_number("print_rate", print_rate)

    def episode_end(self, params: CallbackParam) -> None:
        check_loss(params)
        if params.is_due(self.print_rate):
            print(
                f"Episode {params.cur_episode + 1}: loss is {params.loss:.3f}, "
                f"rewards is {params.total_rewards:.3f}, steps is {params.steps}",
                flush=True,
            )
