"""Names and positions of the custom ops that docs/ops.md specifies."""

from __future__ import annotations

import json
from collections.abc import Container
from dataclasses import asdict, dataclass
from enum import IntEnum
from operator import index
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx

DOMAIN = "ai.onnxfuse"
DOMAIN_VERSION = 1
# The latest. A node carries the first one that has all that it uses.
REVISION = 3

PRECISIONS = ("keep", "fp32", "tf32", "fp16", "bf16")

FUSED_CONV = "FusedConv"
FUSED_CONV_TRANSPOSE = "FusedConvTranspose"
FUSED_GEMM = "FusedGemm"
MOBILE_CONV = "MobileConv"
POINTWISE = "Pointwise"
LAYER_NORM = "LayerNorm"
POOL = "Pool"
GLOBAL_POOL = "GlobalPool"
CHANNEL_CONCAT = "ChannelConcat"
CHANNEL_GATHER = "ChannelGather"
CHANNEL_INSERT = "ChannelInsert"
CHANNEL_SPLIT = "ChannelSplit"
SPATIAL_RESIZE = "SpatialResize"

CONV_OPS = (FUSED_CONV, FUSED_CONV_TRANSPOSE)
WEIGHTED_OPS = (*CONV_OPS, FUSED_GEMM)
EPILOGUE_OPS = (*WEIGHTED_OPS, POINTWISE)
# The ops that run convolution kernels, and so take `math` and `tuning`.
TUNABLE_OPS = (*WEIGHTED_OPS, MOBILE_CONV)


class Input(IntEnum):
    """Input positions of the ops in EPILOGUE_OPS.

    FusedGemm ends at SLOPE2. After that, Pointwise has only INPUT_GATE and DESTINATION.
    """

    X = 0
    W = 1
    B = 2
    Z = 3
    SCALE = 4
    SHIFT = 5
    SLOPE = 6
    SLOPE2 = 7
    INPUT_SCALE = 8
    INPUT_SHIFT = 9
    INPUT_GATE = 10
    DESTINATION = 11
    SHORTCUT = 12
    SHORTCUT_W = 13


# MobileConv's dense layers, with the position of each one's weights. Its bias comes next.
MOBILE_LAYERS = {"expand": 3, "squeeze": 5, "excite": 7}


# The float32 vectors with one element per output channel, and per input channel.
OUTPUT_VECTORS = (Input.B, Input.SCALE, Input.SHIFT, Input.SLOPE, Input.SLOPE2)
INPUT_VECTORS = (Input.INPUT_SCALE, Input.INPUT_SHIFT)

# Each activation, with the names of its parameters in order.
ACTIVATIONS: dict[str, tuple[str, ...]] = {
    "Identity": (),
    "Relu": (),
    "LeakyRelu": ("alpha",),
    "PRelu": (),
    "Clip": ("min", "max"),
    "Sigmoid": (),
    "Tanh": (),
    "HardSigmoid": ("alpha", "beta"),
    "GatedHardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "Silu": (),
    "Gelu": (),
    "GeluTanh": (),
    "Mish": (),
    "Elu": ("alpha",),
}

_EPILOGUE = ("activation", "activation_params", "activation2", "activation2_params", "residual")
_GEMM = (*_EPILOGUE, "math", "tuning")
_WINDOW = ("strides", "dilations", "pads")
POOL_WINDOW = ("kernel_shape", *_WINDOW, "auto_pad", "ceil_mode")
_OUTPUT_RANGE = ("output_start", "output_channels")
_RANGES = ("input_start", "input_channels", *_OUTPUT_RANGE)
_CONV = (
    *_WINDOW,
    *("group", "input_activation", "input_activation_params", "input_layout"),
    *("input_start", "residual_start", *_OUTPUT_RANGE, "shortcut_strides"),
    *(f"pool_{name}" for name in POOL_WINDOW),
    *_GEMM,
)
_MOBILE_ACTIVATIONS = (
    f"{layer}activation{suffix}"
    for layer in ("", *(f"{name}_" for name in MOBILE_LAYERS))
    for suffix in ("", "_params")
)

# Every attribute that a node of each op may carry, besides `revision`.
ATTRIBUTES: dict[str, tuple[str, ...]] = {
    FUSED_CONV: (*_CONV, "auto_pad"),
    FUSED_CONV_TRANSPOSE: (*_CONV, "output_padding"),
    FUSED_GEMM: _GEMM,
    MOBILE_CONV: (
        *_WINDOW,
        *("auto_pad", "group", "input_start"),
        *_MOBILE_ACTIVATIONS,
        *("math", "tuning"),
    ),
    POINTWISE: (*_EPILOGUE, *_RANGES, "residual_start"),
    LAYER_NORM: ("epsilon",),
    POOL: ("mode", *POOL_WINDOW, "count_include_pad", "count_overhang", *_RANGES),
    GLOBAL_POOL: ("mode",),
    CHANNEL_CONCAT: (),
    CHANNEL_GATHER: (),
    CHANNEL_INSERT: _RANGES,
    CHANNEL_SPLIT: ("starts", "ends"),
    SPATIAL_RESIZE: ("scales", "mode", "coordinate_transformation_mode", "nearest_mode"),
}
OPS = tuple(ATTRIBUTES)

ORIGINS_KEY = "onnxfuse.origins"


# The attributes that revision 2 added to older ops.
_LATER_ATTRIBUTES = {
    MOBILE_CONV: ("input_start",),
    POINTWISE: (*_RANGES, "residual_start"),
    POOL: _RANGES,
    CHANNEL_INSERT: ("input_start",),
}


def revision_needed(op: str, attributes: Container[str], input_count: int) -> int:
    if "count_overhang" in attributes:
        return 3
    if op in (CHANNEL_GATHER, LAYER_NORM) or (op == POINTWISE and input_count > Input.INPUT_GATE):
        return 2
    return 2 if any(name in attributes for name in _LATER_ATTRIBUTES.get(op, ())) else 1


def destination_position(op: str) -> int:
    return Input.DESTINATION if op in EPILOGUE_OPS else 1


@dataclass(frozen=True)
class TensorOrigin:
    """The tensor of the original model that a tensor of the optimized model stands for.

    To recover the original value, drop the `holes` from the last axis and keep the first `channels`
    entries that are left (all of them if `channels` is None). Then move that axis to position 1 if
    `channels_last` is set. The element type may be narrower than the original's.
    """

    name: str
    channels_last: bool = False
    channels: int | None = None
    #: The start and end of each run of padding that lies between real channels.
    holes: tuple[tuple[int, int], ...] = ()


def record_origins(node: onnx.NodeProto, origins: dict[str, TensorOrigin]) -> None:
    """Store the origins of a node's outputs, by output name, as JSON in its metadata."""
    records = {name: asdict(origin) for name, origin in origins.items()}
    for record in records.values():
        if not record["holes"]:  # Versions that know no holes can then read it.
            del record["holes"]
    node.metadata_props.add(key=ORIGINS_KEY, value=json.dumps(records))


def _read_origin(record: dict[str, Any]) -> TensorOrigin:
    holes = tuple((index(start), index(end)) for start, end in record.pop("holes", ()))
    return TensorOrigin(**record, holes=holes)


def tensor_origins(model: onnx.ModelProto) -> dict[str, TensorOrigin]:
    """Map the main graph's rewritten tensors to the original ones, in node order.

    A tensor that is not listed either has no counterpart, or has its name and layout unchanged.
    """
    return {
        name: _read_origin(record)
        for node in model.graph.node
        for entry in node.metadata_props
        if entry.key == ORIGINS_KEY
        for name, record in json.loads(entry.value).items()
    }
