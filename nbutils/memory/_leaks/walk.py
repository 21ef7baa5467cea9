"""Measures what each variable holds, counting every storage once."""

import gc
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbutils.memory._leaks import objects
from nbutils.memory._leaks.source import is_users

# What a tensor's and a graph node's own objects take on the host.
_TENSOR_BYTES, _NODE_BYTES = 400, 600
_MOST_OBJECTS = 60_000
_OLD_ITEMS, _MOST_ITEMS = 200, 1000
_ATOMS = {int, float, complex, str, bytes, bytearray}


@dataclass(eq=False)
class Holder:
    """A place that holds memory: a variable, an attribute, or an item that was there at the first look."""

    name: str
    words: list[str]
    parent: "Holder | None" = None
    children: dict[Hashable, "Holder"] = field(default_factory=dict)
    codes: list[CodeType] = field(default_factory=list)
    unread_items: int | None = None

    def child(self, label: str, key: Hashable) -> "Holder":
        if key not in self.children:
            word = label.strip(".[]'\"")
            continues = label[:1] in ".["
            words = [*self.words, word] if word.isidentifier() else self.words
            self.children[key] = Holder((self.name if continues else "") + label, words, self)
        return self.children[key]


@dataclass
class Held:
    """One holder's bytes on one kind of device, by the kind of `Culprit`."""

    by_kind: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    objects: float = 0

    @property
    def total(self) -> float:
        return sum(self.by_kind.values())


