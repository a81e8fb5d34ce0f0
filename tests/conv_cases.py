"""Convolution problems for the kernel tests, with their operands and float64 references."""

import itertools
import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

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
    def text(self):
        storage = self.type.removeprefix("t")
        fields = {
            "type": storage,
            "input_type": "f32" if self.float_input else storage,
            "tf32": int(self.type != "f32"),
            **{name: ":".join(map(str, axis)) for name, axis in zip("dhw", self.axes, strict=True)},
        }
        for name in ("activation", "residual", "activation2", "input_activation"):
            fields[name] = getattr(self, name)
        for name in ("batch", "channels", "filters", "groups", "transposed", "broadcast", "aligned"):
            fields[name] = int(getattr(self, name))
        for name in ("input_affine", "input_gate", "channels_first", "constant"):
            fields[name] = int(getattr(self, name))
        return " ".join(f"{name}={value}" for name, value in fields.items())

    def __str__(self):
        return self.text


def make_operands(case, seed=0):
    """FusedConv's inputs by name, in float64, 5-D and channels-last.

    They have so few bits that every product, and the prologue, is exact in every type. What is left
    of a kernel's error is float32 arithmetic and the one rounding of the output.
    """
    rng = np.random.default_rng(seed)

    def grid(shape, limit, step):
        return rng.integers(-limit, limit + 1, shape) * step

    sizes, _, kernel = list(zip(*case.axes, strict=True))[:3]
    channels = case.channels // case.groups
    weight_step = 2.0 ** -round(math.log2(math.prod(kernel) * channels) / 2 + 3)
    z_shape = [1 if case.broadcast >> i & 1 else n for i, n in enumerate(case.output_shape)]
    operands = {
        "x": grid((case.batch, *sizes, case.channels), 8, 0.25),
        "w": grid((case.filters, *kernel, channels), 15, weight_step),
    }
    for name, wanted, shape, limit, step in [
        ("bias", case.bias, case.filters, 99, 1 / 64),
        ("z", case.residual != "None", z_shape, 99, 1 / 64),
        ("scale", case.affine, case.filters, 99, 1 / 64),
        ("shift", case.affine, case.filters, 99, 1 / 64),
        ("slope", case.activation == "PRelu", case.filters, 64, 1 / 64),
        ("slope2", case.activation2 == "PRelu", case.filters, 64, 1 / 64),
        ("input_scale", case.input_affine, case.channels, 3, 0.5),
        ("input_shift", case.input_affine, case.channels, 4, 0.25),
        ("input_gate", case.input_gate, (case.batch, 1, 1, 1, case.channels), 4, 0.25),
    ]:
        operands[name] = grid(shape, limit, step) if wanted else None
    return operands


def convolve(case, x, w):
    groups, y = case.groups, np.zeros(case.output_shape)
    for tap in itertools.product(*(range(axis[2]) for axis in case.axes)):
        sources, targets = [], []
        for index, (size, output, _, stride, dilation, pad) in zip(tap, case.axes, strict=True):
            dense = np.arange(size if case.transposed else output)
            strided = dense * stride + index * dilation - pad
            inside = (strided >= 0) & (strided < (output if case.transposed else size))
            sources.append((dense if case.transposed else strided)[inside])
            targets.append((strided if case.transposed else dense)[inside])
        patch = x[:, *np.ix_(*sources)]
        rows = patch.reshape(-1, groups, w.shape[-1]).transpose(1, 0, 2)
        product = rows @ w[:, *tap].reshape(groups, -1, w.shape[-1]).transpose(0, 2, 1)
        y[:, *np.ix_(*targets)] += product.transpose(1, 0, 2).reshape(*patch.shape[:4], case.filters)
    return y


