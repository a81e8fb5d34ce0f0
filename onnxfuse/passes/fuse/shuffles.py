"""Make each pixel shuffle the store of the conv before it, or else one Transpose."""

import math

import numpy as np

from onnxfuse.analysis.features import features
from onnxfuse.analysis.pixels.shuffles import PIXEL_SHUFFLE
from onnxfuse.analysis.views import permute
from onnxfuse.ir.graph import Array, Constant, Dim, Graph, Node, Shape, Tensor, Variable
from onnxfuse.ir.reshaping import add_scaled_shape, add_shape, constant_target, forget_stale_sizes
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.report import Refusal


def fuse_shuffles(graph: Graph) -> None:
    shuffles = [node for node in graph.nodes if node.kind == PIXEL_SHUFFLE]
    if shuffles:
        forget_stale_sizes(graph)
    for node in shuffles:
        conv = _storing_conv(node)
        if isinstance(conv, Node):
            _store_shuffled(graph, conv, node)
        elif node.attrs["spreads"]:
            _spread(graph, node).reason = f"it does the shuffle {node.label!r}: {conv.reason}"
        else:
            _pack(graph, node).reason = f"it does the unshuffle {node.label!r}: {conv.reason}"
    graph.tidy()


def _is_sorted(order: Array) -> bool:
    return bool((order == np.arange(len(order))).all())


def _storing_conv(shuffle: Node) -> Node | Refusal:
    x = shuffle.inputs[0]
    conv = x.producer
    if not shuffle.attrs["spreads"]:
        return Refusal("not only ungrouped, undilated, zero-padded convolutions read it")
    if conv is None or conv.kind not in schema.CONV_OPS or "shuffle" in conv.attrs:
        return Refusal("no convolution makes its input")
    if x.sole_reader is None:
        return Refusal("its input has other readers")
    if not _is_sorted(shuffle.attrs["order"]) and (
        "Z" in features(conv) or conv.attrs["group"] > 1
    ):
        return Refusal("the groups or the residual of the convolution before it fix its filters")
    return conv


def _store_shuffled(graph: Graph, conv: Node, shuffle: Node) -> None:
    order, y = shuffle.attrs["order"], shuffle.outputs[0]
    for index in () if _is_sorted(order) else (Input.W, *schema.OUTPUT_VECTORS):
        if isinstance(constant := conv.input(index), Constant):
            name = f"{constant.name}_shuffled"
            conv.inputs[index] = graph.constant(name, constant.array[order], constant.dtype)
    conv.attrs["shuffle"] = list(shuffle.attrs["factors"])
    conv.pattern += ("Shuffle",)
    conv.keep_fp32 |= shuffle.keep_fp32
    graph.remove(shuffle)
    conv.outputs[0] = y


class _Spelling:
    """Adds the nodes that stand for one shuffle."""

    def __init__(self, graph: Graph, shuffle: Node) -> None:
        self.graph, self.x, self.y = graph, shuffle.inputs[0], shuffle.outputs[0]
        self.factors, self.order = shuffle.attrs["factors"], shuffle.attrs["order"]
        self.channels = len(self.order) // math.prod(self.factors)
        self.keep_fp32 = shuffle.keep_fp32
        graph.remove(shuffle)

    def variable(self, role: str, shape: Shape | None) -> Variable:
        return self.graph.variable(f"{self.y.name}_{role}", self.y.dtype, shape)

    def add(self, op: str, inputs: list[Tensor], y: Variable, **attrs: list[int]) -> Node:
        node = self.graph.add(op, inputs, [y], attrs)
        node.keep_fp32 = self.keep_fp32
        return node

    def gather(self, x: Tensor, order: Array, y: Variable) -> Variable:
        indices = self.graph.constant(f"{y.name}_channels", order.astype(np.int32))
        self.add(schema.CHANNEL_GATHER, [x, indices], y)
        return y

    def keeping(self, axes: int, *rest: int) -> Tensor:
        return self.graph.ints(f"{self.y.name}_shape", [*[0] * axes, *rest])

    def target(self, y: Variable, axes: list[int], rows: list[tuple[int, int, int]]) -> Tensor:
        """The shape of y. Where it is open, it is computed from these axes of the input's."""
        assert y.shape is not None
        if (target := constant_target(y.shape[:1], y.shape)) is not None:
            return self.graph.ints(f"{y.name}_shape", target)
        return add_scaled_shape(self.graph, add_shape(self.graph, self.x), rows, axes)


def _spread(graph: Graph, shuffle: Node) -> Node:
    spelling = _Spelling(graph, shuffle)
    x, y, factors, channels = spelling.x, spelling.y, spelling.factors, spelling.channels
    assert x.shape is not None
    count = len(factors)
    if not _is_sorted(spelling.order):
        x = spelling.gather(x, spelling.order, spelling.variable("sorted", x.shape))
    split = spelling.variable("split", (*(x.shape or ())[:-1], *factors, channels))
    spelling.add("Reshape", [x, spelling.keeping(1 + count, *factors, channels)], split)
    perm = (0, *(axis for i in range(1, count + 1) for axis in (i, count + i)), 2 * count + 1)
    moved = spelling.variable("moved", permute(split.shape, perm))
    transpose = spelling.add("Transpose", [split], moved, perm=list(perm))
    rows = [(1, 0, 1), *((factor, 0, 1) for factor in factors), (0, channels, 1)]
    spelling.add("Reshape", [moved, spelling.target(y, list(range(count + 2)), rows)], y)
    return transpose


def _pack(graph: Graph, shuffle: Node) -> Node:
    spelling = _Spelling(graph, shuffle)
    x, y, factors, order = spelling.x, spelling.y, spelling.factors, spelling.order
    assert y.shape is not None
    count = len(factors)
    shape: list[Dim] = [y.shape[0]]
    axes, rows = [0], [(1, 0, 1)]
    for axis, factor in enumerate(factors, 1):
        shape += [y.shape[axis], factor]
        axes += [axis, axis]
        rows += [(1, 0, factor), (0, factor, 1)]
    split = spelling.variable("split", (*shape, spelling.channels))
    target = spelling.target(split, [*axes, count + 1], [*rows, (1, 0, 1)])
    spelling.add("Reshape", [x, target], split)
    perm = (0, *range(1, 2 * count, 2), *range(2, 2 * count + 1, 2), 2 * count + 1)
    moved = spelling.variable("moved", permute(split.shape, perm))
    transpose = spelling.add("Transpose", [split], moved, perm=list(perm))
    merged = y if _is_sorted(order) else spelling.variable("sorted", y.shape)
    spelling.add("Reshape", [moved, spelling.keeping(1 + count, len(order))], merged)
    if merged is not y:
        spelling.gather(merged, np.argsort(order), y)
    return transpose
