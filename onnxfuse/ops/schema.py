"""The specification of our ops. The library's table and docs/ops.md are tested against it."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from operator import index
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx

DOMAIN = "ai.onnxfuse"
DOMAIN_VERSION = 1

#: Those that any model can be given. int8 needs a quantized model, or samples.
PRECISIONS = ("keep", "fp32", "tf32", "fp16", "bf16")

FUSED_CONV = "FusedConv"
FUSED_CONV_TRANSPOSE = "FusedConvTranspose"
FUSED_GEMM = "FusedGemm"
FUSED_ATTENTION = "FusedAttention"
MOBILE_CONV = "MobileConv"
QUANTIZED_CONV = "QuantizedConv"
CONV_CHAIN = "ConvChain"
REQUANTIZE = "Requantize"
POINTWISE = "Pointwise"
LAYER_NORM = "LayerNorm"
NORM_STATISTICS = "NormStatistics"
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
# The ops that run convolution kernels on floats, and so take `math` and `tuning`.
TUNABLE_OPS = (*WEIGHTED_OPS, MOBILE_CONV)
# Those, the one on bytes and their chains, which take `tuning`.
PLANNED_OPS = (*TUNABLE_OPS, QUANTIZED_CONV, CONV_CHAIN)
BYTE_OPS = (QUANTIZED_CONV, REQUANTIZE)


class Input(IntEnum):
    """Input positions of the ops in EPILOGUE_OPS.

    After SLOPE2, FusedGemm has only OUTPUT_LIKE, and Pointwise only INPUT_GATE, DESTINATION,
    INPUT_NORM, FREQUENCY and FREQUENCY2.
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
    INPUT_NORM = 14
    FREQUENCY = 15
    FREQUENCY2 = 16
    INPUT_SLOPE = 17
    INPUT_FREQUENCY = 18
    NORM_SCALE = 19
    NORM_BIAS = 20
    NORM_SAMPLE_SCALE = 21
    NORM_SAMPLE_SHIFT = 22
    OUTPUT_LIKE = 23


class QuantizedInput(IntEnum):
    """Input positions of QuantizedConv."""

    X = 0
    W = 1
    B = 2
    Z = 3
    W_SCALE = 4
    BORDER_B = 5
    DESTINATION = 6
    OUTPUT_LIKE = 7
    SHORTCUT = 8
    SHORTCUT_W = 9
    SHORTCUT_B = 10
    SHORTCUT_W_SCALE = 11


class PoolInput(IntEnum):
    """Input positions of Pool."""

    X = 0
    DESTINATION = 1
    INPUT_SCALE = 2
    INPUT_SHIFT = 3


# MobileConv's dense layers, with the position of each one's weights. Its bias comes next.
MOBILE_LAYERS = {"expand": 3, "squeeze": 5, "excite": 7}


# The float32 vectors with one element per output channel, and per input channel.
OUTPUT_VECTORS = (
    *(Input.B, Input.SCALE, Input.SHIFT, Input.SLOPE, Input.SLOPE2),
    *(Input.FREQUENCY, Input.FREQUENCY2),
)
INPUT_VECTORS = (Input.INPUT_SCALE, Input.INPUT_SHIFT, Input.INPUT_SLOPE, Input.INPUT_FREQUENCY)

# Where the activation in each attribute finds its slope and, if it is Snake, its frequency.
ACTIVATION_VECTORS = {
    "activation": (Input.SLOPE, Input.FREQUENCY),
    "activation2": (Input.SLOPE2, Input.FREQUENCY2),
    "input_activation": (Input.INPUT_SLOPE, Input.INPUT_FREQUENCY),
}

# NormStatistics' inputs after X, and its settings. A convolution has them prefixed with `norm_`.
NORM_INPUTS = ("scale", "bias", "sample_scale", "sample_shift")
NORM_ATTRIBUTES = ("group_channels", "epsilon")
# A convolution's attributes that change how its result is stored.
STORE_ATTRIBUTES = ("kept_filters", "shuffle", "output_layout")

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
    "Snake": (),
}
CLAMPS = ("Identity", "Relu", "Clip")


