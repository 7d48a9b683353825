"""What a section of a Zoo file becomes."""

import warnings
from typing import Any

from msrl.blocks.yaml_file import Layer


class Section(Layer):
    """One environment's settings, under our names. `defaults` go beneath every other layer."""

    def __init__(self, place: str, defaults: dict[str, Any]) -> None:
        super().__init__()
        self.place, self.defaults, self.policy = place, defaults, "MlpPolicy"

    def warn_of_other_network(self, has_images: bool) -> None:
        """`policy` is the one key that the observation space overrules."""
        if self.policy != "MultiInputPolicy" and has_images != (self.policy == "CnnPolicy"):
            fact = "an image, so it gets a CNN" if has_images else "no image, so it gets no CNN"
            warnings.warn(
                f"{self.place}: policy is {self.policy}, but the observation is {fact}.", stacklevel=3
            )
