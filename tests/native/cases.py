"""Nodes of every op with their expected outputs, shared by the CPU and the GPU tests.

Most values are small multiples of a power of two. Their sums and products are exact in float32 and
TF32 in any order, so most results can be compared bit for bit.
"""

import functools
import itertools

import numpy as np

from tests.native import reference
from tests.native.block_cases import block_cases, range_cases
from tests.native.harness import Case
from tests.native.norm_cases import conv_norm_cases, layer_norm_cases, statistics_cases
from tests.native.reference import ACTIVATIONS, channels_first, standard, wide
from tests.native.store_cases import pad_mode_cases, snake_cases, store_cases
from tests.native.unweighted_cases import gate_cases, resampling_cases, unweighted_range_cases

# They call for 16-byte, 4-byte and 2-byte accesses.
CHANNELS = (24, 6, 5)
WEIGHTS = (1, 2, 4, 5, 6, 7, 8, 9)
RESIZE_MODES = {
    "mode": ("nearest", "linear"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "pytorch_half_pixel",
        "asymmetric",
        "align_corners",
    ),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
}


class Values:
    def __init__(self, dtype):
        self.dtype = dtype
        self.random = np.random.default_rng(0)

    def grid(self, *shape, steps=16, dtype=None):
        """From -2 to 2, in `steps` steps on each side."""
        values = self.random.integers(-steps, steps + 1, shape) * (2 / steps)
        return values.astype(dtype or self.dtype)

    def vector(self, channels):
        return self.grid(channels, steps=4, dtype=np.float32)

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(self.dtype)


def activation(key, name):
    return {key: name, f"{key}_params": ACTIVATIONS[name][1]}


def conv(inputs, op="FusedConv", **attributes):
    product = reference.convolve(op, inputs, attributes)
    expected = reference.epilogue(product, inputs, attributes)
    launches = 1 if expected.shape == product.shape else 2
    return Case(op, inputs, attributes, [expected], True, WEIGHTS, launches=launches)


def pointwise(inputs, exact=True, **attributes):
    x = wide(inputs[0]) * (wide(inputs[1], 1) if len(inputs) > 1 else 1)
    expected = reference.epilogue(x, inputs, attributes)
    return Case("Pointwise", inputs, attributes, [expected], exact, gpu_kernel="pointwise")


