"""Typed, flat tables of hyperparameters, the same from YAML, a dict and the command line."""

import contextlib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import pydantic

from msrl.config.yaml_file import read_yaml, to_yaml
from msrl.errors import UsageError, suggestion

_S = TypeVar("_S", bound="Settings")


def _number(value: Any) -> Decimal:
    """Exactly the number that was written: `float` would round a large count."""
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise ValueError("should be a number")
    try:
        number = Decimal(int(value) if isinstance(value, numbers.Integral) else str(value))
    except InvalidOperation:
        hint = ", with a point for decimals and no commas" if "," in str(value) else ""
        raise ValueError(f"should be a number{hint}") from None
    if not number.is_finite() or not math.isfinite(number):
        raise ValueError("should be a finite number")
    return number


def _count(value: Any) -> int:
    number = _number(value)
    if number.copy_abs() >= 2**63:
        raise ValueError("is too large")
    if number != number.to_integral_value():
        raise ValueError("should be a whole number")
    return int(number)


def _real(value: Any) -> float:
    return float(_number(value))


def _widths(value: Any) -> tuple[int, ...]:
    problem = ValueError("should be a list of whole numbers from 1, such as [64, 64]")
    if isinstance(value, str):
        value = re.findall(r"[^,\s]+", value.strip().strip("[]()"))
        if any(item.startswith("0") for item in value):  # "1,024" is not two layers
            raise problem
    elif isinstance(value, (Mapping, set, bytes)) or not isinstance(value, Iterable):
        value = [value]
    try:
        widths = tuple(_count(item) for item in value)
    except ValueError:
        raise problem from None
    if any(width < 1 for width in widths):
        raise problem
    return widths


def _names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    if not isinstance(value, (list, tuple)) or not all(isinstance(name, str) and name for name in value):
        raise ValueError("should be a list of names, such as [fuel, distance]")
    return tuple(dict.fromkeys(value))


Count = Annotated[int, pydantic.BeforeValidator(_count)]
Real = Annotated[float, pydantic.BeforeValidator(_real)]
Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_names)]
Widths = Annotated[tuple[int, ...], pydantic.BeforeValidator(_widths)]


class Settings(pydantic.BaseModel):
    """Base of an algorithm's settings: `batch_size: Count = Field(64, ge=1, description=...)`."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _choices_in_any_case(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        spelled = dict(values)
        for key, field in cls.model_fields.items():
            value, choices = values.get(key), _choices(field.annotation)
            if isinstance(value, str) and value not in choices:
                spelled[key] = next((each for each in choices if each.lower() == value.lower()), value)
        return spelled

    @classmethod
    def resolve(cls: type[_S], *layers: "Mapping[str, Any] | Settings | str | os.PathLike[str] | None") -> _S:
        """The defaults, overlaid by each layer in turn. Mappings such as `env_kwargs` merge by key.

        A layer is a mapping, what `read_yaml` or `parse_assignments` gave, a file's path, Settings or None.
        Raises UsageError, which names each wrong key and where it was written.
        """
        values: dict[str, Any] = {}
        places: dict[str, str] = {}
        problems = []
        for layer in layers:
            table = _as_mapping(layer)
            origins = getattr(table, "origins", {})
            for key, value in {**cls._ends_passed(values, table), **cls._implied(table), **table}.items():
                places[key] = f"{origins[key]}: " if key in origins else ""
                if key in cls.model_fields:
                    values[key] = _overlay(values.get(key), value)
                else:
                    hint = cls._advice(str(key)[:100])
                    problems.append(f"{places[key]}unknown setting {reprlib.repr(key)}. {hint}")
        try:
            settings = cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems += _explain(error, values, places)
        if problems:
            more = f" And {len(problems) - 5} more." if len(problems) > 5 else ""
            raise UsageError(" ".join(problems[:5]) + more)
        return settings

    @classmethod
    def _implied(cls, layer: Mapping[str, Any]) -> dict[str, Any]:
        """Values that follow from a layer. They replace those of the layers below, but not its own."""
        return {}

    @classmethod
    def _ends_passed(cls, below: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, None]:
        """None for the `_final` value of each falling schedule that `layer` would turn into a rising one."""
        ends: dict[str, None] = {}
        for key, start in layer.items():
            final = cls.model_fields.get(f"{key}_final")
            if key in cls.model_fields and final and final.default is None:
                end = below.get(f"{key}_final")
                with contextlib.suppress(ValueError):  # validation reports what is no number
                    if _real(start) < _real(end) < _real(below.get(key, cls.model_fields[key].default)):
                        ends[f"{key}_final"] = None
        return ends

    @classmethod
    def _advice(cls, unknown: str) -> str:
        return suggestion(unknown, cls.model_fields)

    def to_yaml(self) -> str:
        """Every setting as YAML, which `resolve` reads back to equal Settings."""
        return to_yaml(self.model_dump())


def _choices(annotation: Any) -> list[str]:
    """The words that a setting of this type takes."""
    if get_origin(annotation) is Literal:
        return [each for each in get_args(annotation) if isinstance(each, str)]
    return [word for member in get_args(annotation) for word in _choices(member)]


def _as_mapping(layer: Any) -> Mapping[str, Any]:
    if layer is None:
        return {}
    if isinstance(layer, Settings):
        return layer.model_dump()
    if isinstance(layer, (str, os.PathLike)):
        return read_yaml(layer)
    if not isinstance(layer, Mapping):
        raise UsageError(f"Settings come as a dict or a YAML file's path, not as {type(layer).__name__}.")
    return layer


def _overlay(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _overlay(old.get(key), value) for key, value in new.items()}}
    return new


def _explain(error: pydantic.ValidationError, values: dict[str, Any], places: dict[str, str]) -> list[str]:
    """One sentence for each wrong key. A union fails once for each of its members."""
    reasons: dict[str, list[str]] = {}
    for detail in error.errors():
        reason = re.sub(r"^(Value error, |Assertion failed, |Input )", "", detail["msg"]).rstrip(".")
        reason = "is required" if detail["type"] == "missing" else reason
        reasons.setdefault(str(detail["loc"][0]) if detail["loc"] else "", []).append(reason)
    sentences = []
    for key, texts in reasons.items():
        text = " or ".join(dict.fromkeys(texts))
        if key:
            given = f", but it is {reprlib.repr(values[key])}" if key in values else ""
            sentences.append(f"{places.get(key, '')}{key} {text}{given}.")
        else:  # a rule over several settings: point at one that it names
            named = (places[word] for word in re.findall(r"\w+", text) if places.get(word))
            sentences.append(f"{next(named, '')}{text}.")
    return sentences
