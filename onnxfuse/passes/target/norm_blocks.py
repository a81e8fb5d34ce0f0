"""Move a norm into the convs around it: its statistics into one, and its scale into the next.

Types are final by now, so a norm that is kept in float32 takes no conv with it, and none is
applied to a value that has been narrowed for the conv's sake. The library decides for each size
whether either part runs in the conv's kernel.
"""

from onnxfuse.analysis.features import features
from onnxfuse.analysis.prologues import prologue_of, take_prologue
from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs

_WITHOUT_STATISTICS = {"norm_group_channels", "pool_kernel_shape", "output_layout", "output_float"}


@needs(types_are_final)
def fuse_norms(graph: Graph) -> None:
    for node in graph.nodes:
        if node.kind in schema.CONV_OPS:
            _take_norm(graph, node)
        elif node.kind == schema.NORM_STATISTICS:
            _join_producer(graph, node)
    graph.tidy()


def _take_norm(graph: Graph, conv: Node) -> None:
    applied = prologue_of(conv, {"input_norm"})
    if applied is None or applied.input(Input.INPUT_NORM) is None:
        return
    if applied.outputs[0].dtype == conv.inputs[Input.W].dtype:
        take_prologue(graph, conv, applied)
        graph.context.report.blocks["norm applied by the convolution that reads it"] += 1


def _join_producer(graph: Graph, statistics: Node) -> None:
    x, *operands = statistics.inputs
    conv = _before_reshapes(x).producer
    if conv is None or conv.kind not in schema.CONV_OPS or features(conv) & _WITHOUT_STATISTICS:
        return
    if _depends_on(operands, conv):
        return
    for position, tensor in enumerate(operands, start=Input.NORM_SCALE):
        if tensor.name:
            conv.set_input(position, tensor)
    conv.attrs |= {f"norm_{name}": statistics.attrs[name] for name in schema.NORM_ATTRIBUTES}
    norm = statistics.outputs[0]
    graph.remove(statistics)
    conv.outputs.append(norm)
    conv.pattern += ("Statistics",)
    graph.context.report.blocks["norm's statistics from the convolution that it reads"] += 1


def _before_reshapes(x: Tensor) -> Tensor:
    """Statistics do not depend on how the positions are arranged, as an image or as tokens."""
    while (node := x.producer) and node.kind in ("Reshape", "Squeeze", "Unsqueeze"):
        old, new = node.inputs[0].shape, x.shape
        if not old or not new or (old[0], old[-1]) != (new[0], new[-1]):
            break
        x = node.inputs[0]
    return x


def _depends_on(tensors: list[Tensor], node: Node) -> bool:
    """Whether the node must run before one of the tensors exists, so that it cannot read it."""
    found = [tensor.producer for tensor in tensors]
    seen = {None, *found}
    for current in found:  # The list grows as it is read.
        for tensor in current.inputs if current else ():
            if tensor.producer not in seen:
                seen.add(tensor.producer)
                found.append(tensor.producer)
    return node in seen
