"""Nodes with a pad mode, a store, a Snake or an activation on Z."""

import itertools

import numpy as np

from tests.native.named_cases import named

FLOAT = np.zeros((), np.float32)


def pad_mode_cases(v):
    for mode, (x, w, attributes) in itertools.product(
        ("reflect", "edge"),
        [
            ((2, 9, 7, 16), (24, 3, 3, 16), {"pads": [1] * 4}),
            ((2, 8, 7, 5), (7, 3, 2, 5), {"pads": [0, 1, 2, 0], "strides": [2, 1]}),
            ((1, 5, 11, 3), (8, 9, 9, 3), {"pads": [4] * 4}),
            ((3, 10, 8), (8, 7, 1), {"pads": [9, 9], "dilations": [3], "group": 8}),
            ((2, 4, 5, 6, 8), (8, 2, 3, 1, 8), {"pads": [1, 0, 0, 0, 2, 1]}),
            ((2, 5, 5, 8), (8, 3, 3, 8), {"pads": [0, 0, 1, 1], "strides": [2, 2]}),
            ((0, 5, 5, 8), (8, 3, 3, 8), {"pads": [1] * 4}),
        ],
    ):
        given = {"X": v.grid(*x), "W": v.grid(*w), "pad_mode": mode, **attributes}
        yield named(**given)
        yield named(**given, input_activation="Relu")
    yield named(X=v.grid(2, 1, 2, 8), W=v.grid(8, 5, 5, 8), pads=[3] * 4, pad_mode="edge")
    for x, w, attributes in [
        ((2, 5, 4, 16), (8, 4, 4, 16), {"strides": [2, 2], "pads": [1] * 4}),
        ((1, 1, 4, 6), (4, 3, 5, 3), {"strides": [2, 3], "pads": [1, 0, 0, 2], "group": 2}),
        ((2, 7, 3), (5, 3, 3), {"strides": [3], "pads": [0, 0], "dilations": [2]}),
        ((1, 2, 3, 4, 8), (8, 4, 4, 4, 8), {"strides": [2] * 3, "pads": [1] * 6}),
    ]:
        yield named("FusedConvTranspose", X=v.grid(*x), W=v.grid(*w), pad_mode="edge", **attributes)


def _layer(v, *shape, filters):
    """Its result is exact in every type, and so is the same whether or not a pass rounds it."""
    w = v.grid(filters, *[1] * (len(shape) - 2), shape[-1], steps=2)
    return {"X": v.grid(*shape, steps=2), "W": w, "B": v.vector(filters)}


def store_cases(v):
    for (shape, filters, store), layout, like in itertools.product(
        [
            ((2, 5, 7, 8), 8, {}),
            ((2, 5, 7, 8), 8, {"kept_filters": 3}),
            ((2, 5, 7, 8), 8, {"kept_filters": 1}),
            ((2, 5, 7, 8), 32, {"shuffle": [2, 2]}),
            ((2, 5, 7, 8), 32, {"kept_filters": 27, "shuffle": [3, 3]}),
            ((2, 5, 7, 8), 12, {"shuffle": [1, 3]}),
            ((2, 9, 8), 16, {"kept_filters": 12, "shuffle": [4]}),
            ((2, 2, 3, 4, 8), 24, {"shuffle": [2, 1, 3]}),
            ((0, 5, 7, 8), 16, {"shuffle": [2, 2]}),
        ],
        [{}, {"output_layout": "channels_first"}],
        [{}, {"output_like": FLOAT}],
    ):
        yield named(**_layer(v, *shape, filters=filters), **store, **layout, **like)

    for rows, filters in itertools.product([(1,), (33,), (2, 5), (0,)], (10, 1000)):
        operands = {"X": v.grid(*rows, 8, steps=2), "W": v.grid(filters, 8, steps=2)}
        yield named("FusedGemm", **operands, output_like=FLOAT)
    tail = {"shuffle": [2, 2], "output_layout": "channels_first", "output_like": FLOAT}
    z = v.grid(2, 5, 7, 16, steps=2)
    yield named("FusedConvTranspose", **_layer(v, 2, 5, 7, 8, filters=16), Z=z, **tail)
    yield named(**_layer(v, 1, 5, 1, 8, filters=16), Z=z, **tail)
    wide_input = {"X": v.grid(2, 5, 7, 8, steps=2, dtype=np.float32)}
    yield named(**_layer(v, 2, 5, 7, 8, filters=16) | wide_input, **tail)
    yield named(**_layer(v, 2, 5, 7, 8, filters=16), output_like=np.zeros((), v.dtype))
    for factors, batch in itertools.product(([2, 2], [1, 4]), (1, 2)):
        destination = v.grid(2, 5 * factors[0], 7 * factors[1], 24)
        places = {"output_start": 8, "output_channels": 24, "destination": destination}
        yield named(**_layer(v, batch, 5, 7, 8, filters=16), Z=z, shuffle=factors, **places)


def snake_cases(v):
    def snake(key, channels):
        vectors = {"slope": v.vector(channels) / 4, "frequency": v.vector(channels)}
        return {key: "Snake"} | {key.replace("activation", n): x for n, x in vectors.items()}

    for channels, key in itertools.product((24, 5), ("activation", "activation2")):
        given = {"exact": False, "Z": v.grid(2, 9, channels, steps=2), **snake(key, channels)}
        x = v.grid(2, 9, channels)
        x[0, 0, :4] = np.nan, np.inf, 100, -30
        yield named("Pointwise", X=x, **given)
        yield named(**_layer(v, 2, 9, 8, filters=channels), **given)
        batch = 1 if key == "activation2" else 2  # Z is larger where that rounds nothing
        yield named("FusedConvTranspose", **_layer(v, batch, 9, 8, filters=channels), **given)
        # These weights pass each input through, so one that rounds the other way stays close.
        copy = np.eye(channels, dtype=v.dtype)[:, None]
        ahead = snake("input_activation", channels)
        case = named(exact=False, X=v.grid(2, 9, channels), W=copy, math="fp32", **ahead)
        x = case.inputs[0].astype(np.float64)
        case.expected = [x + ahead["input_slope"] * np.sin(ahead["input_frequency"] * x) ** 2]
        yield case

    for channels, (first, second) in itertools.product(
        (24, 5), [("Tanh", "Sigmoid"), ("Identity", "Silu")]
    ):
        x = v.normal(2, 33, 2 * channels)
        halves = {"input_start": 0, "input_channels": channels, "residual_start": channels}
        gated = {"activation": first, "residual": "Mul", "residual_activation": second}
        yield named("Pointwise", False, X=x, Z=x, **halves, **gated)
    clip = {"residual_activation": "Clip", "residual_activation_params": [-0.5, 1.5]}
    yield named("Pointwise", X=v.grid(2, 3, 8), Z=v.grid(1, 3, 1), **clip)
