"""From a float model and samples to a quantized model, with the layers that it spares."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxfuse.analysis.kept import with_function_bodies
from onnxfuse.calibration.accuracy import Accuracy, Judge
from onnxfuse.calibration.placement import Placement
from onnxfuse.calibration.ranges import ranges_of
from onnxfuse.calibration.scheme import with_scheme
from onnxfuse.errors import InputError
from onnxfuse.files.protos import all_nodes
from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.inputs import InputSpec, input_specs
from onnxfuse.harness.supplied import InputSource, Samples, each_sample
from onnxfuse.ir.interface import Uint8Input, with_interface
from onnxfuse.pipeline import count_ops, in_plain_float32, is_optimized
from onnxfuse.report import Leftover, Report

Progress = Callable[[str, int, int], None]

# A layer stays in fp16 if it alone moves an output by more than this share of its norm.
_MOST_ERROR = 0.1
# The first samples are kept, to measure the error on: all of them, and fewer for each layer.
_JUDGED, _JUDGED_BYTES, _JUDGED_BY_LAYER = 64, 64 << 20, 4


@dataclass(frozen=True)
class Quantized:
    model: onnx.ModelProto
    #: The keep-fp32 patterns for that model, whose local functions are inlined.
    patterns: Sequence[str]
    float_convs: Sequence[Leftover]
    #: None if no layer is quantized, and the model is the float one.
    accuracy: Accuracy | None
    notes: Sequence[str]

    def add_to(self, report: Report, original: onnx.ModelProto) -> None:
        report.ops_before = count_ops(original)
        report.nodes_before = report.ops_before.total()
        report.float_convs += self.float_convs
        report.notes += self.notes
        if self.accuracy:
            report.quantization_error = self.accuracy.error
            report.top1_agreement = self.accuracy.top1_agreement


def quantize(
    original: onnx.ModelProto,
    image: Uint8Input | None,
    fp16_outputs: bool,
    patterns: Sequence[str],
    data: InputSource,
    progress: Progress,
) -> Quantized:
    if is_optimized(original):
        raise InputError("the model is already optimized; calibrate the original model")
    if any(n.op_type in ("DequantizeLinear", "QLinearConv") for n in all_nodes(original)):
        raise InputError("the model is already quantized, so it takes no calibration data")
    adapted = with_interface(original, image, fp16_outputs)
    patterns = with_function_bodies(original, tuple(patterns))
    plain, kept = in_plain_float32(adapted, patterns)
    placement, first = Placement(plain, kept), Samples()
    samples = _watched(_one_by_one(data, input_specs(plain), first), first, progress)
    chosen, reasons = placement.choose()
    if not chosen:
        next(samples)  # Bad data is an error, even where it is not needed.
    ranges = ranges_of(plain, samples) if chosen else {}

    def quantized(convs: Sequence[str]) -> onnx.ModelProto:
        return with_scheme(plain, placement.scheme(convs, ranges))

    accuracy = None
    if chosen:
        progress("measuring the error", 0, 1)
        judge = Judge(plain, first.feeds)
        accuracy = judge(model := quantized(chosen))
    if accuracy and not accuracy.error <= _MOST_ERROR:
        worst = []
        for index, conv in enumerate(chosen):
            progress("measuring each layer's error", index, len(chosen))
            error = judge(quantized([conv]), _JUDGED_BY_LAYER).error
            if not error <= _MOST_ERROR:
                worst.append(conv)
                reasons[conv] = f"int8 in it alone gives an error of {error:.0%}"
        chosen = placement.choose(worst)[0]
        accuracy = judge(model := quantized(chosen)) if chosen else None

    labels = {node.output[0]: node.name or node.output[0] for node in plain.graph.node}
    spared = [Leftover(labels[conv], reason) for conv, reason in reasons.items()]
    if accuracy is None:
        note = "no convolution gains from int8 at a fair loss, so the model is in fp16"
        return Quantized(adapted, patterns, spared, None, [*first.notes, note])
    note = f"the error is over the first {len(first.feeds)} samples, with the pairs run on the CPU"
    return Quantized(model, patterns, spared, accuracy, [*first.notes, note])


def _one_by_one(data: InputSource, specs: Sequence[InputSpec], notes: Samples) -> Iterator[Feeds]:
    """A stack of samples in an open batch axis would otherwise run, and be held, all at once."""
    is_open = all(spec.dims and not isinstance(spec.dims[0], int) for spec in specs)
    for feeds in each_sample(data, specs, notes, unbatched=True):
        counts = {len(array) for array in feeds.values()} if is_open else set()
        if len(counts) != 1:
            yield feeds
            continue
        for index in range(counts.pop()):
            yield {name: array[index : index + 1].copy() for name, array in feeds.items()}


def _watched(samples: Iterable[Feeds], first: Samples, progress: Progress) -> Iterator[Feeds]:
    """Refuses what no range can come from, and keeps the first samples."""
    count = size_bytes = 0
    for count, feeds in enumerate(samples, 1):
        progress(f"calibrating on sample {count}", 0, 1)
        for name, array in feeds.items():
            if not array.size or (array.dtype.kind == "f" and not np.isfinite(array).all()):
                fault = "holds NaN or infinity" if array.size else "is empty"
                raise InputError(f"input {name!r} {fault} in calibration sample {count}")
        if count <= _JUDGED and size_bytes < _JUDGED_BYTES:
            first.feeds.append({name: array.copy() for name, array in feeds.items()})
            size_bytes += sum(array.nbytes for array in feeds.values())
        yield feeds
    if not count:
        raise InputError("the calibration data holds no sample")
