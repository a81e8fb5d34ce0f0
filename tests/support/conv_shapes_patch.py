"""Shapes for Hopper's kernel on patches: its phases, its transform, and its norm's parts."""

from tests.support.conv_cases import Case

RESIDUAL = {"residual": "Add", "activation2": "Relu"}
RANGES = {"input_gap": 24, "residual_gap": 8, "output_gap": 16}
NORMED = {"input_norm": True, "input_activation": "LeakyRelu:0.5"}

LAYERS = [
    # Phases of one length and of several, with a crop, an output padding and a dilation.
    Case(3, (37, 41), 72, 136, 4, 2, 1, transposed=True, **RESIDUAL, **RANGES),
    Case(3, (43, 37), 40, 72, 3, 2, 1, 0, transposed=True, activation="Silu"),
    Case(2, (611,), 136, 72, 16, 8, 4, transposed=True, input_activation="LeakyRelu:0.5"),
    Case(2, (75,), 16, 24, 10, 5, 0, 8, transposed=True, constant=False),
    Case(2, (5, 9, 11), 24, 40, (4, 3, 5), (2, 1, 3), (3, 1, 0), (0, 1, -2), transposed=True),
    Case(2, (9, 11), 32, 32, 3, 2, 2, dilation=3, transposed=True, bias=False),
    # Padding beside a prologue, and from the input.
    Case(3, (83, 79), 104, 136, 3, pad=1, **NORMED, **RESIDUAL, **RANGES),
    Case(2, (11, 17, 19), 32, 32, 3, pad=1, **NORMED),
    Case(2, (9, 17), 72, 40, 3, pad=1, input_norm=True, input_activation="Silu"),
    Case(2, (9, 17), 16, 24, 3, pad=1, input_affine=True, input_activation="Gelu"),
    Case(2, (9, 17), 24, 24, 3, pad=1, input_activation="Clip:-0.5:1.5"),
    Case(2, (601,), 72, 40, 7, pad=27, dilation=9, input_norm=True, input_activation="Snake"),
    Case(3, (17, 25), 72, 72, (3, 5), pad=(1, 2), pad_mode="reflect", **NORMED),
    Case(2, (3, 9, 2), 8, 24, 3, pad=1, pad_mode="reflect"),
    Case(2, (521,), 40, 40, 5, pad=8, end_pad=0, dilation=2, pad_mode="edge"),
    Case(2, (17, 9), 40, 72, 4, 2, 1, transposed=True, pad_mode="edge", **NORMED),
    Case(5, (9, 11), 200, 72, **NORMED),
    # Shortcuts, beside a prologue that must leave them alone.
    Case(5, (45, 43), 72, 136, 3, pad=1, shortcut=136, pad_mode="edge", **NORMED),
    Case(2, (5, 9, 11), 40, 40, 3, pad=(0, 2, 1), shortcut=24, activation2="Relu"),
    # Shuffled stores.
    Case(2, (9, 19), 24, 144, 3, pad=1, shuffle=(3, 2), **RESIDUAL, **RANGES),
    Case(2, (3, 9, 5), 16, 64, 3, pad=1, shuffle=2, activation="LeakyRelu:0.5"),
]

SNAKE_EPILOGUE = Case(
    2, (99,), 72, 136, 3, pad=1, activation="Snake", residual="Add", activation2="Snake"
)

# A block meets several samples, some of them more than once, and some warps have no pixel.
NORMS = [
    Case(3, (59, 57), 72, 136, 3, pad=1, norm=4, **NORMED, **RESIDUAL, **RANGES),
    Case(1, (139, 131), 16, 136, 3, pad=1, norm=1, activation="Silu"),
    Case(37, (5, 9), 24, 72, 3, pad=1, norm=72, residual="Add", broadcast=0b01100),
    Case(2, (11, 17, 19), 32, 32, 3, pad=1, norm=1, **NORMED),
    Case(3, (23, 29), 40, 72, 3, 2, 1, 0, transposed=True, norm=3),
    Case(2, (19, 21), 64, 72, 3, pad=1, norm=8, shortcut=72, **NORMED),
    Case(2, (701,), 72, 40, norm=8, bias=False),
]

# Along the height and the depth, in whole rows and halves, with resident weights and without.
STACKS = [
    Case(5, (131, 141), 32, 32, 3, pad=1, **RESIDUAL, **RANGES),
    Case(2, (37, 19), 168, 24, (3, 5), pad=(2, 1), dilation=(1, 2), norm=8, **NORMED),
    Case(2, (21, 33, 35), 64, 72, (3, 2, 3), pad=1),
    Case(2, (4, 35, 9), 88, 32, (2, 3, 1), pad=(0, 1, 0), pad_mode="reflect"),
]
