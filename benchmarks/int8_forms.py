"""Quantizes networks in each form that the quantizers write, and optimizes and verifies them.

    python -m benchmarks.int8_forms [MODEL ...] [--forms FORM ...] [--device cuda] [--jobs 4]

A model is a name, as in `benchmarks.suite`, or a file with one image for an input. A file that is
already quantized, as by ModelOpt, is taken as it is. The exit code is 1 unless each result has no
Conv, has no Q or DQ between convolutions, and passes parity.
"""

import argparse
import itertools
import logging
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

import onnxfuse
from benchmarks.markdown import markdown
from onnxfuse.harness.inputs import Sizes, generate_inputs, input_specs
from onnxfuse.harness.textures import patchy_noise

FORMS = {
    "default": {},
    "symmetric": {"per_channel": True, "extra_options": {"ActivationSymmetric": True}},
    "unsigned": {"activation_type": QuantType.QUInt8},
    "operators": {"activation_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator},
    # As ModelOpt places its pairs: on the inputs of chosen ops, and after float weights.
    "inputs_only": {
        "per_channel": True,
        "op_types_to_quantize": ["Conv"],
        "extra_options": {
            "ActivationSymmetric": True,
            "AddQDQPairToWeight": True,
            "DedicatedQDQPair": True,
            "OpTypesToExcludeOutputQuantization": ["Conv"],
            "QuantizeBias": False,
        },
    },
}
_PAIRS = ("QuantizeLinear", "DequantizeLinear")
_COLUMNS = ["Model", "Form", "Precision", "In int8", "Left", "Parity", "Tensors", "Worst"]


def float_file(model: str, folder: Path) -> Path:
    if model.endswith(".onnx"):
        return Path(model)
    import torch

    from benchmarks.torch_networks import build

    (network, example), path = build(model), folder / f"{model}.onnx"
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 17}
    torch.onnx.export(network, (example,), path, dynamo=False, **options)
    return path


def sample(model: onnx.ModelProto, seed: int) -> dict[str, np.ndarray]:
    return generate_inputs(input_specs(model), Sizes(1, 224, 224), seed, patchy_noise)


def is_quantized(path: Path) -> bool:
    return any(node.op_type in _PAIRS for node in onnx.load(path).graph.node)


def quantized(path: Path, form: str, folder: Path) -> Path:
    if form not in FORMS:
        return path
    logging.disable(logging.WARNING)  # ONNX Runtime's quantizer gives advice at every call
    model, result = onnx.load(path), folder / f"{path.stem}.{form}.onnx"
    reader = SimpleNamespace(get_next=[None, sample(model, 1), sample(model, 2)].pop)
    quantize_static(model, result, reader, **FORMS[form])
    return result


def left_over(model: onnx.ModelProto) -> int:
    """The standard convolutions, and the Qs and DQs that have a convolution on either side."""
    nodes = list(model.graph.node)
    after: set[str] = set()
    before: set[str] = set()
    for node in nodes:
        if "Conv" in node.op_type or after.intersection(node.input):
            after.update(node.output)
    for node in reversed(nodes):
        if "Conv" in node.op_type or before.intersection(node.output):
            before.update(node.input)
    return sum(
        node.op_type in ("Conv", "QLinearConv")
        or (node.op_type in _PAIRS and node.input[0] in after and node.output[0] in before)
        for node in nodes
    )


def check(job: tuple[Path, str], folder: Path, options: argparse.Namespace) -> list[list[str]]:
    path, rows = quantized(*job, folder), []
    verified = None
    for precision in options.precisions:
        result = onnxfuse.optimize(path, precision=precision)
        if result.model != verified:
            parity = onnxfuse.verify(path, verified := result.model, device=options.device)
        on_bytes = any("_i8_" in kernel for kernel in parity.kernels)
        ran = options.device == "cpu" or on_bytes == bool(result.report.quantized_convs)
        if not parity.passed:
            print(path.name, precision, parity, file=sys.stderr)
        worst = max((tensor.excess for tensor in parity.quantized), default=0.0)
        rows.append(
            [
                *(job[0].stem, job[1], precision),
                f"{result.report.quantized_convs} of {result.report.convs}",
                str(left_over(result.model)),
                parity.status if ran or not parity.passed else "other kernels ran",
                str(len(parity.quantized)),
                f"{worst:.0%}",
            ]
        )
        print(*rows[-1], sep=", ", file=sys.stderr, flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenet_v2"])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--precisions", nargs="+", default=["keep", "int8"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=4, help="the number of processes")
    parser.add_argument("--folder", type=Path, help="keep the quantized models here")
    options = parser.parse_args()
    pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as scratch, pool:
        folder = options.folder or Path(scratch)
        jobs = [
            (path, form)
            for path in pool.map(partial(float_file, folder=folder), options.models)
            for form in (["as given"] if is_quantized(path) else options.forms)
        ]
        rows = [*itertools.chain(*pool.map(partial(check, folder=folder, options=options), jobs))]
    print(markdown(_COLUMNS, rows))
    print("Worst is the largest error of a quantized tensor, as a share of what is allowed.")
    return int(any(row[4:6] != ["0", "passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
