"""Hindsight experience replay (Andrychowicz et al., 2017): what an episode reached is taken for its goal."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.envs.batch import graphs_call_python
from msrl.blocks.envs.goals.relabelling import Goals
from msrl.blocks.integers import divide, wrap
from msrl.blocks.policy import Fields
from msrl.blocks.state import borrow, set_hyperparameters, unstored, write

_NEARLY_ALL = 0.9


class HindsightBuffer(ReplayBuffer):
    """In `share` of a batch's rows, the goal is one that was achieved at that step or later in its episode.

    It stores what a ReplayBuffer does, but rewards before `clip_reward`: `goals` clips them once relabelled.
    The environment's own Python gives the rewards of the new goals. Where a graph cannot call that,
    `sample` must follow `draw_goals`, which can be compiled, and `relabel`, which cannot.
    """

    def __init__(self, *arguments: Any, goals: Goals, share: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.achieved, self.desired = ((part.start, part.stop) for part in (goals.achieved, goals.desired))
        self.goal_size, self.slots = self.desired[1] - self.desired[0], self.rows // self.n_envs
        self.samples_in_graph = graphs_call_python()
        asked, answered = (self.batch_size, 3 * self.goal_size + 2), (self.batch_size, 2)
        self.outcomes_of = goals.outcomes
        self.call_outcomes = ops.PyFunc(goals.outcomes, [ms.float32], [asked], [ms.float32], [answered])
        set_hyperparameters(self, share=share)
        # An environment has no more episodes in the ring than rows. So numbers that wrap there are unique.
        borrow(
            self,
            episode=unstored(np.zeros(self.n_envs), np.int32),  # the number of each one under way
            episode_of=unstored(np.zeros(self.rows), np.int32),  # for each row: number * n_envs + environment
            newest_row=unstored(np.zeros(self.rows), np.int32),  # for each of those
            drawn=unstored(np.zeros(self.batch_size), np.int32),
            weight=unstored(np.ones(self.batch_size)),
            goal=unstored(np.zeros((self.batch_size, self.goal_size))),
            outcomes=unstored(np.zeros(answered)),  # the reward and the ending for each new goal
        )

    def add(self, transition: Fields) -> None:
        rows = self.cursor + self.envs
        episode = wrap(self.episode + transition["first"].astype(ms.int32), self.slots)
        places = episode * self.n_envs + self.envs
        ops.assign(self.episode, episode)
        ops.scatter_update(self.episode_of, rows, places)
        ops.scatter_update(self.newest_row, places, rows)
        super().add(transition | {"reward": transition.get("unclipped_reward", transition["reward"])})

    def clip_stored_rewards(self) -> None:
        """They are clipped when they are drawn."""

    def rows_loaded(self) -> None:
        """Where each episode ends is not stored, since it follows from the rows."""
        size, cursor = int(self.size.asnumpy()), int(self.cursor.asnumpy())
        if not size:
            return
        rows = (np.arange(cursor - size, cursor) % self.rows).reshape(-1, self.n_envs)
        first = self.table.floats.asnumpy()[rows, self.table.place("first")] > 0
        episodes = first.cumsum(0) % self.slots
        episode_of, newest_row = np.zeros((2, self.rows), np.int32)
        episode_of[rows] = places = episodes * self.n_envs + np.arange(self.n_envs)
        is_newest = np.vstack([first[1:], np.ones(self.n_envs, bool)])
        newest_row[places[is_newest]] = rows[is_newest]
        write(self.episode, episodes[-1])
        write(self.episode_of, episode_of)
        write(self.newest_row, newest_row)

    def later_rows(self, rows: Tensor, uniform: Tensor) -> Tensor:
        """For each of `rows`, itself or a later one of its episode, all equally likely."""
        newest = ops.gather(self.newest_row, ops.gather(self.episode_of, rows, 0), 0)
        left = divide(wrap(newest - rows, self.rows), self.n_envs, self.rows)[0]
        ahead = ops.minimum((uniform * (left + 1).astype(ms.float32)).astype(ms.int32), left)
        return wrap(rows + ahead * self.n_envs, self.rows)

    def draw_goals(self) -> Tensor:
        """Draw the next batch's rows and goals. Returns what `Goals.outcomes` takes."""
        rows, weight = self.draw()
        uniform = self.random.uniform((2, self.batch_size))
        step, later = self.table.read(rows), self.table.read(self.later_rows(rows, uniform[0]))
        real = step["next_obs"][:, self.desired[0] : self.desired[1]]
        chosen = ops.logical_and(uniform[1] < self.share, self._has_one_goal(step))
        goal = ops.where(chosen.reshape(-1, 1), self._achieved(later["next_obs"]), real)
        ops.assign(self.drawn, rows)
        ops.assign(self.goal, goal)
        if weight is not None:
            ops.assign(self.weight, weight)
        outcome = ops.stack((step["reward"], step["terminated"]), 1)
        return ops.concat((self._achieved(step["next_obs"]), goal, real, outcome), 1)

    def _has_one_goal(self, step: Fields) -> Tensor:
        """False where the goal jumped, as it does after a success: the reward may have been for either goal.

        A goal that moves at nearly every step is taken to be rewarded where the step left it.
        """
        start, stop = self.desired
        moves = ops.amax(ops.abs(step["next_obs"][:, start:stop] - step["obs"][:, start:stop]), 1) > 0.0
        return ops.logical_or(ops.logical_not(moves), moves.astype(ms.float32).mean() > _NEARLY_ALL)

    def relabel(self, goals: Tensor) -> None:
        write(self.outcomes, self.outcomes_of(goals.asnumpy()))

    def sample(self) -> Fields:
        outcomes = self.call_outcomes(self.draw_goals())[0] if self.samples_in_graph else self.outcomes
        batch = self.read(self.drawn + 0)
        # A goal may move within an episode, so a real step keeps both of its own.
        real = batch["next_obs"][:, self.desired[0] : self.desired[1]]
        is_new = ops.amax(ops.abs(self.goal - real), 1, True) > 0.0
        batch["obs"], batch["next_obs"] = (
            self._aimed(batch["obs"], is_new),
            self._aimed(batch["next_obs"], is_new),
        )
        batch["reward"], batch["discount"] = outcomes[:, 0], self.gamma * (1.0 - outcomes[:, 1])
        batch["weight"] = batch["weight"] * self.weight
        return batch

    def _achieved(self, obs: Tensor) -> Tensor:
        return obs[:, self.achieved[0] : self.achieved[1]]

    def _aimed(self, obs: Tensor, is_new: Tensor) -> Tensor:
        """`obs` with the new goals."""
        start, stop = self.desired
        goal = ops.where(is_new, self.goal, obs[:, start:stop])
        before, after = (obs[:, :start],) if start else (), (obs[:, stop:],) if stop < obs.shape[1] else ()
        return ops.concat(before + (goal,) + after, 1)
