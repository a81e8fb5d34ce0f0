"""Pointwise nodes with a gate, and the ops without weights on channel ranges. All are exact."""

import itertools
from dataclasses import replace

import numpy as np

from tests.native import reference
from tests.native.harness import Case
from tests.native.reference import channels_first, standard, wide


def _pointwise_kernel(x, z, *offsets):
    whole = all(n * x.itemsize % 16 == 0 for n in (x.shape[-1], *offsets))
    spreads = z is not None and z.shape[-1] != x.shape[-1]
    return "pointwise_gated" if whole and not spreads else "pointwise_gated_scalar"


def gate_cases(v):
    def gated(shape, z_shape):
        x, z = v.grid(*shape), z_shape and v.grid(*z_shape)
        gate = v.grid(shape[0], *[1] * (len(shape) - 2), shape[-1], steps=4)
        inputs = [x, v.vector(shape[-1]), v.vector(shape[-1]), z, *[None] * 6, gate]
        attributes = {"activation2": "Relu"}
        expected = reference.epilogue(wide(x) * wide(gate) * wide(inputs[1]), inputs, attributes)
        return Case("Pointwise", inputs, attributes, [expected], True, (), _pointwise_kernel(x, z))

    for channels in (24, 6, 5):
        full = (3, 3, 5, channels)
        yield gated(full, None)
        for shape in itertools.product(*((1, size) for size in full)):
            yield gated(full, shape)
            yield gated(shape, full)
    for shape in [(1, 8), (3, 8), (2, 7, 16), (2, 3, 4, 5, 8), (3, 57, 55, 128)]:
        yield gated(shape, shape)


def _within(values, start, gap):
    """The values as a range of a tensor whose other channels must not be read."""
    others = [(0, 0)] * (values.ndim - 1)
    return np.pad(values, [*others, (start, gap - start)], constant_values=np.nan)


def _ranged(v, op, inputs, attributes, result, source, target, kernel):
    """`source` and `target` are a start and a gap, or None for a whole tensor.

    The destination is a graph input here, so a node that has one copies it first.
    """
    inputs, attributes = list(inputs), dict(attributes)
    if source:
        attributes |= {"input_start": source[0], "input_channels": inputs[0].shape[-1]}
        inputs[0] = _within(inputs[0], *source)
    if not target:
        return Case(op, inputs, attributes, [result], True, gpu_kernel=kernel)
    (start, gap), channels = target, result.shape[-1]
    destination = v.grid(*result.shape[:-1], channels + gap)
    expected = wide(destination)
    expected[..., start : start + channels] = result
    attributes |= {"output_start": start, "output_channels": channels + gap}
    return Case(op, [*inputs, destination], attributes, [expected], True, (), kernel, launches=2)


def unweighted_range_cases(v):
    # In turn, each start and each gap is the only thing that rules out 16-byte accesses.
    ranges = [None, (8, 16), (2, 8), (0, 3)]
    x, gate = v.grid(2, 5, 4, 16), v.grid(2, 1, 1, 16, steps=4)
    operands = [(x, v.grid(*x.shape), None), (x, v.grid(*x.shape), gate)]
    operands += [(x, v.grid(1, 5, 1, 16), gate), (x[:, :1], v.grid(*x.shape), None)]
    placings = list(itertools.product(operands, ranges, ranges, ranges))
    # Enough for several pixels per thread, with a remainder.
    large = v.grid(3, 57, 55, 128)
    placings.append(((large, large[::-1], None), (8, 16), (0, 8), (16, 24)))
    for (first, z, factor), source, residual, target in placings:
        inputs = [first, None, v.vector(first.shape[-1]), z, *[None] * 6, factor]
        attributes = {"activation": "Relu", "residual_start": residual and residual[0]}
        result = reference.epilogue(wide(first) * wide(factor, 1), inputs, attributes)
        inputs[3] = _within(z, *residual) if residual else z
        offsets = (*(source or ()), *(residual or ()), *(target or ()))
        kernel = "pointwise" if factor is None else _pointwise_kernel(first, z, *offsets)
        yield _ranged(v, "Pointwise", inputs, attributes, result, source, target, kernel)

    windows = [("max", 2, "pool_2x2"), ("max", 3, "pool_3x3"), ("max", 5, None)]
    windows += [("average", 2, "pool_2x2"), ("average", 4, "pool_general")]
    for (mode, size, kernel), source, target in itertools.product(windows, ranges, ranges):
        window = {"kernel_shape": [size, size], "strides": [2, 1], "pads": [1] * 4}
        window |= {"count_include_pad": 1} if mode == "average" else {}
        result = standard(f"{mode.title()}Pool", channels_first(x), **window)
        yield _ranged(v, "Pool", [x], {"mode": mode, **window}, result, source, target, kernel)

    for source, target in itertools.product(ranges[1:], repeat=2):
        yield _ranged(v, "ChannelInsert", [x], {}, wide(x), source, target, "channel_copy")


def resampling_cases(v):
    """A pool with a prologue, and a resize with ranges and a sum."""
    ranges = [None, (8, 16), (2, 8)]
    x = v.grid(2, 5, 6, 16, steps=4)
    scale, shift = v.vector(16), v.vector(16)
    prepared = wide(np.maximum(wide(x) * scale + shift, 0).astype(x.dtype))
    for pad, source, target in itertools.product((0, 1), ranges, ranges):
        window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [pad] * 4}
        window["count_include_pad"] = 1
        result = standard("AveragePool", channels_first(prepared), **window)
        attributes = {"mode": "average", "input_activation": "Relu", **window}
        is_one = not pad and ranges[2] not in (source, target)
        case = _ranged(v, "Pool", [x], attributes, result, source, target, None)
        inputs = [*[*case.inputs, None][:2], scale, shift]
        kernel = "pool_2x2_prepared" if is_one else "pool_2x2"
        yield replace(case, inputs=inputs, gpu_kernel=kernel, launches=None)

    forms = [("nearest", x, [2, 2]), ("nearest", x, [4, 1]), ("linear", x, [2, 2])]
    forms += [("linear", x[:, :2, None], [2, 2, 2]), ("nearest", x[:, 0], [3])]
    placings = list(itertools.product(forms, [False, *ranges, "broadcast"], ranges, ranges))
    # Enough for strips of several rows.
    placings.append((("nearest", v.grid(4, 29, 27, 128), [4, 4]), (0, 8), (8, 16), (16, 24)))
    for (mode, small, scales), residual, source, target in placings:
        factors = np.array([1, 1, *scales], np.float32)
        result = standard("Resize", channels_first(small), None, factors, mode=mode)
        attributes, z = {"mode": mode, "scales": list(map(float, scales))}, None
        if residual is not False:
            z = v.grid(*result.shape, steps=4)[: 1 if residual == "broadcast" else None]
            result, attributes["activation"] = np.maximum(result + wide(z), 0), "Relu"
        if isinstance(residual, tuple):
            z, attributes["residual_start"] = _within(z, *residual), residual[0]
        case = _ranged(v, "SpatialResize", [small, None], attributes, result, source, target, None)
        is_one = residual != "broadcast" and ranges[2] not in (residual, source, target)
        if is_one or z is None or mode == "nearest":  # Two roundings would not be exact.
            yield replace(case, inputs=[*[*case.inputs, None][:3], z], launches=None)
