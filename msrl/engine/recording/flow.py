"""What rewritten code calls in the place of `if`, `while`, `and` and the like.

On Python's own values, and outside a recording, each does what Python does.
"""

import builtins
import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from msrl.engine.recording.branches import Branch
from msrl.engine.recording.indexing import reshaped
from msrl.engine.recording.joins import Expression, Number, World, reachable, variables
from msrl.engine.recording.loops import Loop
from msrl.engine.recording.operators import at_run_time
from msrl.engine.recording.recorder import Recorder, current, describe, numpy_type
from msrl.engine.recording.structures import ABSENT, Unset, leaves, same_parts
from msrl.engine.recording.tape import has_effect

# Each turn of a `for` that a tensor may have ended is a branch. After a few, a `range` goes on as one loop.
_FEW_TURNS, _MOST_TURNS = 32, 200


def _recorder_for(x: Any) -> Recorder | None:
    """The recorder, if `x` is a tensor that is known only when the program runs."""
    for entry in x.values() if isinstance(x, dict) else ():  # one that is Unset may be the only one
        read(entry)
    recorder = current.get() if isinstance(x, Tensor) else None
    return None if recorder is None or recorder.is_known(x) else recorder


def _flag(recorder: Recorder, x: Tensor) -> Tensor:
    if x.size != 1:
        recorder.refuse(f"a condition needs one entry, and this is {describe(x)}. Use `.any()` or `.all()`.")
    return x if x.dtype == ms.bool_ else recorder.apply("NotEqual", x, recorder.converted(0, x.dtype))


def as_number(recorder: Recorder, x: Tensor, dtype: Any = None) -> Tensor:
    if x.size != 1:
        raise ValueError(f"Only a tensor of one entry is a number, and this is {describe(x)}.")
    if recorder.gradients and numpy_type(x.dtype).kind == "f":  # no gradient passes a Python number
        x = recorder.apply("StopGradient", x)
    real = ms.float64 if x.dtype == ms.float64 else ms.float32
    dtype = {"b": ms.bool_, "f": real}.get(numpy_type(dtype or x.dtype).kind, ms.int64)
    value = recorder.owned(recorder.converted(reshaped(recorder, x, ()), dtype))
    return recorder.stand_in(value, kind=Number)


def truth(x: Any) -> Any:
    recorder = current.get() if isinstance(x, Tensor) else _recorder_for(x)
    return bool(x) if recorder is None else as_number(recorder, _flag(recorder, x))


def is_(x: Any, constant: bool) -> Any:
    """`x is True` and `x is False`."""
    if not isinstance(x, Number) or x.dtype != ms.bool_:
        return x is constant
    return x if constant else negate(x)


def subject(x: Any) -> Any:
    """Of a `match`, whose patterns may read any attribute."""
    if recorder := current.get():
        recorder.watcher.see(x, "__dict__")
    for each in leaves(x, Number):
        if recorder := _recorder_for(each):
            recorder.refuse("a tensor decides what this `match` gets. Use `if`.")
    return x


def negate(x: Any) -> Any:
    recorder, x = current.get(), truth(x)
    return (
        as_number(recorder, recorder.apply("LogicalNot", x)) if recorder and isinstance(x, Tensor) else not x
    )


def read(x: Any) -> Any:
    if type(x) is Unset:
        if x.problem and (recorder := current.get()):
            recorder.refuse(x.problem)
        raise UnboundLocalError("A variable is used before it has a value.")
    return x


@dataclass
class _Decided:
    is_true: bool

    def first(self) -> bool:
        return self.is_true

    def second(self) -> bool:
        return not self.is_true

    def join(self, *_: Any) -> None:
        pass

    __enter__ = __exit__ = join


def branch(test: Any) -> Branch | _Decided:
    recorder = _recorder_for(test)
    return Branch(recorder, _flag(recorder, test), sys._getframe(1)) if recorder else _Decided(bool(test))


