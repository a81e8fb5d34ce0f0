"""The public `optimize`: the pipeline, after calibration if that is asked for."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx

from onnxfuse import pipeline
from onnxfuse.calibration.gains import NO_GAIN, Gains
from onnxfuse.errors import InputError
from onnxfuse.files.model_io import ModelSource, borrow_model
from onnxfuse.files.protos import all_nodes
from onnxfuse.harness.supplied import InputSource
from onnxfuse.ir.interface import Uint8Input
from onnxfuse.pipeline import OptimizeResult
from onnxfuse.report import Report


def optimize(
    model: ModelSource,
    *,
    precision: str = "keep",
    shapes: Mapping[str, Sequence[int]] | None = None,
    keep_fp32: Iterable[str] = (),
    block_fusion: bool = True,
    uint8_input: Uint8Input | None = None,
    fp16_outputs: bool = False,
    function_bodies: bool = True,
    calibration: InputSource | None = None,
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> OptimizeResult:
    """Fuse a model's conv chains. The argument is never changed, and the result is not verified.

    `shapes` freezes the named inputs. `keep_fp32` holds glob patterns for the names of nodes, or
    of their outputs, that compute in float32 under fp16, bf16 and int8. Without `block_fusion`,
    each convolution stays a node of its own and each Concat and Split a copy.

    `uint8_input` and `fp16_outputs` change the model's interface, and `shapes` and `calibration`
    then describe the new one. Without `function_bodies`, the model loads only with the library.

    `precision="int8"` quantizes a float model from `calibration`: an .npz, an .npy, a folder of
    them, or an iterable of feeds, which is read once. `progress` hears how far that is.
    A model that is already quantized runs on bytes where that is faster, or with `int8` wherever
    it can.
    """
    patterns = (keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32)
    fuse = functools.partial(
        pipeline.optimize,
        shapes=shapes,
        block_fusion=block_fusion,
        uint8_input=uint8_input,
        fp16_outputs=fp16_outputs,
        function_bodies=function_bodies,
    )
    precision, sizes = pipeline.checked_precision(precision), pipeline.checked_shapes(shapes)
    if calibration is None:
        spare = functools.partial(_spare, Gains(sizes, may_measure=False), patterns)
        return fuse(model, precision=precision, keep_fp32=patterns, spare=spare)
    if precision != "int8":
        raise InputError(f"calibration is for precision int8, not {precision}")
    from onnxfuse.calibration.quantize import quantize  # Only this needs ONNX Runtime.

    original, gains = borrow_model(model), Gains(sizes, may_measure=True)
    made = quantize(
        original, uint8_input, fp16_outputs, patterns, calibration, gains, progress, block_fusion
    )
    precision = "int8" if made.accuracy else "fp16"
    result = fuse(made.model, precision=precision, keep_fp32=made.patterns)
    made.add_to(result.report, original)
    return result


def _spare(
    gains: Gains, patterns: Sequence[str], model: onnx.ModelProto, report: Report
) -> Mapping[str, str]:
    ops = {node.op_type for node in all_nodes(model)}
    if "QLinearConv" not in ops and not ops >= {"Conv", "DequantizeLinear"}:
        return {}
    judgement = gains.judge(model, patterns)
    report.notes += judgement.notes
    if NO_GAIN in judgement.spared.values():
        report.notes.append("--precision int8 keeps every layer that can be on bytes")
    return judgement.spared
