"""Move Inception's 3x3 mean behind the 1x1 convolution that narrows its result.

Both are linear, so `activation(W mean(x) + b)` is `activation(8 mean((W / 8) x) + b)`, whose mean
has only the filters. The bias waits until after it, since the padding would not have it. The
factor is exact, and leaves room in float16 for a lone pixel that the mean would have flattened.
"""

import math

import numpy as np

from onnxfuse.analysis.channel_ranges import width
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.analysis.numerics import SMALLEST_NORMAL, numpy_type, peaks
from onnxfuse.ir.graph import FLOAT, FLOAT_TYPES, Graph, Node
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs
from onnxfuse.passes.target.block_kernels import has_one_tap
from onnxfuse.passes.target.blocks import SIMPLE_FEATURES

_WINDOW = [3, 3]
_HEADROOM = 8
_ACTIVATION = ("activation", "activation_params")
# At stride 1 no window overhangs, so the last two change nothing.
_POOL_FEATURES = {
    *("X", "mode", "kernel_shape", "strides", "dilations", "pads", "auto_pad"),
    *("count_include_pad", "count_overhang", "ceil_mode"),
}
_FEWEST_CHANNELS_PER_FILTER = 3
# A pool gets through about this much input in the time of one more launch.
_BYTES_PER_LAUNCH = 4 << 20


@needs(types_are_final)
def delay_pools(graph: Graph) -> None:
    for pool in list(graph.nodes):
        conv = _narrowing_reader(pool) if _is_sliding_mean(pool) else None
        if conv is not None and (_is_box_filter(pool) or _pays_for_a_launch(conv)):
            _swap(graph, pool, conv)
    graph.tidy()


def _is_sliding_mean(node: Node) -> bool:
    attrs = node.attrs
    return (
        node.kind == schema.POOL
        and features(node) <= _POOL_FEATURES
        and attrs["mode"] == "average"
        and list(attrs["kernel_shape"]) == _WINDOW
        and {*attrs.get("strides", ()), *attrs.get("dilations", ())} <= {1}
    )


def _narrowing_reader(pool: Node) -> Node | None:
    x, conv = pool.inputs[0], pool.outputs[0].sole_reader
    if conv is None or conv.kind != schema.FUSED_CONV or not features(conv) <= SIMPLE_FEATURES:
        return None
    if not has_one_tap(conv) or set(conv.attrs["strides"]) != {1}:
        return None
    y, weight = conv.outputs[0], conv.inputs[Input.W]
    if not x.dtype == weight.dtype == y.dtype in FLOAT_TYPES:
        return None
    if not 0 < _FEWEST_CHANNELS_PER_FILTER * width(y) <= width(x):
        return None
    # Divided, a typical filter's largest weight must still be a normal number.
    largest = np.median(peaks(np.asarray(conv.constant(Input.W))))
    return conv if largest / _HEADROOM >= SMALLEST_NORMAL[y.dtype] else None


def _is_box_filter(pool: Node) -> bool:
    """Whether it divides by 9 at every pixel of its input, as a depthwise convolution can."""
    return bool(pool.attrs.get("count_include_pad")) and list(pool.attrs.get("pads", ())) == [1] * 4


def _pays_for_a_launch(conv: Node) -> bool:
    """Two passes over the filters take the place of one over the channels."""
    y = conv.outputs[0]
    pixels = math.prod(size if isinstance(size, int) else 1 for size in (y.shape or ())[:-1])
    spared = weight_shape(conv)[-1] - 2 * width(y)
    return pixels * spared * numpy_type(y.dtype).itemsize >= _BYTES_PER_LAUNCH


def _swap(graph: Graph, pool: Node, conv: Node) -> None:
    x, y, bias = pool.inputs[0], conv.outputs[0], conv.input(Input.B)
    filters = width(y)
    weight = np.asarray(conv.constant(Input.W))
    divided = (weight.astype(np.float32) / _HEADROOM).astype(weight.dtype)
    product = graph.variable(f"{y.name}_product", y.dtype, (*(x.shape or ())[:-1], filters))
    activation = {name: conv.attrs.pop(name) for name in _ACTIVATION if name in conv.attrs}
    conv.inputs = [x, graph.constant(f"{conv.name}_weights", divided, y.dtype)]
    conv.outputs[0] = product
    if _is_box_filter(pool):
        taps = np.full((filters, *_WINDOW, 1), _HEADROOM / math.prod(_WINDOW), np.float32)
        box = graph.constant(f"{pool.name}_taps", taps, y.dtype)
        attrs = {"strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4, "group": filters}
        node = graph.add(schema.FUSED_CONV, [product, box, bias], [y], attrs | activation, [pool])
        node.pattern = ("AveragePool",)
    else:
        mean = graph.variable(f"{y.name}_mean", y.dtype, y.shape)
        pool.inputs[0], pool.outputs[0] = product, mean
        factors = graph.constant(f"{y.name}_factors", np.full(filters, float(_HEADROOM)), FLOAT)
        graph.add(schema.POINTWISE, [mean, factors, bias], [y], activation)
    graph.context.report.blocks["average pool behind its convolution"] += 1
