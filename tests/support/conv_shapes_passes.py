"""Problems with a norm, a pad mode, a Snake or a store, which a kernel has or gets from a pass."""

import numpy as np

from tests.support.conv_cases import Case
from tests.support.conv_shapes import random_case

WINDOW = {"kernel": 3, "pad": 1}
NORMED = {"input_norm": True, "input_activation": "Relu"}
UPSAMPLE = {"kernel": 4, "stride": 2, "pad": 1, "transposed": True}
TAIL = {"channels_first_output": True, "float_output": True}

INPUTS = [
    Case(3, (9, 11), 72, 40, **WINDOW, **NORMED),
    Case(2, (35, 70), 128, 128, **WINDOW, input_norm=True, input_activation="Silu"),
    Case(5, (7, 9), 64, 72, input_norm=True, input_gate=True, input_gap=8),
    Case(2, (5, 9, 18), 32, 32, **WINDOW, input_norm=True, input_activation="LeakyRelu:0.5"),
    Case(2, (9, 10), 6, 10, **WINDOW, **NORMED, channels_first=True, float_input=True),
    Case(2, (9, 10), 24, 24, **WINDOW, **NORMED, groups=24),
    Case(2, (5, 7), 64, 40, **UPSAMPLE, **NORMED),
    Case(2, (9, 11), 64, 64, **WINDOW, **NORMED, shortcut=40),
    Case(2, (301,), 48, 48, 7, pad=9, dilation=3, input_activation="Snake"),
    Case(2, (37,), 18, 8, **UPSAMPLE, input_activation="Snake", input_norm=True, aligned=False),
    *(
        case.but(pad_mode=mode)
        for mode in ("reflect", "edge")
        for case in [
            Case(2, (19, 37), 64, 72, **WINDOW, **NORMED),
            Case(2, (21, 18), 32, 64, 3, 2, 1),
            Case(2, (37, 41), 3, 32, 9, pad=4, channels_first=True, float_input=True),
            Case(2, (21, 40), 32, 3, 9, pad=4, **NORMED),
            Case(2, (4, 5, 6), 16, 24, 3, pad=(1, 0, 2), end_pad=(2, 1, 0), input_gap=8),
            Case(3, (10,), 7, 7, 7, pad=9, dilation=3, groups=7),
        ]
    ),
    Case(2, (1, 2), 16, 16, 5, pad=3, pad_mode="edge"),
    Case(2, (9, 19), 64, 32, **UPSAMPLE, **NORMED, pad_mode="edge"),
    Case(1, (3, 4, 5), 16, 8, (3, 2, 5), (2, 3, 1), (0, 0, 1), transposed=True, pad_mode="edge"),
]

OUTPUTS = [
    Case(2, (301,), 48, 72, 7, pad=3, activation="Snake"),
    Case(2, (301,), 48, 72, residual="Add", activation2="Snake", affine=True, output_gap=8),
    Case(
        2, (9, 7), 16, 6, activation="Snake", residual="Mul", broadcast=0b00101, activation2="Snake"
    ),
    Case(2, (9, 7), 16, 24, activation="Snake", residual="Add", residual_gap=8, shuffle=2),
    Case(2, (9, 7), 32, 32, **WINDOW, activation="Relu", activation2="Snake", shortcut=16),
    Case(2, (19, 21), 64, 256, **WINDOW, activation="PRelu", shuffle=2),
    Case(2, (19, 21), 64, 64, **WINDOW, residual="Add", shuffle=2, output_gap=24),
    Case(2, (19, 37), 32, 32, **WINDOW, dropped=5, shuffle=3, **TAIL),
    Case(2, (19, 37), 64, 48, **WINDOW, shuffle=4, channels_first_output=True),
    Case(2, (3, 4, 5), 16, 48, shuffle=(2, 1, 3), float_output=True, residual="Mul"),
    Case(2, (77,), 16, 24, shuffle=3, channels_first_output=True, aligned=False),
    Case(2, (33, 70), 128, 3, **WINDOW, **NORMED, **TAIL),
    Case(2, (33, 70), 64, 8, 7, pad=3, pad_mode="reflect", activation="Tanh", dropped=5, **TAIL),
    Case(2, (5, 9, 18), 32, 16, dropped=2, channels_first_output=True),
    Case(3, (9, 11), 72, 136, **WINDOW, **TAIL, shortcut=24),
    Case(2, (9, 11), 24, 24, **WINDOW, groups=24, dropped=3, output_gap=3),
    Case(2, (9, 11), 32, 3, **UPSAMPLE, **TAIL),
    Case(2, (9, 11), 32, 16, 2, 2, transposed=True, shuffle=2),
]

NORMS = [
    Case(3, (35, 70), 128, 128, **WINDOW, **NORMED, residual="Add", norm=4),
    Case(2, (19, 21), 64, 320, **WINDOW, norm=10, residual="Add", broadcast=0b01110),
    Case(5, (3, 5), 72, 136, norm=136, norm_shared=True),
    Case(2, (9, 17, 18), 32, 32, **WINDOW, norm=1, output_gap=32),
    Case(2, (21, 18), 32, 64, 3, 2, 1, pad_mode="reflect", norm=1),
    Case(2, (19, 21), 64, 128, **WINDOW, **NORMED, shortcut=72, norm=4),
    Case(2, (9, 19), 64, 32, **UPSAMPLE, norm=8),
    Case(2, (37, 41), 3, 32, 9, pad=4, channels_first=True, norm=1),
    Case(2, (9, 17, 18), 1, 32, **WINDOW, norm=1),
    Case(2, (301,), 18, 18, 3, groups=18, activation="Relu", norm=3, aligned=False),
]

CASES = [*INPUTS, *OUTPUTS, *NORMS]


def random_passes(seed):
    """A random convolution with a random choice of these parts."""
    rng = np.random.default_rng([seed, 1])
    case = random_case(seed)
    # A Snake's pass rounds what comes before it, which must be exact to round one way.
    if rng.random() < 0.2:
        case = case.but(activation="Snake")
    if rng.random() < 0.4:
        case = case.but(input_norm=True, input_affine=False)
    if rng.random() < 0.5:
        reflects = not case.transposed and min(case.size) > 3 and rng.random() < 0.6
        case = case.but(pad_mode="reflect" if reflects else "edge")
    if rng.random() < 0.4:
        sizes = [size for size in range(1, case.filters + 1) if case.filters % size == 0]
        return case.but(norm=int(rng.choice(sizes)), norm_shared=rng.random() < 0.5)
    shuffle = tuple(rng.choice([1, 1, 2, 3], len(case.size)).tolist())
    if np.prod(shuffle) <= case.filters:
        case = case.but(shuffle=shuffle, dropped=case.filters % int(np.prod(shuffle)))
    return case.but(channels_first_output=rng.random() < 0.4, float_output=rng.random() < 0.4)
