"""Infer shapes, fold constants and drop no-ops, in one sweep so that each feeds the others."""

import numpy as np
import onnx

from onnxfuse.analysis.sizes import traced
from onnxfuse.files.validate import PLAIN_TYPES
from onnxfuse.ir.graph import INT64, Constant, Graph, Node, Tensor, Variable
from onnxfuse.ir.shapes import infer, volume
from onnxfuse.ir.size_vectors import sizes_of
from onnxfuse.passes.prepare.fills import idle_operand
from onnxfuse.passes.prepare.fold_constants import Folder
from onnxfuse.passes.prepare.fold_pads import cropped
from onnxfuse.passes.prepare.full_pads import spell_pads_in_full
from onnxfuse.passes.prepare.runtime_ops import expand_runtime_op

_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def normalize(graph: Graph) -> None:
    """Normalize a graph and, as the sweep reaches them, its subgraphs."""
    folder = Folder(graph)
    pending = graph.nodes[::-1]
    while pending:
        node = pending.pop()
        if (
            node.kind == "If"
            and (condition := node.constant(0)) is not None
            and condition.size == 1
        ):
            pending += reversed(_inline_branch(graph, node, bool(condition.item())))
            continue
        if expanded := expand_runtime_op(graph, node) or spell_pads_in_full(graph, node):
            pending += reversed(expanded)
            continue
        for subgraph, outer in node.captures():
            _bind(subgraph, outer)
            normalize(subgraph)
        if node.kind == "Constant":
            _lift_constant(graph, node)
        elif node.kind:
            _simplify(graph, node, folder)
    graph.tidy()


def _simplify(graph: Graph, node: Node, folder: Folder) -> None:
    if node.op in ("Add", "Sub", "Mul", "Div") and len(node.inputs) == 2:
        _skip_expands(node)
    if node.op == "Squeeze" and node.ints("axes", 1, [0]) == []:
        # The kernel takes an empty list as it takes none. Inference and the rewrites do not.
        node.inputs = node.inputs[:1]
        node.attrs.pop("axes", None)
    infer(graph, node)
    if node.opaque or node.graphs:
        return
    if node.op == "CastLike" and node.inputs[1].dtype:
        node.op, node.attrs["to"] = "Cast", node.inputs.pop().dtype
    if node.op in ("Add", "Sum") and len(node.inputs) == 2 and graph.version >= 7:
        node.op = "Add"
    if node.op == "Reshape":
        _equate_last_size(node)
    if _is_no_op(node):
        graph.bypass(node, node.inputs[0])
    elif (idle := idle_operand(graph, node)) is not None:
        graph.bypass(node, node.inputs[1 - idle])
    elif not any(output.is_output for output in node.outputs):
        constants = _known_from_shapes(node) or folder.fold(node)
        for output, constant in zip(list(node.outputs), constants, strict=False):
            graph.redirect(output, graph.own(constant))


def _equate_last_size(reshape: Node) -> None:
    """A Reshape that keeps all other sizes keeps the one that the model computes in its own way.

    torch's dynamo exporter writes each size as a formula of the model's input sizes.
    """
    x, source, result = reshape.inputs[0], reshape.inputs[0].shape, reshape.outputs[0].shape
    if isinstance(x, Variable) and x.producer and source and result and len(source) == len(result):
        differing = [pair for pair in zip(source, result, strict=True) if pair[0] != pair[1]]
        if len(differing) == 1 and all(isinstance(size, str) for size in differing[0]):
            x.shape = result


def _skip_expands(node: Node) -> None:
    """Drop an operand's Expand where the other operand makes it broadcast that far anyway."""
    for index in range(2):
        expand, other = node.inputs[index].producer, node.inputs[1 - index].shape
        if expand is None or expand.kind != "Expand" or other is None:
            continue
        target = sizes_of(expand.inputs[1])
        if target is not None and len(target) <= len(other):
            pairs = zip(reversed(target), reversed(other), strict=False)
            if all(size in (1, given) for size, given in pairs):
                node.inputs[index] = expand.inputs[0]


