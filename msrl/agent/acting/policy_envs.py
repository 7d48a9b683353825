"""The environments that a policy plays in outside training: new ones, or one that it must borrow."""

from functools import partial
from typing import Any

import gymnasium

from msrl.agent.acting.opponents import match_in, opponent_for
from msrl.agent.acting.parallel_env import CompiledParallelEnv
from msrl.agent.runs.naming import Environment
from msrl.agent.runs.run_envs import RunEnvs
from msrl.blocks.envs import sources
from msrl.blocks.envs.agents.games import Opponent
from msrl.blocks.envs.agents.joint import JointView
from msrl.blocks.envs.compiled import users_rules
from msrl.blocks.envs.host.layers import layers
from msrl.blocks.envs.host.sharing import SingleEnv
from msrl.blocks.envs.host.wrappers import atari
from msrl.blocks.envs.make import lend, make_gymnasium
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.space_record import require_same
from msrl.blocks.envs.spaces_only import SpacesOnly
from msrl.errors import UsageError


class PolicyEnvs:
    """The run's own environment, and the one that it is scored in. Both are checked against its spaces."""

    def __init__(self, trainer: Any, environment: Environment) -> None:
        self.environment, self.settings = environment, trainer.settings
        self._train, self._evaluation = trainer.msrl.env, trainer.msrl.eval_env
        self._options = EnvOptions.of(
            self.settings, predates_checks=getattr(trainer, "predates_checks", False)
        )
        self.envs = RunEnvs(trainer, environment)
        self._opponent: Opponent | None = None
        if self._train.is_game:
            self.choose_opponent(self.settings.eval_opponent)
        if self._train.is_game and self._train.can_play:
            self._evaluation.runner.slots.opponent = self._opponent

    def choose_opponent(self, given: Any, deterministic: bool = True) -> None:
        """For the games that are made from now on."""
        self._opponent = opponent_for(given, self._train.policy_spaces(), deterministic)

    def spaces(self) -> SpacesOnly:
        """All that a policy must know of them."""
        if not self._train.can_play:
            return self._train.spaces
        spec = self._train.observation_spec
        masks = spec.mask_source if spec.mask_size else ""
        return SpacesOnly(spec.space, self._train.action_spec.space, masks, spec.frame_stack)

    def named(self, env: Any, render_mode: str | None) -> gymnasium.Env:
        """The run's own for None."""
        return self.own(render_mode) if env is None or self.is_own(env) else self.other(env, render_mode)

    def for_users(self, env: gymnasium.Env) -> Any:
        """`env`, or for several agents what it is a view of."""
        if self._train.agents is None:
            return env
        if isinstance(env, JointView):
            return env.env
        if any(isinstance(layer, JointView) for layer in layers(env)):
            env.close()
            raise UsageError("This run has only the one environment that it was given. Play in that.")
        return CompiledParallelEnv(env, self._train.agents)

    def own(self, render_mode: str | None) -> gymnasium.Env:
        if self._train.single is not None:
            return self._borrow(self._train.single, self.environment.source, render_mode)
        make = partial(self.other, self.environment.source, render_mode)
        is_training = not self._train.compiled and self._train.closer.alive
        env = sources.another(make) if is_training else make()
        if not self._train.compiled:
            self.envs.training.repeat_in(env)
        return env

    def for_scoring(self, render_mode: str | None) -> gymnasium.Env:
        """It is the trainer's very evaluation environment where a new one might be unlike it."""
        self.envs.evaluation.require()
        given = self.environment.for_evaluation
        source = self.environment.source if given is None else given.source
        is_set_up = self.envs.training.changed or self.envs.evaluation.changed
        if self._evaluation.compiled:
            return self.other(users_rules(self._evaluation.rules.env) if is_set_up else source, render_mode)
        if is_set_up or (given is not None and (self.settings.exclusive or sources.is_instance(source))):
            with self._evaluation.playing():  # which first passes on what the user has done to an instance
                return self._borrow(self._evaluation.single, source, render_mode)
        return self.own(render_mode) if given is None else self.other(source, render_mode)

    def other(self, env: Any, render_mode: str | None) -> gymnasium.Env:
        return self._checked(
            make_gymnasium(
                env,
                frame_stack=self.settings.frame_stack,
                env_kwargs=self._kwargs_for(env),
                render_mode=render_mode,
                options=self._options,
            )
        )

    def is_own(self, env: Any) -> bool:
        own = self.environment
        return env is own.source or (isinstance(env, str) and Environment.of(env, None).name == own.name)

    def arguments_in(self, env: Any) -> dict[str, Any] | None:
        """The env_kwargs that `env` gets, or for None the environment that the policy is scored in."""
        return self._kwargs_for(
            (self.environment.for_evaluation or self.environment).source if env is None else env
        )

    def _kwargs_for(self, env: Any) -> dict[str, Any] | None:
        return self.settings.env_kwargs if self.is_own(env) else None

    def _borrow(self, single: SingleEnv, source: Any, render_mode: str | None) -> gymnasium.Env:
        frames = atari.frames_to_stack(
            sources.resolve(source), self.settings.frame_stack, self._kwargs_for(source)
        )
        return self._checked(lend(single, frames, render_mode, self._options))

    def _checked(self, env: gymnasium.Env) -> gymnasium.Env:
        found, masked = (env.observation_space, env.action_space), self._train.observation_spec.mask_size > 0
        if self.spaces().acts_within(env.action_space):
            found = env.observation_space, self._train.action_spec.space
        try:
            require_same(self._train.policy_spaces(), found, self.settings, masked)
        except BaseException:
            env.close()
            raise
        if match := match_in(env):
            match.opponent = self._opponent
        return env
