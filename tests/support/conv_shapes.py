"""The shapes that the kernel tests run: chosen ones, and seeded random ones."""

import numpy as np

from tests.support import (
    conv_shapes_dense,
    conv_shapes_depthwise,
    conv_shapes_stem,
    conv_shapes_thin,
)
from tests.support.conv_cases import ACTIVATIONS, INPUT_ACTIVATIONS, Case

RESNET = {"residual": "Add", "activation2": "Relu"}
PRE_ACTIVATION = {"input_affine": True, "input_activation": "Relu"}
GAPS = {"input_gap": 24, "residual_gap": 8, "output_gap": 40}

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
    Case(3, (19, 22), 136, 136, 3, 2, 1, **RESNET),
    Case(2, (9, 31), 24, 40, (2, 6), (3, 2), (0, 4), (1, 0), (2, 1)),
    Case(2, (5, 6, 9), 40, 72, 3, 2, 1),
    Case(3, (301,), 16, 24, 9, 2, 4),
    Case(2, (5, 530), 72, 72, 3, pad=1, **RESNET),
    Case(2, (11, 9), 32, 40, 3, (2, 1), 2, dilation=2),
    Case(1, (40, 41), 16, 16, 3, 9, 1),
    Case(1, (12, 150), 16, 16, 3, pad=130, dilation=131),
    Case(3, (9, 7), 520, 136, **PRE_ACTIVATION, activation="Relu"),
    Case(9, (67, 65), 136, 72, input_affine=True, input_activation="Clip:-0.5:1.5"),
    Case(7, (7, 7), 72, 72, input_gate=True, residual="Add"),
    Case(2, (9, 7), 24, 72, 3, pad=1, **PRE_ACTIVATION),
    Case(2, (9, 7), 24, 40, 3, pad=1, **PRE_ACTIVATION, input_gate=True),
    Case(2, (9, 7), 70, 40, 3, pad=1, **PRE_ACTIVATION, channels_first=True, float_input=True),
    Case(2, (9, 10), 96, 120, 3, pad=1, groups=3, **RESNET),
    Case(2, (9, 10), 64, 64, 3, 2, 1, groups=4),
    Case(5, (9, 10), 72, 120, 3, pad=1, groups=3, **RESNET, **GAPS),
    Case(3, (19, 14), 176, 48, 3, 2, 1, groups=2),
    Case(3, (7, 5), 120, 80, groups=5),
    Case(2, (150,), 48, 48, 5, pad=4, dilation=2, groups=2),
    Case(2, (5, 9, 8), 136, 136, 3, (2, 1, 1), 1, **RESNET),
    Case(3, (6, 5, 7), 24, 40, (2, 3, 1), pad=(0, 2, 0), end_pad=(3, 0, 0), dilation=(3, 2, 1)),
    *(Case(3, (9, 19), 72, 72, 3, pad=1, groups=72 // n, activation="Relu") for n in (2, 4, 8)),
    Case(2, (9, 10), 18, 12, 3, pad=1, groups=3),
    *(
        Case(batch, size, 72, 72, kernel, stride, kernel // 2, groups=72, **epilogue)
        for kernel, stride in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2)]
        for batch, size, epilogue in [(3, (15, 7), RESNET), (1, (17, 37), {"activation": "Silu"})]
    ),
    Case(21, (58, 61), 136, 136, 3, pad=(1, 0), end_pad=(0, 2), groups=136, affine=True),
    Case(3, (15, 7), 72, 72, 3, pad=1, groups=72, input_activation="Relu", **RESNET),
    Case(2, (17, 37), 72, 72, 3, pad=2, dilation=2, groups=18, input_activation="Relu", **GAPS),
    Case(2, (9, 7), 24, 24, 3, pad=1, groups=24, **PRE_ACTIVATION),
    Case(45, (58, 61), 72, 72, 3, pad=1, groups=72, activation="Relu"),
    Case(2, (12, 13), 24, 24, 3, (2, 1), 2, dilation=2, groups=24, residual="Add"),
    Case(2, (9, 10), 12, 36, 3, pad=1, groups=12, activation="PRelu"),
    Case(2, (9, 10), 7, 7, 5, pad=2, groups=7),
    Case(2, (77,), 264, 264, 31, pad=15, groups=264),
    Case(2, (4, 5, 6), 16, 16, 3, pad=1, groups=16),
    Case(3, (37, 41), 72, 72, 3, pad=(2, 1), dilation=2, groups=72, **RESNET),
    Case(3, (23, 19), 40, 40, 5, pad=6, dilation=3, groups=10, activation="Gelu"),
    Case(1, (70, 150), 32, 32, 3, pad=8, dilation=8, groups=2, output_gap=8),
    Case(2, (5, 33), 16, 16, 3, pad=12, dilation=12, groups=16),
    Case(3, (9, 19), 40, 80, 3, pad=1, groups=40, **RESNET),
    Case(2, (19, 9), 24, 72, 5, 2, 2, groups=24, input_gap=8),
    Case(1, (9, 10), 8, 136, 3, pad=2, dilation=2, groups=8),
    Case(37, (301,), 72, 72, 17, pad=16, end_pad=0, groups=72, activation="Silu"),
    # The widest banded filters, on strips of four samples, two and one.
    *(
        Case(7, (7, width), 40, 40, kernel, pad=(1, kernel[1] // 2), groups=40, activation="Gelu")
        for kernel in [(1, 17), (1, 33), (7, 9)]
        for width in (13, 29, 127)
    ),
    Case(2, (9, 11), 200, 136, activation="Gelu", residual="Add"),
    Case(2, (211,), 20, 20, 29, 3, 40, dilation=2, groups=20, residual="Add"),
    Case(2, (61, 9), 8, 16, (11, 2), (4, 1), (9, 0), dilation=(6, 1), groups=8, **RESNET),
    Case(1, (21, 3, 4), 6, 6, (3, 1, 2), (5, 1, 1), groups=6, residual="Mul", broadcast=0b01010),
    *(
        Case(batch, size, 72, 72, kernel, pad=pad, groups=72, **rest)
        for kernel in (5, 7)
        for batch, size, pad, rest in [
            (37, (29, 31), 3, {"activation": "HardSwish", "input_gap": 8, "output_gap": 16}),
            (7, (13, 14), (4, 0), {"bias": False, "constant": False}),
            (3, (83, 125), 2, {"activation": "Relu"}),
        ]
    ),
    Case(2, (37, 45), 3, 64, 7, 2, 3, channels_first=True, float_input=True, activation="Relu"),
    Case(11, (131, 141), 3, 40, 3, pad=1, channels_first=True, activation="HardSwish"),
    Case(2, (21, 18), 1, 16, 5, pad=4, dilation=2, residual="Add"),
    Case(2, (24, 36), 3, 96, 4, 4, channels_first=True),
    Case(1, (4, 19, 21), 3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3), channels_first=True),
    Case(2, (500,), 6, 32, 10, 5),
    Case(2, (9, 11), 18, 58, 3, pad=1, residual="Add", activation2="PRelu", affine=True),
    Case(2, (9, 11), 64, 1, activation="Sigmoid"),
    # Few filters: on images too wide for a block's rows to meet, and with uneven column tiles.
    Case(2, (4, 611), 24, 3, 3, pad=(2, 1), dilation=(2, 1), residual="Add", activation2="PRelu"),
    Case(2, (7, 703), 8, 21, (3, 5), (2, 3), (1, 2), affine=True, input_gap=8),
    Case(67, (3, 2), 16, 97, 3, pad=1, residual="Mul", broadcast=0b00001, constant=False),
    Case(3, (33, 9), 16, 14, (16, 15), pad=(7, 8), end_pad=(8, 2), groups=2),
    Case(5, (23, 17), 40, 33, 1, (3, 2), bias=False),
    Case(3, (17, 19), 24, 1, 2, 2, transposed=True, activation="Sigmoid"),
    Case(2, (9, 13), 16, 10, (3, 4), (3, 4), groups=2, transposed=True, **RESNET),
    Case(2, (9, 11), 16, 24, 3, pad=1, residual="Add", aligned=False),
    Case(5, (1, 1), 1152, 48, activation="Silu"),
    Case(5, (1, 1), 10, 240, activation="Sigmoid", residual="Mul"),
    Case(2, (5, 7), 64, 40, 2, 2, transposed=True, activation="Relu", residual="Add"),
    Case(9, (37, 41), 136, 72, (3, 2), (3, 2), transposed=True, residual="Mul", broadcast=0b00100),
    Case(2, (3, 2, 5), 264, 24, 2, 2, transposed=True),
    Case(2, (5, 7), 24, 1, 4, 2, 1, transposed=True),
    Case(2, (5, 6), 18, 12, 3, (3, 2), (2, 1), (0, -1), groups=2, transposed=True),
    Case(1, (23,), 32, 16, 20, 10, 5, transposed=True, input_activation="LeakyRelu:0.5"),
    Case(1, (3, 4, 5), 8, 8, (1, 2, 3), (2, 1, 1), dilation=(1, 2, 2), transposed=True),
    Case(1, (4, 5), 8, 8, 3, 2, 1, dilation=2, transposed=True),
    *(
        Case(
            3,
            (19, 45),
            3,
            40,
            kernel,
            stride,
            kernel // 2,
            channels_first=True,
            float_input=wide,
            **epilogue,
        )
        for kernel, stride, wide, epilogue in [
            (3, 1, True, {"activation": "LeakyRelu:0.5"}),
            (3, 2, False, {"activation": "Silu"}),
            (6, 2, True, {}),
            (7, 1, True, {"activation": "Relu"}),
            (7, 2, False, {"activation2": "Relu"}),
        ]
    ),
    Case(2, (33, 35), 4, 16, (3, 2), (2, 3), (0, 2), dilation=(1, 2), bias=False, constant=False),
    Case(3, (15, 7), 80, 80, 3, pad=1, groups=5, **RESNET),
    Case(1, (17, 37), 80, 80, 3, 2, 1, groups=5),
    Case(3, (9, 11), 72, 72, 3, pad=1, **RESNET, **GAPS),
    Case(3, (9, 7), 96, 40, **PRE_ACTIVATION, **RESNET, **GAPS),
    Case(3, (9, 7), 24, 24, 3, pad=1, groups=24, **RESNET, **GAPS),
    Case(2, (9, 7), 3, 8, 3, pad=1, **RESNET, input_gap=5, residual_gap=8, output_gap=16),
    Case(2, (5, 7), 16, 16, 2, 2, transposed=True, **RESNET, **GAPS),
    Case(2, (5, 7), 8, 8, **RESNET, input_gap=1, residual_gap=2, output_gap=3, aligned=False),
    *conv_shapes_dense.DENSE,
    *conv_shapes_depthwise.AWKWARD,
    *conv_shapes_stem.PREPARED,
    *conv_shapes_thin.HEADS,
    *conv_shapes_thin.STEMS,
    *conv_shapes_thin.SLIM,
]

STEM = {"kernel": 7, "stride": 2, "pad": 3, "channels_first": True}
GATE = {"squeeze_activation": "Silu", "excite_activation": "Sigmoid"}

# Blocks that Hopper runs whole, in the 16-bit types at least.
BLOCKS = [
    Case(2, (37, 45), 3, 64, **STEM, float_input=True, activation="Relu", pool_pad=1),
    Case(13, (120, 130), 3, 72, **STEM, activation="Clip:-0.5:1.5", pool_pad=1),
    Case(1, (30, 63), 1, 16, **STEM, pool_pad=0),
    # Wider than a block's strip, and with more strips than blocks.
    Case(2, (11, 447), 3, 64, **STEM, pool_pad=1),
    Case(1, (13, 450), 2, 24, **STEM, pool_pad=0, constant=False),
    Case(450, (9, 17), 3, 8, **STEM | {"channels_first": False}, pool_pad=1),
    Case(3, (41, 52), 3, 64, **STEM, input_affine=True, activation="Relu", pool_pad=1),
    Case(3, (9, 11), 72, 136, shortcut=200, shortcut_stride=2, activation2="Relu"),
    Case(3, (8, 7), 264, 136, 3, pad=1, shortcut=72, shortcut_stride=2, activation2="Relu"),
    Case(7, (57, 58), 64, 264, shortcut=64, activation2="Silu", output_gap=8),
    Case(9, (61, 60), 64, 64, 3, pad=1, shortcut=24, shortcut_stride=3, constant=False),
    Case(1, (14, 14), 64, 64, 3, 2, 1, shortcut=520),
    *(
        Case(batch, size, 136, 136, kernel, stride, kernel // 2, groups=136, **stages)
        for kernel, stride in [(3, 1), (3, 2), (5, 1), (5, 2)]
        for batch, size, stages in [
            (
                3,
                (15, 7),
                {"expand": 24, "expand_activation": "Clip:-0.5:1.5", "squeeze": 6, **GATE},
            ),
            (1, (17, 37), {"expand": 16, "expand_activation": "Relu", "activation": "Silu"}),
        ]
    ),
    Case(
        21,
        (58, 61),
        136,
        136,
        3,
        pad=(1, 0),
        end_pad=(0, 2),
        groups=136,
        expand=40,
        expand_activation="LeakyRelu:0.5",
    ),
    Case(2, (14, 14), 200, 200, 3, pad=1, groups=50, expand=80, bias=False, constant=False),
    Case(2, (7, 7), 136, 136, 5, pad=2, groups=136, expand=112, expand_activation="Relu"),
    Case(1, (9, 9), 24, 24, 3, pad=1, groups=24, expand=8),
    Case(37, (7, 7), 968, 968, 3, pad=1, groups=968, squeeze=242, **GATE),
    Case(70, (6, 9), 520, 520, 3, pad=1, groups=520, squeeze=40, bias=False, constant=False),
    Case(2, (110, 113), 32, 32, 3, pad=1, groups=32, activation="Relu", squeeze=7, **GATE),
    # Wider groups, whose gate reads their pixels.
    Case(37, (14, 13), 336, 336, 3, pad=1, groups=14, activation="Relu", squeeze=88, **GATE),
    Case(3, (57, 55), 48, 48, 3, 2, 1, groups=2, input_gap=8, squeeze=12, **GATE),
    Case(2, (3, 2), 96, 72, 3, pad=2, dilation=2, groups=3, squeeze=7, constant=False),
    *conv_shapes_depthwise.BLOCKS,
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
