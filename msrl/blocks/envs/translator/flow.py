"""Branches and loops in a program, and the variables that pass through them."""

import contextlib
import itertools
import linecache
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from msrl.blocks.envs.translator import code
from msrl.blocks.envs.translator.code import GIVE_UP, Block, Code
from msrl.blocks.envs.translator.errors import (
    Place,
    Raises,
    Refusal,
    TooLarge,
    Unreachable,
    as_refusal,
    unsupported,
)
from msrl.blocks.envs.translator.machine.layout import SITE
from msrl.blocks.envs.translator.objects import MISSING, Definition, Survey
from msrl.blocks.envs.translator.rules import LIBRARIES
from msrl.blocks.envs.translator.types import Type
from msrl.blocks.envs.translator.values import NONE, Value, literal

Variables = dict[str, Value]
Action = Callable[..., Value | None]
UNBOUND = literal(MISSING)
_MOST_CASES = 512
_NOT_FOR_STEPS = {"numpy", "scipy", *sys.stdlib_module_names}
_RESULT = "<result>"  # travels with the variables


@dataclass
class Exit:
    """The end of a path. `block` is where it hands its variables on."""

    block: Block
    variables: Variables

    @property
    def result(self) -> Value:
        return self.variables[_RESULT]


@dataclass
class Loop:
    breaks: list[Exit] = field(default_factory=list)
    continues: list[Exit] = field(default_factory=list)


@dataclass
class Frame:
    """A call that is being translated. `own` are the names of its local variables."""

    definition: Definition
    context: int
    given: list[Type]
    own: frozenset[str]
    variables: Variables
    captured: Variables
    syntax: Any
    class_name: str
    line: int
    first: Value | None = None  # its first argument, for `super()`
    exits: int = 0  # how many `return`, `break` and `continue` it has met
    returns: list[Exit] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)

    @property
    def package(self) -> str:
        return str(self.definition.function.__module__).partition(".")[0]

    @property
    def is_library(self) -> bool:
        return self.definition.function.__module__ in LIBRARIES


@dataclass
class _Arm:
    condition: str
    block: Block
    end: Variables | None  # None if nothing follows it


