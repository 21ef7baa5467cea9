"""From a few looks at the program to a forecast: what grows, how fast, and when it will be too much."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import NamedTuple

from nbutils._core.sizes import MiB
from nbutils.memory._leaks.forecast import UNATTRIBUTED, Culprit, Forecast
from nbutils.memory._leaks.source import Line, find_line
from nbutils.memory._leaks.walk import Held, Holder, Walk

FEWEST_LOOKS = 3
# Bytes a step. Less is a history of numbers, which a loop can keep for days.
_HOLDER_FLOOR = 4096
_UNATTRIBUTED_FLOOR = MiB // 4


class Reading(NamedTuple):
    """A device's memory in bytes above the first step, and how far above that it may go."""

    used: int
    peak: int
    limit: int
    mapped: int  # addresses, whether written to yet or not
    holes: int  # those of them that the heap holds free


@dataclass
class Look:
    step: int
    walk: Walk
    readings: dict[str, Reading]


@dataclass
class _Holders:
    """What the named holders explain."""

    leaking: list[Culprit] = field(default_factory=list)
    small: list[Culprit] = field(default_factory=list)  # harmless, unless they pin holes in the heap
    churn: float = 0  # bytes by which batches merely vary
    copied: int = 0  # growth a step that exists twice while its holder is rebuilt


def forecast(looks: Sequence[Look], steps: int) -> Forecast:
    """Return the forecast for the device that runs out first; the last one read, if none does."""
    if len(looks) < FEWEST_LOOKS:
        return Forecast(steps=steps, conclusive=False)
    forecasts = [_for_device(looks, device, steps) for device in reversed(looks[-1].readings)]
    return min(forecasts, key=lambda forecast: (not forecast.leaking, forecast.failing_step or 0))


def _for_device(looks: Sequence[Look], device: str, steps: int) -> Forecast:
    looks = [look for look in looks if device in look.readings]
    holders = _judge_holders(looks, device)
    unattributed, settled = _judge_the_rest(looks, device, holders)
    culprits = sorted(holders.leaking, key=lambda culprit: -culprit.bytes_per_step)
    if unattributed:
        # The named ones first: holes in the heap are a side effect of the holder that causes them.
        culprits = culprits or sorted(holders.small, key=lambda culprit: -culprit.bytes_per_step)
        culprits.append(Culprit(UNATTRIBUTED, *_loop_line(looks[-1].walk), unattributed, "other"))
    rate = sum(culprit.bytes_per_step for culprit in culprits)
    return Forecast(
        leaking=bool(culprits),
        bytes_per_step=rate,
        failing_step=_failing_step(looks, device, rate + holders.copied) if culprits else None,
        culprits=culprits,
        steps=steps,
        limit=looks[-1].readings[device].limit,
        device=device,
        timeline=[(look.step, look.readings[device].used) for look in looks],
        conclusive=bool(culprits) or (settled and looks[-1].walk.complete),
    )


def _judge_holders(looks: Sequence[Look], device: str) -> _Holders:
    holders, walk, now = _Holders(), looks[-1].walk, looks[-1].readings[device]
    growing = list(_growing_holders(looks, device))
    resizing = sum(not multiplies for _, _, _, multiplies in growing)
    for holder, history, rate, multiplies in growing:
        room = walk.room_left.get(holder)
        if room is not None and room * history[-1].total < now.limit - now.peak:
            continue
        line = _line_of(holder, walk)
        # One tensor that gets larger may just be a longer batch, unless it is built from its old self.
        if multiplies or (line and line.stores and (line.joins or resizing == 1)):
            kind = _kind_of(history)
            file, number = line[:2] if line else _loop_line(walk)
            culprit = Culprit(holder.name, file, number, max(1, round(rate)), kind)
            if rate >= _HOLDER_FLOOR or kind == "graph":
                holders.leaking.append(culprit)
                holders.copied += 0 if multiplies else round(rate)
            elif kind != "other":
                holders.small.append(culprit)
        else:
            holders.churn += history[-1].total - history[0].total
    holders.churn = max(holders.churn, _churn(looks, device))
    return holders


def _judge_the_rest(looks: Sequence[Look], device: str, holders: _Holders) -> tuple[int, bool]:
    """Return the bytes a step that leak beyond any holder, and whether that memory is plainly not growing."""
    rate = _unattributed_rate(looks, device, strict=not holders.leaking)
    floor = max(_UNATTRIBUTED_FLOOR, 0.05 * sum(culprit.bytes_per_step for culprit in holders.leaking))
    # Batches of new shapes grow the heap and the kernel caches for a while, by many times their own size.
    bar = max(floor, MiB, 2 * holders.churn) if holders.churn > _HOLDER_FLOOR else floor
    # A heap can take a whole study to settle, so holes need a cause, or must grow without a pause.
    in_use = _unattributed_rate(looks, device, strict=True, less_holes=True)
    unheld = [look.readings[device].used - look.walk.totals[device] for look in looks]
    unceasing = all(later - earlier > bar for earlier, later in pairwise(unheld[1:]))
    leaks = rate >= bar and (holders.leaking or holders.small or in_use >= bar or unceasing)
    return round(rate) if leaks else 0, rate < floor


