"""Group and instance norms, as each exporter spells them, and the blocks that hold them."""

import numpy as np

from tests.support.graphs import build

CHANNELS, GROUPS = 12, 3
SIZES = {"n": 2, "d": 3, "h": 5, "w": 7}

_TWO_PASS = (
    "m = ReduceMean({x}, {axes}) c = Sub({x}, m) p = Pow(c, two) var = ReduceMean(p, {axes})"
    " e = Add(var, eps) s = Sqrt(e) {y} = Div(c, s)"
)
_AFFINE = " k = Mul(u, gamma_first) b = Add(k, beta_first)"
_TORCH = (
    "g = Reshape({x}, grouped) i = InstanceNormalization<epsilon=0.01>(g, ones, zeros)"
    " z = Shape({x}) u = Reshape(i, z)"
)
_TO_LAST, _TO_FIRST = "t = Transpose<perm={last}>(a) ", " b = Transpose<perm={first}>(l)"

# Each takes `a` to `b`: its text, the channels in a group, and its opset.
SPELLINGS = {
    "instance": ("b = InstanceNormalization(a, gamma, beta)", 1, 18),
    "opset 18": ("b = GroupNormalization<num_groups=3>(a, group_gamma, group_beta)", 4, 18),
    "opset 21": ("b = GroupNormalization<num_groups=3, epsilon=0.1>(a, gamma, beta)", 4, 21),
    "one group": ("b = GroupNormalization<num_groups=1>(a, gamma, beta)", 12, 21),
    "torch": (_TORCH.format(x="a") + _AFFINE, 4, 18),
    "torch without affine": (_TORCH.format(x="a") + " b = Identity(u)", 4, 18),
    "torch with unsqueezes": (
        _TORCH.format(x="a") + " f = Unsqueeze(gamma, trailing) k = Mul(u, f)"
        " j = Unsqueeze(beta, trailing) b = Add(j, k)",
        4,
        18,
    ),
    "two passes": (_TWO_PASS.format(x="a", y="u", axes="spatial") + _AFFINE, 1, 18),
    "two passes in groups": (
        "g = Reshape(a, grouped) " + _TWO_PASS.format(x="g", y="i", axes="final")
        + " z = Shape(a) u = Reshape(i, z)" + _AFFINE,
        4,
        18,
    ),
    "two passes over all": (_TWO_PASS.format(x="a", y="u", axes="inner") + _AFFINE, 12, 18),
    "mean of squares": (
        "m = ReduceMean(a, spatial) p = Mul(a, a) q = ReduceMean(p, spatial) mm = Mul(m, m)"
        " diff = Sub(q, mm) var = Max(zero, diff) e = Add(eps, var) r = Pow(e, minus_half)"
        " c = Sub(a, m) u = Mul(r, c)" + _AFFINE,
        1,
        18,
    ),
    "an axis at a time": (
        "k = ReduceMean<keepdims=0>(a, channel) j = ReduceMean(k, middle) m = Unsqueeze(j, channel)"
        " c = Sub(a, m) p = Pow(c, two) q = ReduceMean(p, channel) var = ReduceMean(q, spatial)"
        " e = Add(var, eps) s = Sqrt(e) f = Mul(gamma_first, c) b = Div(f, s)",
        12,
        18,
    ),
    "global pools": (
        "m = GlobalAveragePool(a) c = Sub(a, m) p = Mul(c, c) var = GlobalAveragePool(p)"
        " e = Add(var, eps) s = Sqrt(e) b = Div(c, s)",
        1,
        18,
    ),
    "keras": (
        _TO_LAST + "m = ReduceMean(t, middle) c = Sub(t, m) p = Mul(c, c)"
        " var = ReduceMean(p, middle) e = Add(var, eps) s = Sqrt(e) r = Reciprocal(s)"
        " f = Mul(r, gamma) tf = Mul(t, f) mf = Mul(m, f) o = Sub(beta, mf) l = Add(tf, o)"
        + _TO_FIRST,
        1,
        18,
    ),
    "keras in groups": (
        _TO_LAST + "g = Reshape(t, grouped_last) m = ReduceMean(g, odd) c = Sub(g, m)"
        " p = Mul(c, c) var = ReduceMean(p, odd) e = Add(var, eps) s = Sqrt(e) r = Reciprocal(s)"
        " f = Mul(r, gamma_grouped) gf = Mul(g, f) mf = Mul(m, f) o = Sub(beta_grouped, mf)"
        " i = Add(gf, o) z = Shape(t) l = Reshape(i, z)" + _TO_FIRST,
        4,
        18,
    ),
    "flattened statistics": (
        "g = Reshape(a, flat) m = ReduceMean(g, final) c = Sub(g, m) p = Mul(c, c)"
        " var = ReduceMean<keepdims=0>(p, final) e = Add(var, eps) s = Sqrt(e)"
        " m2 = ReduceMean<keepdims=0>(g, final) mu = Unsqueeze(m2, spatial)"
        " su = Unsqueeze(s, spatial) z = Shape(a) mx = Expand(mu, z) sx = Expand(su, z)"
        " centred = Sub(a, mx) b = Div(centred, sx)",
        1,
        18,
    ),
}  # fmt: skip

