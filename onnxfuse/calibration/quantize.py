"""From a float model and samples to a quantized model, with the layers that it spares."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from onnxfuse.analysis.kept import with_function_bodies
from onnxfuse.calibration.accuracy import Accuracy, Judge
from onnxfuse.calibration.gains import Gains
from onnxfuse.calibration.placement import Placement
from onnxfuse.calibration.ranges import ranges_of
from onnxfuse.calibration.scheme import Scheme, with_scheme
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
# Shortcuts that share their convs' sums get coarser weights. That may raise the error this much.
_MOST_ERROR_GROWTH = 1.1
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
    gains: Gains,
    progress: Progress,
    block_fusion: bool = True,
) -> Quantized:
    if is_optimized(original):
        raise InputError("the model is already optimized; calibrate the original model")
    if any(n.op_type in ("DequantizeLinear", "QLinearConv") for n in all_nodes(original)):
        raise InputError("the model is already quantized, so it takes no calibration data")
    adapted = with_interface(original, image, fp16_outputs)
    patterns = with_function_bodies(original, tuple(patterns))
    plain, kept = in_plain_float32(adapted, patterns)
    placement, first = Placement(plain), Samples()
    samples = _watched(_one_by_one(data, input_specs(plain), first), first, progress)
    samples = itertools.chain([next(samples)], samples)
    shapes = {name: array.shape for name, array in first.feeds[0].items()}
    reasons = {conv: "it matches a keep-fp32 pattern" for conv in placement.convs if conv in kept}

    def choose() -> tuple[list[str], Sequence[str]]:
        """Of the convs that have no reason against them yet."""
        progress("timing each layer", 0, 1)
        convs = [conv for conv in placement.convs if conv not in reasons]
        judgement = gains.judge(_draft(plain, placement, convs), sample=shapes, is_draft=True)
        named = ((conv, judgement.spared.get(f"{conv}_fused")) for conv in convs)
        reasons.update((conv, reason) for conv, reason in named if reason)
        return [conv for conv in convs if conv not in reasons], judgement.notes

    chosen, notes = choose()
    ranges = ranges_of(plain, samples) if chosen else {}

    def quantized(convs: Sequence[str]) -> onnx.ModelProto:
        return with_scheme(plain, placement.scheme(convs, ranges))

    accuracy = None
    if chosen:
        progress("measuring the error", 0, 1)
        judge = Judge(plain, first.feeds)
        accuracy = judge(model := quantized(chosen))
    if accuracy and not accuracy.error <= _MOST_ERROR:
        for index, conv in enumerate(chosen):
            progress("measuring each layer's error", index, len(chosen))
            error = judge(quantized([conv]), _JUDGED_BY_LAYER).error
            if not error <= _MOST_ERROR:
                reasons[conv] = f"int8 in it alone gives an error of {error:.0%}"
        chosen = choose()[0]
        accuracy = judge(model := quantized(chosen)) if chosen else None
    if accuracy and block_fusion:
        scheme_for = partial(placement.scheme, chosen, ranges)
        if summed := _with_sums(plain, chosen, scheme_for, judge, accuracy):
            model, accuracy = summed

    labels = {node.output[0]: node.name or node.output[0] for node in plain.graph.node}
    spared = [Leftover(labels[conv], reason) for conv in labels if (reason := reasons.get(conv))]
    if accuracy is None:
        note = "no convolution gains from int8 at a fair loss, so the model is in fp16"
        return Quantized(adapted, patterns, spared, None, [*first.notes, *notes, note])
    note = f"the error is over the first {len(first.feeds)} samples, with the pairs run on the CPU"
    return Quantized(model, patterns, spared, accuracy, [*first.notes, *notes, note])


def _with_sums(
    plain: onnx.ModelProto,
    chosen: Sequence[str],
    scheme_for: Callable[[Sequence[str]], Scheme],
    judge: Judge,
    apart: Accuracy,
) -> tuple[onnx.ModelProto, Accuracy] | None:
    """With all the shortcuts in their convs' sums, or else with those that the error allows."""

    def trial(convs: Sequence[str]) -> tuple[onnx.ModelProto, Accuracy] | None:
        accuracy = judge(model := with_scheme(plain, scheme_for(convs)))
        return (model, accuracy) if accuracy.error <= _MOST_ERROR_GROWTH * apart.error else None

    convs = [conv for conv, _ in scheme_for(chosen).sums]
    best = trial(convs) if convs else None
    kept: list[str] = []
    for conv in convs if best is None and len(convs) > 1 else ():
        if found := trial([*kept, conv]):
            best, kept = found, [*kept, conv]
    return best


def _draft(plain: onnx.ModelProto, placement: Placement, convs: Sequence[str]) -> onnx.ModelProto:
    """Times do not depend on the ranges, so any will do. Each conv has its result's name."""
    tensors = (name for node in plain.graph.node for name in (*node.input, *node.output))
    draft = with_scheme(plain, placement.scheme(convs, dict.fromkeys(tensors, (-8.0, 8.0))))
    for node in draft.graph.node:
        node.name = node.output[0] if node.op_type == "Conv" else ""
    return draft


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
