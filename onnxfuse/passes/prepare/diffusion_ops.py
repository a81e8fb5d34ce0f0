"""Spell in standard ops what ONNX Runtime's optimizer for diffusion models puts around convs.

Its attention ops stay as they are, and get their shapes here so that what follows them is known.
"""

from collections.abc import Callable

import numpy as np

from onnxfuse.analysis.views import channels_last, inverse
from onnxfuse.ir.graph import FLOAT, FLOAT_TYPES, Constant, Graph, Node, Shape, Tensor, Variable
from onnxfuse.passes.prepare.spelling import Spelling

CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_LAYER_NORM_OPSET = 17
_IMAGE_RANK = 4


def _to_channels_first(spelling: Spelling, x: Tensor, rank: int) -> Tensor:
    if isinstance(x, Variable) and x.shape is None:  # The op takes no other rank.
        x.dtype = x.dtype or spelling.dtype
        x.shape = tuple(spelling.graph.context.symbol() for _ in range(rank))
    perm = inverse(channels_last(rank))
    if isinstance(x, Constant):
        values = np.ascontiguousarray(x.array.transpose(perm))
        return spelling.graph.constant(f"{x.name}_channels_first", values, x.dtype)
    before = x.producer
    if before and before.kind == "Transpose" and inverse(before.attrs.get("perm", ())) == perm:
        return before.inputs[0]  # A Pad or a Resize is then next to the conv that can take it.
    return spelling.op("Transpose", x, perm=list(perm))


def _has_rank(tensor: Tensor | None, *ranks: int) -> bool:
    return tensor is not None and (tensor.shape is None or len(tensor.shape) in ranks)


def _nhwc_conv(spelling: Spelling, node: Node) -> None:
    rank = len(node.inputs[1].shape or ())
    if rank < 3 or not _has_rank(node.input(0), rank) or len(node.outputs) != 1:
        return
    x, weight = (_to_channels_first(spelling, tensor, rank) for tensor in node.inputs[:2])
    attrs = {name: value for name, value in node.attrs.items() if name in CONV_ATTRIBUTES}
    y = spelling.op("Conv", x, weight, node.input(2), **attrs)
    spelling.named = y.producer
    spelling.op("Transpose", y, perm=list(channels_last(rank)))


def _group_norm(spelling: Spelling, node: Node) -> None:
    """GroupNorm and SkipGroupNorm. Their scale and bias may be float32 whatever the input is."""
    op, (x, gamma, beta, skip, bias) = spelling.op, map(node.input, range(5))
    groups, is_last = node.attrs.get("groups"), node.attrs.get("channels_last", 1)
    channels = gamma.shape[0] if gamma and gamma.shape and len(gamma.shape) == 1 else None
    if x is None or gamma is None or beta is None or not isinstance(channels, int):
        return
    if not isinstance(groups, int) or groups < 1 or channels % groups or beta.shape != gamma.shape:
        return
    if node.attrs.get("activation") not in (0, 1) or not _has_rank(x, _IMAGE_RANK):
        return
    if node.op == "SkipGroupNorm" and (skip is None or len(skip.shape or ()) not in (2, 4)):
        return
    _assume_channels(spelling.graph, x, -1 if is_last else 1, channels)
    per_channel = [1, 1, channels] if is_last else [channels, 1, 1]
    if skip is not None:
        is_row = len(skip.shape or ()) == 2
        x = op("Add", x, op("Reshape", skip, [0, *per_channel]) if is_row else skip)
        x = x if bias is None else op("Add", x, op("Reshape", bias, per_channel))
        spelling.further[1] = x
    x = op("Transpose", x, perm=list(inverse(channels_last(_IMAGE_RANK)))) if is_last else x
    ones, zeros = (
        spelling.graph.constant(f"{node.label}_{name}", np.full(groups, value, np.float32))
        for name, value in (("ones", 1), ("zeros", 0))
    )
    grouped = op("Reshape", op("Cast", x, to=FLOAT), [0, groups, -1])
    y = op("InstanceNormalization", grouped, ones, zeros, epsilon=node.attrs.get("epsilon", 1e-5))
    spelling.named = y.producer
    y = op("Reshape", y, op("Shape", x))
    for kind, vector in (("Mul", gamma), ("Add", beta)):
        y = op(kind, y, op("Reshape", op("Cast", vector, to=FLOAT), [channels, 1, 1]))
    y = op("Cast", y, to=spelling.dtype)
    y = op("Mul", y, op("Sigmoid", y)) if node.attrs["activation"] else y
    if is_last:
        op("Transpose", y, perm=list(channels_last(_IMAGE_RANK)))


