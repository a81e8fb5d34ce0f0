"""8-bit convolution problems for the kernel tests, with their operands and exact answers.

Scales have so few bits that float32 is exact, so ties are real ones, and must go to even.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from tests.support.conv_cases import ACTIVATIONS, Case, convolve

STEP = 1 / 32  # of the output, and twice that of the residual
CURVED = ("Silu", "Gelu", "HardSwish")


@dataclass(frozen=True)
class ByteCase:
    layer: Case
    input_zero: int = 0
    residual_zero: int = 0
    output_zero: int = 0
    halves: bool = False  # the output is float16
    summed: bool = False  # the shortcut is part of the integer sum
    sum_bounds: tuple = (-math.inf, math.inf)
    activation_bounds: tuple = (-math.inf, math.inf)

    def but(self, **changes):
        own = {name: changes.pop(name) for name in list(changes) if hasattr(self, name)}
        return replace(self, layer=self.layer.but(**changes), **own)

    @property
    def text(self):
        fields = {
            "type": "i8",
            "input_type": "u8",
            "output_type": "f16" if self.halves else "u8",
            "borders": int(self.input_zero != 0),
            "summed": int(self.summed),
            "sum_bounds": "{}:{}".format(*self.sum_bounds),
            "activation_bounds": "{}:{}".format(*self.activation_bounds),
            "residual_grid": f"{STEP / 2}:{self.residual_zero}",
            "output_grid": f"{STEP}:{self.output_zero}",
        }
        return " ".join([self.layer.text, *(f"{name}={value}" for name, value in fields.items())])


def make_operands(case, seed=0):
    """By their names in a launch, 5-D and without gaps. `bias` is that of the meant sum."""
    layer, rng = case.layer, np.random.default_rng(seed)
    sizes, _, kernel = list(zip(*layer.axes, strict=True))[:3]
    channels = layer.channels // layer.groups
    spread = (
        max(case.input_zero, 255 - case.input_zero) * 40 * math.sqrt(math.prod(kernel) * channels)
    )
    w = rng.integers(-128, 128, (layer.filters, *kernel, channels), np.int8)
    bias = rng.integers(-spread, spread, layer.filters)
    scale = rng.integers(1, 4, layer.filters) * 2.0 ** -round(math.log2(spread))
    taps = w.sum(-1, dtype=np.int64) * case.input_zero
    cuts = [itertools.product(range(k // 2 + 1), repeat=2) for k in kernel]
    rows = [
        bias
        - taps[:, *(slice(a, k - b) for (a, b), k in zip(cut, kernel, strict=True))].sum((1, 2, 3))
        for cut in itertools.product(*cuts)
    ]
    has_residual = layer.residual != "None"
    return _shortcut_operands(case, rng) | {
        "X": rng.integers(0, 256, (layer.batch, *sizes, layer.channels), np.uint8),
        "W": w,
        "B": rows[0].astype(np.int32),
        "border_B": (rows - rows[0]).astype(np.int32) if case.input_zero else None,
        "Z": rng.integers(0, 256, layer.output_shape, np.uint8) if has_residual else None,
        "W_scale": scale.astype(np.float32),
    }, bias


def _shortcut_case(case):
    layer = case.layer
    size = tuple(axis[0] for axis in layer.shortcut_axes[-len(layer.size) :])
    side = Case(layer.batch, size, layer.shortcut, layer.filters, stride=layer.shortcut_stride)
    return ByteCase(side, input_zero=128)


def _shortcut_operands(case, rng):
    if not case.layer.shortcut:
        return {}
    operands, _ = make_operands(_shortcut_case(case), rng.integers(99))
    names = ("X", "W") if case.summed else ("X", "W", "B", "W_scale")
    return {f"shortcut.{name}": operands[name] for name in names}


def _shortcut_sums(case, operands):
    x, w = (operands[f"shortcut.{name}"].astype(np.float64) for name in "XW")
    return convolve(_shortcut_case(case).layer, x, w)


def _residual(case, operands):
    if case.summed or not case.layer.shortcut:
        return operands["Z"]
    z = _shortcut_sums(case, operands) + operands["shortcut.B"]
    return np.clip(
        np.rint(z * operands["shortcut.W_scale"] * 2 / STEP) + case.residual_zero, 0, 255
    )


def values(case, operands, bias):
    """Before the output's rounding."""
    layer = case.layer
    x = operands["X"].astype(np.float64) - case.input_zero
    y = convolve(layer, x, operands["W"].astype(np.float64)) + bias
    y = (y + (_shortcut_sums(case, operands) if case.summed else 0)) * operands["W_scale"]
    y = ACTIVATIONS[layer.activation](np.clip(y, *case.sum_bounds))
    y = np.clip(y, *case.activation_bounds)
    if (z := _residual(case, operands)) is not None:
        y += (z.astype(np.float64) - case.residual_zero) * (STEP / 2)
    return ACTIVATIONS[layer.activation2](y)


