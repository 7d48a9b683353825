"""What every rule works with: objects and their slots, and calls of any kind of function."""

import inspect
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from msrl.blocks.envs.translator import syntax
from msrl.blocks.envs.translator.code import Block
from msrl.blocks.envs.translator.errors import Raises, Refusal, title, unsupported, way_around
from msrl.blocks.envs.translator.flow import Flow, Frame, Variables
from msrl.blocks.envs.translator.machine.layout import OUTSIDE, WORD
from msrl.blocks.envs.translator.objects import DICTS, GENERATORS, Definition, Outside, key_of
from msrl.blocks.envs.translator.rules import PURE, RULES, Rule
from msrl.blocks.envs.translator.types import NUMBERS, Bundle, Constant, Handle, Node, Slot, Type
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

Keywords = Mapping[str, Value]
_STORABLE = (tuple, str, range, slice, types.FunctionType, types.MethodType)
_DEEPEST = 60
_FOR_ANY_OBJECT = (operator.is_, isinstance, type, callable)


def is_literal(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return type(value) in NUMBERS or isinstance(value, types.FunctionType) or key_of(value)[0] is Constant


def describe(value: Value) -> str:
    return " or ".join(dict.fromkeys(atom.pytype.__name__ for atom in value.type.atoms))


class Translation(Flow):
    """A subclass reads the statements of functions."""

    def __init__(self, packages: Iterable[str]) -> None:
        super().__init__(packages)
        self.outside, self.outside_node = Outside(), Node(Outside, self.revision)
        self.outside_node.samples[id(self.outside)] = self.outside
        self.outside_type = Type(self.outside_node)
        self._nodes: dict[Hashable, Node] = {}

    def start(self) -> None:
        super().start()
        self.just_made: set[str] = set()  # variables that cannot hold an object that came from Python
        self.is_quiet = False  # within `np.errstate`

    def run_body(self, node: syntax.Function) -> None:
        raise NotImplementedError

    # Objects.

    def node(self, pytype: type, about: Any = None) -> Node:
        """Of the objects that are made here."""
        key = self.context, pytype, about
        node = (self._nodes.get(key) or self._nodes.setdefault(key, Node(pytype, self.revision, about))).root
        self.revision.set(node, "is_made", True)
        return node

    def made(self, atom: Any, word: str) -> Value:
        self.just_made.add(word)
        return Value.of(atom, word)

    def new_record(self, node: Node) -> Value:
        return self.made(node, self.run("new", node.root.offsets()[None] // WORD))

    def slot(self, owner: Value, name: Any) -> Slot:
        return self.survey.slot(owner.atom, name)

    def has_slot(self, owner: Value, name: Any) -> Value:
        slot, node = self.slot(owner, name), owner.atom.root
        if not slot.type.atoms or not (slot.may_lack or node.is_made):
            return literal(bool(slot.type.atoms))
        return self.number(bool, f"get_i8({owner.word} + {node.offsets()[name]}) != 0")

    def read_slot(self, owner: Value, name: Any) -> Value:
        self.require(self.has_slot(owner, name))
        return self.read(owner.word, self.slot(owner, name).type, owner.atom.root.offsets()[name] + WORD)

    def changes(self, owner: Value, slot: Slot, name: str = "written") -> None:
        if owner.word not in self.just_made and not getattr(slot, name):
            self.revision.set(slot, name, self.place())

    def storable(self, slot: Slot, value: Value) -> Value:
        """`value` in the words of `slot`, which is widened for it."""
        for atom in value.type.within():
            about = atom.about if isinstance(atom, Bundle) else None
            is_closure = isinstance(about, Definition) and (about.syntax or about.captured)
            if isinstance(atom, Bundle) and (is_closure or not issubclass(atom.pytype, _STORABLE)):
                self.refuse(f"a {atom.pytype.__name__} is kept for later", "Keep plain data, such as a list.")
        self.revision.widen(slot, value.type)
        return self.converted(value, slot.type)

    def write_slot(self, owner: Value, name: Any, value: Value) -> None:
        value, slot, node = (
            self.storable(self.slot(owner, name), value),
            self.slot(owner, name),
            owner.atom.root,
        )
        self.changes(owner, slot)
        offset = node.offsets()[name]
        if node.pytype in DICTS:
            stamp = [f"put_i8({owner.word}, get_i8({owner.word}) + 1)"]
            stamp.append(f"put_i8({owner.word} + {offset}, get_i8({owner.word}))")
            self.block.append((f"if get_i8({owner.word} + {offset}) == 0:", stamp))
        elif slot.may_lack or node.is_made:
            self.line(f"put_i8({owner.word} + {offset}, 1)")
        self.write(owner.word, value, offset + WORD)

    def clear_slot(self, owner: Value, name: Any) -> None:
        self.require(self.has_slot(owner, name))
        self.changes(owner, slot := self.slot(owner, name))
        self.revision.set(slot, "may_lack", True)
        self.line(f"put_i8({owner.word} + {owner.atom.root.offsets()[name]}, 0)")

    def from_outside(self, key: Hashable, reader: Callable[[], Any]) -> Value | None:
        """A global or the like, which is read again whenever Python has run. None if there is none."""
        self.outside.readers.setdefault(key, reader)
        if not self.survey.slot(self.outside_node, key).type.atoms:
            return None
        return self.read_slot(Value.of(self.outside_node, f"get_i8(h + {OUTSIDE})"), key)

    def require(self, flag: Value) -> None:
        if not flag.is_constant:
            self.check(f"{flag.word} != 0")
        elif not flag.constant:
            raise Raises

    # Calls.

    def apply(self, function: Any, *arguments: Any, **keywords: Any) -> Value:
        """`call`, where anything that is no Value is a constant."""
        function, *given = (x if isinstance(x, Value) else literal(x) for x in (function, *arguments))
        return self.call(
            function, given, {k: x if isinstance(x, Value) else literal(x) for k, x in keywords.items()}
        )

    def call(self, function: Value, arguments: Sequence[Value], keywords: Keywords) -> Value:
        return self.cases([function], lambda each: self._call(each, arguments, keywords))

    def _call(self, function: Value, arguments: Sequence[Value], keywords: Keywords) -> Value:
        atom = function.atom
        if isinstance(atom, Bundle) and atom.pytype is types.MethodType:
            method, owner = function.items
            return self.call(method, [owner, *arguments], keywords)
        if isinstance(atom, Bundle) and atom.pytype is types.FunctionType:
            return self._enter(atom.about, function.items, arguments, keywords)
        if isinstance(atom, Node):
            return self.call(self.apply(getattr, function, "__call__"), arguments, keywords)
        target = getattr(atom, "value", None)
        if target in RULES:
            return self._by_rules(target, arguments, keywords)
        if isinstance(target, types.FunctionType):
            return self._enter_stand_in(target, arguments, keywords)
        if (general := inspect.getattr_static(atom.pytype, "__call__", None)) in RULES:
            return self._by_rules(general, [function, *arguments], keywords)
        if general is None:
            raise Raises
        raise unsupported(target or atom.pytype)

    def _by_rules(self, target: Any, arguments: Sequence[Value], keywords: Keywords) -> Value:
        values = [*arguments, *keywords.values()]
        whole = {k for k in range(len(values)) if any(k in rule.whole for rule in RULES[target])}

        def one(*atoms: Value) -> Value:
            split = iter(atoms)
            given = [value if k in whole else next(split) for k, value in enumerate(values)]
            positional, named = (
                given[: len(arguments)],
                dict(zip(keywords, given[len(arguments) :], strict=True)),
            )
            for atom in (value.atom for value in atoms if target not in _FOR_ANY_OBJECT):
                if isinstance(atom, Handle) and atom.pytype not in GENERATORS:
                    raise opaque(atom)
            if target in PURE and (result := folded(target, positional, named)):
                return result
            leading = [value.type.atoms[0] for value in positional]
            for rule in RULES[target]:
                if rule.applies(leading):
                    return self._by_rule(target, rule, positional, named)
            if any(value == NONE for value in positional):
                raise Raises
            raise Refusal(f"{title(target)}({', '.join(map(describe, given))}) cannot be compiled")

        return self.cases([value for k, value in enumerate(values) if k not in whole], one)

    def _by_rule(self, target: Any, rule: Rule, arguments: Sequence[Value], keywords: Keywords) -> Value:
        if not rule.accepts(len(arguments), tuple(keywords)):
            given = ", ".join([*map(describe, arguments), *(f"{name}=" for name in keywords)])
            raise Refusal(f"{title(target)}({given}) cannot be compiled", "Try it with fewer options.")
        if rule.is_primitive:
            return rule.function(self, *arguments, **keywords) or NONE
        return self._enter_stand_in(rule.function, arguments, keywords)

    def _enter_stand_in(self, function: Any, arguments: Sequence[Value], keywords: Keywords) -> Value:
        given = inspect.signature(function).parameters.values()
        defaults = {each.name: literal(each.default) for each in given if each.default is not each.empty}
        cells = [literal(cell.cell_contents) for cell in function.__closure__ or ()]
        code = function.__code__
        definition = Definition((id(code), id(function)), function, code.co_freevars, tuple(defaults))
        return self._enter(definition, [*cells, *defaults.values()], arguments, keywords)

    def _enter(
        self, definition: Definition, held: Sequence[Value], arguments: Sequence[Value], keywords: Keywords
    ) -> Value:
        found = definition.syntax or syntax.syntax_of(definition.function)
        if found is None:
            return self.apply(without_source, definition.function, *arguments, **keywords)
        node, class_name = found
        if syntax.is_generator(node):
            self.refuse(f"{title(definition.function)} is a generator", "Have it return a list.")
        given = [value.type for value in (*held, *arguments, *keywords.values())]
        if len(self.frames) > _DEEPEST or any(
            x.definition == definition and x.given == given for x in self.frames
        ):
            self.refuse(f"{title(definition.function)} calls itself", "Write it as a loop over a list.")
        count, block = len(definition.captured), Block()
        with self.at(definition.identity):
            variables = self._bound(
                node, dict(zip(definition.defaults, held[count:], strict=True)), arguments, keywords
            )
            own = frozenset((*variables, *syntax.assigned(*syntax.body_of(node))))
            captured = dict(zip(definition.captured, held, strict=False))
            frame = Frame(
                definition, self.context, given, own, variables, captured, node, class_name, node.lineno
            )
            frame.first = next(iter(variables.values()), None)
            self.frames.append(frame)
            try:
                with self.into(block):
                    self.follow(self.run_body, node)
            finally:
                self.frames.pop()
        result = self.returned(block, frame.returns)
        if all(each.result.words and each.result.word in self.just_made for each in frame.returns):
            self.just_made.update(result.words if len(result.words) == 1 else ())
        return result

    def _bound(
        self, node: Any, defaults: Variables, arguments: Sequence[Value], keywords: Keywords
    ) -> Variables:
        formal = node.args
        names, only_named = (
            [x.arg for x in each] for each in (formal.posonlyargs + formal.args, formal.kwonlyargs)
        )
        bound, by_name = (
            dict(zip(names, arguments, strict=False)),
            names[len(formal.posonlyargs) :] + only_named,
        )
        others = {name: value for name, value in keywords.items() if name not in by_name}
        is_twice = bound.keys() & (keywords.keys() - others.keys())
        bound = {**defaults, **keywords, **bound}
        is_extra = (arguments[len(names) :] and not formal.vararg) or (others and not formal.kwarg)
        if is_twice or is_extra or not bound.keys() >= {*names, *only_named}:
            raise Raises
        variables = {name: bound[name] for name in names + only_named}
        if formal.vararg:
            variables[formal.vararg.arg] = bundle(arguments[len(names) :])
        if formal.kwarg:
            variables[formal.kwarg.arg] = self.apply(dict, **others)
        return variables


def folded(function: Any, arguments: Sequence[Value], keywords: Keywords) -> Value | None:
    """The result of a call whose arguments are all constants, if it is one too."""
    if not all(value.is_constant for value in (*arguments, *keywords.values())):
        return None
    try:
        with np.errstate(divide="raise", over="raise", invalid="raise"):
            result = function(
                *(x.constant for x in arguments), **{k: x.constant for k, x in keywords.items()}
            )
    except Exception:
        raise Raises from None
    return literal(result) if is_literal(result) else None


def without_source(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Stands for a call of a function that has none. `operations.classes` has its rule."""


def opaque(atom: Handle) -> Refusal:
    kinds = {
        int: "an integer beyond 64 bits",
        str: "text that a step has made",
        np.ndarray: "an array of this dtype",
    }
    what = kinds.get(atom.pytype, title(atom.pytype))
    return Refusal(f"{what} cannot be used in compiled code", way_around(atom.pytype))
