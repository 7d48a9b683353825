"""Routines that step a batch of environments, each with a heap of its own."""

from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.machine.intrinsics import call, get_i8, move, put_i8
from msrl.blocks.envs.translator.machine.layout import WORD
from msrl.blocks.envs.translator.machine.memory import collect_if_due, routine


@routine
def _play(batch: int, h: int) -> int:
    if not collect_if_due(h):
        put_i8(h + at.SITE, at.OUT_OF_MEMORY)
        return 0
    return call(get_i8(batch + at.PLAY), h)


@routine
def step_rows(batch: int, ports: int, part: int, parts: int) -> int:
    """An engine's `Shortcut`: step one part of the batch. Without `ports`, its own arrays are used."""
    count, actions, size = get_i8(batch + at.COUNT), get_i8(batch + at.PORTS), get_i8(batch + at.PORTS + WORD)
    first, last, is_done = count * part // parts, count * (part + 1) // parts, 1
    if ports:
        move(actions + first * size, get_i8(ports) + first * size, (last - first) * size)
    for row in range(first, last):
        h = get_i8(get_i8(batch + at.HEAPS) + row * WORD)
        logged = get_i8(h + at.LOGGED)
        if logged < get_i8(batch + at.LOG_ROOM) and _play(batch, h):
            move(get_i8(h + at.LOG) + logged * size, actions + row * size, size)
            put_i8(h + at.LOGGED, logged + 1)
        else:
            put_i8(h + at.STOPPED, 1)
            is_done = 0
    for k in range(1, get_i8(batch + at.PORT_COUNT) if ports else 0):
        own, size = get_i8(batch + at.PORTS + 2 * k * WORD), get_i8(batch + at.PORTS + (2 * k + 1) * WORD)
        move(get_i8(ports + k * WORD) + first * size, own + first * size, (last - first) * size)
    return is_done


@routine
def replay(batch: int, row: int, steps: int) -> int:
    """Take the first `steps` of an environment's log again."""
    h, size = get_i8(get_i8(batch + at.HEAPS) + row * WORD), get_i8(batch + at.PORTS + WORD)
    for step in range(steps):
        move(get_i8(batch + at.PORTS) + row * size, get_i8(h + at.LOG) + step * size, size)
        if not _play(batch, h):
            return 0
    return 1
