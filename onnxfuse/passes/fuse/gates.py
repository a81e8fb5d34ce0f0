"""Move a squeeze-excite multiply into the Pointwise node that reads it, as its `input_gate`."""

from onnxfuse.analysis.chains import fits_input_gate
from onnxfuse.analysis.features import features
from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

_ON_X = {"W", "B", "activation", "activation_params", "slope", "frequency"}
_ON_Z = {"residual_activation", "residual_activation_params"}
_ON_RESULT = {"activation2", "activation2_params", "slope2", "frequency2", "scale", "shift"}
_TAKES_GATE = {"X", "Z", "residual", *_ON_X, *_ON_Z, *_ON_RESULT}


def fuse_gates(graph: Graph) -> None:
    for node in graph.nodes:
        if node.kind != schema.POINTWISE or not features(node) <= _TAKES_GATE:
            continue
        x, z = node.inputs[Input.X], node.input(Input.Z)
        if multiply := _gating(x):
            _absorb(graph, node, multiply)
        elif z is not None and _commutes(node, z) and (multiply := _gating(z)):
            node.inputs[Input.Z] = x
            _absorb(graph, node, multiply)
    graph.tidy()


def _gating(product: Tensor) -> Node | None:
    """The tensor's producer, if that only multiplies by a gate, and for one reader."""
    node = product.producer
    if node is None or node.kind != schema.POINTWISE or product.sole_reader is None:
        return None
    if features(node) != {"X", "Z", "residual"} or node.attrs["residual"] != "Mul":
        return None
    return node if fits_input_gate(node.inputs[Input.Z], node.inputs[Input.X]) else None


def _is_plain(node: Node) -> bool:
    """Whether X and Z meet as they are."""
    return not features(node) & (_ON_X | _ON_Z)


def _commutes(node: Node, z: Tensor) -> bool:
    """Whether X and Z may change places. The per-channel vectors are as long as X is wide."""
    x = node.inputs[Input.X]
    return _is_plain(node) and (x.shape or ())[-1:] == (z.shape or ())[-1:]


def _absorb(graph: Graph, node: Node, multiply: Node) -> None:
    node.inputs[Input.X] = multiply.inputs[Input.X]
    node.set_input(Input.INPUT_GATE, multiply.inputs[Input.Z])
    node.pattern = ("Gate", *node.pattern)
    node.keep_fp32 |= multiply.keep_fp32
    graph.remove(multiply)
