"""Scoring the policy while it trains."""

from msrl.callbacks.callback import Callback, CallbackParam
from msrl.errors import whole_number


class EvaluateCallback(Callback):
    """Every `eval_rate` episodes (0: never), evaluates, prints the score and sets `params.eval_result`."""

    first_worker_only = True
    _due = False

    def __init__(self, eval_rate: int = 10) -> None:
        self.eval_rate = whole_number("eval_rate", eval_rate)

    def begin(self, params: CallbackParam) -> None:
        params.eval_rate = self.eval_rate

    def episode_end(self, params: CallbackParam) -> None:
        self._due = self._due or params.is_due(self.eval_rate)
        is_last = params.cur_episode + 1 == params.episodes_num
        if self._due and not params.interrupted and (is_last or params.ready_to_evaluate()):
            self._due = False
            params.eval_result = float(params.evaluate())
            print(
                f"Episode {params.cur_episode + 1}: mean return in evaluation is {params.eval_result:.3f}",
                flush=True,
            )
