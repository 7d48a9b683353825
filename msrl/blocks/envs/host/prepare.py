"""From a factory to environments that are ready to step."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import gymnasium

from msrl.blocks.envs import sources
from msrl.blocks.envs.agents.views import joint_view
from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host import protocol
from msrl.blocks.envs.host.layers import Converter, innermost
from msrl.blocks.envs.host.old_gym import FromOldGym, is_old_gym
from msrl.blocks.envs.host.runner import Runner
from msrl.blocks.envs.host.sharing import Use, unshared, using
from msrl.blocks.envs.host.wrappers import atari
from msrl.blocks.envs.host.wrappers.masks import with_masks
from msrl.blocks.envs.host.wrappers.minigrid import with_mission_as_text
from msrl.blocks.envs.host.wrappers.returns import with_raw_rewards
from msrl.blocks.envs.options import PLAIN, EnvOptions
from msrl.blocks.envs.spaces.specs import ObservationSpec
from msrl.errors import UsageError


class _Lookalike(Converter):
    """An object that keeps Gymnasium's API without deriving from its class."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = getattr(env, "metadata", self.metadata)
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, **arguments: Any) -> Any:
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class _FreshObservations(gymnasium.Wrapper):
    """Checked copies of the observations, for a frame stack.

    It keeps the frames, though an environment may reuse its array, and its own errors name no cause.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.frame_spec = ObservationSpec.of(env.observation_space)

    def _fresh(self, observation: Any) -> Any:
        try:
            self.frame_spec.encode(observation)
        except EnvError as error:
            raise EnvError(f"{protocol.name_of(self)}: {error}") from None
        return copy.deepcopy(observation)

    def reset(self, **arguments: Any) -> Any:
        observation, info = protocol.reset(self.env, **arguments)
        return self._fresh(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._fresh(observation), reward, terminated, truncated, info


def prepare(
    env: Any,
    frame_stack: int,
    render_mode: str | None = None,
    options: EnvOptions = PLAIN,
    *,
    training: bool = False,
) -> gymnasium.Env:
    """`env` as a gymnasium.Env, with its frames stacked, and with what `options` ask for in its `info`."""
    name = type(env).__name__
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise UsageError(f"{name} is a vector of environments, which steps its own. Set env_workers=0.")
    if hasattr(env, "step_async") and hasattr(env, "num_envs"):
        raise UsageError(
            f"{name} is a vector of environments, but not Gymnasium's. Pass the function that makes one of "
            "them, and set n_envs."
        )
    if not sources.is_instance(env):
        raise UsageError(f"The environment's factory returned {env!r:.80}, not a Gymnasium environment.")
    base = getattr(env, "unwrapped", env)
    if render_mode and getattr(env, "render_mode", None) != render_mode:
        base.render_mode = render_mode
    if (joint := joint_view(env, options, training)) is not None:
        for setting in ["frame_stack"] * (frame_stack > 1) + atari.rules_asked(options):
            advice = " Set recurrent: gru for a memory." * (
                setting == "frame_stack" and options.several_agents
            )
            raise UsageError(f"{setting} is for a single agent, and {joint.title} has several.{advice}")
        return joint
    for key in ("observation_space", "action_space"):
        if getattr(env, key, None) is None:
            raise UsageError(f"The environment {name} has no {key}. Set it in __init__.")
    if not isinstance(env, gymnasium.Env):
        env = FromOldGym(env, render_mode) if is_old_gym(env) else _Lookalike(env)
    env = with_mission_as_text(env)
    if not isinstance(innermost(env), gymnasium.vector.VectorEnv):  # a slot of it gives both already
        env = with_raw_rewards(env) if options.raw_returns else env
        env = with_masks(env, options.predates_checks) if options.action_masks == "auto" else env
    env = atari.with_rules(env, options, training)
    already = protocol.stacked_frames(env)
    if frame_stack in (1, already):
        return env
    if already > 1:
        raise UsageError(f"frame_stack is {frame_stack}, but the environment stacks {already} frames itself.")
    return gymnasium.wrappers.FrameStackObservation(_FreshObservations(env), frame_stack)


def open_runner(
    envs: Iterable[Any], frame_stack: int, borrowed: Any = None, options: EnvOptions = PLAIN
) -> Runner:
    """A Runner that owns `envs`, but for `borrowed`: one of them or a list, which their user closes."""
    kept = [id(env) for env in (borrowed if isinstance(borrowed, list) else [borrowed])]
    with contextlib.ExitStack() as release:
        ready, use = [], Use()
        for env in envs:
            env = unshared(env, options.exclusive)
            release.enter_context(using(env, use))
            ready.append(prepare(env, frame_stack, None, options, training=True))
            if id(env) not in kept:
                release.callback(ready[-1].close)
        runner = Runner(ready, options)
        runner.use, runner.release = use, release.pop_all()
        return runner
