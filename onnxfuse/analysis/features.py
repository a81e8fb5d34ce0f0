"""What a node of one of our ops uses, in the names of its specification."""

from onnxfuse.ir.graph import Constant, Node
from onnxfuse.ops import schema

# Positions among NormStatistics' inputs, and all those that have the type of its X.
SAMPLE_SCALE, SAMPLE_SHIFT = 3, 4
NORM_DATA = (0, SAMPLE_SCALE, SAMPLE_SHIFT)


def features(node: Node) -> set[str]:
    """The names of the inputs and attributes that the node has.

    A pass compares them with those that it handles, and so refuses one that is added later.
    """
    names = dict(enumerate(schema.SPECS[node.op].inputs))
    given = node.inputs[:1] if node.op == schema.CHANNEL_CONCAT else node.inputs
    inputs = (names.get(i) or f"input {i}" for i, tensor in enumerate(given) if tensor.name)
    return {*inputs, *node.attrs}


def weight_shape(node: Node) -> tuple[int, ...]:
    weight = node.inputs[schema.Input.W]
    assert isinstance(weight, Constant)
    return weight.shape
