"""The off-policy loop on the graph engine, with the rare work taken out of its steps.

A branch costs MindSpore's runtime as much as ten operators, and a card must finish its queue first.
So steps are taken in stretches without one. Drawing ahead, moving a target network and ending an episode
happen between two stretches. The results are those of the plain loop, `Collector.run`, to the bit.
"""

import operator
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops

from msrl.blocks.buffers.replay import ReplayBuffer
from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.envs.batch import anywhere
from msrl.blocks.envs.compiled import CompiledBatch
from msrl.blocks.policy import Fields
from msrl.blocks.random import ReservedDraws
from msrl.blocks.schema import Schema
from msrl.blocks.state import borrow, snapshot
from msrl.trainer.collector import TrainingCollector
from msrl.trainer.handler import MSRL, Actor


def _is_built_in(cell: nn.Cell) -> bool:
    """Whether it has no method of a user's, from a subclass or set on it."""
    kinds = [kind for kind in type(cell).__mro__ if kind not in nn.Cell.__mro__]
    members = (member for holder in (cell, *kinds) for member in vars(holder).values())
    homes = (member.__module__ or "" for member in members if isinstance(member, FunctionType | MethodType))
    return all(home.startswith(("msrl.", "mindspore.")) for home in homes)


def _parts(trainer: Any) -> tuple[Any, ...]:
    msrl = trainer.msrl
    return trainer.policy, msrl.actor.random, msrl.buffer, msrl.buffer.random, msrl.learner


def allows_stretches(trainer: Any) -> bool:
    """Whether this call may take them.

    Within a stretch some state lags, and each draw is counted on. A user's method could read the one or add
    to the other, so it keeps the plain loop. A model and an environment's rules see only their arguments.
    """
    msrl = trainer.msrl
    loop = (msrl, msrl.actor, msrl.env, msrl.buffer, trainer.statistics)
    if tuple(map(type, loop)) != (MSRL, Actor, CompiledBatch, ReplayBuffer, EpisodeStatistics):
        return False
    # Otherwise the last step of the warm-up is followed by an update.
    warm_up_ends_evenly = max(trainer.learning_starts - trainer.steps, 0) % trainer.n_envs == 0
    is_built_in = all(map(_is_built_in, (trainer, *loop, *_parts(trainer))))
    return warm_up_ends_evenly and is_built_in and trainer.statistics.has_collector


class StretchCollector(TrainingCollector):
    """A branch that it cannot take out, such as that of `train_freq`, stays in the stretch."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.msrl.schema or Schema(trainer.msrl.env, trainer.remembered))
        borrow(self, parts=_parts(trainer))
        policy, exploring, buffer, sampling, _ = self.parts
        draws = len(policy.usual_draws(trainer.n_envs))
        self.exploring = ReservedDraws(exploring, draws) if draws else None
        self.always_learns = trainer.train_freq == trainer.gradient_steps == 1
        draws_evenly = self.always_learns and buffer.priorities is None
        self.sampling = ReservedDraws(sampling, 1) if draws_evenly else None
        # A target may move before the step that it is due in, unless that step could change what it copies.
        is_still = not trainer.normalizers and all(_is_built_in(cell) for _, cell in policy.cells_and_names())
        self.moves_target_early = trainer.learner_counts_steps and is_still
        shape = (1,) if trainer.n_envs == 1 else ()  # as `anywhere` gives
        self.yes, self.no = Tensor(np.ones(shape, bool)), Tensor(np.zeros(shape, bool))

    def is_for(self, trainer: Any) -> bool:
        return all(map(operator.is_, self.parts, _parts(trainer)))

    def run(self, trainer: Any) -> Any:
        going = self.begin(trainer)
        while going:
            start, end = snapshot(trainer.call_steps), self._prepare(trainer)
            if self._is_warming_up(trainer):
                self._step(trainer, trainer.choose(trainer.msrl.env.obs))
            else:
                self._stretch(trainer, end)
            going = self._catch_up(trainer, start)
        return self.end(trainer)

    def _prepare(self, trainer: Any) -> Tensor:
        """Does the rare work that is due. Returns the `call_steps` at which more will be."""
        steps = trainer.call_limit - trainer.call_steps
        if self.moves_target_early:
            trainer.msrl.learner.stepped(trainer.n_envs)
            steps = ops.minimum(steps, trainer.msrl.learner._steps_until_target_moves())
        if self.exploring is not None:
            steps = ops.minimum(steps, self.exploring.reserve() * trainer.n_envs)
        if self.sampling is not None:
            steps = ops.minimum(steps, self.sampling.reserve() * trainer.n_envs)
        return trainer.call_steps + steps

    def _is_warming_up(self, trainer: Any) -> Tensor:
        lacks_rows = trainer.msrl.buffer.size + trainer.n_envs < trainer.rows_to_learn
        return ops.logical_or(trainer.msrl.actor.commander.steps < trainer.learning_starts, lacks_rows)

    def _stretch(self, trainer: Any, end: Tensor) -> Tensor:
        """Steps and learns until `end`, or until an episode ends."""
        # MindSpore copies a Parameter that a step reads twice, so the loop carries the observation.
        obs, going, end = snapshot(trainer.msrl.env.obs), self.yes, end.reshape(self.yes.shape)
        while going:
            obs, ended = self._step(trainer, self._explore(trainer, obs))
            self._learn(trainer)
            going = ops.select(anywhere(ended), self.no, trainer.call_steps < end)
        return going

    def _explore(self, trainer: Any, obs: Tensor) -> Fields:
        if self.exploring is None:
            return trainer._explore(obs)
        return trainer.msrl.actor.policy.explore(obs, self.exploring, trainer.msrl.actor.commander())

    def _step(self, trainer: Any, choice: Fields) -> tuple[Tensor, Tensor]:
        """Returns the next observations, and where an episode has ended."""
        action, fields = self._action_and_fields(trainer, choice)
        transition = self._commit(trainer, fields, trainer.msrl.env.advance_without_resets(action))
        trainer.statistics.add_reward(transition["reward"])
        trainer._store(transition)
        if trainer.learner_counts_steps and not self.moves_target_early:
            trainer.msrl.learner.stepped(trainer.n_envs)
        return transition["next_obs"], ops.logical_or(transition["terminated"], transition["truncated"])

    def _learn(self, trainer: Any) -> Tensor:
        if not self.always_learns:
            trainer._learn_if_due()
        elif self.sampling is None:
            trainer._update()
        else:
            buffer, scheduled = trainer.msrl.buffer, trainer.msrl.actor.commander()
            batch = buffer.read(buffer.draw_evenly(self.sampling))
            trainer._learn_from(trainer._scaled(batch, scheduled), scheduled)
        return trainer.call_steps

    def _catch_up(self, trainer: Any, start: Tensor) -> Tensor:
        """Does what the stretch has left undone. Returns whether this call takes another step."""
        env = trainer.msrl.env
        if self.moves_target_early:
            trainer.msrl.learner.stepped(trainer.call_steps - start - trainer.n_envs)
        if anywhere(env.first):
            env.reset_ended()
            trainer.statistics.end_episodes(env.first)
        return trainer._collecting()
