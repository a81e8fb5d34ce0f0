"""Small networks, and what the quantizers make of them."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from tests.support.graphs import build, feeds

IMAGE = "float[n,3,h,w] x"
SIZES = {"n": 2, "h": 32, "w": 40}


def _silu(name, conv):
    return f"{name}_c = {conv} {name}_s = Sigmoid ({name}_c) {name} = Mul ({name}_c, {name}_s)\n"


def residual():
    body = """
        s = Conv <pads = [3, 3, 3, 3], strides = [2, 2]> (x, stem, b32) sr = Relu (s)
        p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (sr)
        a = Conv (p, w1, b32) ar = Relu (a)
        g = Conv <pads = [1, 1, 1, 1], strides = [2, 2], group = 8> (ar, grouped, b32) gr = Relu (g)
        c = Conv (gr, widen, b64)
        side = Conv <strides = [2, 2]> (p, project, b64)
        sum = Add (c, side) t = Relu (sum)
        d = Conv <pads = [1, 1, 1, 1]> (t, w3, b64) sum2 = Add (t, d) u = Relu (sum2)
        mean = GlobalAveragePool (u) flat = Flatten (mean)
        y = Gemm <transB = 1> (flat, head, b10)"""
    weights = {"stem": (32, 3, 7, 7), "w1": (32, 32, 1, 1), "grouped": (32, 4, 3, 3)}
    weights |= {"widen": (64, 32, 1, 1), "project": (64, 32, 1, 1), "w3": (64, 64, 3, 3)}
    biases = {f"b{n}": (n,) for n in (10, 32, 64)}
    return build(body, IMAGE, "float[n,10] y", 17, **weights, **biases, head=(10, 64))


def mobile():
    """Its 24 and 72 channels are no multiples of 16."""
    body = """
        s = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, stem, b24)
        e = Conv (s, expand, b72) ec = Clip (e, zero, six)
        d = Conv <pads = [1, 1, 1, 1], group = 72> (ec, depthwise, b72) dc = Clip (d, zero, six)
        p = Conv (dc, project, b24) sum = Add (s, p)
        f = Conv <pads = [2, 2, 2, 2], strides = [2, 2], group = 24> (sum, wide, b24)
        k = HardSwish (f)
        y = Conv (k, head)"""
    weights = {"stem": (24, 3, 3, 3), "expand": (72, 24, 1, 1), "depthwise": (72, 1, 3, 3)}
    weights |= {"project": (24, 72, 1, 1), "wide": (24, 1, 5, 5), "head": (5, 24, 1, 1)}
    return build(body, IMAGE, opset=17, **weights, b24=(24,), b72=(72,), zero=0.0, six=6.0)


def detector():
    body = (
        _silu("s", "Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, stem, b16)")
        + _silu("a", "Conv (s, widen, b32)")
        + "left, right = Split <axis = 1> (a)\n"
        + _silu("m", "Conv <pads = [1, 1, 1, 1]> (right, w3, b16)")
        + "sum = Add (right, m) joined = Concat <axis = 1> (left, right, sum)\n"
        + _silu("d", "Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (joined, down, b16)")
        + """p = MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (d)
        pyramid = Concat <axis = 1> (d, p)
        r = Conv (pyramid, narrow, b16) leaky = LeakyRelu <alpha = 0.1> (r)
        up = Resize (leaky, , twice) both = Concat <axis = 1> (up, sum)
        y = Conv (both, narrow, b16)"""
    )
    weights = {"stem": (16, 3, 3, 3), "widen": (32, 16, 1, 1), "w3": (16, 16, 3, 3)}
    weights |= {"down": (16, 48, 3, 3), "narrow": (16, 32, 1, 1), "b16": (16,), "b32": (32,)}
    return build(body, IMAGE, opset=17, **weights, twice=[1.0, 1.0, 2.0, 2.0])


def deep():
    """A change grows from unit to unit, so rounding alone decides its answer."""
    rng, body, weights = np.random.default_rng(0), "u0 = Conv (x, stem)\n", {}
    for n in range(14):
        body += f"""a{n} = Conv <pads = [1, 1, 1, 1]> (u{n}, v{n}, b) r{n} = Relu (a{n})
            c{n} = Conv <pads = [1, 1, 1, 1]> (r{n}, w{n}, b) s{n} = Add (c{n}, u{n})
            u{n + 1} = Clip (s{n}, low, high)\n"""
        for name in (f"v{n}", f"w{n}"):
            values = rng.standard_normal((16, 16, 3, 3), np.float32) / 4
            weights[name] = values - values.mean((1, 2, 3), keepdims=True)
    body += "y = Conv (u14, w0, b)"
    return build(body, IMAGE, opset=17, stem=(16, 3, 1, 1), b=(16,), low=-2.0, high=6.0, **weights)


def mixed(heavy, mobile):
    """Dense 3x3 layers gain from int8, and expansions with their depthwise layers do not."""
    body, weights = "t0 = Conv (x, stem)\n", {"stem": (256 if heavy else 24, 3, 1, 1)}
    for n in range(heavy):
        body += f"heavy{n} = Conv <pads = [1, 1, 1, 1]> (t{n}, w{n}) t{n + 1} = Relu (heavy{n})\n"
        weights[f"w{n}"] = (24 if n == heavy - 1 else 256, 256, 3, 3)
    for n in range(heavy, heavy + mobile):
        body += f"""e{n} = Conv (t{n}, u{n}) a{n} = Relu (e{n})
            d{n} = Conv <pads = [1, 1, 1, 1], group = 144> (a{n}, v{n}) b{n} = Relu (d{n})
            t{n + 1} = Conv (b{n}, w{n})\n"""
        weights |= {f"u{n}": (144, 24, 1, 1), f"v{n}": (144, 1, 3, 3), f"w{n}": (24, 144, 1, 1)}
    return build(body + f"y = Abs (t{heavy + mobile})", "float[n,3,h,w] x", opset=17, **weights)


NETWORKS = {"residual": residual, "mobile": mobile, "detector": detector}

_UNSIGNED = quantization.QuantType.QUInt8
FORMS = {
    "default": {},
    "symmetric": {"per_channel": True, "extra_options": {"ActivationSymmetric": True}},
    "unsigned": {"activation_type": _UNSIGNED, "per_channel": True},
    "operators": {"activation_type": _UNSIGNED, "quant_format": quantization.QuantFormat.QOperator},
    "float_weights": {"extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}},
    "inputs_only": {
        "per_channel": True,
        "op_types_to_quantize": ["Conv"],
        "extra_options": {
            "ActivationSymmetric": True,
            "DedicatedQDQPair": True,
            "OpTypesToExcludeOutputQuantization": ["Conv"],
        },
    },
    "unsigned_weights": {"activation_type": _UNSIGNED, "weight_type": _UNSIGNED},
}


def samples(model, count=4, sizes=SIZES):
    return [feeds(model, sizes, seed) for seed in range(count)]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, model, sizes):
        self._left = iter(samples(model, sizes=sizes))

    def get_next(self):
        return next(self._left, None)


@functools.cache
def quantized(network, form):
    """From ONNX Runtime's quantizer. Do not change the result."""
    return through_quantizer((NETWORKS | {"deep": deep})[network](), form)


