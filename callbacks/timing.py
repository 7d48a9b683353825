"""How long episodes take."""

from time import perf_counter

from msrl.callbacks.callback import Callback, CallbackParam
from msrl.errors import whole_number


class TimeCallback(Callback):
    """Every `print_rate` episodes (0: never), prints their mean time without that of other callbacks.

    `fixed_steps_in_episode` replaces the steps that the trainer reports.
    """

    order = -1
    first_worker_only = True

    def __init__(self, print_rate: int = 1, fixed_steps_in_episode: int | None = None) -> None:
        self.print_rate = whole_number("print_rate", print_rate)
        steps = fixed_steps_in_episode
        self.fixed_steps_in_episode = steps and whole_number("fixed_steps_in_episode", steps)
        self._started = self._seconds = 0.0
        self._episodes = self._steps = 0

    def begin(self, params: CallbackParam) -> None:
        self._seconds, self._episodes, self._steps = 0.0, 0, 0

    def episode_begin(self, params: CallbackParam) -> None:
        self._started = perf_counter()

    def episode_end(self, params: CallbackParam) -> None:
        self._seconds += perf_counter() - self._started
        self._episodes += 1
        self._steps += self.fixed_steps_in_episode or params.steps
        if params.is_due(self.print_rate):
            line = (
                f"Episode {params.cur_episode + 1}: {1e3 * self._seconds / self._episodes:.3f} ms an episode"
            )
            if self._steps:
                line += f", {1e3 * self._seconds / self._steps:.3f} ms a step"
            print(line, flush=True)
            self.begin(params)
