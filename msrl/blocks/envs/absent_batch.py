"""The batch of a run that has spaces and no environment."""

from typing import Any

from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.host.episode_info import InfoSums
from msrl.blocks.envs.host.protocol import specs
from msrl.blocks.envs.options import EnvOptions
from msrl.blocks.envs.spaces_only import SpacesOnly, refuse_to_play


class AbsentBatch(EnvBatch):
    compiled = True  # nothing of it runs in Python
    has_info = can_play = False

    def __init__(self, spaces: SpacesOnly, options: EnvOptions) -> None:
        pair = spaces.observation_space, spaces.action_space
        super().__init__(1, *specs(pair, spaces.masks, spaces.frames, options), None)
        self.spaces = spaces

    def require(self) -> None:
        refuse_to_play()

    def apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        refuse_to_play()

    def take_info(self) -> InfoSums:
        return InfoSums()
