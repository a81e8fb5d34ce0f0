"""Times int8 beside our own fp16, in one run on one GPU.

    python -m benchmarks.int8 [CASE ...] [--families sm86] [--output results.json]

Cases are those of `benchmarks.suite`. Each float32 export is converted to fp16, calibrated by
onnxfuse, and quantized by ONNX Runtime with a scale for each filter. The samples are random.
"""

import argparse
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import onnx
import torch
from onnxruntime.quantization import quantize_static

import onnxfuse
from benchmarks import contenders
from benchmarks.markdown import markdown
from benchmarks.networks import SUITE, Case, parse_cases, unfused_model
from benchmarks.running.plans import Plan, carry_out
from benchmarks.running.workers import Machine
from benchmarks.tables import Row
from benchmarks.turns import medians_ms
from onnxfuse.pipeline import OptimizeResult

DEFAULT_CASES = [*(f"{name}:32" for name in SUITE), "resnet50:256", "resnet50:512"]
COLUMNS = {
    "fp16": "fp16",
    "int8": "Calibrated",
    "qdq": "ORT's QDQ",
    "qdq_int8": "The same, all int8",
    "qdq_fp16": "The same, all fp16",
}


def variants(case: Case, names: Sequence[str]) -> dict[str, OptimizeResult]:
    torch.set_num_threads(2)
    logging.disable(logging.WARNING)  # ONNX Runtime's quantizer gives advice at every call
    one = replace(case, shape=(1, *case.shape[1:]), precision="fp32", source="script")
    model = unfused_model(one)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    sample = contenders.input_of(model, one)
    shapes = dict.fromkeys(sample, case.shape)
    with tempfile.TemporaryDirectory() as folder:
        path, reader = Path(folder, "qdq.onnx"), SimpleNamespace(get_next=[None, sample].pop)
        onnx.save(model, path)
        quantize_static(path, path, reader, per_channel=True)
        ways = {
            "fp16": partial(onnxfuse.optimize, model, precision="fp16"),
            "int8": partial(onnxfuse.optimize, model, precision="int8", calibration=[sample]),
            "qdq": partial(onnxfuse.optimize, path),
            "qdq_int8": partial(onnxfuse.optimize, path, precision="int8"),
            "qdq_fp16": partial(onnxfuse.optimize, path, precision="fp16"),
        }
        return {name: ways[name](shapes=shapes) for name in names}


def timed(case: Case, results: dict[str, OptimizeResult], machine: Machine) -> Row:
    feeds = contenders.input_of(next(iter(results.values())).model, case)
    runs = {name: contenders.replayed(each.model, feeds) for name, each in results.items()}
    counts = {name: each.report.quantized_convs for name, each in results.items()}
    with machine.alone():
        return {"convs": counts, **medians_ms(runs)}


def task(
    case: Case, families: Sequence[str], names: Sequence[str], machine: Machine
) -> Iterator[tuple[tuple[Case, str], Row]]:
    results = variants(case, names)
    for family in families:
        room = machine.room(50 * case.scale * len(results))
        with room, mock.patch.dict(os.environ, ONNXFUSE_FAMILY=family):
            yield (case, family), timed(case, results, machine)


def report(names: Sequence[str], rows: list[Row]) -> bool:
    """Milliseconds, with the speedup over fp16, or else the images in a second."""

    def cell(row: Row, name: str) -> str:
        if "fp16" not in row:
            return f"{row[name]:.3f} ({1e3 * row['shape'][0] / row[name]:,.0f})"
        return f"{row[name]:.3f}" + f" ({row['fp16'] / row[name]:.2f}x)" * (name != "fp16")

    lines = [
        [
            ", ".join(filter(None, (row["model"], row["family"]))),
            str(row["shape"][0]),
            *(cell(row, name) for name in names),
        ]
        for row in rows
        if "convs" in row
    ]
    print(markdown(["Model", "Batch", *map(COLUMNS.get, names)], lines), end="\n\n")
    return len(lines) == len(rows)


def plan(arguments: Sequence[str] | None = None) -> Plan:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    parser.add_argument("--families", nargs="+", default=[], help="also time batch 32 under these")
    parser.add_argument(
        "--only", nargs="+", choices=COLUMNS, default=[*COLUMNS], help="time only these models"
    )
    parser.add_argument("--output", type=Path, help="save the results as JSON")
    options = parser.parse_args(arguments)
    families = {
        case: ["", *options.families] if case.shape[0] == 32 else [""]
        for case in parse_cases(options.cases)
    }
    rows = {
        (case, family): {"model": case.name, "shape": case.shape, "family": family}
        for family in ("", *options.families)
        for case in families
        if family in families[case]
    }
    tasks = [partial(task, case, own, options.only) for case, own in families.items()]
    return Plan(tasks, rows, options.output, partial(report, options.only))


if __name__ == "__main__":
    sys.exit(not carry_out([plan()]))
