"""`heapq` and `bisect`. Items move as in Python's own, so equal ones come out in the same order."""

import bisect
import heapq
from typing import Any

from msrl.blocks.envs.translator.rules import stands_for


def _rise(heap: Any, top: int, place: int) -> None:
    item = heap[place]
    while place > top and item < heap[(place - 1) // 2]:
        heap[place], place = heap[(place - 1) // 2], (place - 1) // 2
    heap[place] = item


def _sink(heap: Any, top: int) -> None:
    """All the way down along the smaller children, and then back up."""
    item, place = heap[top], top
    while (child := 2 * place + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[place], place = heap[child], child
    heap[place] = item
    _rise(heap, top, place)


@stands_for(heapq.heappush, when=(list,), whole=(1,))
def _push(heap: Any, item: Any) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1)


@stands_for(heapq.heapreplace, when=(list,), whole=(1,))
def _replace(heap: Any, item: Any) -> Any:
    least, heap[0] = heap[0], item
    _sink(heap, 0)
    return least


@stands_for(heapq.heappop, when=(list,))
def _pop(heap: Any) -> Any:
    last = heap.pop()
    return _replace(heap, last) if heap else last


@stands_for(heapq.heapify, when=(list,))
def _heapify(heap: Any) -> None:
    for top in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, top)


def _bisect(items: Any, wanted: Any, goes_right: bool) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        is_after = not wanted < items[middle] if goes_right else items[middle] < wanted
        low, high = (middle + 1, high) if is_after else (low, middle)
    return low


@stands_for(bisect.bisect_left)
def _left(items: Any, wanted: Any) -> int:
    return _bisect(items, wanted, False)


@stands_for(bisect.bisect_right)
def _right(items: Any, wanted: Any) -> int:
    return _bisect(items, wanted, True)


@stands_for(bisect.insort_right)
def _insert(items: Any, item: Any) -> None:
    items.insert(_right(items, item), item)
