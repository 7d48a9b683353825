"""Typed, flat tables of hyperparameters, the same from YAML, a dict and the command line."""

import contextlib
import os
import re
import reprlib
import types
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import pydantic

from msrl.blocks.numbers import count, real
from msrl.blocks.schedules import SettingSchedule
from msrl.config.yaml_file import read_yaml, to_yaml
from msrl.errors import UsageError, suggestion

_S = TypeVar("_S", bound="Settings")


def _widths(value: Any) -> tuple[int, ...]:
    problem = ValueError("should be a list of whole numbers from 1, such as [64, 64]")
    if isinstance(value, str):
        value = re.findall(r"[^,\s]+", value.strip().strip("[]()"))
        if any(item.startswith("0") for item in value):  # "1,024" is not two layers
            raise problem
    elif isinstance(value, (Mapping, set, bytes)) or not isinstance(value, Iterable):
        value = [value]
    try:
        widths = tuple(count(item) for item in value)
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


Count = Annotated[int, pydantic.BeforeValidator(count)]
Real = Annotated[float, pydantic.BeforeValidator(real)]
Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_names)]
Widths = Annotated[tuple[int, ...], pydantic.BeforeValidator(_widths)]


class Settings(pydantic.BaseModel):
    """Base of an algorithm's settings: `batch_size: Count = Field(64, ge=1, description=...)`.

    A real number may be given as a schedule. Its attribute is then the first value, and `scheduled` has all.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)
    _scheduled: dict[str, SettingSchedule] = pydantic.PrivateAttr(default_factory=dict)

    @property
    def scheduled(self) -> dict[str, SettingSchedule]:
        return self.__pydantic_private__["_scheduled"]  # type: ignore[index]  # ten times as fast

    @classmethod
    def is_real(cls, name: str) -> bool:
        return name in cls.model_fields and _takes_floats(cls.model_fields[name].annotation)

    def model_post_init(self, context: Any) -> None:
        """Each number becomes an object of its own, by which `set_hyperparameters` knows its setting."""
        vars(self).update({key: float(repr(x)) for key, x in vars(self).items() if type(x) is float})

    def model_dump(self, **how: Any) -> dict[str, Any]:
        values = super().model_dump(**how)
        return values | {key: each.written() for key, each in self.scheduled.items() if key in values}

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
                    values[key] = value if cls.is_real(key) else _overlay(values.get(key), value)
                else:
                    hint = cls._advice(str(key)[:100])
                    problems.append(f"{places[key]}unknown setting {reprlib.repr(key)}. {hint}")
        scheduled = cls._take_schedules(values, places, problems)
        extremes = ({key: pick(each.values) for key, each in scheduled.items()} for pick in (min, max))
        try:
            for tried in (values | each for each in (*filter(None, extremes), {})):
                settings = cls.model_validate(tried)
        except pydantic.ValidationError as error:
            problems += _explain(error, tried, places)
        if problems:
            more = f" And {len(problems) - 5} more." if len(problems) > 5 else ""
            raise UsageError(" ".join(problems[:5]) + more)
        settings._scheduled = scheduled
        return settings

    @classmethod
    def _take_schedules(
        cls, values: dict[str, Any], places: dict[str, str], problems: list[str]
    ) -> dict[str, SettingSchedule]:
        """Each is replaced in `values` by its first value."""
        scheduled = {}
        for key in [key for key in values if cls._is_schedule(key, values[key])]:
            written = values.pop(key)
            try:
                scheduled[key] = SettingSchedule.read(written)
            except ValueError as error:
                problems.append(f"{places[key]}{key} {error}, but it is {reprlib.repr(written)}.")
                continue
            values[key] = scheduled[key].values[0]
            if values.get(f"{key}_final") is not None:
                problems.append(f"{places[key]}{key} has a schedule, so leave {key}_final out.")
        return scheduled

    @classmethod
    def _is_schedule(cls, key: str, value: Any) -> bool:
        return isinstance(value, Mapping | list | tuple) and cls.is_real(key)

    @classmethod
    def _implied(cls, layer: Mapping[str, Any]) -> dict[str, Any]:
        """Values that follow from a layer. They replace those of the layers below, but not its own."""
        return {}

    @classmethod
    def _ends_passed(cls, below: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, None]:
        """None for each `_final` value that `layer` replaces with a schedule, or would make a rising one."""
        ends: dict[str, None] = {}
        for key, start in layer.items():
            final = cls.model_fields.get(f"{key}_final")
            if key in cls.model_fields and final and final.default is None:
                end = below.get(f"{key}_final")
                if cls._is_schedule(key, start):
                    ends[f"{key}_final"] = None
                with contextlib.suppress(ValueError):  # validation reports what is no number
                    if real(start) < real(end) < real(below.get(key, cls.model_fields[key].default)):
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


def _takes_floats(annotation: Any) -> bool:
    """Whether a setting of this type is one real number, perhaps among other choices, and never a list."""
    if get_origin(annotation) is Annotated:
        return _takes_floats(get_args(annotation)[0])
    if get_origin(annotation) not in (Union, types.UnionType):
        return annotation is float
    members = [each for each in get_args(annotation) if each is not type(None) and not _choices(each)]
    return bool(members) and all(map(_takes_floats, members))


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
