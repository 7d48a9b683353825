"""The names of environments: ids, "module:Name" and "file.py:Name". MindSpore is not imported here."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path

import gymnasium
from gymnasium.envs.registration import EnvSpec

from msrl.blocks.extras import install_hint, require
from msrl.errors import UsageError, suggestion


def _family(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id.lower())


def _is_retired(spec: EnvSpec) -> bool:
    """Gymnasium keeps some retired ids registered, to a function that only raises."""
    return getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"


def _current_ids() -> list[str]:
    return [env_id for env_id, spec in gymnasium.registry.items() if not _is_retired(spec)]


def _versions(text: str) -> list[str]:
    """The current ids that differ from `text` in case and version at most, oldest first."""
    found = [env_id for env_id in _current_ids() if _family(env_id) == _family(text)]
    return sorted(found, key=lambda env_id: gymnasium.registry[env_id].version or 0)


def registered_id(text: str) -> str:
    """The id in Gymnasium's registry that `text` means. Without a version, that is the newest."""
    if re.match("minigrid-|babyai-", text.lower()) and not _versions(text):
        require("minigrid", "minigrid", text)  # Importing it registers its tasks.
    has_atari = importlib.util.find_spec("ale_py") is not None
    if has_atari and not _versions(text):
        importlib.import_module("ale_py")  # Importing it registers its games.
    versions = _versions(text)
    if text in versions:
        return text
    for env_id in versions:
        if env_id.lower() == text.lower():
            return env_id
    if versions and _family(text) == text.lower():
        return versions[-1]
    if versions:
        raise UsageError(f"Gymnasium {gymnasium.__version__} has no {text}. Use {versions[-1]}.")
    if not has_atari and re.match(r"ale/|.*noframeskip", text.lower()):
        raise UsageError(f"{text} is an Atari game, which needs {install_hint('atari')}.")
    if "gym" in sys.modules and text in sys.modules["gym"].envs.registry:
        raise UsageError(
            f"{text} is in the registry of the old gym package, and an id names one in Gymnasium's. "
            f"Pass its class, or env=lambda: gym.make({text!r})."
        )
    nearest = suggestion(text, _current_ids())
    raise UsageError(
        f"There is no environment {text!r}. {nearest + ' ' if nearest.startswith('Did') else ''}"
        "One of your own is named module:Id, module:Class or path/to/file.py:Class."
        + ("" if has_atari else f" Atari games need {install_hint('atari')}.")
    )


def pettingzoo_modules() -> dict[str, str]:
    """Those of the tasks of PettingZoo and mpe2, such as tictactoe_v3, by their last name. None is run."""
    specs = filter(None, map(importlib.util.find_spec, ("pettingzoo", "mpe2")))
    return {
        file.stem: ".".join((spec.name, *file.relative_to(folder).with_suffix("").parts))
        for spec in specs
        for folder in spec.submodule_search_locations or ()
        for pattern in ("*_v[0-9]*.py", "*/*_v[0-9]*.py")
        for file in Path(folder).glob(pattern)
    }


def _of_several_agents(text: str) -> str | None:
    """The whole name of a task of PettingZoo, mpe2 or lbforaging, which Gymnasium's registry lacks."""
    if _versions(text):
        return None
    if text.startswith("Foraging-") and importlib.util.find_spec("lbforaging"):
        return f"lbforaging:{text}"
    name = re.sub(r"^(?:atari|butterfly|classic|sisl)/(\w+)-v", r"\1_v", text)  # as in PettingZoo's registry
    if not re.fullmatch(r"[a-z][a-z_]*_v\d+", name):
        return None
    if name not in (known := pettingzoo_modules()):
        advice = suggestion(name, known) if known else f"PettingZoo's need {install_hint('agents')}."
        raise UsageError(f"There is no environment {text!r}. {advice}")
    return f"{known[name]}:{'env' if '.classic.' in known[name] else 'parallel_env'}"


def canonical_id(text: str) -> str:
    """The one spelling of an environment's name. It runs none of the user's code.

    An id is matched whatever its case. A file's path is made absolute, so that it holds in any folder.
    """
    where, colon, name = text.rpartition(":")
    if not colon:
        return _of_several_agents(text) or registered_id(text)
    if not where or not name:
        raise UsageError(f"{text!r} is not of the form module:Id, module:Class or path/to/file.py:Class.")
    if not where.endswith(".py"):
        return text
    path = Path(where).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"The environment {text!r} is in the file {path}, which does not exist.")
    return f"{path}:{name}"