# torch's `var`, which divides by one less than the count.
UNBIASED = (
    "m = ReduceMean(a, spatial) z = Shape(a) sizes = Gather(z, spatial)"
    " count = ReduceProd<keepdims=0>(sizes) total = Cast<to=1>(count) c = Sub(a, m) p = Mul(c, c)"
    " biased = ReduceMean(p, spatial) sum = Mul(biased, total) less = Sub(total, one)"
    " var = Div(sum, less) e = Add(var, eps) s = Sqrt(e) m2 = ReduceMean(a, spatial)"
    " centred = Sub(a, m2) b = Div(centred, s)"
)

_NORM = "InstanceNormalization({}, gamma, beta)".format
_SAMPLE = "float[2,12,1,1]"
# Each takes `a` to `b`, in two dimensions: its text, and its further inputs.
BLOCKS = {
    "activation": (f"u = {_NORM('a')} s = Sigmoid(u) b = Mul(u, s)", ""),
    "residual after": (f"c = Conv(a, same) u = {_NORM('c')} s = Add(a, u) b = Relu(s)", ""),
    "residual before": (f"c = Conv(a, same) s = Add(a, c) u = {_NORM('s')} b = Relu(u)", ""),
    "two readers": (f"u = {_NORM('a')} r = Relu(u) c = Conv(r, same) b = Add(c, r)", ""),
    "two norms": (f"u = {_NORM('a')} k = InstanceNormalization(a, beta, gamma) b = Mul(u, k)", ""),
    "time embedding": (f"s = Add(a, t) u = {_NORM('s')} b = Relu(u)", f", {_SAMPLE} t"),
    "adain": (
        f"u = {_NORM('a')} k = Mul(f, u) s = Add(k, t) b = Relu(s)",
        f", {_SAMPLE} f, {_SAMPLE} t",
    ),
    "one style": (f"u = {_NORM('a')} b = Mul(u, f)", ", float[12,1,1] f"),
    "scale and shift": (
        f"u = {_NORM('a')} f, t = Split<axis=1, num_outputs=2>(both) p = Add(f, one)"
        " k = Mul(u, p) b = Add(k, t)",
        ", float[2,24,1,1] both",
    ),
    "chosen style": ("b = InstanceNormalization(a, f, t)", ", float[12] f, float[12] t"),
    "own style": (f"u = {_NORM('a')} t = GlobalMaxPool(a) b = Add(u, t)", ""),
    "concat": (
        "c = Conv(x, narrow) o = InstanceNormalization(c, four, four) r = Relu(o)"
        " k = Conv(r, eight) j = Concat<axis=1>(k, r) " + _TORCH.format(x="j")
        + " b = Mul(u, gamma_first)",
        "",
    ),
    "tokens": (
        "t = Reshape(a, flat) " + _TORCH.format(x="t") + " k = Transpose<perm=[0,2,1]>(u)"
        " q = MatMul(k, square) o = Transpose<perm=[0,2,1]>(q) s = Shape(a) b = Reshape(o, s)",
        "",
    ),
}  # fmt: skip


