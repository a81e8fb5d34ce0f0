"""The public `optimize`: the pipeline, after calibration if that is asked for."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from onnxfuse import pipeline
from onnxfuse.errors import InputError
from onnxfuse.files.model_io import ModelSource, borrow_model
from onnxfuse.harness.supplied import InputSource
from onnxfuse.ir.interface import Uint8Input
from onnxfuse.pipeline import OptimizeResult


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
    if calibration is None:
        return fuse(model, precision=precision, keep_fp32=patterns)
    if pipeline.checked_precision(precision) != "int8":
        raise InputError(f"calibration is for precision int8, not {precision}")
    pipeline.checked_shapes(shapes)
    from onnxfuse.calibration.quantize import quantize  # Only this needs ONNX Runtime.

    original = borrow_model(model)
    made = quantize(original, uint8_input, fp16_outputs, patterns, calibration, progress)
    precision = "int8" if made.accuracy else "fp16"
    result = fuse(made.model, precision=precision, keep_fp32=made.patterns)
    made.add_to(result.report, original)
    return result
