"""Wrappers that change rewards or keep statistics, and what is reported."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers

from msrl.blocks.envs.host import simulators
from msrl.blocks.envs.host.attributes import members_have
from msrl.blocks.envs.host.layers import Tap, Transparent, class_names, innermost, layers

#: Keys of `info` and of a step: the reward before any wrapper, and whether the whole episode has ended.
RAW_REWARD, GAME_OVER = "msrl_raw_reward", "msrl_game_over"

_CHANGE_REWARDS = (
    gymnasium.RewardWrapper,
    wrappers.NormalizeReward,
    gymnasium.vector.VectorRewardWrapper,
    wrappers.vector.NormalizeReward,
)
_OLD_CHANGE_REWARDS = {"gym.core.RewardWrapper", "gym.wrappers.normalize.NormalizeReward"}
_COUNT_RETURNS = (wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics)


def raw_reward_layer(env: Any) -> Any:
    """The layer that gives the task's own reward, if some wrapper may change it on the way out. Or None.

    It is the one under all reward wrappers, or under a RecordEpisodeStatistics that other wrappers cover.
    """
    chain = [layer for layer in layers(env) if not isinstance(layer, Transparent)]
    found = [
        layer
        for layer in chain
        if isinstance(layer, _CHANGE_REWARDS)
        or class_names(layer) & _OLD_CHANGE_REWARDS
        or (isinstance(layer, _COUNT_RETURNS) and layer is not chain[0])
    ]
    return found[-1].env if found else None


def _with_subclasses(kinds: Iterable[type]) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from _with_subclasses(kind.__subclasses__())


def hidden_returns(env: Any) -> str | None:
    """If the task's own returns cannot be read from outside `env`: why not, and the ways out."""
    base, cause = innermost(env), simulators.hidden_score(env)
    if isinstance(base, gymnasium.vector.AsyncVectorEnv):
        # A subprocess can safely be asked only for the names of its wrappers: "<ClipReward<TimeLimit<...".
        names = set(re.findall(r"<(\w+)(?=<)", "".join(base.call("__str__"))))
        if found := names & {kind.__name__ for kind in _with_subclasses(_CHANGE_REWARDS)}:
            cause = (
                f"{min(found)} changes rewards within the subprocesses of an AsyncVectorEnv. "
                "Pass the function that makes one environment, with n_envs and env_workers"
            )
    return cause and f"{cause}. Or set raw_returns: false, to have returns reported as they come."


class Reporting(Transparent):
    """A wrapper whose `info` has RAW_REWARD or GAME_OVER."""


class _RawRewards(Reporting):
    def __init__(self, env: gymnasium.Env, tap: Tap) -> None:
        super().__init__(env)
        self._tap = tap

    def step(self, action: Any) -> Any:
        self._tap.reward = 0.0
        observation, reward, terminated, truncated, info = self._tap.through(self.env.step, action)
        return observation, reward, terminated, truncated, {**info, RAW_REWARD: self._tap.reward}


def with_raw_rewards(env: gymnasium.Env) -> gymnasium.Env:
    layer = raw_reward_layer(env)
    return env if layer is None else _RawRewards(env, Tap(env, layer))


def running_statistics(env: Any) -> str | None:
    """The name of a layer that standardises observations by statistics which it is still gathering."""
    for layer in layers(env):
        if "obs_rms" in getattr(layer, "__dict__", ()) and getattr(layer, "update_running_mean", True):
            return type(layer).__name__
    in_members = members_have(env, "update_running_mean") and members_have(env, "obs_rms")
    return "NormalizeObservation" if in_members and any(innermost(env).call("update_running_mean")) else None
