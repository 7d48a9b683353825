"""Steps a batch of one CompiledEnv inside the graph: its state, resets, time limit and `info`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from msrl.blocks.envs.agents.layout import ACTIVE, STATUS
from msrl.blocks.envs.batch import EnvBatch, Outcome, anywhere
from msrl.blocks.envs.compiled import DTYPES, CheckedRules, CompiledEnv, State, each_part, users_rules
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.episode_info import SUCCESS, InfoSums
from msrl.blocks.envs.options import PLAIN, EnvOptions
from msrl.blocks.envs.space_record import in_order_of
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.random import RandomStream
from msrl.blocks.state import CheckpointKeys, borrow, increase, snapshot, unstored, write, zeros
from msrl.engine.jit import dry_run
from msrl.errors import UsageError, suggestion


class _NamedState(nn.Cell):
    def __init__(self, parts: dict[str, Parameter]) -> None:
        super().__init__()
        borrow(self, parts=parts)
        for number, part in enumerate(parts.values()):  # a user's name may be that of a Cell's own attribute
            setattr(self, f"part{number}", part)

    def checkpoint_keys(self) -> CheckpointKeys:
        return self.parts


class _Encoding(nn.Cell):
    """Observations as `ObservationSpec.encode` gives them, in operators."""

    def __init__(self, spec: ObservationSpec, rules: CheckedRules) -> None:
        super().__init__()
        places = {keys: place for place, (keys, _) in enumerate(rules.leaves)}
        borrow(self, parts=[(places[part.keys], part) for part in spec.parts])
        self.shape, self.dtype = (rules.n_envs, *spec.shape), DTYPES[spec.dtype.name]

    def _flat(self, x: Tensor, part: Any) -> Tensor:
        rows = self.shape[0]
        if part.one_hot:
            x = x.astype(ms.int32).reshape(rows, -1)
            flags = [
                x[:, k : k + 1] == Tensor(np.array(values, np.int32)) for k, values in enumerate(part.one_hot)
            ]
            return _joined([each.astype(self.dtype) for each in flags])
        x = x.astype(ms.float32).transpose(0, *(axis + 1 for axis in part.axes)) if part.axes else x
        return x.reshape(rows, -1).astype(self.dtype)

    def construct(self, observation: list[Tensor], *mask: Tensor) -> Tensor:
        columns = [self._flat(observation[place], part) for place, part in self.parts]
        return _joined([*columns, *(each.astype(self.dtype) for each in mask)]).reshape(self.shape)


def _joined(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else ops.concat(columns, 1)


class _FinalInfo(nn.Cell):
    """Sums `info` over the episodes that end."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        super().__init__()
        self.asked, self.keys = keys, tuple(dict.fromkeys((SUCCESS, *keys)))
        borrow(self, sums=unstored(np.zeros((2, 1 + len(self.keys)))))  # totals and counts, episodes first

    def add(self, info: dict[str, Tensor], ended: Tensor) -> None:
        for key in (key for key in self.asked if key not in info):
            raise UsageError(f"info_keys names {key!r}, which info() does not give. {suggestion(key, info)}")
        count, zero = ended.astype(ms.float32).sum(), Tensor(0.0, ms.float32)
        totals = [
            ops.where(ended, info[key].astype(ms.float32), 0.0).sum() if key in info else zero
            for key in self.keys
        ]
        counts = [count if key in info else zero for key in self.keys]
        increase(self.sums, ops.stack([count, *totals, count, *counts]).reshape(self.sums.shape))

    def take(self) -> InfoSums:
        (episodes, _), *columns = self.sums.asnumpy().T.tolist()
        write(self.sums, np.zeros(self.sums.shape))
        totals = {key: (total, int(n)) for key, (total, n) in zip(self.keys, columns, strict=True) if n}
        return InfoSums(int(episodes), totals)


