"""Routines for a heap and for sequences. Blocks never move, and are collected between two steps.

The word before a block has its size in words, doubled, plus 1 if only its first word can be an address.
"""

from typing import Any

import numba

from msrl.blocks.envs.translator.machine import layout as at
from msrl.blocks.envs.translator.machine.intrinsics import (
    check,
    clear,
    get_i8,
    get_u1,
    move,
    put_i1,
    put_i8,
    shown,
)
from msrl.blocks.envs.translator.machine.layout import WORD

_IS_BLOCK, _IS_LIVE = 1, 2


def routine(function: Any) -> Any:
    """It takes and gives integers. Numba compiles it once, when it is first needed."""
    return numba.extending.register_jitable(_nrt=False, no_cfunc_wrapper=True)(function)


@routine
def _mark_of(h: int, block: int) -> int:
    return get_i8(h + at.MARKS) + ((block - get_i8(h + at.START)) >> 3)


@routine
def _after(header: int) -> int:
    return header + WORD + (get_i8(header) >> 1) * WORD


@routine
def _close_run(h: int) -> None:
    """Make the rest of the free run a block, so that the heap can be walked."""
    top, limit = get_i8(h + at.TOP), get_i8(h + at.LIMIT)
    if top < limit:
        put_i8(top, ((limit - top) // WORD - 1) << 1)


@routine
def _find_run(h: int, size: int) -> None:
    """Go on to the next run of dead blocks that has `size` bytes."""
    _close_run(h)
    top = limit = get_i8(h + at.LIMIT)
    while limit < get_i8(h + at.END):
        if get_u1(_mark_of(h, limit + WORD)) != _IS_LIVE:
            limit = _after(limit)
        elif limit - top >= size:
            break
        else:
            top = limit = _after(limit)
    put_i8(h + at.TOP, top)
    put_i8(h + at.LIMIT, limit)
    if limit - top < size:
        put_i8(h + at.SITE, at.OUT_OF_MEMORY)
        check(False)


@routine
def allocate(h: int, words: int, is_array: int) -> int:
    check(0 < words < 1 << 40)
    size = (words + 1) * WORD
    if get_i8(h + at.TOP) + size > get_i8(h + at.LIMIT):
        _find_run(h, size)
    top = get_i8(h + at.TOP)
    put_i8(h + at.TOP, top + size)
    put_i8(top, words << 1 | is_array)
    return top + WORD


@routine
def new(h: int, words: int) -> int:
    block = allocate(h, words, 0)
    clear(block, words * WORD)
    return block


@routine
def _mark(h: int, first: int, end: int, waiting: int) -> int:
    """Any word that is a block's address keeps it. `waiting` is a chain of those yet to be looked into."""
    start, last = get_i8(h + at.START), get_i8(h + at.END) - 1
    for place in range(first, end, WORD):
        block = get_i8(place)
        if start <= block <= last and block % WORD == 0 and get_u1(_mark_of(h, block)) == _IS_BLOCK:
            put_i1(_mark_of(h, block), _IS_LIVE)
            put_i8(block - WORD, get_i8(block - WORD) | waiting << 32)  # the header's upper half is free
            waiting = (block - start) // WORD
    return waiting


@routine
def collect_if_due(h: int) -> int:
    """Once half the heap has been handed out. Returns 0 if over a quarter of it is live."""
    start, end = get_i8(h + at.START), get_i8(h + at.END)
    if 2 * (get_i8(h + at.TOP) - start) < end - start:
        return 1
    _close_run(h)
    clear(get_i8(h + at.MARKS), (end - start) // WORD + 1)
    header = start
    while header < end:
        put_i1(_mark_of(h, header + WORD), _IS_BLOCK)
        header = _after(header)
    waiting, live, chunk = 0, 0, get_i8(h + at.LOADED)
    while chunk:
        waiting = _mark(h, chunk + at.CHUNK_WORDS, get_i8(chunk + at.CHUNK_END), waiting)
        chunk = get_i8(chunk + at.EARLIER_CHUNK)
    while waiting:
        block = start + waiting * WORD
        waiting, about = get_i8(block - WORD) >> 32, get_i8(block - WORD) & 0xFFFFFFFF
        put_i8(block - WORD, about)
        live += (about >> 1) * WORD + WORD
        waiting = _mark(h, block, block + WORD if about & 1 else _after(block - WORD), waiting)
    put_i8(h + at.TOP, start)
    put_i8(h + at.LIMIT, start)
    return int(4 * live < end - start)


# Sequences. An item has `width` words.


@routine
def _give_room(h: int, items: int, width: int) -> None:
    hidden, size = get_i8(items + at.HIDDEN), width * WORD
    count = get_i8(items + at.LENGTH) - hidden
    block = allocate(h, max((2 * count + 4) * width, 1), 0)
    move(block, get_i8(items + at.ITEMS) + hidden * size, count * size)
    put_i8(items + at.BLOCK, block)
    put_i8(items + at.ITEMS, block - hidden * size)
    put_i8(items + at.ROOM, hidden + 2 * count + 4)


@routine
def new_sequence(h: int, maxlen: int) -> int:
    items = new(h, at.SEQUENCE_WORDS)
    put_i8(items + at.MAXLEN, maxlen)
    return items


@routine
def open_gap(h: int, items: int, width: int, index: int) -> int:
    """Make room for an item, and give its address."""
    length = get_i8(items + at.LENGTH)
    if length == get_i8(items + at.ROOM):
        _give_room(h, items, width)
    place = get_i8(items + at.ITEMS) + shown(h, items, index) * width * WORD
    move(place + width * WORD, place, (length - index) * width * WORD)
    put_i8(items + at.LENGTH, length + 1)
    return place


@routine
def close_gap(h: int, items: int, width: int, index: int, count: int) -> int:
    """Remove `count` items."""
    length, size = get_i8(items + at.LENGTH) - count, width * WORD
    if length == 0 and get_i8(items + at.HIDDEN):
        put_i8(items + at.HIDDEN, 0)
        put_i8(items + at.ROOM, 0)
    place = get_i8(items + at.ITEMS) + shown(h, items, index) * size
    if index == 0 and length:
        put_i8(items + at.ITEMS, place + count * size)
        put_i8(items + at.ROOM, get_i8(items + at.ROOM) - count)
    else:
        move(place, place + count * size, (length - index) * size)
    put_i8(items + at.LENGTH, length)
    return 1
