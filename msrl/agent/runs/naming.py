"""How a run names its environment and its folder."""

import itertools
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msrl.blocks.envs import sources
from msrl.blocks.envs.host.protocol import name_of
from msrl.blocks.envs.host.wrappers import atari
from msrl.blocks.envs.ids import canonical_id, pettingzoo_modules
from msrl.blocks.storage.disk import writing
from msrl.config.names import PETTINGZOO_FACTORIES, PETTINGZOO_MODULE, title_of
from msrl.errors import UsageError

_RUNS = Path("runs")


@dataclass(frozen=True)
class Environment:
    """What a user gave as the environment."""

    source: Any  # as `make_envs` takes it; None for a run's own that has no name and was not given again
    name: str | None  # makes it again in another process; None if nothing does
    title: str  # for people, and for finding a recipe
    for_evaluation: "Environment | None" = None

    @classmethod
    def of(cls, env_id: Any, env: Any) -> "Environment":
        """With both, `env` is the environment and `env_id` only picks the recipe."""
        source = env_id if env is None else env
        if source is None:
            raise UsageError(
                'An agent needs an environment: env_id="CartPole-v1", or env= one of your own. '
                "BC, IQL and CQL need only a dataset."
            )
        if isinstance(source, str):
            source = canonical_id(source)
        name = source if isinstance(source, str) else _import_name(source)
        if env is not None and env_id is not None:
            return cls(source, name, title_of(canonical_id(str(env_id))))
        return cls(source, name, title_of(name) if name else _object_title(source))

    def atari_game(self) -> Any:
        """Its EnvSpec, if it is an Atari game that is named by its id."""
        spec = sources.resolve(self.source)
        return spec if atari.is_game(spec) else None

    def evaluated_in(self, eval_env: Any) -> "Environment":
        return replace(self, for_evaluation=None if eval_env is None else Environment.of(eval_env, None))


def _pettingzoo_name(source: Any) -> str | None:
    """Its factories are closures, or lie beneath the module that users know, which has the version."""
    for where, module in list(sys.modules.items()):
        is_task = PETTINGZOO_MODULE.search(where) or where.startswith("pettingzoo.")
        for name in (name for name in PETTINGZOO_FACTORIES if is_task and vars(module).get(name) is source):
            known = {stem.rpartition("_v")[0]: each for stem, each in pettingzoo_modules().items()}
            return f"{known.get(where.rpartition('.')[2], where)}:{name}"
    return None


def _import_name(source: Any) -> str | None:
    """Nothing in a script or a notebook has one: importing it would run it again."""
    if found := _pettingzoo_name(source):
        return found
    module = sys.modules.get(getattr(source, "__module__", ""))
    name = getattr(source, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not source:
        return None
    return f"{module.__name__}:{name}"


def _object_title(source: Any) -> str:
    title = (
        name_of(source) if sources.is_instance(source) else getattr(source, "__name__", type(source).__name__)
    )
    return "env" if title in ("<lambda>", "partial") else str(title)


def default_folder(algorithm: str, environment: str, seed: int, resume: bool) -> Path:
    """A new folder such as runs/dqn-CartPole-v1-seed0, or -2, -3, ...

    For `resume` it is the last of those in which training began: making an agent leaves a folder too.
    """
    stem = re.sub(r"[^\w.-]+", "-", f"{title_of(algorithm).lower()}-{environment}-seed{seed}")
    matches = (re.fullmatch(re.escape(stem) + r"(?:-(\d+))?", path.name) for path in _RUNS.glob("*"))
    taken = {int(match[1] or 1): _RUNS / match[0] for match in matches if match}
    begun = [number for number, path in taken.items() if (path / "checkpoints").exists()]
    numbers = itertools.count(max(begun or taken, default=1) if resume else max(taken, default=0) + 1)
    with writing(_RUNS.absolute()):
        _RUNS.mkdir(exist_ok=True)
        while True:
            number = next(numbers)
            path = _RUNS / (stem if number == 1 else f"{stem}-{number}")
            try:
                path.mkdir(exist_ok=resume)
            except FileExistsError:  # another process took it just now
                continue
            return path
