"""The Trainer that the built-in algorithms share: one call of collecting, and one of evaluating."""

import contextlib
import os
from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from msrl.algorithms import workers
from msrl.algorithms.assembly import assemble
from msrl.algorithms.parts import MAX_STEPS, AlgorithmSettings, Setup
from msrl.algorithms.scores import Scores
from msrl.blocks import cluster
from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.policy import Fields
from msrl.blocks.random import seed_sequence
from msrl.blocks.state import clear, snapshot, variable, write, zeros
from msrl.engine.jit import engine_of, jit, resolve_engine
from msrl.errors import UsageError, whole_number
from msrl.trainer.handler import EVAL, MSRL
from msrl.trainer.trainer import Trainer

Tensors = tuple[Tensor, ...]


class Algorithm(Trainer):
    """An algorithm names its Settings, policy and learner; its family (off- or on-policy) gives the loop.

    `policy_class(setup)` is a Policy. `learner_class(policy, setup)` is a Cell that takes a batch and the
    Commander's settings and makes one update.
    """

    Settings: ClassVar[type[AlgorithmSettings]]
    policy_class: ClassVar[Any]
    learner_class: ClassVar[Any]
    action_kinds: ClassVar[tuple[str, ...]]
    remembered: ClassVar[tuple[str, ...]] = ()  # what `explore` gives beside "action", to be stored with it
    needs_bounds: ClassVar[bool] = False
    orthogonal_weights: ClassVar[bool] = False

    @classmethod
    def build(
        cls, env: Any, settings: Any = None, *, seed: int = 0, model: Any = None, engine: str | None = None
    ) -> "Algorithm":
        """A trainer for `env`: an id, an environment or a function that makes one.

        `settings` is a dict, the path of a YAML file or an instance of `cls.Settings`.
        """
        chosen = resolve_engine(engine)
        msrl = cls.handler(env, settings, seed=seed, model=model)
        with contextlib.ExitStack() as on_error:
            on_error.callback(msrl.close)
            trainer = cls(msrl)
            on_error.pop_all()
        if engine:
            trainer.engine = chosen
        return trainer

    @classmethod
    def handler(cls, env: Any, settings: Any = None, *, seed: int = 0, model: Any = None) -> MSRL:
        """The environments, actor, learner and buffer that `cls(msrl)` takes. `build` does both steps."""
        return assemble(cls, env, cls.Settings.resolve(settings), whole_number("seed", seed), model)

    def __init__(self, msrl: MSRL, engine: str | None = None) -> None:
        if not isinstance(msrl, MSRL) or not isinstance(msrl.settings, self.Settings):
            name = type(self).__name__
            raise UsageError(f"{name} takes what {name}.handler(env) gives. Or call {name}.build(env).")
        super().__init__(msrl, engine)
        self.settings: Any = msrl.settings
        self.seed = msrl.seed
        self.n_envs, self.n_workers = msrl.env.n_envs, cluster.size()
        self.clip_reward = self.settings.clip_reward
        self.step_limit = variable(MAX_STEPS, np.int32)
        self.call_steps = variable(0, np.int32)
        self.call_loss = zeros(())
        self.call_updates = zeros(())
        self.scores = Scores(msrl.eval_env, self.settings)
        self.choice_fields = ("action", *self.remembered)
        # MindSpore calls Python from a graph on the CPU alone. Elsewhere Python drives the loop, and the
        # steps between the environment's are compiled one by one.
        on_device = ms.get_context("device_target") != "CPU" or os.environ.get("MSRL_HOST_LOOP") == "1"
        self.host_loop = on_device and not msrl.env.compiled

    # What a family of algorithms gives. A method with a loop or a branch returns a tensor: on the graph
    # engine, None from one is a call into Python.

    @classmethod
    def make_buffer(cls, env: EnvBatch, setup: Setup) -> nn.Cell:
        raise NotImplementedError

    def episode_statistics(self) -> Any:
        raise NotImplementedError

    def choose(self, obs: Tensor) -> Fields:
        raise NotImplementedError

    def observe(self, transition: Fields) -> Tensor:
        """Take in a step that the Commander has counted. Returns whether this call takes another."""
        raise NotImplementedError

    def _batch(self, now: Fields) -> Fields:
        """A batch for the learner, from what the buffer holds. `now` is the Commander's settings."""
        raise UsageError(f"{type(self).__name__} has a loop of its own: check its methods with msrl.check.")

    def finish(self) -> Tensor:
        """Runs after the last step of a call. Returns the call's mean loss."""
        return self.mean_loss()

    # Training.

    def train_one_episode(self) -> tuple[Tensor, Tensor, Tensor, Tensors]:
        """Mean loss, mean return, steps taken, and (episodes ended, their mean length, updates so far)."""
        report = self._episode() if self.host_loop else self._compiled_episode()
        return report if self.n_workers == 1 else workers.pooled(report)

    def _episode(self) -> tuple[Tensor, Tensor, Tensor, Tensors]:
        going = self._begin()
        while going:
            action, choice = self._choose()
            going = self._absorb(choice, self._advance(self.msrl.env, action))
        return self._report()

    def _advance(self, env: Any, action: Tensor) -> Tensors:
        return env.advance_from_python(action) if self.host_loop else env.advance(action)

    @jit
    def _compiled_episode(self) -> tuple[Tensor, Tensor, Tensor, Tensors]:
        return self._episode()

    @jit
    def _begin(self) -> Tensor:
        clear(self.call_steps, self.call_loss, self.call_updates)
        return self.msrl.actor.commander.steps < self.step_limit

    @jit
    def _choose(self) -> tuple[Tensor, Tensors]:
        choice = self.choose(self.msrl.env.obs)
        fields: Tensors = ()
        for name in self.choice_fields:
            fields += (choice[name],)
        return self.msrl.actor.policy.to_env(choice["action"]), fields

    @jit
    def _absorb(self, choice: Tensors, outcome: Tensors) -> Tensor:
        transition = self.msrl.env.commit(outcome)
        for i in range(len(choice)):
            transition[self.choice_fields[i]] = choice[i]
        self.msrl.actor.commander.count_steps(self.n_envs)
        ops.assign(self.call_steps, self.call_steps + self.n_envs)
        return self.observe(transition)

    @jit
    def _report(self) -> tuple[Tensor, Tensor, Tensor, Tensors]:
        loss = self.finish()
        episodes, mean_return, mean_length = self.episode_statistics().report()
        updates = snapshot(self.msrl.actor.commander.updates)
        return loss, mean_return, snapshot(self.call_steps), (episodes, mean_length, updates)

    def learning_reward(self, reward: Tensor) -> Tensor:
        return ops.sign(reward) if self.clip_reward else reward

    def count_update(self, loss: Tensor) -> None:
        self.msrl.actor.commander.count_update()
        ops.assign(self.call_loss, self.call_loss + loss)
        ops.assign(self.call_updates, self.call_updates + 1.0)

    def mean_loss(self) -> Tensor:
        return self.call_loss / ops.maximum(self.call_updates, 1.0)

    # Evaluation.

    def evaluate(self) -> Tensor:
        """The greedy policy's mean return, over the same episodes each time."""
        return self._evaluation() if self.host_loop else self._compiled_evaluation()

    def _evaluation(self) -> Tensor:
        if self.host_loop:
            self.msrl.eval_env.restart_from_python()
        else:
            self.msrl.eval_env.restart()
        going = self._begin_scoring()
        while going:
            going = self._score(self._advance(self.msrl.eval_env, self._greedy()))
        return self.scores.mean()

    @jit
    def _compiled_evaluation(self) -> Tensor:
        return self._evaluation()

    @jit
    def _begin_scoring(self) -> Tensor:
        return self.scores.begin()

    @jit
    def _greedy(self) -> Tensor:
        return self.msrl.actor.policy.to_env(self.msrl.agent_act(EVAL, self.msrl.eval_env.obs)["action"])

    @jit
    def _score(self, outcome: Tensors) -> Tensor:
        return self.scores.count(self.msrl.eval_env.commit(outcome))

    # From Python.

    @property
    def policy(self) -> Any:
        return self.msrl.actor.policy

    @property
    def engine_used(self) -> str | None:
        """ "native" or "graph", once an episode has run."""
        return engine_of(self)

    @property
    def steps(self) -> int:
        """Environment steps so far."""
        return int(self.msrl.actor.commander.steps.asnumpy())

    def stop_at(self, steps: int) -> None:
        """Collect no further than `steps` in all. An on-policy algorithm still finishes its rollout."""
        if steps > MAX_STEPS:
            raise UsageError(f"A run can take at most {MAX_STEPS:,} steps, not {steps:,}.")
        write(self.step_limit, steps)

    def trainable_variables(self) -> dict[str, nn.Cell]:
        return {"policy_net": self.policy}

    def align_workers(self) -> None:
        workers.check_alike(self)
        cluster.copy_from_first(workers.shared_state(self))

    def state_loaded(self) -> None:
        """Call after writing saved state back. A host environment's cannot be saved, so it starts over."""
        if not self.msrl.env.compiled:
            entropy = seed_sequence(cluster.worker_seed(self.seed), f"resume {self.steps}")
            self.msrl.env.reseed(int(entropy.generate_state(1)[0]))
            self.episode_statistics().forget_running()

    def close(self) -> None:
        self.msrl.close()