def choose(test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    if not (recorder := _recorder_for(test)):
        return first() if test else second()
    result = Expression(value=None)
    frame = recorder.caller()
    both = Branch(recorder, _flag(recorder, test), frame, result)
    for begin, side in ((both.first, first), (both.second, second)):
        begin()
        with both:
            result.value = side()
    both.join()
    return read(result.value)


def both(a: Any, b: Callable[[], Any]) -> Any:
    return choose(a, b, lambda: a)


def either(a: Any, b: Callable[[], Any]) -> Any:
    return choose(a, lambda: a, b)


class While:
    """Python's own loop, until its test is a tensor."""

    def __init__(self, assigned: Collection[str], *others: Any, frame: types.FrameType | None = None) -> None:
        self._arguments: Any = frame or sys._getframe(1), assigned, *others
        self._loop: Loop | None = None

    def turn(self, test: Any) -> bool:
        recorder = current.get()
        if recorder is None or (self._loop is None and not isinstance(test, Tensor)):
            return bool(test)
        test = _flag(recorder, test) if isinstance(test, Tensor) else bool(test)
        if self._loop is not None:
            return self._loop.turn(test)
        self._loop = Loop(recorder, test, *self._arguments)
        return True


@dataclass
class _Range:
    start: Any
    stop: Any
    step: int

    def __iter__(self) -> Any:
        if recorder := current.get():
            recorder.refuse("`range` of a tensor can only stand right after a `for` statement's `in`.")

    __reversed__ = __len__ = __iter__


def items(iterable: Any, assigned: Collection[str], has_left: Callable[[], Any] | None) -> Iterable[Any]:
    """What a `for` takes its turns over. `has_left` tells of a `break` or a `return`."""
    if isinstance(iterable, _Range):
        return _counted(iterable, assigned, has_left or bool, sys._getframe(1))
    return _until(iterable, assigned, has_left, sys._getframe(1)) if has_left else iterable


def _counted(
    span: _Range, assigned: Collection[str], has_left: Callable[[], Any], frame: Any
) -> Iterator[Any]:
    count = types.SimpleNamespace(next=span.start)
    loop, is_short = While(assigned, count, frame=frame), operator.lt if span.step > 0 else operator.gt
    while loop.turn(is_short(count.next, span.stop) & negate(has_left())):
        yield count.next
        count.next = count.next + span.step


def _until(
    iterable: Any, assigned: Collection[str], has_left: Callable[[], Any], frame: Any
) -> Iterator[Any]:
    doubtful, iterator = 0, iter(iterable)
    for item in _sparingly(iterator, lambda: doubtful, frame):  # noqa: B023
        yield item
        if recorder := _recorder_for(left := has_left()):
            doubtful += 1
            if doubtful > _FEW_TURNS and isinstance(iterable, range):
                rest = _Range(item + iterable.step, iterable.stop, iterable.step)
                yield from _counted(rest, assigned, has_left, frame)
                return
            if doubtful > _MOST_TURNS:
                recorder.refuse(
                    f"a tensor may end this `for`, so each turn is compiled, and it has over {_MOST_TURNS}. "
                    "Use `while` or `range`."
                )
        elif left:
            return


def _sparingly(iterator: Iterator[Any], may_have_ended: Callable[[], Any], frame: Any) -> Iterator[Any]:
    """Also the items that Python would not take if a tensor ends the loop. Taking them must not show."""
    while not (may_have_ended() and (recorder := current.get())):
        if (item := next(iterator, ABSENT)) is ABSENT:
            return
        yield item
    named = reachable(recorder, variables(frame).values())
    is_shared = recorder.watcher.is_lasting(iterator) or id(iterator) in named
    while True:
        steps, world = recorder.regions[-1].steps, World(recorder, frame)
        count, before, changed = len(steps), world.state(), dict(recorder.watcher.changed)
        item = next(iterator, ABSENT)
        is_seen = any(map(has_effect, steps[count:])) or not same_parts(changed, recorder.watcher.changed)
        is_seen |= not all(map(same_parts, before.values(), world.state().values()))
        if is_seen or (is_shared and item is not ABSENT):
            recorder.refuse(
                "a tensor may end this loop, and taking its next item changes something. Make a list of the "
                "items first, or use `while`."
            )
        if item is ABSENT:
            return
        yield item


@contextlib.contextmanager
def trying() -> Iterator[None]:
    recorder = current.get() or types.SimpleNamespace(tries=0)
    recorder.tries += 1
    try:
        yield
    finally:
        recorder.tries -= 1


def raises() -> int:
    """How many times the running program may have raised so far."""
    recorder = current.get()
    return recorder.raises if recorder else 0


@contextlib.contextmanager
def finishing(earlier: int) -> Iterator[None]:
    """Around a `finally` block. A program that raises stops at once."""
    steps = recorder.regions[-1].steps if (recorder := current.get()) else []
    count, may_have_raised = len(steps), raises() > earlier
    yield
    if recorder and may_have_raised and any(map(has_effect, steps[count:])):
        recorder.refuse("this `finally` would not run after an exception that a tensor decides.")


def _conversion(kind: type) -> Callable[..., Any]:
    def convert(*given: Any, **keywords: Any) -> Any:
        if not (recorder := _recorder_for(given[0] if given else None)):
            return kind(*given, **keywords)
        x = given[0]
        if kind is bool:
            return truth(x)
        return as_number(recorder, x, ms.int64 if kind is int else ms.float32)

    return convert


def _range(*bounds: Any) -> Any:
    if not any(map(_recorder_for, bounds)):
        return range(*bounds)
    start, stop, *step = (_conversion(int)(x) for x in (bounds if len(bounds) > 1 else (0, *bounds)))
    return _Range(start, stop, range(0, 0, *step).step)


def _extreme(plain: Any, is_better: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def better(best: Any, x: Any) -> Any:
        return choose(is_better(x, best), lambda: x, lambda: best)

    def extreme(*given: Any, **keywords: Any) -> Any:
        options = list(given[0] if len(given) == 1 else given)
        if keywords or not any(isinstance(x, Tensor) for x in options):
            return plain(options, **keywords)
        return functools.reduce(better, options)

    return extreme


def _quantifier(decisive: bool) -> Callable[[Iterable[Any]], Any]:
    def quantify(iterable: Iterable[Any]) -> Any:
        result: Any = not decisive
        items = _sparingly(iter(iterable), lambda: isinstance(result, Tensor), sys._getframe(1))
        for x in map(truth, items):
            if x is decisive:
                return decisive
            if isinstance(x, Tensor):
                result = x | result if decisive else x & result
        return result

    return quantify


def show(*items: Any, **keywords: Any) -> None:
    """`print`, each time that the program comes here."""
    if not (recorder := current.get()):
        return print(*items, **keywords)
    if keywords.keys() - {"flush"}:
        return at_run_time(recorder, functools.partial(print, **keywords), *items)
    recorder.apply(ops.Print(), *(x if isinstance(x, Tensor) else str(x) for x in items or [""]))


def _isinstance(x: Any, kinds: Any) -> bool:
    return isinstance(numpy_type(x.dtype).type(0).item() if isinstance(x, Number) else x, kinds)


_BUILTINS = {
    "isinstance": _isinstance,
    "range": _range,
    "min": _extreme(min, operator.lt),
    "max": _extreme(max, operator.gt),
    "print": show,
}
_BUILTINS |= {"any": _quantifier(True), "all": _quantifier(False)}
_BUILTINS |= {kind.__name__: _conversion(kind) for kind in (int, float, bool)}
BUILTINS = frozenset(_BUILTINS)


def builtin(name: str, found: Any) -> Any:
    return _BUILTINS[name] if found is vars(builtins)[name] and current.get() else found