class Flow(Code):
    """`context` tells each place in the program from all others, counting each call of a function apart.

    What is assumed there is kept from one pass to the next: see `Revision`.
    """

    def __init__(self, packages: Iterable[str]) -> None:
        self.survey, self.packages = Survey(), set(packages)
        self.revision = self.survey.revision
        self._contexts: dict[tuple[int, Hashable], int] = {}
        self._carried: dict[tuple[int, str], Type] = {}  # the types of the variables of loops
        super().__init__()

    def start(self) -> None:
        super().start()
        self.context = 0
        self.frames: list[Frame] = []
        self.refusals: list[Refusal] = []
        self.sites: list[Refusal] = []
        self.last_failure: Place | None = None

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def step_into(self, key: Hashable) -> int:
        """Returns the context to go back to."""
        outer = self.context
        self.context = self._contexts.setdefault((outer, key), len(self._contexts) + 1)
        return outer

    @contextlib.contextmanager
    def at(self, key: Hashable) -> Iterator[None]:
        outer = self.step_into(key)
        try:
            yield
        finally:
            self.context = outer

    def place(self) -> Place:
        """The innermost line in one of the user's `packages`, or else outside the stand-ins."""

        frame = max(reversed(self.frames), key=lambda x: (not x.is_library, x.package in self.packages))
        file = frame.definition.function.__code__.co_filename
        return Place(file, frame.line, linecache.getline(file, frame.line).strip())

    def refuse(self, reason: str, way: str = "") -> NoReturn:
        raise Refusal(reason, way, self.place())

    def hand_over(self, reason: str, way: str = "", unless: str = "h == 0") -> None:
        """Leave the step to Python. The translation goes on, to learn what Python will change."""
        self.sites.append(Refusal(reason, way, self.place()))
        self.block.append((f"if not ({unless}):", [f"put_i8(h + {SITE}, {len(self.sites)})", GIVE_UP]))

    def follow(self, action: Action, *arguments: Any) -> Value | None:
        """Emit one path. None if nothing follows it. A refusal counts only if it lasts to the final pass."""
        context = self.context
        try:
            return action(*arguments) or NONE
        except TooLarge:
            raise
        except Raises as failure:
            if self.frames and not failure.args:
                self.last_failure = self.place()
            self.line(GIVE_UP)
        except Unreachable:
            pass
        except Exception as error:  # a rule may also fail on arguments that it was not written for
            refusal = self._from_outside(as_refusal(error))
            refusal.place = refusal.place or self.place()
            self.refusals.append(refusal)
            self.line(GIVE_UP)
        finally:
            self.context = context
        return None

    def _from_outside(self, refusal: Refusal) -> Refusal:
        """Within another package's function, it names the one that was called."""
        for frame in reversed(self.frames):
            if frame.package in self.packages:
                break
            if not frame.is_library and frame.package in _NOT_FOR_STEPS:
                refusal = unsupported(frame.definition.function)
        return refusal

    def leave(self, exits: list[Exit], statement: str | None, result: Value | None = None) -> NoReturn:
        exits.append(Exit([], dict(self.frame.variables) if result is None else {_RESULT: result}))
        self.block += [exits[-1].block, *filter(None, [statement])]
        self.frame.exits += 1
        raise Unreachable

    def _joined(self, exits: Sequence[Exit]) -> Variables:
        names = dict.fromkeys(name for each in exits for name in each.variables)
        return {x: self.join([(each.block, each.variables.get(x, UNBOUND)) for each in exits]) for x in names}

    # Branches.

    def branch(self, options: Sequence[tuple[str, Action]]) -> Value:
        """Take the one option whose condition holds."""
        frame, arms, before = self.frame, [], self.frame.variables
        for number, (condition, action) in enumerate(options):
            frame.variables, exits = dict(before), frame.exits
            with self.into([]) as block, self.at(number):
                result = self.follow(action)
            if result is None and frame.exits == exits:
                self.check(f"not {condition}")
            else:
                arms.append(_Arm(condition, block, {**frame.variables, _RESULT: result} if result else None))
        frame.variables = self._merge(arms)
        return frame.variables.pop(_RESULT)

    def _merge(self, arms: Sequence[_Arm]) -> Variables:
        if not arms:
            raise Raises("further in")
        live = [Exit(arm.block, arm.end) for arm in arms if arm.end is not None]
        if len(live) == len(arms) > 1 and all(code.is_arithmetic(arm.block) for arm in arms):
            self.block += [arm.block for arm in arms]
            names = dict.fromkeys(name for each in live for name in each.variables)
            ends = {x: [each.variables.get(x, UNBOUND) for each in live] for x in names}
            conditions = [arm.condition for arm in arms]
            return {
                name: self.choose(list(zip(conditions, values, strict=True)))
                if any(value is not values[0] for value in values)
                else values[0]
                for name, values in ends.items()
            }
        heads = [f"{'elif' if k else 'if'} {arm.condition}:" for k, arm in enumerate(arms[:-1])]
        blocks = [arm.block for arm in arms]
        self.block += list(zip([*heads, "else:"], blocks, strict=True)) if heads else blocks
        if not live:
            raise Unreachable
        return self._joined(live)

    def either(self, flag: Value, then: Action, otherwise: Action = lambda: None) -> Value:
        if flag.is_constant:
            with self.at(int(not flag.constant)):
                return (then if flag.constant else otherwise)() or NONE
        return self.branch([(f"({flag.word} != 0)", then), (f"({flag.word} == 0)", otherwise)])

    def split(self, value: Value, action: Action) -> Value:
        """`cases`, for an action that has statements of this frame."""
        if not value.type.is_union:
            return action(value) or NONE
        atoms = value.type.atoms
        return self.branch([(self.is_atom(value, x), lambda x=x: action(value.as_atom(x))) for x in atoms])

    def cases(self, values: Sequence[Value], action: Action) -> Value:
        """`action(*values)`, for each combination of their atoms. Cases with the same code share it."""
        unions = {(x.words, id(x.type)): x for x in values if x.type.is_union}
        if not unions:
            return action(*values) or NONE
        if math.prod(len(value.type.atoms) for value in unions.values()) > _MOST_CASES:
            self.refuse(
                "the values here can have too many types", "Keep each to one, and text to a few labels."
            )
        groups: dict[Hashable, tuple[Block, tuple[str, ...], list[tuple[str, Value]]]] = {}
        for atoms in itertools.product(*(value.type.atoms for value in unions.values())):
            chosen = dict(zip(unions, atoms, strict=True))
            given = [x.as_atom(chosen[x.words, id(x.type)]) if x.type.is_union else x for x in values]
            condition = f"({' & '.join(map(self.is_atom, unions.values(), atoms))})"
            with self.into([]) as block, self.at(tuple(atom.key for atom in atoms)):
                result = self.follow(action, *given)
            if result is None:
                self.check(f"not {condition}")
                continue
            lines = [*code.lines_of(block), " ".join(result.words)]
            text = tuple(code.numbered_afresh(lines, keep=code.free_variables(lines))) if block else ()
            _, words, members = groups.setdefault(text, (block, result.words, []))
            members.append((condition, Value(result.type, words) if block else result))
        arms = []
        for block, _, members in groups.values():
            with self.into(block):
                condition = f"({' | '.join(condition for condition, _ in members)})"
                arms.append(_Arm(condition, block, {_RESULT: self.choose(members)}))
        return self._merge(arms)[_RESULT]

    # Loops.

    def loop(self, names: Iterable[str], body: Callable[[Loop], None]) -> None:
        """Repeat `body`, which assigns these variables, until it leaves through the loop's `breaks`."""
        frame, before, names = self.frame, self.frame.variables, list(names)
        lists = [frame.returns, *(exits for each in frame.loops for exits in (each.breaks, each.continues))]
        lengths, exits = [*map(len, lists)], frame.exits
        entering = [Exit([], before)]
        self._widen(names, entering)
        while True:
            types = {name: self._carried[self.context, name] for name in names}
            carried = {
                name: Value(each, tuple(map(self.variable, each.kinds))) for name, each in types.items()
            }
            frame.variables, loop = before | carried, Loop()
            frame.loops.append(loop)
            with self.into([]) as block:
                if self.follow(body, loop):
                    self.follow(self.leave, loop.continues, None)
            frame.loops.pop()
            if not self._widen(names, loop.continues):
                break
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
        for edge in entering + loop.continues:
            with self.into(edge.block):
                self._carry(carried, edge.variables)
        self.block += [entering[0].block, ("while True:", block)]
        frame.exits = exits + sum(map(len, lists)) - sum(lengths)
        if not loop.breaks:
            raise Unreachable
        frame.variables = self._joined(loop.breaks)

    def _widen(self, names: list[str], exits: list[Exit]) -> bool:
        has_changed = False
        for name, each in itertools.product(names, exits):
            old, given = self._carried.get((self.context, name)), each.variables.get(name, UNBOUND).type
            self._carried[self.context, name] = new = given if old is None else old | given
            has_changed |= old is None or new != old
        return has_changed

    def _carry(self, carried: Variables, variables: Variables) -> None:
        moves: dict[str, str] = {}
        for name, target in carried.items():
            value = self.converted(variables.get(name, UNBOUND), target.type)
            moves |= {new: old for new, old in zip(target.words, value.words, strict=True) if new != old}
        moves = {new: self.let(old, new[0]) if old in moves else old for new, old in moves.items()}
        self.block += [f"{new} = {old}" for new, old in moves.items()]

    # Calls.

    def returned(self, block: Block, returns: list[Exit]) -> Value:
        """The result of a call whose code is `block`. A short one that returns at its end stays in line."""
        if not returns:
            raise Raises("further in")
        tail = block
        while tail and tail is not returns[0].block and isinstance(tail[-1], list):
            tail = tail[-1]
        if len(returns) == 1 and tail is returns[0].block and _is_short(block):
            self.block += block
            return returns[0].result
        joined = code.union_of([each.result for each in returns])
        for each in returns:
            with self.into(each.block):
                self.line(f"return {', '.join(self.converted(each.result, joined).words) or 0}")
        words, call = tuple(map(self.variable, joined.kinds)), self.function(block, joined.kinds)
        self.line(f"{', '.join(words)} = {call}" if words else call)
        return Value(joined, words)


def _is_short(block: Block) -> bool:
    lines = list(code.lines_of(block))
    return len(lines) < (25 if any("while" in line for line in lines) else 80)
