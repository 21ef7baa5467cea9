"""Which rows stay once a log is full.

A row's key is `priority - index·i`. NumPy orders complex numbers by their real part first, so of two equal
priorities the earlier row wins. A *floor* is the highest key turned away so far. Keeping exactly the rows
above it is what keeps a sample fair when the room shrinks, or when two logs merge.
"""

import bisect
import heapq
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from nbutils.logs._columns import Column
from nbutils.logs._store import Store

NO_FLOOR = complex(-math.inf, -math.inf)
_VACANT = complex(math.inf, math.inf)

_FAN_OUT = 16
_AT_ONCE = 1024

Floors = dict[Hashable, Any]


def classes_of(column: Column) -> list[Any]:
    return column.strings() if column.text else column.values.reshape(-1).tolist()


class Highest:
    """Keeps the highest keys. A tree of minima finds the lowest ones without a scan."""

    def __init__(self, store: Store) -> None:
        self.floors: Floors = {None: np.complex128(NO_FLOOR)}
        self._store = store
        self._tree: list[np.ndarray] | None = None

    def overhead(self, more: Any = ()) -> tuple[int, int]:
        """Return the bytes used beside the store: in all, and for each row."""
        return 0, 2

    def offer(
        self, keys: np.ndarray, _classes: Any, capacity: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Give slots to the keys that earn one. Yields (positions in `keys`, slots) to be filled."""
        store, rows = self._store, np.flatnonzero(keys > self.floors[None])
        free = capacity - store.size
        if len(rows) > free:  # the best first, so that no row is copied only to be replaced
            rows = rows[np.argsort(keys[rows])[::-1]]
        if free and len(rows):
            slots, self._tree = np.arange(store.size, store.size + len(rows[:free])), None
            yield rows[:free], slots
            store.keys[slots] = keys[rows[:free]]
            store.size += len(slots)
        for start in range(free, len(rows), _AT_ONCE):
            new = rows[start : start + _AT_ONCE]
            slots = self._lowest(len(new))
            # The best newcomers meet the worst holders, so the winners are a prefix.
            wins = int((keys[new[: len(slots)]] > store.keys[slots]).sum())
            losers = np.concatenate([store.keys[slots[:wins]], keys[new[wins:]], [self.floors[None]]])
            self.floors[None] = losers.max()
            if wins:
                yield new[:wins], slots[:wins]
                self._replace(slots[:wins], keys[new[:wins]])
            if wins < len(new):
                return

    def shrink(self, capacity: int, floors: Mapping[Hashable, Any]) -> None:
        """Drop the rows at or below `floors`, then the lowest until `capacity` remain."""
        store, self._tree = self._store, None
        self.floors[None] = np.max([self.floors[None], floors.get(None, NO_FLOOR)])
        excess = store.size - capacity
        for slots in store.chunks():
            below = slots[store.keys[slots] <= self.floors[None]]
            store.keys[below], excess = _VACANT, excess - len(below)
        for left in range(excess, 0, -_AT_ONCE):
            slots = self._lowest(min(left, _AT_ONCE))
            self.floors[None] = store.keys[slots[-1]]
            self._replace(slots, _VACANT)
        self._tree = None
        store.compact(_VACANT)

    def _levels(self) -> list[np.ndarray]:
        levels = [self._store.keys[: self._store.size], *(self._tree or [])]
        while len(levels[-1]) > _FAN_OUT:
            levels.append(np.minimum.reduceat(levels[-1], np.arange(0, len(levels[-1]), _FAN_OUT)))
        self._tree = levels[1:]
        return levels

    def _lowest(self, count: int) -> np.ndarray:
        """Return the slots of the `count` lowest keys, lowest first. They lie under the lowest minima."""
        nodes = np.zeros(1, np.int64)
        for level in reversed(self._levels()):
            nodes = (nodes[:, None] * _FAN_OUT + np.arange(_FAN_OUT)).ravel()
            nodes = nodes[nodes < len(level)]
            if len(nodes) > count:
                nodes = nodes[level[nodes].argpartition(count)[:count]]
        return nodes[level[nodes].argsort()]

    def _replace(self, slots: np.ndarray, keys: Any) -> None:
        below, *levels = self._levels()
        below[slots] = keys
        for level in levels:
            slots = slots // _FAN_OUT
            level[slots] = below[
                np.minimum(slots[:, None] * _FAN_OUT + np.arange(_FAN_OUT), len(below) - 1)
            ].min(1)
            below = level


class PerClass:
    """Keeps the highest keys of each class, and makes room at the cost of the fullest class.

    Priorities lie in [0, 1). Each class has a heap of integers that hold a priority and a slot.
    """

    _SLOT_BITS = 37

    def __init__(self, store: Store, field: str) -> None:
        self.floors: Floors = {}
        self._store, self._field = store, field
        self._heaps: dict[Hashable, list[int]] = {}
        self._fullest: list[Any] = []

    def overhead(self, more: Any = ()) -> tuple[int, int]:
        return 320 * (len(self.floors) + len(set(more) - self.floors.keys())), 60

    def offer(self, keys: np.ndarray, classes: Any, capacity: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        store, placed, size = self._store, {}, self._store.size
        for row, (priority, label) in enumerate(zip(keys.real.tolist(), classes, strict=True)):
            if priority <= self.floors.setdefault(label, NO_FLOOR).real:
                continue
            heap, entry = self._heaps.setdefault(label, []), int(priority * 2**53) << self._SLOT_BITS
            if size < capacity:
                slot, size, self._fullest = size, size + 1, []
            elif len(heap) + 1 < len(self._heaps[self._largest()]):
                slot = self._evict(self._fullest.pop())
                if self._fullest and len(heap) + 1 == len(self._heaps[self._fullest[0]]):
                    bisect.insort(self._fullest, label)
            elif heap and heap[0] < entry:
                slot = self._evict(label)
            else:
                self.floors[label] = complex(priority)
                continue
            heapq.heappush(heap, entry | slot)
            placed[slot] = row
        if placed:
            rows, slots = np.array(list(placed.values())), np.array(list(placed))
            yield rows, slots
            store.keys[slots], store.size = keys[rows], size

    def shrink(self, capacity: int, floors: Mapping[Hashable, Any]) -> None:
        store, vacated = self._store, 0
        for label, floor in floors.items():
            heap = self._heaps.get(label, [])
            while heap and (heap[0] >> self._SLOT_BITS) / 2**53 <= floor.real:
                store.keys[self._evict(label)], vacated = _VACANT, vacated + 1
            self.floors[label] = complex(max(floor.real, self.floors.get(label, NO_FLOOR).real))
        self._fullest = []
        for _ in range(store.size - vacated - capacity):
            self._largest()
            store.keys[self._evict(self._fullest.pop())], vacated = _VACANT, vacated + 1
        if vacated:
            store.compact(_VACANT)
            self._rebuild()

    def _largest(self) -> Any:
        if not self._fullest:
            most = max(map(len, self._heaps.values()))
            self._fullest = sorted(label for label, heap in self._heaps.items() if len(heap) == most)  # type: ignore[type-var]
        return self._fullest[-1]

    def _evict(self, label: Hashable) -> int:
        priority, slot = divmod(heapq.heappop(self._heaps[label]), 2**self._SLOT_BITS)
        self.floors[label] = complex(priority / 2**53)
        return slot

    def _rebuild(self) -> None:
        self._heaps, self._fullest = {}, []
        for slots in self._store.chunks():
            classes = classes_of(self._store.read(slots, [self._field])[self._field])
            for slot, priority, label in zip(
                slots.tolist(), self._store.keys[slots].real, classes, strict=True
            ):
                heapq.heappush(
                    self._heaps.setdefault(label, []), int(priority * 2**53) << self._SLOT_BITS | slot
                )
