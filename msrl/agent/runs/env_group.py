"""Reaching the environments of a run, `agent.envs` and `agent.eval_envs`, and keeping what was changed."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from msrl.blocks.envs.batch import EnvBatch
from msrl.blocks.envs.host import attributes
from msrl.blocks.envs.host.attributes import NoSuchAttribute
from msrl.blocks.envs.host.plain_values import from_text, to_text
from msrl.errors import MsrlError, UsageError

_EPISODE_METHODS = ("reset", "step", "render", "close")  # Gymnasium's, which leave the task as it is


class EnvGroup:
    """A name is looked for from the outermost wrapper inwards. Results have an entry for each environment.

    What is changed here is part of the task, so checkpoints hold it. A change that they cannot hold must be
    made again before the run goes on. `name` is the agent's attribute, and `refusal` says why the batch only
    stands in for the run's real environments.
    """

    def __init__(self, batch: EnvBatch, name: str, refusal: str | None = None) -> None:
        self._batch, self._name, self._refusal = batch, name, refusal
        self.changed = False  # perhaps, since a call may change anything
        self._values: dict[str, str] = {}  # of the attributes that were changed, as text
        self._unstored: set[str] = set()  # the other changes, such as "call('load_map', ...)"
        self._made: set[str] = set()  # every change that was made to these very environments
        self._restarts = 0  # of workers, when `_made` was last true
        self._recent: set[str] = set()  # the attributes that were changed since `settle`

    def __len__(self) -> int:
        return int(self._batch.n_envs)

    def get_attr(self, name: str) -> list[Any]:
        """The attribute's value in each environment."""
        return self._apply("get", name)

    def set_attr(self, name: str, value: Any) -> None:
        """Give every environment this value, for an attribute that it has."""
        self._apply("set", name, value)
        text = self._shared_value(name) if self._batch.compiled else to_text(value)
        self._note(f"set_attr({name!r}, ...)", {name: text})

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each environment."""
        if name in _EPISODE_METHODS:
            return self._apply("call", name, *arguments, **keywords)
        before = self._apply("survey", name)
        results = self._apply("call", name, *arguments, **keywords)
        values: dict[str, str | None] = {}
        for old, new in zip(before, self._apply("survey", name), strict=True):
            touched = [key for key in new if key not in values and new[key] != old.get(key)]
            values |= {key: self._shared_value(key) if key in old else None for key in touched}
        # A method that gives nothing back is called for its effect, even where that cannot be seen.
        if values or all(result is None for result in results):
            self._note(f"call({name!r}, ...)", values)
            for key in values.keys() & self._values.keys():
                self._batch.remember(key, from_text(self._values[key]))
        return results

    def _apply(self, operation: str, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        if self._refusal:
            raise UsageError(self._refusal)
        if not isinstance(name, str):
            raise UsageError(f"An attribute's name is a string, unlike {name!r:.60}.")
        results = self._batch.apply(operation, name, arguments, keywords)
        self.changed |= operation in ("set", "call")
        return results

    def _shared_value(self, name: str) -> str | None:
        """The attribute as text, if it can be stored and is the same in every environment."""
        with contextlib.suppress(MsrlError):  # they may be closed
            first, *others = map(to_text, self.get_attr(name))
            return first if all(other == first for other in others) else None
        return None

    def _note(self, change: str, values: Mapping[str, str | None]) -> None:
        self._forget_lost_calls()
        self._made.add(change)
        self._recent.update(values)
        stored = {name: text for name, text in values.items() if text is not None}
        if stored and len(stored) == len(values):
            self._values |= stored
            self._unstored.discard(change)
        else:
            self._values = {name: text for name, text in self._values.items() if name not in values}
            self._unstored.add(change)

    def _forget_lost_calls(self) -> None:
        """A new worker gets the attributes that were set, but no method is called again."""
        if self._restarts != (restarts := self._batch.restarts()):
            self._made = {change for change in self._made if not change.startswith("call")}
            self._restarts = restarts

    def repeat_in(self, env: Any) -> None:
        """Give another such environment the values that these have got."""
        for name, text in (self.record() or {}).get("values", {}).items():
            with contextlib.suppress(NoSuchAttribute):
                attributes.apply(env, "set", name, (from_text(text),), {"copy": True})

    # For the run's checkpoints.

    def pin(self, names: Iterable[str]) -> None:
        """Have them hold these attributes as they are, though nothing has changed them."""
        found = {name: self._shared_value(name) for name in names if name not in self._values}
        self._values |= {name: text for name, text in found.items() if text is not None}

    def record(self) -> dict[str, Any] | None:
        """JSON for `restore`, or None if nothing was changed. An environment may have moved a value on."""
        self._values = {name: self._shared_value(name) or text for name, text in self._values.items()}
        record = {"values": dict(self._values), "unstored": sorted(self._unstored)}
        return record if any(record.values()) else None

    def restore(self, record: Mapping[str, Any] | None) -> bool:
        """Set what `record` holds, unless it was changed recently. Returns whether anything was set."""
        if record is None or self._refusal:
            return False
        stored = {name: text for name, text in record["values"].items() if name not in self._recent}
        behind = {name: text for name, text in stored.items() if self._shared_value(name) != text}
        self._values |= stored
        self.changed = True
        for name, text in behind.items():
            with contextlib.suppress(NoSuchAttribute):  # what its author has removed has no effect
                self._apply("set", name, from_text(text), copy=True)
        self._unstored |= set(record["unstored"]) - self._made
        return bool(behind)

    def settle(self) -> None:
        """From now on, the changes so far give way to a checkpoint's."""
        self._recent.clear()

    def require(self) -> None:
        """Refuse to go on with environments that are not as the run had them."""
        if self._refusal:
            raise UsageError(self._refusal)
        self._forget_lost_calls()
        if missing := sorted(self._unstored - self._made):
            listed = " and ".join(f"{self._name}.{change}" for change in missing)
            raise UsageError(
                f"No checkpoint and no new worker can get what {listed} may have done to this run's "
                f"environments. Do that again first, in Python: agent.{self._name}.{missing[0]}."
            )
