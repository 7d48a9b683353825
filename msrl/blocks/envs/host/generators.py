"""Seeding the random numbers that environments draw outside `np_random`."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np


def seed_globals(seed: int) -> None:
    """Seed `numpy.random` and `random`, unlike a generator that an environment gives the same seed."""
    np.random.seed((seed ^ 0x5BD1E995) % 2**32)
    random.seed(seed ^ 0x1B873593)


class GlobalGenerators:
    """A state of its own for `numpy.random` and `random`, which is theirs within `with`.

    So training, evaluation and the user's own program each have a stream that the others do not disturb.
    """

    keeps_users_stream = True

    def __init__(self) -> None:
        self._numpy: Any = np.random.MT19937(0)
        self._python = random.Random(0).getstate()
        self._users: Any = None
        self._depth = 0

    def _swap(self) -> None:
        numpy, python = np.random.get_bit_generator(), random.getstate()
        np.random.set_bit_generator(self._numpy)
        random.setstate(self._python)
        self._numpy, self._python = numpy, python

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            # A swap drops the second of a pair of normal numbers, which the user's stream must not miss.
            self._users = np.random.get_state(legacy=False) if self.keeps_users_stream else None
            self._swap()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._swap()
            if self._users and self._users["has_gauss"]:
                np.random.set_state(self._users)


class InnerGenerators(GlobalGenerators):
    """For use within another, where a swap can take half the time."""

    keeps_users_stream = False


def reseed_copies(objects: Iterable[Any]) -> None:
    """Give each generator among freshly copied `objects` a new seed, or every copy would draw alike."""
    for each in objects:
        if isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)(np.random.randint(2**31)).state
        elif isinstance(each, np.random.RandomState | random.Random):
            each.seed(int(np.random.randint(2**31)))
