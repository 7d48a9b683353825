"""Steps a Runner's environments by a compiled program, and keeps their objects in Python true.

Once the objects are loaded, steps run without Python, and `store` writes back what has changed. Until then
the objects stand as they were. So when the program gives up a step, it can be replayed up to that step from
its log of actions, and Python takes the step itself.
"""

import contextlib
import statistics
import struct
import time
from typing import Any

import numpy as np

from msrl.blocks.envs.host.episode_info import InfoSums
from msrl.blocks.envs.host.layers import layers
from msrl.blocks.envs.host.runner import Arrays, Runner
from msrl.blocks.envs.host.translated.play import Plan, Rows, play, tapped, taps_of
from msrl.blocks.envs.translator.errors import Refusal
from msrl.blocks.envs.translator.heap import Heap
from msrl.blocks.envs.translator.layouts import Layouts, Mismatch
from msrl.blocks.envs.translator.loading import Image, OutsideImage, Tables, require_apart
from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.program import Program
from msrl.blocks.envs.translator.storing import Store
from msrl.engine.shortcut import Shortcut
from msrl.engine.threads import thread_count

_LOG_STEPS, _LOG_BYTES = 4096, 1 << 18
_MOST_BUILDS = 24
MOST_IN_PYTHON = 0.1  # of all steps. Each costs about as much as ten that Python takes in a row.
_MOST_WORDS, _SPARE_STEPS = 100, 5000  # that are loaded for each step, at about 0.3 µs a word
_TIMED_STEPS, _WORTH_A_THREAD = 9, 15e-6  # seconds of a batch's step
_LOGGED, _STOPPED, _SITE = (offset // at.WORD for offset in (at.LOGGED, at.STOPPED, at.SITE))
_MISFITS = (Mismatch, struct.error)


def packages_of(env: Any) -> set[str]:
    """Those that an error should name a line of: the environment's own, and its wrappers'."""
    own = {kind.__module__.partition(".")[0] for layer in layers(env) for kind in type(layer).__mro__[:-1]}
    return own - {"msrl", "gymnasium"} or own


class Machine:
    """Making one translates, unless it is given another's `program`. The first `load` compiles."""

    def __init__(self, runner: Runner, shortcut: Shortcut, program: Program | None = None) -> None:
        self.runner, self._shortcut, self._plan = runner, shortcut, Plan.of(runner)
        n, self._arrays = len(runner.envs), Rows.of(runner)
        self._results: Arrays = self._arrays[1 : 8 if runner.reports else 6]
        self._rows = [self._arrays.row(index) for index in range(n)]
        self._python = runner.of_one(runner.envs[0])
        self._python.encoder = runner.encoder
        self._taps = list(map(taps_of, runner.envs))
        self._loaded: set[int] = set()  # the environments whose present state is in their heaps
        self._source: Any = None
        self._builds, self._has_lacked_key = 0, False
        #: Steps so far, those of them that Python took, and the words that were loaded.
        self.steps = self.python_steps = self.words = 0
        self.site: Refusal | None = None  # why Python took the last one, if that is known
        self.program = program or Program(play, self._rows[0], [self._plan], packages_of(runner.envs[0]))
        self._headers = np.zeros((n, at.HEADER_WORDS + 8), np.int64)  # apart, since threads write to them
        self._heaps = list(map(Heap, self._headers))
        self._addresses = np.array([heap.address for heap in self._heaps])
        action_bytes = self._rows[0].action.nbytes
        self._log_room = min(_LOG_STEPS, _LOG_BYTES // action_bytes + 64)
        self._logs = np.zeros((n, self._log_room * action_bytes), np.uint8)
        self._headers[:, at.LOG // at.WORD] = [log.ctypes.data for log in self._logs]
        self._timings: list[float] = []
        self.cover(0)

    @property
    def is_loaded(self) -> bool:
        return bool(self._loaded)

    def cover(self, index: int) -> None:
        """Have the program hold for one environment as it now is, and then for the others."""
        for _ in range(_MOST_BUILDS):
            tapped(self._taps[index], self.program.cover, self.runner.envs[index])
            self._prepare()
            if (misfit := self._read_all()) is None:
                return
            index = misfit
        raise Refusal("its copies hold values of too many different types")

    def _prepare(self) -> None:
        program, self._tables, self._fixed = self.program, Tables(), Image(None)
        self.layouts = layouts = Layouts(program.translation.tags)
        self._outside = OutsideImage(self._tables, layouts, program.translation)
        self._arguments = [0] * len(self._heaps)
        self._images = [Image(self._tables) for _ in self._heaps]
        self._read_env = layouts.reader(program.argument.type)
        words = (layouts.reader(program.arrays)(self._fixed, rows) for rows in self._rows)
        self._headers[:, at.ARRAYS // at.WORD] = [self._fixed.place(program.arrays, each) for each in words]
        self._prepared = self.program.source

    @property
    def is_built(self) -> bool:
        return bool(self._source == self.program.source)

    def _build(self) -> None:
        from msrl.blocks.envs.translator.machine import build

        if self._builds == _MOST_BUILDS:
            raise Refusal("its attributes keep getting new types or strings", "Keep each to one type.")
        main, ports = build.build(self.program.source), [self._arrays.action, *self._results]
        self._step_rows, self._replay = build.routine("step_rows"), build.routine("replay")
        about = len(self._heaps), self._addresses.ctypes.data, main, self._log_room, len(ports)
        self._batch = np.array([*about, *(x for each in ports for x in (each.ctypes.data, each[0].nbytes))])
        self._source, self._builds = self.program.source, self._builds + 1

    # Between Python's objects and the heaps.

    def _read(self, index: int, may_update: bool = False) -> None:
        image, env = self._images[index], self.runner.envs[index]
        if not (may_update and not self._taps[index] and image.update()):
            image.clear()
            words = tapped(self._taps[index], self._read_env, image, env)
            self._arguments[index] = image.place(self.program.argument.type, words)
            self.words += image.chunks.used // at.WORD
        image.finish()
        self._heaps[index].start(image, self._arguments[index], self._outside.address)

    def _read_all(self) -> int | None:
        """Gives the number of an environment that the program does not hold for, if there is one."""
        index, generation = 0, self._tables.generation
        self._tables.refresh()
        try:
            self._outside.refresh()
            for index in range(len(self._heaps)):
                self._read(index, may_update=generation == self._tables.generation)
        except _MISFITS:
            return index
        require_apart(self._outside, self._images)
        return None

    def read(self) -> None:
        """Read the objects, and translate again if they hold something new."""
        if "raise" in np.geterr().values():
            raise Refusal("np.seterr has NumPy raise errors that compiled code does not look for")
        if self._prepared is not self.program.source:
            self._prepare()
        if (misfit := self._read_all()) is not None:
            self.cover(misfit)

    def load(self) -> None:
        """Go on from what was just `read`."""
        if not self.is_built:
            self._build()
        self._loaded = set(range(len(self._heaps)))
        self._arrays.known[:] = self._flags()

    def _flags(self) -> list[bool]:
        encoder = self.runner.encoder
        self._has_lacked_key |= bool(self.runner.info_sums.other_keys)
        return [encoder.resets_forbid, encoder.steps_have_masks, self._has_lacked_key]

    def _rewind(self, index: int) -> None:
        """Take an environment that has given up a step to where it was before that."""
        heap, image = self._heaps[index], self._images[index]
        steps, site = heap.header[_LOGGED], heap.header[_SITE]
        self.site = self.program.translation.sites[site - 1] if site > 0 else None
        while True:
            if site == at.OUT_OF_MEMORY:
                heap.grow()
            elif site < 0:
                image.show_more(-site)
            image.undo()
            self._read(index)
            self._rows[index].sums[:] = 0
            if self._replay.ctypes(self._batch.ctypes.data, index, steps):
                return
            site = heap.header[_SITE]
            assert site < 0, "A replay has differed from the first run."

    def _store(self, index: int) -> None:
        self._loaded.discard(index)
        header = self._heaps[index].header
        self.steps += header[_LOGGED]
        if header[_STOPPED] and header[_LOGGED] < self._log_room:
            self._rewind(index)
        header[_STOPPED] = 0
        Store(self.layouts, self._images[index], self._tables, self._outside).run()

    def _report(self, rows: Any) -> None:
        episodes, *sums = self._arrays.sums[rows].sum(0).tolist()
        self._arrays.sums[rows], pairs = 0, zip(self._plan.info_keys, sums[::2], sums[1::2], strict=True)
        self.runner.info_sums.merge(InfoSums(int(episodes), {key: (x, int(n)) for key, x, n in pairs if n}))

    def store(self) -> None:
        self._shortcut.function = 0
        if self._loaded:
            for index in sorted(self._loaded):
                self._store(index)
            self._report(slice(None))

    # Stepping.

    def step(self, actions: np.ndarray) -> Arrays:
        """`Runner.step`, once loaded. If the engine has begun it by the shortcut, this does the rest."""
        self.runner.originals.stepped = True
        if not self._headers[:, _STOPPED].any():
            self._arrays.action[:], start = actions, time.perf_counter()
            self._step_rows.ctypes(self._batch.ctypes.data, 0, 0, 1)
            self._open_shortcut(time.perf_counter() - start)
        stopped = np.flatnonzero(self._headers[:, _STOPPED]).tolist()
        try:
            for index in stopped:
                self._step_in_python(index, actions[index : index + 1])
            self._go_on_after(stopped)
        except BaseException:
            self.store()
            raise
        return self._results

    def _open_shortcut(self, seconds: float) -> None:
        """Once the first steps have shown whether threads are worth waking."""
        shortcut = self._shortcut
        if len(self._timings) < _TIMED_STEPS:
            self._timings.append(seconds)
            is_long = statistics.median(self._timings) > _WORTH_A_THREAD
            shortcut.parts = min(thread_count(), len(self._heaps)) if is_long else 1
        else:
            shortcut.function, shortcut.data = self._step_rows.address, self._batch.ctypes.data

    def _step_in_python(self, index: int, action: np.ndarray) -> None:
        self._store(index)
        self._report([index])
        self._python.envs[0], self._python.info_sums = self.runner.envs[index], self.runner.info_sums
        for whole, row in zip(self._results, self._python.step(action), strict=True):
            whole[index] = row[0]
        self.steps, self.python_steps = self.steps + 1, self.python_steps + 1

    def _go_on_after(self, stopped: list[int]) -> None:
        if (
            stopped and self._flags() != self._arrays.known.tolist()
        ):  # a replay must see those of the first run
            return self.store()
        try:
            for index in stopped:
                self._read(index)
                self._loaded.add(index)
        except _MISFITS:
            self.store()

    def seconds_of_a_step(self) -> float | None:
        """Of the first environment, by a replay. None if it has taken no step since it was loaded."""
        if not (steps := self._heaps[0].header[_LOGGED]) or 0 not in self._loaded:
            return None
        start = time.perf_counter()
        self._rewind(0)
        self._heaps[0].header[_LOGGED] = steps
        return float((time.perf_counter() - start) / steps)

    def require_apart_from(self, env: Any) -> None:
        """Refuse if a copy shares something with the first environment that their steps change."""
        image = Image(self._tables)
        with contextlib.suppress(*_MISFITS):
            tapped(taps_of(env), self._read_env, image, env)
        require_apart(self._outside, [self._images[0], image])

    def require_gain(self) -> None:
        """Refuse to go on if Python alone would be faster."""
        if self.python_steps > MOST_IN_PYTHON * (self.steps + _SPARE_STEPS + 50 * len(self._heaps)):
            raise self.too_often()
        if self.words > _MOST_WORDS * (self.steps + _SPARE_STEPS + 50 * len(self._heaps)):
            raise Refusal("its state is too large to pass between Python and compiled code so often")

    def too_often(self) -> Refusal:
        share = f"{self.python_steps / self.steps:.0%} of its steps"
        if site := self.site:
            return Refusal(f"{site.reason}, in {share}", site.way, site.place)
        reason = f"{share} need Python: they catch an exception, get a warning from NumPy, or pass 64 bits"
        return Refusal(reason, "Test for such cases with `if`, and keep integers within their type.")
