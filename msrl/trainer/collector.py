"""The one loop that acts, steps environments and counts, for training and for evaluation."""

from typing import Any

from mindspore import Tensor, nn

from msrl.blocks.buffers.statistics import EpisodeStatistics
from msrl.blocks.policy import Fields
from msrl.blocks.schema import Schema, check_fields, expecting
from msrl.blocks.state import clear, increase, snapshot
from msrl.engine.jit import jit

Tensors = tuple[Tensor, ...]


class Collector(nn.Cell):
    """Steps a trainer's environments, which reset themselves, until `take_in` says to stop.

    `run` is usually a part of one compiled call. Where a graph cannot call a Python environment
    (`trainer.host_loop`), Python runs it, and each method between two steps is a compiled call of its own.
    """

    def run(self, trainer: Any) -> Any:
        env = self.environments(trainer)
        going = self.begin(trainer)
        while going:
            action, choice = self.act(trainer)
            outcome = env.advance_from_python(action) if self.from_python(trainer) else env.advance(action)
            going = self.take_in(trainer, choice, outcome)
            if self.from_python(trainer):
                self.between_steps(trainer)
        return self.end(trainer)

    def between_steps(self, trainer: Any) -> None:
        """Runs in Python after each step, where Python drives the loop."""

    def run_from_python(self, trainer: Any) -> Any:
        self.engine = trainer.engine  # for the compiled methods
        self.matmul_precision = getattr(trainer, "matmul_precision", "float32")
        return self.run(trainer)

    def environments(self, trainer: Any) -> Any:
        raise NotImplementedError

    def from_python(self, trainer: Any) -> bool:
        return trainer.host_loop

    def begin(self, trainer: Any) -> Tensor:
        """Returns whether to take a step."""
        raise NotImplementedError

    def act(self, trainer: Any) -> tuple[Tensor, Tensors]:
        """The action in the environment's units, and the fields that the policy fills."""
        raise NotImplementedError

    def take_in(self, trainer: Any, choice: Tensors, outcome: Tensors) -> Tensor:
        """Count a step. Returns whether to take another."""
        raise NotImplementedError

    def end(self, trainer: Any) -> Any:
        raise NotImplementedError


class TrainingCollector(Collector):
    """Takes actions from the trainer's `choose`, and gives whole steps to its `observe`."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.names = tuple(field.name for field in schema.filled_by("policy"))
        self.expected = expecting(schema.filled_by("policy"))

    def environments(self, trainer: Any) -> Any:
        return trainer.msrl.env

    def between_steps(self, trainer: Any) -> None:
        trainer.between_steps()

    @jit
    def begin(self, trainer: Any) -> Tensor:
        clear(trainer.call_steps)
        trainer._log.begin()
        return trainer._begin_call()

    @jit
    def act(self, trainer: Any) -> tuple[Tensor, Tensors]:
        return self._act_on(trainer, trainer.msrl.env.obs)

    def _act_on(self, trainer: Any, obs: Tensor) -> tuple[Tensor, Tensors]:
        choice = check_fields(trainer.choose(obs), self.expected, trainer.n_envs, "The policy")
        fields: Tensors = ()
        for name in self.names:
            fields += (choice[name],)
        return trainer.msrl.actor.policy.to_env(choice["action"]), fields

    @jit
    def take_in(self, trainer: Any, choice: Tensors, outcome: Tensors) -> Tensor:
        transition = self._commit(trainer, choice, outcome)
        statistics = trainer.episode_statistics()
        if isinstance(statistics, EpisodeStatistics) and statistics.has_collector:
            statistics.add(transition)
        return trainer.observe(transition)

    def _commit(self, trainer: Any, choice: Tensors, outcome: Tensors) -> Fields:
        transition = trainer.msrl.env.commit(outcome)
        for i in range(len(choice)):
            transition[self.names[i]] = choice[i]
        trainer.msrl.actor.commander.count_steps(trainer.n_envs)
        increase(trainer.call_steps, trainer.n_envs)
        return transition

    @jit
    def end(self, trainer: Any) -> tuple[Tensor, Tensor, Tensor, Tensors]:
        loss = trainer.finish()
        trainer._log.note(_logged_schedules(trainer.msrl.actor.commander()))
        episodes, mean_return, mean_length = trainer.episode_statistics().report()
        updates = snapshot(trainer.msrl.actor.commander.updates)
        return loss, mean_return, snapshot(trainer.call_steps), (episodes, mean_length, updates)


def _logged_schedules(scheduled: Fields) -> Fields:
    return {name: scheduled[name] for name in ("learning_rate", "epsilon") if name in scheduled}


class BacklogCollector(TrainingCollector):
    """For a vector that spends a step on each reset. The policy acts ahead of the steps that are taken in."""

    def run(self, trainer: Any) -> Any:
        going = self.begin(trainer)
        while going:
            choice, outcome = trainer.msrl.env.advance_through_backlog(lambda obs: self.act_on(trainer, obs))
            going = self.take_in(trainer, choice, outcome)
            self.between_steps(trainer)
        return self.end(trainer)

    @jit
    def act_on(self, trainer: Any, obs: Tensor) -> tuple[Tensor, Tensors]:
        return self._act_on(trainer, obs)


class EvaluationCollector(Collector):
    """Plays the greedy policy on the evaluation environments, and adds up the trainer's `scores`."""

    def environments(self, trainer: Any) -> Any:
        return trainer.msrl.eval_env

    def from_python(self, trainer: Any) -> bool:
        return trainer.host_evaluation

    @jit
    def begin(self, trainer: Any) -> Tensor:
        return trainer.scores.begin()

    @jit
    def act(self, trainer: Any) -> tuple[Tensor, Tensors]:
        action = trainer.choose_greedily(trainer.msrl.eval_env.obs)
        return trainer.msrl.actor.policy.to_env(action), ()

    @jit
    def take_in(self, trainer: Any, choice: Tensors, outcome: Tensors) -> Tensor:
        return trainer.scores.count(trainer.msrl.eval_env.commit(outcome))

    def end(self, trainer: Any) -> Tensor:
        return trainer.scores.mean()
