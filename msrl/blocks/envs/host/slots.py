"""A vector as one environment, whose episodes are dealt to its slots."""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from msrl.blocks.envs.host import simulators, vector
from msrl.blocks.envs.host.layers import Converter, Slots, Transparent, layers
from msrl.blocks.envs.host.prepare import prepare
from msrl.blocks.envs.host.wrappers.returns import RAW_REWARD
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ObservationSpec


class _Members(Transparent, Slots):
    """The lone environments of a SyncVectorEnv. Only the one that has the episode moves."""

    def __init__(self, envs: list[gymnasium.Env]) -> None:
        super().__init__(envs[0])
        self._envs, self._slot = envs, 0
        self._seeds: dict[int, int] = {}  # for each member's first reset after one with a seed

    def deal(self, episode: int) -> None:
        self._slot = episode % len(self._envs)
        self.env = self._envs[self._slot]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._seeds = dict(enumerate(_seeds_from(seed, self._slot, len(self._envs))))
        return self.env.reset(seed=self._seeds.pop(self._slot, None), options=options)


def _seeds_from(seed: int, slot: int, count: int) -> list[int]:
    """Consecutive seeds, of which `slot` has the first."""
    return [seed + (index - slot) % count for index in range(count)]


class _OneSlot(Converter, Slots):
    """One slot of a vector that moves as a whole. A reset begins new episodes in all of them."""

    def __init__(self, env: VectorEnv, frame_stack: int, options: EnvOptions) -> None:
        self._reader = vector.Reader(env, options)
        self.env, self.companions = self._reader.env, env.num_envs - 1
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self._max_episode_steps = vector.time_limit(env)
        self._slot, self._others = 0, list(range(1, env.num_envs))
        self._frames = [deque[Any](maxlen=frame_stack) for _ in range(env.num_envs)]
        self._actions: Sequence[Any] | None = None

    def deal(self, episode: int) -> None:
        if not simulators.slots_are_alike(self.env):
            self._slot = episode % self.env.num_envs
            self._others = [index for index in range(self.env.num_envs) if index != self._slot]

    def usable_seed(self, seed: int) -> int:
        return seed if vector.takes_seed_list(self.env) else vector.usable_seed(seed, self.env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        count = self.env.num_envs
        given: Any = seed and self.usable_seed(seed)
        if seed is not None and vector.takes_seed_list(self.env):
            given = _seeds_from(seed, self._slot, count)
        batch, info = self._reader.reset(seed=given)
        self._masks = list(self._reader.masks(info))
        self._first, self._resetting = np.ones(count, np.bool_), np.zeros(count, np.bool_)
        self._see(batch, range(count))
        return self._frames[self._slot][-1], {MASK_KEY: self._masks[self._slot]}

    def _see(self, batch: Any, indices: Any) -> None:
        for index in indices:
            frames, obs = self._frames[index], copy.deepcopy(vector.row(self.observation_space, batch, index))
            frames.extend([obs] * (frames.maxlen or 1) if self._first[index] else [obs])

    def companion_observations(self, spec: ObservationSpec) -> tuple[np.ndarray, np.ndarray]:
        encoded = np.zeros((self.companions, *spec.shape), spec.dtype)
        for place, index in enumerate(self._others):
            frames = self._frames[index]
            obs = frames[0] if len(frames) == 1 else vector.batch_of(self.observation_space, list(frames))
            encoded[place] = spec.encode(obs, None if self._resetting[index] else self._masks[index])
        return encoded, self._first[self._others]

    def give_companions(self, actions: Sequence[Any]) -> None:
        self._actions = actions

    def _like(self, action: Any, mask: Any) -> Any:
        """In a user's own loop no policy acts for a companion. It takes `action`, unless it has a mask."""
        spec = self._reader.actions
        return action if mask is None else spec.decode(spec.best(np.hstack([*map(np.ravel, mask)])))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        reader, slot = self._reader, self._slot
        actions, self._actions = self._actions, None
        actions = list(actions or (self._like(action, self._masks[index]) for index in self._others))
        actions.insert(slot, action)
        step = reader.step(vector.batch_of(self.action_space, actions))
        ended, is_over = step.terminations | step.truncations, bool(step.games_over[slot])
        self._masks, self._first = list(reader.masks(step.info)), ended
        if reader.mode == AutoresetMode.NEXT_STEP:
            self._first, self._resetting = self._resetting, ended
        self._see(step.obs, range(len(ended)))
        obs, mask = self._frames[slot][-1], copy.deepcopy(self._masks[slot])
        if ended[slot] and reader.mode == AutoresetMode.SAME_STEP:
            obs, mask = reader.final(step.info, slot)
        elif ended.any() and not is_over and reader.mode == AutoresetMode.DISABLED:
            batch, info = reader.reset(options={"reset_mask": ended.copy()})
            fresh = reader.masks(info)
            self._masks = [(fresh if done else self._masks)[index] for index, done in enumerate(ended)]
            self._see(batch, np.flatnonzero(ended))
        own = {MASK_KEY: mask, RAW_REWARD: step.raw_rewards[slot]}
        terminated, truncated = (
            is_over and bool(flags[slot]) for flags in (step.terminations, step.truncations)
        )
        return obs, step.rewards[slot], terminated, truncated, own

    def render(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[self._slot]

    def close(self) -> None:
        self.env.close()


def as_one(env: Any, frame_stack: int, render_mode: str | None, options: EnvOptions) -> gymnasium.Env:
    """`env`, prepared. Of a vector it is the first slot, until `slots_of(...).deal` chooses another."""
    if (members := vector.members(env)) is not None:
        return _Members([prepare(member, frame_stack, render_mode, options) for member in members])
    if isinstance(env, VectorEnv):
        env = _OneSlot(env, frame_stack, options)
    return prepare(env, frame_stack, render_mode, options)


def slots_of(env: gymnasium.Env) -> Slots:
    return next((layer for layer in layers(env) if isinstance(layer, Slots)), Slots())
