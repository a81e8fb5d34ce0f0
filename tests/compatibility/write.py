"""Saves models for later releases to run: `python -m tests.compatibility.write NAME [MODEL]`.

Between them, the models hold every op, input and activation. Expected outputs come from the
unfused ones.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

from onnxfuse import pipeline
from onnxfuse.measure import tuning
from onnxfuse.ops import schema
from tests.support import graphs
from tests.support.chain_graphs import Net, exact_bottlenecks
from tests.support.merged_graphs import upsampled
from tests.support.quantized_graphs import exact_shortcut

PRECISIONS = ("fp32", "fp16")

_SPELLINGS = (
    "Relu ({x})",
    "LeakyRelu <alpha = 0.2> ({x})",
    "Clip ({x}, low, high)",
    "Sigmoid ({x})",
    "Tanh ({x})",
    "HardSigmoid <alpha = 0.3, beta = 0.4> ({x})",
    "HardSwish ({x})",
    "Gelu ({x})",
    'Gelu <approximate = "tanh"> ({x})',
    "Mish ({x})",
    "Elu <alpha = 0.7> ({x})",
)

_BODY = """
    stem = Conv <pads = [1, 2, 0, 1], strides = [2, 1]> (x, stem_w, stem_b)
    stem_gate = Sigmoid (stem)
    trunk = Mul (stem, stem_gate)

    main = Conv <pads = [2, 1, 2, 1], dilations = [2, 1], group = 2> (trunk, grouped_w, b)
    first = PRelu (main, slope)
    joined = Add (first, trunk)
    second = PRelu (joined, slope2)
    scaled = Mul (second, scale)
    residual = Add (scaled, shift)

    normed = BatchNormalization (trunk, gamma, beta, mean, var)
    prepared = Relu (normed)
    late = Conv <pads = [1, 1, 1, 1], group = 8> (prepared, depthwise_w)
    late_gate = HardSigmoid <alpha = 0.25, beta = 0.5> (late)
    swished = Mul (late, late_gate)
    product = Mul (swished, residual)

    squeezed = GlobalAveragePool (product)
    excited = Conv (squeezed, w, b)
    gate = Sigmoid (excited)
    gated = Mul (product, gate)
    mixed = Conv (gated, w)

    largest = MaxPool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]> (mixed)
    average = AveragePool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]> (mixed)
    summed = Add (largest, average)
    bent = Tanh (summed)
    wide = Concat <axis = 1> (largest, bent, average)
    left, right = Split <axis = 1> (wide, parts)
    nearest = Resize (left, , twice)
    linear = Resize <mode = "linear"> (left, , twice)
    raised = ConvTranspose <strides = [2, 2]> (right, up_w, b)
    stacked = Concat <axis = 1> (nearest, linear, raised)
    image = Conv <auto_pad = "SAME_LOWER"> (stacked, head_w)

    peaks = GlobalMaxPool (mixed)
    features = Flatten (peaks)
    scores = Gemm <transB = 1> (features, dense_w, dense_b)
    logits = Relu (scores)

    entry = Conv <pads = [3, 3, 3, 3], strides = [2, 2]> (x, entry_w, b)
    pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (entry)
    grown = Conv (pooled, w, b)
    dense = Concat <axis = 1> (pooled, grown)
    again = Conv (dense, again_w)
    whole = Add (again, grown)
    denser = Concat <axis = 1> (dense, whole)
    narrow = Conv (denser, narrow_w)
    expanded = Conv (narrow, expand_w)
    clipped = Relu (expanded)
    spatial = Conv <pads = [1, 1, 1, 1], group = 48> (clipped, spatial_w)
    means = GlobalAveragePool (spatial)
    hidden = Conv (means, squeeze_w, b)
    weights = Conv (hidden, expand_w)
    gates = Sigmoid (weights)
    projected = Conv <strides = [2, 2]> (spatial, squeeze_w, b)
    side = Conv <strides = [2, 2]> (narrow, w)
    block = Add (projected, side)

    odd = Conv (trunk, odd_w)
    rows = Reshape (odd, by_group)
    columns = Transpose <perm = [0, 2, 1, 3, 4]> (rows)
    shuffled = Reshape (columns, as_before)
    kept, changed = Split <axis = 1> (shuffled, halves)
    widened = Conv (changed, half_w)
    filtered = Conv <pads = [1, 1, 1, 1], group = 7> (widened, half_spatial_w)
    renewed = Conv (filtered, half_w)
    rejoined = Concat <axis = 1> (kept, renewed)
    unit = Conv (rejoined, unit_w)

    pixels = Transpose <perm = [0, 2, 3, 1]> (mixed)
    standard = LayerNormalization <epsilon = 0.01> (pixels, gamma, beta)
    planes = Transpose <perm = [0, 3, 1, 2]> (standard)
    attended = Mul (planes, gate)
    merged = Add (attended, trunk)
    source = Conv (merged, source_w)
    one, two, three = Split <axis = 1> (source, thirds)
    added = Add (one, two)
    smoothed = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (two)
    gathered = Concat <axis = 1> (three, added, smoothed)
    ranges = Conv (gathered, narrow_w)
