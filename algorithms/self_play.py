"""Self-play in a game of two who take turns: against the present policy, and a pool of earlier ones."""

from typing import Annotated, Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from pydantic import BeforeValidator, Field

from msrl.algorithms.credit import AgentCredit
from msrl.blocks.cluster import worker_seed
from msrl.blocks.commander import MAX_STEPS
from msrl.blocks.envs.agents.games import opponent_name
from msrl.blocks.integers import remainder
from msrl.blocks.losses import advantages
from msrl.blocks.memory import require_memory
from msrl.blocks.optimizers import Target
from msrl.blocks.policy import Fields
from msrl.blocks.random import RandomStream
from msrl.blocks.settings import Count, Real, Settings
from msrl.blocks.state import (
    borrow,
    increase,
    numpy_dtype,
    set_counts,
    set_hyperparameters,
    variable,
    write,
    zeros,
)
from msrl.trainer.handler import MSRL


class SelfPlaySettings(Settings):
    """A mixin for the algorithms that learn games."""

    plays_games: ClassVar[bool] = True

    opponent_pool: Count = Field(20, ge=1, le=1000, description="Self-play: earlier policies that are kept")
    opponent_interval: Count | None = Field(
        None, ge=1, le=MAX_STEPS, description="Steps between two of them; none: total_steps / opponent_pool"
    )
    opponent_share: Real = Field(
        0.5, ge=0, le=1, description="Share of the games against one of them, and not the present policy"
    )
    eval_opponent: Annotated[str, BeforeValidator(opponent_name)] = Field(
        "random", min_length=1, description="In evaluations: random, file.py:function or a run's folder"
    )


class _Snapshots(nn.Cell):
    def __init__(self, size: int, weight: Any) -> None:
        super().__init__()
        self.values = zeros((size, *weight.shape), numpy_dtype(weight))


class Pool(nn.Cell):
    """The last `size` snapshots of a policy. `drawn.net` is one of them."""

    def __init__(self, policy: nn.Cell, size: int, interval: int) -> None:
        super().__init__()
        self.drawn, self.size = Target(policy, 1.0), size
        set_counts(self, interval=interval)
        require_memory(4 * size * sum(each.size for each in self.drawn.sources), f"opponent_pool={size}")
        self.snapshots = nn.CellList([_Snapshots(size, each) for each in self.drawn.sources])
        self.count, self.last_step = variable(0, np.int32), variable(0, np.int32)

    def add_if_due(self, steps: Tensor) -> None:
        if ops.logical_or(self.count == 0, steps - self.last_step >= self.interval):
            slot = remainder(self.count, self.size).reshape(1)
            for snapshots, source in zip(self.snapshots, self.drawn.sources, strict=True):
                ops.scatter_update(snapshots.values, slot, source.expand_dims(0))
            increase(self.count, 1)
            ops.assign(self.last_step, steps)

    def draw(self, random: RandomStream) -> None:
        slot = random.integers((1,), ops.minimum(self.count, self.size))
        for snapshots, weight in zip(self.snapshots, self.drawn.copies, strict=True):
            ops.assign(weight, ops.gather(snapshots.values, slot, 0).reshape(weight.shape))


class SelfPlay(AgentCredit):
    """Each rollout draws an opponent from the pool, and each game whether it plays, and in which seat.

    The policy learns from the other seats' moves. A step is one move, and `gamma` counts a player's own.
    """

    def __init__(self, msrl: MSRL) -> None:
        super().__init__(msrl)
        s = msrl.settings
        interval = s.opponent_interval or max(s.total_steps // s.opponent_pool, 1)
        self.pool = Pool(msrl.actor.policy, s.opponent_pool, interval)
        self.random = RandomStream(worker_seed(msrl.seed), "opponents")
        self.seats = zeros((self.n_envs, 2))  # 1 where the opponent sits
        borrow(self, env=msrl.env)
        set_hyperparameters(self, share=s.opponent_share)

    def begin_rollout(self, steps: Tensor) -> None:
        self.pool.add_if_due(steps)
        self.pool.draw(self.random)

    def settings_changed(self, names: list[str]) -> None:
        if "opponent_pool" in names:  # the old snapshots did not fit
            write(self.pool.count, 0)

    def with_opponents(self, choice: Fields, obs: Tensor, commander: Any) -> Fields:
        draw, half = self.random.uniform((self.n_envs,)), 0.5 * self.share
        drawn = ops.stack([sits.astype(ms.float32) for sits in (draw < half, draw > 1.0 - half)], 1)
        seats = ops.where(self.env.first.reshape(-1, 1), drawn, self.seats)
        ops.assign(self.seats, seats)
        theirs = self.pool.drawn.net.explore(obs, self.random, commander())["action"]
        is_theirs = ops.repeat_elements(seats, theirs.shape[1] // 2, 1) > 0.0
        return choice | {"action": ops.select(is_theirs, theirs, choice["action"]), "is_opponent": seats}

    def learns(self, steps: Fields) -> Tensor:
        return steps["active"] * (1.0 - steps["is_opponent"])

    def advantages(self, rollout: Fields, reward: Tensor, next_value: Tensor) -> Tensor:
        """A waiting player has the value 0 and no discount, so its sums run from one move to its next."""
        ended = rollout["agent_terminated"] + rollout["agent_truncated"]
        is_over = ops.logical_or(rollout["terminated"], rollout["truncated"]).astype(ms.float32)
        reward, value, next_value, done, moved, waits = self.by_time(
            reward,
            rollout["value"] * rollout["active"],
            next_value * (rollout["next_active"] + rollout["agent_truncated"]),
            ops.maximum(ended, is_over.reshape(-1, 1)),
            rollout["active"],
            1.0 - rollout["next_active"] - ended,
        )
        # Who is waiting when the rollout ends keeps the value of its last move.
        time = Tensor(np.arange(1, value.shape[0] + 1, dtype=np.float32)[:, None])
        last_value = (value * (time == ops.amax(time * moved, 0)).astype(ms.float32)).sum(0)
        next_value = ops.concat((next_value[:-1], next_value[-1:] + waits[-1:] * last_value))
        gamma, gae_lambda = (waits + (1.0 - waits) * each for each in (self.gamma, self.gae_lambda))
        return (advantages(reward, value, next_value, done, gamma, gae_lambda) * moved).reshape(-1, 2)
