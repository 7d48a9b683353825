"""Successive halving over configurations. It knows nothing of processes or of files.

A round ends when all of its configurations have run all seeds to the same step. So what stops follows
from the scores alone, and not from the number of cores, the order of arrival or an interruption.
"""

import json
import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

MOST_ROUNDS = 5
EVALUATIONS = 2 ** (MOST_ROUNDS - 1)  # in a full run, evenly spaced, so that each round ends at one
SCORES = ("last", "mean")


@dataclass(frozen=True)
class Plan:
    algorithm: str
    environment: str
    seeds: list[int]
    rounds: int
    keep: float
    score: str
    configurations: list[dict[str, Any]]  # each has "varied" and the full "settings"

    @property
    def marks(self) -> list[int]:
        """The steps at which every run is evaluated."""
        total = self.configurations[0]["settings"]["total_steps"]
        return [-(-total * k // EVALUATIONS) for k in range(1, EVALUATIONS + 1)]


class Job(NamedTuple):
    """Take one run as far as its evaluation number `length`."""

    configuration: int
    seed: int
    length: int


class Standing(NamedTuple):
    configuration: int
    length: int  # the evaluations that it was judged on
    status: str  # "finished", "stopped" or "failed"


@dataclass
class SuccessiveHalving:
    plan: Plan
    returns: dict[tuple[int, int], list[float]] = field(default_factory=dict)  # by configuration and seed
    failures: dict[int, str] = field(default_factory=dict)  # one failed seed fails its configuration

    def curves(self, configuration: int, length: int) -> list[list[float]]:
        """For each seed, its first `length` evaluations."""
        return [self.returns[configuration, seed][:length] for seed in self.plan.seeds]

    def scores(self, configuration: int, length: int) -> list[float]:
        """One for each seed."""
        curves = self.curves(configuration, length)
        return [curve[-1] if self.plan.score == "last" else fmean(curve) for curve in curves]

    def due(self) -> list[Job]:
        """What the present round still lacks. Nothing, once the sweep is over."""
        return self._replay()[0]

    def standings(self) -> list[Standing]:
        """Of a sweep that is over, best first: by how far a configuration got, then by its score there."""
        return self._replay()[1]

    def _merit(self, configuration: int, length: int) -> tuple[float, float]:
        """Where scores tie, as they do at a task's highest return, the faster learner is ahead."""
        return fmean(self.scores(configuration, length)), fmean(
            map(fmean, self.curves(configuration, length))
        )

    def _replay(self) -> tuple[list[Job], list[Standing]]:
        plan = self.plan
        running = list(range(len(plan.configurations)))
        behind: list[Standing] = []
        for length in (EVALUATIONS >> halvings for halvings in reversed(range(plan.rounds))):
            if length < EVALUATIONS and self._places(len(running)) == len(running):
                continue  # this round could stop nothing
            # Seed by seed, so that a configuration's first run has built the library that its others load.
            lacking = [
                Job(index, seed, length)
                for seed in plan.seeds
                for index in running
                if len(self.returns.get((index, seed), ())) < length
            ]
            if jobs := [job for job in lacking if job.configuration not in self.failures]:
                return jobs, []
            failed = {job.configuration for job in lacking}
            merits = {index: self._merit(index, length) for index in running if index not in failed}
            ranked = sorted(merits, key=merits.__getitem__, reverse=True)
            places = len(ranked) if length == EVALUATIONS else self._places(len(running))
            # A tie at the cut stops neither: before any reward is found, all may score the same.
            running = [index for index in ranked if merits[index] >= merits[ranked[:places][-1]]]
            behind[:0] = [Standing(index, length, "stopped") for index in ranked[len(running) :]]
            behind += [Standing(index, length, "failed") for index in sorted(failed)]
        return [], [*(Standing(index, EVALUATIONS, "finished") for index in running), *behind]

    def _places(self, count: int) -> int:
        return min(count, max(1, math.ceil(round(count * self.plan.keep, 9))))


def label(configuration: int, varied: dict[str, Any]) -> str:
    return " ".join([f"#{configuration}", *(f"{name}={as_text(value)}" for name, value in varied.items())])


def as_text(value: Any) -> str:
    """As `--set` takes it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace(", ", ",")
