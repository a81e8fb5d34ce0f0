"""A benchmark as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import TYPE_CHECKING

from onnxfuse.cli.terminal import CONTENDER_COLUMNS, conditions, contender_cells, verdict
from onnxfuse.report import printable

if TYPE_CHECKING:
    from onnxfuse.measure.benchmark import Benchmark

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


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
        *_unfused(result),
        *_layers(result),
    )
    return f"<!doctype html>\n{_tag('html', head, body, lang='en')}\n"


def _summary(result: Benchmark) -> Iterable[Markup]:
    if result.speedup:
        yield _tag("p", verdict(result.speedup), class_="verdict")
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
            _bars((entry.timing.median_ms / slowest, entry.name.partition(",")[0])),
            *contender_cells(entry),
        ]
        for entry in result.contenders
    ]
    yield _tag("h2", "Before and after")
    yield _table(["Model", "Median time", *CONTENDER_COLUMNS], rows, text_columns=2)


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
