"""Making objects, dataclasses and enums, and the operators that a class defines."""

import copy
import dataclasses
import enum
import functools
import inspect
import operator
import types
from collections.abc import Sequence
from typing import Any

from msrl.blocks.envs.translator.errors import Raises, Refusal, title, unsupported
from msrl.blocks.envs.translator.objects import is_plain_class
from msrl.blocks.envs.translator.operations import scalars
from msrl.blocks.envs.translator.operations.attributes import (
    METHODS,
    hook,
    is_object,
    look_up,
    of_class,
    part_of,
    truth,
)
from msrl.blocks.envs.translator.rules import from_, primitive, pure
from msrl.blocks.envs.translator.translation import Translation, describe, folded, is_literal, without_source
from msrl.blocks.envs.translator.types import Array
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal


def _fields(kind: Any) -> list[str]:
    return list(getattr(kind, "_fields", None) or (field.name for field in dataclasses.fields(kind)))


@primitive(type.__call__, whole=from_(1))
def _construct(t: Translation, called: Value, /, *arguments: Value, **keywords: Value) -> Value:
    kind = called.constant
    if issubclass(kind, tuple) and hasattr(kind, "_fields") and "_fields" in vars(kind):
        given = {name: literal(x) for name, x in kind._field_defaults.items() if is_literal(x)}
        given |= dict(zip(kind._fields, arguments, strict=False)) | keywords
        if given.keys() != {*kind._fields} or len(arguments) + len(keywords) > len(given):
            raise Raises
        return bundle([given[name] for name in kind._fields], kind)
    has_hooks = hasattr(kind, "__del__") or isinstance(look_up(kind.__mro__, "__new__"), staticmethod)
    if not is_plain_class(kind) or has_hooks or inspect.isabstract(kind):
        raise unsupported(kind)
    made = t.new_record(t.node(kind))
    if kind is types.SimpleNamespace:
        for name, value in keywords.items():
            t.write_slot(made, name, value)
    else:
        t.call(of_class(t, kind, "__init__") or NONE, [made, *arguments], keywords)
    return made


@primitive(object.__init__)
def _initialize(_: Translation, __: Value) -> None:
    pass


def _fill_dataclass(
    t: Translation, made: Value, arguments: Sequence[Value], keywords: dict[str, Value]
) -> None:
    fields = dataclasses.fields(made.pytype)
    if len(fields) != sum(
        x._field_type.name != "_FIELD_CLASSVAR" for x in made.pytype.__dataclass_fields__.values()
    ):
        raise Refusal(f"{made.pytype.__name__} has an InitVar")
    given = (
        dict(zip((x.name for x in fields if x.init and not x.kw_only), arguments, strict=False)) | keywords
    )
    if len(given) != len(arguments) + len(keywords) or not given.keys() <= {x.name for x in fields if x.init}:
        raise Raises
    for field in fields:
        with t.at(field.name):
            if field.name in given:
                t.write_slot(made, field.name, given[field.name])
            elif field.default is not dataclasses.MISSING:
                t.write_slot(made, field.name, part_of(t, field, "default"))
            elif field.default_factory is not dataclasses.MISSING:
                t.write_slot(made, field.name, t.apply(part_of(t, field, "default_factory")))
            elif field.init:
                raise Raises
    if finish := hook(t, made, "__post_init__"):
        t.apply(finish, made)


@primitive(without_source, whole=from_(3))
def _generated(
    t: Translation, function: Value, owner: Value = NONE, /, *others: Value, **keywords: Value
) -> Value | None:
    """The methods that `dataclass` writes."""
    name = function.constant.__name__
    if not dataclasses.is_dataclass(owner.pytype) or function.constant.__code__.co_filename != "<string>":
        raise Refusal(
            f"the source of {title(function.constant)} is missing, or has changed since it was imported",
            "Define it in a file or a notebook.",
        )
    if name == "__init__":
        return _fill_dataclass(t, owner, others, keywords)  # type: ignore[func-returns-value]
    if name.strip("_") not in scalars.COMPARISONS:
        raise Raises  # it is frozen
    if others[0].pytype is not owner.pytype:
        return literal(NotImplemented)
    compared = [field.name for field in dataclasses.fields(owner.pytype) if field.compare]
    return t.apply(
        getattr(operator, name), *(bundle([t.read_slot(x, y) for y in compared]) for x in (owner, *others))
    )


