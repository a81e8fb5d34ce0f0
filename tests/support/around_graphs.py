"""Small models of what lies around a convolution: pads, shuffles, resizes, gates and Snakes."""

import math

import numpy as np

from tests.support.graphs import build

SIZES = {"n": 2, "a": 4, "b": 6, "c": 8}
CHANNELS = 8


def declared(name, axes, channels=CHANNELS, is_open=False, dtype="float"):
    sizes = ["n", channels, *"abc"[:axes]]
    return f"{dtype}[{','.join(str(s if is_open else SIZES.get(s, s)) for s in sizes)}] {name}"


def model(body, axes=2, is_open=False, more_inputs="", half=False, channels=CHANNELS, **options):
    """A graph from `x` to `y`, with weights `w` that keep the channels and have windows of 3."""
    dtype = "float16" if half else "float"
    inputs = declared("x", axes, channels, is_open, dtype) + more_inputs
    weights = {"w": window(CHANNELS, CHANNELS, axes), "dtype": np.float16 if half else np.float32}
    body = body.replace("Same(", f"Conv<pads={[1] * 2 * axes}>(")
    return build(body, inputs, f"{dtype}[{','.join('?' * (axes + 2))}] y", **weights | options)


def window(filters, channels, axes, taps=3):
    return (filters, channels, *[taps] * axes)


def spatial(values, leading=0):
    """A value for each axis, of which those for the batch and the channels are `leading`."""
    return [leading, leading, *values]


def size_of(tensor, axis):
    """The nodes that read one size as the vector `size{axis}`."""
    return f"size{axis} = Shape<start={axis}, end={axis + 1}>({tensor}) "


def spelled_shuffle(x, y, factors, channels, spreads=True, channels_major=True):
    """Reshape, Transpose and Reshape, with sizes from Shape. Returns the text and its constants."""
    count = len(factors)
    constants = {f"factor{i}": [f] for i, f in enumerate(factors)}
    constants |= {"spread": [channels], "packed": [channels * math.prod(factors)]}
    text = "".join(size_of(x, axis) for axis in (0, *range(2, count + 2)))
    for i in range(count):
        text += f"other{i} = {'Mul' if spreads else 'Div'}(size{i + 2}, factor{i}) "
    small = [f"size{i + 2}" if spreads else f"other{i}" for i in range(count)]
    depth = [f"factor{i}" for i in range(count)]
    by_depth = ["size0", *(["spread", *depth] if channels_major else [*depth, "spread"]), *small]
    by_space = [
        "size0",
        "spread",
        *(name for pair in zip(small, depth, strict=True) for name in pair),
    ]
    split, moved = (by_depth, by_space) if spreads else (by_space, by_depth)
    merged = ["size0", "spread" if spreads else "packed", *(f"other{i}" for i in range(count))]
    text += f"""split = Concat<axis=0>({", ".join(split)}) apart = Reshape({x}, split)
        moved = Transpose<perm={[split.index(name) for name in moved]}>(apart)
        merged = Concat<axis=0>({", ".join(merged)}) {y} = Reshape(moved, merged) """
    return text, constants


def shuffled(factors, is_open=False, after="y = Identity(s)", channels_major=True, **weights):
    """A conv, its spelled pixel shuffle `s`, and what comes `after`."""
    axes = len(factors)
    text, constants = spelled_shuffle("c", "s", factors, CHANNELS, True, channels_major)
    wide = CHANNELS * math.prod(factors)
    weights |= {"wide": window(wide, CHANNELS, axes), "bias": (wide,)}
    return model(f"c = Same(x, wide, bias) {text} {after}", axes, is_open, **constants, **weights)


def unshuffled(factors, is_open=False, after="y = Same(s, narrow)", channels_major=True):
    axes = len(factors)
    text, constants = spelled_shuffle("c", "s", factors, CHANNELS, False, channels_major)
    narrow = window(CHANNELS, CHANNELS * math.prod(factors), axes)
    return model(f"c = Same(x, w) {text} {after}", axes, is_open, narrow=narrow, **constants)


def padded(mode, amounts, is_open=False, conv="Conv(p, w)"):
    axes = len(amounts) // 2
    body = (
        f'r = Same(x, w) t = Tanh(r) u = Add(t, r) a = Relu(u) p = Pad<mode="{mode}">(a, amounts)'
    )
    pads = spatial(amounts[:axes]) + spatial(amounts[axes:])
    return model(f"{body} y = {conv}", axes, is_open, amounts=pads)


FLOOR = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'


