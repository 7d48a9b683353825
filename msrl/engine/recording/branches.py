"""An `if` on a tensor: both sides run in turn from the same state, and their states are joined."""

import dis
import types
from typing import Any, NamedTuple

from mindspore import Parameter, Tensor

from msrl.engine.recording import joins, structures
from msrl.engine.recording.joins import ANYTHING, Mismatch, World, Zip
from msrl.engine.recording.operators import at_run_time
from msrl.engine.recording.places import Place, is_users
from msrl.engine.recording.recorder import Recorder, Region, Slot, State
from msrl.engine.recording.structures import ABSENT, Parts, Unset, same
from msrl.engine.recording.tape import If, Value


class _Side(NamedTuple):
    region: Region
    slots: dict[Slot, State]  # those that it wrote, as it left them
    state: dict[int, Parts]


class Branch:
    """The rewritten code calls `first`, `second` and `join`, with a side after each of the first two."""

    def __init__(self, recorder: Recorder, test: Tensor, frame: types.FrameType, *others: Any) -> None:
        self.recorder, self.test, self.frame = recorder, recorder.owned(test), frame
        self.world = World(recorder, frame, *others)
        self.before = self.world.state()
        self.sides: list[_Side] = []
        self.rows: list[tuple[Value, Value, Value]] = []
        self._joined: dict[tuple[int, int], Tensor] = {}

    def first(self) -> bool:
        self.region = self.recorder.open("branch", self.frame)
        return True

    def second(self) -> bool:
        self._end_side()
        return self.first()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        """A `raise` that ends a side is left to the running program. Any other error is a fault now."""
        recorder = self.recorder
        if not isinstance(error, Exception) or recorder.refusal or recorder.regions[-1] is not self.region:
            return False
        while trace.tb_next:
            trace = trace.tb_next
        frame = trace.tb_frame
        is_raise = dis.opname[frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
        if not is_raise or not (frame is self.frame or is_users(frame.f_code.co_filename)):
            return False
        if recorder.tries:
            problem = "whether this is raised depends on a tensor, so no `try` in compiled code can catch it."
            recorder.refuse(problem, Place.of([(frame, trace.tb_lineno)]))

        def fail() -> None:
            raise error

        at_run_time(recorder, fail)
        self.region.has_raised, recorder.raises = True, recorder.raises + 1
        return True

    def _end_side(self) -> None:
        self.sides.append(_Side(self.region, self.recorder.close(self.region), self.world.state()))
        self.world.put(self.before)

    def join(self) -> None:
        self._end_side()
        first, second = self.sides
        self.zip = Zip(self._leaf, first.state, second.state)
        written = {slot: self._written(slot) for slot in first.slots | second.slots}
        self._results: list[Tensor] = []
        state = {key: self._parts(key, first.state[key], second.state[key]) for key in self.before}
        self.recorder.regions[-1].steps.append(
            If(self.test, first.region.steps, second.region.steps, self.rows)
        )
        for slot, value in written.items():
            self.recorder.set(slot, value)
        for slot in map(self.recorder.slot, self._results):  # only now have their roots their last versions
            slot.state = slot.state._replace(roots=slot.roots() if slot.state.roots else {})
        self.world.put(state)
        joins.keep_alike(self.recorder, self.zip.copies, "branch")
        if not (first.region.has_raised or second.region.has_raised):
            shuffled = [
                x for key, x in self.world.things.items() if list(first.state[key]) != list(second.state[key])
            ]
            joins.doubt_order(self.recorder, shuffled + self.zip.unordered, self.region)

    def _written(self, slot: Slot) -> Value | Unset:
        a, b = (side.slots.get(slot, slot.state).value for side in self.sides)
        if isinstance(a, Unset) or isinstance(b, Unset) or slot.is_parameter:
            return a if isinstance(a, Unset) else b
        self.rows.append((self.recorder.new_value(a), a, b))
        return self.rows[-1][0]

    def _parts(self, key: int, first: Parts, second: Parts) -> Parts:
        joined = {}
        for name in first | second:
            a, b = first.get(name, ABSENT), second.get(name, ABSENT)
            try:
                if structures.is_sealed(self.world.things[key]) and not same(
                    b, self.before[key].get(name, ABSENT)
                ):
                    self.recorder.refuse(self.world.unjoinable(key, self.region), self.region.place)
                joined[name] = self._join(key, name, a, b)
            except Mismatch as mismatch:
                label, (one, other) = self.world.label(key, name), mismatch.args[:2]
                problem = (
                    f"{label} is {one} after one side of the branch at {self.region.place}, and {other} "
                    "after the other. Give it one form on both, such as a tensor of one shape and dtype."
                )
                if not self.world.may_be_unset(key, name):
                    self.recorder.refuse(problem, self.region.place)
                joined[name] = Unset(problem)
        return {name: x for name, x in joined.items() if x is not ABSENT}

    def _join(self, key: int, name: Any, a: Any, b: Any) -> Any:
        if same(a, b):
            return a
        pair = [a, b]
        for k, side in enumerate(self.sides):
            own = side.state[id(self.frame)]
            exits = [x for flag, x in own.items() if flag.startswith("exit:") and flag != "exit:value"]
            is_unset = pair[k] is ABSENT or isinstance(pair[k], Unset)
            if side.region.has_raised:
                pair[k] = ANYTHING
            elif self.world.is_variable(key, name) and not name.startswith("exit:"):
                # A side that has left skips the code that would read it.
                if own.get("exit:return") is True or (is_unset and any(x is not False for x in exits)):
                    pair[k] = ANYTHING if is_unset or not self._can_join(a, b) else pair[k]
            elif name == "exit:value" and is_unset and not getattr(pair[k], "problem", ""):
                pair[k] = ANYTHING
        if pair[0] is pair[1]:
            return Unset("")
        if problem := next((x for x in pair if isinstance(x, Unset) and x.problem), None):
            return problem
        if all(x is ABSENT or x is ANYTHING or isinstance(x, Unset) for x in pair):
            return Unset("") if self.world.is_variable(key, name) else ABSENT
        return self.zip(*pair)

    def _can_join(self, a: Any, b: Any) -> bool:
        try:
            Zip(joins.common, self.sides[0].state, self.sides[1].state)(a, b)
        except Mismatch:
            return False
        return True

    def _leaf(self, a: Any, b: Any) -> Any:
        recorder, given = self.recorder, [x for x in (a, b) if x is not ANYTHING]
        if len(given) == 1 and not (
            isinstance(given[0], Tensor) and recorder.slot(given[0]).born > self.sides[0].region.born
        ):
            return given[0]
        if (id(a), id(b)) not in self._joined:
            like, kind = joins.common(a, b)
            values, roots = [], dict[Slot, int]()
            for side, x in zip(self.sides, (a, b), strict=True):
                with recorder.reopened(side.region, side.slots):
                    values.append(joins.fitted(recorder, x, like))
                    roots |= recorder.slot(x).roots() if isinstance(x, Tensor) else {}
            self.rows.append((recorder.new_value(like), *values))  # type: ignore[arg-type]
            result = self._joined[id(a), id(b)] = recorder.stand_in(self.rows[-1][0], roots, kind)
            self._results.append(result)
            if isinstance(a, Parameter) and isinstance(b, Parameter):
                self._choose(recorder.slot(result), a, b)
        return self._joined[id(a), id(b)]

    def _choose(self, slot: Slot, a: Parameter, b: Parameter) -> None:
        """It is one of two Parameters, and shows later writes to that one."""
        recorder, test = self.recorder, self.test

        def select(x: Tensor, y: Tensor) -> Tensor:
            return recorder.apply("Select", recorder.converted(test, test.dtype, a.shape), x, y)

        def store(new: Tensor) -> None:
            new = recorder.stand_in(recorder.owned(new))
            recorder.write(a, select(new, a))
            recorder.write(b, select(b, new))

        recorder.follow(slot, lambda: select(a, b), store)
