"""Layers with few filters or few channels, on each path of the kernels for them."""

import numpy as np

from tests.support.conv_cases import Case

_NORM = {"input_norm": True, "input_activation": "Relu"}
_MODEL_OUTPUT = {"channels_first_output": True, "float_output": True}
_IMAGE = {"channels_first": True, "activation": "Relu"}

HEADS = [
    # Rows that slide, over several tiles each way and a short last chunk.
    Case(2, (21, 75), 40, 3, 9, pad=4, pad_mode="reflect", **_NORM, **_MODEL_OUTPUT),
    Case(1, (13, 70), 16, 8, 7, pad=3, pad_mode="edge", dropped=5, activation="Tanh"),
    Case(2, (9, 33), 8, 14, 3, pad=(2, 0), dilation=(1, 2), input_affine=True, output_gap=8),
    # A plane of taps in the columns.
    Case(3, (37, 35), 72, 3, 3, pad=1, **_NORM, channels_first_output=True, residual="Add"),
    Case(2, (19, 17), 24, 1, (3, 4), pad=(3, 1), dilation=(3, 1), input_gap=8, constant=False),
    Case(2, (11, 18), 16, 16, 3, pad=1, dropped=4, shuffle=2, **_MODEL_OUTPUT),
    Case(2, (11, 18), 16, 12, 3, pad=1, shuffle=(3, 2), activation="PRelu", output_gap=8),
    # More tiles than blocks.
    Case(5, (150, 300), 8, 2, **_NORM),
    # One row, and volumes.
    Case(3, (1100,), 32, 1, 7, pad=3, pad_mode="reflect", input_activation="LeakyRelu:0.5"),
    Case(2, (5, 6, 19), 32, 5, **_NORM, **_MODEL_OUTPUT, affine=True),
    Case(2, (5, 6, 19), 16, 2, 3, (2, 1, 1), 1, pad_mode="reflect", shuffle=(2, 1, 1)),
    Case(1, (4, 9, 7), 16, 3, 3, pad=1, residual="Mul", broadcast=0b10010),
    # Transposed, with windows above and below their strides.
    Case(2, (19, 23), 40, 3, 4, 2, 1, transposed=True, **_NORM, **_MODEL_OUTPUT),
    Case(2, (9, 21), 16, 2, (5, 2), 3, (4, 0), (0, -2), transposed=True),
    Case(1, (3, 9, 17), 16, 1, 4, 2, 1, transposed=True, pad_mode="edge"),
    Case(2, (300,), 16, 2, 16, 8, 4, transposed=True),
]

STEMS = [
    Case(2, (21, 45), 3, 40, 9, pad=4, pad_mode="reflect", **_IMAGE),
    Case(2, (5, 19), 3, 32, 7, pad=3, pad_mode="reflect", float_input=True, **_IMAGE),
    Case(2, (9, 19), 4, 72, 3, pad=(2, 1), pad_mode="edge"),
    Case(2, (5, 19, 18), 4, 32, 3, pad=1, pad_mode="reflect", **_IMAGE),
    Case(1, (6, 9, 18), 7, 40, 3, pad=2, dilation=(2, 1, 1), float_input=True, activation="Silu"),
    Case(3, (700,), 1, 32, 7, pad=3, pad_mode="reflect", activation="Elu:0.75"),
    # Patches, and the windows that a pixel unshuffle makes.
    Case(3, (45, 70), 3, 40, 7, 4, 3, **_IMAGE),
    Case(3, (42, 70), 3, 136, 14, 14, channels_first=True, float_input=True, residual="Add"),
    Case(2, (32, 48), 3, 72, 16, 16, **_IMAGE),
    Case(2, (24, 36), 3, 64, 12, 4, 4, pad_mode="edge", constant=False),
]

# 1x1 layers for `slim`: one warp to a sum and teams of up to 16, with several tiles for each.
_AFFINE = {"input_affine": True, "input_activation": "Relu"}
SLIM = [
    Case(3, (5, 7), 24, 8, input_gate=True, activation="HardSwish", residual="Add"),
    Case(3, (5, 7), 88, 40, input_gate=True, input_gap=8, output_gap=16, bias=False),
    Case(2, (7, 7), 1528, 72, input_gate=True, residual="Add", residual_gap=8, activation2="Relu"),
    Case(5, (1, 1), 504, 24, activation="Silu", constant=False),
    Case(2, (3, 5, 3), 1016, 40, **_AFFINE, activation="Relu"),
    Case(2, (77,), 24, 40, input_activation="Clip:-0.5:1.5"),
    Case(9, (83, 79), 32, 16, input_gate=True),
    Case(7, (33, 31), 200, 72, **_AFFINE, residual="Add"),
]

# Stems that gather a norm's statistics.
NORMS = [
    Case(3, (21, 45), 3, 40, 9, pad=4, pad_mode="reflect", norm=1, **_IMAGE),
    Case(9, (131, 141), 3, 16, 7, pad=3, norm=4, output_gap=8),
    Case(2, (5, 19, 18), 4, 72, 3, pad=1, norm=1, channels_first=True),
    Case(3, (700,), 1, 32, 10, 5, norm=32),
]


def random_head(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def per_axis(*options):
        return tuple(pick(*options) for _ in range(rank))

    rank, transposed = pick(1, 2, 2, 2, 3), rng.random() < 0.3
    shuffle = pick(1, 1, per_axis(1, 2))
    dropped = pick(0, 0, 3)
    case = Case(
        pick(1, 3),
        tuple(rng.integers(5, (900, 70, 14)[rank - 1], rank).tolist()),
        pick(8, 32, 40, 72),
        pick(1, 2, 3) * int(np.prod(shuffle)) + dropped,
        kernel=per_axis(1, 2, 3, 5),
        stride=per_axis(1, 2, 3) if transposed else 1,
        pad=per_axis(0, 1, 4),
        end_pad=per_axis(0, 1, 3),
        dilation=1 if transposed else pick(1, per_axis(1, 2)),
        transposed=transposed,
        type=pick("f16", "f16", "bf16", "tf32"),
        pad_mode=pick("zeros", "edge", "zeros" if transposed else "reflect"),
        input_norm=pick(False, True),
        input_activation=pick("Identity", "Relu", "LeakyRelu:0.5"),
        residual=pick("None", "Add"),
        dropped=dropped,
        shuffle=shuffle,
        channels_first_output=pick(False, True),
    )
    return case if min(case.output_shape) > 0 else random_head(seed + 1_000_003)
