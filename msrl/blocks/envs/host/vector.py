"""A `gymnasium.vector.VectorEnv`, read slot by slot, and as a Runner."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host import async_vector, protocol, simulators
from msrl.blocks.envs.host.attributes import members_have
from msrl.blocks.envs.host.copying.originals import Originals
from msrl.blocks.envs.host.generators import seed_globals
from msrl.blocks.envs.host.layers import Tap, innermost, layers
from msrl.blocks.envs.host.runner import Arrays, Runner
from msrl.blocks.envs.host.sharing import Use, using
from msrl.blocks.envs.host.wrappers import returns
from msrl.blocks.envs.host.wrappers.masks import (
    MASK_METHOD,
    layer_with_mask,
    method_owner,
    misfit,
    refuse_mask,
)
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.parts import fits_float32
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.errors import UsageError

_OF_LONE_ENVS = (SyncVectorEnv, AsyncVectorEnv)
_SEEDS = 2**30  # a vector counts up from its seed, and some take only a signed 32-bit number


def members(env: Any) -> list[gymnasium.Env] | None:
    """The environments of a bare SyncVectorEnv, which does nothing but step them in turn."""
    return list(env.envs) if type(env) is SyncVectorEnv else None


def copyable_part(env: Any) -> SyncVectorEnv | None:
    """The SyncVectorEnv that `env` is, if nothing on top of it changes a step. No other is copied."""
    *outer, base = layers(env)
    harmless = all(type(layer) is wrappers.vector.RecordEpisodeStatistics for layer in outer)
    return base if harmless and type(base) is SyncVectorEnv else None


def takes_seed_list(env: VectorEnv) -> bool:
    return type(innermost(env)) in _OF_LONE_ENVS


def usable_seed(seed: int, env: VectorEnv) -> int:
    """`seed`, or a smaller one if a simulator might not take it."""
    return seed if seed + env.num_envs < 2**31 else seed % _SEEDS


def time_limit(env: VectorEnv) -> int | None:
    """The most steps that an episode can have in any slot, where that is known."""
    base = innermost(env)
    if isinstance(base, _OF_LONE_ENVS):
        limits: Any = base.call("_max_episode_steps") if members_have(env, "_max_episode_steps") else [None]
        return max(limits) if all(limits) else None
    given = simulators.pool_config(env) or getattr(env.spec, "kwargs", {})
    return given.get("max_episode_steps", getattr(env.spec, "max_episode_steps", None))


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    base = innermost(env)
    # ALE writes its mode into the metadata of the base class, which all of its vectors share.
    if env.metadata is VectorEnv.metadata and hasattr(base, "autoreset_mode"):
        return AutoresetMode(base.autoreset_mode)
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def batch_of(space: gymnasium.Space, members: Sequence[Any]) -> Any:
    out: Any = create_empty_array(space, len(members))
    return concatenate(space, members, out)


def row(space: gymnasium.Space, batch: Any, index: int) -> Any:
    if isinstance(space, Dict):
        return {key: row(child, batch[key], index) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(row(child, part, index) for child, part in zip(space.spaces, batch, strict=True))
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


class Step(NamedTuple):
    """A vector's step. The last two are what is reported: before any wrapper, and of whole games."""

    obs: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    info: Any
    raw_rewards: np.ndarray
    games_over: np.ndarray


