"""Inputs that take each path of the kernel that prepares them."""

from tests.support.conv_cases import Case

_PROLOGUE = {"input_affine": True, "input_activation": "Relu", "input_gate": True}

PREPARED = [
    # Runs of 16 bytes that cross pixels and samples, and end past the tensor.
    Case(3, (5, 7), 3, 8, 3, pad=1, channels_first=True, **_PROLOGUE),
    Case(5, (1, 1), 3, 8, channels_first=True, float_input=True, **_PROLOGUE),
    Case(3, (5, 7), 21, 8, input_gap=11, **_PROLOGUE),
    Case(3, (5, 7), 24, 8, float_input=True, **_PROLOGUE),
    # Whole runs from planes: one slab of channels, and several with a short last one.
    Case(3, (9, 11), 16, 8, channels_first=True, **_PROLOGUE),
    Case(3, (9, 11), 104, 8, channels_first=True, **_PROLOGUE),
    Case(2, (9, 11), 72, 8, channels_first=True, float_input=True),
    # Enough for several pixels to a thread, which then cross samples.
    Case(5, (61, 59), 136, 8, input_gap=24, **_PROLOGUE),
]
