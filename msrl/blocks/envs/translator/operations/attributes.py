"""Attributes and types, looked up in the order that Python has."""

import collections
import dataclasses
import enum
import functools
import operator
import types
import typing
from collections.abc import Sequence
from typing import Any

import numpy as np

from msrl.blocks.envs.translator.errors import Raises, Refusal, title, unsupported
from msrl.blocks.envs.translator.objects import DICTS, HEAP_TYPE, MISSING, SEQUENCES, SETS
from msrl.blocks.envs.translator.operations import scalars
from msrl.blocks.envs.translator.rules import primitive
from msrl.blocks.envs.translator.translation import Translation, describe, is_literal
from msrl.blocks.envs.translator.types import BOOLS, NUMBERS, Array, Constant, Handle, Node
from msrl.blocks.envs.translator.values import NONE, Value, bundle, literal

_FIXED_PACKAGES = {"numpy", "math", "builtins", "operator", "collections", "itertools", "copy", "typing"}
METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def is_object(atom: Any, *_: Any) -> bool:
    return isinstance(atom, Node) and atom.pytype not in (*SEQUENCES, *DICTS, *SETS)


def look_up(classes: Sequence[type], name: str) -> Any:
    for base in classes:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def of_class(t: Translation, kind: type, name: str, after: type | None = None) -> Value | None:
    """What the class or its bases have under this name, before any descriptor acts."""
    classes = kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 :]
    if kind.__flags__ & HEAP_TYPE and kind.__module__.partition(".")[0] not in _FIXED_PACKAGES:
        return t.from_outside((kind, name, after), lambda: look_up(classes, name))
    return None if (found := look_up(classes, name)) is MISSING else literal(found)


def part_of(t: Translation, owner: Any, name: str) -> Value:
    """An attribute of a constant."""
    if (found := t.from_outside((id(owner), name), lambda: getattr(owner, name, MISSING))) is None:
        raise Raises
    return found


def _bound(t: Translation, found: Value, owner: Value) -> Value:
    """What an object gets of its class's attribute."""

    def one(each: Value) -> Value:
        raw = getattr(each.atom, "value", None)
        if issubclass(each.pytype, METHODS):
            return bundle([each, owner], types.MethodType)
        if isinstance(raw, property):
            return t.apply(part_of(t, raw, "fget"), owner)
        if isinstance(raw, staticmethod):
            return part_of(t, raw, "__func__")
        if isinstance(raw, classmethod):
            return bundle([part_of(t, raw, "__func__"), literal(owner.pytype)], types.MethodType)
        if isinstance(raw, functools.cached_property):
            t.write_slot(owner, raw.attrname, value := t.apply(part_of(t, raw, "func"), owner))
            return value
        if isinstance(raw, types.MemberDescriptorType) and is_object(owner.atom):
            raise Raises
        if isinstance(raw, _FIELDS):
            return t.apply(raw, owner)
        if hasattr(each.pytype, "__get__"):
            raise unsupported(each.pytype)
        return each

    return t.cases([found], one)


def hook(t: Translation, owner: Value, name: str) -> Value | None:
    """The class's own `__getattr__` or the like, if it has one in Python."""
    found = of_class(t, owner.pytype, name)
    return found if found and found.pytype is types.FunctionType else None


def _of_object(t: Translation, owner: Value, name: str) -> Value:
    if hook(t, owner, "__getattribute__"):
        raise Refusal(f"{owner.pytype.__name__} has a __getattribute__")
    found = of_class(t, owner.pytype, name)
    if found and found.type.atoms[0].pytype is property:
        return _bound(t, found, owner)

    def otherwise() -> Value:
        if found:
            return _bound(t, found, owner)
        if fallback := hook(t, owner, "__getattr__"):
            return t.apply(fallback, owner, name)
        raise Raises

    return t.either(t.has_slot(owner, name), lambda: t.read_slot(owner, name), otherwise)


def _of_constant(t: Translation, owner: Value, name: str) -> Value:
    value = owner.constant
    if isinstance(value, enum.Enum):
        is_own = name in ("name", "value") or name in vars(value)
        if not is_own and (found := of_class(t, owner.pytype, name)) and not hasattr(enum.Enum, name):
            return _bound(t, found, owner)
        return (
            literal(x)
            if is_literal(x := getattr(value, name, MISSING)) and is_own
            else part_of(t, value, name)
        )
    home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", "builtins")
    if isinstance(value, types.ModuleType | type) and home.partition(".")[0] not in _FIXED_PACKAGES:
        return part_of(t, value, name)
    if not isinstance(value, type | types.ModuleType) and isinstance(
        x := look_up(type(value).__mro__, name), METHODS
    ):
        return bundle([literal(x), owner], types.MethodType)
    if (found := getattr(value, name, MISSING)) is MISSING:
        raise Raises
    if not is_literal(found):
        raise unsupported(found if callable(found) else type(found))
    return literal(found)


