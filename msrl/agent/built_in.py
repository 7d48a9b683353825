"""An Agent for each built-in algorithm: `DQNAgent`, `PPOAgent` and so on."""

from msrl.agent.catalogue import agent_for
from msrl.algorithms.registry import ALIASES, BUILT_IN

globals().update({f"{name}Agent": agent_for(entry) for name, entry in BUILT_IN.items()})
globals().update({alias: agent_for(BUILT_IN[name]) for alias, name in ALIASES.items()})
