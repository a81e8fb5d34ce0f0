"""Times int8 beside our own fp16, in one run on one GPU.

    python -m benchmarks.int8 [CASE ...] [--families sm86] [--output results.json]

Cases are those of `benchmarks.suite`. Each float32 export is converted to fp16, calibrated by
onnxfuse, and quantized by ONNX Runtime with a scale for each filter. The samples are random.
"""

import argparse
import json
import logging
import multiprocessing
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import onnx
import torch
from onnxruntime.quantization import quantize_static

import onnxfuse
from benchmarks import contenders
from benchmarks.markdown import markdown
from benchmarks.networks import SUITE, Case, parse_cases, unfused_model
from benchmarks.turns import medians_ms
from onnxfuse.pipeline import OptimizeResult

DEFAULT_CASES = [*(f"{name}:32" for name in SUITE), "resnet50:256", "resnet50:512"]
COLUMNS = {
    "int8": "Calibrated",
    "qdq": "ORT's QDQ",
    "qdq_int8": "The same, all int8",
    "qdq_fp16": "The same, all fp16",
}


def variants(case: Case) -> dict[str, OptimizeResult]:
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
        return {
            "fp16": onnxfuse.optimize(model, precision="fp16", shapes=shapes),
            "int8": onnxfuse.optimize(model, precision="int8", shapes=shapes, calibration=[sample]),
            "qdq": onnxfuse.optimize(path, shapes=shapes),
            "qdq_int8": onnxfuse.optimize(path, precision="int8", shapes=shapes),
            "qdq_fp16": onnxfuse.optimize(path, precision="fp16", shapes=shapes),
        }


def timed(case: Case, results: dict[str, OptimizeResult], family: str) -> dict[str, Any]:
    feeds = contenders.input_of(results["fp16"].model, case)
    with mock.patch.dict(os.environ, ONNXFUSE_FAMILY=family):
        runs = {name: contenders.replayed(each.model, feeds) for name, each in results.items()}
        times = medians_ms(runs)
    counts = {name: results[name].report.quantized_convs for name in ("int8", "qdq")}
    return {"model": case.name, "shape": case.shape, "family": family, "convs": counts, **times}


def table(rows: list[dict[str, Any]]) -> str:
    """Milliseconds, with the speedup over fp16."""
    lines = [
        [
            ", ".join(filter(None, (row["model"], row["family"]))),
            str(row["shape"][0]),
            f"{row['fp16']:.3f}",
            *(f"{row[name]:.3f} ({row['fp16'] / row[name]:.2f}x)" for name in COLUMNS),
        ]
        for row in rows
    ]
    return markdown(["Model", "Batch", "fp16", *COLUMNS.values()], lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    parser.add_argument("--families", nargs="+", default=[], help="also time batch 32 under these")
    parser.add_argument("--output", type=Path, help="save the results as JSON")
    options = parser.parse_args()
    cases = parse_cases(options.cases)
    with multiprocessing.get_context("spawn").Pool(len(cases)) as pool:
        built = dict(zip(cases, pool.map(variants, cases), strict=True))
    rows = [
        timed(case, results, family)
        for family in ("", *options.families)
        for case, results in built.items()
        if not family or case.shape[0] == 32
    ]
    if options.output:
        saved = {"gpu": torch.cuda.get_device_name(), "cases": rows}
        options.output.write_text(json.dumps(saved, indent=1) + "\n")
    print(table(rows))


if __name__ == "__main__":
    main()