"""


def original() -> onnx.ModelProto:
    branches = "".join(
        f"c{i} = Conv (trunk, w{i}, b) a{i} = {spelling.format(x=f'c{i}')}\n"
        for i, spelling in enumerate(_SPELLINGS)
    )
    activated = [f"a{i}" for i in range(len(_SPELLINGS))]
    maps = ("image", "gates", "block", "unit", "ranges", *activated)
    outputs = [f"float[?,?,?,?] {name}" for name in maps]
    return graphs.build(
        _BODY + branches,
        inputs="float[2,3,9,5] x",
        outputs=", ".join([*outputs, "float[2,5] logits"]),
        opset=20,
        **{f"w{i}": (8, 8, 1, 1) for i in range(len(_SPELLINGS))},
        **dict.fromkeys(("slope", "slope2", "scale", "shift"), (1, 8, 1, 1)),
        **graphs.batch_norm(8),
        stem_w=(8, 3, 3, 3),
        stem_b=(8,),
        grouped_w=(8, 4, 3, 3),
        depthwise_w=(8, 1, 3, 3),
        w=(8, 8, 1, 1),
        b=(8,),
        up_w=(16, 8, 2, 2),
        head_w=(5, 24, 2, 2),
        dense_w=(5, 8),
        dense_b=(5,),
        entry_w=(8, 3, 7, 7),
        again_w=(8, 16, 1, 1),
        narrow_w=(8, 24, 1, 1),
        expand_w=(48, 8, 1, 1),
        spatial_w=(48, 1, 3, 3),
        squeeze_w=(8, 48, 1, 1),
        odd_w=(14, 8, 1, 1),
        half_w=(7, 7, 1, 1),
        half_spatial_w=(7, 1, 3, 3),
        unit_w=(5, 14, 1, 1),
        by_group=[2, 2, 7, 4, 6],
        as_before=[2, 14, 4, 6],
        halves=[7, 7],
        source_w=(24, 8, 1, 1),
        thirds=[8, 8, 8],
        low=-0.5,
        high=0.75,
        parts=[8, 16],
        twice=[1.0, 1.0, 2.0, 2.0],
    )


def overhang() -> onnx.ModelProto:
    """Only a model from before opset 19 counts the taps of a window that overhangs its input."""
    window = "kernel_shape = [3, 2], strides = [3, 2], count_include_pad = 1"
    body = f"c = Conv (x, w) y = AveragePool <{window}> (c)"
    return graphs.build(body, "float[2,4,2,5] x", opset=18, w=(8, 4, 1, 1))


_NORMS = """
    mirrored = Pad <mode = "reflect"> (x, margins)
    stem = Conv (mirrored, stem_w, b)
    normed = GroupNormalization <num_groups = 4> (stem, gamma, beta)
    styled = Mul (normed, style)
    timed = Add (styled, time)
    rectified = Relu (timed)
    trunk = Conv <pads = [1, 1, 1, 1]> (rectified, w, b)

    doubled = Resize (trunk, , twice)
    extended = Pad <mode = "edge"> (doubled, margins)
    raised = Conv (extended, w, b)
    subpixels = Conv <pads = [1, 1, 1, 1]> (raised, head_w)
    image = DepthToSpace <blocksize = 2, mode = "CRD"> (subpixels)

    pooled = MaxPool <kernel_shape = [2, 2]> (trunk)
    alone = InstanceNormalization (pooled, gamma, beta)
    joined = Add (alone, pooled)
    halves = Conv (joined, w)
    signal, gate = Split <axis = 1, num_outputs = 2> (halves)
    bent = Tanh (signal)
    opened = Sigmoid (gate)
    gated = Mul (bent, opened)
    classes = Conv (gated, classes_w)
    segments = Resize <mode = "linear"> (classes, , twice)

    {before}
    ahead = Conv (waved0, w, b)
    ahead_z = Conv (trunk, w)
    {first}
    summed = Add (waved1, ahead_z)
    {second}
    waves = Conv (waved2, classes2_w)

    rows = Reshape (trunk, flat)
    tokens = Transpose <perm = [0, 2, 1]> (rows)
    {projections}
    q = Transpose <perm = [0, 2, 1, 3]> (q_heads)
    k = Transpose <perm = [0, 2, 3, 1]> (k_heads)
    v = Transpose <perm = [0, 2, 1, 3]> (v_heads)
    products = MatMul (q, k)
    scores = Mul (products, quarter)
    biased = Add (scores, positions)
    weights = Softmax <axis = -1> (biased)
    mixed = MatMul (weights, v)
    by_token = Transpose <perm = [0, 2, 1, 3]> (mixed)
    merged = Reshape (by_token, by_channel)
    attended = MatMul (merged, q_w)
