"""Nodes with channel ranges, shortcuts and pools, and MobileConv. Their values are all exact."""

import itertools

import numpy as np

from tests.native import reference
from tests.native.harness import Case
from tests.native.reference import channels_first, standard, wide

RELU = {"activation": "Relu"}


def layer(x, w, bias=None, z=None, op="FusedConv", **attributes):
    inputs = [x, w, bias, z]
    return reference.epilogue(reference.convolve(op, inputs, attributes), inputs, attributes)


def range_cases(v):
    """The destination is a graph input here, so each node copies it first."""
    for op, start, gap in [("FusedConv", 8, 16), ("FusedConv", 1, 3), ("FusedConvTranspose", 0, 8)]:
        x, w, bias = v.grid(2, 5, 4, 16 + gap), v.grid(8, 3, 3, 16), v.vector(8)
        z, destination = v.grid(2, 5, 4, 8 + gap), v.grid(2, 5, 4, 8 + gap)
        window, places = {"pads": [1] * 4}, {"input_start": start, "residual_start": start}
        places |= {"output_start": start, "output_channels": 8 + gap}
        for kept, launches in [(z, 2), (z[:1, :, :1], 3)]:
            expected = wide(destination)
            ranges = x[..., start : start + 16], w, bias, kept[..., start : start + 8]
            expected[..., start : start + 8] = layer(*ranges, op, **window)
            inputs = [x, w, bias, kept, *[None] * 7, destination]
            yield Case(op, inputs, window | places, [expected], True, launches=launches)

    x, w, z, destination = (
        v.grid(1, 1, 4, 8, steps=2),
        v.grid(8, 1, 1, 8, steps=2),
        v.grid(2, 3, 4, 8),
        v.grid(2, 3, 4, 24),
    )
    expected = wide(destination)
    expected[..., 8:16] = layer(x, w, None, z)
    places = {"output_start": 8, "output_channels": 24}
    yield Case(
        "FusedConv", [x, w, None, z, *[None] * 7, destination], places, [expected], True, launches=4
    )
    expected = wide(destination)
    expected[..., 8:16] = z
    yield Case("ChannelInsert", [z, destination], places, [expected], True, launches=2)


def block_cases(v):
    """How many launches a block takes is the library's choice."""

    def case(op, inputs, attributes, *expected):
        return Case(op, inputs, attributes, list(expected), True, launches=None)

    for shape, side_shape, strides in [
        ((2, 4, 3, 40), (2, 7, 6, 16), [2, 2]),
        ((2, 4, 3, 5), (1, 4, 1, 3), None),
        ((1, 1, 6), (2, 9, 8), [3]),
    ]:
        ones = [1] * (len(shape) - 2)
        x, w, bias = v.grid(*shape, steps=2), v.grid(8, *ones, shape[-1], steps=2), v.vector(8)
        side, side_w = v.grid(*side_shape, steps=2), v.grid(8, *ones, side_shape[-1], steps=2)
        expected = layer(x, w, bias, layer(side, side_w, strides=strides), activation2="Relu")
        attributes = {"shortcut_strides": strides, "activation2": "Relu"}
        yield case("FusedConv", [x, w, bias, *[None] * 9, side, side_w], attributes, expected)

    for shape, kernel, window in [
        ((2, 20, 19, 3), (7, 7), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
        ((2, 21, 4), (3,), {"kernel_shape": [2], "strides": [3], "ceil_mode": 1}),
    ]:
        x, w, bias = v.grid(*shape), v.grid(8, *kernel, shape[-1]), v.vector(8)
        attributes = {"strides": [2] * len(kernel), **RELU}
        expected = standard("MaxPool", channels_first(layer(x, w, bias, **attributes)), **window)
        attributes |= {f"pool_{name}": value for name, value in window.items()}
        yield case("FusedConv", [x, w, bias], attributes, expected)

    def dense(x, w, bias):
        return np.clip(wide(x) @ wide(w).T + wide(bias, 0), -1, 1)

    def clipped(*names):
        return {
            f"{n}activation{suffix}": value
            for n in names
            for suffix, value in [("", "Clip"), ("_params", [-1.0, 1.0])]
        }

    sizes = [(8, 16, 6), (8, 16, 0), (0, 16, 5), (3, 5, 2)]
    for start, (narrow, channels, hidden) in itertools.product((None, 8, 3), sizes):
        x = whole = v.grid(2, 4, 4, narrow or channels, steps=2)
        if start is not None:
            whole = np.pad(x, [*[(0, 0)] * 3, (start, 8)], constant_values=np.nan)
        w, bias = v.grid(channels, 3, 3, 1, steps=2), v.grid(channels, steps=2, dtype=np.float32)
        expand = [v.grid(channels, narrow, steps=2), None] if narrow else [None, None]
        gate = [
            v.grid(hidden, channels, steps=2),
            v.vector(hidden),
            v.grid(channels, hidden, steps=2),
            v.vector(channels),
        ]
        attributes = {
            "group": channels,
            "pads": [1] * 4,
            "input_start": start,
            **clipped("", "expand_", "squeeze_", "excite_"),
        }
        y = layer(dense(x, *expand) if narrow else x, w, bias, **attributes)
        if not hidden:
            yield case("MobileConv", [whole, w, bias, *expand], attributes, y)
            continue
        gates = dense(dense(y.mean((1, 2), keepdims=True), *gate[:2]), *gate[2:])
        yield case("MobileConv", [whole, w, bias, *expand, *gate], attributes, y, gates)
