"""What stands for an environment where there is none: for logs, and for a policy that came in one file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space

from msrl.blocks.envs.space_record import from_json, to_json
from msrl.blocks.envs.spaces.specs import ActionSpec
from msrl.errors import UsageError


@dataclass(frozen=True, eq=False)
class SpacesOnly:
    """`masks` says where action masks come from, if there are any. `frames` is how many are stacked.

    Spaces that `are_inferred` come from a table, so the actions' bounds are only those that were seen.
    """

    observation_space: Space
    action_space: Space
    masks: str = ""
    frames: int = 1
    are_inferred: bool = False
    columns: tuple[str, ...] = ()  # the table's, for each entry of the observation

    def record(self) -> dict[str, Any]:
        """As JSON."""
        spaces = {
            key: to_json(getattr(self, key), _plain_key) for key in ("observation_space", "action_space")
        }
        return vars(self) | spaces

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "SpacesOnly":
        observations, actions = from_json(record["observation_space"]), from_json(record["action_space"])
        masks, frames, columns = str(record["masks"]), int(record["frames"]), map(str, record["columns"])
        return cls(observations, actions, masks, frames, bool(record["are_inferred"]), tuple(columns))

    def acts_within(self, space: Space) -> bool:
        """Whether its actions are inferred, and an environment with this action space can take them all."""
        own = self.action_space
        if not (self.are_inferred and type(own) is type(space) and own.shape == space.shape):
            return False
        assert isinstance(own, Box | Discrete | MultiDiscrete)
        (low, high), (least, most) = map(_range, (own, space))
        return bool((least <= low).all() and (high <= most).all())


def _range(space: Space) -> tuple[Any, Any]:
    spec, start = ActionSpec.of(space), getattr(space, "start", 0)
    return spec.low + start, spec.high + start


def _plain_key(key: Any) -> str | int:
    if not isinstance(key, str | int):
        raise UsageError(
            f"The key {key!r} of a space cannot be stored: it is neither text nor a whole number."
        )
    return key


def refuse_to_play() -> NoReturn:
    raise UsageError(
        "There is no environment to play in, which scores, target_return and patience need. Give one as "
        "env=, to the agent, to load_policy or to an Evaluator; on the command line, as ENV or --env."
    )