"""


def norms() -> onnx.ModelProto:
    """Norms, pad modes, stores, Snake and attention."""

    def snake(i: int, x: str) -> str:
        return (
            f"phase{i} = Mul ({x}, frequency) sine{i} = Sin (phase{i})"
            f" square{i} = Mul (sine{i}, sine{i}) wave{i} = Mul (square{i}, slope)"
            f" waved{i} = Add ({x}, wave{i})"
        )

    body = _NORMS.format(
        before=snake(0, "trunk"),
        first=snake(1, "ahead"),
        second=snake(2, "summed"),
        projections=" ".join(
            f"{n}_all = MatMul (tokens, {n}_w) {n}_heads = Reshape ({n}_all, by_head)"
            for n in "qkv"
        ),
    )
    maps = [f"float[?,?,?,?] {name}" for name in ("image", "segments", "waves")]
    return graphs.build(
        body,
        inputs="float[2,3,7,5] x, float[2,16,1,1] style, float[2,16,1,1] time",
        outputs=", ".join([*maps, "float[?,?,?] attended"]),
        opset=21,
        **dict.fromkeys(("b", "gamma", "beta"), (16,)),
        **{f"{name}_w": (16, 16) for name in "qkv"},
        stem_w=(16, 3, 3, 3),
        w=(16, 16, 3, 3),
        head_w=(12, 16, 3, 3),
        classes_w=(5, 8, 1, 1),
        classes2_w=(35, 16, 1, 1),
        frequency=np.linspace(0.25, 1, 16, dtype=np.float32).reshape(16, 1, 1),
        slope=np.linspace(1, 0.25, 16, dtype=np.float32).reshape(16, 1, 1),
        positions=(1, 2, 35, 35),
        margins=[0, 0, 1, 1] * 2,
        twice=[1.0, 1.0, 2.0, 2.0],
        flat=[2, 16, 35],
        by_head=[2, 35, 2, 8],
        by_channel=[2, 35, 16],
        quarter=0.25,
    )


def quantized() -> onnx.ModelProto:
    """Every op on bytes. Its arithmetic is exact, and no pair goes unrounded, so no step flips."""
    rng = np.random.default_rng(0)
    pair = "{0}_q = QuantizeLinear ({0}, {1}, {2}) {0}_d = DequantizeLinear ({0}_q, {1}, {2})\n"
    body = "".join(f"{n} = DequantizeLinear ({n}_q, unit)\n" for n in ("stem", "w", "head"))
    body += "pixels = Cast <to = 1> (x) s = Conv <strides = [2, 2]> (pixels, stem)\n"
    body += pair.format("s", "coarse", "odd")
    body += "c = Conv <pads = [1, 1, 1, 1]> (s_d, w) bent = LeakyRelu <alpha = 0.5> (c)\n"
    body += "sum = Add (bent, s_d)" + pair.format("sum", "coarse", "odd")
    body += "p = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (sum_d)\n"
    body += pair.format("z", "coarse", "even") + "joined = Concat <axis = 1> (sum_d, p, z_d)\n"
    body += pair.format("joined", "coarse", "odd") + "up = Resize (joined_d, , twice)\n"
    body += "y = Conv (up, head)"
    shapes = {"stem_q": (16, 3, 1, 1), "w_q": (16, 16, 3, 3), "head_q": (16, 48, 1, 1)}
    return graphs.build(
        body,
        inputs="uint8[2,3,9,7] x, float[2,16,5,4] z",
        **{name: rng.integers(-1, 2, shape, np.int8) for name, shape in shapes.items()},
        unit=0.125,
        coarse=0.5,
        odd=np.array(-27, np.int8),
        even=np.array(10, np.int8),
        twice=[1.0, 1.0, 2.0, 2.0],
    )


def summed_shortcut() -> onnx.ModelProto:
    return exact_bottlenecks(summed=True)


def chains() -> onnx.ModelProto:
    """Chains of each kind of link, with stored, transient and wide results."""
    net = Net()
    x = net.stem(16)
    x = net.add(net.conv(net.depthwise(net.conv(x, 32)), 16, then=""), x)
    inner, side = net.conv(x, 40, 3, stride=2), net.conv(x, 32, then="", stride=2)
    left, right = net.halves(net.add(net.conv(inner, 32, then=""), side, "Relu"))
    inner = net.add(net.conv(net.conv(right, 16), 16, 3, "Silu"), right)
    x = net.conv(net.concat(left, net.conv(inner, 16)), 16)
    x = net.op("Transpose <perm = [0, 2, 3, 1]>", net.conv(x, 16, 3))
    x = net.op("Relu", net.op("MatMul", x, net.constant((16, 32))))
    return _sized(net.model(net.op("Transpose <perm = [0, 3, 1, 2]>", x, width=32)), 2, 3, 9, 7)


def resamplings() -> onnx.ModelProto:
    """A pool and a chain with a prologue, and a resize with ranges and a sum."""
    net = Net()
    high = net.stem(16)
    x = net.preactivate(high)
    low = net.op("AveragePool <kernel_shape = [2, 2], strides = [2, 2]>", net.conv(x, 16, then=""))
    top = net.concat(net.add(upsampled(net, low), high, "Relu"), high)
    x = net.concat(low, net.conv(top, 16, 3, stride=2))
    return _sized(net.model(x, net.conv(net.preactivate(x), 16)), 2, 3, 8, 6)


def gates() -> onnx.ModelProto:
    """A chain with a gate, and the gate of a convolution with wide groups."""
    net = Net()
    x = net.stem(16)
    x = net.add(net.conv(net.excite(net.depthwise(net.conv(x, 128))), 16, then=""), x)
    x = net.excite(net.conv(net.conv(x, 48), 48, 3, group=2))
    return _sized(net.model(net.conv(x, 16)), 2, 3, 9, 7)


def _sized(model: onnx.ModelProto, *shape: int) -> onnx.ModelProto:
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        dim.dim_value = size
    return model


def main() -> None:
    folder = Path(__file__).with_name(sys.argv[1])
    folder.mkdir()  # Fails on a name that is taken: saved files are never replaced.
    on_bytes = (quantized, exact_shortcut, exact_bottlenecks, summed_shortcut)
    models = {
        build.__name__: build
        for build in (original, overhang, norms, chains, resamplings, gates, *on_bytes)
    }
    build = models[(sys.argv[2:] or ["original"])[0]]
    model = build()
    feeds = graphs.feeds(model)
    names = [output.name for output in model.graph.output]
    np.savez(folder / "inputs.npz", **feeds)
    np.savez(folder / "outputs.npz", **dict(zip(names, graphs.run(model, feeds), strict=True)))
    floats = ["fp16"] if build in (chains, gates) else PRECISIONS
    for precision in ["keep"] if build in on_bytes else floats:
        result = pipeline.optimize(model, precision=precision)
        node = next(n for n in result.model.graph.node if n.op_type in schema.PLANNED_OPS)
        tuning.record(node, "1|Another GPU|0.0.0|another problem", "another_kernel")
        result.save(folder / f"{precision}.onnx")


if __name__ == "__main__":
    main()
