"""Make Concat and Split free: nodes write, and read, ranges of one wide tensor's channels.

Each writer takes the wide tensor as it stands and returns it with one more range filled in, in the
same memory. That is safe because no range is written while anything may still read it.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from onnxfuse.analysis.channel_ranges import (
    ancestors,
    can_read_range,
    can_write_range,
    is_aligned,
    may_be_range,
    read_range,
    updates_in_place,
    width,
)
from onnxfuse.ir.graph import Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs

# Bounds the work for one Concat, so that the pass takes linear time.
_MAX_PARTS = 128
_SOURCE_MAKERS = (*schema.CONV_OPS, schema.QUANTIZED_CONV, schema.CHANNEL_GATHER)


@needs(types_are_final)
def share_channels(graph: Graph) -> None:
    for node in graph.nodes:
        if node.kind == schema.CHANNEL_SPLIT:
            _rejoin_parts(node)
    graph.tidy()
    _drop_splits(graph)
    position: dict[Node | None, int] = {node: index for index, node in enumerate(graph.nodes)}
    # A later Concat may hold an earlier one, so it has the first pick.
    for node in graph.nodes[::-1]:
        if node.kind == schema.CHANNEL_CONCAT and not node.outputs[0].is_output:
            _join_in_place(graph, node, position)
    graph.tidy()
    # A slice that a Concat read may now be read by a ChannelInsert, which takes a range.
    _drop_splits(graph)


def _rejoin_parts(split: Node) -> None:
    """Where a Concat takes slices of an earlier one, as in a DPN, let it take that one's parts."""
    earlier = split.inputs[0].producer
    readers = [node for y in split.outputs for node in y.readers]
    if earlier is None or earlier.kind != schema.CHANNEL_CONCAT:
        return
    if all(node.kind != schema.CHANNEL_CONCAT for node in readers):
        return
    if len(earlier.inputs) > _MAX_PARTS or not all(map(width, earlier.inputs)):
        return
    cuts = {cut: i for i, cut in enumerate(accumulate(map(width, earlier.inputs), initial=0))}
    for y, start, end in zip(
        split.outputs, split.attrs["starts"], split.attrs["ends"], strict=True
    ):
        if start not in cuts or end not in cuts or not may_be_range(y, None):
            continue
        parts = earlier.inputs[cuts[start] : cuts[end]]
        for node in dict.fromkeys(y.readers):
            takes_parts = node.kind == schema.CHANNEL_CONCAT or len(parts) == 1
            if takes_parts and len(node.inputs) <= _MAX_PARTS:
                node.inputs = [new for old in node.inputs for new in (parts if old is y else [old])]


