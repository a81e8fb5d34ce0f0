"""Finds the first node at which two models part."""

import glob
from collections.abc import Mapping

import numpy as np
import onnx

from onnxfuse.errors import InputError
from onnxfuse.harness.inputs import Array, Feeds
from onnxfuse.ops.schema import TensorOrigin, tensor_origins
from onnxfuse.parity import probes
from onnxfuse.parity.candidate import run_candidate
from onnxfuse.parity.compare import Tolerance, compare
from onnxfuse.parity.reference import Reference
from onnxfuse.parity.result import Divergence, LayerReport

_FLOAT16_MAX = float(np.finfo(np.float16).max)


def compare_layers(
    original: onnx.ModelProto,
    optimized: onnx.ModelProto,
    feeds: Feeds,
    device: str,
    precision: str,
    tolerance: Tolerance | None,
) -> LayerReport:
    """Compares every float tensor that both main graphs compute, in the optimized one's order."""
    sources, makers = _producers(original), _producers(optimized)
    try:
        recorded = tensor_origins(optimized)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"the optimized model's record of its layers is damaged: {error}"
        ) from None
    origins = {name: recorded.get(name, TensorOrigin(name)) for name in makers}

    reference = Reference(original, list(sources))
    expected = {n: a for n, a in reference.run(feeds).items() if a.dtype.kind == "f"}
    random = reference.random_outputs(feeds, expected)
    comparable = expected.keys() & sources.keys() - random
    origins = {name: origin for name, origin in origins.items() if origin.name in comparable}
    actual, _ = run_candidate(optimized, feeds, device, precision, list(origins))
    noise = {} if tolerance else reference.noise(feeds, expected, precision)
    roundoff = probes.ARITHMETIC[precision].roundoff

    divergence = overflow = None
    for name, origin in origins.items():
        wanted, found = expected[origin.name], _in_original_layout(actual[name], origin)
        where = (_label(makers[name]), _label(sources[origin.name]), origin.name)
        result = compare(name, wanted, found, tolerance or noise[origin.name], roundoff)
        if divergence is None and result.verdict == "mismatch":
            divergence = Divergence(*where, result.reason)
        if overflow is None and _overflows(wanted, found):
            reason = (
                f"values reach {_largest(wanted):,.0f}, and float16 ends at {_FLOAT16_MAX:,.0f}"
            )
            overflow = Divergence(*where, reason)
    patterns = _overflowing_nodes(original, expected) if overflow else ()
    return LayerReport(len(origins), divergence, overflow, patterns)


def _producers(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    nodes = (node for node in probes.sorted_nodes(model.graph) if node.op_type != "Constant")
    return {name: node for node in nodes for name in node.output if name}


def _label(node: onnx.NodeProto) -> str:
    return node.name or node.output[0]


def _in_original_layout(array: Array, origin: TensorOrigin) -> Array:
    if origin.channels is not None and array.ndim:
        is_real = np.ones(array.shape[-1], bool)
        for start, end in origin.holes:
            is_real[start:end] = False
        array = array[..., is_real][..., : origin.channels]
    return np.moveaxis(array, -1, 1) if origin.channels_last and array.ndim > 1 else array


def _largest(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0.0))


def _overflows(expected: Array, actual: Array) -> bool:
    if actual.dtype != np.float16 or actual.shape != expected.shape:
        return False
    return bool(np.any(np.isinf(actual) & np.isfinite(expected))) and (
        # An infinity inherited from an earlier layer is not this one's overflow.
        _largest(expected) > _FLOAT16_MAX / 2
    )


def _overflowing_nodes(original: onnx.ModelProto, values: Mapping[str, Array]) -> tuple[str, ...]:
    large = {name for name, array in values.items() if _largest(array) > _FLOAT16_MAX / 2}
    return tuple(
        glob.escape(_label(node))
        for node in probes.sorted_nodes(original.graph)
        if node.op_type != "Constant" and not large.isdisjoint([*node.input, *node.output])
    )
