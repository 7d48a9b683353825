"""Which environments are in use, and taking turns with one."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from msrl.blocks.envs import sources
from msrl.blocks.envs.errors import EnvWarning
from msrl.blocks.envs.host import attributes
from msrl.blocks.envs.host.layers import Transparent, innermost
from msrl.errors import UsageError


class Use:
    """One batch's hold on its environments. `disturbed` says that something else has reset one since."""

    disturbed = False


_uses: dict[int, Use] = {}  # by the id of the innermost layer


def use_of(env: Any) -> Use | None:
    return _uses.get(id(innermost(env)))


@contextlib.contextmanager
def using(env: Any, use: Use) -> Iterator[None]:
    """Mark `env` as in use, unless it is."""
    key = id(innermost(env))
    is_first = _uses.setdefault(key, use) is use
    try:
        yield
    finally:
        if is_first:
            _uses.pop(key, None)


def unshared(env: Any, exclusive: bool = False) -> Any:
    """`env`, or a copy if a batch is stepping it: a factory may well be `lambda: env`."""
    if use_of(env) is None:
        return env
    if exclusive or isinstance(env, gymnasium.vector.VectorEnv):
        raise UsageError(
            f"This {type(innermost(env)).__name__} is already in use, and "
            f"{'with exclusive: true it' if exclusive else 'a vector'} is never copied. Close the agent that "
            "has it. If a factory gives the same object each time, pass that object."
        )
    copy = sources.duplicate(env)
    warnings.warn(
        f"This {type(innermost(env)).__name__} is already in use, so msrl copied it. "
        f"A factory should make a new one at each call. {sources.ONLY_ONE}",
        EnvWarning,
        stacklevel=1,
    )
    return copy


class _Borrowed(Transparent):
    """Tells the batch that holds an environment when it is reset. Closing it ends the loan, and no more."""

    def __init__(self, env: gymnasium.Env, give_back: Callable[[], Any]) -> None:
        super().__init__(env)
        self._give_back = give_back

    def reset(self, **arguments: Any) -> Any:
        if use := use_of(self):
            use.disturbed = True
        return self.env.reset(**arguments)

    def close(self) -> None:
        self._give_back()


class SingleEnv:
    """One environment that is lent to each user in turn, and never copied.

    It is `made` or else comes from `make`, and does so again if it is needed after `close`. Without `make`
    it is the user's, and stays open.
    """

    def __init__(self, make: sources.Factory | None, made: Any = None) -> None:
        self._make, self._env = make, made
        self._release = contextlib.ExitStack()
        self._values: dict[str, Any] = {}

    def get(self) -> Any:
        if self._env is None and self._make is not None:
            self._env = self._make()
            self._release.enter_context(using(self._env, Use()))
            for name, value in self._values.items():
                attributes.apply(self._env, "set", name, (value,), {})
        return self._env

    def remember(self, name: str, value: Any) -> None:
        """Set this attribute if the environment is ever made again."""
        self._values[name] = value

    def lend(self, prepare: Callable[[Any], gymnasium.Env]) -> gymnasium.Env:
        """The environment, prepared. It is left as it was found: open or closed, and in its render mode."""
        with contextlib.ExitStack() as loan:
            if self._env is None:
                loan.callback(self.close)
            base = innermost(self.get())
            if "render_mode" in getattr(base, "__dict__", ()) or isinstance(base, gymnasium.Env):
                loan.callback(_restore_render_mode, base, base.render_mode)
            return _Borrowed(prepare(self._env), loan.pop_all().close)

    def close(self) -> None:
        if self._make is not None and self._env is not None:
            env, self._env = self._env, None
            self._release.close()
            getattr(env, "close", lambda: None)()


def _restore_render_mode(env: Any, mode: str | None) -> None:
    if env.render_mode != mode:
        env.render_mode = mode