def through_quantizer(model, form, sizes=SIZES):
    # The quantizer gives a shared bias or weight one scale, whatever its readers need.
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        for index in range(1, len(node.input) * (node.op_type == "Conv")):
            model.graph.initializer.append(stored[node.input[index]])
            node.input[index] = model.graph.initializer[-1].name = f"{node.output[0]}_{index}"
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        quantization.quantize_static(source, result, _Reader(model, sizes), **FORMS[form])
        return onnx.load(result)


def exact_layer(size, channels, filters, kernel, zero, dtype=np.int8, **attributes):
    """Two quantized convs whose float32 arithmetic is exact, so that ours must equal it."""
    rng, group = np.random.default_rng(0), attributes.get("group", 1)
    spelled = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    body = f"""
        xq = QuantizeLinear (x, step, zero) xd = DequantizeLinear (xq, step, zero)
        w = DequantizeLinear <axis = 0> (wq, w_steps)
        c = Conv <{spelled or "group = 1"}> (xd, w, b)
        cq = QuantizeLinear (c, wide_step, odd_zero) cd = DequantizeLinear (cq, wide_step, odd_zero)
        v = DequantizeLinear (vq, step) y = Conv (cd, v)"""
    unit = [1] * len(size)
    return build(
        body,
        f"float[2,{channels},{','.join(map(str, size))}] x",
        f"float[?,?,{','.join('?' * len(size))}] y",
        wq=rng.integers(-128, 128, (filters, channels // group, *kernel), np.int8),
        vq=np.eye(filters, dtype=np.int8).reshape(filters, filters, *unit),
        w_steps=(2.0 ** rng.integers(-11, -8, filters)).astype(np.float32),
        b=(rng.integers(-64, 64, filters) / 64).astype(np.float32),
        step=1 / 32,
        wide_step=1 / 16,
        zero=np.array(zero, dtype),
        odd_zero=np.array(101 if dtype == np.uint8 else -27, dtype),
    )


def exact_shortcut(summed=False):
    """A residual unit with a projection, also exact. One that can be summed has no pair."""
    rng = np.random.default_rng(0)
    pair = "{0}q = QuantizeLinear ({0}, {1}, {2}) {0}d = DequantizeLinear ({0}q, {1}, {2})\n"
    body = "".join(
        f"{name} = DequantizeLinear ({name}q, unit)\n" for name in ("u", "v", "w", "copy")
    )
    body += pair.format("x", "step", "even")
    body += "a = Conv <strides = [2, 2]> (xd, u)" + pair.format("a", "step", "even")
    body += "c = Conv <pads = [1, 1, 1, 1]> (ad, v)"
    body += "s = Conv <strides = [2, 2]> (xd, w, b)"
    body += "" if summed else pair.format("s", "step", "odd")
    body += f"sum = Add (c, {'s' if summed else 'sd'})"
    body += pair.format("sum", "step", "odd") + "y = Conv (sumd, copy)"
    shapes = {"uq": (48, 32, 1, 1), "vq": (48, 48, 3, 3), "wq": (48, 32, 1, 1)}
    return build(
        body,
        "float[2,32,9,7] x",
        **{name: rng.integers(-2, 3, shape, np.int8) for name, shape in shapes.items()},
        copyq=np.eye(48, dtype=np.int8).reshape(48, 48, 1, 1),
        b=(rng.integers(-64, 64, 48) / 64).astype(np.float32),
        unit=1 / 16,
        step=1 / 32,
        odd=np.array(-27, np.int8),
        even=np.array(10, np.int8),
    )


EXACT_LAYERS = {
    "pointwise": ((5, 7), 32, 16, (1, 1), 3),
    "odd channels": ((5, 7), 21, 10, (3, 3), -128),
    "borders": ((5, 7), 16, 32, (3, 3), 0, np.int8, {"pads": [1, 1, 1, 1]}),
    "uneven borders": (
        (6, 7),
        16,
        16,
        (3, 5),
        77,
        np.uint8,
        {"pads": [0, 2, 1, 1], "strides": [2, 1]},
    ),
    "dilated": ((3, 9), 16, 16, (3, 3), 9, np.int8, {"pads": [2, 3, 2, 1], "dilations": [2, 3]}),
    "one axis": ((19,), 16, 16, (4,), 200, np.uint8, {"pads": [1, 2]}),
    "three axes": ((3, 4, 5), 16, 16, (3, 3, 3), -5, np.int8, {"pads": [1] * 6}),
    "depthwise": ((5, 7), 40, 40, (3, 3), 5, np.int8, {"pads": [1] * 4, "group": 40}),
    "groups of 4": ((5, 7), 40, 40, (5, 5), 5, np.int8, {"pads": [2] * 4, "group": 10}),
    "wide depthwise": ((5, 7), 40, 40, (7, 7), 5, np.int8, {"pads": [3] * 4, "group": 40}),
    "multiplier": ((5, 7), 16, 32, (3, 3), 5, np.int8, {"pads": [1] * 4, "group": 16}),
    "groups of 24": ((5, 7), 96, 96, (3, 3), 5, np.int8, {"pads": [1] * 4, "group": 4}),
}


def exact(name):
    *given, last = EXACT_LAYERS[name]
    return exact_layer(*given, **last) if isinstance(last, dict) else exact_layer(*given, last)
