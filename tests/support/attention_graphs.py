"""Small models with gates and norms between their convs, for the CPU and the GPU tests."""

from tests.support.graphs import build

# The Reshapes name their sizes, so only the batch is free.
IMAGE = "float[N,3,30,37] x"


def split_attention(radix=2, tail=(8, 8, 1, 1), opset=18):
    """ResNeSt, with a Sigmoid in place of the softmax over the radix."""
    axes = "<keepdims = 0, axes = [1]> ({})" if opset < 13 else "<keepdims = 0> ({}, second)"
    body = f"""
        c = Conv (x, w0) t = Relu (c)
        split = Reshape (t, by_radix)
        total = ReduceSum {axes.format("split")}
        mean = {"GlobalAveragePool (total)" if opset < 18 else "ReduceMean (total, spatial)"}
        s = Conv (mean, w1) hidden = Relu (s) e = Conv (hidden, w2) gate = Sigmoid (e)
        gates = Reshape (gate, gate_by_radix)
        product = Mul (split, gates)
        mixed = ReduceSum {axes.format("product")}
        y = Conv (mixed, w3)
    """
    wide = 8 * radix
    weights = {"w0": (wide, 3, 1, 1), "w1": (8, 8, 1, 1), "w2": (wide, 8, 1, 1), "w3": tail}
    shapes = {"by_radix": [0, radix, 8, 30, 37], "gate_by_radix": [0, radix, 8, 1, 1]}
    return build(body, IMAGE, opset=opset, second=[1], spatial=[2, 3], **weights, **shapes)


def gated_residual(join="Add (gated, t)", gate="GlobalAveragePool (c)", channels=16, **options):
    """SE-ResNet."""
    body = f"""
        t = Conv (x, w0) c = Conv (t, w1)
        mean = {gate} e = Conv (mean, w1) gate = Sigmoid (e)
        gated = Mul (c, gate)
        joined = {join}
        r = Relu (joined) y = Conv (r, w2)
    """
    weights = {"w0": (channels, 3, 1, 1), "w1": (channels, channels, 1, 1)}
    return build(body, IMAGE, w2=(8, channels, 3, 3), **weights, **options)


def normalized_block():
    """ConvNeXt."""
    body = """
        t = Conv (x, w0) c = Conv <group = 96, pads = [1, 1, 1, 1]> (t, w1)
        last = Transpose <perm = [0, 2, 3, 1]> (c)
        n = LayerNormalization (last, gamma, beta) m = MatMul (n, w2)
        first = Transpose <perm = [0, 3, 1, 2]> (m) y = Add (first, t)
    """
    weights = {"w0": (96, 3, 1, 1), "w1": (96, 1, 3, 3), "w2": (96, 96)}
    return build(body, IMAGE, gamma=(96,), beta=(96,), **weights)


MODELS = {
    "split_attention": split_attention,
    "sliced_attention": lambda: split_attention(3, (8, 8, 3, 3)),
    "gated_residual": gated_residual,
    "normalized_block": normalized_block,
}
