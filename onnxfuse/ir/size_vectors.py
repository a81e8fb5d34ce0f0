"""Follow the short integer vectors that a model computes from shapes."""

import math

import onnx

from onnxfuse.ir.graph import INT64, Constant, Context, Dim, Node, Shape, Tensor
from onnxfuse.ir.products import Product

# Inputs that decide a shape (axes, pads, sizes) have a few elements for each axis.
_MAX_SHAPE_ELEMENTS = 64
_INDEX_TYPES = (INT64, onnx.TensorProto.INT32)
# Marks a value that was not read from a shape. As a Reshape's target it could be 0 or -1.
UNTRACED = "?"


def is_short(constant: Constant) -> bool:
    return math.prod(constant.shape) <= _MAX_SHAPE_ELEMENTS


def sizes_of(tensor: Tensor | None) -> Shape | None:
    """The elements of a short integer vector or scalar, as far as they are known."""
    if not isinstance(tensor, Constant):
        return None if tensor is None else tensor.sizes
    if tensor.dtype in _INDEX_TYPES and len(tensor.shape) <= 1 and is_short(tensor):
        return tuple(tensor.array.ravel().tolist())
    return None


def computed_sizes(context: Context, node: Node) -> Shape | None:
    """Follow sizes through the ops that exporters use to build a shape from another."""
    output = node.outputs[0]
    if output.dtype not in _INDEX_TYPES or output.shape is None or len(output.shape) > 1:
        return None
    if node.op == "Shape":
        shape = node.inputs[0].shape
        return None if shape is None else shape[node.attrs.get("start", 0) : node.attrs.get("end")]
    if node.op == "Concat":
        parts = [_sizes_or_unknowns(context, tensor) for tensor in node.inputs]
        return None if None in parts else tuple(dim for part in parts for dim in part or ())
    if node.op == "Where":
        return _chosen(node)
    sizes = sizes_of(node.input(0))
    if sizes is None:
        return None
    if node.op == "Cast" and output.dtype != INT64:
        return sizes if all(isinstance(s, str) or -(2**31) <= s < 2**31 for s in sizes) else None
    if node.op in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return sizes
    if node.op in ("Mul", "Div") and output.dtype == INT64:
        return _arithmetic(node.op, sizes, sizes_of(node.input(1)) or ())
    if node.op == "Gather" and (indices := node.constant(1)) is not None:
        inside = all(-len(sizes) <= index < len(sizes) for index in indices.ravel())
        return tuple(sizes[index] for index in indices.ravel()) if inside else None
    if node.op == "Slice":
        starts, ends = node.ints("starts", 1), node.ints("ends", 2)
        if starts and ends and node.ints("steps", 4, [1]) == [1]:
            return sizes[starts[0] : ends[0]]
    return None


def built_shape(node: Node) -> Shape | None:
    """The shape of a tensor that is made to the sizes in a vector, with 0 for any unknown one."""
    shape = node.outputs[0].shape
    if shape is None or node.op not in ("ConstantOfShape", "Expand", "Range", "Tile"):
        return None
    given = sizes_of(node.input(0 if node.op == "ConstantOfShape" else 1))
    source = node.inputs[0].shape if node.op in ("Expand", "Tile") else ()
    counts = (sizes_of(node.input(0)), sizes_of(node.input(2))) == ((0,), (1,))
    if given is None or source is None or (node.op == "Range" and not counts):
        return None
    if max(len(given), len(source)) != len(shape):
        return None
    given, source = ((*[1] * (len(shape) - len(dims)), *dims) for dims in (given, source))
    sizes: list[Dim] = []
    for own, wanted in zip(source, given, strict=True):
        product = Product.of([own, wanted])
        if UNTRACED in str(wanted) or product.number <= 0:
            sizes.append(0)
        elif node.op == "Tile" or 1 in (own, wanted):
            sizes.append(product.dim)
        else:
            sizes.append(own if own == wanted else 0)
    return tuple(sizes)


def _chosen(where: Node) -> Shape | None:
    """torch writes the sizes of an Expand as `Where(sizes == -1, 1, sizes)`."""
    test, others, sizes = where.inputs[0].producer, *map(sizes_of, where.inputs[1:])
    if test is None or test.kind != "Equal" or test.inputs[0] is not where.inputs[2]:
        return None
    if not sizes or not others or sizes_of(test.inputs[1]) != (-1,) * len(sizes):
        return None
    if UNTRACED in str(sizes) or len(others) != len(sizes):
        return None
    return tuple(other if size == -1 else size for other, size in zip(others, sizes, strict=True))


def _arithmetic(op: str, left: Shape, right: Shape) -> Shape | None:
    """The product or exact quotient of two single sizes."""
    if len(left) != 1 or len(right) != 1 or UNTRACED in f"{left[0]}{right[0]}":
        return None
    a, b = Product.of(left), Product.of(right)
    result = a * b if op == "Mul" else a.over(b)
    is_size = min(a.number, b.number) > 0 and (op == "Mul" or not b.symbols)
    return (result.dim,) if is_size and result and result.number < 2**31 else None


def _sizes_or_unknowns(context: Context, tensor: Tensor) -> Shape | None:
    sizes = sizes_of(tensor)
    length = tensor.shape[0] if tensor.shape else None
    if sizes is None and isinstance(length, int) and length <= _MAX_SHAPE_ELEMENTS:
        return tuple(UNTRACED + context.symbol() for _ in range(length))
    return sizes