def conv_geometry(v):
    for x, w, attributes in [
        ((2, 9, 7, 16), (24, 3, 3, 16), {"pads": [1, 1, 1, 1]}),
        ((2, 9, 7, 5), (7, 3, 2, 5), {"pads": [0, 1, 2, 0], "strides": [2, 1]}),
        ((1, 9, 11, 8), (8, 3, 3, 8), {"pads": [2, 1, 2, 1], "dilations": [2, 3], "math": "fp32"}),
        ((2, 6, 5, 12), (6, 3, 3, 4), {"group": 3}),
        ((2, 6, 5, 8), (16, 3, 3, 1), {"group": 8, "pads": [1, 1, 1, 1]}),
        ((2, 8, 7, 3), (8, 3, 4, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((2, 8, 7, 3), (8, 3, 4, 3), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ((2, 8, 8, 8), (8, 1, 1, 8), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((2, 5, 6, 8), (8, 3, 3, 8), {"strides": [2**24, 1], "pads": [2, 0, 2, 0]}),
        ((3, 13, 6), (4, 5, 6), {"pads": [1, 3], "strides": [2]}),
        ((2, 4, 5, 6, 8), (8, 2, 3, 1, 8), {"pads": [1, 0, 0, 0, 1, 1], "strides": [1, 2, 1]}),
        ((2, 3, 10, 9), (8, 3, 3, 3), {"input_layout": "channels_first", "strides": [2, 2]}),
        ((2, 5, 9), (4, 3, 5), {"input_layout": "channels_first", "tuning": ["9|other", ""]}),
    ]:
        yield conv([v.grid(*x), v.grid(*w), v.vector(w[0])], **attributes)

    # ONNX Runtime's Conv rejects SAME with a dilation, so the reference spells out the pads.
    case = conv([v.grid(1, 7, 6, 4), v.grid(4, 3, 2, 4)], dilations=[2, 3], pads=[2, 1, 2, 2])
    case.attributes |= {"pads": None, "auto_pad": "SAME_UPPER"}
    yield case

    for x, w, attributes in [
        ((2, 5, 4, 16), (8, 2, 2, 16), {"strides": [2, 2]}),
        ((1, 5, 4, 6), (4, 3, 4, 3), {"strides": [2, 3], "pads": [1, 0, 0, 2], "group": 2}),
        ((2, 7, 3), (5, 3, 3), {"strides": [3], "dilations": [2], "output_padding": [2]}),
        ((1, 2, 3, 4, 8), (8, 2, 2, 3, 8), {"strides": [2, 1, 2], "output_padding": [1, 0, 1]}),
    ]:
        yield conv([v.grid(*x), v.grid(*w), v.vector(w[0])], "FusedConvTranspose", **attributes)

    for shape in [(3, 16), (2, 5, 7), (2, 3, 4, 16), (2, 2, 3, 4, 8)]:
        yield conv([v.grid(*shape), v.grid(8, shape[-1]), v.vector(8)], "FusedGemm")


def _with_optional_inputs(inputs, positions):
    """The inputs and the attributes that they need, for each subset of `positions`."""
    for count in range(len(positions) + 1):
        for absent in itertools.combinations(positions, count):
            chosen = [None if i in absent else x for i, x in enumerate(inputs)]
            attributes = {
                "activation": "Relu" if chosen[6] is None else "PRelu",
                "activation2": "Identity" if chosen[7] is None else "PRelu",
                "residual": ("Add", "Mul")[count % 2],
            }
            while count % 2 and chosen[-1] is None:
                chosen.pop()
            yield chosen, attributes


def conv_optional_inputs(v):
    x, w, z = (
        v.grid(2, 4, 3, 8, steps=4),
        v.grid(16, 1, 1, 8, steps=2),
        v.grid(2, 4, 3, 16, steps=4),
    )
    inputs = [x, w, v.vector(16), z, *(v.vector(16) for _ in range(4))]
    for chosen, attributes in _with_optional_inputs(inputs, range(2, 8)):
        yield conv(chosen, **attributes)
    for op, weights in [("FusedConvTranspose", w), ("FusedGemm", w.reshape(16, 8))]:
        for chosen, attributes in _with_optional_inputs([x, weights, *inputs[2:]], (2, 3, 7)):
            yield conv(chosen, op, **attributes)

    prologue = [v.vector(8), v.vector(8), v.grid(2, 1, 1, 8, steps=4)]
    w = v.grid(16, 3, 3, 8)
    for present in itertools.product((False, True), repeat=3):
        chosen = [value if keep else None for value, keep in zip(prologue, present, strict=True)]
        inputs = [x, w, *[None] * 6, *chosen]
        yield conv(inputs, pads=[1, 1, 1, 1], input_activation="Relu")
        inputs = [np.ascontiguousarray(np.moveaxis(x, -1, 1), np.float32), *inputs[1:]]
        case = conv(inputs, "FusedConvTranspose", input_layout="channels_first")
        case.constant = ()
        yield case

    # A float32 input is rounded to the weights' type first.
    x = v.random.uniform(1, 2, (2, 5, 4, 3)).astype(np.float32)
    if v.dtype != np.float32:
        yield conv([x, v.grid(8, 3, 3, 3, steps=2)], pads=[1, 1, 1, 1])


def _broadcasts(shape):
    return itertools.product(*((1, size) for size in shape))


def conv_broadcasts(v):
    # These values keep the conv's result exact in bfloat16, which it is stored in when Z is larger.
    def gated(x, w, z, op="FusedConv"):
        inputs = [v.grid(*x, steps=2), v.grid(*w, steps=2), v.vector(w[0]), v.grid(*z)]
        inputs += [v.vector(w[0]), v.vector(w[0]), None, v.vector(w[0])]
        return conv(inputs, op, activation="Relu", residual="Mul", activation2="PRelu")

    for shape in _broadcasts((2, 3, 5, 16)):
        yield gated((2, 3, 5, 8), (16, 1, 1, 8), shape)
        yield gated((*shape[:3], 8), (shape[3], 1, 1, 8), (2, 3, 5, 16))
    yield gated((2, 1, 5, 8), (6, 1, 1, 8), (1, 3, 5, 1))
    yield gated((2, 7, 8), (16, 3, 8), (2, 1, 16))
    yield gated((2, 3, 4, 5, 8), (8, 1, 1, 1, 8), (1, 3, 1, 5, 8))
    yield gated((3, 8), (16, 8), (1, 16), "FusedGemm")
    yield gated((2, 3, 8), (16, 8), (1, 3, 16), "FusedGemm")
    yield gated((1, 8), (16, 8), (3, 16), "FusedGemm")


def pointwise_cases(v):
    special = np.array([[np.nan, np.inf, -np.inf, 0, 100, -100, 30, -30]], v.dtype)
    for name, key in itertools.product(ACTIVATIONS, ("activation", "activation2")):
        slope = np.linspace(0.25, 2, 8, dtype=np.float32) if name == "PRelu" else None
        slopes = [slope, None] if key == "activation" else [None, slope]
        x = np.concatenate([v.normal(40, 8), special])
        yield pointwise([x, *[None] * 5, *slopes], exact=False, **activation(key, name))

    x, z = v.grid(2, 3, 8), v.grid(2, 3, 8)
    inputs = [x, v.vector(8), v.vector(8), z, *(v.vector(8) for _ in range(4))]
    for chosen, attributes in _with_optional_inputs(inputs, range(1, 8)):
        yield pointwise(chosen, **attributes)

    def combined(x, z):
        before, after = x[-1], max(x[-1], z[-1])
        inputs = [v.grid(*x), v.vector(before), v.vector(before), v.grid(*z)]
        inputs += [v.vector(after), v.vector(before), v.vector(before), v.vector(after)]
        return pointwise(inputs, activation="PRelu", activation2="PRelu", residual="Mul")

    for channels in CHANNELS:
        full = (2, 3, 5, channels)
        for shape in _broadcasts(full):
            yield combined(full, shape)
            yield combined(shape, full)
    yield combined((2, 1, 4, 1, 8), (1, 3, 1, 5, 8))
    yield combined((2, 1, 4, 1), (2, 3, 1, 1))
    yield combined((1, 1), (1, 1))
    # Enough for several pixels per thread, with a remainder.
    yield combined((3, 57, 55, 128), (3, 1, 1, 128))


def pool_cases(v):
    def pool(x, mode, kernel, **attributes):
        op = "MaxPool" if mode == "max" else "AveragePool"
        expected = standard(op, channels_first(x), **attributes)
        attributes["mode"] = mode
        return Case("Pool", [x], attributes, [expected], mode == "max", gpu_kernel=kernel)

    uneven = {"strides": [2, 3], "pads": [1, 0, 0, 2]}
    for channels, (size, kernel, attributes) in itertools.product(
        CHANNELS,
        [
            ((9, 8), (3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
            ((9, 8), (3, 3), {**uneven, "ceil_mode": 1}),
            ((7, 6), (2, 2), {"strides": [2, 2]}),
            ((7, 5), (2, 2), {"strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}),
            ((7, 6), (2, 2), {"strides": [2, 1], "auto_pad": "SAME_UPPER"}),
            ((8, 7), (3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
            ((6, 7), (5, 5), {"pads": [2, 2, 2, 2]}),
            # Windows that overhang the input by less than a stride.
            ((1, 6), (2, 2), {"strides": [2, 2]}),
            ((2, 1), (4, 3), {"strides": [3, 2], "pads": [0, 1, 0, 0]}),
            ((9, 12), (2, 7), {**uneven, "ceil_mode": 1}),
            ((9, 11), (3, 3), {"dilations": [2, 3], "pads": [1, 2, 2, 1]}),
            ((5, 6), (3, 3), {"strides": [2**24, 1], "pads": [2, 0, 2, 0]}),
            ((13,), (4,), {"strides": [3], "pads": [1, 2]}),
            ((4, 5, 6), (2, 3, 2), {"strides": [2, 1, 2], "pads": [1, 1, 0, 0, 1, 1]}),
            ((3, 5, 6), (1, 3, 3), {"strides": [1, 2, 2], "pads": [0, 1, 1, 0, 1, 1]}),
        ],
    ):
        x = v.grid(2, *size, channels) - v.dtype(1)
        square = kernel in [(2, 2), (3, 3), (1, 3, 3)] and "dilations" not in attributes
        name = f"pool_{kernel[-1]}x{kernel[-1]}" if square else "pool_general"
        wide_5x5 = kernel == (5, 5) and channels == 24
        yield pool(x, "max", "pool_5x5" if wide_5x5 else name, kernel_shape=kernel, **attributes)
        for pads in (0, 1):
            yield pool(
                x, "average", name, kernel_shape=kernel, count_include_pad=pads, **attributes
            )

    for channels, mode, size in itertools.product(CHANNELS, ("max", "average"), (2, 4)):
        x = v.grid(1, 8, 8, channels)
        x[0, 1, 2, 3], x[0, 4, 4, 0], x[0, :4, :4, 1] = np.nan, np.inf, -np.inf
        windows = wide(x).reshape(1, 8 // size, size, 8 // size, size, channels)
        expected = (np.max if mode == "max" else np.mean)(windows, axis=(2, 4))
        attributes = {"mode": mode, "kernel_shape": [size, size], "strides": [size, size]}
        yield Case("Pool", [x], attributes, [expected], exact=True)


def global_pool_cases(v):
    shapes = [(3, 7, 5, channels) for channels in (*CHANNELS, 1, 70, 136)]
    shapes += [(2, 9, 16), (2, 3, 4, 5, 8), (2, 1, 1, 8), (1, 7, 7, 2048), (150, 17, 19, 8)]
    shapes += [(1, 112, 112, 32), (2, 56, 56, 144), (1, 131, 127, 3), (1, 301, 257, 8)]
    for shape, mode in itertools.product(shapes, ("max", "average")):
        x = v.normal(*shape) - v.dtype(5) if mode == "max" else v.grid(*shape)
        x.flat[-1] = np.nan if x.shape[-1] > 1 else x.flat[-1]
        pool = np.max if mode == "max" else np.mean
        expected = pool(wide(x), axis=tuple(range(1, x.ndim - 1)), keepdims=True)
        yield Case("GlobalPool", [x], {"mode": mode}, [expected], exact=mode == "max")


def channel_cases(v):
    for pixels, widths in [
        ((2, 3, 5), [8]),
        ((2, 3, 5), [16, 8, 24]),
        ((2, 7), [4, 0, 12]),
        ((3,), [6, 2, 10]),
        ((1, 2, 3, 4), [3, 8, 1]),
        ((2, 3, 2), [8] * 8),
        ((2, 3, 2), [8] * 9),
        ((1, 7, 7), [64, *[32] * 32]),
        ((2, 3), [1, 2] * 32),
        ((2, 3), [8, 16] * 70),
        ((3, 57, 55), [64, 32, 32]),
    ]:
        parts = [v.normal(*pixels, width) for width in widths]
        whole = np.concatenate(parts, axis=-1)
        yield Case("ChannelConcat", parts, {}, [whole], True, gpu_kernel="channel_copy")
        ends = list(itertools.accumulate(widths))
        ranges = {"starts": [0, *ends[:-1]], "ends": ends}
        yield Case("ChannelSplit", [whole], ranges, parts, True, gpu_kernel="channel_copy")
    x = v.normal(2, 3, 5, 32)
    for starts, ends in [([16, 0, 8], [32, 24, 16]), ([3, 20], [11, 28])]:
        parts = [x[..., start:end] for start, end in zip(starts, ends, strict=True)]
        yield Case("ChannelSplit", [x], {"starts": starts, "ends": ends}, parts, exact=True)


def gather_cases(v):
    def gather(x, indices, constant=(1,)):
        indices = np.asarray(indices, np.int32)
        inside = (indices >= 0) & (indices < x.shape[-1])
        expected = np.zeros((*x.shape[:-1], len(indices)), x.dtype)
        expected[..., inside] = x[..., indices[inside]]
        return Case("ChannelGather", [x, indices], {}, [expected], True, constant, "channel_gather")

    for shape, count in itertools.product(
        [(2, 3, 5, 16), (3, 7), (2, 9, 1), (1, 2, 3, 4, 6)], CHANNELS
    ):
        yield gather(v.normal(*shape), v.random.integers(-1, shape[-1], count))
    x = v.normal(2, 3, 5, 8)
    x[0, 1, 2, :3], x[..., 7] = (np.nan, np.inf, -np.inf), np.nan
    for constant in [(), (1,)]:
        yield gather(x, [2, 1, 0, -1, 7, 8, -2, 9, 2**31 - 1, -(2**31), 2**30, 3] * 2, constant)
    # Enough for several pixels per thread, with a remainder.
    for count in (128, 18, 17):
        yield gather(v.normal(3, 57, 55, 120), v.random.integers(-1, 120, count))


def resize_cases(v):
    roundings = RESIZE_MODES["nearest_mode"]
    modes = [{"mode": "linear"}, *({"nearest_mode": rounding} for rounding in roundings)]
    channels = itertools.cycle(CHANNELS)
    for transform, mode, (size, scales, sizes) in itertools.product(
        RESIZE_MODES["coordinate_transformation_mode"],
        modes,
        [
            ((5, 3), [2.0, 2.0], None),
            ((6, 7), [0.5, 1.7], None),
            ((4, 5), [1.1, 1.1], None),
            ((5, 8), None, [13, 6]),
            ((5, 4), None, [1, 4]),
            ((7,), [3.0], None),
            ((2, 3, 4), None, [5, 6, 3]),
        ],
    ):
        x = v.grid(2, *size, next(channels))
        attributes = {"coordinate_transformation_mode": transform, **mode}
        # ONNX Runtime interpolates along two or three axes, so a 1-D input gains one.
        lifted = channels_first(x[:, None] if len(size) == 1 else x)
        kept = lifted.ndim - len(size)
        full_scales = scales and np.array([1] * kept + scales, np.float32)
        full_sizes = sizes and np.array([*lifted.shape[:kept], *sizes])
        expected = standard("Resize", lifted, None, full_scales, full_sizes, **attributes)
        yield Case(
            "SpatialResize",
            [x, np.array(sizes)] if sizes else [x],
            {"scales": scales, **attributes},
            [expected[:, 0] if len(size) == 1 else expected],
            exact="nearest_mode" in mode,
            constant=(1,) if len(size) == 3 else (),
        )
    x = v.normal(2, 5, 3, 24)
    doubled = x.repeat(2, axis=1).repeat(2, axis=2)
    yield Case("SpatialResize", [x], {"scales": [2.0, 2.0]}, [doubled], True, (), "resize_double")
    x = v.grid(2, 3, 5, 7)
    for mode in RESIZE_MODES["mode"]:
        expected = standard("Resize", x.astype("f"), None, None, np.array([2, 3, 20, 9]), mode=mode)
        attributes = {"mode": mode, "layout": "channels_first"}
        yield Case("SpatialResize", [x, np.array([20, 9])], attributes, [channels_first(expected)])


def empty_cases(v):
    x, w = v.grid(0, 4, 6, 8), v.grid(16, 1, 1, 8)
    for op, inputs, attributes, shape in [
        ("FusedConv", [x, w], {}, (0, 4, 6, 16)),
        ("FusedConv", [v.grid(1, 4, 6, 8), w, None, v.grid(0, 1, 1, 1)], {}, (0, 4, 6, 16)),
        ("FusedConvTranspose", [x, w], {}, (0, 4, 6, 16)),
        ("FusedGemm", [v.grid(2, 0, 8), v.grid(16, 8)], {}, (2, 0, 16)),
        ("Pointwise", [x, v.vector(8)], {}, (0, 4, 6, 8)),
        ("LayerNorm", [x, v.vector(8)], {}, (0, 4, 6, 8)),
        ("Pool", [x], {"mode": "max", "kernel_shape": [2, 2]}, (0, 3, 5, 8)),
        ("GlobalPool", [x], {"mode": "average"}, (0, 1, 1, 8)),
        ("ChannelConcat", [x, x], {}, (0, 4, 6, 16)),
        ("ChannelGather", [x, np.array([1, -1, 0], np.int32)], {}, (0, 4, 6, 3)),
        ("ChannelSplit", [x], {"starts": [2], "ends": [5]}, (0, 4, 6, 3)),
        ("SpatialResize", [x], {"scales": [2.0, 2.0]}, (0, 8, 12, 8)),
    ]:
        yield Case(op, inputs, attributes, [np.zeros(shape)], True, gpu_kernel="empty")


GROUPS = {
    "conv_geometry": conv_geometry,
    "conv_optional_inputs": conv_optional_inputs,
    "conv_broadcasts": conv_broadcasts,
    "ranges": range_cases,
    "blocks": block_cases,
    "pointwise": pointwise_cases,
    "gate": gate_cases,
    "unweighted_ranges": unweighted_range_cases,
    "resampling": resampling_cases,
    "layer_norm": layer_norm_cases,
    "norm_statistics": statistics_cases,
    "conv_norms": conv_norm_cases,
    "pad_modes": pad_mode_cases,
    "stores": store_cases,
    "snake": snake_cases,
    "pool": pool_cases,
    "global_pool": global_pool_cases,
    "channels": channel_cases,
    "gather": gather_cases,
    "resize": resize_cases,
    "empty": empty_cases,
}


@functools.cache
def make_cases(group, dtype):
    """Shared between tests: change a case with `dataclasses.replace`."""
    return tuple(GROUPS[group](Values(dtype)))