@primitive(dataclasses.replace)
def _replace(t: Translation, old: Value, /, **changes: Value) -> Value:
    kept = {name: t.apply(getattr, old, name) for name in _fields(old.pytype) if name not in changes}
    return t.apply(old.pytype, **kept, **changes)


def _copy(function: Any, t: Translation, old: Value) -> Value:
    names = _fields(old.pytype) if dataclasses.is_dataclass(old.pytype) else []
    node = old.atom.root
    has_others = any(slot.type.atoms and name not in names for name, slot in node.slots.items())
    if not names or has_others or any(hasattr(old.pytype, x) for x in ("__copy__", "__deepcopy__")):
        raise Refusal(f"a copy of a {describe(old)} cannot be compiled", "Make it a dataclass, or a new one.")
    made = t.new_record(t.node(old.pytype))
    for name in names:
        with t.at(name):
            value = t.read_slot(old, name)
            t.write_slot(made, name, t.apply(function, value) if function is copy.deepcopy else value)
    return made


@primitive(enum.EnumMeta.__call__)
def _member(t: Translation, kind: Value, value: Value) -> Value:
    if found := folded(kind.constant, [value], {}):
        return found
    tests = [(truth(t, t.apply(operator.eq, value, x.value)), literal(x)) for x in kind.constant]
    options = [(str(test.constant) if test.is_constant else f"({test.word} != 0)", x) for test, x in tests]
    t.check(" | ".join(test for test, _ in options))
    return t.choose(options)


# Operators that a class defines.


def _operator(function: Any, name: str, reflected: str, t: Translation, *operands: Value) -> Value:
    def attempt(owner: Value, method: str, others: Sequence[Value], otherwise: Any) -> Value:
        found = hook(t, owner, method) if is_object(owner.atom) else None
        if found is None:
            return otherwise()
        with t.at(method):
            result = t.apply(found, owner, *others)
        return t.cases([result], lambda x: otherwise() if x == literal(NotImplemented) else x)

    def neither() -> Value:
        if name == "__eq__" and not any(isinstance(x.atom, Array) for x in operands):
            return t.apply(operator.is_, *operands)
        raise Refusal(f"{title(function)}({', '.join(map(describe, operands))}) cannot be compiled")

    def second() -> Value:
        return attempt(operands[1], reflected, operands[:1], neither) if reflected else neither()

    def unequal() -> Value:
        return t.apply(operator.eq, truth(t, t.apply(operator.eq, *operands)), False)

    return attempt(operands[0], name, operands[1:], unequal if name == "__ne__" else second)


def _in_place(function: Any, t: Translation, a: Value, b: Value) -> Value:
    name = function.__name__
    if is_object(a.atom) and (method := hook(t, a, f"__{name}__")):
        return t.apply(method, a, b)
    return t.apply(getattr(operator, f"__{name[1:]}__"), a, b)


def _register() -> None:
    mirrored = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
    for name in (*(each.strip("_") for each in scalars.ARITHMETIC), "matmul", *mirrored):
        function = getattr(operator, f"__{name}__")
        rule = functools.partial(_operator, function, f"__{name}__", f"__{mirrored.get(name, 'r' + name)}__")
        primitive(function, when=lambda *atoms: any(map(is_object, atoms)))(rule)
        if name not in mirrored:
            in_place = getattr(operator, f"i{name}")
            primitive(in_place)(functools.partial(_in_place, in_place))
    for function in (
        len,
        abs,
        int,
        float,
        operator.neg,
        operator.getitem,
        operator.setitem,
        operator.contains,
    ):
        rule = functools.partial(_operator, function, f"__{function.__name__}__", "")
        primitive(function, when=lambda *atoms: bool(atoms) and is_object(atoms[0]))(rule)
    for function in (copy.copy, copy.deepcopy):
        primitive(function, when=is_object)(functools.partial(_copy, function))
    pure(issubclass, str, ord, chr, repr, *(x for x in vars(str).values() if isinstance(x, METHODS)))


_register()
