"""Give a norm the scale and shift for each sample that follow it, as in AdaIN."""

from onnxfuse.analysis.features import SAMPLE_SCALE, SAMPLE_SHIFT
from onnxfuse.ir.graph import Graph, Node, Shape, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input


def fold_sample_affines(graph: Graph) -> None:
    for applied in graph.nodes:
        norm = applied.input(Input.INPUT_NORM) if applied.kind == schema.POINTWISE else None
        if norm is not None and norm.producer is not None:
            for op, position in (("Mul", SAMPLE_SCALE), ("Add", SAMPLE_SHIFT)):
                _fold(graph, norm.producer, applied, op, position)
    graph.tidy()


def _fold(graph: Graph, statistics: Node, applied: Node, op: str, position: int) -> None:
    y = applied.outputs[0]
    node = y.sole_reader
    if node is None or node.kind != op or y.shape is None:
        return
    operand = node.inputs[node.inputs[0] is y]
    if not _is_per_sample(operand, y.shape) or operand.dtype != statistics.inputs[0].dtype:
        return
    result = node.outputs[0]
    statistics.set_input(position, operand)
    statistics.keep_fp32 = applied.keep_fp32 = applied.keep_fp32 or node.keep_fp32
    graph.remove(node)
    applied.outputs[0], result.in_region = result, True
    applied.pattern += ("Scale" if op == "Mul" else "Bias",)


def _is_per_sample(operand: Tensor, x: Shape) -> bool:
    """Whether the operand is computed, and has x's channels once or for each of its samples."""
    if not isinstance(operand, Variable) or not 2 <= len(operand.shape or ()) <= len(x):
        return False
    rows, *positions, channels = (*[1] * len(x), *(operand.shape or ()))[-len(x) :]
    return rows in (1, x[0]) and set(positions) == {1} and channels == x[-1]
