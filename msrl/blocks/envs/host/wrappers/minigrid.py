"""Tells msrl what the observations of MiniGrid mean. Their values stay as they are."""

import string
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete, Text

from msrl.blocks.envs.host.layers import Transparent, class_names

_CODES = (11, 6, 4)  # of a cell's object, its colour, and its state or the agent's direction


class _Declared(Transparent):
    """The mission is text. The "image" holds codes and no pixels, unless a wrapper has drawn it."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        parts = dict(env.observation_space.spaces) | {"mission": Text(1024, charset=string.printable)}
        base, image = env.unwrapped, parts.get("image")
        grids = (base.agent_view_size, base.agent_view_size, 3), (base.width, base.height, 3)
        if isinstance(image, Box) and image.dtype == np.uint8 and image.shape in grids:
            parts["image"] = MultiDiscrete(np.broadcast_to(_CODES, image.shape))
        self.observation_space = Dict(parts)


def with_mission_as_text(env: Any) -> Any:
    space = env.observation_space
    mission = space.get("mission") if isinstance(space, Dict) else None
    return _Declared(env) if "minigrid.core.mission.MissionSpace" in class_names(mission) else env
