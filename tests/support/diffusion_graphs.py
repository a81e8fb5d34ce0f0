"""Models in the ops of ONNX Runtime's diffusion optimizer, and their results in float64."""

import re
from typing import NamedTuple

import numpy as np

from tests.support.graphs import build, initializer

_NORM = "com.microsoft.GroupNorm<groups=4, epsilon=0.01, activation={}>"
_SKIP = "com.microsoft.SkipGroupNorm<groups=4, epsilon=0.01, activation=1>"


class Case(NamedTuple):
    #: Takes `a` to `b`, both channels-last.
    body: str
    #: The shape of the input `skip`, after its batch.
    skip: str = ""


CASES = {
    "plain": Case(f"b = {_NORM.format(0)}(a, gamma, beta)"),
    "swish": Case(f"b = {_NORM.format(1)}(a, gamma, beta)"),
    "channels first": Case(
        "f = Transpose<perm=[0,3,1,2]>(a)"
        f" g = {_NORM.format('1, channels_last=0')}(f, gamma, beta)"
        " b = Transpose<perm=[0,2,3,1]>(g)"
    ),
    "skip": Case(f"b = {_SKIP}(a, gamma, beta, skip)", "5,7,16"),
    "skip with a bias": Case(f"b = {_SKIP}(a, gamma, beta, skip, bias)", "1,1,16"),
    "skip of rows": Case(f"b = {_SKIP}(a, gamma, beta, skip)", "16"),
    "skip with its sum": Case(
        f"g, s = {_SKIP}(a, gamma, beta, skip, bias) c = com.microsoft.NhwcConv(g, same)"
        " b = Add(c, s)",
        "5,7,16",
    ),
}
# These take the tokens `t` to `o`.
_ON_TOKENS = {
    "attention": "o = com.microsoft.Attention<num_heads=2>(t, triple, triple_bias)",
    "packed attention": "p = MatMul(t, triple) q = Reshape(p, packed)"
    " o = com.microsoft.MultiHeadAttention<num_heads=2>(q)",
    "feed forward": "l, , , s ="
    " com.microsoft.SkipLayerNormalization<epsilon=0.01>(t, t, bias, bias)"
    " p = MatMul(l, up) q = com.microsoft.BiasSplitGelu(p, up_bias) r = MatMul(q, down)"
    " o = com.microsoft.BiasAdd(r, bias, s)",
}
_AROUND_TOKENS = (
    "t = Reshape(a, tokens) {} z = Shape(a) i = Reshape(o, z) b = " + _SKIP + "(a, gamma, beta, i)"
)


def contrib_model(case, is_open=False, dtype=np.float32, fed=""):
    """A case between two NhwcConvs. The input `fed` takes the place of that weight."""
    body, skip = CASES.get(case) or Case(_AROUND_TOKENS.format(_ON_TOKENS[case]))
    # The CUDA kernels of the feed-forward ops take only Stable Diffusion's widths.
    width = 320 if case == "feed forward" else 64 if case in _ON_TOKENS else 16
    kind, (n, sizes) = "float16" if dtype == np.float16 else "float", (2, "5,7")
    n, sizes = ("n", "h,w") if is_open else (n, sizes)
    inputs = f"{kind}[{n},{sizes},8] x" + f", {kind}[{n},{skip}] skip" * bool(skip)
    text = (
        f"a = com.microsoft.NhwcConv(x, first) {body}"
        " y = com.microsoft.NhwcConv<pads=[1,0,1,0]>(b, second)"
    )
    scales = np.random.default_rng(1).normal(size=(2, width)).astype(np.float32)
    weights = {
        "first": (width, 1, 1, 8),
        "second": (8, 3, 1, width),
        "same": (width, 1, 1, width),
        "gamma": scales[0],
        "beta": scales[1],
        "bias": (width,),
        "triple": (width, 3 * width),
        "triple_bias": (3 * width,),
        "up": (width, 8 * width),
        "up_bias": (8 * width,),
        "down": (4 * width, width),
        "tokens": [0, -1, width],
        "packed": [0, 0, 2, 3, width // 2],
    }
    if fed:
        inputs += f", {kind}{list(weights.pop(fed))} {fed}"
    used = {name: weights[name] for name in re.findall(r"\w+", text) if name in weights}
    model = build(text, inputs, f"{kind}[?,?,?,?] y", dtype=dtype, **used)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def expected(case, model, inputs):
    def weight(name):
        return initializer(model, name).astype(np.float64)

    body = CASES[case].body
    total = inputs["x"] @ weight("first")[:, 0, 0].T
    if "skip" in inputs:
        skip = inputs["skip"]
        total = total + (skip[:, None, None] if skip.ndim == 2 else skip)
        total = total + (weight("bias") if "bias" in body else 0)
    groups = total.reshape(len(total), -1, 4, 4)
    mean, variance = groups.mean((1, 3), keepdims=True), groups.var((1, 3), keepdims=True)
    b = ((groups - mean) / np.sqrt(variance + 0.01)).reshape(total.shape)
    b = b * weight("gamma") + weight("beta")
    b = b / (1 + np.exp(-b)) if "activation=1" in body else b
    b = b @ weight("same")[:, 0, 0].T + total if "same" in body else b
    padded, rows = np.pad(b, [(0, 0), (1, 1), (0, 0), (0, 0)]), b.shape[1]
    y = sum(padded[:, tap : tap + rows] @ weight("second")[:, tap, 0].T for tap in range(3))
    return [y.astype(np.float32)]
