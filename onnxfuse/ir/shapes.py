"""Infer one node's output types and shapes.

ONNX's own inference does most of the work, and size_rules.py says how far to believe it. Running
it a node at a time lets constant folding feed it, and keeps the weights out of it.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence

import onnx

from onnxfuse.ir.exporter import encode_attribute, tensor_proto
from onnxfuse.ir.graph import Constant, Context, Dim, Graph, Node, Shape, Variable
from onnxfuse.ir.importer import without_shapes
from onnxfuse.ir.products import Product
from onnxfuse.ir.size_rules import RULES, Sizes, is_agreed
from onnxfuse.ir.size_vectors import UNTRACED, built_shape, computed_sizes, is_short, sizes_of

_MAX_BROADCAST_PARTS = 16


def volume(dims: Sequence[Dim]) -> tuple[int, Counter[str]]:
    """A product of sizes, as a number and the symbols that multiply it."""
    number = math.prod(dim for dim in dims if isinstance(dim, int))
    return number, Counter(dim for dim in dims if isinstance(dim, str))


def broadcast_size(context: Context, first: Dim, second: Dim) -> Dim:
    """The size to which two broadcast. The same symbols give the same one, in any grouping."""
    if isinstance(first, int) or isinstance(second, int) or first == second:
        return first if second == 1 or (isinstance(first, int) and first != 1) else second
    parts = frozenset[str]().union(*(context.broadcast_parts.get(s, {s}) for s in (first, second)))
    if len(parts) > _MAX_BROADCAST_PARTS:
        return context.symbol()
    if parts not in context.broadcasts:
        context.broadcasts[parts] = symbol = context.symbol()
        context.broadcast_parts[symbol] = parts
    return context.broadcasts[parts]


def positional_proto(node: Node) -> onnx.NodeProto:
    """The node without its subgraphs, with inputs named i0, i1... and outputs o0, o1..."""
    proto = onnx.NodeProto(op_type=node.op)
    proto.input.extend(f"i{i}" if t.name else "" for i, t in enumerate(node.inputs))
    proto.output.extend(f"o{i}" if t.name else "" for i, t in enumerate(node.outputs))
    proto.attribute.extend(encode_attribute(node, *item) for item in node.attrs.items())
    return proto


@functools.cache
def op_schema(op: str, version: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, version) if onnx.defs.has(op, version) else None


def infer(graph: Graph, node: Node) -> None:
    """Fill in the node's outputs. A node that breaks its op's schema becomes opaque."""
    if node.graphs:
        _infer_control_flow(graph.context, node)
        return
    try:
        if node.kind in ("Conv", "ConvTranspose"):
            _infer_conv_input(graph.context, node)
        types = _run_inference(node, graph.version)
        for index, output in enumerate(node.outputs):
            if f"o{index}" in types:
                _assign(graph, node, output, types[f"o{index}"])
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        node.opaque = True
        node.reason = "shape inference rejects it: " + str(error).strip().partition("\n")[0]
        return
    if node.op == "Reshape" and (target := sizes_of(node.input(1))) is not None:
        source, allow_zero = node.inputs[0].shape, bool(node.attrs.get("allowzero"))
        node.outputs[0].shape = _reshaped(graph.context, source, target, allow_zero)
    if node.op in ("Add", "Sub", "Mul", "Div"):
        _name_broadcast_sizes(graph.context, node)
    if node.op == "Conv":
        _name_kept_sizes(graph, node)
        graph.context.never_empty.update(map(str, (node.outputs[0].shape or ())[2:]))
    elif node.op == "Slice":
        _take_one(graph.context, node)
    if (built := built_shape(node)) is not None:
        pairs = zip(built, node.outputs[0].shape or built, strict=True)
        node.outputs[0].shape = tuple(known or inferred for known, inferred in pairs)
    if node.op in ("Compress", "Slice", "Split"):
        new = set(node.outputs[0].shape or ()) - set(node.inputs[0].shape or ())
        graph.context.maybe_empty.update(dim for dim in new if isinstance(dim, str))
    node.outputs[0].sizes = computed_sizes(graph.context, node)


def _name_broadcast_sizes(context: Context, node: Node) -> None:
    y, shapes = node.outputs[0], [tensor.shape or () for tensor in node.inputs]
    if y.shape is not None:
        sizes = list(y.shape)
        for axis, pair in enumerate(zip(*map(reversed, shapes), strict=False), 1):
            if axis <= len(sizes) and all(isinstance(size, str) for size in pair):
                sizes[-axis] = broadcast_size(context, *pair)
        y.shape = tuple(sizes)


def _name_kept_sizes(graph: Graph, conv: Node) -> None:
    """An axis with stride 1, and all the padding that its window needs, keeps its size."""
    source, weight, result = (tensor.shape or () for tensor in (*conv.inputs[:2], conv.outputs[0]))
    rank = len(result) - 2
    strides, dilations = (conv.attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, auto_pad = conv.attrs.get("pads") or [0] * 2 * rank, conv.attrs.get("auto_pad", "")
    lengths = {len(source) - 2, len(weight) - 2, len(strides), len(dilations), len(pads) / 2}
    if lengths != {rank} or (auto_pad not in ("", "NOTSET") and any(pads)):
        return
    sizes = list(result)
    for axis, (size, taps) in enumerate(zip(source[2:], weight[2:], strict=True)):
        if isinstance(size, str) and isinstance(taps, int) and strides[axis] == 1:
            is_same = auto_pad.startswith("SAME") and dilations[axis] == 1
            if is_same or sum(pads[axis::rank]) == (taps - 1) * dilations[axis]:
                sizes[2 + axis] = size
                if not graph.captured:  # A conv that always runs has refused an empty axis.
                    graph.context.maybe_empty.discard(size)
    conv.outputs[0].shape = tuple(sizes)


def _run_inference(node: Node, version: int) -> dict[str, onnx.TypeProto]:
    definition = op_schema(node.op, version)
    if definition is None:
        raise ValueError(f"opset {version} has no such op")
    types, data = {}, {}
    for index, tensor in enumerate(node.inputs):
        if isinstance(tensor, Variable) and tensor.container is not None:
            types[f"i{index}"] = tensor.container
        elif tensor.dtype:
            types[f"i{index}"] = onnx.helper.make_tensor_type_proto(tensor.dtype, tensor.shape)
        elif tensor.name:
            raise ValueError(f"the type of {tensor.name!r} is unknown")
        if isinstance(tensor, Constant) and is_short(tensor):
            data[f"i{index}"] = tensor_proto(tensor)
    is_complete = len(types) == len(node.inputs) == 3 and len(node.outputs) == 1
    if (
        node.op == "GroupNormalization"
        and is_complete
        and isinstance(node.attrs.get("num_groups"), int)
    ):
        return {"o0": types["i0"]}  # ONNX rejects its first version, which ONNX Runtime runs.
    opsets = [onnx.helper.make_opsetid("", version)]
    proto = positional_proto(node)
    return onnx.shape_inference.infer_node_outputs(definition, proto, types, data, None, opsets)


def _assign(graph: Graph, node: Node, variable: Variable, inferred: onnx.TypeProto) -> None:
    if not inferred.HasField("tensor_type"):
        if inferred.WhichOneof("value"):
            variable.container = inferred if is_agreed(node) else without_shapes(inferred)
        return
    variable.dtype = inferred.tensor_type.elem_type or variable.dtype
    sizes: Sizes | None = None
    if inferred.tensor_type.HasField("shape"):
        sizes = [
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
            for dim in inferred.tensor_type.shape.dim
        ]
    if not is_agreed(node):
        sizes = _certain(graph, node, sizes)
    if sizes is not None:
        variable.shape = tuple(
            graph.context.symbol() if size is None or (isinstance(size, int) and size < 0) else size
            for size in sizes
        )


def _certain(graph: Graph, node: Node, inferred: Sizes | None) -> Sizes | None:
    """Apply the op's rule, and forget each number on which it and ONNX differ.

    ONNX Runtime infers ONNX's number when it loads the model, and refuses a declaration of another.
    """
    source = node.inputs[0].shape if node.inputs else None
    if inferred is None and source is not None and node.op in ("Resize", "Slice", "Upsample"):
        inferred = [None] * len(source)
    if inferred is None or node.op not in RULES:
        return None
    if source is None:
        return [None] * len(inferred)
    sizes = RULES[node.op](node, graph.version, inferred)
    if sizes is None or len(sizes) != len(inferred):
        graph.context.has_disputed_sizes = True
        return sizes
    for axis, claimed in enumerate(inferred):
        if isinstance(claimed, int) and claimed != sizes[axis]:
            sizes[axis], graph.context.has_disputed_sizes = None, True
    return sizes


def _infer_conv_input(context: Context, node: Node) -> None:
    """A conv can only run on an input with its weight's type and rank, and its channel count."""
    x, weight = node.input(0), node.input(1)
    if not isinstance(x, Variable) or not isinstance(weight, Constant) or len(weight.shape) < 3:
        return
    x.dtype = x.dtype or weight.dtype
    shape = list(x.shape or [context.symbol() for _ in weight.shape])
    group = node.attrs.get("group", 1)
    if len(shape) == len(weight.shape) and isinstance(shape[1], str) and isinstance(group, int):
        shape[1] = weight.shape[1] * group if node.op == "Conv" else weight.shape[0]
    x.shape = tuple(shape)