@dataclass(frozen=True)
class OpSpec:
    """All that a node of one op may have, and the revision that brought each part."""

    #: By position. A position that the op does not use has an empty name.
    inputs: tuple[str, ...]
    #: Besides `revision`.
    attributes: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ("Y",)
    since: int = 1
    #: The inputs and attributes that came after the op itself.
    added: Mapping[str, int] = field(default_factory=dict)

    def revision(self, used: Iterable[str]) -> int:
        """The first revision that has the op, and all these inputs and attributes."""
        return max((self.added.get(name, self.since) for name in used), default=self.since)


_GEMM_INPUTS = ("X", "W", "B", "Z", "scale", "shift", "slope", "slope2")
_POINTWISE_INPUTS_4 = ("input_norm", "frequency", "frequency2")
_CONV_INPUTS_4 = (
    *(*_POINTWISE_INPUTS_4, "input_slope", "input_frequency"),
    *(f"norm_{name}" for name in NORM_INPUTS),
    "output_like",
)
_CONV_INPUTS = (
    *_GEMM_INPUTS,
    *("input_scale", "input_shift", "input_gate", "destination", "shortcut", "shortcut_W"),
    *_CONV_INPUTS_4,
)
_BYTE_SHORTCUT = ("shortcut", "shortcut_W", "shortcut_B", "shortcut_W_scale")
_MOBILE_INPUTS = ("X", "W", "B", *(f"{name}_{part}" for name in MOBILE_LAYERS for part in "WB"))

_EPILOGUE = ("activation", "activation_params", "activation2", "activation2_params", "residual")
_GEMM = (*_EPILOGUE, "math", "tuning")
_WINDOW = ("strides", "dilations", "pads")
POOL_WINDOW = ("kernel_shape", *_WINDOW, "auto_pad", "ceil_mode")
_OUTPUT_RANGE = ("output_start", "output_channels")
_INPUT_RANGE = ("input_start", "input_channels")
_RANGES = (*_INPUT_RANGE, *_OUTPUT_RANGE)
_CONV_4 = ("pad_mode", *STORE_ATTRIBUTES, *(f"norm_{name}" for name in NORM_ATTRIBUTES))
_CONV_ADDED = dict.fromkeys((*_CONV_INPUTS_4, *_CONV_4), 4) | {"output_grid": 5}
_RESIDUAL_ACTIVATION = ("residual_activation", "residual_activation_params")
_CONV = (
    *_WINDOW,
    *("group", "input_activation", "input_activation_params", "input_layout"),
    *("input_start", "residual_start", *_OUTPUT_RANGE, "shortcut_strides"),
    *(f"pool_{name}" for name in POOL_WINDOW),
    *_GEMM,
    *_CONV_4,
    "output_grid",
)
_MOBILE_ACTIVATIONS = tuple(
    f"{layer}activation{suffix}"
    for layer in ("", *(f"{name}_" for name in MOBILE_LAYERS))
    for suffix in ("", "_params")
)

# What a link of a ConvChain may be, and have. Each link's names are behind one of the prefixes, of
# which the last link has the first.
LINK_OPS = (FUSED_CONV, FUSED_GEMM, MOBILE_CONV, QUANTIZED_CONV)
LINK_PREFIXES = ("", "conv1_", "conv2_")
LINK_INPUTS = (
    *("W", "B", "Z", "destination", "shortcut", "shortcut_W", "expand_W", "expand_B"),
    *("W_scale", "border_B", "shortcut_B", "shortcut_W_scale"),
)
_LAYER = (*_WINDOW, "group", "input_start", "residual_start", *_OUTPUT_RANGE, "shortcut_strides")
_QUANTIZATION = (
    "pad_value",
    "sum_bounds",
    "activation_bounds",
    "residual_grid",
    "output_grid",
    "shortcut_summed",
)
LINK_ATTRIBUTES = (
    *(*_LAYER, "auto_pad", *_EPILOGUE, *_QUANTIZATION),
    *("expand_activation", "expand_activation_params"),
)