def stored(case, y):
    if case.halves:
        return y.astype(np.float16)
    return np.clip(np.rint(y / STEP) + case.output_zero, 0, 255)


def wrong_elements(case, actual, meant):
    """Only behind a curved activation may a value near a tie fall either way."""
    # The hardware's tanh is good to 2^-11 of the activation's input, which stays within 16.
    margin = 2.0**-7 if case.layer.activation in CURVED else 0.0

    low, high = (stored(case, meant + change) for change in (-margin, margin))
    return np.argwhere(~((low <= actual) & (actual <= high)))


_WINDOW = ByteCase(Case(2, (13, 11), 64, 80, 3, pad=1))
_MATRIX = ByteCase(Case(3, (9, 7), 144, 272))
_ADDS = {"residual": "Add", "residual_zero": 77}
_DEPTHWISE = ByteCase(
    Case(3, (13, 19), 80, 80, 3, pad=1, groups=80), input_zero=120, output_zero=99
)
_LONG = _MATRIX.but(batch=75, size=(28, 28))
# With each count of products in a last chunk, and with weights that stay or that stream.
_SUMMED = [
    *(_MATRIX.but(shortcut=144, channels=count) for count in (48, 96, 144, 176, 256)),
    _MATRIX.but(shortcut=16, filters=48, activation="Silu", output_gap=16, input_gap=32),
    _MATRIX.but(shortcut=272, shortcut_stride=2, halves=True, activation2="Relu"),
    _MATRIX.but(shortcut=64, aligned=False),
    _LONG.but(shortcut=80, channels=64, filters=144),
    _LONG.but(shortcut=256, shortcut_stride=2, channels=128, filters=128),
    _LONG.but(shortcut=1040, channels=144, filters=256, size=(19, 21)),
    _WINDOW.but(shortcut=48, shortcut_stride=2, input_zero=7, channels=144),
    _WINDOW.but(shortcut=32, batch=45, size=(40, 40), filters=64, input_zero=128),
]

