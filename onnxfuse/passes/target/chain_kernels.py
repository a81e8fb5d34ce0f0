"""Which chains some kernel runs whole. Like block_kernels.py, these are not limits of the op.

A dense chain has a body, which is 1x1. It has a head of any window before it, a 1x1 tail after it,
or both. A mobile chain is a depthwise convolution, perhaps with its expansion, and its projection.
One that has an expansion may also have a gate.
A growth chain is DenseNet's: a head that adds a few channels to a tensor, and a 1x1 tail that reads
them all through a BatchNorm and a clamp.
"""

from collections.abc import Sequence

import onnx

from onnxfuse.analysis.channel_ranges import is_aligned, width
from onnxfuse.analysis.features import features, weight_shape
from onnxfuse.ir.graph import BFLOAT16, FLOAT16, Node
from onnxfuse.ops import schema
from onnxfuse.ops.body import EXPAND_W
from onnxfuse.ops.schema import Input
from onnxfuse.passes.target import block_kernels

_TYPES = (FLOAT16, BFLOAT16, onnx.TensorProto.UINT8)
_COMMON_ACTIVATIONS = (*schema.CLAMPS, "LeakyRelu", "Silu", "HardSwish", "Gelu")
# A head's and a tail's sums stay in registers, and what the body loads stays in shared memory.
_MOST_SUMS, _MOST_HEAD_SUMS = 256, 128
_MOST_PROJECTED, _MOST_GROWTH = 320, 64
_PIECE, _MOST_HELD_PIECES = 64, 8


def written_channels(node: Node) -> range:
    start = node.attrs.get("output_start", 0)
    return range(start, start + weight_shape(node)[0])


def read_channels(node: Node, place: int = Input.X) -> range:
    """Those that a link reads of one of its inputs."""
    if place == Input.X:
        start = node.attrs.get("input_start", 0)
        expansion = node.input(EXPAND_W) if node.kind == schema.MOBILE_CONV else None
        count = width(expansion) if expansion else weight_shape(node)[-1] * _groups(node)
        return range(start, start + count)
    if place == Input.Z and (start := node.attrs.get("residual_start")) is not None:
        return range(start, start + weight_shape(node)[0])
    return range(width(node.inputs[place]))


def passed_on(maker: Node, reader: Node) -> range:
    written, read = written_channels(maker), read_channels(reader)
    return range(max(written.start, read.start), min(written.stop, read.stop))


def may_follow(maker: Node, reader: Node) -> bool:
    """Whether the reader is 1x1, and its input starts or ends with what the maker computes."""
    if not _is_dense(reader) or not _is_pointwise(reader):
        return False
    near, read = passed_on(maker, reader), read_channels(reader)
    return len(near) > 0 and (near.start == read.start or near.stop == read.stop)


def takes(chain: Sequence[Node]) -> bool:
    """Each link is known to follow the one before it."""
    first, *rest = chain
    if any(features(link) & {"input_gate", "squeeze_W"} for link in chain):
        return len(chain) == 2 and _takes_gated(first, rest[0])
    if any(features(link).intersection(schema.PROLOGUE) for link in chain):
        return len(chain) == 2 and _takes_growth(first, rest[0])
    if not _is_dense(first):
        return len(chain) == 2 and _takes_mobile(first, rest[0])
    has_head = not _shortcut(first) and _filters(first) <= _MOST_HEAD_SUMS
    if has_head and _takes_body(first, rest[0], rest[1:]):
        return True
    is_body = _is_pointwise(first) and len(read_channels(first)) <= _MOST_SUMS
    return len(chain) == 2 and is_body and _takes_body(None, first, rest)


def name_of(chain: Sequence[Node]) -> str:
    if _is_dense(chain[0]):
        return f"chain of {len(chain)} convolutions"
    return "depthwise with its projection"