class Reader:
    """Resets and steps a vector, and gives each environment's part of the results."""

    def __init__(self, env: VectorEnv, options: EnvOptions) -> None:
        self.name = getattr(env.spec, "id", type(innermost(env)).__name__)
        for key in ("num_envs", "single_observation_space", "single_action_space"):
            if getattr(env, key, None) is None:
                raise UsageError(f"The vector environment {self.name} has no {key}. Set it in __init__.")
        if simulators.batch_size(env) != env.num_envs:
            raise UsageError(
                f"{self.name} steps only some of its environments at a time. Leave out batch_size."
            )
        async_vector.shield_workers(env)
        self.env = env = simulators.taking_seeds(env)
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
        self._reward_tap: Tap | None = None
        self._member_taps: dict[int, Tap] = {}  # by slot
        config = simulators.pool_config(env) if options.raw_returns else {}
        self._clips, self.has_lives = bool(config.get("reward_clip")), bool(config.get("episodic_life"))
        if options.raw_returns:
            self._tap_rewards()
        self.reports = self._reward_tap is not None or self._clips or self.has_lives

    def _tap_rewards(self) -> None:
        base, layer = innermost(self.env), returns.raw_reward_layer(self.env)
        for index, member in enumerate(base.envs if isinstance(base, SyncVectorEnv) else ()):
            if (within := returns.raw_reward_layer(member)) is not None:
                self._member_taps[index], layer = Tap(member, within), base
        self._reward_tap = None if layer is None else Tap(self.env, layer)

    def _tapped(self, method: Any) -> Any:
        for tap in (self._mask_tap, self._reward_tap):
            method = functools.partial(tap.through, method) if tap else method
        return method

    def reset(self, **arguments: Any) -> Any:
        async_vector.require_workers(self.env)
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

    def _step_members_tapped(self, actions: Any) -> Any:
        with contextlib.ExitStack() as listening:
            for tap in self._member_taps.values():
                tap.reward = 0.0
                listening.enter_context(tap.listening())
            return self.env.step(actions)

    def step(self, actions: Any) -> Step:
        if self._reward_tap:
            self._reward_tap.reward = 0.0
        move = self._step_members_tapped if self._member_taps else self.env.step
        obs, rewards, terminations, truncations, info = self._tapped(move)(actions)
        n = self.env.num_envs
        rewards = np.asarray(rewards).reshape(n)
        terminations = np.asarray(terminations, np.bool_).reshape(n)
        truncations = np.asarray(truncations, np.bool_).reshape(n)
        if ("final_obs" in info or "final_observation" in info) and self.mode != AutoresetMode.SAME_STEP:
            raise self.wrong_mode("its info has final observations")
        raw = np.ravel(self._reward_tap.reward) if self._reward_tap else rewards
        for index, tap in self._member_taps.items():
            raw[index] = np.asarray(tap.reward).item()
        raw = info["reward"] if self._clips else raw
        over = (info["terminated"] > 0 if self.has_lives else terminations) | truncations
        return Step(obs, rewards, terminations, truncations, info, raw, over)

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


