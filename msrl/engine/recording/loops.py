"""A loop on a tensor: one turn is recorded, with a variable for whatever a turn changes.

What that is shows only after a turn has run. So a turn that changes more than was expected is recorded again.
"""

import inspect
import types
from collections.abc import Collection
from typing import Any

from mindspore import Tensor

from msrl.engine.recording import joins, structures
from msrl.engine.recording.indexing import reshaped
from msrl.engine.recording.joins import ANYTHING, Mismatch, World, Zip
from msrl.engine.recording.recorder import Recorder, Slot
from msrl.engine.recording.structures import ABSENT, Parts, Unset, same
from msrl.engine.recording.tape import Value, While

_MOST_TRIES = 12


class Loop:
    """The rewritten code takes a turn while `turn` says so."""

    def __init__(
        self,
        recorder: Recorder,
        test: Tensor,
        frame: types.FrameType,
        assigned: Collection[str],
        *others: Any,
    ) -> None:
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            recorder.refuse("a generator cannot have a loop on a tensor. Move the loop to a plain function.")
        self.recorder, self.frame, self.test = recorder, frame, recorder.owned(test)
        self.world = World(recorder, frame, *others)
        self.before = self.world.state()
        own = self.before[id(frame)]
        # By holder and name: a value that a turn has left there, or Unset. At first that is a guess.
        self.examples: dict[tuple[int, Any], Any] = {
            (id(frame), x): own[x] for x in assigned if isinstance(own.get(x), Tensor)
        }
        self.after = self.before  # what the containers among the examples held
        self.slots: dict[Slot, bool] = {}  # those that a turn writes in place, and whether they stay usable
        self.tries = 0
        self._begin()

    def _variable(self, like: Any, first: Value) -> Value:
        variable = Value(like.shape, like.dtype, self.outer)
        self.firsts[variable] = first
        return variable

    def _begin(self) -> None:
        recorder, self.outer = self.recorder, self.recorder.regions[-1]
        self.firsts: dict[Value, Value] = {}
        self.heads: dict[int, tuple[Tensor, Value, dict[Slot, int]]] = {}
        self.going = self._variable(self.test, self.test)
        self.head = {key: dict(held) for key, held in self.before.items()}
        self.zip = Zip(self._head, self.before, self.after, forced=())
        for (key, name), example in self.examples.items():
            first = self.before[key].get(name)
            self.head[key][name] = example if isinstance(example, Unset) else self.zip(first, example)
        self.region = recorder.open("loop", self.frame)
        for tensor, _, _ in self.heads.values():
            recorder.slot(tensor).born = self.region.born
        self.in_place: dict[Slot, Value] = {}
        for slot in self.slots:
            value = slot.state.value
            if isinstance(value, Value) and not slot.is_parameter:
                value = self.in_place[slot] = self._variable(value, value)
            recorder.set(
                slot,
                value
                if self.slots[slot]
                else Unset("a turn of a loop writes through a view of this tensor."),
            )
        for tensor, _, roots in self.heads.values():
            slot = recorder.slot(tensor)
            slot.state = slot.state._replace(roots={root: root.state.version for root in roots})
        self.world.put(self.head)

    def _head(self, first: Any, example: Any) -> Tensor:
        recorder, (like, kind) = self.recorder, joins.common(first, example)
        variable = self._variable(like, joins.fitted(recorder, first, like))
        roots = recorder.slot(first).roots() if isinstance(first, Tensor) else {}
        roots |= self._outside_roots(example)
        tensor = recorder.stand_in(variable, roots, kind)
        self.heads[id(tensor)] = tensor, variable, roots
        return tensor

    def _outside_roots(self, x: Any) -> dict[Slot, int]:
        roots = self.recorder.slot(x).roots() if isinstance(x, Tensor) else {}
        return {root: version for root, version in roots.items() if root.is_parameter}

    def turn(self, test: Any) -> bool:
        recorder, region = self.recorder, self.region
        recorder.require_innermost(region)
        self.after, self.nexts = self.world.state(), {self.going: self._next_test(test)}
        self.is_settled = True
        self.exits: dict[int, Tensor] = {}
        copies = {id(made): held for made, held, _ in self.zip.copies}
        self.tail = Zip(self._tail, self.head | copies, self.after, forced=copies)
        state = {key: self._parts(key, self.head[key], self.after[key]) for key in self.before}
        viewed = {
            root for x in region.viewed if x.born < region.born and x.is_stale() for root in x.state.roots
        }
        written = recorder.close(region)
        for slot, (value, _, _) in written.items():
            is_usable = isinstance(value, Value)
            is_news = self.slots.get(slot) != is_usable and (slot in viewed or not slot.is_parameter)
            # A spoiled tensor that only a loop's variable still stands for is never read.
            if is_news and (is_usable or any(slot is recorder.slot(x) for x in self._tensors())):
                self.slots[slot], self.is_settled = is_usable, False
        if not self.is_settled:
            self.tries += 1
            if self.tries > _MOST_TRIES:
                recorder.refuse("what this loop changes is different in each turn.", region.place)
            self._begin()
            return True
        for slot, (value, _, _) in written.items():
            if slot in self.in_place and isinstance(value, Value):
                self.nexts[self.in_place[slot]], value = value, self.in_place[slot]
            recorder.set(slot, value)
        for slot in map(recorder.slot, self.exits.values()):
            slot.state = slot.state._replace(roots=slot.roots() if slot.state.roots else {})
        carried = [(x, first, self.nexts.get(x, x)) for x, first in self.firsts.items()]
        self.outer.steps.append(While(region.steps, carried))
        self.world.put(state)
        joins.keep_alike(recorder, self.zip.copies + self.tail.copies, "loop")
        shuffled = [
            x for key, x in self.world.things.items() if list(self.head[key]) != list(self.after[key])
        ]
        joins.doubt_order(recorder, shuffled + self.zip.unordered + self.tail.unordered, region)
        return False

    def _tensors(self) -> list[Tensor]:
        """Those that a turn can name, other than the loop's variables."""
        held = [x for parts in self.head.values() for x in structures.leaves(list(parts.values()))]
        return [x for x in held if id(x) not in self.heads]

    def _next_test(self, test: Any) -> Value:
        if isinstance(test, Tensor):
            test = reshaped(self.recorder, test, self.test.shape)
        return joins.fitted(self.recorder, test, self.test)

    def _parts(self, key: int, head: Parts, end: Parts) -> Parts:
        """What the loop leaves in one holder, if this turn has changed no more than was expected."""
        left = dict(head)
        for name in head | end:
            first, last = head.get(name, ABSENT), end.get(name, ABSENT)
            is_variable = self.world.is_variable(key, name)
            if same(first, last) and (key, name) not in self.examples:
                continue
            if is_variable and (first is ABSENT or isinstance(first, Unset)):
                left[name] = self._made_inside(name, first, last)
                continue
            if isinstance(first, Unset):
                continue
            if structures.is_sealed(self.world.things[key]):
                self.recorder.refuse(self.world.unjoinable(key, self.region), self.region.place)
            try:
                self.is_changed = False
                left[name] = self.tail(first, last)
                if self.is_changed or (not same(first, last) and id(first) in self.before):
                    self.examples[key, name], self.is_settled = last, False
            except Mismatch as mismatch:
                label, (one, other) = self.world.label(key, name), mismatch.args[:2]
                problem = (
                    f"{label} is {one} before a turn of the loop at {self.region.place}, and {other} "
                    "after it. What a loop on a tensor changes must keep its form, such as shape and dtype."
                )
                if not self.world.may_be_unset(key, name):
                    self.recorder.refuse(problem, self.region.place)
                self.examples[key, name], self.is_settled = (
                    last if isinstance(last, Unset) else Unset(problem),
                    False,
                )
        return left

    def _tail(self, first: Any, last: Any) -> Any:
        like, kind = joins.common(first, last)
        if id(first) not in self.heads:
            self.is_changed |= first is not last
            return first
        _, variable, roots = self.heads[id(first)]
        is_wider = (like.shape, like.dtype, kind) != (first.shape, first.dtype, type(first))
        self.is_changed |= is_wider or not self._outside_roots(last).keys() <= roots.keys()
        value = joins.fitted(self.recorder, last, like)
        if self.nexts.setdefault(variable, value) is not value:
            raise Mismatch("one container with another name", "two")
        return self._exit(variable, kind, roots, last)

    def _exit(self, variable: Value, kind: type, roots: dict[Slot, int], last: Any) -> Tensor:
        roots = roots | (self.recorder.slot(last).roots() if isinstance(last, Tensor) else {})
        return self.exits.setdefault(id(variable), self.recorder.stand_in(variable, roots, kind))

    def _made_inside(self, name: str, first: Any, last: Any) -> Any:
        """A variable that has no value before the loop has one after it only if there is a turn."""
        if last is ABSENT or isinstance(last, Unset):
            return last if getattr(last, "problem", "") or first is ABSENT else first
        problem = getattr(first, "problem", "")
        if (name != "exit:value" or problem) and not (
            self.test.is_constant and self.recorder.data(self.test)
        ):
            return Unset(
                problem
                or f"`{name}` gets its first value in the loop at {self.region.place}, which may take "
                "no turn. Give it one before."
            )

        def leaf(_: Any, x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            like, kind = joins.common(x)
            value = joins.fitted(self.recorder, x, like)
            self.recorder.regions.append(self.outer)
            variable = self._variable(like, joins.fitted(self.recorder, ANYTHING, like))
            self.recorder.regions.pop()
            self.nexts[variable] = value
            return self._exit(variable, kind, {}, x)

        try:
            return Zip(leaf, self.after, self.after)(ANYTHING, last)
        except Mismatch:
            return Unset(
                f"`{name}` may be a view of a tensor that its loop has written since. Take a `.copy()` of it."
            )
