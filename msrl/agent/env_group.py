"""Reaching the environments of a run: `agent.envs` and `agent.eval_envs`."""

from typing import Any

from msrl.blocks.envs.batch import EnvBatch
from msrl.errors import UsageError


class EnvGroup:
    """A name is looked for from the outermost wrapper inwards. Results have an entry for each environment."""

    def __init__(self, batch: EnvBatch) -> None:
        self._batch = batch
        self.changed = False  # perhaps, since a call may change anything

    def __len__(self) -> int:
        return int(self._batch.n_envs)

    def get_attr(self, name: str) -> list[Any]:
        """The attribute's value in each environment."""
        return self._apply("get", name, (), {})

    def set_attr(self, name: str, value: Any) -> None:
        """Give every environment this value, for an attribute that it has."""
        self._apply("set", name, (value,), {})

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each environment."""
        return self._apply("call", name, arguments, keywords)

    def _apply(self, operation: str, name: str, arguments: Any, keywords: Any) -> list[Any]:
        if not isinstance(name, str):
            raise UsageError(f"An attribute's name is a string, unlike {name!r:.60}.")
        results = self._batch.apply(operation, name, arguments, keywords)
        self.changed |= operation != "get"
        return results
