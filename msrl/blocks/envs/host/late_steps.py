"""A graph's side of a Backlog: the policy acts ahead, and gets back the steps that are whole."""

import functools
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.envs.batch import Outcome
from msrl.blocks.envs.host.backlog import Backlog
from msrl.blocks.state import borrow, unstored, write
from msrl.engine.jit import while_compiling

_READY, _NOT_READY = np.array(True), np.array(False)


class _Exchange:
    """What the graph calls. MindSpore keeps this for ever, so it must not refer to the batch."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.backlog: Backlog

    def __call__(self, action: np.ndarray, *choice: np.ndarray) -> tuple[np.ndarray, ...]:
        """What to act on next, whether a step is whole, and if so its Outcome's fields and its choice."""
        outcome = self._runner.step(action)
        self.backlog.push((*outcome[:4], *outcome[5:], *choice))
        if (popped := self.backlog.pop()) is None:
            return outcome[0], _NOT_READY, *outcome, *choice
        step, following_obs = popped
        return outcome[0], _READY, *step[:4], following_obs, *step[4:]


class LateSteps(nn.Cell):
    """Steps `env`, a HostBatch that `resets_late`. `obs` is what to act on, which is ahead of `env.obs`."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        self.action_type, self.action_shape = env.action_type, env.action_shape
        exchange, (types, shapes) = _Exchange(env.runner), env.outcome_form

        @functools.cache
        def call_for(given_types: tuple[Any, ...], given_shapes: tuple[Any, ...]) -> Any:
            found_types = [types[0], ms.bool_, *types, *given_types[1:]]
            found_shapes = [shapes[0], (), *shapes, *given_shapes[1:]]
            return ops.PyFunc(exchange, list(given_types), list(given_shapes), found_types, found_shapes)

        self.call_for = while_compiling(call_for)
        borrow(self, exchange=exchange, obs=unstored(np.zeros(env.obs.shape), env.observation_spec.dtype))
        self.restarted(env.obs.asnumpy())

    def restarted(self, first_obs: np.ndarray) -> None:
        self.drop_backlog()
        write(self.obs, first_obs)

    def drop_backlog(self) -> None:
        self.exchange.backlog = Backlog(self.action_shape[0])

    def advance(self, action: Tensor, choice: dict[str, Tensor], from_python: bool) -> tuple[Any, ...]:
        """Takes the action. Gives whether a step is whole, and that step's choice and Outcome."""
        given = action.astype(self.action_type).reshape(self.action_shape), *choice.values()
        if from_python:
            obs, is_whole, *rest = (Tensor(x.copy()) for x in self.exchange(*(x.asnumpy() for x in given)))
            write(self.obs, obs.asnumpy())
        else:
            call = self.call_for(tuple(x.dtype for x in given), tuple(x.shape for x in given))
            obs, is_whole, *rest = call(*given)
            ops.assign(self.obs, obs)
        count = len(rest) - len(choice)
        return is_whole, dict(zip(choice, rest[count:], strict=True)), Outcome(*rest[:count])
