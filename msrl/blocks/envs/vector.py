"""A `gymnasium.vector.VectorEnv` as a Runner, and as one environment. MindSpore is not imported here."""

import contextlib
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from msrl.blocks.envs import protocol, returns
from msrl.blocks.envs.attributes import members_have
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.generators import seed_globals
from msrl.blocks.envs.layers import Converter, Tap, innermost, layers
from msrl.blocks.envs.masks import MASK_KEY, MASK_METHOD, layer_with_mask, method_owner
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.runner import Arrays, Runner
from msrl.blocks.envs.sharing import Use, using
from msrl.blocks.envs.sources import Factory, duplicate
from msrl.blocks.envs.spaces import ActionSpec
from msrl.errors import UsageError

_OF_LONE_ENVS = (SyncVectorEnv, AsyncVectorEnv)
_SEEDS = 2**30  # a vector counts up from its seed, and some take only a signed 32-bit number


def members(env: Any) -> list[gymnasium.Env] | None:
    """The environments of a bare SyncVectorEnv, which does nothing but step them in turn."""
    return list(env.envs) if type(env) is SyncVectorEnv else None


def member_factory(env: Any) -> Factory | None:
    """What makes an environment like a vector's first, where nothing on top of it changes a step."""
    *outer, base = layers(env)
    harmless = all(type(layer) is wrappers.vector.RecordEpisodeStatistics for layer in outer)
    if not harmless or type(base) not in _OF_LONE_ENVS:
        return None
    return base.env_fns[0] if isinstance(base, AsyncVectorEnv) else functools.partial(_like_first, base)


