"""A benchmark as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import TYPE_CHECKING

from onnxfuse.cli.terminal import (
    CONTENDER_COLUMNS,
    POINT_COLUMNS,
    conditions,
    contender_cells,
    point_cells,
    rate,
    verdict,
)
from onnxfuse.report import printable

if TYPE_CHECKING:
    from onnxfuse.measure.benchmark import Benchmark
    from onnxfuse.measure.serving import Point

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# The plot's frame, in the units of its viewBox.
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 284, 12, 172
_PLOT_SIZE = "0 0 300 212"


class Markup(str):
    """Text that is already HTML. `_tag` escapes every other string."""


def render(result: Benchmark, title: str) -> str:
    head = _tag(
        "head",
        Markup('<meta charset="utf-8">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        _tag("title", f"{title}: onnxfuse benchmark"),
        _tag("style", Markup(resources.files("onnxfuse.cli").joinpath("page.css").read_text())),
    )
    body = _tag(
        "body",
        _tag("h1", title),
        _tag("p", conditions(result), class_="quiet"),
        *_summary(result),
        *_contenders(result),
        *_sweep(result),
        *_unfused(result),
        *_standard_nodes(result),
        *_layers(result),
    )
    return f"<!doctype html>\n{_tag('html', head, body, lang='en')}\n"


def _summary(result: Benchmark) -> Iterable[Markup]:
    if text := verdict(result):
        yield _tag("p", text, class_="verdict")
    if (parity := result.parity) is None:
        yield _tag("p", "Parity was not checked.", class_="note")
    elif parity.passed:
        yield _tag("p", f"Parity passed. Checked {parity.checked}.")
    else:
        yield _tag("p", f"Parity: {parity.status}: {parity.reason}", class_="note")
    yield from (_tag("p", note, class_="note") for note in result.notes)


def _contenders(result: Benchmark) -> Iterable[Markup]:
    slowest = max(entry.timing.median_ms for entry in result.contenders)
    rows = [
        [
            _labelled(entry.name, entry.settings),
            _bars((entry.timing.median_ms / slowest, _side(entry.name))),
            *contender_cells(entry),
        ]
        for entry in result.contenders
    ]
    yield _tag("h2", "Before and after")
    yield _table(["Model", "Median time", *CONTENDER_COLUMNS], rows, text_columns=2)


def _side(name: str) -> str:
    """The class that gives a model its colour."""
    side = name.partition(",")[0]
    return side if side in ("original", "fused") else "rival"


def _sweep(result: Benchmark) -> Iterable[Markup]:
    if not result.sweep:
        return
    yield _tag("h2", "Serving")
    models = dict.fromkeys(point.model for point in result.sweep)
    keys = (_tag("span", name, class_=f"key {_side(name)}") for name in models)
    yield _tag("p", "Items a second through run() with NumPy arrays, copies included. ", *keys)
    # One plot for each count of threads, unless those are all that varies.
    by_batch = len({point.batch for point in result.sweep}) > 1
    across, apart = ("batch", "threads") if by_batch else ("threads", "batch")
    best = max(point.throughput for point in result.sweep)
    step = 2 * 10 ** math.floor(math.log10(best) - 1)
    top = step * math.ceil(best / step)
    figures = []
    for value in dict.fromkeys(getattr(point, apart) for point in result.sweep):
        points = [point for point in result.sweep if getattr(point, apart) == value]
        caption = _tag("figcaption", f"{apart.capitalize()}: {value}")
        figures.append(_tag("figure", caption, _plot(points, across, top)))
    yield _tag("div", *figures, class_="plots")
    rows = [[point.model, *point_cells(point)] for point in result.sweep]
    table = _table(["Model", *POINT_COLUMNS], rows, text_columns=1)
    yield _tag("details", _tag("summary", "Rates and latencies"), table)


def _plot(points: Sequence[Point], across: str, top: float) -> Markup:
    steps = sorted({getattr(point, across) for point in points})

    def x(step: int) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * (steps.index(step) + 0.5) / len(steps):.1f}"

    def y(throughput: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * throughput / top:.1f}"

    marks = [_tag("text", across, x=str((_LEFT + _RIGHT) // 2), y=str(_BOTTOM + 34))]
    marks += [_tag("text", str(step), x=x(step), y=str(_BOTTOM + 16)) for step in steps]
    for level in (0, top / 2, top):
        marks.append(_tag("line", x1=str(_LEFT), x2=str(_RIGHT), y1=y(level), y2=y(level)))
        label = rate(level) if level else "0"
        marks.append(_tag("text", label, x=str(_LEFT - 6), y=y(level), class_="level"))
    for model in dict.fromkeys(point.model for point in points):
        own = [(x(getattr(p, across)), y(p.throughput)) for p in points if p.model == model]
        line = _tag("polyline", points=" ".join(map(",".join, own)))
        dots = (_tag("circle", cx=cx, cy=cy, r="3") for cx, cy in own)
        marks.append(_tag("g", line, *dots, class_=_side(model)))
    return _tag("svg", *marks, viewBox=_PLOT_SIZE, role="img")


def _standard_nodes(result: Benchmark) -> Iterable[Markup]:
    if not (nodes := result.standard_nodes):
        return
    yield _tag("h2", "Time in ONNX Runtime's own nodes")
    yield _tag(
        "p",
        f"They take {sum(node.microseconds for node in nodes):,.0f} µs when each is waited for. "
        "That includes some microseconds a node on the host, which a CUDA graph does not spend.",
    )
    scale = nodes[0].microseconds or 1
    rows = [
        [
            _labelled(node.node, node.op + ", on the CPU" * node.provider.startswith("CPU")),
            _bars((node.microseconds / scale, "original")),
            f"{node.microseconds:.0f}",
        ]
        for node in nodes
    ]
    yield _table(["Node", "Time", "µs"], rows, text_columns=2)


def _layers(result: Benchmark) -> Iterable[Markup]:
    yield _tag("h2", "Time per layer")
    if not result.layers:
        yield _tag("p", "No fused kernel ran on a GPU, so there are no layer times.")
        return
    total = sum(layer.microseconds for layer in result.layers)
    floor = sum(layer.floor_microseconds for layer in result.layers)
    yield _tag(
        "p",
        f"{len(result.layers)} layers take {total:,.0f} µs when timed one by one, against a floor "
        f"of {floor:,.0f} µs. A layer's floor, drawn dark, is its arithmetic or its memory traffic "
        "at the GPU's nominal peak, whichever takes longer.",
    )
    scale = max(max(layer.microseconds, layer.floor_microseconds) for layer in result.layers) or 1
    rows = [
        [
            _labelled(layer.node, layer.kernel, hint=layer.problem or layer.op),
            _bars(
                (layer.microseconds / scale, "fused"), (layer.floor_microseconds / scale, "floor")
            ),
            f"{layer.microseconds:.1f}",
            f"{layer.floor_microseconds:.1f}",
            layer.bound,
        ]
        for layer in result.layers
    ]
    yield _table(["Layer", "Time and floor", "µs", "Floor µs", "Bound by"], rows, text_columns=2)


def _unfused(result: Benchmark) -> Iterable[Markup]:
    yield _tag("h2", "Left unfused")
    counts = ", ".join(f"{count} {op}" for op, count in result.standard_ops.items())
    yield _tag("p", f"ONNX Runtime's own kernels run {counts}." if counts else "Nothing.")
    if result.leftovers:
        rows = [[item.node, item.reason] for item in result.leftovers]
        yield _table(["Node", "Reason"], rows, text_columns=2)


def _labelled(name: str, detail: str, hint: str = "") -> Markup:
    return _tag("div", name, _tag("small", detail), title=hint)


def _bars(*bars: tuple[float, str]) -> Markup:
    """Bars from a common origin, each a share of the full width and a class name."""
    spans = (_tag("span", class_=kind, style=f"width:{share:.1%}") for share, kind in bars)
    return _tag("div", *spans, class_="bars")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> Markup:
    def row(cell_tag: str, cells: Sequence[str]) -> Markup:
        kinds = ("text" if index < text_columns else "number" for index in range(len(cells)))
        return _tag("tr", *(_tag(cell_tag, c, class_=k) for c, k in zip(cells, kinds, strict=True)))

    body = _tag("tbody", *(row("td", cells) for cells in rows))
    return _tag("div", _tag("table", _tag("thead", row("th", headings)), body), class_="scroll")


def _tag(name: str, *children: str, **attributes: str) -> Markup:
    opening = "".join(f' {key.rstrip("_")}="{_escape(v)}"' for key, v in attributes.items() if v)
    return Markup(f"<{name}{opening}>{''.join(map(_escape, children))}</{name}>")


def _escape(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))
