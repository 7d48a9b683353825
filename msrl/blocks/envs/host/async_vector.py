"""The worker processes of Gymnasium's AsyncVectorEnv, which end at any exception, Ctrl-C included."""

import signal
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from msrl.blocks.envs.errors import EnvError
from msrl.blocks.envs.host.layers import innermost


def _ignore_ctrl_c() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def shield_workers(env: Any) -> None:
    """A terminal sends Ctrl-C to them too, but they must go on stepping until the run has been saved."""
    require_workers(env)
    # Any but a daemon would then keep the program from ending.
    if isinstance(base := innermost(env), AsyncVectorEnv) and all(each.daemon for each in base.processes):
        base.set_attr("_ignore_ctrl_c", _ignore_ctrl_c)
        base.call("_ignore_ctrl_c")


def require_workers(env: Any) -> None:
    pipes: list[Any] = base.parent_pipes if isinstance(base := innermost(env), AsyncVectorEnv) else []
    if None in pipes:
        raise EnvError(
            f"Worker {pipes.index(None)} of this AsyncVectorEnv has ended with an error, and "
            "Gymnasium does not start it again. To go on, close the agent and give msrl.load a new vector as "
            "env. With a lone environment and env_workers, msrl starts its own workers again."
        )