CASES = [
    _MATRIX,
    _MATRIX.but(channels=16, filters=16, output_zero=128),
    _MATRIX.but(channels=48, filters=48, **_ADDS, output_zero=101),
    _MATRIX.but(channels=1040, **_ADDS, activation2="Relu", activation_bounds=(-1, 1.25)),
    _MATRIX.but(**_ADDS, input_gap=32, residual_gap=16, output_gap=48, output_zero=3),
    _MATRIX.but(halves=True, activation="Relu"),
    _MATRIX.but(halves=True, filters=16, **_ADDS),
    _MATRIX.but(stride=2, constant=False, output_zero=255),
    _MATRIX.but(batch=37, size=(28, 28), channels=64, filters=256, **_ADDS),
    _WINDOW,
    _WINDOW.but(input_zero=128, output_zero=128),
    _WINDOW.but(input_zero=5, channels=32, filters=32, **_ADDS, output_zero=9),
    _WINDOW.but(input_zero=200, channels=272, filters=144, output_zero=90, input_gap=16),
    _WINDOW.but(input_zero=31, stride=2, output_zero=64, activation2="Clip:-0.5:1.5"),
    _WINDOW.but(input_zero=31, stride=2, pad=0, end_pad=1, output_zero=64),
    _WINDOW.but(input_zero=255, kernel=5, pad=4, dilation=2, output_zero=130),
    _WINDOW.but(input_zero=17, size=(1, 2), batch=9, kernel=(3, 7), pad=(1, 3), output_zero=99),
    _WINDOW.but(input_zero=17, size=(300,), kernel=4, pad=1, end_pad=2, output_zero=99),
    _WINDOW.but(input_zero=90, size=(4, 6, 5), channels=32, output_zero=120, halves=True),
    _WINDOW.but(input_zero=90, channels=96, filters=96, groups=3, output_zero=120),
    _WINDOW.but(input_zero=90, channels=48, filters=48, groups=3, stride=2, output_zero=120),
    _WINDOW.but(batch=1, size=(7, 7), channels=512, filters=128, input_zero=3, **_ADDS),
    _WINDOW.but(batch=1, size=(5, 5), channels=1024, filters=128, input_zero=3, output_zero=99),
    _WINDOW.but(batch=19, size=(28, 28), channels=128, filters=128, input_zero=60, output_zero=99),
    _WINDOW.but(channels=5, filters=7, input_zero=9, output_zero=100, **_ADDS),
    _WINDOW.but(aligned=False, output_zero=100),
    # The epilogues that are straight code, with blocks that take several tiles.
    *(
        _MATRIX.but(batch=75, size=(28, 28), channels=64, filters=144, **epilogue)
        for epilogue in (
            {"activation": "Relu", "output_zero": 128},
            {**_ADDS, "activation2": "Relu", "output_zero": 128},
            {**_ADDS, "activation_bounds": (-1, 1.25), "output_zero": 41},
        )
    ),
    _WINDOW.but(batch=45, size=(40, 40), filters=64, input_zero=128, output_zero=130),
    _MATRIX.but(batch=99, size=(28, 28), channels=256, filters=48, output_zero=2),
    _MATRIX.but(shortcut=64, residual_zero=77),
    _MATRIX.but(shortcut=272, shortcut_stride=2, residual_zero=128, channels=48, halves=True),
    _MATRIX.but(shortcut=16, residual_zero=6, filters=48, activation="Silu", output_gap=16),
    _MATRIX.but(shortcut=80, batch=75, size=(28, 28), channels=64, filters=144, residual_zero=77),
    _WINDOW.but(shortcut=48, shortcut_stride=2, residual_zero=90, input_zero=7, channels=144),
    _WINDOW.but(shortcut=32, batch=45, size=(40, 40), filters=64, input_zero=128, residual_zero=9),
    _DEPTHWISE,
    _DEPTHWISE.but(input_zero=0, channels=16, filters=16, groups=16, size=(7, 7), output_zero=0),
    _DEPTHWISE.but(groups=40, stride=2, activation="HardSwish", input_gap=16, output_gap=32),
    _DEPTHWISE.but(groups=20, dilation=3, pad=3, **_ADDS, residual_gap=16),
    _DEPTHWISE.but(groups=10, kernel=5, pad=2, size=(6, 7), halves=True, activation="Silu"),
    _DEPTHWISE.but(groups=5, kernel=5, pad=1, end_pad=2, stride=2, activation2="Clip:-0.5:1.5"),
    _DEPTHWISE.but(kernel=5, pad=2, size=(2, 1), constant=False),
    _DEPTHWISE.but(batch=40, size=(56, 56), channels=144, filters=144, groups=144),
    *(
        _WINDOW.but(
            activation=name,
            sum_bounds=(-2, 3),
            activation_bounds=(-0.125, 2.5),
            output_zero=40,
            **_ADDS,
        )
        for name in ("LeakyRelu:0.5", "Clip:-0.5:1.5", *CURVED)
    ),
    *(case.but(summed=True, output_zero=128) for case in _SUMMED),
]

# Float layers that also run with bytes at either end.
STEMS = [
    Case(2, (37, 45), 3, 64, 7, 2, 3, activation="Relu", pool_pad=1),
    Case(2, (37, 45), 3, 40, 7, 2, 3),
    Case(3, (19, 45), 3, 16, 3, 2, 1, activation="LeakyRelu:0.5", activation2="Clip:-0.5:1.5"),
    Case(2, (19, 21), 4, 32, 3, 1, 1, pad_mode="reflect"),
    Case(2, (20, 36), 3, 32, 6, 2, 2),
    Case(2, (19, 21), 1, 13, 5, 3, 2),
]


def problems():
    """Every case, as text."""
    ends = ("input_type=u8", f"output_type=u8 output_grid={STEP}:51")
    return [case.text for case in CASES] + [f"{stem.text} {end}" for stem in STEMS for end in ends]
