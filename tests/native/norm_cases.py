"""Nodes that normalize, or that make or apply a norm."""

import numpy as np

from tests.native.harness import Case, by_name
from tests.native.named_cases import named
from tests.native.reference import wide
from tests.support.norms import norm_of


def _kernel(x):
    vectors, rest = divmod(x.shape[-1] * x.itemsize, 16)
    if rest or vectors > 256:
        return "layer_norm_general"
    if vectors > 128:
        return "layer_norm_8"
    lanes = next(count for count in (2, 4, 8, 16, 32) if vectors <= 4 * count)
    if vectors <= 4 or 3 * lanes < vectors <= 32:
        return "layer_norm_2"
    return "layer_norm_4" if vectors > 3 * lanes else "layer_norm_3"


def _norm(x, scale, bias=None, epsilon=None, constant=(1, 2)):
    with np.errstate(invalid="ignore"):
        centred = wide(x) - wide(x).mean(-1, keepdims=True)
        variance = (centred**2).mean(-1, keepdims=True)
        expected = centred / np.sqrt(variance + (epsilon or 1e-5)) * wide(scale) + wide(bias, 0)
    inputs = [x, scale] if bias is None else [x, scale, bias]
    return Case("LayerNorm", inputs, {"epsilon": epsilon}, [expected], False, constant, _kernel(x))


def _padded(v, rows, counted, channels):
    """The channels that are not counted are far from the mean, and one is NaN."""
    x = np.concatenate([_rows(v, rows, counted), v.grid(rows, channels - counted) * v.dtype(8)], -1)
    x[0, -1] = np.nan
    scale, bias, real = v.vector(channels), v.vector(channels), wide(x)[:, :counted]
    centred = wide(x) - real.mean(-1, keepdims=True)
    expected = centred / np.sqrt(real.var(-1, keepdims=True) + 1e-5) * wide(scale) + wide(bias)
    vectors, rest = divmod(channels * x.itemsize, 16)
    kernel = "layer_norm_general" if rest or vectors > 96 else "layer_norm_padded"
    attributes = {"counted_channels": counted, "revision": 4}
    return Case("LayerNorm", [x, scale, bias], attributes, [expected], False, (1, 2), kernel)


