"""`msrl doctor --env`: how msrl reads an environment, and what would go wrong in training on it."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import VectorEnv

from msrl import algorithms
from msrl.algorithms.base import Algorithm
from msrl.blocks.bounds import has_bounds, may_be_nominal
from msrl.blocks.envs import make, sources
from msrl.blocks.envs.agents.compiled import as_joint
from msrl.blocks.envs.agents.layout import Agents
from msrl.blocks.envs.compiled import CompiledEnv, check_definition
from msrl.blocks.envs.compiled_batch import CompiledBatch
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.goals import relabelling
from msrl.blocks.envs.host import vector
from msrl.blocks.envs.host.layers import innermost
from msrl.blocks.envs.host.prepare import prepare
from msrl.blocks.envs.host.runner import Runner
from msrl.blocks.envs.host.translated import trial
from msrl.blocks.envs.host.translated.machine import Machine
from msrl.blocks.envs.host.wrappers import atari
from msrl.blocks.envs.host.wrappers.returns import raw_reward_layer
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.spaces.specs import ActionSpec, ObservationSpec
from msrl.blocks.envs.translator.errors import as_refusal
from msrl.doctor import agent_checks, env_trials
from msrl.doctor.advice import start_with
from msrl.doctor.finding import Finding
from msrl.engine.shortcut import Shortcut
from msrl.errors import MsrlError, first_line
from msrl.trainer import environments

_SCALING = "By default PPO, SAC and DQN scale them. Other algorithms need "
_LARGE = 50.0  # an input or a reward beyond this slows learning
_DIM = 16  # an image whose brightest pixel is below this holds codes, or next to nothing
_MASKS = {
    "info": 'info["action_mask"]',
    "method": "action_masks()",
    "observation": "the observation",
    "wrapper": "beneath its action wrapper",
}
# What Gymnasium's checker remarks on, and is fine here or has a trial of its own.
_COVERED = re.compile(
    "unwrapped version|not having a spec|[Dd]etermini|infinity|symmetric and normalized|not within the obs|"
    "unconventional shape|looks like an image|is an image|dtype to be|render.fps|share an object|not equal"
)


def examine(env: Any, settings: Any) -> Iterator[Finding]:
    """The findings, as they are made."""
    with contextlib.ExitStack() as release, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", EnvWarning)
        source = sources.resolve(env)
        factory = make.factory_for(source, settings.env_kwargs)
        made = source if sources.is_instance(source) else factory()
        if isinstance(made, CompiledEnv):
            yield from _compiled(made, settings)
            return
        release.callback(getattr(made, "close", lambda: None))
        if make.has_compiled_form(source) and not settings.env_kwargs:
            yield Finding("kind", "ok", "Gymnasium's own is tried here. Training uses a compiled stand-in.")
        frames = atari.frames_to_stack(source, settings.frame_stack, settings.env_kwargs)
        try:
            yield from _Examination(made, factory, frames, settings, release).run()
        except MsrlError as error:
            yield Finding("playing", "problem", str(error))
    for text in dict.fromkeys(str(each.message) for each in caught if each.category is EnvWarning):
        yield Finding("playing", "warning", text)


def _compiled(env: CompiledEnv, settings: Any) -> Iterator[Finding]:
    check_definition(env)
    options = replace(EnvOptions.of(settings), global_state=True)
    env = as_joint(env, options)
    try:
        CompiledBatch(env, 2, 0, "doctor", options).try_rules()
        yield Finding("kind", "ok", "compiled, and its rules give the right shapes.")
    except MsrlError as error:
        yield Finding("kind", "problem", str(error))
    observations = ObservationSpec.of(env.observation_space, float_images=bool(settings.float_images))
    actions = ActionSpec.of(env.action_space)
    yield from _reading(observations, actions, settings)
    yield from _advice(observations, actions, 0.0, settings)


def _advice(observations: ObservationSpec, given: ActionSpec, seconds: float, s: Any) -> Iterator[Finding]:
    if not Agents.of(observations, given):
        yield start_with(environments.usable_actions(given, s), seconds)


def _reading(observations: ObservationSpec, given: ActionSpec, s: Any) -> Iterator[Finding]:
    if agents := Agents.of(observations, given):
        yield from agent_checks.reading(agents, s)
        return
    numbers = int(np.prod(observations.input_shape)) - observations.image_size
    parts = [f"a CNN for an image of {'x'.join(map(str, image))}" for image in observations.images]
    if numbers:
        scaling = "scaled by their bounds" if s.scale_observations else "unscaled"
        parts.append(
            f"{numbers:,} numbers, flat and {'standardised' if s.normalize_observations else scaling}"
        )
    yield Finding("observations", "ok", f"{observations.space!r:.200} -> {'; '.join(parts)}")
    for text in environments.image_cautions(observations, s):
        yield Finding("observations", "warning", text)

    actions = environments.usable_actions(given, s)
    text = f"{actions.space!r:.200} -> {actions.kind}"
    if actions.kind != "continuous":
        masks = _MASKS[observations.mask_source] if observations.mask_size else None
        yield Finding("actions", "ok", f"{text}, " + (f"with masks from {masks}" if masks else "no masks"))
    elif not has_bounds(actions.low, actions.high).all():
        advice = "For DDPG, TD3 and SAC, set action_limit to the largest useful action."
        yield Finding("actions", "warning", f"{text}, unbounded, explored about 1 wide. {advice}")
    elif may_be_nominal(actions, s.action_limit):
        text += ". DDPG, TD3 and SAC would explore all of it, and the others begin with actions of about 1."
        yield Finding("actions", "warning", f"{text} {environments.BOUNDS_ADVICE}")
    else:
        yield Finding("actions", "ok", f"{text}, scaled from -1 to 1 to the bounds")
    yield Finding("algorithms", "ok", ", ".join(Algorithm.alternatives(actions)))
    yield Finding("from data", "ok", ", ".join(Algorithm.alternatives(actions, offline=True)))
    if not relabelling.missing_keys(observations):
        yield Finding("goals", "ok", "The observation has goals. With a sparse reward, try --set her=true.")


class _Examination:
    def __init__(
        self, made: Any, factory: sources.Factory, frames: int, settings: Any, release: contextlib.ExitStack
    ) -> None:
        self.made, self.factory, self.frames, self.settings = made, factory, frames, settings
        self.options, self.release = EnvOptions.of(settings), release
        if not isinstance(made, VectorEnv) and agent_checks.act_at_once(made):
            self.options = replace(self.options, several_agents=True, global_state=True)

    def _runner(self, env: Any) -> tuple[Runner, env_trials.BoundsWatch | None]:
        if isinstance(env, VectorEnv):
            return self.release.enter_context(
                contextlib.closing(make.open_vector(env, self.frames, self.options))
            ), None
        watch = env_trials.BoundsWatch(prepare(env, self.frames, None, self.options))
        return Runner([watch], self.options), watch

    def run(self) -> Iterator[Finding]:
        runner, watch = self._runner(self.made)
        if isinstance(self.made, VectorEnv):
            mode = vector.autoreset_mode(self.made).name
            yield Finding("kind", "ok", f"a vector of {self.made.num_envs}, with the autoreset mode {mode}")
        yield from _reading(runner.observation_spec, runner.action_spec, self.settings)
        yield from self._wrappers(runner)
        yield from self._repeats_and_copies(runner)
        yield from self._episodes(runner)
        if watch and watch.fault:
            advice = "Widen the space, or clip the value. Only scale_observations and images rely on bounds."
            yield Finding("bounds", "warning", f"{watch.fault}. {advice}")
        self.step_seconds = 1 / env_trials.steps_per_second(runner)
        yield Finding("speed", "ok", f"{1 / self.step_seconds:,.0f} steps a second, without learning")
        if not isinstance(self.made, VectorEnv):
            yield self._compiling()
        yield from _advice(runner.observation_spec, runner.action_spec, self.step_seconds, self.settings)
        if not (isinstance(self.made, VectorEnv) or Agents.of(runner.observation_spec, runner.action_spec)):
            yield from self._checker(runner)

    def _compiling(self) -> Finding:
        if self.settings.exclusive or self.settings.env_workers or self.settings.env_backend == "gymnasium":
            return Finding("compiling", "ok", "These settings keep it in Python.")
        runner = Runner([prepare(self.made, self.frames, None, self.options, training=True)], self.options)
        runner.restart([0])
        try:
            machine = Machine(runner, Shortcut())
            episodes = trial.Episodes(machine)
            seconds = trial.compare(machine, episodes)
        except Exception as error:
            is_needed = self.settings.env_backend == "compiled"
            return Finding(
                "compiling", "problem" if is_needed else "ok", f"It stays in Python. {as_refusal(error)}"
            )
        self.step_seconds = seconds or self.step_seconds
        text = f"It compiles. A step takes {1e6 * episodes.seconds:,.1f} µs in Python"
        gain = (
            f", and {1e6 * seconds:,.2f} compiled: {episodes.seconds / seconds:,.0f} times as fast"
            if seconds
            else ""
        )
        return Finding("compiling", "ok", f"{text}{gain}.")

    def _wrappers(self, runner: Runner) -> Iterator[Finding]:
        if runner.running_statistics:
            yield Finding("wrappers", "problem", environments.statistics_advice(runner.running_statistics))
        if runner.hidden_returns:
            yield Finding("rewards", "problem", runner.hidden_returns)
        if self.settings.raw_returns and raw_reward_layer(self.made) is not None:
            text = "Reported returns are those before the reward wrappers, unless raw_returns is false."
            yield Finding("wrappers", "ok", text)

    def _repeats_and_copies(self, runner: Runner) -> Iterator[Finding]:
        expected = env_trials.record(runner, 7)
        step = env_trials.first_difference(runner, 7, expected)
        seeding = "Call super().reset(seed=seed), draw from self.np_random"
        if Agents.of(runner.observation_spec, runner.action_spec):
            seeding = "Draw from a generator that reset(seed) makes"
        if step is None:
            yield Finding("seeds", "ok", f"the same seed and actions gave the same {len(expected) - 1} steps")
        else:
            yield Finding(
                "seeds",
                "warning",
                f"The same seed and actions differed {f'at step {step}' if step else 'at the reset'}, "
                f"so runs and scores may not repeat. {seeding}, "
                "and let reset() clear all that an episode changes.",
            )
        if self.settings.exclusive or isinstance(self.made, VectorEnv):
            return
        try:
            other = sources.another(self.factory)
        except MsrlError as error:
            yield Finding("copies", "problem", str(error))
            return
        if innermost(other) is innermost(self.made):
            text = "The factory returns one object each time, which msrl would copy. Make a new one."
            yield Finding("copies", "problem", f"{text} {sources.ONLY_ONE}")
            return
        self.release.callback(getattr(other, "close", lambda: None))
        beside = env_trials.steps_of(self._runner(other)[0], 8)
        if step is not None:
            yield Finding(
                "copies",
                "warning",
                "Since it does not repeat, nothing shows whether copies disturb each other.",
            )
            return
        try:
            disturbed = env_trials.first_difference(runner, 7, expected, beside.__next__) is not None
        except Exception:  # each of the two played well alone
            disturbed = True
        if disturbed:
            text = "Two copies disturb each other: they share a simulator, a file or a global variable."
            yield Finding("copies", "problem", f"{text} Give each its own. {sources.ONLY_ONE}")
        else:
            yield Finding("copies", "ok", "two do not disturb each other")

    def _episodes(self, runner: Runner) -> Iterator[Finding]:
        limit, s = runner.max_episode_steps, self.settings
        found = env_trials.play(runner, max(limit or 0, s.eval_max_steps))
        if found.lengths:
            text = f"{np.mean(found.lengths):,.1f} steps with random actions; "
            text += (
                f"the time limit is {limit:,}" if limit else f"evaluation cuts one at {s.eval_max_steps:,}"
            )
            yield Finding("episodes", "ok", text)
        elif limit:
            yield Finding("episodes", "ok", f"the time limit is {limit:,} steps")
        else:
            yield Finding(
                "episodes",
                "warning",
                f"None ended in {found.steps:,} random steps. No return is reported until one does. Return "
                "truncated=True at some point, or wrap it in gymnasium.wrappers.TimeLimit.",
            )
        if found.largest_observation > _LARGE and not s.scale_observations:
            text = f"Observations reach {found.largest_observation:,.4g}. "
            text += f"{_SCALING}normalize_observations: true."
            yield Finding("scale", "ok" if s.normalize_observations else "warning", text)
        if 0 < (pixel := found.brightest_pixel) < _DIM:
            text = f"Pixels reach only {pixel:g}, and the CNN divides them by 255. If they are codes, "
            yield Finding(
                "scale", "warning", text + "give the space their true bounds, and set float_images: true."
            )
        if agents := Agents.of(runner.observation_spec, runner.action_spec):
            yield from agent_checks.playing(agents, np.concatenate(found.statuses))
        low, high = found.rewards
        if low == high:
            yield Finding("rewards", "ok", f"always {low:g} in {found.steps:,} random steps")
        else:
            large = max(-low, high) > 4 * _LARGE and not s.clip_reward
            text = f"from {low:.4g} to {high:.4g}." + f" {_SCALING}normalize_rewards: true." * large
            yield Finding("rewards", "warning" if large and not s.normalize_rewards else "ok", text)

    def _checker(self, runner: Runner) -> Iterator[Finding]:
        env = self.made if isinstance(self.made, gymnasium.Env) else prepare(self.made, 1)
        remarks = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                check_env(env, skip_render_check=True, skip_close_check=True)
            except Exception as error:
                if not runner.observation_spec.mask_size:  # the checker tries forbidden actions too
                    remarks.append(f"{type(error).__name__}: {first_line(error)}")
        remarks += [str(each.message) for each in caught if each.category is UserWarning]
        plain = (re.sub(r"\x1b\[\d+m|WARN: ", "", remark) for remark in remarks)
        shown = [remark for remark in dict.fromkeys(plain) if not _COVERED.search(remark)]
        for remark in shown:
            yield Finding("checker", "warning", f"Gymnasium's checker says: {remark:.400}")
        if not shown:
            yield Finding("checker", "ok", "Gymnasium's checker has nothing to add")


def settings_for(layers: list[Any]) -> Any:
    """PPO's table or else MAPPO's, since they have every setting that bears on an environment."""
    one, several = (algorithms.trainer_class(name).Settings for name in ("PPO", "MAPPO"))
    only_for_several = several.model_fields.keys() - one.model_fields.keys()
    return (several if any(only_for_several & set(layer or ()) for layer in layers) else one).resolve(*layers)
