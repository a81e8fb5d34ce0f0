"""Make Concat and Split free: convs write, and read, ranges of one wide tensor's channels.

Each writer takes the wide tensor as it stands and returns it with one more range filled in, in the
same memory. That is safe because no range is written while anything may still read it.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from onnxfuse import schema
from onnxfuse.ir.graph import Graph, Node, Tensor, Variable
from onnxfuse.passes.numerics import numpy_type
from onnxfuse.schema import Input

_VECTOR_BYTES = 16
# These bound the work for one Concat, so that the pass takes linear time.
_MAX_PARTS = 128
_MAX_SEARCHED_NODES = 256
_RANGE_READERS = (*schema.CONV_OPS, schema.MOBILE_CONV)
_START_OF = {Input.X: "input_start", Input.Z: "residual_start"}


def share_channels(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.kind == schema.CHANNEL_SPLIT:
            _read_slices_in_place(graph, node)
    graph.tidy()
    position: dict[Node | None, int] = {node: index for index, node in enumerate(graph.nodes)}
    # A later Concat may hold an earlier one, so it has the first pick.
    for node in graph.nodes[::-1]:
        if node.kind == schema.CHANNEL_CONCAT and not node.outputs[0].is_output:
            _join_in_place(graph, node, position)
    graph.tidy()


def _width(tensor: Tensor) -> int:
    """The tensor's channels if they are a known, whole number of vectors, or else 0."""
    channels = tensor.shape[-1] if tensor.shape else None
    if not isinstance(channels, int):
        return 0
    return 0 if channels * numpy_type(tensor.dtype).itemsize % _VECTOR_BYTES else channels


def _can_read_range(node: Node, tensor: Tensor) -> bool:
    if node.kind not in _RANGE_READERS or tensor.dtype != node.outputs[0].dtype:
        return False
    places = {index for index, given in enumerate(node.inputs) if given is tensor}
    if Input.X in places and "input_layout" in node.attrs:
        return False
    weight = node.inputs[Input.W].shape
    is_whole = "residual_start" in node.attrs or (weight and weight[0] == _width(tensor))
    return places <= _START_OF.keys() and (Input.Z not in places or bool(is_whole))


def _read_range(tensor: Tensor, whole: Tensor, start: int) -> None:
    """Make the convs that read `tensor` read `whole` from channel `start`."""
    for node in dict.fromkeys(tensor.readers):
        for index, name in _START_OF.items():
            if node.kind in _RANGE_READERS and node.input(index) is tensor:
                node.inputs[index] = whole
                node.attrs[name] = node.attrs.get(name, 0) + start


def _read_slices_in_place(graph: Graph, split: Node) -> None:
    x = split.inputs[0]
    if not _width(x):
        return
    kept = []
    for y, start, end in zip(
        split.outputs, split.attrs["starts"], split.attrs["ends"], strict=True
    ):
        is_aligned = _width(y) and start * numpy_type(y.dtype).itemsize % _VECTOR_BYTES == 0
        if is_aligned and not y.is_output and all(_can_read_range(node, y) for node in y.readers):
            _read_range(y, x, start)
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
        if inner and inner.kind == schema.CHANNEL_CONCAT and _may_be_range(tensor, None):
            pending += inner.inputs[::-1]
        else:
            parts.append(tensor)
    return []


def _may_be_range(tensor: Tensor, concats: set[Node] | None) -> bool:
    """Whether only convs and `concats` (any Concat, for None) read the tensor."""
    return not tensor.is_output and all(
        _can_read_range(node, tensor)
        or (node.kind == schema.CHANNEL_CONCAT and (concats is None or node in concats))
        for node in tensor.readers
    )


def _inner_concats(
    root: Node, parts: list[Tensor], position: dict[Node | None, int]
) -> dict[Node, slice]:
    """The other Concats of neighbouring parts, as in DenseNet, with the parts that each joins."""
    index = {part: i for i, part in enumerate(parts)}
    spans: dict[Node, slice] = {}
    reached, seen = list(parts), {root}
    for tensor in reached:  # The list grows as it is read.
        for node in tensor.readers:
            if node.kind == schema.CHANNEL_CONCAT and node not in seen:
                seen.add(node)
                own = _parts(node)
                first = index.get(own[0], 0) if own else 0
                if own and parts[first : first + len(own)] == own:
                    spans[node] = slice(first, first + len(own))
                    reached.append(node.outputs[0])
    absorbed = {root}
    for node in sorted(spans, key=position.__getitem__, reverse=True):
        if _may_be_range(node.outputs[0], absorbed):
            absorbed.add(node)
    return {node: span for node, span in spans.items() if node in absorbed}


