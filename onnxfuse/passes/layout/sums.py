"""Keep the sums of a region repeatable on the GPU.

The CUDA provider sees a sum over the leading axes, not counting those of size 1, as a sum of a
matrix's rows, and joins its parts with atomics in whatever order they finish. Channels-last makes
such a sum out of one over batch and space, or over space at batch 1.
"""

from collections.abc import Mapping, Sequence

from onnxfuse.analysis.views import Order, has_pixels, inverse, permute
from onnxfuse.ir.graph import Graph, Node, Shape, Tensor
from onnxfuse.ops import schema
from onnxfuse.passes.layout.fences import fence

_SUMS = ("ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceSum", "ReduceSumSquare")


def set_axes(graph: Graph, reduction: Node, axes: Sequence[int]) -> None:
    if reduction.input(1) is None:
        reduction.attrs["axes"] = list(axes)
    else:
        reduction.inputs[1] = graph.ints(f"{reduction.label}_axes", axes)


def steady_sums(graph: Graph, pending: Mapping[Tensor, Order]) -> None:
    for node in list(graph.nodes):
        if node.kind not in _SUMS or not (shape := node.inputs[0].shape):
            continue
        x, axes = node.inputs[0], {axis % len(shape) for axis in node.ints("axes", 1) or ()}
        if x.in_region and _may_lead(shape, axes):
            _rewrite(graph, node, axes)
        elif (order := pending.get(x)) and _may_lead(
            permute(shape, order), set(map(order.index, axes))
        ):
            fence(graph, node)


def _may_lead(shape: Shape | None, axes: set[int]) -> bool:
    """Whether the summed axes may all come before the kept ones. Any symbol may be 1."""
    sized = {axis: size for axis, size in enumerate(shape or ()) if size != 1}
    summed = sorted(axes.intersection(sized))
    if not summed or max(sized) in axes:
        return False
    last = max((axis for axis in summed if isinstance(sized[axis], int)), default=summed[0])
    return all(isinstance(size, str) for a, size in sized.items() if a < last and a not in axes)


def _rewrite(graph: Graph, node: Node, axes: set[int]) -> None:
    x, y, keeps_axes = node.inputs[0], node.outputs[0], node.attrs.get("keepdims", 1) == 1
    shape = x.shape or ()
    is_spatial = axes == set(range(1, len(shape) - 1))
    if node.op == "ReduceMean" and is_spatial and has_pixels(graph, x):
        pooled_shape = (shape[0], *[1] * len(axes), shape[-1])
        pooled = y if keeps_axes else graph.variable(f"{y.name}_pooled", x.dtype, pooled_shape)
        graph.add(schema.GLOBAL_POOL, [x], [pooled], {"mode": "average"}, [node])
        pooled.in_region = y.in_region = True
        if pooled is not y:
            graph.add("Flatten", [pooled], [y])
        return
    # The innermost axis goes ahead of the last summed ones: for a feature map, where it was.
    inner = max(axis for axis, size in enumerate(shape) if size != 1)
    perm = [axis for axis in range(len(shape)) if axis != inner]
    perm.insert(int(any(axis > 0 and shape[axis] != 1 for axis in axes)), inner)
    reason = f"{node.op} {node.label!r} would not repeat bit for bit over the leading axes"
    moved = graph.variable(f"{x.name}_moved", x.dtype, permute(shape, tuple(perm)))
    graph.add("Transpose", [x], [moved], {"perm": perm}).reason = reason
    node.inputs[0] = moved
    fence(graph, node)
    set_axes(graph, node, sorted(perm.index(axis) for axis in axes))
    kept = [axis for axis in perm if keeps_axes or axis not in axes]
    order = tuple(sorted(kept).index(axis) for axis in kept)
    if kept != sorted(kept):
        total = node.outputs[0] = graph.variable(
            f"{y.name}_moved", y.dtype, permute(y.shape, order)
        )
        graph.add("Transpose", [total], [y], {"perm": list(inverse(order))}).reason = reason