def _failing_step(looks: Sequence[Look], device: str, rate: int) -> int:
    now = looks[-1].readings[device]
    # The high-water mark includes a step's own working memory, if it is this loop that has been raising it.
    rising = now.peak > looks[len(looks) // 2 - 1].readings[device].peak
    return looks[-1].step + max(0, now.limit - (now.peak if rising else now.used)) // rate + 1


def _growing_holders(looks: Sequence[Look], device: str) -> Iterator[tuple[Holder, list[Held], float, bool]]:
    """Yield (holder, what it held at each look, bytes a step, whether it gains objects)."""
    for holder, where in looks[-1].walk.held:
        if where != device:
            continue
        history = [look.walk.held.get((holder, device)) or Held() for look in looks]
        if rate := _holder_rate([look.step for look in looks], [held.total for held in history]):
            counts = [(look.walk.held.get((holder, "cpu")) or Held()).objects for look in looks]
            yield holder, history, rate, counts[-1] > counts[len(counts) // 2 - 1]


def _holder_rate(steps: list[int], sizes: list[float]) -> float:
    """Return the growth since the holder last shrank, or 0 if it gets emptied or has stopped growing."""
    start = max(
        (index for index in range(1, len(sizes)) if sizes[index] < 0.98 * sizes[index - 1]), default=0
    )
    rises = [index for index in range(start + 1, len(sizes)) if sizes[index] > sizes[index - 1]]
    emptied = any(later < earlier / 2 for earlier, later in pairwise(sizes[1:]))
    if emptied or start > len(sizes) // 2 or len(rises) < min(3, max(2, len(sizes) - 1)):
        return 0
    # A holder that is filled every few steps has pauses. A longer pause than any before is the end.
    if len(sizes) - rises[-1] > max(later - earlier for earlier, later in pairwise(rises)):
        return 0
    return max(0, sizes[rises[-1]] - sizes[rises[0]]) / (steps[rises[-1]] - steps[rises[0]])


def _unattributed_rate(looks: Sequence[Look], device: str, strict: bool, less_holes: bool = False) -> float:
    """Both counts must grow: filling in a `torch.empty` makes pages resident, but maps no more of them."""
    held = [look.walk.totals[device] for look in looks]
    readings = [look.readings[device] for look in looks]
    counts = [reading.used for reading in readings], [r.mapped - less_holes * r.holes for r in readings]
    steps = [look.step for look in looks]
    return min(
        _steady_rate(steps, [a - b for a, b in zip(count, held, strict=True)], strict) for count in counts
    )


def _steady_rate(steps: list[int], sizes: list[float], strict: bool) -> float:
    """Return the slope if the parts of the study agree on it, else 0. An alarm needs the strict test."""
    points = list(zip(steps, sizes, strict=True))[1:]
    if len(points) < 5:
        return 0

    def slope(part: Sequence[tuple[int, float]]) -> float:  # Theil and Sen's, which ignores a stray point
        return statistics.median((b[1] - a[1]) / (b[0] - a[0]) for a, b in combinations(part, 2))

    overall, third = slope(points), len(points) // 3 + 1
    parts: Sequence[list[tuple[int, float]]]
    parts = points[:third], points[len(points) // 2 - 1 :][:third], points[-third:], points[-3:]
    if not strict:
        parts = points[: len(points) // 2 + 1], points[len(points) // 2 :]
    # The later half, since a heap takes some steps to settle into its pattern.
    return slope(points[-max(5, len(points) // 2 + 1) :]) if min(map(slope, parts)) > overall / 4 else 0


def _churn(looks: Sequence[Look], device: str) -> float:
    """Return the most that any holder has shrunk between looks: a measure of how much the batches vary."""
    drops = (
        held.total - later.walk.held[key].total
        for earlier, later in pairwise(looks)
        for key, held in earlier.walk.held.items()
        if key[1] == device and key in later.walk.held
    )
    return max(drops, default=0)


def _kind_of(history: list[Held]) -> str:
    growth: dict[str, float] = {}
    for kind, size in history[-1].by_kind.items():
        growth[kind] = size - history[len(history) // 2 - 1].by_kind.get(kind, 0)
    # A graph is worth naming even beside larger outputs, since detaching is so cheap a fix.
    if growth.get("graph"):
        growth["graph"] *= 4
    return max(growth, key=growth.__getitem__)


def _line_of(holder: Holder, walk: Walk) -> Line | None:
    owners, owner = [], holder.parent
    while owner is not None:
        owners += owner.codes
        owner = owner.parent
    return find_line(
        holder.words,
        [*((code, 0) for code in owners), *walk.running, *((code, 0) for code in walk.functions)],
    )


def _loop_line(walk: Walk) -> tuple[str | None, int | None]:
    return (walk.running[0][0].co_filename, walk.running[0][1]) if walk.running else (None, None)
