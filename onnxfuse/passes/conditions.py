"""What a phase promises, or a pass relies on. Each returns what is wrong with a node, or None."""

import onnx

from onnxfuse.analysis.convs import FUSED_OP, ConvForm, match_conv
from onnxfuse.analysis.features import features
from onnxfuse.ir.graph import FLOAT, Constant, Graph, Node
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input


def convs_are_ours(graph: Graph, node: Node) -> str | None:
    if node.kind in FUSED_OP and isinstance(match_conv(node), ConvForm):
        return "can be fused, but is still a standard op"
    return fits_specification(graph, node)


def epilogues_are_empty(graph: Graph, node: Node) -> str | None:
    if node.kind in schema.WEIGHTED_OPS and features(node) & {"Z", "activation"}:
        return "already has an epilogue"
    return fits_specification(graph, node)


def fits_specification(graph: Graph, node: Node) -> str | None:
    if node.domain != schema.DOMAIN:
        return None
    spec = schema.SPECS[node.op]
    unknown = features(node) - {*spec.inputs, *spec.attributes}
    return f"has {', '.join(sorted(unknown))}, which its op does not" if unknown else None


def types_are_final(graph: Graph, node: Node) -> str | None:
    if node.kind in schema.TUNABLE_OPS:
        weight = node.inputs[Input.W]
        assert isinstance(weight, Constant)
        stored, read = (node.input(Input.OUTPUT_LIKE) or weight).dtype, node.inputs[Input.X].dtype
        if node.outputs[0].dtype != stored or read not in (
            FLOAT,
            weight.dtype,
            onnx.TensorProto.UINT8,
        ):
            return "mixes element types"
        if graph.context.target_type not in (0, weight.dtype) and not node.reason:
            return "has not been converted to the chosen precision"
    return fits_specification(graph, node)