#: The inputs and attributes of the prologue that a Pool, and the last link of a chain, may have.
PROLOGUE = ("input_scale", "input_shift", "input_activation", "input_activation_params")
#: Those of the gate that the first link of a chain may have, for the second.
GATE_INPUTS = ("squeeze_W", "squeeze_B", "excite_W", "excite_B")
GATE_ATTRIBUTES = tuple(
    name for name in _MOBILE_ACTIVATIONS if name.startswith(("squeeze", "excite"))
)
_CHAIN_GATE = tuple(LINK_PREFIXES[1] + name for name in (*GATE_INPUTS, *GATE_ATTRIBUTES))
RESIZE_MODES = ("mode", "coordinate_transformation_mode", "nearest_mode")
#: What a SpatialResize node has that does more than resize.
RESIZE_EXTRAS = ("destination", "Z", *_EPILOGUE[:2], *_RANGES, "residual_start")

SPECS = {
    FUSED_CONV: OpSpec(_CONV_INPUTS, (*_CONV, "auto_pad"), ("Y", "norm"), added=_CONV_ADDED),
    FUSED_CONV_TRANSPOSE: OpSpec(
        _CONV_INPUTS, (*_CONV, "output_padding"), ("Y", "norm"), added=_CONV_ADDED
    ),
    FUSED_GEMM: OpSpec(
        (*_GEMM_INPUTS, *[""] * (Input.OUTPUT_LIKE - len(_GEMM_INPUTS)), "output_like"),
        _GEMM,
        added={"output_like": 4},
    ),
    MOBILE_CONV: OpSpec(
        _MOBILE_INPUTS,
        (*_WINDOW, "auto_pad", "group", "input_start", *_MOBILE_ACTIVATIONS, "math", "tuning"),
        outputs=("Y", "gate"),
        added={"input_start": 2},
    ),
    QUANTIZED_CONV: OpSpec(
        ("X", "W", "B", "Z", "W_scale", "border_B", "destination", "output_like", *_BYTE_SHORTCUT),
        (
            *(*_WINDOW, "group", *_QUANTIZATION[:3], *_EPILOGUE[:4], *_QUANTIZATION[3:]),
            *("input_start", "residual_start", *_OUTPUT_RANGE, "shortcut_strides", "tuning"),
        ),
        since=5,
        added=dict.fromkeys((*_BYTE_SHORTCUT, "shortcut_strides"), 6) | {"shortcut_summed": 10},
    ),
    CONV_CHAIN: OpSpec(
        (
            "X",
            *(prefix + name for prefix in LINK_PREFIXES for name in LINK_INPUTS),
            *PROLOGUE[:2],
            *_CHAIN_GATE[:4],
        ),
        (
            *(prefix + name for prefix in LINK_PREFIXES for name in ("op", *LINK_ATTRIBUTES)),
            *(f"{prefix}transient" for prefix in LINK_PREFIXES[1:]),
            *(*PROLOGUE[2:], *_CHAIN_GATE[4:], "tuning"),
        ),
        tuple(f"{prefix}Y" for prefix in LINK_PREFIXES),
        since=7,
        added=dict.fromkeys(PROLOGUE, 8)
        | dict.fromkeys(_CHAIN_GATE, 9)
        | {f"{prefix}shortcut_summed": 10 for prefix in LINK_PREFIXES},
    ),
    REQUANTIZE: OpSpec(
        ("X", "destination", "output_like"),
        ("input_grid", "output_grid", *_EPILOGUE[:2], *_RANGES),
        since=5,
    ),
    POINTWISE: OpSpec(
        (*_GEMM_INPUTS, "", "", "input_gate", "destination", "", "", *_POINTWISE_INPUTS_4),
        (*_EPILOGUE, *_RANGES, "residual_start", *_RESIDUAL_ACTIVATION),
        added={
            **dict.fromkeys(("input_gate", "destination", *_RANGES, "residual_start"), 2),
            **dict.fromkeys((*_POINTWISE_INPUTS_4, *_RESIDUAL_ACTIVATION), 4),
        },
    ),
    LAYER_NORM: OpSpec(
        ("X", "scale", "bias"),
        ("epsilon", "counted_channels"),
        since=2,
        added={"counted_channels": 4},
    ),
    NORM_STATISTICS: OpSpec(
        ("X", *NORM_INPUTS), (*NORM_ATTRIBUTES, *_INPUT_RANGE), outputs=("norm",), since=4
    ),
    FUSED_ATTENTION: OpSpec(
        ("Q", "K", "V", "bias", "mask", "tokens", "head_scales"),
        (
            "heads",
            "key_channels",
            "value_channels",
            "starts",
            "steps",
            "scale",
            "zero_nan",
            "min_norm",
        ),
        since=4,
    ),
    POOL: OpSpec(
        ("X", "destination", *PROLOGUE[:2]),
        (
            "mode",
            *POOL_WINDOW,
            "count_include_pad",
            "count_overhang",
            *_RANGES,
            *PROLOGUE[2:],
        ),
        added={
            **dict.fromkeys(("destination", *_RANGES), 2),
            "count_overhang": 3,
            **dict.fromkeys(PROLOGUE, 8),
        },
    ),
    GLOBAL_POOL: OpSpec(("X",), ("mode",)),
    CHANNEL_CONCAT: OpSpec(("X",)),  # Any number of times.
    CHANNEL_GATHER: OpSpec(("X", "indices"), since=2),
    CHANNEL_INSERT: OpSpec(("X", "destination"), _RANGES, added=dict.fromkeys(_INPUT_RANGE, 2)),
    CHANNEL_SPLIT: OpSpec(("X",), ("starts", "ends")),
    SPATIAL_RESIZE: OpSpec(
        ("X", "sizes", *RESIZE_EXTRAS[:2]),
        ("scales", *RESIZE_MODES, "layout", *RESIZE_EXTRAS[2:]),
        added={"layout": 4, **dict.fromkeys(RESIZE_EXTRAS, 8)},
    ),
}
OPS = tuple(SPECS)
ATTRIBUTES = {op: spec.attributes for op, spec in SPECS.items()}
# The latest. A node carries the first one that has all that it uses.
REVISION = max(spec.revision(spec.added) for spec in SPECS.values())

