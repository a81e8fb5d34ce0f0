"""Turn each group or instance norm into NormStatistics, and a Pointwise node that applies them.

A spelling may regroup the channels, which no layout survives. So each is first gathered into one
node, which exists only within this phase, and that node then has a layout rule like any other.
"""

import numpy as np

from onnxfuse.analysis.norms.axes import channel_axes
from onnxfuse.analysis.norms.match import Norm, match_norm
from onnxfuse.analysis.norms.trace import NORM_OPS, REDUCTIONS
from onnxfuse.analysis.views import Layout, channels_last, is_feature_map, unchanged
from onnxfuse.ir.graph import FLOAT, Constant, Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.report import Leftover, Refusal

GATHERED_NORM = "GatheredNorm"


def gather_norms(graph: Graph) -> None:
    candidates = [node for node in graph.nodes if node.kind in (*NORM_OPS, *REDUCTIONS)]
    axes = channel_axes(graph) if candidates else {}
    taken: set[Node] = set()
    for node in candidates if axes else ():
        if node in taken:
            continue
        _move_affine_out(graph, node, axes)
        found = match_norm(node, axes, graph.version)
        if isinstance(found, Norm):
            taken.update(found.nodes)
            _gather(graph, found, node.label)
        elif found is not None:
            _report(graph, node, found)
    graph.tidy()


def _report(graph: Graph, node: Node, refusal: Refusal) -> None:
    """A spelling may take its input's mean more than once."""
    siblings = node.inputs[0].readers
    if node.op in NORM_OPS or all(other.reason != refusal.reason for other in siblings):
        graph.context.report.unfused_norms.append(Leftover(node.label, refusal.reason))
    node.reason = refusal.reason


def _move_affine_out(graph: Graph, node: Node, axes: dict[Tensor, int]) -> None:
    """A scale and bias that are computed at run time, as for a chosen style, follow the norm."""
    is_per_channel = node.op == "InstanceNormalization" or (
        node.op == "GroupNormalization" and graph.version >= 21
    )
    x, *vectors = node.inputs
    if not is_per_channel or all(isinstance(vector, Constant) for vector in vectors):
        return
    if axes.get(x) != 1 or not is_feature_map(x) or not x.shape or not isinstance(x.shape[1], int):
        return
    result, shape = node.outputs[0], (1, x.shape[1], *[1] * (len(x.shape) - 2))
    y = node.outputs[0] = graph.variable(f"{result.name}_normalized", x.dtype, x.shape)
    for index, (op, neutral) in enumerate((("Mul", 1), ("Add", 0)), start=1):
        vector, values = node.inputs[index], np.full(x.shape[1], neutral, np.float32)
        node.inputs[index] = graph.constant(f"{vector.name}_neutral", values, x.dtype)
        operand: Tensor
        if isinstance(vector, Constant) and vector.shape == shape[1:2]:
            operand = graph.constant(vector.name, vector.array.reshape(shape))
        else:
            operand = graph.variable(f"{vector.name}_channels", x.dtype, shape)
            graph.reshape(vector, shape, operand).keep_fp32 = node.keep_fp32
        source = y
        y = result if op == "Add" else graph.variable(f"{result.name}_scaled", x.dtype, x.shape)
        graph.add(op, [source, operand], [y]).keep_fp32 = node.keep_fp32


def _gather(graph: Graph, norm: Norm, label: str) -> None:
    """Only the last node is replaced. The others stay for as long as something else reads them."""
    last, y = norm.nodes[-1], norm.nodes[-1].outputs[0]
    vectors = [
        graph.constant(f"{y.name}_{role}", np.array(values), FLOAT)
        for role, values in (("scale", norm.scale), ("bias", norm.bias))
    ]
    graph.remove(last)
    attrs = {"axis": norm.axis, "group_channels": norm.group_channels, "epsilon": norm.epsilon}
    node = graph.add(GATHERED_NORM, [norm.x, *vectors], [y], attrs)
    node.name, node.keep_fp32 = label, any(part.keep_fp32 for part in norm.nodes)
    node.pattern = ("InstanceNorm" if norm.group_channels == 1 else "GroupNorm",)


def place_norm(layout: Layout, node: Node) -> None:
    graph, (source, *vectors), attrs = layout.graph, node.inputs, dict(node.attrs)
    assert source.shape is not None
    rank = len(source.shape)
    order = channels_last(rank) if attrs.pop("axis") == 1 else unchanged(rank)
    x = layout.ordered(source, order, node)
    assert x.shape is not None
    norm = graph.variable(f"{node.outputs[0].name}_norm", FLOAT, (x.shape[0], 2, x.shape[-1]))
    statistics = graph.add(schema.NORM_STATISTICS, [x, *vectors], [norm], attrs)
    statistics.name = graph.context.node_names.fresh(f"{node.label}_statistics")
    statistics.keep_fp32 = node.keep_fp32
    applied = graph.add(schema.POINTWISE, [x], [layout.result(node.outputs[0], order)], {}, [node])
    applied.set_input(Input.INPUT_NORM, norm)
