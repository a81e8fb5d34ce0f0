"""Range checks and float64 arithmetic on constants."""

import numpy as np
import onnx

from onnxfuse.ir.graph import BFLOAT16, FLOAT, FLOAT16, Array, Constant, Graph, Node

_CHUNK_ELEMENTS = 1 << 20
# Only float16 has subnormals within reach.
SMALLEST_NORMAL = {FLOAT16: 2**-14, BFLOAT16: 0.0, FLOAT: 0.0}
LARGEST = {FLOAT16: 65504.0, BFLOAT16: 3.38e38, FLOAT: 3.4028235e38}


def numpy_type(dtype: int) -> np.dtype[np.generic]:
    return onnx.helper.tensor_dtype_to_np_dtype(dtype)


def type_name(dtype: int) -> str:
    return numpy_type(dtype).name


def peaks(weight: Array) -> Array:
    """The largest magnitude in each slice along the first axis, as float64."""
    rows = weight.reshape(len(weight), -1)
    if rows.dtype.itemsize == 2:  # Magnitudes order as their bits do, and integers are faster.
        return np.asarray((rows.view(np.uint16) & 0x7FFF).max(axis=1).view(rows.dtype), np.float64)
    return np.asarray(np.maximum(rows.max(axis=1), -rows.min(axis=1)), np.float64)


def in_range(values: Array, dtype: int, *, is_addend: bool = False) -> bool:
    """Whether no value overflows `dtype`, and the largest loses at most three bits in it.

    An addend needs no bits of its own, since it is rounded with the sum.
    """
    if values.size == 0:
        return True
    peak = float(peaks(values.reshape(1, -1))[0])
    smallest = 0 if is_addend else SMALLEST_NORMAL[dtype] / 8
    return peak == 0 or smallest <= peak <= LARGEST[dtype]


def scale_filters(graph: Graph, name: str, constant: Constant, scale: Array) -> Constant:
    """Multiply each filter by its scale in float64. Narrowing waits for the final type."""
    weight = constant.array
    is_final = graph.context.target_type in (0, constant.dtype)
    result = np.empty(weight.shape, weight.dtype if is_final else np.float32)
    step = max(1, _CHUNK_ELEMENTS * len(weight) // weight.size)
    factors = scale.reshape(-1, *[1] * (weight.ndim - 1))
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        result[rows] = weight[rows].astype(np.float64) * factors[rows]
    return graph.constant(name, result, constant.dtype)


def batch_norm_affine(node: Node) -> tuple[Array, Array] | None:
    """The scale and shift of an inference BatchNormalization with constant statistics."""
    shape = node.inputs[0].shape
    training = node.attrs.get("training_mode") or any(t.name for t in node.outputs[1:])
    if training or not node.attrs.get("spatial", 1) or shape is None or len(shape) < 2:
        return None
    vectors = [t for t in node.inputs[1:] if isinstance(t, Constant) and len(t.shape) == 1]
    sizes = {vector.shape[0] for vector in vectors}
    if len(vectors) != 4 or sizes != {shape[1]}:
        return None
    gamma, beta, mean, variance = (vector.array.astype(np.float64) for vector in vectors)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        shift = beta - mean * scale
    return (scale, shift) if in_range(np.stack([scale, shift]), FLOAT) else None
