"""What a section of a Zoo file becomes."""

from typing import Any

from msrl.config.yaml_file import Layer
from msrl.errors import UsageError


class Section(Layer):
    """One environment's settings, under our names. `defaults` go beneath every other layer."""

    def __init__(self, place: str, defaults: dict[str, Any]) -> None:
        super().__init__()
        self.place, self.defaults, self.policy = place, defaults, "MlpPolicy"

    def check_images(self, trainer: Any) -> None:
        """Refuse keys that would mean something else here, where a CNN takes each image as it is."""
        has_images = bool(trainer.msrl.env.observation_spec.images)
        if self.policy == "CnnPolicy" and not has_images:
            raise UsageError(
                f"{self.place}: policy is CnnPolicy, but the observation is no image. Write MlpPolicy."
            )
        if self.policy == "MlpPolicy" and has_images:
            raise UsageError(
                f"{self.place}: policy is MlpPolicy, but the observation has an image, and msrl gives that a "
                "CNN. Write CnnPolicy, or wrap the environment in FlattenObservation."
            )
        if has_images and self.get("normalize_observations") and trainer.settings.normalize_observations:
            raise UsageError(
                f"{self.place}: normalize would standardise the pixels, which msrl never does. "
                'Write normalize: "dict(norm_obs=False)".'
            )
