"""LayerNorm nodes, for each of the GPU's kernels and each count of lanes in a row."""

import numpy as np

from tests.native.harness import Case
from tests.native.reference import wide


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


def _rows(v, *shape, steps=16):
    """Rows that are symmetric about a mean of their own, so both sums are exact in any order."""
    half = wide(v.grid(*shape[:-1], shape[-1] // 2, steps=steps))
    rows = np.concatenate([half, -half, np.zeros((*shape[:-1], shape[-1] % 2))], axis=-1)
    means = wide(v.grid(*shape[:-1], 1, steps=steps))
    return (v.random.permuted(rows, axis=-1) + means).astype(v.dtype)


def layer_norm_cases(v):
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

    # Enough for two rows in each thread, with a remainder.
    for rows, count in [(20001, 12), (2501, 128), (40001, 1), (20001, 8)]:
        channels = vector * count
        yield _norm(_rows(v, rows, channels), v.vector(channels), v.vector(channels))
