"""The usual preprocessing of Atari games."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from msrl.blocks.envs.host.layers import owner_of
from msrl.blocks.envs.host.wrappers.returns import GAME_OVER, RAW_REWARD, Reporting
from msrl.blocks.envs.options import EnvOptions
from msrl.errors import UsageError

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
        gymnasium.make(spec, frameskip=1, **{"disable_env_checker": True, **options}),
        frame_skip=frame_skip,
        grayscale_obs=options["obs_type"] == "grayscale",
    )
    # The wrapper reads the screen itself, so the game need not colour one for each frame.
    ram = gymnasium.spaces.Box(0, 255, (vars(env.unwrapped)["ale"].getRAMSize(),), np.uint8)
    vars(env.unwrapped).update(_obs_type="ram", observation_space=ram)
    limit = limit or (options.get("max_num_frames_per_episode") or 0) // frame_skip
    return gymnasium.wrappers.TimeLimit(env, limit) if limit else env


class _Fire(gymnasium.Wrapper):
    """Presses FIRE, which some games wait for: after a reset, and with `each_life` after a lost life."""

    def __init__(self, env: gymnasium.Env, ale: Any, fire: int, each_life: bool) -> None:
        super().__init__(env)
        self._ale, self._fire, self._each_life = ale, fire, each_life

    def reset(self, **arguments: Any) -> Any:
        self.env.reset(**arguments)
        observation, _, terminated, truncated, info = self.env.step(self._fire)
        return self.env.reset() if terminated or truncated else (observation, info)

    def step(self, action: Any) -> Any:
        lives = self._ale.lives()
        result: Any = self.env.step(action)
        if not (self._each_life and self._ale.lives() < lives) or result[2] or result[3]:
            return result
        observation, reward, terminated, truncated, info = self.env.step(self._fire)
        if RAW_REWARD in info:
            info = {**info, RAW_REWARD: result[4][RAW_REWARD] + info[RAW_REWARD]}
        return observation, result[1] + reward, terminated, truncated, info


class _LifeEpisodes(Reporting):
    """Ends an episode at a lost life. The reset that follows lets the game go on, unless it has a seed."""

    def __init__(self, env: gymnasium.Env, ale: Any) -> None:
        super().__init__(env)
        self._ale = ale
        self._paused: tuple[Any, dict[str, Any]] | None = None

    def reset(self, **arguments: Any) -> Any:
        paused, self._paused = self._paused, None
        return paused if paused and arguments.get("seed") is None else self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        lives = self._ale.lives()
        observation, reward, terminated, truncated, info = self.env.step(action)
        over = terminated or truncated
        # Some games show 0 lives for a few frames before they end. That is the last life, not one more.
        if not over and 0 < self._ale.lives() < lives:
            terminated, self._paused = True, (observation, info)
        return observation, reward, terminated, truncated, {**info, GAME_OVER: over}


def rules_asked(options: EnvOptions) -> list[str]:
    return [key for key in ("terminal_on_life_loss", "fire_on_reset") if getattr(options, key)]


def with_rules(env: gymnasium.Env, options: EnvOptions, training: bool) -> gymnasium.Env:
    """`env` with `fire_on_reset` and `terminal_on_life_loss`. Only in training does a life end an episode."""
    if not (asked := rules_asked(options)):
        return env
    if owner_of(env, "ale") is None:
        raise UsageError(f"Only an Atari game can have {' and '.join(asked)}, and {env} is none.")
    game: Any = env.unwrapped
    if options.fire_on_reset and "FIRE" in (meanings := game.get_action_meanings()):
        if env.action_space != gymnasium.spaces.Discrete(len(meanings)):
            raise UsageError(f"fire_on_reset needs the game's own discrete actions, not {env.action_space}.")
        env = _Fire(env, game.ale, meanings.index("FIRE"), options.terminal_on_life_loss)
    return _LifeEpisodes(env, game.ale) if options.terminal_on_life_loss and training else env