class CompiledBatch(EnvBatch):
    """A batch of one CompiledEnv. All of its state is in Parameters."""

    compiled = True

    def __init__(
        self, env: CompiledEnv, n_envs: int, seed: int, purpose: str, options: EnvOptions = PLAIN
    ) -> None:
        rules, space = CheckedRules(env, n_envs, options.predates_checks), env.observation_space
        space = in_order_of(space, options.key_order[0]) if options.key_order else space
        spec = ObservationSpec.of(space, rules.mask_size, float_images=options.float_images)
        spec = dataclasses.replace(spec, masked_actions=env.action_space)
        super().__init__(n_envs, spec, ActionSpec.of(env.action_space), env.max_episode_steps)
        self.rules, self.encoding = rules, _Encoding(spec, rules)
        self.random = RandomStream(seed, f"environments/{purpose}")
        parts = each_part(lambda kind: zeros((n_envs, *kind.shape), kind.base), rules.layout)
        self.state = _NamedState(parts) if isinstance(parts, dict) else parts
        self.elapsed = zeros((n_envs,), np.int32)
        self.no_steps = Tensor(np.zeros(n_envs, np.int32))
        self.nowhere = Tensor(np.zeros(n_envs, np.bool_))
        self.time_limit = int(env.max_episode_steps or 0)
        self.has_info = rules.has_info and purpose != "eval"
        self.final_info = _FinalInfo(options.info_keys) if self.has_info else None
        borrow(self, choices=list(self._masked_choices()))
        borrow(self, dead_ends=unstored(0.0) if self.choices else None)  # states with no allowed action
        self.reseed(seed)

    def _state_parts(self) -> State:
        return self.state.parts if isinstance(self.state, _NamedState) else self.state

    def _observe(self, state: State, is_acted_on: bool = False) -> Tensor:
        mask = (self.rules.action_mask(state),) if self.rules.mask_size else ()
        obs = self.encoding(self.rules.observation(state), *mask)
        for columns, active in self.choices if is_acted_on else ():
            is_stuck = 1.0 - ops.amax(obs[:, columns], 1)
            increase(self.dead_ends, (is_stuck if active is None else is_stuck * obs[:, active]).sum())
        return obs

    def _masked_choices(self) -> Iterator[tuple[slice, int | None]]:
        """The columns of each one's flags, and with several agents the one that says who is to act."""
        spec, masks = self.observation_spec, list[Any]()
        if spec.mask_size:
            masks.append((spec.shape[0] - spec.mask_size, self.action_spec.choices, None))
        for member in self.agents.members if self.agents else ():
            if self.agents and member.mask_size:
                flags, status = (self.agents.columns(*member.keys, key) for key in (MASK_KEY, STATUS))
                masks.append((flags.start, member.actions.choices, status[ACTIVE]))
        for first, choices, active in masks:
            ends = itertools.accumulate(choices, initial=first)
            yield from ((slice(*pair), active) for pair in itertools.pairwise(ends))

    def _initial_state(self) -> State:
        return self.rules.initial_state(self.random.uniform(self.rules.reset_shape))

    def advance(self, action: Tensor) -> Outcome:
        noise = self.random.uniform(self.rules.noise_shape) if self.rules.noise_shape[1] else None
        state, reward, terminated = self.rules.transition(
            each_part(snapshot, self._state_parts()), action, noise
        )
        elapsed = self.elapsed + 1
        truncated = elapsed >= self.time_limit if self.time_limit > 0 else self.nowhere
        ended = ops.logical_or(terminated, truncated)

        def begun_again(new: Tensor, old: Tensor) -> Tensor:
            rows = ended.reshape(-1, *[1] * (old.ndim - 1))
            return ops.select(ops.broadcast_to(rows, old.shape), new, old)

        following = state
        if anywhere(ended):
            following = each_part(begun_again, self._initial_state(), state)
            elapsed = ops.select(ended, self.no_steps, elapsed)
            if self.final_info is not None:
                self.final_info.add(self.rules.info(state), ended)
        else:
            self.random.skip()
        each_part(ops.assign, self._state_parts(), following)
        ops.assign(self.elapsed, elapsed)
        return Outcome(self._observe(state), reward, terminated, truncated, self._observe(following, True))

    def restart(self) -> None:
        self.random.rewind()
        state = self._initial_state()
        each_part(ops.assign, self._state_parts(), state)
        ops.assign(self.elapsed, self.no_steps)
        ops.assign(self.obs, self._observe(state, True))
        ops.assign(self.first, self.everywhere)

    def reseed(self, seed: int) -> None:
        self.random.reseed(seed)
        try:
            self.restart()
            self._wait()
        except (RuntimeError, TypeError, ValueError):  # from an eager operator, which names no line
            self.try_rules()
            raise

    def try_rules(self) -> None:
        """Raises what compiling them would."""
        spec = self.action_spec
        dry_run(self.restart)
        dry_run(self.advance, np.zeros((self.n_envs, *spec.shape), spec.dtype))

    def take_info(self) -> InfoSums:
        return InfoSums() if self.final_info is None else self.final_info.take()

    def given_spaces(self) -> tuple[Any, Any]:
        return self.rules.env.observation_space, self.rules.env.action_space

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        """A graph on a card cannot raise, so a mask that allowed nothing is reported afterwards."""
        yield
        if self.dead_ends is not None and self.dead_ends.asnumpy():
            write(self.dead_ends, 0)
            raise EnvError(
                f"The action mask of {self.rules.env_name} allows nothing, and the episode goes on."
            )

    def apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        """One object has the rules of all the environments. A graph sees only its Parameters change."""
        env = users_rules(self.rules.env)
        found = getattr(env, name, None)
        if operation == "get" and hasattr(env, name):
            return [found.asnumpy().copy() if isinstance(found, Parameter) else found] * self.n_envs
        if operation == "set" and isinstance(found, Parameter):
            self._wait()
            write(found, np.broadcast_to(arguments[0], found.shape))
            return []
        raise UsageError(
            f"{type(env).__name__} is compiled, so only its Parameters can change, and {name!r} is none. "
            "For one of Gymnasium's ids, set env_backend: gymnasium."
        )
