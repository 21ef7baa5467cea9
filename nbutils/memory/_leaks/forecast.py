"""What a study found, as data, as text and as HTML."""

import base64
import html
import textwrap
from dataclasses import dataclass, field

from nbutils._core.sizes import format_size
from nbutils.memory._leaks.source import short_location, text_of

UNATTRIBUTED = "(unattributed)"

_MOST_SHOWN = 5
_MOSTLY_HOLES = (
    "Most of the growth has no holder. Small things that are kept between large temporaries can fragment the "
    "heap, so try keeping Python numbers, or writing into a tensor made beforehand."
)
_ADVICE = {
    "graph": "It keeps each step's autograd graph. Store .item() or .detach(), and run evaluation under "
    "torch.no_grad().",
    "view": "It keeps views, and a view pins the whole tensor that it was cut from. Store .clone(), or "
    "better, write into a tensor made beforehand: many small clones can fragment the heap.",
    "tensors": "It keeps each step's tensors. Reduce them as you go (RunningMoments, QuantileSketch), keep "
    "a sample (BoundedLog) or write them out (DiskLog). If a hook fills it, remove the hook or clear it "
    "each step.",
    "other": "It keeps NumPy arrays or Python objects. Reduce them as you go, or use a BoundedLog or a "
    "DiskLog.",
    UNATTRIBUTED: "No variable in reach holds this: suspect arrays or objects inside a library, reference "
    "cycles, or heap fragmentation. Pass likely owners as roots=, or try tracemalloc.",
}


@dataclass(frozen=True)
class Culprit:
    """Something that grows. `kind` is "tensors", "graph", "view" or "other".

    `file` and `line` are where it is added to; the loop's own line if that cannot be told.
    """

    holder: str
    file: str | None
    line: int | None
    bytes_per_step: int
    kind: str

    def _where(self) -> str:
        return short_location(self.file, self.line) if self.file and self.line else "line unknown"

    def _code(self) -> str:
        return text_of(self.file, self.line) if self.file and self.line else ""


@dataclass(frozen=True, repr=False)
class Forecast:
    """The result of a study. Steps count from 1.

    `culprits` are largest first, with any growth that has no holder at the end. `timeline` has (step, bytes
    above the first step) on `device`. `conclusive` is false if no leak was found but one cannot be ruled out.
    """

    leaking: bool = False
    bytes_per_step: int = 0
    failing_step: int | None = None
    culprits: list[Culprit] = field(default_factory=list)
    steps: int = 0
    limit: int | None = None
    device: str = "cpu"
    timeline: list[tuple[int, int]] = field(default_factory=list)
    conclusive: bool = True

    @property
    def advice(self) -> str:
        if self.culprits:
            first = self.culprits[0]
            if first.holder != UNATTRIBUTED and 10 * first.bytes_per_step < self.culprits[-1].bytes_per_step:
                return f"{_ADVICE[first.kind]} {_MOSTLY_HOLES}"
            return _ADVICE[UNATTRIBUTED if first.holder == UNATTRIBUTED else first.kind]
        if not self.timeline:
            return "Run at least 6 steps; 24 make a full study."
        if not self.conclusive:
            return (
                "Either memory rose with no holder, as it does for a while with a new heap or new batch "
                "shapes, or there were too many objects to visit. Watch again later in the run."
            )
        return "A leak that starts later, or in another process such as a DataLoader worker, would not show."

    def _headline(self) -> str:
        if not self.leaking:
            verdict = "No steady growth in" if self.conclusive else "Cannot tell from"
            return f"{verdict} {self.timeline[-1][0] if self.timeline else self.steps} steps."
        first, memory = self.culprits[0], "memory" if self.device == "cpu" else f"{self.device} memory"
        subject = "Something" if first.holder == UNATTRIBUTED else f"`{first.holder}` ({first._where()})"
        more = self.bytes_per_step > 1.1 * first.bytes_per_step
        in_all = f", and the process {format_size(self.bytes_per_step)}" if more else ""
        return (
            f"{subject} grows {format_size(first.bytes_per_step)} a step{in_all}. If this continues, you "
            f"will run out of {memory} near step {self.failing_step:,}, having grown by "
            f"{format_size(self.limit or 0)}."
        )

    def _cells(self) -> list[tuple[str, ...]]:
        shown = self.culprits[:_MOST_SHOWN]
        rows = [(c.holder, c.kind, format_size(c.bytes_per_step), c._where(), c._code()) for c in shown]
        return [("holder", "kind", "per step", "where", "code"), *rows] if rows else []

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([textwrap.fill(self._headline(), 100), *table, textwrap.fill(self.advice, 100)])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)

        rows = "".join(f"<tr>{row(cells, 'td' if n else 'th')}</tr>" for n, cells in enumerate(self._cells()))
        headline = html.escape(self._headline().replace("`", ""))
        return f"<p><b>{headline}</b></p><table>{rows}</table><p>{html.escape(self.advice)}</p>{self._plot()}"

    def _plot(self) -> str:
        """Drawn by hand, so that a training script needs no matplotlib."""
        if not self.timeline:
            return ""
        last, top = (
            self.failing_step or self.timeline[-1][0],
            max(1, self.limit or 0, *(y for _, y in self.timeline)),
        )

        def at(step: float, size: float) -> str:
            return f"{80 + 380 * step / last:.1f},{130 - 110 * max(0, size) / top:.1f}"

        measured = " ".join(at(*point) for point in self.timeline)
        ahead = (
            f'<path d="M{at(*self.timeline[-1])} L{at(last, top)}" stroke="#D1352B" stroke-dasharray="5"/>'
        )
        svg = (
            '<svg xmlns="http://www.w3.org/2000/svg" width="560" height="160" font-family="sans-serif" '
            'font-size="12"><rect width="560" height="160" fill="white"/><g fill="none" stroke-width="2">'
            '<path d="M80,20 V130 H460" stroke="#999"/><path d="M80,20 H460" stroke="#222" stroke-width="1" '
            f'stroke-dasharray="3"/>{ahead * self.leaking}<polyline points="{measured}" stroke="#0072B2" '
            f'stroke-width="4"/></g><g text-anchor="end"><text x="74" y="24">{format_size(top)}</text>'
            f'<text x="74" y="134">0</text><text x="460" y="148">step {last:,}</text></g>'
            '<text x="468" y="24">limit</text><text x="468" y="70" fill="#0072B2">measured</text>'
            f'<text x="468" y="88" fill="#D1352B">{"forecast" * self.leaking}</text></svg>'
        )
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        return f'<img alt="Memory by step, and the limit" src="{source}">'
