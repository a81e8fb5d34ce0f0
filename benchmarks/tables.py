"""Markdown tables of the suite's results."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.markdown import markdown
from benchmarks.networks import SUITE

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


def in_suite(rows: Iterable[Row], batch: int) -> list[Row]:
    return [
        row
        for row in rows
        if row["model"] in SUITE and row["shape"][0] == batch and row["precision"] == "fp16"
    ]


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values)))


def comparison(rows: Sequence[Row]) -> str:
    """Milliseconds by case, with a geometric mean for each batch at which the suite is whole."""
    lines = []
    for row in rows:
        name = row["model"] + ("" if row["precision"] == "fp16" else f", {row['precision']}")
        lines.append((name, row["shape"][0], [_time(row, key) for key in _COLUMNS]))
    for batch in sorted({row["shape"][0] for row in rows}):
        if len(suite := in_suite(rows, batch)) == len(SUITE):
            means = [geometric_mean(_time(row, key) for row in suite) for key in _COLUMNS]
            lines.append(("**Suite, geometric mean**", batch, means))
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


def _time(row: Row, key: str) -> float:
    return ort_best(row) if key == "ort_best" else row.get(key, math.nan)