def _take_one(context: Context, node: Node) -> None:
    """A Slice of the last element of an axis that cannot be empty has one."""
    source, y, axes = node.inputs[0].shape, node.outputs[0], node.ints("axes", 3)
    is_last = node.ints("starts", 1) == [-1] and (node.ints("ends", 2) or [0])[0] >= 2**31 - 1
    if source and y.shape and axes and is_last and node.ints("steps", 4, [1]) == [1]:
        axis = axes[0] % len(source)
        if source[axis] in context.never_empty:
            y.shape = (*y.shape[:axis], 1, *y.shape[axis + 1 :])


def _infer_control_flow(context: Context, node: Node) -> None:
    if node.op != "If":
        # A Loop body's first output is its condition. Sizes may change with each iteration.
        for body in node.graphs:
            for output, result in zip(reversed(node.outputs), reversed(body.outputs), strict=False):
                output.dtype = output.dtype or result.dtype
        return
    branches = (branch.outputs for branch in node.graphs)
    for output, *results in zip(node.outputs, *branches, strict=False):
        output.dtype = output.dtype or next((r.dtype for r in results if r.dtype), 0)
        shapes = [result.shape for result in results if result.shape is not None]
        if len(shapes) == 2 and len(shapes[0]) == len(shapes[1]):
            pairs = zip(*shapes, strict=True)
            output.shape = tuple(a if a == b else context.symbol() for a, b in pairs)


def _reshaped(context: Context, source: Shape | None, target: Shape, allow_zero: bool) -> Shape:
    shape = [context.symbol() if str(dim).startswith(UNTRACED) else dim for dim in target]
    for axis, dim in enumerate(target):
        if dim == 0 and not allow_zero:
            shape[axis] = source[axis] if source and axis < len(source) else context.symbol()
    if -1 in shape:
        axis = shape.index(-1)
        shape[axis] = 1
        left = None if source is None else Product.of(source).over(Product.of(shape))
        shape[axis] = context.symbol() if left is None else left.dim
    return tuple(shape)