# The first in which any op takes uint8.
BYTES_REVISION = 5

ORIGINS_KEY = "onnxfuse.origins"


def revision_needed(op: str, attributes: Container[str], input_count: int) -> int:
    """An older library refuses a position that it does not know, even an empty one."""
    spec = SPECS[op]
    present = (name for name in spec.attributes if name in attributes)
    # An unused position came with the next one that is used.
    last = next(filter(None, spec.inputs[max(input_count - 1, 0) :]), "")
    return spec.revision((*spec.inputs[:input_count], last, *present))


def destination_position(op: str) -> int:
    return SPECS[op].inputs.index("destination") if "destination" in SPECS[op].inputs else 1


@dataclass(frozen=True)
class TensorOrigin:
    """The tensor of the original model that a tensor of the optimized model stands for.

    To recover the original value, drop the `holes` from the last axis and keep the first `channels`
    entries that are left (all of them if `channels` is None). Then move that axis to position 1 if
    `channels_last` is set. The element type may be narrower than the original's.

    Where the original's tensor is quantized, this one holds what its DequantizeLinear gives.
    """

    name: str
    channels_last: bool = False
    channels: int | None = None
    #: The start and end of each run of padding that lies between real channels.
    holes: tuple[tuple[int, int], ...] = ()
    #: The scale and the zero point, if the tensor holds its values as bytes.
    grid: tuple[float, ...] = ()


def record_origins(node: onnx.NodeProto, origins: dict[str, TensorOrigin]) -> None:
    """Store the origins of a node's outputs, by output name, as JSON in its metadata."""
    records = {name: asdict(origin) for name, origin in origins.items()}
    for record in records.values():
        for late in ("holes", "grid"):
            if not record[late]:  # Versions that do not know it can then read the rest.
                del record[late]
    node.metadata_props.add(key=ORIGINS_KEY, value=json.dumps(records))


def _read_origin(record: dict[str, Any]) -> TensorOrigin:
    holes = tuple((index(start), index(end)) for start, end in record.pop("holes", ()))
    scale, zero = map(float, record.pop("grid", (0, 0)))
    return TensorOrigin(**record, holes=holes, grid=(scale, zero) if scale else ())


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