class VectorRunner(Runner):
    """Steps a vector as a Runner steps lone environments, whichever way the vector resets.

    Unless it `resets_late`: such a vector spends an environment's next step on its reset, and cannot be made
    to do it sooner. `step` then gives that row too, and a Backlog leaves it out.
    """

    def __init__(self, env: VectorEnv, options: EnvOptions) -> None:
        self.reader = reader = Reader(env, options)
        self.envs: list[Any] = [env]
        self.originals = Originals()
        self.name, self.use, self.release = reader.name, Use(), contextlib.ExitStack()
        masked = reader.masks(info := reader.reset(seed=0)[1])[0] is not None
        may_lack_mask = not masked and options.action_masks == "auto"
        if may_lack_mask and (fault := misfit(env, "single_observation_space", reader.actions)):
            refuse_mask(fault, options.predates_checks)
        source = "info" if _info_row(info, MASK_KEY, 0) is not None else reader.mask_source
        self.spaces = spaces = env.single_observation_space, env.single_action_space
        self.observation_spec, self.action_spec = protocol.specs(spaces, source if masked else "", 1, options)
        self.max_episode_steps, self.reports = time_limit(env), reader.reports
        self.hidden_returns = returns.hidden_returns(env) if options.raw_returns else None
        self.running_statistics = returns.running_statistics(env)
        # Gymnasium's own two can reset a part of their environments, but a wrapper may lose count then.
        self.resets_late = reader.mode == AutoresetMode.NEXT_STEP and type(env) not in _OF_LONE_ENVS
        self.resetting = np.zeros(env.num_envs, np.bool_)
        self.scores = np.zeros(env.num_envs)  # of the games under way, where a lost life ends an episode
        self._allocate(env.num_envs, options.info_keys)
        self.release.enter_context(using(env, self.use))
        self.release.callback(delattr, self, "reader")

    def _actions(self, actions: np.ndarray) -> Any:
        space = self.action_spec.space
        if isinstance(space, Discrete):
            return actions.astype(space.dtype) + space.start if space.start else actions.astype(space.dtype)
        if isinstance(space, Box) and space.dtype == np.float32:
            return actions.reshape(len(actions), *space.shape).copy()
        return batch_of(
            self.reader.env.single_action_space, [self.action_spec.decode(action) for action in actions]
        )

    def _read(self, out: np.ndarray, obs: Any, info: Any, rows: Any, ended: Any = None) -> None:
        """Encode the `rows` of a batch of observations into `out`. Without `ended`, a reset gave them."""
        if self.vector_shape and getattr(obs, "shape", None) == out.shape and MASK_KEY not in info:
            out[rows] = np.asarray(obs)[rows]
            if fits_float32(out):
                return
        masks, space = self.reader.masks(info), self.observation_spec.space
        for index in np.arange(len(out))[rows].tolist():
            own = row(space, obs, index), {MASK_KEY: masks[index]}
            out[index] = self.encoder.first(*own) if ended is None else self._encode(*own, ended[index])

    def restart(self, seeds: Sequence[int]) -> np.ndarray:
        self._check_open()
        env = self.envs[0]
        seed_globals(seeds[0])
        seed = list(seeds) if type(env) in _OF_LONE_ENVS else seeds[0] % _SEEDS
        obs, info = self.reader.reset(seed=seed)
        self._read(self.following_obs, obs, info, slice(None))
        self.resetting[:], self.scores[:], self.use.disturbed = False, 0.0, False
        return self.following_obs

    def step(self, actions: np.ndarray) -> Arrays:
        self._check_open()
        next_obs, rewards, terminations, truncations = self.results[:4]
        reader, self.originals.stepped = self.reader, True
        obs, rewards[:], terminations[:], truncations[:], info, raw, over = reader.step(
            self._actions(actions)
        )
        ended = terminations | truncations if reader.has_lives else over
        self._read(next_obs, obs, info, slice(None), ended)
        if not fits_float32(rewards):
            self._explain_floats(actions)
        if reader.has_lives:
            # A Backlog gives a game's lives to different rows, so its score is reported in one piece.
            self.scores += raw
            raw, self.scores = self.scores * over, self.scores * ~over
        if self.reports:
            self.raw_rewards[:], self.games_over[:] = raw, over
        resetting, self.resetting = self.resetting, ended
        if not np.count_nonzero(ended):
            return self.results
        for index in over.nonzero()[0].tolist():
            own = _own_info(info, index)
            self.info_sums.add(own.get("final_info", own), self.info_keys, self.name)
        if self.resets_late:
            if np.count_nonzero(ended & resetting):
                raise reader.wrong_mode("an episode ended at the step that should have begun it")
            return self.results
        self.following_obs[:] = next_obs
        if reader.mode == AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(ended).tolist():
                final, mask = reader.final(info, index)
                if mask is None and not terminations[index]:
                    self._do_without_final_mask()
                next_obs[index] = self._encode(final, {MASK_KEY: mask}, True)
        else:
            obs, info = reader.reset(options={"reset_mask": ended.copy()})
            self._read(self.following_obs, obs, info, ended)
        return (*self.results[:4], self.following_obs, *self.results[5:])

    def _do_without_final_mask(self) -> None:
        spec = self.observation_spec
        if self.needs_final_masks and spec.mask_size and spec.mask_source != "info":
            raise EnvError(
                f"{self.name} resets in the same step, so the action mask of a truncated episode's last "
                "observation is lost, and this algorithm would learn from forbidden actions. "
                f"Give the mask in info[{MASK_KEY!r}], or give the vector another autoreset_mode."
            )