class Walk:
    """One look at the program. It goes breadth first, so that a thing gets its shortest name.

    What is inside an item that joined its container after the first look counts for that container.
    """

    def __init__(self, root: Holder, first: bool) -> None:
        self.held: dict[tuple[Holder, str], Held] = defaultdict(Held)
        self.totals: dict[str, float] = defaultdict(float)
        self.room_left: dict[Holder, float] = {}
        self.running: list[tuple[CodeType, int]] = []
        self.functions: list[CodeType] = []
        self.complete = True
        self._root, self._first = root, first
        # Holding each object keeps its id from being reused during the walk.
        self._seen: dict[Hashable, Any] = {}
        self._queue: deque[tuple[Any, Holder, bool, float]] = deque()
        self._graphs: list[tuple[Any, Holder, float]] = []

    def run(self, frame: FrameType | None, roots: Iterable[tuple[str, Any]]) -> "Walk":
        frames = []
        while frame is not None:
            if is_users(frame.f_code.co_filename) or not objects.is_machinery(
                frame.f_globals.get("__name__")
            ):
                frames.append(frame)
            frame = frame.f_back
        users = [frame for frame in frames if is_users(frame.f_code.co_filename)]
        self.running = [(frame.f_code, frame.f_lineno or 0) for frame in users]
        try:
            with torch._C.DisableTorchFunction():
                for frame in users:
                    self._start(frame.f_code, objects.variables_of(frame))
                for frame in users:
                    self._start(id(frame.f_globals), list(frame.f_globals.items()))
                self._start(None, roots)
                self._drain()
                # A framework's own variables come last, so that the user's names win.
                for frame in frames:
                    if frame not in users and frame.f_code.co_name != "<module>":
                        self._start(frame.f_code, objects.variables_of(frame))
                self._drain()
                self._count_graphs()
        finally:
            for references in (self._seen, self._queue, self._graphs):
                references.clear()
        # Most holders are a few numbers, and keeping them for every look would be a leak of our own.
        self.held = {
            key: held
            for key, held in self.held.items()
            if held.total > 2048 or held.by_kind.keys() != {"other"}
        }
        return self

    def _start(self, scope: Hashable, variables: Iterable[tuple[str, Any]]) -> None:
        # Last the names such as `_`, under which IPython keeps whatever was displayed.
        for name, value in sorted(variables, key=lambda variable: str(variable[0]).startswith("_")):
            if isinstance(name, str) and not name.startswith("__") and name.isidentifier():
                self._queue.append((value, self._root.child(name, (scope, name)), True, 1))

    def _is_new(self, key: Hashable, obj: Any) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = obj
        return True

    def _drain(self) -> None:
        while self._queue:
            if len(self._seen) > _MOST_OBJECTS:
                self.complete = False
                return
            obj, holder, is_holder, weight = self._queue.popleft()
            if obj is None or not self._is_new(id(obj), obj) or objects.is_machinery(type(obj).__module__):
                continue
            try:
                self._visit(obj, holder, is_holder, weight)
            except (
                Exception
            ):  # an exotic object, or one that another thread is changing, must not stop training
                continue

    def _add(self, holder: Holder, device: str, kind: str, size: float, count: float = 0) -> None:
        held = self.held[holder, device]
        held.by_kind[kind] += size
        held.objects += count
        self.totals[device] += size

    def _visit(self, obj: Any, holder: Holder, is_holder: bool, weight: float) -> None:
        kind = type(obj)
        # A module counts where the loop names it; its own imports lead to every library.
        if issubclass(kind, ModuleType) and holder.parent is not self._root:
            return
        if kind in _ATOMS or issubclass(kind, np.generic):
            return self._add(holder, "cpu", "other", weight * -(-sys.getsizeof(obj) // 16) * 16, weight)
        if issubclass(kind, np.ndarray):
            self._queue.append((obj.base, holder, False, weight))
            return self._add(holder, "cpu", "other", weight * np.ndarray.__sizeof__(obj), weight)
        if issubclass(kind, Tensor):
            self._add(holder, "cpu", "tensors", weight * _TENSOR_BYTES, weight)
            self._count_storage(obj, holder, weight, None)
            if obj.grad_fn is not None:
                self._graphs.append((obj.grad_fn, holder, weight))
            elif obj.grad is not None:
                self._queue.append(
                    (obj.grad, holder.child(".grad", ".grad") if is_holder else holder, is_holder, weight)
                )
            return
        if (room := objects.room_left(obj)) is not None and is_holder:
            self.room_left[holder] = room
        if contents := objects.newest_first(obj):
            self._queue_items(*contents, holder, is_holder, weight)
        elif kind is objects.LRU_CACHE:
            self._queue.extend((part, holder, False, weight) for part in gc.get_referents(obj)[-_MOST_ITEMS:])
        elif kind is FunctionType and is_users(obj.__code__.co_filename):
            self.functions.append(obj.__code__)
        if is_holder and not holder.codes and not contents:
            holder.codes = (
                self.functions[-1:]
                if kind is FunctionType and is_users(obj.__code__.co_filename)
                else objects.methods(kind)
            )
        named = objects.variables_of(obj.gi_frame) if kind is GeneratorType else objects.attributes(obj)
        for label, value in itertools.islice(named, _MOST_ITEMS):
            self._queue.append(
                (value, holder.child(label, label) if is_holder else holder, is_holder, weight)
            )

    def _queue_items(self, length: int, items: Any, holder: Holder, is_holder: bool, weight: float) -> None:
        """Skip most of what a long container held at first, and let a sample stand for the rest."""
        if is_holder and holder.unread_items is None:
            holder.unread_items = max(0, length - _OLD_ITEMS) if self._first else 0
        skipped = holder.unread_items or 0 if is_holder else 0
        wanted = length - skipped if length > skipped else min(length, _OLD_ITEMS)
        sample = list(itertools.islice(items, min(wanted, _MOST_ITEMS if is_holder else 50)))
        self._add(holder, "cpu", "other", weight * (56 + 8 * length))
        for key, value in sample:
            plain = type(key) in (str, int)
            slot = ("item", key if plain else id(key))
            # An item of a queue or a long list changes its place, and the place means nothing.
            can_name = is_holder and length <= _OLD_ITEMS and holder not in self.room_left
            if can_name and (self._first or slot in holder.children):
                self._queue.append(
                    (value, holder.child(f"[{key!r:.60}]" if plain else "[…]", slot), True, weight)
                )
            else:
                self._queue.append((value, holder, False, weight * wanted / len(sample)))
            if not plain:
                self._queue.append((key, holder, False, weight * wanted / len(sample)))

    def _count_storage(self, tensor: Tensor, holder: Holder, weight: float, kind: str | None) -> None:
        for part in (tensor._values(), tensor._indices()) if tensor.is_sparse else (tensor,):
            try:
                storage = part.untyped_storage()
                key = (part.device, storage.data_ptr())
            except RuntimeError:  # no storage of its own
                continue
            if key[1] and self._is_new(key, None):
                pinned = storage.nbytes() > 1.5 * part.numel() * part.element_size()
                self._add(
                    holder,
                    part.device.type,
                    kind or ("view" if pinned else "tensors"),
                    weight * storage.nbytes(),
                )

    def _count_graphs(self) -> None:
        """The oldest first: a loss made from a carried state must not be blamed for that state's history."""
        budget = len(self._seen) + _MOST_OBJECTS
        for start, holder, weight in sorted(self._graphs, key=lambda graph: graph[0]._sequence_nr()):
            pending = [start]
            while pending:
                if len(self._seen) > budget:
                    self.complete = False
                    return
                if (node := pending.pop()) is not None and self._is_new(id(node), node):
                    self._add(holder, "cpu", "graph", weight * _NODE_BYTES, weight)
                    for tensor in objects.saved_by(node):
                        self._count_storage(tensor, holder, weight, "graph")
                    pending += [earlier for earlier, _ in node.next_functions]
