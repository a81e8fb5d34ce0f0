"""A convolution or a Pointwise from its inputs and attributes by name, with its float64 result."""

import math

import numpy as np

from onnxfuse.ops.schema import NORM_INPUTS, SPECS
from tests.native import reference
from tests.native.harness import Case, by_name
from tests.native.reference import wide
from tests.support.norms import apply_norm, norm_of


def named(op="FusedConv", exact=True, **given):
    inputs = {name: given[name] for name in given if name in SPECS[op].inputs}
    attributes = {name: given[name] for name in given if name not in inputs}
    case = Case(op, by_name(op, **inputs), attributes, exact=exact, launches=None)
    case.constant = (1, 2)
    y = _stored(_epilogue(_product(op, given), given), given)
    if group := given.get("norm_group_channels"):
        case.normed = y.astype(case.dtype)
        vectors = [given.get(f"norm_{name}") for name in NORM_INPUTS]
        epsilon, empty = given.get("norm_epsilon", 1e-5), np.zeros((0, 2, y.shape[-1]))
        case.expected = [norm_of(case.normed, group, epsilon, vectors) if len(y) else empty]
    if "destination" in given:
        start, whole = given["output_start"], wide(given["destination"])
        whole[..., start : start + y.shape[-1]] = y
        y = whole
    case.expected.insert(0, np.moveaxis(y, -1, 1) if "output_layout" in given else y)
    return case


def _activate(x, given, key):
    slope, frequency = (given.get(key.replace("activation", n)) for n in ("slope", "frequency"))
    if given.get(key) != "Snake":
        return reference.activate(x, given, key, slope)
    with np.errstate(invalid="ignore"):
        return x + wide(slope) * np.sin(wide(frequency) * x) ** 2


def _product(op, given):
    x, w = wide(given["X"]), given.get("W")
    if (start := given.get("input_start")) is not None:
        x = x[..., start : start + (given.get("input_channels") or w.shape[-1])]
    if "input_norm" in given and len(x):
        x = apply_norm(given["input_norm"], x)
    x = _activate(x, given, "input_activation") * wide(given.get("input_gate"), 1)
    if op == "Pointwise":
        return x * wide(w, 1)
    if op == "FusedGemm":
        return x @ wide(w).T
    geometry = {
        key: given[key] for key in ("strides", "dilations", "pads", "group") if key in given
    }
    if "pad_mode" in given:
        pads = np.reshape(given["pads"], (2, -1))
        margins = pads if op == "FusedConv" else np.full_like(pads, 8)  # which no tap here passes
        x = np.pad(x, [(0, 0), *margins.T, (0, 0)], given["pad_mode"])
        pads = pads + margins * (-1 if op == "FusedConv" else np.array(given["strides"]))
        geometry["pads"] = pads.ravel().tolist()
    return reference.convolve(op, [x, w], geometry)


def _epilogue(y, given):
    y = _activate(y + wide(given.get("B"), 0), given, "activation")
    if "shortcut" in given:
        y = y + wide(given["shortcut"]) @ wide(given["shortcut_W"]).reshape(y.shape[-1], -1).T
    if "Z" in given:
        z = wide(given["Z"])
        if (start := given.get("residual_start")) is not None:
            z = z[..., start : start + y.shape[-1]]
        z = _activate(z, given, "residual_activation")
        y = y * z if given.get("residual") == "Mul" else y + z
    y = _activate(y, given, "activation2")
    return y * wide(given.get("scale"), 1) + wide(given.get("shift"), 0)


def _stored(y, given):
    y = y[..., : given.get("kept_filters")]
    factors = given.get("shuffle", [1] * (y.ndim - 2))
    channels = y.shape[-1] // math.prod(factors)
    result = np.empty((len(y), *np.multiply(y.shape[1:-1], factors).astype(int), channels))
    for index, phase in enumerate(np.ndindex(*factors)):
        places = (slice(start, None, step) for start, step in zip(phase, factors, strict=True))
        result[:, *places] = y[..., index * channels : (index + 1) * channels]
    return result