def _assume_channels(graph: Graph, x: Tensor, axis: int, channels: int) -> None:
    """A norm can only run on an image with as many channels as it has scales."""
    if isinstance(x, Variable):
        shape = list(x.shape or [graph.context.symbol() for _ in range(_IMAGE_RANK)])
        shape[axis] = channels if isinstance(shape[axis], str) else shape[axis]
        x.shape = tuple(shape)


def _bias_add(spelling: Spelling, node: Node) -> None:
    if len(node.inputs) == 3 and all(tensor.name for tensor in node.inputs):
        x, bias, skip = node.inputs
        spelling.op("Add", spelling.op("Add", x, bias), skip)


def _skip_layer_norm(spelling: Spelling, node: Node) -> None:
    """The sum can then join the epilogue of the product before it."""
    x, skip, gamma, beta, bias = map(node.input, range(5))
    has_statistics = any(t.readers or t.is_output for t in node.outputs[1:3])
    has_convs = any(other.op in ("Conv", "NhwcConv") for other in spelling.graph.nodes)
    if spelling.graph.version < _LAYER_NORM_OPSET or has_statistics or not has_convs:
        return
    if x is None or skip is None or gamma is None or gamma.dtype != x.dtype:
        return
    total = spelling.op("Add", x if bias is None else spelling.op("Add", x, bias), skip)
    spelling.further[3] = total
    epsilon = node.attrs.get("epsilon", 1e-12)
    spelling.named = spelling.op("LayerNormalization", total, gamma, beta, epsilon=epsilon).producer


SPELLINGS: dict[str, Callable[[Spelling, Node], None]] = {
    "BiasAdd": _bias_add,
    "GroupNorm": _group_norm,
    "NhwcConv": _nhwc_conv,
    "SkipGroupNorm": _group_norm,
    "SkipLayerNormalization": _skip_layer_norm,
}


def describe_result(node: Node) -> None:
    """Give a type and a shape to the results of an op that stays, where they follow from it."""
    x = node.input(0)
    if x is None or x.dtype not in FLOAT_TYPES or not x.shape:
        return
    shape = _result_shape(node, x.shape)
    for y in node.outputs[::3] if node.op == "SkipLayerNormalization" else node.outputs[:1]:
        if shape is not None and y.name:
            y.dtype, y.shape = x.dtype, shape


def _result_shape(node: Node, x: Shape) -> Shape | None:
    second, third = (tensor and tensor.shape for tensor in map(node.input, (1, 2)))
    if node.op in ("SkipLayerNormalization", "Gelu", "FastGelu", "QuickGelu", "BiasGelu"):
        return x
    if node.op == "BiasSplitGelu" and isinstance(x[-1], int):
        return *x[:-1], x[-1] // 2
    if node.op == "Attention" and len(x) == 3 and second and isinstance(second[-1], int):
        sizes = node.attrs.get("qkv_hidden_sizes") or [second[-1] // 3]
        return *x[:2], sizes[-1]
    if node.op == "MultiHeadAttention":
        # Packed operands are [batch, tokens, heads, 2 or 3, head size].
        if len(x) == 5 and isinstance(x[2], int) and isinstance(x[4], int):
            return *x[:2], x[2] * x[4]
        if len(x) == 3 and second and len(second) == 5:
            return x
        if len(x) == 3 and third and len(third) == 3:
            return *x[:2], third[-1]
    return None
