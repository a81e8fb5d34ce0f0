"""Small models whose tensors are padded, stacked or joined between their convolutions."""

import math

import numpy as np

from tests.support.graphs import batch_norm, build

SIZES = {"n": 2, "a": 9, "b": 14, "c": 5}


def _ends(axes):
    return f"float[n,3,{','.join('abc'[:axes])}] x", f"float[{','.join('?' * (axes + 2))}] y"


def padded(
    reader, amounts=(1, 1, 1, 1), value=0.0, mode="constant", before="Relu", channels=16, opset=18
):
    """A conv and its activation `t`, their Pad `p`, a reader of that, and a last conv."""
    axes = len(amounts) // 2
    pads = [0, 0, *amounts[:axes], 0, 0, *amounts[axes:]]
    pad = f'Pad <mode = "{mode}"> (t, pads, value)'
    if opset < 11:
        pad = f'Pad <mode = "{mode}", pads = {pads}, value = {value}> (t)'
    body = f"c = Conv (x, w) t = {before} (c) p = {pad} r = {reader} y = Conv (r, last)"
    ones = [1] * axes
    weights = {"w": (channels, 3, *ones), "last": (8, channels, *ones)}
    return build(body, *_ends(axes), opset, pads=pads, value=value, **weights)


def pool(op="MaxPool", window=(3, 3), strides=(2, 2), **attrs):
    attrs |= {"kernel_shape": list(window), "strides": list(strides)}
    return f"{op} <{', '.join(f'{name} = {value}' for name, value in attrs.items())}> (p)"


def keras_stem():
    body = """
        q = Pad (x, three) c = Conv <strides = [2, 2]> (q, w) t = Relu (c) p = Pad (t, one)
        r = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (p) y = Conv (r, last)
    """
    pads = {"three": [0, 0, 3, 3] * 2, "one": [0, 0, 1, 1] * 2}
    return build(body, *_ends(2), w=(64, 3, 7, 7), last=(8, 64, 1, 1), **pads)


def stack(count=2, axis=1, readers="s = ReduceSum <keepdims = 0> (stack, axis)", **options):
    """So many convs, stacked on an axis. The `readers` of that make `s`."""
    body = " ".join(
        f"c{i} = Conv (x, w{i}) t{i} = Relu (c{i}) u{i} = Unsqueeze (t{i}, axis)"
        for i in range(count)
    )
    parts = ", ".join(f"u{i}" for i in range(count))
    body += f" stack = Concat <axis = {axis}> ({parts}) {readers} y = Conv (s, last)"
    weights = {f"w{i}": (8, 3, 1, 1) for i in range(count)} | {"last": (8, 8, 3, 3)}
    return build(body, *_ends(2), axis=[axis], **weights | options)


def selective_kernel(count=2):
    readers = """
        total = ReduceSum <keepdims = 0> (stack, axis) mean = GlobalAveragePool (total)
        scores = Conv (mean, attend) apart = Reshape (scores, by_path)
        gates = Softmax <axis = 1> (apart) gated = Mul (stack, gates)
        s = ReduceSum <keepdims = 0> (gated, axis)
    """
    return stack(count, 1, readers, attend=(8 * count, 8, 1, 1), by_path=[0, count, 8, 1, 1])


NORM = "m = BatchNormalization (joined, gamma, beta, mean, var)"
ENDINGS = {
    "norm": f"{NORM} s = Identity (m)",
    "silu": f"{NORM} g = Sigmoid (m) s = Mul (m, g)",
    "prelu": f"{NORM} s = PRelu (m, per_channel)",
    "residual": f"{NORM} u = Add (m, t) s = Relu (u)",
    "scaled": "u = Tanh (joined) v = Mul (u, per_channel) s = Add (v, per_channel)",
    "gate": "g = GlobalAveragePool (t) s = Mul (joined, g)",
}


def mixed_convs(ending=ENDINGS["silu"], widths=(8, 16), second="d", outputs="", **options):
    """Two convs of `t`, which are `joined`. The ending makes `s` of that."""
    body = f"""
        c0 = Conv (x, w) t = Relu (c0) e = Conv (t, narrow, bias)
        d = ConvTranspose <pads = [1, 1, 1, 1]> (t, wide) k = Relu (d)
        joined = Concat <axis = 1> (e, {second}) {ending} y = Conv (s, last)
    """
    whole, (inputs, output) = sum(widths), _ends(2)
    weights = {"w": (whole, 3, 1, 1), "narrow": (widths[0], whole, 1, 1), "bias": widths[:1]}
    weights |= {"wide": (whole, widths[1], 3, 3), "last": (8, whole, 3, 3), **batch_norm(whole)}
    weights |= {"per_channel": np.linspace(-1, 2, whole, dtype=np.float32).reshape(-1, 1, 1)}
    return build(body, inputs, output + outputs, **weights | options)


#: One of each kind, for the GPU.
MODELS = {
    "keras stem": keras_stem,
    "max pool": lambda: padded(pool(), (0, 0, 1, 1), -math.inf, before="Tanh"),
    "average pool": lambda: padded(pool("AveragePool"), (2, 1, 2, 1), before="Tanh", opset=19),
    "zeros": lambda: padded(pool("MaxPool", (2, 2), (1, 1)), (0, 0, 1, 1), before="Tanh"),
    "wide zeros": lambda: padded(pool(), (5, 0, 3, 4), before="Tanh", channels=5),
    "zeros in 1-D": lambda: padded("Tanh (p)", (3, 2), channels=1),
    "edge in 3-D": lambda: padded("Tanh (p)", (1, 0, 2, 2, 1, 0), mode="edge"),
    "reflection": lambda: padded(pool("AveragePool"), (1, 2, 3, 1), mode="reflect"),
    "stack": lambda: stack(3, -1),
    "selective kernel": selective_kernel,
    "mixed convs": mixed_convs,
    "mixed convs with a residual": lambda: mixed_convs(ENDINGS["residual"], (5, 6)),
}
