"""Gymnasium's API as it is read here: what an environment says about itself, and how it can get it wrong."""

import dataclasses
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium import wrappers

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.layers import Transparent, class_names, innermost
from msrl.blocks.envs.host.wrappers.masks import mask_source
from msrl.blocks.envs.options import PLAIN, EnvOptions
from msrl.blocks.envs.space_record import Spaces, in_order_of
from msrl.blocks.envs.spaces.mask_flags import MASK_KEY
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec

_LEAVE_OBSERVATIONS_ALONE = (
    Transparent,
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
)
_RESET_KEYS = ("seed", "options")
_OLD_API = "Update it, or derive it from gym.Env, which is converted."


def _layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def name_of(env: gymnasium.Env) -> str:
    base = innermost(env)
    if any(kind.startswith("pettingzoo.") for kind in class_names(base)):
        return str(getattr(base, "metadata", {}).get("name", type(base).__name__))
    return getattr(getattr(base, "spec", None), "id", type(base).__name__)


def time_limit(env: gymnasium.Env) -> int | None:
    """The most steps that an episode can have, where a TimeLimit says so."""
    limits = [getattr(layer, "_max_episode_steps", None) for layer in _layers(env)]
    return min((int(limit) for limit in limits if limit), default=None)


def stacked_frames(env: gymnasium.Env) -> int:
    """How many consecutive frames an observation is, if they are padded with an episode's first."""
    outermost = next(layer for layer in _layers(env) if not isinstance(layer, _LEAVE_OBSERVATIONS_ALONE))
    if isinstance(outermost, wrappers.FrameStackObservation) and outermost.padding_type == "reset":
        return int(outermost.stack_size)
    return 1


def reset(env: gymnasium.Env, **arguments: Any) -> tuple[Any, Mapping[str, Any]]:
    """`env.reset`, with a clear error for the old API."""
    try:
        result = env.reset(**arguments)
    except TypeError as error:
        if not any(
            f"reset() got an unexpected keyword argument {key!r}" in str(error) for key in _RESET_KEYS
        ):
            raise
        raise EnvError(
            f"{name_of(env)} has an old-style reset(); Gymnasium's is reset(self, *, seed=None, "
            f"options=None). {_OLD_API}"
        ) from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise EnvError(
            f"{name_of(env)}.reset() must return (observation, info) with info a dict, but returned "
            f"{result!r:.80}. A bare observation is the old style. {_OLD_API}"
        )
    return result


def explain_failed_step(env: gymnasium.Env, error: Exception) -> None:
    """Raise a clear error if `error` came from unpacking a result of `step` that is not 5 values.

    The unpacking happens in whichever wrapper lies next to the environment, so only its message tells,
    together with where it was raised: never in the environment's own code.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_wrapper = isinstance(frame.f_locals.get("self"), gymnasium.Wrapper)
    in_runner = frame.f_globals.get("__package__") == __package__
    if not ("unpack" in str(error) and frame.f_code.co_name == "step" and (in_wrapper or in_runner)):
        return
    old = f" It returned an old-style tuple of 4 values. {_OLD_API}" if "got 4" in str(error) else ""
    raise EnvError(
        f"{name_of(env)}.step() must return 5 values: observation, reward, terminated, truncated, info.{old}"
    ) from error


def specs(spaces: Spaces, masks: str, frames: int, options: EnvOptions) -> tuple[ObservationSpec, ActionSpec]:
    """`masks` says where the masks come from, and is empty if there are none."""
    observations, actions = map(in_order_of, spaces, options.key_order) if options.key_order else spaces
    action_spec = ActionSpec.of(actions)
    mask_size = sum(action_spec.choices) if masks else 0
    source = masks if mask_size else "info"
    spec = ObservationSpec.of(
        observations, mask_size, frames, float_images=options.float_images, mask_source=source
    )
    return dataclasses.replace(
        spec, masked_actions=actions, masks_may_lapse=options.predates_checks
    ), action_spec


def describe(env: gymnasium.Env, options: EnvOptions = PLAIN) -> tuple[ObservationSpec, ActionSpec]:
    """The environment's specs. With discrete actions this resets it, to see whether it gives masks."""
    masked = bool(ActionSpec.of(env.action_space).choices) and reset(env, seed=0)[1].get(MASK_KEY) is not None
    spaces = env.observation_space, env.action_space
    return specs(spaces, mask_source(env) if masked else "", stacked_frames(env), options)
