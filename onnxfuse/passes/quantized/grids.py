"""The grid that each tensor has in the model, and the one on which it is best stored."""

from collections.abc import Iterable, Mapping

from onnxfuse.analysis.channel_ranges import VECTOR_BYTES
from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.ops import schema
from onnxfuse.ops.grid import Grid
from onnxfuse.passes.quantized.layers import Layer

# These run on floats, but leave them on their grid.
_KEEP_VALUES = (
    *("DepthToSpace", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose"),
    *("Unsqueeze", schema.CHANNEL_CONCAT, schema.CHANNEL_SPLIT),
)
# A tensor that others read too may be stored this much coarser, to save its copy into a Concat.
_MOST_COARSENING = 2


def moves_bytes(node: Node) -> bool:
    """Whether the node only selects values, and has a kernel for bytes."""
    if node.kind == schema.POOL:
        return node.attrs["mode"] == "max" and set(node.attrs.get("dilations", ())) <= {1}
    if node.kind == schema.SPATIAL_RESIZE:
        return node.attrs.get("mode", "nearest") == "nearest" and "layout" not in node.attrs
    if node.kind not in (schema.CHANNEL_CONCAT, schema.CHANNEL_SPLIT):
        return False
    widths = [(tensor.shape or ("",))[-1] for tensor in (*node.inputs, *node.outputs)]
    return all(
        isinstance(width, int) and width % VECTOR_BYTES == 0
        for width in (*widths, *node.attrs.get("starts", ()))
    )


def moved(node: Node) -> list[Tensor]:
    return node.inputs if node.kind == schema.CHANNEL_CONCAT else node.inputs[:1]


def model_grids(graph: Graph) -> dict[Tensor, Grid]:
    grids: dict[Tensor, Grid] = {}
    for node in graph.nodes:
        if node.grid is not None:
            grids[node.outputs[0]] = node.grid
        elif moves_bytes(node) or node.kind in _KEEP_VALUES:
            grid = joined(grids.get(x) for x in moved(node))
            grids |= dict.fromkeys(node.outputs, grid) if grid else {}
    return grids


def joined(grids: Iterable[Grid | None]) -> Grid | None:
    """The grid of all their values, if they have the same steps."""
    first, *others = grids
    for other in others:
        if first is None or other is None or not first.has_steps_of(other):
            return None
        low, high = zip(first.bounds, other.bounds, strict=True)
        first = Grid(first.scale, first.zero, (min(low), max(high)))
    return first


def stored_grids(
    graph: Graph, own: Mapping[Tensor, Grid], layers: Iterable[Layer]
) -> dict[Tensor, Grid]:
    """For each tensor whose bytes some layer reads, if only after it has been moved or clamped."""
    operands = {tensor for layer in layers for tensor in layer.operands}
    stored: dict[Tensor, Grid] = {}
    for tensor in reversed([*graph.inputs, *(y for node in graph.nodes for y in node.outputs)]):
        wishes: list[Grid | None] = [None] * tensor.is_output
        wishes += [own[tensor]] if tensor in operands else []
        for reader in dict.fromkeys(tensor.readers):
            passes_on = reader.grid is not None or moves_bytes(reader)
            wishes += [stored.get(y) for y in reader.outputs] if passes_on else [None]
        if any(wishes) and (grid := _choose(own.get(tensor), wishes)):
            stored[tensor] = grid
    return stored


def _choose(own: Grid | None, wishes: list[Grid | None]) -> Grid | None:
    """A wish of None is a reader of floats."""
    is_agreed = len(set(wishes)) == 1
    if own is None:
        return wishes[0] if is_agreed else None
    for wish in filter(None, wishes):
        serves_all = wish.holds(own.bounds) and wish.scale <= _MOST_COARSENING * own.scale
        if not wish.has_steps_of(own) and (is_agreed or serves_all):
            return wish.within(own.bounds)
    return own
