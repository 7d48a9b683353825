"""Passing on to its copies what a user does to an instance."""

import copy
import io
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from msrl.blocks.envs.host.copying import contents
from msrl.blocks.envs.host.copying.closures import Closures
from msrl.blocks.envs.host.generators import GlobalGenerators, reseed_copies
from msrl.blocks.envs.host.layers import layers
from msrl.errors import UsageError

Place = tuple[int, str]  # a layer, counted from the innermost, and the name of an attribute


def _from_inside(env: Any) -> list[Any]:
    return [*layers(env)][::-1]


@dataclass
class Change:
    """New values for attributes of the original `index`, whose `layers` are listed from the innermost."""

    index: int
    layers: list[Any]
    values: dict[Place, Any]
    ends_episodes: bool  # the user may have played in it, so the values may belong to another episode

    def apply(self, env: Any) -> None:
        """Make the change in a copy, which may have further wrappers."""
        own = _from_inside(env)
        if own[0] is self.layers[0]:
            return
        memo = {id(old): new for old, new in zip(self.layers, own, strict=False)}
        parts = [*self.layers, *filter(callable, self.values.values())]
        try:
            with Closures({id(part): part for part in parts}).copied(memo):
                values = copy.deepcopy(self.values, memo)
            for (depth, name), value in values.items():
                contents.write(own[depth], {name: value})
        except Exception as error:
            raise UsageError(
                f"{type(own[0]).__name__} was changed after the agent was made, and its copies cannot follow "
                f"({error}). Make a new agent, with a factory."
            ) from error
        reseed_copies(memo.values())

    def pack(self) -> bytes:
        """For a worker. It has no original, so layers travel as their depths."""
        packed, depths = io.BytesIO(), {id(layer): depth for depth, layer in enumerate(self.layers)}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return depths.get(id(value))

        Pickler(packed).dump(self)
        return packed.getvalue()

    @staticmethod
    def unpack(packed: bytes, env: Any) -> "Change":
        """The change, made in `env`, which from then on stands for the original."""
        own = _from_inside(env)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, depth: int) -> Any:
                return own[depth]

        unpickler = Unpickler(io.BytesIO(packed))
        change: Change = unpickler.load()
        reseed_copies(unpickler.memo.copy().values())
        for (depth, name), value in change.values.items():
            contents.write(own[depth], {name: value})
        return change


class _Original:
    """One instance. An assignment is always noticed, and a change within a value while `digests` last."""

    def __init__(self, env: Any) -> None:
        self.layers = _from_inside(env)
        self.seen = self._attributes()
        self.digests: dict[Place, bytes | None] = {}
        self.of_episodes: set[Place] = set()  # those that resets and steps assign

    def _attributes(self) -> dict[Place, Any]:
        each = enumerate(getattr(layer, "__dict__", {}) for layer in self.layers)
        return {(depth, name): value for depth, own in each for name, value in own.items()}

    def _content(self, place: Place) -> Any:
        return contents.read({place[1]: self.seen[place]}, self.layers)[place[1]]

    def _digest(self, place: Place) -> bytes | None:
        return contents.digest(self.seen[place], self.layers) or contents.digest(
            self._content(place), self.layers
        )

    def take_digests(self) -> None:
        self.digests = {place: self._digest(place) for place in self.seen}

    def assigned(self) -> set[Place]:
        """The attributes that have got another value since the last call."""
        before, self.seen = self.seen, self._attributes()
        return {place for place, value in self.seen.items() if not _same(before.get(place, before), value)}

    def change(self, index: int) -> Change | None:
        places = self.assigned()
        if digests := self.digests:
            self.take_digests()
            places |= {place for place, found in self.digests.items() if digests.get(place) != found}
        if not places:
            return None
        ends_episodes = bool(digests or places & self.of_episodes)
        return Change(
            index, self.layers, {place: self._content(place) for place in sorted(places)}, ends_episodes
        )


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(new) in (int, float, str) and old == new)


class Originals:
    """The user's own instances in a batch, and the `followers` that hold copies of them.

    Reading all of an instance is slow, so that is done only while no training goes on: from `read_fully`
    until the next step.
    """

    def __init__(self, envs: Iterable[Any] = ()) -> None:
        self._originals = list(map(_Original, envs))
        self.followers: list[Callable[[Change], None]] = []
        self.stepped = False  # by training, since the last look
        self.read_fully()

    def read_fully(self) -> None:
        self.pass_on_changes()
        for original in self._originals:
            original.take_digests()

    def accept(self) -> None:
        """Take them as they are now: msrl itself has just used them."""
        stepped, self.stepped = self.stepped, False
        for original in self._originals:
            assigned = original.assigned()
            if stepped:
                original.of_episodes |= assigned
                original.digests = {}
            elif original.digests:
                original.take_digests()

    def pass_on_changes(self) -> None:
        if self.stepped:
            self.accept()
            return
        for index, original in enumerate(self._originals):
            if change := original.change(index):
                with GlobalGenerators():  # the copies' new seeds are not drawn from the user's stream
                    for follow in self.followers:
                        follow(change)
