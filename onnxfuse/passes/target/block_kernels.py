"""Which blocks some kernel runs whole.

These are not limits of the ops: the library runs any valid block on any GPU, layer by layer if it
must. A block that no kernel takes would gain nothing, and would keep its layers out of other
fusions. tests/native/test_block_lists.py holds these rules to what the kernels declare.
"""

from onnxfuse.analysis.convs import takes_byte_shortcut
from onnxfuse.analysis.features import weight_shape
from onnxfuse.ir.graph import BFLOAT16, FLOAT16, Node

_VECTOR = 8  # 16-bit channels in 16 bytes
_STEM_ROW = 24  # the most elements in one row of a stem's filter
_MIN_SHORTCUT_CHANNELS = 33
# Each slab of the depthwise kernel reads the whole narrow input, so a wide one costs too much.
_MAX_EXPANSION_INPUT = 192


def takes_pool(conv: Node, pool: Node) -> bool:
    """A ResNet's 7x7 stem with its 3x3 max pool."""
    shape = weight_shape(conv)
    windows = shape[1:-1], conv.attrs["strides"], *map(pool.attrs.get, ("kernel_shape", "strides"))
    return (
        [tuple(window or ()) for window in windows] == [(7, 7), (2, 2), (3, 3), (2, 2)]
        and shape[-2] * shape[-1] <= _STEM_ROW
        and conv.attrs["group"] == 1
    )


def takes_shortcut(conv: Node, projection: Node) -> bool:
    """The sm90 GEMM, on dense 2-D convolutions."""
    filters, *kernel, channels = weight_shape(conv)
    return (
        _is_16_bit(conv)
        and (len(kernel), conv.attrs["group"]) == (2, 1)
        and channels >= _MIN_SHORTCUT_CHANNELS
        and not any(n % _VECTOR for n in (filters, channels, weight_shape(projection)[-1]))
    )


def takes_quantized_shortcut(conv: Node) -> bool:
    return conv.attrs["group"] == 1 and takes_byte_shortcut(weight_shape(conv))


def takes_depthwise(conv: Node) -> bool:
    """sm90_depthwise and sm90_expand."""
    filters, *kernel, group_channels = weight_shape(conv)
    return (
        _is_16_bit(conv)
        and kernel in ([3, 3], [5, 5])
        and list(conv.attrs["strides"]) in ([1, 1], [2, 2])
        and set(conv.attrs.get("dilations", ())) <= {1}
        and filters == group_channels * conv.attrs["group"]
        and filters % _VECTOR == _VECTOR % group_channels == 0
    )


def takes_gate_alone(conv: Node) -> bool:
    """sm90_gate, after a 2-D convolution with wider groups."""
    filters, *kernel, group_channels = weight_shape(conv)
    return (
        conv.outputs[0].dtype == FLOAT16
        and len(kernel) == 2
        and conv.attrs["group"] > 1
        and group_channels > _VECTOR
        and filters % _VECTOR == 0
    )


def takes_expansion(layer: Node) -> bool:
    """sm90_expand."""
    filters, *_, channels = weight_shape(layer)
    return channels % _VECTOR == 0 and channels <= min(filters, _MAX_EXPANSION_INPUT)


def has_one_tap(node: Node) -> bool:
    return (
        set(weight_shape(node)[1:-1]) <= {1}
        and not any(node.attrs.get("pads", ()))
        and node.attrs.get("group", 1) == 1
    )


def _is_16_bit(conv: Node) -> bool:
    return conv.outputs[0].dtype in (FLOAT16, BFLOAT16)