def _drop_splits(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == schema.CHANNEL_SPLIT:
            _read_slices_in_place(graph, node)
    graph.tidy()


def _read_slices_in_place(graph: Graph, split: Node) -> None:
    x = split.inputs[0]
    if not width(x):
        return
    kept = []
    for y, start, end in zip(
        split.outputs, split.attrs["starts"], split.attrs["ends"], strict=True
    ):
        fits = width(y) and is_aligned(start, y.dtype)
        if fits and not y.is_output and all(can_read_range(node, y) for node in y.readers):
            read_range(y, x, start)
            graph.context.report.blocks["slice read in place"] += 1
        else:
            kept.append((y, start, end))
    if kept:
        split.outputs, split.attrs["starts"], split.attrs["ends"] = map(
            list, zip(*kept, strict=True)
        )


def _parts(concat: Node) -> list[Tensor]:
    """What a Concat joins, seen through the Concats that need not be stored. Empty if too many."""
    parts: list[Tensor] = []
    pending = concat.inputs[::-1]
    for _ in range(2 * _MAX_PARTS):
        if not pending:
            return parts
        tensor = pending.pop()
        inner = tensor.producer
        if inner and inner.kind == schema.CHANNEL_CONCAT and may_be_range(tensor, None):
            pending += inner.inputs[::-1]
        else:
            parts.append(tensor)
    return []


def _inner_concats(
    root: Node, slots: Mapping[Tensor, int], position: dict[Node | None, int]
) -> dict[Node, list[Tensor]]:
    """The other Concats of neighbouring slots, as in DenseNet, with the parts that each joins."""
    joins: dict[Node, list[Tensor]] = {}
    reached, seen = list(slots), {root}
    for tensor in reached:  # The list grows as it is read.
        for node in tensor.readers:
            if node.kind == schema.CHANNEL_CONCAT and node not in seen:
                seen.add(node)
                own = _parts(node)
                first = slots.get(own[0], 0) if own else 0
                if own and all(slots.get(part) == i for i, part in enumerate(own, first)):
                    joins[node] = own
                    reached.append(node.outputs[0])
    absorbed = {root}
    for node in sorted(joins, key=position.__getitem__, reverse=True):
        if may_be_range(node.outputs[0], absorbed):
            absorbed.add(node)
    return {node: own for node, own in joins.items() if node in absorbed}


def _updates(parts: list[Tensor]) -> dict[Tensor, Tensor]:
    """Each earlier value of a part, with the value that a Pointwise node makes of it; latest first.

    In a DPN each block's Concat holds a running sum, and the next block's holds its update.
    """
    updates: dict[Tensor, Tensor] = {}
    values, seen = list(parts), set(parts)
    for value in values:  # The list grows as it is read.
        node = value.producer
        if node is None or node.kind != schema.POINTWISE or len(updates) == _MAX_PARTS:
            continue
        for old in (node.inputs[Input.X], node.input(Input.Z)):
            if (
                old is not None
                and old not in seen
                and width(old) == width(value)
                and updates_in_place(node, old, 0)
                and can_write_range(old, None)
                and any(reader.kind == schema.CHANNEL_CONCAT for reader in old.readers)
            ):
                updates[old] = value
                values.append(old)
                seen.add(old)
                break
    return updates


def _may_overwrite(
    root: Node, updates: Mapping[Tensor, Tensor], inner: Mapping[Node, list[Tensor]]
) -> bool:
    """Whether everything that sees an earlier value must run before that value's update."""
    concats = {root, *inner}
    for old, new in updates.items():
        writer, holders = new.producer, [node for node, own in inner.items() if old in own]
        if writer is None or not (can_write_range(old, concats) and can_write_range(new, concats)):
            return False
        # Being joined to a part of the root proves that it is not broadcast by its update.
        if all(part in updates for node in holders for part in inner[node]):
            return False
        readers = {reader for node in holders for reader in node.outputs[0].readers}
        if not (readers | ({*old.readers} - {writer})) - concats <= ancestors(writer):
            return False
    return True


def _assign_slots(
    root: Node, parts: list[Tensor], position: dict[Node | None, int]
) -> tuple[dict[Tensor, int], dict[Node, list[Tensor]]]:
    """The part whose place each tensor takes in the root's output, and the Concats this saves."""
    slots = {part: index for index, part in enumerate(parts)}
    if updates := _updates(parts):
        shared = dict(slots)
        for old, new in updates.items():
            shared[old] = shared[new]
        inner = _inner_concats(root, shared, position)
        if _may_overwrite(root, updates, inner):
            return shared, inner
    return slots, _inner_concats(root, slots, position)


def _split_source(
    root: Node, copied: Sequence[tuple[Tensor, int]], first_writer: Node, start: int
) -> Tensor | None:
    """The tensor that already holds the `copied` parts in their places.

    A CSP stage, a ShuffleNet unit and a ReXNet block have one. The writers may overwrite its other
    channels if all of its readers must run before them. The first, which writes from `start` on,
    may also read the very elements that it replaces.
    """
    split = copied[0][0].producer if copied else None
    if split is None or split.kind != schema.CHANNEL_SPLIT:
        return None
    source = split.inputs[0]
    slices = set(zip(split.outputs, split.attrs["starts"], strict=True))
    if slices != set(copied) or any(part.sole_reader is not root for part, _ in copied):
        return None
    maker = source.producer
    if maker is None or maker.kind not in _SOURCE_MAKERS:
        return None
    if "output_start" in maker.attrs or source.is_output or width(source) != width(root.outputs[0]):
        return None
    # Any other op might pass the memory itself on to a later reader, as Reshape does.
    earlier = {node for node in ancestors(first_writer) if can_read_range(node, source)}
    if updates_in_place(first_writer, source, start):
        earlier.add(first_writer)
    return source if {*source.readers} <= {split, *earlier} else None


def _launches_saved(concats: set[Node], copied: set[Tensor]) -> int:
    """The Concats go, and so does each Split whose slices can all be copied from where they lie."""
    splits = {p.producer for p in copied if p.producer and p.producer.kind == schema.CHANNEL_SPLIT}
    return len(concats) + sum(
        all(y in copied and may_be_range(y, concats) for y in split.outputs)
        and all(is_aligned(start, split.inputs[0].dtype) for start in split.attrs["starts"])
        and width(split.inputs[0]) > 0
        for split in splits
    )


def _join_in_place(graph: Graph, root: Node, position: dict[Node | None, int]) -> None:
    y, parts = root.outputs[0], _parts(root)
    if not parts or not all(map(width, [y, *parts])) or len(set(parts)) < len(parts):
        return
    slots, inner = _assign_slots(root, parts, position)
    offsets = list(accumulate(map(width, parts), initial=0))
    starts = {part: offsets[slot] for part, slot in slots.items()}
    order = sorted(slots, key=lambda part: position.get(part.producer, -1))
    writers = {p: p.producer for p in order if p.producer and can_write_range(p, {root, *inner})}
    if not writers:
        return
    copied = [(part, starts[part]) for part in parts if part not in writers]
    first = next(iter(writers))
    whole = None if inner else _split_source(root, copied, writers[first], starts[first])
    if whole is not None:
        order = list(writers)
        _forget_origin(graph, whole)
    elif len(copied) > _launches_saved({root, *inner}, {part for part, _ in copied}):
        return

    views = {node.outputs[0]: own for node, own in inner.items()}
    for node in (root, *inner):
        graph.remove(node)
    versions: dict[Tensor, Tensor] = {}
    for part in order:
        filled = y if part is order[-1] else graph.variable(f"{y.name}_filling", y.dtype, y.shape)
        place = {"output_start": starts[part], "output_channels": width(y)}
        if writer := writers.get(part):
            writer.outputs[0] = filled
            writer.attrs |= place
            if whole is not None:
                writer.set_input(schema.destination_position(writer.op), whole)
            views[part] = [part]
        else:
            node = graph.add(schema.CHANNEL_INSERT, [part, whole], [filled], place)
            position[node] = position.get(part.producer, -1)
        whole = versions[part] = filled
    for tensor, own in views.items():
        read_range(tensor, versions[max(own, key=order.index)], starts[own[0]])
    graph.context.report.blocks["Concat written in place"] += 1 + len(inner)


def _forget_origin(graph: Graph, tensor: Tensor) -> None:
    """A tensor that is overwritten cannot be compared with the original model's."""
    assert isinstance(tensor, Variable)
    tensor.name = graph.context.tensor_names.fresh(f"{tensor.name}_reused")
    tensor.origin, tensor.declaration, tensor.original = None, None, False
