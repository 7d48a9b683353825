"""A search space: a YAML file of settings, of which some are lists or ranges to try."""

import itertools
import json
import math
import random
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msrl.blocks.settings import Settings
from msrl.config.yaml_file import Layer, read_yaml
from msrl.errors import UsageError, suggestion

MOST_CONFIGURATIONS = 2000
_KINDS = ("grid", "choice", "uniform", "log_uniform")
_SPELLINGS = {"grid_search": "grid", "loguniform": "log_uniform", "log-uniform": "log_uniform"}
_DEFAULT_SAMPLES = 8
_ATTEMPTS = 50  # for each sample, at drawing one that is new


@dataclass(frozen=True)
class Dimension:
    """One setting that varies. `values` are the ones listed, or the ends of a range."""

    name: str  # with dots, if it is inside a mapping such as env_kwargs
    kind: str
    values: list[Any]
    whole: bool
    place: str

    def draws(self, count: int, seed: int) -> Iterator[Any]:
        """Endless. Each `count` of them have one in each of `count` equal slices, so that a few cover all."""
        rng = random.Random(f"{seed} {self.name}")  # its own: another line in the file does not move them
        while True:
            for part in rng.sample(range(count), count):
                yield self._at((part + rng.random()) / count)

    def _at(self, share: float) -> Any:
        if self.kind == "choice":
            return self.values[min(int(share * len(self.values)), len(self.values) - 1)]
        low, high = self.values
        top = high + self.whole  # a whole number owns the stretch up to the next
        value = low + share * (top - low) if self.kind == "uniform" else low ** (1 - share) * top**share
        if not self.whole:  # to the digits that tell draws apart, so that a recipe is readable
            scale = high - low if self.kind == "uniform" else min(high - low, value)
            value = round(value, 2 - math.floor(math.log10(scale)))
        value = min(max(value, low), high)
        return math.floor(value) if self.whole else value


@dataclass
class Space:
    written: Layer = field(default_factory=Layer)

    @classmethod
    def read(cls, file: Path | None) -> "Space":
        if file is None:
            return cls()
        if not (written := read_yaml(file.expanduser())):
            raise UsageError(f"{file} is empty. Write a line such as `gamma: {{grid: [0.98, 0.99]}}`.")
        return cls(written)

    def split(self, table: type[Settings]) -> tuple[list[Layer], list[Dimension]]:
        """The fixed values, and what varies."""
        fixed, dimensions, names = [], [], set()
        for key, written in self.written.items():
            place, setting = self.written.origins[key], key.partition(".")[0]
            if setting not in table.model_fields:
                hint = "Seeds go in --seeds." if setting in ("seed", "seeds") else None
                hint = hint or suggestion(setting[:100], table.model_fields)
                raise UsageError(f"{place}: unknown setting {setting!r}. {hint}")
            types = set(_types(table.model_fields[setting].annotation))
            if "." in key and dict not in types:
                raise UsageError(f"{place}: {setting} is no mapping, so there is no {key}.")
            for name, kind, value in _entries(key, written, types, place):
                if name in names:
                    raise UsageError(f"{place}: {name} is given twice. Keep one.")
                names.add(name)
                if kind is None:
                    fixed.append(layer_of(name, value, place))
                else:
                    whole = int in types and not types & {float, dict}
                    dimensions.append(Dimension(name, kind, _checked(name, kind, value, place), whole, place))
        return fixed, dimensions


def layer_of(name: str, value: Any, place: str) -> Layer:
    """A layer of settings with one value."""
    setting, *inner = name.split(".")
    for key in reversed(inner):
        value = {key: value}
    layer = Layer()
    layer[setting], layer.origins[setting] = value, place
    return layer


def _types(annotation: Any) -> Iterator[Any]:
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from _types(argument)


def _entries(name: str, value: Any, types: set[Any], place: str) -> Iterator[tuple[str, str | None, Any]]:
    """(name, kind, value) for each leaf. The kind of a fixed value is None."""
    if isinstance(value, Mapping) and value:
        first = next(iter(value))
        kind = _SPELLINGS.get(first.lower(), first.lower())
        if len(value) == 1 and kind in _KINDS:
            yield name, kind, value[first]
        elif dict in types:
            for key, item in value.items():
                yield from _entries(f"{name}.{key}", item, types, place)
        else:
            problem = f"has {', '.join(value)}, and takes one" if len(value) > 1 else f"has no kind {first!r}"
            hint = suggestion("" if len(value) > 1 else first, _KINDS)
            raise UsageError(f"{place}: {name} {problem}. {hint} For example: {{uniform: [0.9, 0.99]}}.")
    elif isinstance(value, list) and dict not in types:
        is_one_value = types & {tuple, list} and not any(isinstance(item, list) for item in value)
        yield name, None if is_one_value else "grid", value
    else:
        yield name, None, value


def _checked(name: str, kind: str, values: Any, place: str) -> list[Any]:
    if kind in ("grid", "choice"):
        if not isinstance(values, list) or not values:
            raise UsageError(f"{place}: the {kind} of {name} should be a list of one value or more.")
        return values
    numbers = isinstance(values, list) and all(type(v) in (int, float) and math.isfinite(v) for v in values)
    if not numbers or len(values) != 2 or not 0 < values[1] - values[0] < math.inf:
        raise UsageError(f"{place}: {kind} for {name} takes [low, high], two numbers with low below high.")
    if kind == "log_uniform" and values[0] <= 0:
        raise UsageError(f"{place}: log_uniform for {name} takes values above 0, not their exponents.")
    return values


def points(dimensions: list[Dimension], samples: int | None, seed: int) -> list[dict[str, Any]]:
    """Each point of the grid with each random draw. All points get the same draws, so they compare."""
    grid = [each for each in dimensions if each.kind == "grid"]
    drawn = [each for each in dimensions if each.kind != "grid"]
    if samples is not None and not drawn:
        raise UsageError(
            "--samples counts random draws, but the space has no choice, uniform or log_uniform."
        )
    wanted = (samples or _DEFAULT_SAMPLES) if drawn else 1
    if (size := wanted * math.prod(len(each.values) for each in grid)) > MOST_CONFIGURATIONS:
        raise UsageError(
            f"The space has {size:,} configurations, and the limit is {MOST_CONFIGURATIONS:,}. "
            "Turn some grids into choices, or lower --samples."
        )
    streams = {each.name: each.draws(wanted, seed) for each in drawn}
    draws: dict[str, dict[str, Any]] = {}
    for _ in range(wanted * _ATTEMPTS):
        draw = {name: next(stream) for name, stream in streams.items()}
        draws[json.dumps(draw)] = draw
        if len(draws) == wanted:
            break
    joined = (
        {**dict(zip((each.name for each in grid), corner, strict=True)), **draw}
        for corner in itertools.product(*(each.values for each in grid))
        for draw in draws.values()
    )
    return [{each.name: point[each.name] for each in dimensions} for point in joined]
