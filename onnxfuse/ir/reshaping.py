"""Write a reshape between two known shapes in a form that also takes an empty tensor.

In a Reshape's target, 0 copies the input's size and -1 is whatever is left. ONNX Runtime cannot
solve for -1 beside a size that is zero, so [0, -1] fails on an empty batch.
"""

import math
from collections.abc import Sequence

from onnxfuse.ir.graph import INT64, Graph, Node, Shape, Tensor, Variable
from onnxfuse.ir.shapes import volume
from onnxfuse.ir.size_vectors import sizes_of


def solves_for_a_size(node: Node) -> bool:
    """Whether the model leaves a size to -1 that is known only at run time."""
    target = sizes_of(node.input(1)) if node.op == "Reshape" else None
    pairs = zip(target or (), node.outputs[0].shape or (), strict=False)
    return any(given == -1 and isinstance(size, str) for given, size in pairs)


def constant_target(source: Shape, result: Shape, solves: bool = False) -> list[int] | None:
    """A constant target, if there is one.

    It has both 0 and -1 only if the model's own Reshape `solves` for a size, and so failed too.
    """
    target = _target(source, result)
    is_safe = solves or not {0, -1} <= set(target)
    return target if is_safe and 0 not in result and target.count(-1) <= 1 else None


def is_disputed(graph: Graph, shape: Shape) -> bool:
    """Whether ONNX Runtime may infer a wrong number for one of the shape's symbols.

    Its rewrites would put that number in place of a new Shape, or of two reshapes in a row.
    """
    return graph.context.has_disputed_sizes and any(isinstance(dim, str) for dim in shape)


def can_reshape(graph: Graph, source: Shape, result: Shape, solves: bool = False) -> bool:
    if is_disputed(graph, (*source, *result)):
        return False
    if constant_target(source, result, solves) is not None or _sized(source) == _sized(result):
        return True
    return 0 not in (*source, *result) and _target(source, result).count(-1) == 1


def add_reshape(
    graph: Graph, x: Tensor, y: Variable, replaces: Sequence[Node] = (), solves: bool = False
) -> list[Node]:
    """Add the nodes that give x the shape of y, which `can_reshape` must allow."""
    assert x.shape is not None
    assert y.shape is not None
    if (target := constant_target(x.shape, y.shape, solves)) is not None:
        return [graph.reshape(x, target, y, replaces)]
    if _sized(x.shape) == _sized(y.shape):
        return _move_ones(graph, x, y, replaces)
    return [graph.add("Reshape", [x, _computed_target(graph, x, y)], [y], {}, replaces)]


def add_with_axes(
    graph: Graph, op: str, x: Tensor, axes: list[int], y: Variable, replaces: Sequence[Node] = ()
) -> Node:
    """Add a Squeeze or an Unsqueeze, whose axes are an input from opset 13."""
    if graph.version < 13:
        return graph.add(op, [x], [y], {"axes": axes}, replaces)
    return graph.add(op, [x, graph.ints(f"{y.name}_axes", axes)], [y], {}, replaces)


def forget_stale_sizes(graph: Graph) -> None:
    """Prepare for a new Shape, in the graph or in a function body.

    A model whose input was opened after export still declares its old sizes, and ONNX Runtime would
    fold the Shape to them. So the declarations that claim a number for a symbol go.
    """
    for variable in (tensor for node in graph.nodes for tensor in node.outputs):
        if variable.declaration is not None:
            dims = variable.declaration.type.tensor_type.shape.dim
            pairs = zip(dims, variable.shape or (), strict=False)
            if any(dim.HasField("dim_value") and isinstance(size, str) for dim, size in pairs):
                variable.declaration = None


def add_shape(graph: Graph, x: Tensor) -> Variable:
    """Read x's sizes at run time."""
    forget_stale_sizes(graph)
    sizes = graph.variable(f"{x.name}_shape", INT64, [len(x.shape or ())])
    graph.add("Shape", [x], [sizes])
    return sizes


def add_scaled_shape(
    graph: Graph, sizes: Variable, rows: Sequence[tuple[int, int, int]], axes: Sequence[int] = ()
) -> Variable:
    """Compute (size * factor + addend) // divisor for each row, from `sizes` or some of them."""
    steps = [("Gather", axes)] if axes else []
    columns = zip((("Mul", 1), ("Add", 0), ("Div", 1)), zip(*rows, strict=True), strict=True)
    steps += [(op, values) for (op, neutral), values in columns if set(values) != {neutral}]
    name = sizes.name
    for op, values in steps:
        result = graph.variable(name, INT64, [len(rows)])
        graph.add(op, [sizes, graph.ints(f"{result.name}_{op}", values)], [result])
        sizes = result
    return sizes


def _target(source: Shape, result: Shape) -> list[int]:
    return [
        dim if isinstance(dim, int) else 0 if source[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(result)
    ]


def _sized(shape: Shape) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def _move_ones(graph: Graph, x: Tensor, y: Variable, replaces: Sequence[Node]) -> list[Node]:
    dropped, added = ([i for i, dim in enumerate(t.shape or ()) if dim == 1] for t in (x, y))
    if dropped and added:
        bare = graph.variable(f"{y.name}_squeezed", x.dtype, _sized(x.shape or ()))
        bare.in_region = x.in_region
        squeeze = add_with_axes(graph, "Squeeze", x, dropped, bare)
        unsqueeze = add_with_axes(graph, "Unsqueeze", bare, added, y, replaces)
        squeeze.keep_fp32 = unsqueeze.keep_fp32
        return [squeeze, unsqueeze]
    if dropped or added:
        op = "Squeeze" if dropped else "Unsqueeze"
        return [add_with_axes(graph, op, x, dropped or added, y, replaces)]
    return [graph.add("Identity", [x], [y], {}, replaces)]


def _computed_target(graph: Graph, x: Tensor, y: Variable) -> Tensor:
    """The constant target, with the product of x's other sizes in place of its -1.

    ONNX Runtime would turn a Concat of these back into the constant, so they are added up.
    """
    source, target = x.shape or (), _target(x.shape or (), y.shape or ())
    left = [axis for axis in range(len(source)) if target[axis : axis + 1] != [0]]
    open_axes = [axis for axis in left if isinstance(source[axis], str)]
    given, taken = volume([source[axis] for axis in left])[0], math.prod(t for t in target if t > 0)
    common = math.gcd(given, taken)

    def step(op: str, value: Tensor, length: int, *operands: list[int]) -> Variable:
        result = graph.variable(f"{y.name}_shape", INT64, [length])
        graph.add(op, [value, *(graph.ints(f"{result.name}_{op}", v) for v in operands)], [result])
        return result

    sizes = step("Gather", add_shape(graph, x), len(open_axes), open_axes)
    sizes = step("ReduceProd", sizes, 1) if len(open_axes) != 1 else sizes
    sizes = step("Div", sizes, 1, [taken // common]) if taken != common else sizes
    sizes = step("Mul", sizes, len(target), [given // common * (t == -1) for t in target])
    return step("Add", sizes, len(target), [max(t, 0) for t in target])
