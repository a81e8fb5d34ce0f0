"""Shapes for the portable family's depthwise kernels, whose tall tiles take no residual."""

from tests.support.conv_cases import Case

GATE = {"squeeze_activation": "Relu", "excite_activation": "Sigmoid"}

AWKWARD = [
    Case(3, (15, 7), 80, 80, 3, pad=1, groups=5, activation="Relu"),
    Case(27, (29, 45), 208, 208, 3, 2, 1, groups=13, input_gap=8, output_gap=24),
    Case(41, (30, 19), 272, 272, 3, pad=1, groups=17, activation="Relu"),
    Case(33, (43, 15), 200, 200, 5, 2, (2, 1), groups=50, activation="HardSwish"),
    Case(9, (61, 58), 72, 216, 3, pad=2, dilation=2, groups=72, activation="Relu"),
]

BLOCKS = [
    # Gates with several samples to a block, and with an odd hidden size and many loads.
    Case(301, (5, 6), 264, 264, 3, pad=1, groups=264, squeeze=10, **GATE),
    Case(3, (9, 7), 1160, 1160, 5, pad=2, groups=1160, squeeze=101, **GATE),
    Case(45, (29, 27), 168, 168, 5, 2, 2, groups=168, expand=24, squeeze=24, **GATE),
]

# Gates whose warps take several turns: at the hidden layer, at the outputs, and at the tiles.
LONG_GATES = [
    Case(25, (2, 3), 1000, 1000, 3, pad=1, groups=1000, squeeze=296, **GATE),
    Case(35, (2, 3), 2696, 2696, 3, pad=1, groups=2696, squeeze=20, squeeze_activation="Tanh"),
    Case(
        1,
        (150, 131),
        8,
        8,
        3,
        pad=1,
        groups=8,
        squeeze=2,
        squeeze_activation="Silu",
        excite_activation="HardSigmoid:0.25:0.375",
    ),
]
