"""Convolution problems for the kernel tests, with their operands and float64 references."""

import itertools
import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from tests.support.norms import apply_norm, norm_of

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# By their spelling in a problem's text.
ACTIVATIONS = {
    "Identity": lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu:0.5": lambda x: np.where(x < 0, 0.5 * x, x),
    "Clip:-0.5:1.5": lambda x: np.clip(x, -0.5, 1.5),
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "HardSigmoid:0.25:0.375": lambda x: np.clip(0.25 * x + 0.375, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "GatedHardSigmoid:0.25:0.375": lambda x: x * np.clip(0.25 * x + 0.375, 0, 1),
    "Silu": lambda x: x * sigmoid(x),
    "Gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "GeluTanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Elu:0.75": lambda x: np.where(x < 0, 0.75 * np.expm1(np.minimum(x, 0)), x),
    "PRelu": None,
}
INPUT_ACTIVATIONS = ["Identity", "Relu", "LeakyRelu:0.5", "Clip:-0.5:1.5"]  # exact in every type

# The fields of a Case that a problem's text spells in another way, or not at all.
NOT_IN_TEXT = {
    *("size", "kernel", "stride", "pad", "end_pad", "dilation", "shortcut_stride", "pool_pad"),
    *("type", "float_input", "bias", "shuffle", "float_output", "norm_shared"),
}
# What a launch calls the operands of make_operands, where that is not the same.
LAUNCH_NAMES = {
    "x": "X",
    "w": "W",
    "bias": "B",
    "z": "Z",
    "shortcut": "shortcut.X",
    **{f"{step}_w": f"{step}.W" for step in ("shortcut", "expand", "squeeze", "excite")},
    **{f"{step}_b": f"{step}.B" for step in ("expand", "squeeze", "excite", "norm")},
    **{f"norm_{name}": f"norm.{name}" for name in ("scale", "sample_scale", "sample_shift")},
}


@dataclass(frozen=True)
class Case:
    """A geometry value is one int for all axes or one per axis; `end_pad` defaults to `pad`."""

    batch: int
    size: tuple
    channels: int
    filters: int
    kernel: object = 1
    stride: object = 1
    pad: object = 0
    end_pad: object = None
    dilation: object = 1
    groups: int = 1
    transposed: bool = False
    type: str = "f16"
    bias: bool = True
    activation: str = "Identity"
    residual: str = "None"
    broadcast: int = 0  # bits: batch, depth, height, width, channel
    activation2: str = "Identity"
    affine: bool = False
    input_affine: bool = False
    input_activation: str = "Identity"
    input_gate: bool = False
    channels_first: bool = False
    float_input: bool = False
    constant: bool = True
    aligned: bool = True
    input_gap: int = 0
    residual_gap: int = 0
    output_gap: int = 0
    expand: int = 0  # the channels of the narrow input
    expand_activation: str = "Identity"
    shortcut: int = 0  # its channels
    shortcut_stride: int = 1
    pool_pad: int | None = None  # of a 3x3 max pool of stride 2, rounded up
    squeeze: int = 0  # the hidden size
    squeeze_activation: str = "Identity"
    excite_activation: str = "Identity"
    input_norm: bool = False
    pad_mode: str = "zeros"
    dropped: int = 0
    shuffle: object = 1
    channels_first_output: bool = False
    float_output: bool = False
    norm: int = 0  # the channels in a group
    norm_shared: bool = False  # its sample_scale has one row

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def axes(self):
        """(input, output, kernel, stride, dilation, pad) of the depth, height and width."""
        end_pad = self.pad if self.end_pad is None else self.end_pad
        values = self.size, self.kernel, self.stride, self.dilation, self.pad, end_pad
        axes = [(1, 1, 1, 1, 1, 0)] * (3 - len(self.size))
        for row in np.array([np.broadcast_to(v, len(self.size)) for v in values]).T.tolist():
            size, kernel, stride, dilation, pad, end = row
            span = (kernel - 1) * dilation + 1
            if self.transposed:
                output = (size - 1) * stride + span - pad - end
            else:
                output = (size + pad + end - span) // stride + 1
            axes.append((size, output, kernel, stride, dilation, pad))
        return axes

    @property
    def output_shape(self):
        return (self.batch, *(axis[1] for axis in self.axes), self.filters)

    @property
    def shortcut_axes(self):
        strides = [1] * (3 - len(self.size)) + [self.shortcut_stride] * len(self.size)
        sizes = zip(self.output_shape[1:4], strides, strict=True)
        return [
            (size * stride - size % 2 * (stride - 1), size, 1, stride, 1, 0)
            for size, stride in sizes
        ]

    @property
    def pool_axes(self):
        pad = self.pool_pad
        return [
            (1, 1, 1, 1, 1, 0),
            *((n, (n + pad) // 2, 3, 2, 1, pad) for n in self.output_shape[2:4]),
        ]

    @property
    def factors(self):
        """Of the shuffle, on the depth, height and width."""
        return [1] * (3 - len(self.size)) + np.broadcast_to(self.shuffle, len(self.size)).tolist()

    @property
    def stored_shape(self):
        """With the channels last, whatever the layout."""
        if self.pool_pad is None:
            sizes = np.multiply(self.output_shape[1:4], self.factors).tolist()
            return (self.batch, *sizes, (self.filters - self.dropped) // math.prod(self.factors))
        return (self.batch, *(axis[1] for axis in self.pool_axes), self.filters)

    @property
    def text(self):
        storage = self.type.removeprefix("t")
        fields = {
            "type": storage,
            "input_type": "f32" if self.float_input else storage,
            "tf32": int(self.type != "f32"),
        }
        for prefix, axes in [
            ("", self.axes),
            ("shortcut_", self.shortcut and self.shortcut_axes),
            ("pool_", self.pool_pad is not None and self.pool_axes),
        ]:
            for name, axis in zip("dhw", axes or (), strict=False):
                fields[prefix + name] = ":".join(map(str, axis))
        if max(self.factors) > 1:
            fields["shuffle"] = ":".join(map(str, self.factors))
        if self.float_output:
            fields["output_type"] = "f32"
        if self.norm_shared:
            fields["norm_shared_scale"] = 1
        for name, value in vars(self).items():
            is_default = name != "constant" and value == getattr(Case, name, None)
            if name not in NOT_IN_TEXT and not is_default:
                fields[name] = value if isinstance(value, str) else int(value)
        return " ".join(f"{name}={value}" for name, value in fields.items())

    def __str__(self):
        return self.text


def make_operands(case, seed=0):
    """The inputs by name, in the order of a launch, in float64, 5-D and channels-last.

    They have so few bits that every product, and the prologue, is exact in every type. What is left
    of a kernel's error is float32 arithmetic and the one rounding of the output.
    """
    rng = np.random.default_rng(seed)

    def grid(shape, limit, step):
        return rng.integers(-limit, limit + 1, shape) * step

    def weight_step(length):
        return 2.0 ** -round(math.log2(max(length, 1)) / 2 + 3)

    def layer(name, wanted, rows, columns):
        yield f"{name}_w", wanted, (rows, columns), 15, weight_step(columns)
        yield f"{name}_b", wanted and case.bias, rows, 99, 1 / 64

    sizes, _, kernel = list(zip(*case.axes, strict=True))[:3]
    channels = case.channels // case.groups
    side_shape = (case.batch, *(axis[0] for axis in case.shortcut_axes), case.shortcut)
    z_shape = [1 if case.broadcast >> i & 1 else n for i, n in enumerate(case.output_shape)]
    operands = {
        "x": grid((case.batch, *sizes, case.expand or case.channels), 8, 0.25),
        "w": grid((case.filters, *kernel, channels), 15, weight_step(math.prod(kernel) * channels)),
    }
    for name, wanted, shape, limit, step in [
        ("bias", case.bias, case.filters, 99, 1 / 64),
        ("z", case.residual != "None", z_shape, 99, 1 / 64),
        ("scale", case.affine, case.filters, 99, 1 / 64),
        ("shift", case.affine, case.filters, 99, 1 / 64),
        ("slope", case.activation in ("PRelu", "Snake"), case.filters, 64, 1 / 64),
        ("slope2", case.activation2 in ("PRelu", "Snake"), case.filters, 64, 1 / 64),
        ("input_scale", case.input_affine, case.channels, 3, 0.5),
        ("input_shift", case.input_affine, case.channels, 4, 0.25),
        ("input_gate", case.input_gate, (case.batch, 1, 1, 1, case.channels), 4, 0.25),
        ("shortcut", case.shortcut, side_shape, 8, 0.25),
        (
            "shortcut_w",
            case.shortcut,
            (case.filters, case.shortcut),
            15,
            weight_step(case.shortcut),
        ),
        *layer("expand", case.expand, case.channels, case.expand),
        *layer("squeeze", case.squeeze, case.squeeze, case.filters),
        *layer("excite", case.squeeze, case.filters, case.squeeze),
        ("input_norm", case.input_norm, (case.batch, 2, case.channels), 3, 0.5),
        ("frequency", case.activation == "Snake", case.filters, 8, 0.25),
        ("frequency2", case.activation2 == "Snake", case.filters, 8, 0.25),
        ("input_slope", case.input_activation == "Snake", case.channels, 4, 0.25),
        ("input_frequency", case.input_activation == "Snake", case.channels, 8, 0.25),
        ("norm_scale", case.norm, case.filters, 99, 1 / 64),
        ("norm_b", case.norm and case.bias, case.filters, 99, 1 / 64),
        (
            "norm_sample_scale",
            case.norm,
            (int(case.norm_shared) or case.batch, case.filters),
            8,
            0.25,
        ),
        ("norm_sample_shift", case.norm, (case.batch, case.filters), 8, 0.25),
    ]:
        operands[name] = grid(shape, limit, step) if wanted else None
    return operands


def extended(case, x):
    """x with more margin than any tap reaches, and the axes that go with it."""
    if case.pad_mode == "zeros":
        return x, case.axes
    axes, margins = [], []
    for size, output, kernel, stride, dilation, pad in case.axes:
        overhang = output // stride - size if case.transposed else (output - 1) * stride + 1 - size
        margin = pad + (kernel - 1) * dilation + max(overhang + case.transposed, 0)
        pad += margin * stride if case.transposed else -margin
        axes.append((size + 2 * margin, output, kernel, stride, dilation, pad))
        margins.append((margin, margin))
    return np.pad(x, [(0, 0), *margins, (0, 0)], case.pad_mode), axes


def convolve(case, x, w):
    groups, y = case.groups, np.zeros(case.output_shape)
    x, axes = extended(case, x)
    for tap in itertools.product(*(range(axis[2]) for axis in axes)):
        sources, targets = [], []
        for index, (size, output, _, stride, dilation, pad) in zip(tap, axes, strict=True):
            dense = np.arange(size if case.transposed else output)
            strided = dense * stride + index * dilation - pad
            inside = (strided >= 0) & (strided < (output if case.transposed else size))
            sources.append((dense if case.transposed else strided)[inside])
            targets.append((strided if case.transposed else dense)[inside])
        patch = x[:, *np.ix_(*sources)]
        rows = patch.reshape(-1, groups, w.shape[-1]).transpose(1, 0, 2)
        product = rows @ w[:, *tap].reshape(groups, -1, w.shape[-1]).transpose(0, 2, 1)
        y[:, *np.ix_(*targets)] += product.transpose(1, 0, 2).reshape(
            *patch.shape[:4], case.filters
        )
    return y


def rounded(case, x):
    return x.astype(TYPES[case.type]).astype(np.float64)


def dense(case, operands, name, x):
    bias = operands[f"{name}_b"]
    x = x @ operands[f"{name}_w"].T + (0 if bias is None else bias)
    return ACTIVATIONS[getattr(case, f"{name}_activation")](x)


def max_pool(case, y):
    _, _, height, width, _ = case.stored_shape
    margin = [(0, 0), (0, 0), *[(case.pool_pad, 2)] * 2, (0, 0)]
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(y, margin, constant_values=-np.inf), (3, 3), (2, 3)
    )
    return windows[:, :, : 2 * height : 2, : 2 * width : 2].max((-2, -1))


def stored(case, y):
    channels = case.stored_shape[-1]
    y = y[..., : case.filters - case.dropped].reshape(*y.shape[:4], *case.factors, channels)
    return y.transpose(0, 1, 4, 2, 5, 3, 6, 7).reshape(case.stored_shape)


def reference(case, operands, apart=False, snake_pass=False):
    """With `apart`, the shortcut is a convolution of its own, and so is rounded.

    With `snake_pass`, so is what comes before the epilogue's first Snake.
    """

    def given(name, absent):
        return absent if operands[name] is None else operands[name]

    def activate(key, x):
        name, slope = getattr(case, key), operands[key.replace("activation", "slope")]
        if name == "Snake":
            is_first = key == ("activation" if case.activation == name else "activation2")
            x = rounded(case, x) if snake_pass and is_first else x
            return x + slope * np.sin(operands[key.replace("activation", "frequency")] * x) ** 2
        return np.where(x < 0, slope * x, x) if name == "PRelu" else ACTIVATIONS[name](x)

    with np.errstate(all="ignore"):
        x = operands["x"] * given("input_scale", 1) + given("input_shift", 0)
        x = apply_norm(operands["input_norm"], x) if case.input_norm else x
        x = activate("input_activation", x) * given("input_gate", 1)
        x = x if case.input_activation in INPUT_ACTIVATIONS else rounded(case, x)
        if case.expand:
            x = rounded(case, dense(case, operands, "expand", x))
        y = convolve(case, x, operands["w"]) + given("bias", 0)
        y = activate("activation", y)
        y = y * operands["z"] if case.residual == "Mul" else y + given("z", 0)
        if case.shortcut:
            steps = (slice(None, None, axis[3]) for axis in case.shortcut_axes)
            side = operands["shortcut"][:, *steps] @ operands["shortcut_w"].T
            y = y + (rounded(case, side) if apart else side)
        y = activate("activation2", y)
        y = y * given("scale", 1) + given("shift", 0)
        return stored(case, y) if case.pool_pad is None else max_pool(case, y)


def reference_norm(case, operands, y):
    names = ("scale", "b", "sample_scale", "sample_shift")
    return norm_of(y, case.norm, vectors=[operands[f"norm_{name}"] for name in names])


def reference_gate(case, operands, y):
    mean = rounded(case, y.mean((1, 2, 3)))
    return dense(case, operands, "excite", rounded(case, dense(case, operands, "squeeze", mean)))
