"""Put a barrier in each pattern that ONNX Runtime's default rewrites are known to get wrong.

A barrier is an Unsqueeze and a Squeeze. Neither copies, and ONNX Runtime keeps them, whereas it
drops an Identity and merges a Reshape into a Transpose.
"""

from collections.abc import Iterator

from onnxfuse.analysis.op_kinds import ELEMENTWISE
from onnxfuse.ir.graph import BFLOAT16, FLOAT16, FLOAT_TYPES, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema

# How many elementwise ops the Transpose optimizer is taken to push a Transpose through.
_MAX_PUSHED = 3


def shield_from_rewrites(graph: Graph) -> None:
    barriers: dict[Tensor, Tensor] = {}
    exposed = [(node, index) for node in graph.nodes for index in _exposed_inputs(node)]
    for node, index in exposed:
        tensor = node.inputs[index]
        if tensor not in barriers:
            barriers[tensor] = _barrier(graph, tensor)
        node.inputs[index] = barriers[tensor]
    graph.tidy()


def is_shielded(graph: Graph, node: Node) -> str | None:
    exposed = next(_exposed_inputs(node), None)
    return None if exposed is None else f"reads {node.inputs[exposed].name!r} without a barrier"


def _exposed_inputs(node: Node) -> Iterator[int]:
    first_capture = len(node.inputs) - sum(len(graph.captured) for graph in node.graphs)
    renames = any(map(_gets_generated_names, node.graphs))
    for index, tensor in enumerate(node.inputs):
        maker = tensor.producer
        if maker is None or tensor.dtype not in FLOAT_TYPES or _is_barrier(maker):
            continue
        if index >= first_capture:
            yield from [index] * renames
        elif _breaks_matmul(node, tensor) or (maker.kind == "Cast" and _breaks_norm(node, maker)):
            yield index


def _gets_generated_names(graph: Graph) -> bool:
    """Whether ONNX Runtime will name tensors in a subgraph, as it inlines or moves nodes.

    Those names are unique only within their graph. If common-subexpression elimination replaces a
    captured tensor by an outer one with such a name, the subgraph reads its own tensor instead.
    """
    nodes = (node for inner in graph.walk() for node in inner.nodes)
    return any(node.domain == schema.DOMAIN or node.kind == "Transpose" for node in nodes)


def _breaks_matmul(node: Node, operand: Tensor) -> bool:
    """MatmulTransposeFusion swaps a Transpose and a Cast before it knows whether it can fuse them.

    It cannot if the first axis moves and the operands' ranks differ, and the process then crashes.
    The CPU provider adds the Cast itself before a float16 MatMul. The CUDA provider cannot load
    the swapped nodes in bfloat16, and other rewrites may bring a Transpose to any such Cast.
    """
    maker = operand.producer
    if node.kind == schema.FUSED_GEMM:  # Without the library, it is its body's MatMul.
        is_cast = operand.dtype == FLOAT16 or (maker is not None and maker.kind == "Cast")
        return operand is node.inputs[0] and is_cast and _moves_first_axis(operand, _MAX_PUSHED)
    if node.kind != "MatMul" or maker is None:
        return False
    if maker.kind == "Cast" and maker.inputs[0].dtype == BFLOAT16:
        return True
    left, right = (tensor.shape for tensor in node.inputs)
    if left is not None and right is not None and len(left) == len(right):
        return False
    is_cast = maker.kind == "Cast" or operand.dtype == FLOAT16
    return is_cast and _moves_first_axis(operand, _MAX_PUSHED)


def _moves_first_axis(tensor: Tensor, depth: int) -> bool:
    node, shape = tensor.producer, tensor.shape
    if node is None or (shape is not None and len(shape) < 3):
        return False
    if node.kind == "Transpose":
        return bool(node.attrs.get("perm", [1])[0])
    if node.kind == "Reshape":  # One that moves only axes of size 1 counts as a Transpose.
        before = node.inputs[0].shape or ()
        return shape is not None and before[:1] != shape[:1] and _sizes(before) == _sizes(shape)
    is_open = depth > 0 and node.kind in ELEMENTWISE
    return is_open and any(_moves_first_axis(t, depth - 1) for t in node.inputs)


def _sizes(shape: tuple[int | str, ...]) -> tuple[int, list[int | str]]:
    return len(shape), [size for size in shape if size != 1]


def _breaks_norm(node: Node, cast: Node) -> bool:
    """The fusions of a spelled norm or GELU take in the Casts before and inside it.

    The fused node then has one type for its input and another for its scale. LayerNormalization
    refuses that, and SimplifiedLayerNormalization has such kernels only for float16.
    """
    source, readers = cast.inputs[0], {reader.kind for reader in cast.outputs[0].readers}
    if node.kind in ("ReduceMean", "Sub") and {"ReduceMean", "Sub"} <= readers:
        return True
    if node.kind in ("Pow", "Mul", "Div") and "Div" in readers and readers & {"Pow", "Mul"}:
        return source.dtype == BFLOAT16
    maker = source.producer
    if node.kind != "Mul" or maker is None or maker.kind != "Div":
        return False
    root = maker.inputs[1].producer
    return root is not None and root.kind == "Sqrt"


def _is_barrier(node: Node) -> bool:
    before = node.inputs[0].producer if node.kind == "Squeeze" else None
    if before is None or before.kind != "Unsqueeze":
        return False
    return before.inputs[0].shape == node.outputs[0].shape


def _barrier(graph: Graph, tensor: Tensor) -> Variable:
    lifted = None if tensor.shape is None else (1, *tensor.shape)
    middle = graph.variable(f"{tensor.name}_lifted", tensor.dtype, lifted)
    result = graph.variable(f"{tensor.name}_shielded", tensor.dtype, tensor.shape)
    axes = graph.ints(f"{tensor.name}_axes", [0]) if graph.version >= 13 else None
    attrs = {"axes": [0]} if axes is None else {}
    graph.add("Unsqueeze", [tensor, axes], [middle], attrs)
    graph.add("Squeeze", [middle, axes], [result], attrs)
    return result