def _can_write_range(part: Tensor, concats: set[Node]) -> bool:
    node = part.producer
    return (
        node is not None
        and node.kind in schema.CONV_OPS
        and not node.attrs.keys() & {"output_start", "pool_kernel_shape"}
        and _may_be_range(part, concats)
    )


def _ancestors(node: Node) -> Iterator[Node]:
    """The nearest of the nodes that must run before this one."""
    found, seen = [node], {node}
    for current in found:  # The list grows as it is read.
        for tensor in current.inputs:
            if tensor.producer and tensor.producer not in seen and len(found) < _MAX_SEARCHED_NODES:
                seen.add(tensor.producer)
                found.append(tensor.producer)
                yield tensor.producer


def _split_source(
    root: Node, copied: Sequence[tuple[Tensor, int]], first_writer: Node
) -> Tensor | None:
    """The tensor that already holds the `copied` parts in their places.

    A CSP stage and a ShuffleNet unit have one. The writers may overwrite its other channels if all
    of its readers must run before them.
    """
    split = copied[0][0].producer if copied else None
    if split is None or split.kind != schema.CHANNEL_SPLIT:
        return None
    source = split.inputs[0]
    slices = set(zip(split.outputs, split.attrs["starts"], strict=True))
    if slices != set(copied) or any(part.sole_reader is not root for part, _ in copied):
        return None
    maker = source.producer
    if maker is None or maker.kind not in (*schema.CONV_OPS, schema.CHANNEL_GATHER):
        return None
    if (
        "output_start" in maker.attrs
        or source.is_output
        or _width(source) != _width(root.outputs[0])
    ):
        return None
    # Any other op might pass the memory itself on to a later reader, as Reshape does.
    earlier = {node for node in _ancestors(first_writer) if _can_read_range(node, source)}
    return source if {*source.readers} <= {split, *earlier} else None


def _join_in_place(graph: Graph, root: Node, position: dict[Node | None, int]) -> None:
    y, parts = root.outputs[0], _parts(root)
    if not parts or not all(map(_width, [y, *parts])) or len(set(parts)) < len(parts):
        return
    inner = _inner_concats(root, parts, position)
    starts = dict(zip(parts, accumulate(map(_width, parts), initial=0), strict=False))
    order = sorted(parts, key=lambda part: position.get(part.producer, -1))
    writers = {p: p.producer for p in order if p.producer and _can_write_range(p, {root, *inner})}
    if not writers:
        return
    copied = [(part, starts[part]) for part in parts if part not in writers]
    whole = None if inner else _split_source(root, copied, next(iter(writers.values())))
    if whole is not None:
        order = list(writers)
        _forget_origin(graph, whole)
    elif len(copied) > 1 + len(inner):  # Each copy is a launch, and so was each Concat.
        return

    views = {node.outputs[0]: parts[span] for node, span in inner.items()}
    for node in (root, *inner):
        graph.remove(node)
    versions: dict[Tensor, Tensor] = {}
    for part in order:
        filled = y if part is order[-1] else graph.variable(f"{y.name}_filling", y.dtype, y.shape)
        place = {"output_start": starts[part], "output_channels": _width(y)}
        if writer := writers.get(part):
            writer.outputs[0] = filled
            writer.attrs |= place
            if whole is not None:
                writer.set_input(Input.DESTINATION, whole)
            views[part] = [part]
        else:
            node = graph.add(schema.CHANNEL_INSERT, [part, whole], [filled], place)
            position[node] = position.get(part.producer, -1)
        whole = versions[part] = filled
    for tensor, own in views.items():
        _read_range(tensor, versions[max(own, key=order.index)], starts[own[0]])
    graph.context.report.blocks["Concat written in place"] += 1 + len(inner)


def _forget_origin(graph: Graph, tensor: Tensor) -> None:
    """A tensor that is overwritten cannot be compared with the original model's."""
    assert isinstance(tensor, Variable)
    tensor.name = graph.context.tensor_names.fresh(f"{tensor.name}_reused")
    tensor.origin, tensor.declaration, tensor.original = None, None, False
