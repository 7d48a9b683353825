"""A CompiledEnv with every optional part."""

import mindspore as ms
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from mindspore import Tensor, ops

import msrl

BIG = 2**24 + 1  # no float32 is this


class Boxes(msrl.CompiledEnv):
    """Open each of three boxes once. Box k pays k, and an open one would cost 100."""

    observation_space = Dict(
        open=MultiBinary(3),
        pair=Tuple([Discrete(4, start=BIG), MultiDiscrete([2, 3])]),
        view=Box(0, 255, (4, 5, 2), np.uint8),
    )
    action_space = Discrete(3)
    state_fields = {"open": (bool, (3,)), "training": np.int32, "paid": np.float32}  # noqa: RUF012

    def initial_state(self, uniform):
        zero = uniform[:, 0] * 0
        return {"open": ops.zeros((len(zero), 3)) > 0, "training": zero.astype(ms.int32) + BIG, "paid": zero}

    def transition(self, state, action):
        chosen = action[:, None] == Tensor([0, 1, 2], ms.int32)
        reward = action - 100.0 * ops.logical_and(chosen, state["open"]).astype(ms.float32).sum(1)
        state["open"], state["paid"] = ops.logical_or(chosen, state["open"]), state["paid"] + reward
        state["training"] += 1
        return state, reward, state["training"] == BIG + 3

    def observation(self, state):
        count = state["training"] - BIG
        view = count.reshape(-1, 1, 1, 1) + Tensor(np.arange(40, dtype=np.int32).reshape(4, 5, 2))
        pair = state["training"], ops.stack((count % 2, count % 3), 1)
        return {"open": state["open"], "pair": pair, "view": view}

    def action_mask(self, state):
        return ops.logical_not(state["open"])

    def info(self, state):
        return {"is_success": state["paid"] == 3, "paid": state["paid"]}

    def render(self, state):
        return np.broadcast_to(255 * state["open"].astype(np.uint8), (16, 16, 3))
