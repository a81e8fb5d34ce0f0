"""Which Pointwise nodes the conv that reads them can run as its prologue, and how it is told to."""

from onnxfuse.analysis.features import features
from onnxfuse.ir.graph import Graph, Node
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input

# Where a conv has each input of a Pointwise node.
_PLACES = {
    Input.X: Input.X,
    Input.W: Input.INPUT_SCALE,
    Input.B: Input.INPUT_SHIFT,
    Input.Z: Input.INPUT_GATE,
    Input.SLOPE: Input.INPUT_SLOPE,
    Input.FREQUENCY: Input.INPUT_FREQUENCY,
    Input.INPUT_NORM: Input.INPUT_NORM,
}
_ACTIVATION = ("activation", "activation_params")


def prologue_of(conv: Node, allowed: set[str]) -> Node | None:
    """The Pointwise node that only this conv reads, if it has just an activation and `allowed`."""
    x = conv.inputs[Input.X]
    node = x.producer
    if node is None or node.kind != schema.POINTWISE or x.sole_reader is not conv:
        return None
    if any(name.startswith("input_") for name in features(conv)):
        return None
    vectors = ("slope", "frequency") if node.attrs.get("activation") == "Snake" else ()
    return node if features(node) <= {"X", *_ACTIVATION, *vectors, *allowed} else None


def take_prologue(graph: Graph, conv: Node, pointwise: Node) -> None:
    for source, target in _PLACES.items():
        if (tensor := pointwise.input(source)) is not None:
            conv.set_input(target, tensor)
    for name in _ACTIVATION:
        if name in pointwise.attrs:
            conv.attrs[f"input_{name}"] = pointwise.attrs[name]
    steps = ("Gate" if step == "Mul" else step for step in pointwise.pattern)
    conv.pattern = (*steps, *conv.pattern)
    conv.keep_fp32 |= pointwise.keep_fp32
    graph.remove(pointwise)
