"""Infer one node's output types and shapes, and the integer vectors computed from shapes.

ONNX's own inference does most of the work. Running it a node at a time lets constant folding
feed it, and keeps the weights out of it.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence

import onnx

from onnxfuse.ir.exporter import encode_attribute, tensor_proto
from onnxfuse.ir.graph import INT64, Constant, Context, Dim, Graph, Node, Shape, Tensor, Variable

# Inputs that decide a shape (axes, pads, sizes) have a few elements for each axis.
_MAX_SHAPE_ELEMENTS = 64
_INDEX_TYPES = (INT64, onnx.TensorProto.INT32)
# Marks a value that was not read from a shape. As a Reshape's target it could be 0 or -1.
_UNTRACED = "?"


def volume(dims: Sequence[Dim]) -> tuple[int, Counter[str]]:
    """A product of sizes, as a number and the symbols that multiply it."""
    number = math.prod(dim for dim in dims if isinstance(dim, int))
    return number, Counter(dim for dim in dims if isinstance(dim, str))


def sizes_of(tensor: Tensor | None) -> Shape | None:
    """The elements of a short integer vector or scalar, as far as they are known."""
    if not isinstance(tensor, Constant):
        return None if tensor is None else tensor.sizes
    if tensor.dtype in _INDEX_TYPES and len(tensor.shape) <= 1 and _is_short(tensor):
        return tuple(tensor.array.ravel().tolist())
    return None


def reshape_target(source: Shape, result: Shape) -> list[int] | None:
    """A constant target that reshapes `source` to `result`, if there is one."""
    target = [
        dim if isinstance(dim, int) else 0 if source[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(result)
    ]
    return None if 0 in result or target.count(-1) > 1 else target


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
        if node.attrs.get("ceil_mode") and graph.version < 22:
            _forget_disputed_sizes(types, _run_inference(node, 22))
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        node.opaque = True
        node.reason = "shape inference rejects it: " + str(error).strip().partition("\n")[0]
        return
    for index, output in enumerate(node.outputs):
        if f"o{index}" in types:
            _assign(graph.context, output, types[f"o{index}"])
    if node.kind in ("Reshape", "Resize", "Flatten"):
        _refine_shape(graph.context, node)
    if node.outputs[0].dtype in _INDEX_TYPES:
        node.outputs[0].sizes = _computed_sizes(graph.context, node)


def _is_short(constant: Constant) -> bool:
    return math.prod(constant.shape) <= _MAX_SHAPE_ELEMENTS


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
        if isinstance(tensor, Constant) and _is_short(tensor):
            data[f"i{index}"] = tensor_proto(tensor)
    opsets = [onnx.helper.make_opsetid("", version)]
    proto = positional_proto(node)
    return onnx.shape_inference.infer_node_outputs(definition, proto, types, data, None, opsets)


def _assign(context: Context, variable: Variable, inferred: onnx.TypeProto) -> None:
    if not inferred.HasField("tensor_type"):
        variable.container = inferred if inferred.WhichOneof("value") else variable.container
        return
    variable.dtype = inferred.tensor_type.elem_type or variable.dtype
    if inferred.tensor_type.HasField("shape"):
        variable.shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or context.symbol()
            for dim in inferred.tensor_type.shape.dim
        )


def _forget_disputed_sizes(old: dict[str, onnx.TypeProto], new: dict[str, onnx.TypeProto]) -> None:
    """Before opset 22, ONNX counted a last pooling window that ONNX Runtime drops."""
    for name, inferred in old.items():
        dims = zip(inferred.tensor_type.shape.dim, new[name].tensor_type.shape.dim, strict=True)
        for dim, other in dims:
            if dim != other:
                dim.Clear()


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


def _refine_shape(context: Context, node: Node) -> None:
    """Use the partly known sizes that ONNX's inference of a single node cannot see."""
    source, output = node.inputs[0].shape, node.outputs[0]
    if node.op == "Flatten":
        if source and output.shape and node.attrs.get("axis", 1) == 1:
            output.shape = (source[0], output.shape[1])
    elif node.op == "Resize":
        sizes = sizes_of(node.input(3))
        plain = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        if sizes and plain and "axes" not in node.attrs:
            output.shape = sizes
        elif source and output.shape and "axes" not in node.attrs:
            scales = node.constant(2 if len(node.inputs) > 2 else 1)
            if scales is not None and scales.shape == (len(source),):
                rows = zip(source, output.shape, scales, strict=True)
                output.shape = tuple(old if scale == 1 else new for old, new, scale in rows)
    elif (target := sizes_of(node.input(1))) is not None:
        output.shape = _reshaped(context, source, target, bool(node.attrs.get("allowzero")))


def _reshaped(context: Context, source: Shape | None, target: Shape, allow_zero: bool) -> Shape:
    shape = [context.symbol() if str(dim).startswith(_UNTRACED) else dim for dim in target]
    for axis, dim in enumerate(target):
        if dim == 0 and not allow_zero:
            shape[axis] = source[axis] if source and axis < len(source) else context.symbol()
    if -1 in shape:
        axis = shape.index(-1)
        shape[axis] = 1
        (total, symbols), (rest, rest_symbols) = volume(source or ()), volume(shape)
        left = list((symbols - rest_symbols).elements())
        known = source is not None and rest > 0 and total % rest == 0 and rest_symbols <= symbols
        if known and not left:
            shape[axis] = total // rest
        else:
            shape[axis] = (
                left[0] if known and len(left) == 1 and total == rest else context.symbol()
            )
    return tuple(shape)


def _computed_sizes(context: Context, node: Node) -> Shape | None:
    """Follow sizes through the ops that exporters use to build a shape from another."""
    output = node.outputs[0]
    if output.shape is None or len(output.shape) > 1 or not node.inputs:
        return None
    if node.op == "Shape":
        shape = node.inputs[0].shape
        return None if shape is None else shape[node.attrs.get("start", 0) : node.attrs.get("end")]
    if node.op == "Concat":
        parts = [_sizes_or_unknowns(context, tensor) for tensor in node.inputs]
        return None if None in parts else tuple(dim for part in parts for dim in part or ())
    sizes = sizes_of(node.inputs[0])
    if sizes is None:
        return None
    if node.op in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return sizes
    if node.op == "Gather" and (indices := node.constant(1)) is not None:
        inside = all(-len(sizes) <= index < len(sizes) for index in indices.ravel())
        return tuple(sizes[index] for index in indices.ravel()) if inside else None
    if node.op == "Slice":
        starts, ends = node.ints("starts", 1), node.ints("ends", 2)
        if starts and ends and node.ints("steps", 4, [1]) == [1]:
            return sizes[starts[0] : ends[0]]
    return None


def _sizes_or_unknowns(context: Context, tensor: Tensor) -> Shape | None:
    sizes = sizes_of(tensor)
    length = tensor.shape[0] if tensor.shape else None
    if sizes is None and isinstance(length, int) and length <= _MAX_SHAPE_ELEMENTS:
        return tuple(_UNTRACED + context.symbol() for _ in range(length))
    return sizes
