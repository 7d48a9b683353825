"""From what the user asked for to a plan: every configuration's full settings, checked before any run."""

import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

import pydantic

from msrl import algorithms
from msrl.agent import catalogue
from msrl.agent.runs.naming import Environment
from msrl.config import zoo
from msrl.config.names import title_of
from msrl.config.yaml_file import Layer
from msrl.errors import UsageError, suggestion
from msrl.jobs.sweep.halving import EVALUATIONS, MOST_ROUNDS, SCORES, Plan
from msrl.jobs.sweep.space import Dimension, Space, layer_of, points

_MOST_SEEDS = 1000
_MUST_BE_EQUAL = ("total_steps", "eval_max_steps")


def parse_seeds(text: str) -> list[int]:
    """A lone number is a count. Anything else lists seeds and ranges of them."""
    if re.fullmatch(r"\s*[0-9]{1,18}\s*", text):
        if not int(text):
            raise UsageError("--seeds 0 asks for no seed. For seed 0 alone, write --seeds 1.")
        spans = [range(int(text))]
    else:
        items = re.findall(r"[^,\s]+", text.strip().strip("[]"))
        matches = [re.fullmatch(r"([0-9]{1,18})(?:(?:-|\.\.)([0-9]{1,18}))?", item) for item in items]
        spans = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in matches]
    if not spans or not all(spans):
        raise UsageError(f"--seeds takes a count (5), a list (0,1,7) or a range (10-14), not {text!r}.")
    if sum(map(len, spans)) > _MOST_SEEDS:
        raise UsageError(f"--seeds {text} asks for over {_MOST_SEEDS:,} seeds. A lone number is a count.")
    seeds = sorted(seed for span in spans for seed in span)
    if len(set(seeds)) < len(seeds):
        raise UsageError(f"--seeds {text} repeats a seed, which would make the interval too narrow.")
    return seeds


def _warn_of_an_early_cut(plan: Plan) -> None:
    cut = plan.marks[(EVALUATIONS >> plan.rounds - 1) - 1]
    starts = max(each["settings"].get("learning_starts", 0) for each in plan.configurations)
    if plan.rounds > 1 and plan.keep < 1 and len(plan.configurations) > 1 and starts >= cut:
        warnings.warn(
            f"Configurations are first compared at step {cut:,}, before learning_starts={starts:,}. "
            "Give fewer --rounds.",
            stacklevel=1,
        )


@dataclass
class Request:
    """The part of the command that decides the results."""

    algorithm: str
    environment: str
    seeds: list[int]
    space: Space
    files: list[Layer]
    assigned: Layer
    samples: int | None = None
    sample_seed: int = 0
    rounds: int = 3
    keep: float = 0.5
    score: str = "last"
    recipe: bool = True

    def __post_init__(self) -> None:
        if self.samples == 0:
            raise UsageError("--samples must be at least 1.")
        if not 1 <= self.rounds <= MOST_ROUNDS:
            raise UsageError(f"--rounds goes from 1 to {MOST_ROUNDS}, but it is {self.rounds}.")
        if not 0 < self.keep <= 1:
            raise UsageError(f"--keep is a share above 0 and up to 1, but it is {self.keep:g}.")
        if self.score not in SCORES:
            raise UsageError(f"There is no score {self.score!r}. {suggestion(self.score, SCORES)}")

    def identity(self) -> dict[str, Any]:
        """What a resumed sweep must be given again, under the names that the user knows."""
        return {
            "ALGO": self.algorithm,
            "ENV": self.environment,
            "--seeds": self.seeds,
            "--space": self.space.written,
            "--config": self.files,
            "--set or --steps": self.assigned,
            "--samples": self.samples,
            "--sample-seed": self.sample_seed,
            "--rounds": self.rounds,
            "--keep": self.keep,
            "--score": self.score,
            **({} if self.recipe else {"--no-recipe": True}),
        }

    def plan(self, try_building: bool = False) -> Plan:
        """Settings are the recipe, then --config, then the space, then --set."""
        agent = catalogue.agent_class(self.algorithm)
        trainer = agent.trainer_class or algorithms.trainer_class(self.algorithm)
        table = trainer.Settings
        fixed, dimensions = self.space.split(table)
        recipe = catalogue.recipe_file(self.algorithm, title_of(self.environment))
        files = zoo.read_layers(self.files, table, Environment.of(self.environment, None))
        section = zoo.section_in(files)
        base = [
            section.defaults if section else recipe if self.recipe else None,
            *files,
            *fixed,
            self.assigned,
        ]
        for dimension in dimensions:
            self._check(dimension, table)

        configurations: dict[str, dict[str, Any]] = {}
        refusals = []
        for point in points(dimensions, self.samples, self.sample_seed):
            try:
                settings = table.resolve(
                    *base, *(layer_of(d.name, point[d.name], d.place) for d in dimensions)
                )
            except UsageError as error:
                refusals.append(error)
                continue
            settings.to_yaml()  # refuses what a run's folder cannot keep
            values = json.loads(json.dumps(settings.model_dump()))
            varied = {name: values.get(name, value) for name, value in point.items()}
            configurations.setdefault(json.dumps(values), {"varied": varied, "settings": values})
        if not configurations:
            raise refusals[0]
        if refusals:
            warnings.warn(
                f"Left out {len(refusals)} of the configurations, whose values do not go together. "
                f"The first: {refusals[0]}",
                stacklevel=2,
            )
        listed = list(configurations.values())
        if try_building:
            self._build_one(trainer, listed, section)
        plan = Plan(agent.algorithm, self.environment, self.seeds, self.rounds, self.keep, self.score, listed)
        _warn_of_an_early_cut(plan)
        return plan

    def _check(self, dimension: Dimension, table: Any) -> None:
        """Refuse a value that is wrong whatever the other settings are."""
        name, place = dimension.name, dimension.place
        if name in _MUST_BE_EQUAL:
            raise UsageError(f"{place}: {name} cannot vary, or the scores would not compare. Give one value.")
        setting, *inner = name.split(".")
        assigned: Any = self.assigned
        for key in (setting, *inner):
            assigned = assigned.get(key, ...) if isinstance(assigned, dict) else ...
        if assigned is not ...:
            raise UsageError(f"{place}: {name} varies here, and --set fixes it. Keep one.")
        for value in dimension.values:
            layer = layer_of(name, value, place)
            try:
                table.model_validate(layer)
            except pydantic.ValidationError as error:
                if any(detail["loc"][:1] == (setting,) for detail in error.errors()):
                    table.resolve(layer)  # raises, with the file and the line
        if dimension.kind.endswith("uniform") and not inner:
            default = table.model_fields[setting].default
            if isinstance(default, bool | tuple):
                raise UsageError(f"{place}: {name} is no number, so it takes a grid or a choice.")

    def _build_one(
        self, trainer: Any, configurations: list[dict[str, Any]], section: zoo.Section | None
    ) -> None:
        """Raise if the algorithm and the environment go together in no configuration."""
        errors = []
        for configuration in configurations:
            try:
                built = trainer.build(self.environment, configuration["settings"])
                built.close()
                if section:
                    section.check_images(built)
                return
            except Exception as error:  # an environment's own fails only its configuration, too
                errors.append(error)
        raise errors[0]
