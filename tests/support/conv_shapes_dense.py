"""Shapes for the pipelined implicit GEMM: each feed, its teams, and each way to read a residual."""

from tests.support.conv_cases import Case

AFTER_ACTIVATION = {"activation": "LeakyRelu:0.5", "residual": "Add"}
BEFORE_ACTIVATION = {"residual": "Add", "activation2": "Relu"}
RANGES = {"input_gap": 24, "residual_gap": 8, "output_gap": 16}

DENSE = [
    # Sums long enough for eight teams, which do not divide them evenly.
    Case(2, (7, 5), 520, 136, 3, pad=1, **BEFORE_ACTIVATION, **RANGES),
    Case(2, (7, 5), 1096, 136, **AFTER_ACTIVATION, **RANGES),
    Case(2, (7, 5), 1096, 136, input_affine=True, input_activation="Relu", input_gap=8),
    Case(11, (7, 7), 328, 72, input_gate=True, **BEFORE_ACTIVATION),
    Case(2, (9, 9), 72, 72, input_activation="Clip:-0.5:1.5", **AFTER_ACTIVATION),
    # Halos of a row and of a plane, with uneven padding.
    Case(1, (5, 300), 72, 72, 3, pad=1, **AFTER_ACTIVATION),
    Case(3, (11, 13), 80, 144, (5, 3), pad=(1, 4), end_pad=(3, 0), dilation=(1, 2), groups=2),
    Case(2, (12, 9), 136, 72, (7, 1), pad=(3, 0)),
    Case(2, (40,), 264, 72, 2, pad=3, end_pad=0, dilation=3),
    # A step that spans several taps.
    Case(2, (15, 17), 24, 72, 5, 2, 2, activation="Silu"),
    Case(2, (6, 7), 40, 72, (4, 3), (2, 3), 1, transposed=True, **BEFORE_ACTIVATION),
    # More blocks than a GPU holds at once.
    Case(8, (56, 56), 136, 136, **AFTER_ACTIVATION),
    Case(8, (56, 56), 136, 136, input_affine=True, input_activation="Relu"),
    Case(8, (56, 56), 72, 72, 3, pad=1, **AFTER_ACTIVATION),
]
