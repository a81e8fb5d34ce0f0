"""Markdown tables of the suite's results."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.networks import SUITE

Row = dict[str, Any]

# What an H100 reaches at best, per millisecond.
_FLOPS = {"fp16": 798e9, "tf32": 399e9}
_BYTES = 3.0e9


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


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))


def comparison(rows: Sequence[Row]) -> str:
    """Milliseconds by case, with a geometric mean for each batch at which the suite is whole."""
    header = ["Model", "Batch", "ORT default", "ORT best", "torch.compile", "onnxfuse", "Tuned"]
    lines = []
    for row in rows:
        name = row["model"] + ("" if row["precision"] == "fp16" else f", {row['precision']}")
        lines.append(_line(name, row["shape"][0], _times(row)))
    for batch in sorted({row["shape"][0] for row in rows}):
        if len(suite := in_suite(rows, batch)) == len(SUITE):
            columns = zip(*map(_times, suite), strict=True)
            means = [math.exp(statistics.fmean(map(math.log, column))) for column in columns]
            lines.append(_line("**Suite, geometric mean**", batch, means))
    return markdown([*header, "Floor", "Against ORT best"], lines)


def _times(row: Row) -> list[float]:
    convs = [launch for launch in row.get("launches", ()) if launch["problem"]]
    floor = sum(floor_ms(conv["flops"], conv["bytes"], row["precision"]) for conv in convs)
    later = [row.get(name, math.nan) for name in ("torch_compile", "onnxfuse", "onnxfuse_tuned")]
    return [row.get("ort_default", math.nan), ort_best(row), *later, floor or math.nan]


def _line(name: str, batch: int, times: Sequence[float]) -> list[str]:
    ratio = times[1] / times[3]
    cells = ["" if math.isnan(time) else f"{time:.3f}" for time in times]
    return [name, str(batch), *cells, "" if math.isnan(ratio) else f"{ratio:.2f}x"]