def _is_no_op(node: Node) -> bool:
    if not node.inputs or any(t.readers or t.is_output for t in node.outputs[1:]):
        return False
    source, result = node.inputs[0], node.outputs[0]
    if node.op == "Dropout":
        training = node.constant(2)
        return node.input(2) is None or (training is not None and not training.any())
    if node.op in ("Concat", "Sum"):
        return len(node.inputs) == 1
    if node.op == "Cast":
        return source.dtype == result.dtype
    if node.op == "Slice" and set(node.ints("steps", 4, [1]) or ()) != {1}:
        return False
    if node.op == "Slice" and (amounts := cropped(node)) and not any(amounts):
        return True
    if node.op in ("Reshape", "Expand", "Slice"):
        return source.shape is not None and source.shape == result.shape
    if node.op == "Pad":
        pads = node.ints("pads", 1)
        return pads is not None and not any(pads)
    if node.op in ("AveragePool", "MaxPool"):  # An adaptive pool to the size that its input has.
        window = {*node.attrs["kernel_shape"], *node.attrs.get("strides", ())}
        return window == {1} and not any(node.attrs.get("pads", ()))
    return node.op == "Identity"


def _lift_constant(graph: Graph, node: Node) -> None:
    if len(node.attrs) != 1 or len(node.outputs) != 1 or node.inputs:
        node.opaque = True
        return
    output = node.outputs[0]
    ((name, value),) = node.attrs.items()
    if name == "value" and isinstance(value, onnx.AttributeProto):
        output.dtype, output.shape = value.t.data_type, tuple(value.t.dims)
        if value.t.data_type in PLAIN_TYPES:
            graph.redirect(output, graph.own(Constant(output.name, value.t)))
    elif name in _CONSTANT_TYPES:
        constant = Constant(output.name, np.array(value, _CONSTANT_TYPES[name]))
        graph.redirect(output, graph.own(constant))
    if output.is_output:  # The node stays, so its readers need a constant under another name.
        for constant in graph.constants[-1:]:
            if constant.name == output.name:
                constant.name = graph.context.tensor_names.fresh(output.name)


def _known_from_shapes(node: Node) -> list[Constant]:
    output = node.outputs[0]
    sizes = output.sizes
    if node.op == "Size" and node.inputs[0].shape is not None:
        number, symbols = volume(node.inputs[0].shape)
        sizes = None if symbols else (number,)
    if node.op == "Sub" and output.dtype == INT64 and (gaps := traced(output)):
        # The sizes may cancel, as in the padding that EnCodec computes for a stride of 1.
        numbers = tuple(gap.number for gap in gaps if gap.number is not None)
        sizes = numbers if len(numbers) == len(gaps) and max(map(abs, numbers)) < 2**62 else sizes
    if sizes is None or output.shape is None or any(isinstance(size, str) for size in sizes):
        return []
    values = np.array(sizes, np.int64).astype(onnx.helper.tensor_dtype_to_np_dtype(output.dtype))
    return [Constant(output.name, values if output.shape else values.reshape(()))]


def _bind(subgraph: Graph, outer: list[Tensor]) -> None:
    """Tell a subgraph what is known of the tensors that it captures, and of its inputs."""
    for index, (inner, tensor) in enumerate(zip(subgraph.captured, outer, strict=True)):
        if isinstance(inner, Constant):  # An earlier sweep bound it.
            continue
        inner.dtype, inner.shape = tensor.dtype, tensor.shape
        if isinstance(tensor, Variable):
            inner.sizes, inner.container = tensor.sizes, tensor.container
        elif not inner.is_output:
            subgraph.captured[index] = subgraph.own(tensor.alias(inner.name))
            subgraph.redirect(inner, subgraph.captured[index])
    for variable in subgraph.inputs:
        # Nothing enforces a body's declared sizes, and a carried tensor may grow. Trust the rank.
        assert variable.declaration is not None
        declared = variable.declaration.type.tensor_type
        if declared.HasField("shape") and declared.shape.dim:
            variable.shape = tuple(subgraph.context.symbol() for _ in declared.shape.dim)


def _inline_branch(graph: Graph, node: Node, condition: bool) -> list[Node]:
    """Replace an If by the branch that it always takes, and return the nodes moved here."""
    branch: Graph = node.attrs["then_branch" if condition else "else_branch"]
    outer = dict(zip(branch.captured, dict(node.captures())[branch], strict=True))
    for inner, tensor in outer.items():
        branch.redirect(inner, tensor)
    results = list(node.outputs)
    graph.remove(node)
    graph.nodes += branch.nodes
    graph.constants += branch.constants
    moved = list(branch.nodes)
    for source, result in zip(branch.outputs, results, strict=True):
        source.is_output = False
        moved.append(graph.add("Identity", [outer.get(source, source)], [result]))
    return moved
