"""How environments are read and played, beyond what makes them. MindSpore is not imported here."""

from dataclasses import dataclass
from typing import Any

from gymnasium import Space


@dataclass(frozen=True)
class EnvOptions:
    """Those without a comment stand for a setting. The defaults change nothing."""

    exclusive: bool = False
    action_masks: str = "info"
    float_images: bool = False
    raw_returns: bool = False
    terminal_on_life_loss: bool = False
    fire_on_reset: bool = False
    #: An observation and an action space. Dicts with the same keys as these are read in their order.
    key_order: tuple[Space, Space] | None = None
    info_keys: tuple[str, ...] = ()
    #: See `StoredRun`.
    predates_checks: bool = False
    #: Whether the algorithm is for agents that act at once.
    several_agents: bool = False
    global_state: bool = False
    reported_return: str = "mean"
    eval_opponent: str = "random"

    @classmethod
    def of(
        cls, settings: Any, key_order: tuple[Space, Space] | None = None, *, predates_checks: bool = False
    ) -> "EnvOptions":
        return cls(
            settings.exclusive,
            settings.action_masks,
            bool(settings.float_images),
            settings.raw_returns,
            settings.terminal_on_life_loss,
            settings.fire_on_reset,
            key_order,
            settings.info_keys,
            predates_checks,
            settings.several_agents,
            settings.global_state,
            settings.reported_return,
            settings.eval_opponent,
        )


PLAIN = EnvOptions()