def _rows(v, *shape, steps=16):
    """Rows that are symmetric about a mean of their own, so both sums are exact in any order."""
    half = wide(v.grid(*shape[:-1], shape[-1] // 2, steps=steps))
    rows = np.concatenate([half, -half, np.zeros((*shape[:-1], shape[-1] % 2))], axis=-1)
    means = wide(v.grid(*shape[:-1], 1, steps=steps))
    return (v.random.permuted(rows, axis=-1) + means).astype(v.dtype)


def layer_norm_cases(v):
    """For each of the GPU's kernels and each count of lanes in a row."""
    vector = 16 // np.dtype(v.dtype).itemsize
    counts = (1, 3, 6, 7, 8, 9, 12, 16, 24, 25, 48, 64, 96, 97, 128, 129, 192, 256, 257)
    for channels in (1, 5, 33, 70, 1001, *(vector * count for count in counts)):
        x, scale, bias = _rows(v, 2, 7, 5, channels), v.vector(channels), v.vector(channels)
        yield _norm(x, scale, bias, 1e-6)
        yield _norm(x[0, :3, 0], scale, None, 0.5, constant=())
    for shape in [(1, 24), (2, 3, 24), (2, 1, 3, 2, 24)]:
        yield _norm(v.normal(*shape), v.vector(24), v.vector(24), constant=(1,))

    for channels in (2, 2 * vector, 16 * vector, 256 * vector, 512 * vector):
        x = _rows(v, 9, channels, steps=2)
        x[1, -1], x[3, 0], x[5] = np.nan, np.inf, 1.5
        # A variance from the mean of the squares would lose most of its digits here.
        x[7] += v.dtype(100)
        yield _norm(x, v.vector(channels), v.vector(channels))

    for counted, channels in [(6, 8), (60, 64), (180, 192), (380, 384), (900, 904), (20, 23)]:
        yield _padded(v, 37, counted, channels)
    yield _padded(v, 40001, 12, 16)

    # Enough for two rows in each thread, with a remainder.
    for rows, count in [(20001, 12), (2501, 128), (40001, 1), (20001, 8)]:
        channels = vector * count
        yield _norm(_rows(v, rows, channels), v.vector(channels), v.vector(channels))


def _statistics(x, group, epsilon=None, start=None, channels=None, **vectors):
    inputs = by_name("NormStatistics", X=x, **vectors)
    x = x if start is None else x[..., start : start + channels]
    attributes = {"group_channels": group, "epsilon": epsilon}
    attributes |= {"input_start": start, "input_channels": channels}
    expected = norm_of(x, group, epsilon or 1e-5, inputs[1:]) if len(x) else np.zeros((0, 2, 8))
    return Case("NormStatistics", inputs, attributes, [expected], constant=(1, 2), normed=x)


def statistics_cases(v):
    for shape, group in [
        ((2, 9, 7, 32), 1),
        ((2, 9, 7, 32), 32),
        ((3, 33, 30), 10),
        ((2, 3, 4, 5, 7), 1),
        ((2, 1, 1, 24), 3),
        ((1, 70, 67, 128), 4),
        ((2, 5, 5, 2560), 80),
        ((67, 3, 16), 2),
        ((1, 20001, 3), 3),
        ((0, 4, 8), 2),
    ]:
        batch, channels = shape[0], shape[-1]
        vectors = {"scale": v.vector(channels), "bias": v.vector(channels)}
        yield _statistics(v.normal(*shape), group, **vectors)
        rows = {"sample_scale": v.grid(1, channels), "sample_shift": v.grid(batch, 1, channels)}
        yield _statistics(v.normal(*shape), group, 0.5, **rows)
    for start in (8, 3):
        scale = v.grid(2, 1, 1, 16)
        yield _statistics(v.normal(2, 9, 7, 40), 4, None, start, 16, sample_scale=scale)

    # The mean of the squares would lose most digits of these variances, or all of them.
    mean = 3000 if v.dtype == np.float32 else 100
    for shape, group in [((2, 61, 67, 16), 1), ((2, 61, 67, 16), 8), ((1, 30001, 6), 2)]:
        x = v.normal(*shape) + v.dtype(mean)
        x[0, 0, ..., :2] -= v.dtype(50)  # The first pixels are no guide to the mean.
        yield _statistics(x, group)
    x = v.normal(3, 9, 7, 16)
    x[0, 2, 3, 5], x[1, 0, 0, 0], x[1, 8, 6, 15], x[2, ..., 4:8] = np.nan, np.inf, -np.inf, 1.5
    yield _statistics(x, 4)


def conv_norm_cases(v):
    def norm(batch, channels):
        return v.grid(batch, 2, channels, steps=4, dtype=np.float32)

    def layer(batch=2, channels=16, filters=24):
        """Its result is exact in every type, so no rounding can tip the statistics."""
        x, w = v.grid(batch, 9, 7, channels, steps=2), v.grid(filters, 3, 3, channels, steps=2)
        return {"X": x, "W": w * (v.random.random(w.shape) < 0.2).astype(v.dtype)}

    window, relu = {"pads": [1] * 4}, {"input_activation": "Relu"}
    for op in ("FusedConv", "FusedConvTranspose"):
        yield named(op, **layer(), input_norm=norm(2, 16), **window, **relu)
        yield named(op, **layer(), **window, norm_group_channels=3, norm_epsilon=0.25)
        yield named(op, **layer(0), input_norm=norm(0, 16), norm_group_channels=1)
    vectors = {"norm_scale": v.vector(24), "norm_bias": v.vector(24)}
    vectors |= {"norm_sample_scale": v.grid(2, 1, 1, 24), "norm_sample_shift": v.grid(1, 24)}
    made = {"norm_group_channels": 4, **vectors, **window}
    yield named(**layer(), input_norm=norm(2, 16), input_gate=v.grid(2, 1, 1, 16, steps=1), **made)
    yield named(**layer(), Z=v.grid(2, 9, 7, 24, steps=2), activation2="Relu", **made)
    yield named(**layer(1), Z=v.grid(2, 1, 1, 24, steps=2), **made)
    side = {"shortcut": v.grid(2, 9, 7, 8, steps=2), "shortcut_W": v.grid(24, 1, 1, 8, steps=2)}
    yield named(**layer(), **side, input_norm=norm(2, 16), **made)
    places = {"output_start": 8, "output_channels": 40, "destination": v.grid(2, 9, 7, 40)}
    wider = layer() | {"X": v.grid(2, 9, 7, 32, steps=2), "input_start": 8}
    yield named(**wider, input_norm=norm(2, 16), **places, **made)
    yield named(**layer(filters=104), kept_filters=96, shuffle=[2, 2], **made)
    yield named(**layer(filters=48), shuffle=[1, 2], **made)

    for shape in [(2, 24), (2, 5, 6), (3, 9, 7, 24), (2, 3, 4, 5, 5), (0, 3, 8)]:
        given = {"X": v.grid(*shape), "input_norm": norm(shape[0], shape[-1])}
        yield named("Pointwise", **given, activation="Relu", Z=v.grid(*shape))
        gate = v.grid(shape[0], *[1] * (len(shape) - 2), shape[-1], steps=2)
        yield named("Pointwise", **given, input_gate=gate, W=v.vector(shape[-1]))
    yield named("Pointwise", X=v.grid(1, 1, 4, 1), input_norm=norm(1, 1), Z=v.grid(2, 3, 4, 8))
    ranged = {"input_start": 8, "input_channels": 16}
    yield named("Pointwise", X=v.grid(2, 3, 4, 32), input_norm=norm(2, 16), **ranged)