def _takes_body(head: Node | None, body: Node, tails: Sequence[Node]) -> bool:
    loaded = len(read_channels(body)) - (len(passed_on(head, body)) if head else 0)
    held = sum(-(-count // _PIECE) for count in (loaded, _shortcut(body)))
    is_planar = len(body.inputs[Input.X].shape or ()) <= 4
    return (
        _shortcut(body) <= _MOST_SUMS
        and held <= _MOST_HELD_PIECES
        and (is_planar or held == 0)
        and all(
            not _shortcut(tail)
            and _filters(tail) <= _MOST_SUMS
            and (is_planar or passed_on(body, tail) == read_channels(tail))
            for tail in tails
        )
    )


def _takes_growth(head: Node, tail: Node) -> bool:
    return (
        head.kind == tail.kind == schema.FUSED_CONV
        and _is_dense(head)
        and not features(head) & {"Z", "shortcut", *schema.PROLOGUE}
        and not features(tail) & {"Z", "shortcut"}
        and features(tail) >= {"input_scale", "input_shift"}
        and tail.attrs.get("input_activation", "Identity") in schema.CLAMPS
        and head.outputs[0].sole_reader is None
        and len(head.outputs[0].shape or ()) <= 4
        and written_channels(head).start >= read_channels(tail).start
        and written_channels(head).stop == read_channels(tail).stop
        and _filters(head) <= _MOST_GROWTH
        and _filters(tail) <= _MOST_SUMS
    )


def _takes_mobile(first: Node, projection: Node) -> bool:
    return (
        first.kind in (schema.FUSED_CONV, schema.MOBILE_CONV)
        and not features(first) & {"Z", "shortcut", "activation2", "output_start"}
        and block_kernels.takes_depthwise(first)
        and weight_shape(first)[-1] == 1
        and read_channels(projection) == written_channels(first)
        and first.outputs[0].sole_reader is projection
        and not _shortcut(projection)
        and _filters(projection) <= _MOST_PROJECTED
    )


def _takes_gated(first: Node, projection: Node) -> bool:
    if not {"expand_W", "squeeze_W"} <= features(first) or projection.kind != schema.FUSED_CONV:
        return False
    gate = first.outputs[1]
    return (
        projection.input(Input.INPUT_GATE) is gate
        and gate.sole_reader is projection
        and not features(projection).intersection(schema.PROLOGUE)
        and _takes_mobile(first, projection)
    )


def _is_dense(node: Node) -> bool:
    """With a common epilogue, and whole vectors of channels."""
    dtype, attrs = node.outputs[0].dtype, node.attrs
    if node.kind == schema.MOBILE_CONV or _groups(node) != 1 or dtype not in _TYPES:
        return False
    # Before a shortcut there is no activation, so the one after it takes that place.
    is_joined = bool(_shortcut(node)) and node.kind != schema.QUANTIZED_CONV
    spans = (read_channels(node), written_channels(node))
    return (
        attrs.get("activation", "Identity") in _COMMON_ACTIVATIONS
        and attrs.get("activation2", "Identity")
        in (_COMMON_ACTIVATIONS if is_joined else schema.CLAMPS)
        and attrs.get("residual", "Add") == "Add"
        and not _broadcasts(node)
        and all(is_aligned(end, dtype) for span in spans for end in (span.start, span.stop))
    )


def _broadcasts(node: Node) -> bool:
    """Whether Z is known to be smaller than the result. The library finds any other such case."""
    z, y = node.input(Input.Z), node.outputs[0]
    if z is None:
        return False
    sizes = zip((z.shape or ())[:-1], y.shape or (), strict=False)
    return not width(z) or any(own == 1 and size != 1 for own, size in sizes)


def _is_pointwise(node: Node) -> bool:
    return block_kernels.has_one_tap(node) and set(node.attrs.get("strides", ())) <= {1}


def _shortcut(node: Node) -> int:
    """The channels that its shortcut reads, or 0."""
    names = schema.SPECS[node.op].inputs
    weights = node.input(names.index("shortcut_W")) if "shortcut_W" in names else None
    return int(weights.shape[-1]) if weights and weights.shape else 0


def _filters(node: Node) -> int:
    return weight_shape(node)[0]


def _groups(node: Node) -> int:
    return int(node.attrs.get("group", 1))
