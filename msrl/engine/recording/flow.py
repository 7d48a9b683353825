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
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Tensor, ops

from msrl.engine.recording.branches import Branch
from msrl.engine.recording.indexing import reshaped
from msrl.engine.recording.joins import Number
from msrl.engine.recording.loops import Loop
from msrl.engine.recording.recorder import Recorder, current, describe, numpy_type
from msrl.engine.recording.structures import Unset

_MOST_TURNS = 1000  # of a `for` that a tensor may have ended; each is a branch


def _recorder_for(x: Any) -> Recorder | None:
    """The recorder, if `x` is a tensor that is known only when the program runs."""
    recorder = current.get() if isinstance(x, Tensor) else None
    return None if recorder is None or recorder.is_known(x) else recorder


def _flag(recorder: Recorder, x: Tensor) -> Tensor:
    if x.size != 1:
        recorder.refuse(f"a condition needs one entry, and this is {describe(x)}. Use `.any()` or `.all()`.")
    return x if x.dtype == ms.bool_ else recorder.apply("NotEqual", x, recorder.converted(0, x.dtype))


def as_number(recorder: Recorder, x: Tensor, dtype: Any = None) -> Tensor:
    if x.size != 1:
        raise ValueError(f"Only a tensor of one entry is a number, and this is {describe(x)}.")
    value = recorder.owned(recorder.converted(reshaped(recorder, x, ()), dtype or x.dtype))
    return recorder.stand_in(value, kind=Number)


def truth(x: Any) -> Any:
    recorder = current.get() if isinstance(x, Tensor) else None
    return bool(x) if recorder is None else as_number(recorder, _flag(recorder, x))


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


class _Decided(NamedTuple):
    is_true: bool

    def first(self) -> bool:
        return self.is_true

    def second(self) -> bool:
        return not self.is_true

    def join(self) -> None:
        pass


def branch(test: Any) -> Branch | _Decided:
    recorder = _recorder_for(test)
    return Branch(recorder, _flag(recorder, test), sys._getframe(1)) if recorder else _Decided(bool(test))


def choose(test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    if not (recorder := _recorder_for(test)):
        return first() if test else second()
    result = types.SimpleNamespace(value=None)
    frame = recorder.caller()
    both = Branch(recorder, _flag(recorder, test), frame, result)
    both.first()
    result.value = first()
    both.second()
    result.value = second()
    both.join()
    return result.value


def both(a: Any, b: Callable[[], Any]) -> Any:
    return choose(a, b, lambda: a)


def either(a: Any, b: Callable[[], Any]) -> Any:
    return choose(a, lambda: a, b)


class While:
    """Python's own loop, until its test is a tensor."""

    def __init__(self, assigned: Collection[str], *others: Any, frame: types.FrameType | None = None) -> None:
        self._arguments = frame or sys._getframe(1), assigned, *others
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


def items(iterable: Any, assigned: Collection[str], has_left: Callable[[], Any] | None) -> Iterable[Any]:
    """What a `for` takes its turns over. `has_left` tells of a `break` or a `return`."""
    if isinstance(iterable, _Range):
        return _counted(iterable, assigned, has_left or bool, sys._getframe(1))
    return _until(iterable, has_left) if has_left else iterable


def _counted(
    span: _Range, assigned: Collection[str], has_left: Callable[[], Any], frame: Any
) -> Iterator[Any]:
    count = types.SimpleNamespace(next=span.start)
    loop, is_short = While(assigned, count, frame=frame), operator.lt if span.step > 0 else operator.gt
    while loop.turn(is_short(count.next, span.stop) & negate(has_left())):
        yield count.next
        count.next = count.next + span.step


def _until(iterable: Any, has_left: Callable[[], Any]) -> Iterator[Any]:
    doubtful = 0
    for item in iterable:
        yield item
        if recorder := _recorder_for(left := has_left()):
            doubtful += 1
            if doubtful > _MOST_TURNS:
                recorder.refuse(
                    f"a tensor may end this `for`, so each turn is compiled, and it has over {_MOST_TURNS:,}. Use `while`."
                )
        elif left:
            return


@contextlib.contextmanager
def trying() -> Iterator[None]:
    recorder = current.get() or types.SimpleNamespace(tries=0)
    recorder.tries += 1
    try:
        yield
    finally:
        recorder.tries -= 1


def raises_later(error: Any) -> bool:
    """Whether it is raised in a branch on a tensor, and so is left to the running program."""
    recorder = current.get()
    if (
        recorder is None
        or recorder.regions[-1].what != "branch"
        or recorder.regions[-1].frame is not sys._getframe(1)
    ):
        return False
    if recorder.tries:
        recorder.refuse(
            "whether this is raised depends on a tensor, so no `try` in compiled code can catch it."
        )

    def fail(_: Any) -> Any:
        raise error

    call = ops.PyFunc(fail, [ms.float32], [()], [ms.float32], [()])
    call.raises = True
    recorder.apply(call, recorder.converted(0, ms.float32))
    recorder.regions[-1].has_raised = True
    return True


def _conversion(kind: type) -> Callable[..., Any]:
    def convert(*given: Any, **keywords: Any) -> Any:
        if not (recorder := _recorder_for(given[0] if given else None)):
            return kind(*given, **keywords)
        x = given[0]
        if kind is bool:
            return truth(x)
        is_kept = numpy_type(x.dtype).kind == kind.__name__[0] and numpy_type(x.dtype).itemsize >= 4
        return as_number(recorder, x, x.dtype if is_kept else ms.int32 if kind is int else ms.float32)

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
        for x in map(truth, iterable):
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
        recorder.refuse("`print` takes no options in compiled code. It does with engine='eager'.")
    recorder.apply(ops.Print(), *(x if isinstance(x, Tensor) else str(x) for x in items or [""]))


_BUILTINS = {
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
