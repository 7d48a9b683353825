"""The usual preprocessing of Atari games. MindSpore is not imported here."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

_FRAMES = 4


def is_game(source: Any) -> bool:
    return isinstance(source, EnvSpec) and str(source.entry_point).startswith("ale_py.")


def frames_to_stack(source: Any, frame_stack: int, env_kwargs: dict[str, Any] | None) -> int:
    """A game's screen is stacked four deep, unless `frame_stack` asks for another number."""
    shows_screen = is_game(source) and (env_kwargs or {}).get("obs_type") != "ram"
    return _FRAMES if shows_screen and frame_stack == 1 else int(frame_stack)


def make(spec: EnvSpec, env_kwargs: dict[str, Any]) -> gymnasium.Env:
    """Up to 30 no-ops, 4 frames a step, grey, 84x84. Rewards are the game's, and an episode is a game."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if env_kwargs.get("obs_type") == "ram":
        return gymnasium.make(spec, **env_kwargs)
    options = {"obs_type": "grayscale", **spec.kwargs, "frameskip": 4, **env_kwargs}
    frame_skip, limit = options.pop("frameskip"), options.pop("max_episode_steps", None)
    env: gymnasium.Env = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(spec, frameskip=1, **options),
        frame_skip=frame_skip,
        grayscale_obs=options["obs_type"] == "grayscale",
    )
    limit = limit or (options.get("max_num_frames_per_episode") or 0) // frame_skip
    return gymnasium.wrappers.TimeLimit(env, limit) if limit else env
