"""Markdown tables of the suite's results."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchmarks.markdown import markdown
from benchmarks.networks import OTHER_CLASSIFIERS, SOURCES, SUITE
from benchmarks.wide_networks import SHAPES, WIDE_SUITE

Row = dict[str, Any]

# What an H100 reaches at best, per millisecond.
_FLOPS = {"fp16": 798e9, "tf32": 399e9}
_BYTES = 3.0e9

_COLUMNS = {
    "ort_default": "ORT default",
    "ort_best": "ORT best",
    "torch_compile": "torch.compile",
    "onnxfuse": "onnxfuse",
    "onnxfuse_tuned": "Tuned",
    "onnxfuse_apart": "No blocks",
    "floor": "Floor",
}


def floor_ms(flops: float, size: float, precision: str = "fp16") -> float:
    return max(flops / _FLOPS[precision], size / _BYTES)


def ort_best(row: Row) -> float:
    settings = ("ort_default", "ort_nchw", "ort_nhwc", "ort_nhwc_fused")
    return min((row[name] for name in settings if name in row), default=math.nan)


def label(row: Row) -> str:
    """The model, with whatever sets its case apart from the usual one."""
    notes = [row["precision"]] * (row["precision"] != "fp16")
    notes += [SOURCES[row["source"]]] if row.get("source") else []
    if tuple(row["shape"][1:]) != SHAPES.get(row["model"], tuple(row["shape"]))[1:]:
        notes.append("x".join(map(str, row["shape"][1:])))
    return ", ".join([row["model"], *notes])


def in_suite(rows: Iterable[Row], batch: int, suite: Sequence[str] = SUITE) -> list[Row]:
    return [row for row in rows if label(row) in suite and row["shape"][0] == batch]


def in_wide_suite(rows: Iterable[Row]) -> list[Row]:
    return [
        row
        for row in rows
        if label(row) in WIDE_SUITE and tuple(row["shape"]) == SHAPES[row["model"]]
    ]


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values)))


def _groups(rows: Sequence[Row]) -> Iterator[tuple[str, object, Sequence[Row]]]:
    """The name, batch and cases of each line: the cases alone, then each suite that is whole."""
    yield from ((label(row), row["shape"][0], [row]) for row in rows)
    for batch in sorted({row["shape"][0] for row in rows}):
        for name, members in (("Suite", SUITE), ("Others", OTHER_CLASSIFIERS)):
            if len(suite := in_suite(rows, batch, members)) == len(members):
                yield f"**{name}, geometric mean**", batch, suite
    if len(wide := in_wide_suite(rows)) == len(WIDE_SUITE):
        yield "**Wide suite, geometric mean**", "", wide


def by_family(rows: Sequence[Row], families: Sequence[str]) -> str:
    """Milliseconds under each family, with the speedup over ORT best."""
    lines = []
    for name, batch, group in _groups(rows):
        best = _mean(group, "ort_best")
        times = (_mean(group, f"onnxfuse_{family}") for family in families)
        cells = (f"{time:.3f} ({best / time:.2f}x)" for time in times)
        lines.append([name, str(batch), f"{best:.3f}", *cells])
    return markdown(["Model", "Batch", "ORT best", *families], lines)


def by_chains(rows: Sequence[Row], families: Sequence[str]) -> str:
    """The time with chains over the time without, for each model and batch."""
    names = ["onnxfuse", *(f"onnxfuse_{family}" for family in families)]
    batches = sorted({row["shape"][0] for row in rows})
    ratios: dict[str, dict[int, str]] = {}
    for row in rows:
        shares = (_mean([row], name) / _mean([row], f"{name}_unchained") for name in names)
        ratios.setdefault(label(row), {})[row["shape"][0]] = " / ".join(f"{s:.2f}" for s in shares)
    lines = [[name, *(own.get(batch, "") for batch in batches)] for name, own in ratios.items()]
    return markdown(["Model", *(f"Batch {batch}" for batch in batches)], lines)


def by_host(rows: Sequence[Row]) -> str:
    """Milliseconds without a graph and without the library, each with its share of a speed."""
    pairs = {"onnxfuse_no_graph": "onnxfuse", "onnxfuse_no_library": "ort_default"}
    lines = []
    for name, batch, group in _groups([row for row in rows if "onnxfuse_no_graph" in row]):
        times = ((_mean(group, key), _mean(group, base)) for key, base in pairs.items())
        lines.append(
            [name, str(batch), *(f"{time:.3f} ({base / time:.2f})" for time, base in times)]
        )
    return markdown(["Model", "Batch", "No graph", "No library"], lines)


def by_kind(rows: Sequence[Row]) -> str:
    """Launches, and microseconds by kind of kernel."""
    rows = [row for row in rows if "shares" in row]
    kinds = list(dict.fromkeys(kind for row in rows for kind in row["shares"]))
    lines = [
        [label(row), str(row["shape"][0]), *(str(round(row["shares"][k]) or "") for k in kinds)]
        for row in rows
    ]
    return markdown(["Model", "Batch", *map(str.capitalize, kinds)], lines)


def comparison(rows: Sequence[Row]) -> str:
    """Milliseconds by case and contender."""
    lines = [(*head, [_mean(group, key) for key in _COLUMNS]) for *head, group in _groups(rows)]
    table = [["Model", "Batch", *_COLUMNS.values(), "Speedup"]]
    for name, batch, times in lines:
        named = dict(zip(_COLUMNS, times, strict=True))
        cells = [
            *(f"{time:.3f}" for time in times),
            f"{named['ort_best'] / named['onnxfuse']:.2f}x",
        ]
        table.append([name, str(batch), *("" if "nan" in cell else cell for cell in cells)])
    columns = (column for column in zip(*table, strict=True) if any(column[1:]))
    header, *body = zip(*columns, strict=True)
    return markdown(header, body)


def _mean(group: Sequence[Row], key: str) -> float:
    return geometric_mean(
        ort_best(row) if key == "ort_best" else row.get(key, math.nan) for row in group
    )