def upsampled(factors, mode="constant", pad=1, taps=3, is_open=False, attrs=FLOOR, **options):
    axes = len(factors)
    body = f"""c = Same(x, w) r = Resize<{attrs}>(c, , scales)
        p = Pad<mode="{mode}">(r, amounts) y = Conv(p, last, bias)"""
    values = {"scales": spatial(map(float, factors), 1.0), "amounts": spatial([pad] * axes) * 2}
    values |= {"last": window(16, CHANNELS, axes, taps), "bias": (16,)}
    return model(body, axes, is_open, **values, **options)


SNAKES = {
    "dac": """shape = Shape(c) lead = Slice(shape, start, end) to = Concat<axis=0>(lead, rest)
        f = Reshape(c, to) m = Mul(alpha, f) i = Sin(m) p = Pow(i, two)
        guarded = Add(alpha, tiny) inverse = Reciprocal(guarded) q = Mul(inverse, p)
        a = Add(f, q) s = Reshape(a, shape)""",
    "beta": """m = Mul(c, alpha) i = Sin(m) p = Pow(i, two) e = Exp(beta) inverse = Div(one, e)
        q = Mul(inverse, p) s = Add(c, q)""",
    "quotient": "m = Mul(c, alpha) i = Sin(m) p = Mul(i, i) q = Div(p, alpha) s = Add(q, c)",
    "regrouped": "m = Mul(c, two) i = Sin(m) p = Mul(beta, i) q = Mul(p, i) s = Add(c, q)",
    "bare": "i = Sin(c) p = Pow(i, two) s = Add(c, p)",
}


def snake(spelling, before="c = Same(x, w)", after="y = Identity(s)", is_open=False, **weights):
    values = {"alpha": np.linspace(0.5, 1.5, CHANNELS, dtype=np.float32).reshape(1, -1, 1)}
    values |= {"beta": (1, CHANNELS, 1), "one": 1.0, "two": 2.0, "tiny": 1e-9}
    values |= {"start": [0], "end": [2], "rest": [-1]}
    return model(
        f"{before} {SNAKES.get(spelling, spelling)} {after}", 1, is_open, **values | weights
    )


HALVES = {
    "split": "a, b = Split<axis=1, num_outputs=2>(d)",
    "slices": "a = Slice(d, zero, middle, axis) b = Slice(d, middle, end, axis)",
}
WAVENET = "t = Tanh(a) s = Sigmoid(b) g = Mul(t, s)"


def gated(halves="split", gate=WAVENET, is_open=False):
    """A WaveNet layer as VITS exports it, with zeros for its absent conditioning."""
    body = f"""c = Same(x, wide) shape = Shape(c) zeros = ConstantOfShape(shape) d = Add(c, zeros)
        {HALVES[halves]} {gate} y = Same(g, w)"""
    bounds = {"zero": [0], "middle": [CHANNELS], "end": [2**63 - 1], "axis": [1]}
    return model(body, 1, is_open, wide=window(2 * CHANNELS, CHANNELS, 1), **bounds)


def segmenter(axes=2, classes=21, is_open=False, mode="linear"):
    body = f'c = Same(x, w) r = Relu(c) h = Conv(r, head, bias) y = Resize<mode="{mode}">(h, , k)'
    weights = {"head": window(classes, CHANNELS, axes, 1), "bias": (classes,)}
    return model(body, axes, is_open, k=spatial([4.0] * axes, 1.0), **weights)


#: One of each kind, for the GPU.
MODELS = {
    "reflect": lambda: padded("reflect", [1, 2, 3, 0], is_open=True),
    "edge in 3-D": lambda: padded("edge", [1, 1, 2, 1, 0, 1]),
    "shuffle": lambda: shuffled((2, 2), True, "r = Relu(s) y = Same(r, w)"),
    "last shuffle": lambda: shuffled((3, 2), after="y = Tanh(s)"),
    "shuffle in 1-D": lambda: shuffled((4,), after="y = Same(s, w)"),
    "shuffle in 3-D": lambda: shuffled((2, 2, 2), after="y = Same(s, w)"),
    "unshuffle": lambda: unshuffled((2, 2), is_open=True),
    "bare unshuffle": lambda: unshuffled((2, 2), True, "r = Relu(s) y = Same(r, narrow)"),
    "repeat": lambda: upsampled((2, 2), is_open=True),
    "repeat with reflection": lambda: upsampled((2, 2), "reflect"),
    "repeat in 3-D": lambda: upsampled((2, 2, 2), "edge"),
    "snake": lambda: snake("dac", after="y = Same(s, w)", is_open=True),
    "snake on the input": lambda: snake("beta", after="e2 = Same(s, w) y = Add(e2, c)"),
    "gate": lambda: gated(is_open=True),
    "segmenter": lambda: segmenter(is_open=True),
    "segmenter in 3-D": lambda: segmenter(3, classes=3),
}
