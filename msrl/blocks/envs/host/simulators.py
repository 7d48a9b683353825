"""What ALE's and EnvPool's vectors do inside, where no wrapper shows it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from msrl.blocks.envs.host.layers import class_names, innermost, layers

_ALE = "ale_py.vector_env.AtariVectorEnv"
_CARTPOLES = "gymnasium.envs.classic_control.cartpole.CartPoleVectorEnv"
_ALE_DEFAULTS = {"reward_clipping": True, "episodic_life": False, "life_loss_info": False}


def pool_config(env: Any) -> Mapping[str, Any]:
    """The settings of the EnvPool in `env`. They are empty if it is none."""
    config = getattr(innermost(env), "config", None)
    return config if isinstance(config, Mapping) and "num_envs" in config else {}


def _is_pool(base: Any) -> bool:
    return hasattr(getattr(base, "spec", None), "gen_config")


def slots_are_alike(env: VectorEnv) -> bool:
    """Whether it is known to hold one task, in slots that have nothing to do with each other."""
    base = innermost(env)
    return _is_pool(base) or bool(class_names(base) & {_ALE, _CARTPOLES})


def batch_size(env: VectorEnv) -> int:
    """How many slots a step moves. In their asynchronous modes, it is whichever were ready first."""
    base = innermost(env)
    size = base.batch_size if _ALE in class_names(base) else pool_config(env).get("batch_size")
    return int(size or env.num_envs)


def hidden_score(env: Any) -> str | None:
    """Why the score of a game in ALE's vector cannot be read, with the way out. None if it can."""
    base = innermost(env)
    if _ALE not in class_names(base):
        return None
    make = "gymnasium.make_vec(..., reward_clipping=False)"
    if base.spec is None:
        return f"AtariVectorEnv does not tell whether reward_clipping is on. Make it with {make}"
    if on := [name for name, default in _ALE_DEFAULTS.items() if base.spec.kwargs.get(name, default)]:
        return (
            f"With {' and '.join(on)} on, ALE's vector does not give the game's score. Make it with "
            f"{', '.join(f'{name}=False' for name in on)}; clip_reward: true clips for the learner alone"
        )
    return None


class _SeededPool(VectorWrapper):
    """An EnvPool takes its seed when it is made, and ignores that of `reset`. So this makes it again."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._pool: Any = env

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            given: Any = self.env
            config = given.spec.config._replace(seed=seed)
            config = config._replace(env_seed=[]) if hasattr(config, "env_seed") else config
            self._pool = type(given)(type(given.spec)(config))
            vars(self._pool).update({key: value for key, value in vars(given).items() if "render" in key})
        return self._pool.reset(options=options)

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        return self._pool.render()


def taking_seeds(env: VectorEnv) -> VectorEnv:
    """`env`, whose `reset` obeys its seed. A user's wrappers keep the layer that this puts under them."""
    if _is_pool(env) and not isinstance(env, VectorWrapper):
        return _SeededPool(env)
    for above, below in pairwise([*layers(env)][-2:]):
        if _is_pool(below) and not isinstance(above, _SeededPool):
            above.env = _SeededPool(below)
    return env
