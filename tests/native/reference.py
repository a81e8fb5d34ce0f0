"""What docs/ops.md says, in NumPy and in standard ONNX ops run without the library."""

import math

import numpy as np
from onnx import TensorProto, helper

from tests.native.harness import onnx_type, open_session


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


_erf = np.vectorize(math.erf, otypes=[np.float64])

# Each activation, with sample parameters.
ACTIVATIONS = {
    "Identity": (lambda x: x, None),
    "Relu": (lambda x: np.maximum(x, 0), None),
    "LeakyRelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), [0.25]),
    "PRelu": (lambda x, slope: np.where(x < 0, slope * x, x), None),
    "Clip": (lambda x, low, high: np.minimum(np.maximum(x, low), high), [-0.5, 1.5]),
    "Sigmoid": (_sigmoid, None),
    "Tanh": (np.tanh, None),
    "HardSigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), [0.25, 0.375]),
    "HardSwish": (lambda x: x * np.clip(x / 6 + 0.5, 0, 1), None),
    "GatedHardSigmoid": (lambda x, alpha, beta: x * np.clip(alpha * x + beta, 0, 1), [0.25, 0.375]),
    "Silu": (lambda x: x * _sigmoid(x), None),
    "Gelu": (lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))), None),
    "GeluTanh": (
        lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        None,
    ),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(0, x)), None),
    "Elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), [0.75]),
}


def wide(values, absent=None):
    return absent if values is None else values.astype(np.float64)


def activate(x, attributes, key, slope=None):
    name = attributes.get(key, "Identity")
    parameters = [wide(slope)] if name == "PRelu" else attributes.get(f"{key}_params") or []
    with np.errstate(all="ignore"):
        return ACTIVATIONS[name][0](x, *parameters)


def epilogue(x, inputs, attributes):
    """Applies inputs 2 to 7 of a node."""
    bias, z, scale, shift, slope, slope2 = [*inputs, *[None] * 8][2:8]
    x = activate(x + wide(bias, 0), attributes, "activation", slope)
    if z is not None:
        x = x * wide(z) if attributes.get("residual") == "Mul" else x + wide(z)
    return activate(x, attributes, "activation2", slope2) * wide(scale, 1) + wide(shift, 0)


def channels_first(x):
    return np.ascontiguousarray(np.moveaxis(x, -1, 1), np.float32)


def standard(op, *inputs, **attributes):
    """A standard op on channels-first inputs. The result is channels-last."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], **attributes)],
        op,
        [helper.make_tensor_value_info(n, onnx_type(x.dtype), None) for n, x in feeds.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    return np.moveaxis(open_session(model, library=False).run(None, feeds)[0], 1, -1)


def convolve(op, inputs, attributes):
    """A FusedConv, FusedConvTranspose or FusedGemm, up to its bias."""
    x, w, *_, scale, shift, gate = [*inputs, *[None] * 11][:11]
    if op == "FusedGemm":
        return wide(x) @ wide(w).T
    if attributes.get("input_layout") == "channels_first":
        x = np.moveaxis(x, 1, -1)
    x = wide(x.astype(w.dtype)) * wide(scale, 1) + wide(shift, 0)
    x = (activate(x, attributes, "input_activation") * wide(gate, 1)).astype(w.dtype)
    keys = ("strides", "dilations", "pads", "group", "auto_pad", "output_padding")
    geometry = {key: attributes[key] for key in keys if key in attributes}
    if op == "FusedConv":
        return wide(standard("Conv", channels_first(x), channels_first(w), **geometry))
    # ConvTranspose takes [C, K / group, kernel...].
    by_group = np.split(channels_first(w), attributes.get("group", 1))
    w = np.ascontiguousarray(np.concatenate([part.swapaxes(0, 1) for part in by_group]))
    return wide(standard("ConvTranspose", channels_first(x), w, **geometry))