def _like_first(vector: SyncVectorEnv) -> Any:
    try:
        return duplicate(vector.envs[0])  # with whatever its user has set since
    except UsageError:
        return vector.env_fns[0]()


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def _row(space: gymnasium.Space, batch: Any, index: int) -> Any:
    if isinstance(space, Dict):
        return {key: _row(child, batch[key], index) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(_row(child, part, index) for child, part in zip(space.spaces, batch, strict=True))
    return batch[index]


def _info_row(info: Any, key: str, index: int) -> Any:
    """One environment's value, or None. Beside each key, `_key` may say which rows have one."""
    if not isinstance(info, Mapping):  # a list of dicts
        return info[index].get(key)
    if info.get(key) is None or (f"_{key}" in info and not info[f"_{key}"][index]):
        return None
    return info[key][index]


def _own_info(info: Any, index: int) -> Any:
    """One environment's info, as a lone environment gives it."""
    if not isinstance(info, Mapping):
        return info[index]
    own = {}
    for key, rows in info.items():
        if f"_{key}" in info and not info[f"_{key}"][index]:
            continue
        if isinstance(rows, Mapping):
            own[key] = _own_info(rows, index)
        else:  # some vectors give one value for all
            count = len(rows) if isinstance(rows, list | tuple) else (*getattr(rows, "shape", ()), 0)[0]
            own[key] = rows[index] if index < count else rows
    return own


class _Reader:
    """Resets and steps a vector, and gives each environment's part of the results."""

    def __init__(self, env: VectorEnv, options: EnvOptions) -> None:
        self.env, self.name = env, getattr(env.spec, "id", type(innermost(env)).__name__)
        for key in ("num_envs", "single_observation_space", "single_action_space"):
            if getattr(env, key, None) is None:
                raise UsageError(f"The vector environment {self.name} has no {key}. Set it in __init__.")
        self.mode = autoreset_mode(env)
        self.mask_source, self._mask_tap = "info", None
        self.actions = actions = ActionSpec.of(env.single_action_space)
        self._mask_owner = None
        if options.action_masks == "auto" and actions.choices:
            self._mask_owner = method_owner(env)
            if self._mask_owner is not None or members_have(env, MASK_METHOD):
                self.mask_source = "method"
            elif (layer := layer_with_mask(env, "single_observation_space", actions)) is not None:
                self.mask_source, self._mask_tap = "observation", Tap(env, layer)
        layer = returns.raw_reward_layer(env) if options.raw_returns else None
        self.reward_tap = None if layer is None else Tap(env, layer)

    def _tapped(self, method: Any) -> Any:
        for tap in filter(None, (self._mask_tap, self.reward_tap)):
            method = functools.partial(tap.through, method)
        return method

    def reset(self, **arguments: Any) -> Any:
        return self._tapped(self.env.reset)(**arguments)

    def masks(self, info: Any) -> Sequence[Any]:
        """The mask of each environment's present observation, or None for it."""
        n = self.env.num_envs
        if not isinstance(info, Mapping) or MASK_KEY in info:
            given = [_info_row(info, MASK_KEY, index) for index in range(n)]
            if any(mask is not None for mask in given):
                return given
        if self._mask_tap is not None:
            return self._mask_tap.observation[MASK_KEY]
        if self.mask_source == "info":
            return [None] * n
        if self._mask_owner is not None:
            return getattr(self._mask_owner, MASK_METHOD)()
        return innermost(self.env).call(MASK_METHOD)

    def step(self, actions: Any) -> tuple[Any, ...]:
        """Observations, rewards, terminations, truncations, info, and the rewards before any wrapper."""
        if self.reward_tap:
            self.reward_tap.reward = 0.0
        obs, *rows, info = self._tapped(self.env.step)(actions)
        rewards, terminations, truncations = (np.reshape(row, self.env.num_envs) for row in rows)
        if self.mode != AutoresetMode.SAME_STEP and ("final_obs" in info or "final_observation" in info):
            raise self.wrong_mode("its info has final observations")
        raw = self.reward_tap.reward if self.reward_tap else rewards
        return obs, rewards, terminations, truncations, info, raw

    def final(self, info: Any, index: int) -> tuple[Any, Any]:
        """In the same-step mode, the last observation of an episode that has ended, and its mask."""
        obs = _info_row(info, "final_obs", index) if "final_obs" in info else None
        if obs is None:
            raise self.wrong_mode("an episode ended without info['final_obs']")
        mask = _info_row(info.get("final_info", {}), MASK_KEY, index)
        if mask is None and self._mask_tap is not None and isinstance(obs, Mapping):
            mask = obs.get(MASK_KEY)
        return obs, mask

    def wrong_mode(self, evidence: str) -> EnvError:
        return EnvError(
            f"{self.name} is taken to reset in the mode {self.mode.name}, but {evidence}. "
            "Set its metadata['autoreset_mode'] to the gymnasium.vector.AutoresetMode that it has."
        )

    def batch_of(self, actions: Sequence[Any]) -> Any:
        space = self.env.single_action_space
        out: Any = create_empty_array(space, len(actions))
        return concatenate(space, actions, out)


class FirstMember(Converter):
    """The first environment of a vector, for evaluation. The others take the same actions, unseen."""

    def __init__(self, env: VectorEnv, options: EnvOptions) -> None:
        self.env, self._reader = env, _Reader(env, options)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self._max_episode_steps = getattr(env.spec, "max_episode_steps", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self._reader.reset(seed=seed and seed % _SEEDS)
        self._masks = self._reader.masks(info)
        return _row(self.observation_space, obs, 0), {MASK_KEY: self._masks[0]}

    def _allowed(self, action: Any, mask: Any) -> Any:
        """An action for an unseen environment, whose mask may forbid the first one's."""
        if mask is None:
            return action
        spec = self._reader.actions
        return spec.decode(spec.best(np.hstack([*map(np.ravel, mask)])))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        reader, others = self._reader, [self._allowed(action, mask) for mask in self._masks[1:]]
        batch, rewards, terminations, truncations, info, raw = reader.step(reader.batch_of([action, *others]))
        ended = np.logical_or(terminations, truncations)
        self._masks = list(reader.masks(info))
        obs, mask = copy.deepcopy((_row(self.observation_space, batch, 0), self._masks[0]))
        if reader.mode == AutoresetMode.DISABLED and ended.any() and not ended[0]:
            fresh = reader.masks(reader.reset(options={"reset_mask": ended.copy()})[1])
            self._masks = [(fresh if done else self._masks)[index] for index, done in enumerate(ended)]
        if ended[0] and reader.mode == AutoresetMode.SAME_STEP:
            obs, mask = reader.final(info, 0)
        own = {MASK_KEY: mask, returns.RAW_REWARD: np.ravel(raw)[0]}
        return obs, rewards[0], bool(terminations[0]), bool(truncations[0]), own

    def render(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.env.close()


def lone(env: Any, options: EnvOptions) -> Any:
    """`env`, or the first environment in it if it is a vector."""
    if not isinstance(env, VectorEnv):
        return env
    return (members(env) or [FirstMember(env, options)])[0]


class VectorRunner(Runner):
    """Steps a vector as a Runner steps lone environments, whichever way the vector resets.

    Unless it `resets_late`: such a vector spends an environment's next step on its reset, and cannot be made
    to do it sooner. `step` then gives that row too, and a Backlog leaves it out.
    """

    def __init__(self, env: VectorEnv, options: EnvOptions) -> None:
        self.reader = reader = _Reader(env, options)
        self.envs: list[Any] = [env]
        self.name, self.use, self.release = reader.name, Use(), contextlib.ExitStack()
        masked = reader.masks(info := reader.reset(seed=0)[1])[0] is not None
        source = "info" if _info_row(info, MASK_KEY, 0) is not None else reader.mask_source
        self.spaces = spaces = env.single_observation_space, env.single_action_space
        self.observation_spec, self.action_spec = protocol.specs(spaces, source if masked else "", 1, options)
        self.max_episode_steps = getattr(env.spec, "max_episode_steps", None)
        self.reports = reader.reward_tap is not None
        self.running_statistics = returns.running_statistics(env)
        # Gymnasium's own two can reset a part of their environments, but a wrapper may lose count then.
        self.resets_late = reader.mode == AutoresetMode.NEXT_STEP and type(env) not in _OF_LONE_ENVS
        self.resetting = np.zeros(env.num_envs, np.bool_)
        self._allocate(env.num_envs, options.info_keys)
        self.release.enter_context(using(env, self.use))

    def _actions(self, actions: np.ndarray) -> Any:
        space = self.action_spec.space
        if isinstance(space, Discrete):
            return actions.astype(space.dtype) + space.start
        if isinstance(space, Box) and space.dtype == np.float32:
            return actions.reshape(len(actions), *space.shape).copy()
        return self.reader.batch_of([self.action_spec.decode(action) for action in actions])

    def _read(self, out: np.ndarray, obs: Any, info: Any, rows: Any, ended: Any = None) -> None:
        """Encode the `rows` of a batch of observations into `out`."""
        if self.vector_shape and np.shape(obs) == out.shape and MASK_KEY not in info:
            chosen = np.asarray(obs, np.float32)[rows]
            if np.isfinite(chosen).all():
                out[rows] = chosen
                return
        masks, space = self.reader.masks(info), self.observation_spec.space
        for index in np.arange(len(out))[rows].tolist():
            is_last = ended is not None and ended[index]
            out[index] = self._encode(_row(space, obs, index), {MASK_KEY: masks[index]}, is_last)

    def restart(self, seeds: Sequence[int]) -> np.ndarray:
        self._check_open()
        env = self.envs[0]
        seed_globals(seeds[0])
        seed = list(seeds) if type(env) in _OF_LONE_ENVS else seeds[0] % _SEEDS
        obs, info = self.reader.reset(seed=seed)
        self._read(self.following_obs, obs, info, slice(None))
        self.resetting[:], self.use.disturbed = False, False
        return self.following_obs

    def step(self, actions: np.ndarray) -> Arrays:
        self._check_open()
        next_obs, rewards, terminations, truncations = self.results[:4]
        reader, stepped = self.reader, self.reader.step(self._actions(actions))
        obs, rewards[:], terminations[:], truncations[:], info, raw = stepped
        ended = terminations | truncations
        self._read(next_obs, obs, info, slice(None), ended)
        if not np.isfinite(rewards).all():
            self._explain_floats(actions)
        self.raw_rewards[:], self.games_over[:] = np.ravel(raw), ended
        for index in np.flatnonzero(ended).tolist():
            own = _own_info(info, index)
            self.info_sums.add(own.get("final_info", own), self.info_keys, self.name)
        if self.resets_late:
            if (ended & self.resetting).any():
                raise reader.wrong_mode("an episode ended at the step that should have begun it")
            self.resetting = ended
        if self.resets_late or not ended.any():
            return self.results
        self.following_obs[:] = next_obs
        if reader.mode == AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(ended).tolist():
                final, mask = reader.final(info, index)
                next_obs[index] = self._encode(final, {MASK_KEY: mask}, True)
        else:
            obs, info = reader.reset(options={"reset_mask": ended.copy()})
            self._read(self.following_obs, obs, info, ended)
        return (*self.results[:4], self.following_obs, *self.results[5:])