def reference(case, operands):
    def given(name, absent):
        return absent if operands[name] is None else operands[name]

    def activate(name, x, slope=None):
        return np.where(x < 0, slope * x, x) if name == "PRelu" else ACTIVATIONS[name](x)

    with np.errstate(all="ignore"):
        x = operands["x"] * given("input_scale", 1) + given("input_shift", 0)
        x = activate(case.input_activation, x) * given("input_gate", 1)
        y = convolve(case, x, operands["w"]) + given("bias", 0)
        y = activate(case.activation, y, operands["slope"])
        y = y * operands["z"] if case.residual == "Mul" else y + given("z", 0)
        y = activate(case.activation2, y, operands["slope2"])
        return y * given("scale", 1) + given("shift", 0)


RESNET = {"residual": "Add", "activation2": "Relu"}
PRE_ACTIVATION = {"input_affine": True, "input_activation": "Relu"}

# Between them, these reach every kernel in the table, with partial tiles on every side.
AWKWARD = [
    Case(3, (9, 11), 72, 136, 3, pad=1, **RESNET),
    Case(1, (7, 5), 520, 264, 3, pad=1, activation="Silu", residual="Add"),
    Case(2, (5, 6), 1032, 136, activation="Relu", bias=False),
    Case(5, (83, 79), 24, 136, activation="HardSwish", residual="Mul", activation2="Relu"),
    Case(9, (71, 73), 40, 40, 3, pad=1, **RESNET),
    Case(7, (45, 47), 200, 264, (1, 3), pad=(0, 1), activation="Relu"),
    Case(2, (13, 17), 16, 24, (3, 5), (2, 1), (1, 0), (0, 3), (1, 2), constant=False),
    Case(2, (15, 14), 8, 8, (2, 3), pad=(3, 0), end_pad=(1, 4), dilation=(3, 2), affine=True),
    Case(3, (11, 10), 64, 72, 1, 2, activation="PRelu", residual="Add", activation2="PRelu"),
    Case(2, (9, 8), 32, 40, 1, pad=1, residual="Mul", broadcast=0b10000),
    Case(2, (301,), 48, 72, 7, pad=9, dilation=3, residual="Add", broadcast=0b01000),
    Case(1, (700,), 16, 16, 5, 3, pad=300, dilation=140),
    Case(2, (4, 7, 6), 32, 72, 3, (1, 2, 2), 1, residual="Add", broadcast=0b00101),
    Case(1, (40, 41), 16, 16, 3, 9, 1),
    Case(1, (12, 150), 16, 16, 3, pad=130, dilation=131),
    Case(3, (9, 7), 520, 136, **PRE_ACTIVATION, activation="Relu"),
    Case(9, (67, 65), 136, 72, input_affine=True, input_activation="Clip:-0.5:1.5"),
    Case(7, (7, 7), 72, 72, input_gate=True, residual="Add"),
    Case(2, (9, 7), 24, 40, 3, pad=1, **PRE_ACTIVATION, input_gate=True),
    Case(2, (9, 7), 70, 40, 3, pad=1, **PRE_ACTIVATION, channels_first=True, float_input=True),
    Case(2, (9, 10), 96, 120, 3, pad=1, groups=3, **RESNET),
    Case(2, (9, 10), 64, 64, 3, 2, 1, groups=4),
    *(Case(3, (9, 19), 72, 72, 3, pad=1, groups=72 // n, activation="Relu") for n in (2, 4, 8)),
    Case(2, (9, 10), 18, 12, 3, pad=1, groups=3),
    *(
        Case(batch, size, 72, 72, kernel, stride, kernel // 2, groups=72, **epilogue)
        for kernel, stride in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
        for batch, size, epilogue in [(3, (15, 7), RESNET), (1, (17, 37), {"activation": "Silu"})]
    ),
    Case(21, (58, 61), 136, 136, 3, pad=(1, 0), end_pad=(0, 2), groups=136, affine=True),
    Case(2, (12, 13), 24, 24, 3, (2, 1), 2, dilation=2, groups=24, residual="Add"),
    Case(2, (9, 10), 12, 36, 3, pad=1, groups=12, activation="PRelu"),
    Case(2, (9, 10), 7, 7, 5, pad=2, groups=7),
    Case(2, (77,), 264, 264, 31, pad=15, groups=264),
    Case(2, (4, 5, 6), 16, 16, 3, pad=1, groups=16),
    Case(2, (37, 45), 3, 64, 7, 2, 3, channels_first=True, float_input=True, activation="Relu"),
    Case(11, (131, 141), 3, 40, 3, pad=1, channels_first=True, activation="HardSwish"),
    Case(2, (21, 18), 1, 16, 5, pad=4, dilation=2, residual="Add"),
    Case(2, (24, 36), 3, 96, 4, 4, channels_first=True),
    Case(1, (4, 19, 21), 3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3), channels_first=True),
    Case(2, (500,), 6, 32, 10, 5),
    Case(2, (9, 11), 18, 58, 3, pad=1, residual="Add", activation2="PRelu", affine=True),
    Case(2, (9, 11), 64, 1, activation="Sigmoid"),
    Case(2, (9, 11), 16, 24, 3, pad=1, residual="Add", aligned=False),
    Case(5, (1, 1), 1152, 48, activation="Silu"),
    Case(5, (1, 1), 10, 240, activation="Sigmoid", residual="Mul"),
    Case(2, (5, 7), 64, 40, 2, 2, transposed=True, activation="Relu", residual="Add"),
    Case(2, (5, 7), 24, 1, 4, 2, 1, transposed=True),
    Case(2, (5, 6), 18, 12, 3, (3, 2), (2, 1), (0, -1), groups=2, transposed=True),
    Case(1, (23,), 32, 16, 20, 10, 5, transposed=True, input_activation="LeakyRelu:0.5"),
    Case(1, (3, 4, 5), 8, 8, (1, 2, 3), (2, 1, 1), dilation=(1, 2, 2), transposed=True),
    Case(1, (4, 5), 8, 8, 3, 2, 1, dilation=2, transposed=True),
]


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def per_axis(*options):
        return tuple(pick(*options) for _ in range(rank))

    rank = pick(1, 2, 2, 2, 3)
    groups, channels, filters = pick(
        (1, pick(1, 3, 8, 18, 24, 64, 72, 160), pick(1, 8, 18, 24, 64, 136)),
        (1, pick(16, 40, 128, 200), pick(16, 40, 72, 256)),
        (pick(5, 16, 40), 1, pick(1, 1, 2)),
        (pick(2, 6), *[pick(3, 4, 8, 16, 32)] * 2),
    )
    square = (pick(1, 3, 5),) * rank
    case = Case(
        pick(1, 2, 5),
        tuple(rng.integers(1, (200, 24, 8)[rank - 1], rank).tolist()),
        groups * channels,
        groups * filters,
        kernel=pick(square, square, per_axis(1, 2, 3, 4)),
        stride=pick(1, 1, 2, per_axis(1, 2, 3)),
        pad=pick(0, 1, per_axis(0, 1, 2)),
        end_pad=pick(None, per_axis(0, 1, 3)),
        dilation=pick(1, 1, per_axis(1, 2, 3)),
        groups=groups,
        transposed=rng.random() < 0.15,
        type=pick("f16", "f16", "bf16", "tf32", "f32"),
        bias=rng.random() < 0.8,
        activation=pick(*ACTIVATIONS),
        residual=pick("None", "Add", "Mul"),
        broadcast=pick(0, 0, int(rng.integers(32))),
        activation2=pick("Identity", pick(*ACTIVATIONS)),
        affine=rng.random() < 0.3,
        input_affine=rng.random() < 0.15,
        input_activation=pick(*INPUT_ACTIVATIONS) if rng.random() < 0.15 else "Identity",
        input_gate=rng.random() < 0.1,
        channels_first=rng.random() < 0.15,
        float_input=rng.random() < 0.15,
        constant=rng.random() < 0.8,
    )
    return case if min(case.output_shape) > 0 else random_case(seed + 1_000_003)
