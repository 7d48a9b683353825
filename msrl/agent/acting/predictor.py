"""Asking a policy for actions from Python."""

from pathlib import Path
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from msrl.agent.acting import batches
from msrl.agent.acting.agents import AgentReader
from msrl.agent.acting.policy_envs import PolicyEnvs
from msrl.agent.runs.naming import Environment
from msrl.agent.runs.stored import open_run
from msrl.blocks.envs.agents.layout import Agents
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.normalizers import in_reward_units
from msrl.blocks.random import RandomStream, seed_sequence
from msrl.blocks.state import borrow
from msrl.blocks.storage.run_folder import RunFolder
from msrl.callbacks.interrupts import Interrupts
from msrl.engine.jit import jit, on_arrays
from msrl.errors import UsageError, flag

_VALUES = ("value", "q_values")


class _Outputs(nn.Cell):
    def __init__(self, policy: nn.Cell, engine: str | None, commander: Any) -> None:
        super().__init__(auto_prefix=False)
        self.policy = policy
        self.engine = engine
        self.action_place = tuple(policy.output_names).index("action")
        self.random = RandomStream(0, "sampling")  # not the trainer's, whose draws decide what is learnt
        self.random.update_parameters_name("sampling.")
        borrow(self, commander=commander)

    @jit
    def run(self, obs: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        names = (*self.policy.output_names, "next_state")
        outputs = zip(names, self.policy.outputs(obs, *state), strict=False)
        return tuple(in_reward_units(self.policy, x) if name in _VALUES else x for name, x in outputs)

    @jit
    def greedy(self, obs: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The action and any next state. What only the other outputs need, such as a critic, drops out."""
        outputs = self.run(obs, *state)
        return (outputs[self.action_place], *outputs[len(self.policy.output_names) :])

    @jit
    def sample(self, key: Tensor, steps: Tensor, obs: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """With the action that the policy would collect with after `steps`. `key` decides its draws."""
        self.random.restart(key)
        scheduled = self.commander.at(steps, self.commander.updates)
        action = self.policy.to_env(self.policy.explore(obs, self.random, scheduled, *state)["action"])
        outputs = self.run(obs, *state)
        return outputs[: self.action_place] + (action,) + outputs[self.action_place + 1 :]


class Predictor:
    """Gives a policy's outputs for observations as an environment gives them, and makes that environment."""

    _run_id: str
    members: list[Any] | None = None  # the agents that it is for, if it is one group's

    def __init__(
        self, trainer: Any, policy: Any, environment: Environment, path: Path, steps: int = 0
    ) -> None:
        self.path, self.settings, self._steps = path, trainer.settings, steps
        self._environment, self._policy_envs = environment, PolicyEnvs(trainer, environment)
        #: For a policy that was learnt from a table alone, the names of the observation's entries.
        self.columns = self._policy_envs.spaces().columns
        self._engine, self._commander = trainer.engine, trainer.msrl.actor.commander
        self._rng = np.random.default_rng(seed_sequence(trainer.seed, "predict"))
        self.use(policy, trainer.msrl.env.observation_spec, trainer.msrl.env.action_spec)

    def use(self, policy: Any, observations: ObservationSpec, actions: ActionSpec) -> None:
        self.policy, self.observation_spec, self.action_spec = policy, observations, actions
        self.output_names: tuple[str, ...] = tuple(policy.output_names)
        self.state_size: int = getattr(policy, "recurrent_state_size", 0)
        self.agents = Agents.of(observations, actions)  # None for a single agent
        self._reader = self.agents and AgentReader(self.agents, actions, policy)
        self._outputs = _Outputs(policy, self._engine, self._commander)

    @property
    def steps(self) -> int:
        """The environment steps that the policy was trained for."""
        return self._steps

    def _own_folder(self) -> Path:
        """The run's, to write to. Another run may have taken its name since."""
        if self.path.is_file():
            return self.path.parent
        return open_run(self.path, self._run_id).path if RunFolder.is_at(self.path) else self.path

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self._environment.title}, {self.steps:,} steps, in {self.path}>"

    def predict(self, observation: Any, action_mask: Any = None, *, deterministic: bool = True) -> Any:
        """The action for one observation, as the environment takes it: the greedy one, or else a sample.

        `action_mask` is the environment's present mask, unless the observation holds that. A policy that was
        trained with masks needs one. For agents that act at once, all three are dicts by agent.
        """
        self._refuse_if_recurrent()
        return self.act(self.whole_row(observation, action_mask), None, self._draws(deterministic))[0]

    def _draws(self, deterministic: bool) -> np.random.Generator | None:
        return None if flag("deterministic", deterministic) else self._rng

    def act(self, encoded: np.ndarray, state: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        """The action for what `whole_row` gave, and the next state. With `rng`, it is sampled."""
        actions, next_state = self._actions_for(encoded[None], rng, state)
        action = actions[0]
        decoded = self._reader.decode(encoded, action) if self._reader else self.action_spec.decode(action)
        return decoded, next_state

    def _actions_for(self, batch: np.ndarray, rng: np.random.Generator | None, state: Any) -> tuple[Any, Any]:
        if rng is not None:
            results = self.outputs_for(batch, rng, state)
            return results["action"], results.get("next_state")
        found = on_arrays(_Outputs.greedy, self._outputs, self._inputs(batch, state), Interrupts)
        return found[0], None if state is None else found[1]

    def _inputs(self, batch: np.ndarray, state: np.ndarray | None) -> list[np.ndarray]:
        if state is None:
            self._refuse_if_recurrent()
            return [batch]
        return [batch, state]

    def _refuse_if_recurrent(self) -> None:
        if self.state_size:
            raise UsageError(
                "This policy is recurrent, so an action depends on the episode so far. After each reset, "
                "call episode = agent.begin_episode(), and then episode.predict(observation)."
            )

    def begin_episode(self) -> "OngoingEpisode":
        """Call it after each `reset`. What it returns has `predict`, and keeps a recurrent policy's state."""
        return OngoingEpisode(self)

    def predict_batch(
        self, observations: Any, action_masks: Any = None, *, deterministic: bool = True
    ) -> Any:
        """`predict` for a list of observations, or a batch as Gymnasium's vector environments give it.

        The actions come as those environments take them: an array with a row for each, or a dict of arrays.
        For several agents, it takes lists and gives one.
        """
        self._refuse_if_recurrent()
        rng = self._draws(deterministic)
        encoded, spec = batches.encode(self, self._by_name(observations), action_masks), self.action_spec
        actions = [self._actions_for(piece, rng, None)[0] for piece in batches.padded_pieces(encoded)]
        joined = np.concatenate([np.empty((0, *spec.shape), spec.dtype), *actions])
        if self._reader:
            return list(map(self._reader.decode, encoded, joined))
        return batches.decode(spec, joined[: len(encoded)])

    def encode(self, observation: Any, action_mask: Any = None) -> Any:
        """One observation as the array that the policy, and an exported model, takes a batch of.

        For agents that act at once, it is a dict with each agent's array, for the model of its group.
        """
        encoded = self.whole_row(observation, action_mask)
        return self._reader.own_rows(encoded) if self._reader else encoded

    def _by_name(self, given: Any) -> Any:
        """A dict, or a row or a frame of pandas, in the order of `columns`."""
        if not (self.columns and hasattr(given, "keys")):
            return given
        for name in (name for name in self.columns if name not in given):
            raise UsageError(f"The observation lacks {name!r}. The policy takes {', '.join(self.columns)}.")
        return np.stack([np.asarray(given[name]) for name in self.columns], -1)

    def whole_row(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """What `outputs_for` takes a batch of. Unlike `encode`, it has all agents in one array."""
        if self._reader:
            return self._reader.encode(observation, action_mask)
        spec, observation = self.observation_spec, self._by_name(observation)
        if action_mask is not None and not spec.mask_size:
            raise UsageError("This policy takes no action_mask: its environment gave none in training.")
        action_mask = spec.mask_in(observation) if action_mask is None else action_mask
        try:
            encoded = spec.encode(observation, action_mask)
        except EnvError as error:
            hint = " Pass the observation alone, without the info of reset()." * _is_reset_result(observation)
            hint = hint or " This is a batch: give it to predict_batch." * batches.is_batch(spec, observation)
            raise UsageError(f"{error}{hint}") from None
        if spec.mask_size:
            if action_mask is None:
                raise _missing_mask(spec)
            starts = np.cumsum((0, *self.action_spec.choices[:-1]))
            if not np.maximum.reduceat(encoded[-spec.mask_size :], starts).all():
                raise UsageError(f"The action mask {action_mask!r:.120} allows no action.")
        return encoded

    def outputs_for(
        self, batch: np.ndarray, rng: np.random.Generator | None = None, state: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Each of `output_names` for a batch of encoded observations. A new batch size compiles.

        With `rng`, the action is sampled. A recurrent policy takes its `state`, and adds "next_state".
        """
        method: Any = _Outputs.run
        arrays = self._inputs(batch, state)
        names = self.output_names if state is None else (*self.output_names, "next_state")
        if rng is not None:
            key = rng.integers(2**31, size=2, dtype=np.int32)
            method, arrays = _Outputs.sample, [key, np.array(self.steps, np.int32), *arrays]
        # A call on the graph engine takes Ctrl-C away, and Interrupts gives it back.
        return dict(zip(names, on_arrays(method, self._outputs, arrays, Interrupts), strict=True))

    def make_env(self, env: Any = None, *, render_mode: str | None = None) -> Any:
        """A new Gymnasium environment, preprocessed as in training: the policy's own, or else `env`.

        With `exclusive` it is the only one, on loan. Closing it ends the loan. For several agents it is a
        PettingZoo environment.
        """
        return self._policy_envs.for_users(self._policy_envs.named(env, render_mode))

    def make_eval_env(self, *, render_mode: str | None = None) -> Any:
        """Like `make_env`, but the environment that the policy is scored in."""
        return self._policy_envs.for_users(self._policy_envs.for_scoring(render_mode))


class OngoingEpisode:
    """One episode of a policy. `state` [1, size] is what a recurrent one remembers, and None for others."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._seen: np.ndarray | None = None
        self.state = np.zeros((1, predictor.state_size), np.float32) if predictor.state_size else None

    def predict(self, observation: Any, action_mask: Any = None, *, deterministic: bool = True) -> Any:
        """Like the agent's `predict`. Give it each observation of the episode once, in order."""
        encoded = self._predictor.whole_row(observation, action_mask)
        if reader := self._predictor._reader:
            reader.note_newcomers(encoded, self._seen)
        action, self.state = self._predictor.act(encoded, self.state, self._predictor._draws(deterministic))
        self._seen = encoded
        return action


def _missing_mask(spec: ObservationSpec) -> UsageError:
    given = "env.action_masks()" if spec.mask_source == "method" else f"info[{MASK_KEY!r}]"
    return UsageError(
        "This policy was trained with action masks, and without one it may choose a forbidden action. "
        f"Pass action_mask={given}, or {spec.mask_size} ones where every action is allowed. "
        f"An environment from make_env() has the right mask in info[{MASK_KEY!r}], whatever wraps it."
    )


def _is_reset_result(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict)