@primitive(getattr, when=lambda *atoms: len(atoms) == 2)
def attribute(t: Translation, owner: Value, called: Value) -> Value:
    atom, name = owner.atom, called.constant
    if name == "__class__":
        return literal(atom.pytype)
    if is_object(atom):
        return _of_object(t, owner, name)
    if isinstance(atom, Constant) and atom.pytype not in NUMBERS:
        return _of_constant(t, owner, name)
    if owner.is_tuple and name in getattr(atom.pytype, "_fields", ()):
        return owner.items[atom.pytype._fields.index(name)]
    if owner.is_tuple and name == "_replace":
        return bundle([literal(dataclasses.replace), owner], types.MethodType)
    if atom.pytype in (range, slice) and name in ("start", "stop", "step"):
        return owner.items[("start", "stop", "step").index(name)]
    if atom.pytype is super:
        after, owner = owner.items
        found = of_class(t, owner.pytype, name, after.constant)
    else:  # NumPy's scalars have an array's methods
        found = of_class(t, np.ndarray if issubclass(atom.pytype, np.generic) else atom.pytype, name)
    if found is None:
        raise Raises
    return _bound(t, found, owner)


@primitive(hasattr)
def _has_attribute(t: Translation, owner: Value, called: Value) -> Value:
    name = called.constant
    if isinstance(owner.atom, Constant):
        found = t.from_outside((id(owner.constant), name), lambda: getattr(owner.constant, name, MISSING))
        return literal(found is not None)
    if not is_object(owner.atom):
        return literal(hasattr(owner.pytype, name))
    found = of_class(t, owner.pytype, name)
    is_inherited = found is not None and found.type.atoms[0].pytype is not types.MemberDescriptorType
    if is_inherited or hook(t, owner, "__getattr__"):
        attribute(t, owner, called)  # a property may raise, and then Python decides
        return literal(True)
    return t.has_slot(owner, name)


@primitive(object.__setattr__, whole=(2,))
def _set_plainly(t: Translation, owner: Value, called: Value, value: Value) -> None:
    found = of_class(t, owner.pytype, called.constant)
    kind = found.type.atoms[0].pytype if found else object
    if found and kind is property:
        t.apply(part_of(t, found.constant, "fset"), owner, value)
    elif hasattr(kind, "__set__") and kind is not types.MemberDescriptorType:
        raise unsupported(kind)
    elif owner.pytype.__dictoffset__ or kind is types.MemberDescriptorType:
        t.write_slot(owner, called.constant, value)
    else:
        raise Raises


@primitive(setattr, whole=(2,))
def _set_attribute(t: Translation, owner: Value, called: Value, value: Value) -> None:
    if owner == NONE:
        raise Raises
    if not is_object(owner.atom):
        name = title(owner.constant) if owner.is_constant else f"a {describe(owner)}"
        raise Refusal(f"it changes {name}, which is outside the environment", "Keep the value in `self`.")
    if method := hook(t, owner, "__setattr__"):
        t.apply(method, owner, called, value)
    else:
        _set_plainly(t, owner, called, value)


@primitive(delattr, when=is_object)
def _delete_attribute(t: Translation, owner: Value, called: Value) -> None:
    if hook(t, owner, "__delattr__") or of_class(t, owner.pytype, called.constant):
        raise Refusal(f"`del` of {called.constant} cannot be compiled", "Set it to None.")
    t.clear_slot(owner, called.constant)


# Types.


@primitive(isinstance)
def _is_instance(_: Translation, value: Value, kinds: Value) -> Value:
    return literal(issubclass(value.pytype, kinds.constant))


@primitive(type)
def _type(_: Translation, value: Value) -> Value:
    return literal(value.pytype)


@primitive(callable)
def _is_callable(_: Translation, value: Value) -> Value:
    return literal(issubclass(value.pytype, collections.abc.Callable))  # type: ignore[arg-type]


@primitive(typing.cast, whole=(1,))
def _cast(_: Translation, __: Value, value: Value) -> Value:
    return value


@primitive(super)
def _super(t: Translation, after: Value | None = None, owner: Value | None = None) -> Value:
    parts = [after or t.frame.captured["__class__"], owner or t.frame.first or NONE]
    return t.cases(parts, lambda *each: bundle(each, super))


@primitive(operator.is_)
def _is(t: Translation, a: Value, b: Value) -> Value:
    if a.pytype is not b.pytype:
        return literal(False)
    if a.pytype is bool:
        return t.apply(operator.eq, a, b)
    if (
        isinstance(a.atom, Constant)
        and isinstance(b.atom, Constant)
        and not issubclass(a.pytype, int | str | float)
    ):
        return literal(a.constant is b.constant)
    if issubclass(a.pytype, enum.Enum):
        return literal(a.constant is b.constant)
    if all(isinstance(x.atom, Node | Array | Handle) for x in (a, b)) and a.pytype is not tuple:
        return t.number(bool, f"{a.word} == {b.word}")
    raise Refusal(f"whether one {describe(a)} `is` another is Python's own affair", "Compare them with ==.")


@primitive(bool, operator.truth)
def _truth(t: Translation, value: Value = literal(False)) -> Value:  # noqa: B008
    if scalars.is_number(value.atom):
        return scalars.cast(bool, t, value)
    if isinstance(value.atom, Array):
        return t.apply(bool, t.apply(np.ndarray.item, value))
    if is_object(value.atom) and (method := hook(t, value, "__bool__")):
        return t.apply(bool, t.apply(method, value))
    if hasattr(value.pytype, "__len__"):
        return t.apply(bool, t.apply(len, value))
    if hasattr(value.pytype, "__bool__"):
        raise unsupported(value.pytype.__bool__)
    return literal(True)


def truth(t: Translation, value: Value) -> Value:
    """As a bool or a np.bool_, and no union."""
    return value if not value.type.is_union and value.pytype in BOOLS else t.apply(bool, value)