def weights(axes=2):
    ones, kernel = [1] * axes, [3] * axes
    spatial = list(range(2, axes + 2))
    return {
        "first": (CHANNELS, 4, *ones),
        "second": (8, CHANNELS, *kernel),
        "same": (CHANNELS, CHANNELS, *ones),
        "narrow": (4, 4, *ones),
        "eight": (8, 4, *ones),
        **dict.fromkeys(("gamma", "beta", "bias"), (CHANNELS,)),
        **dict.fromkeys(("gamma_first", "beta_first"), (CHANNELS, *ones)),
        **dict.fromkeys(("gamma_grouped", "beta_grouped"), (GROUPS, CHANNELS // GROUPS)),
        **dict.fromkeys(("group_gamma", "group_beta"), (GROUPS,)),
        "four": (4,),
        "square": (CHANNELS, CHANNELS),
        "ones": [1.0] * GROUPS,
        "zeros": [0.0] * GROUPS,
        "flat": [0, 0, -1],
        "grouped": [0, GROUPS, -1],
        "grouped_last": [0, -1, GROUPS, CHANNELS // GROUPS],
        "spatial": spatial,
        "inner": [1, *spatial],
        "final": [-1],
        "channel": [1],
        "odd": [1, 3],
        **{key: list(range(1, axes + 1)) for key in ("middle", "trailing")},
        "zero": 0.0,
        "one": 1.0,
        "two": 2.0,
        "minus_half": -0.5,
        "eps": 0.01,
    }


def between_convs(body, inputs="", axes=2, opset=18, is_open=False, dtype=np.float32, **more):
    """A model in which `body` takes one conv's result, `a`, to another's input, `b`."""
    names = ["n", *"dhw"[-axes:]]
    sizes = [name if is_open else SIZES[name] for name in names]
    kind = "float16" if dtype == np.float16 else "float"
    body = body.replace("{last}", str([0, *range(2, axes + 2), 1]))
    body = body.replace("{first}", str([0, axes + 1, *range(1, axes + 1)]))
    text = f"a = Conv(x, first, bias) {body} y = Conv<pads={[1] * 2 * axes}>(b, second)"
    used = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return build(
        text,
        f"{kind}[{sizes[0]},4,{','.join(map(str, sizes[1:]))}] x{inputs}",
        f"{kind}[{','.join('?' * (axes + 2))}] y",
        opset=opset,
        dtype=dtype,
        **{name: value for name, value in (weights(axes) | more).items() if name in used},
    )


# Each takes `a` to `b` with the embedding `e`.
EMBEDDED = {
    "shifts": (
        "s1 = Sigmoid(e) e1 = Mul(e, s1) p1 = Gemm<transB=1>(e1, project, beta)"
        f" t1 = Unsqueeze(p1, spatial) k = Add(a, t1) u = {_NORM('k')} c = Conv(u, same)"
        " s2 = Sigmoid(e) e2 = Mul(e, s2) q2 = MatMul(e2, project_back) p2 = Add(gamma, q2)"
        f" t2 = Unsqueeze(p2, spatial) j = Add(t2, c) b = {_NORM('j')}"
    ),
    "scale and shift": (
        "r = Relu(e) p = Gemm<transB=1>(r, project_two) both = Unsqueeze(p, spatial)"
        f" f, t = Split<axis=1, num_outputs=2>(both) g = Add(one, f) u = {_NORM('a')}"
        " k = Mul(u, g) b = Add(k, t)"
    ),
}


def with_embedding(body, is_open=False):
    layers = {"embed": (8, 6), "project": (CHANNELS, 8), "project_back": (8, CHANNELS)}
    return between_convs(
        f"e = Gemm<transB=1>(code, embed) {body}",
        f", float[{'n' if is_open else 2},6] code",
        is_open=is_open,
        project_two=(2 * CHANNELS, 8),
        **layers,
    )
