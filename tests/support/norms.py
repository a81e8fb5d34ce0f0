"""A norm in float64, and how close a float32 one must come to it."""

import numpy as np


def norm_of(x, group_channels, epsilon=1e-5, vectors=()):
    """[N, 2, C] for a channels-last x. `vectors` are NormStatistics' inputs after X."""
    batch, channels = len(x), x.shape[-1]
    scale, bias, sample_scale, sample_shift = (
        absent if given is None else given.astype(np.float64).reshape(-1, channels)
        for given, absent in zip([*vectors, *[None] * 4], (1, 0, 1, 0), strict=False)
    )
    groups = x.astype(np.float64).reshape(batch, -1, channels // group_channels, group_channels)
    with np.errstate(all="ignore"):
        mean, variance = (f(groups, (1, 3)).repeat(group_channels, 1) for f in (np.mean, np.var))
        scale = scale / np.sqrt(variance + epsilon)
        return np.stack(
            [scale * sample_scale, (bias - mean * scale) * sample_scale + sample_shift], 1
        )


def apply_norm(norm, x):
    scale, shift = (row.reshape(len(x), *[1] * (x.ndim - 2), -1) for row in norm.swapaxes(0, 1))
    with np.errstate(all="ignore"):
        return x.astype(np.float64) * scale + shift


def is_same_norm(actual, expected, x):
    """Judges a norm by what it makes of x.

    Beside the error of float32 sums, it allows a few roundings of the scale and the shift, which
    nearly cancel where the mean is large.
    """
    # The error is linear in x, so each channel's extremes and a spread of its values show it.
    x = x.reshape(len(x), -1, x.shape[-1]).astype(np.float32)
    extremes = x.min(1, keepdims=True), x.max(1, keepdims=True)
    x = np.concatenate([*extremes, x[:, :: 1 + x.shape[1] // 64]], 1)
    ours, right = apply_norm(actual, x), apply_norm(expected, x)
    allowed = 2e-5 * (1 + abs(right)) + 2.0**-22 * apply_norm(abs(expected), abs(x))
    with np.errstate(invalid="ignore"):
        return bool(np.where(np.isnan(right), np.isnan(ours), abs(ours - right) <= allowed).all())
