"""The one loop that acts, steps environments and counts, for training and for evaluation."""

from typing import Any, NamedTuple

from mindspore import Tensor, nn, ops

from msrl.blocks.envs.agents.games import RANDOM
from msrl.blocks.envs.batch import Outcome, graphs_call_python
from msrl.blocks.policy import Fields, PolicyState
from msrl.blocks.state import CheckpointKeys, borrow, clear, increase, snapshot
from msrl.engine.jit import in_graph, jit
from msrl.trainer.handler import EVAL, MSRL
from msrl.trainer.scores import Scores


class Counts(NamedTuple):
    episodes: Any  # that ended in the call
    mean_length: Any  # of those
    updates: Any  # of the whole run


class Report(NamedTuple):
    """What one call of `train_one_episode` came to."""

    loss: Any  # the mean over its updates
    mean_return: Any
    steps: Any
    counts: Counts


class Collector(nn.Cell):
    """Steps environments, which reset themselves, until `record` says to stop. It keeps the policy's state.

    `run` is usually a part of one compiled call. Where a graph cannot call the environments, `host_loop` is
    set: Python then runs it, and each method between two steps is a compiled call of its own.
    """

    def __init__(self, env: Any, state: PolicyState) -> None:
        super().__init__()
        borrow(self, env=env)
        self.state, self.host_loop = state, not (env.compiled or graphs_call_python())

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"": self.state}

    def run(self, trainer: Any) -> Any:
        if not in_graph():
            self.engine, self.matmul_precision = trainer.engine, trainer.matmul_precision
        going = self.begin(trainer)
        while going:
            going = self.step(trainer)
        return self.end(trainer)

    def step(self, trainer: Any) -> Tensor:
        action, choice = self.act(trainer)
        outcome = self.env.advance_from_python(action) if self.host_loop else self.env.advance(action)
        return self.record(trainer, choice, outcome)

    @jit
    def act(self, trainer: Any, obs: Tensor | None = None) -> tuple[Tensor, Fields]:
        """The action in the environment's units, and the policy's whole choice."""
        choice = self.choose(trainer, self.env.obs if obs is None else obs, *self.state(self.env.first))
        self.state.keep(choice)
        return trainer.policy.to_env(choice["action"]), self.to_store(choice)

    def begin(self, trainer: Any) -> Tensor:
        """Returns whether to take a step."""
        raise NotImplementedError

    def choose(self, trainer: Any, obs: Tensor, *state: Tensor) -> Fields:
        raise NotImplementedError

    def to_store(self, choice: Fields) -> Fields:
        return {}

    def record(self, trainer: Any, choice: Fields, outcome: Outcome) -> Tensor:
        """Count a step. Returns whether to take another."""
        raise NotImplementedError

    def end(self, trainer: Any) -> Any:
        raise NotImplementedError


class TrainingCollector(Collector):
    """Takes actions from the trainer's `choose`, and gives whole steps to its `observe`."""

    def __init__(self, msrl: MSRL) -> None:
        super().__init__(msrl.env, msrl.policy_state)
        self.names = tuple(field.name for field in msrl.schema or () if field.source != "environment")

    def step(self, trainer: Any) -> Tensor:
        going = super().step(trainer)
        trainer.between_steps()
        return going

    @jit
    def begin(self, trainer: Any) -> Tensor:
        clear(trainer.call_steps)
        trainer.update_log.begin()
        trainer.agent_log.begin()
        return trainer.begin_call()

    def choose(self, trainer: Any, obs: Tensor, *state: Tensor) -> Fields:
        return trainer.choose(obs, *state)

    def to_store(self, choice: Fields) -> Fields:
        return {name: choice[name] for name in self.names if name in choice}

    @jit
    def record(self, trainer: Any, choice: Fields, outcome: Outcome) -> Tensor:
        transition = self.env.commit(outcome) | choice
        trainer.msrl.actor.commander.count_steps(trainer.n_envs)
        increase(trainer.call_steps, trainer.n_envs)
        trainer.episode_statistics().add(transition)
        trainer.agent_log.add(transition)
        return trainer.observe(transition)

    @jit
    def end(self, trainer: Any) -> Report:
        loss, commander = trainer.finish(), trainer.msrl.actor.commander
        scheduled = commander()
        trainer.update_log.note(
            {name: scheduled[name] for name in ("learning_rate", "epsilon") if name in scheduled}
        )
        episodes, mean_return, mean_length = trainer.episode_statistics().report()
        counts = Counts(episodes, mean_length, snapshot(commander.updates))
        return Report(loss, mean_return, snapshot(trainer.call_steps), counts)


class BacklogCollector(TrainingCollector):
    """For a vector that spends a step on each reset. The policy acts ahead of the steps that are recorded."""

    def __init__(self, msrl: MSRL) -> None:
        super().__init__(msrl)
        borrow(self, late=msrl.env.late_steps())

    def step(self, trainer: Any) -> Tensor:
        is_whole, choice, outcome = self.late.advance(*self.act(trainer, self.late.obs), self.host_loop)
        going = ops.logical_not(is_whole)
        if is_whole:
            going = self.record(trainer, choice, outcome)
            trainer.between_steps()
        return going


class EvaluationCollector(Collector):
    """Plays the greedy policy in the evaluation environments, from their first episodes, and scores it."""

    def __init__(self, msrl: MSRL) -> None:
        super().__init__(msrl.eval_env, msrl.actor.policy.greedy_state(msrl.eval_env.n_envs))
        self.state.is_unstored = True
        # An opponent may be a graph too, and one graph cannot call another through Python.
        self.host_loop |= msrl.env.agents is not None and msrl.settings.eval_opponent != RANDOM
        self.scores = Scores(msrl.eval_env, msrl.settings.eval_episodes, msrl.settings.eval_max_steps)

    def checkpoint_keys(self) -> CheckpointKeys:
        return {"": self.scores}

    def run(self, trainer: Any) -> Tensor:
        (self.env.restart_from_python if self.host_loop else self.env.restart)()
        return super().run(trainer)

    @jit
    def begin(self, trainer: Any) -> Tensor:
        return self.scores.begin()

    def choose(self, trainer: Any, obs: Tensor, *state: Tensor) -> Fields:
        return trainer.msrl.agent_act(EVAL, obs, *state)

    @jit
    def record(self, trainer: Any, choice: Fields, outcome: Outcome) -> Tensor:
        return self.scores.count(self.env.commit(outcome))

    def end(self, trainer: Any) -> Tensor:
        return self.scores.mean()
