"""FusedAttention nodes for each of the GPU's kernels, with their float64 results."""

import functools

import ml_dtypes
import numpy as np

from tests.native.harness import Case, run_cases

LOWEST = np.finfo(np.float32).min


def attend(q, k, v, bias=None, mask=None, tokens=None, head_scales=None, *, attributes):
    """The result, and the weighted mean of |v|, which bounds the effect of rounding the weights."""
    heads, size = attributes["heads"], attributes["key_channels"]
    sizes = (size, size, attributes["value_channels"])
    split = []
    for x, start, step, size in zip(
        (q, k, v), attributes["starts"], attributes["steps"], sizes, strict=True
    ):
        x = x.astype(np.float64).reshape(len(x), np.prod(x.shape[1:-1]), x.shape[-1])
        x = x if tokens is None else x[:, tokens].reshape(-1, tokens.shape[1], x.shape[-1])
        split.append(np.stack([x[..., start + h * step :][..., :size] for h in range(heads)], 1))
    with np.errstate(invalid="ignore"):
        if (least := attributes.get("min_norm")) is not None:
            split[:2] = (
                x / np.linalg.norm(x, axis=-1, keepdims=True).clip(least) for x in split[:2]
            )
        scores = split[0] @ split[1].swapaxes(2, 3) * attributes["scale"]
        scores *= 1 if head_scales is None else head_scales[:, None, None]
        for term in (term for term in (bias, mask) if term is not None):
            scores += term[np.arange(len(scores)) % max(len(term), 1)]
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        weights = np.nan_to_num(weights) if attributes.get("zero_nan") else weights
        results = [(weights @ values).swapaxes(1, 2) for values in (split[2], abs(split[2]))]
    if tokens is not None:
        order = np.argsort(tokens.ravel())
        results = [y.reshape(len(q), tokens.size, heads, sizes[2])[:, order] for y in results]
    return [y.reshape(*q.shape[:-1], heads * sizes[2]) for y in results]


def _kernel(dtype, width, is_aligned, is_long):
    if dtype == np.float32 or not is_aligned or width > 160:
        return "attention_general"
    widths = (32, *[48] * is_long, 64, 96, 160) if dtype == np.float16 else (64, 160)
    tile = next(size for size in widths if width <= size)
    return f"attention_{tile}" + "_long" * (is_long and dtype == np.float16)


@functools.cache
def attention_cases(dtype, large=False):
    random = np.random.default_rng(0)

    def normal(*shape, dtype=dtype):
        return random.standard_normal(shape).astype(dtype)

    def case(q, k, v, *rest, heads, size, values=None, starts=(0, 0, 0), steps=None):
        values = values or size
        steps = steps or (size, size, values)
        attributes = {"heads": heads, "key_channels": size, "value_channels": values}
        attributes |= {"starts": starts, "steps": steps, "scale": 2 / size**0.5, "revision": 4}
        counts = (size, values, *starts, *steps, *(x.shape[-1] for x in (q, k, v)))
        kernel = _kernel(dtype, max(size, values), not any(n % 8 for n in counts), large)
        expected = attend(q, k, v, *rest, attributes=attributes)[:1]
        inputs = [q, k, v, *rest]
        return Case(
            "FusedAttention", inputs, attributes, expected, gpu_kernel=kernel if q.size else "empty"
        )

    def apart(batch, queries, keys, heads, size, *rest, values=None):
        lengths = ((queries, size), (keys, size), (keys, values or size))
        operands = (normal(batch, count, heads * width) for count, width in lengths)
        return case(*operands, *rest, heads=heads, size=size, values=values)

    def term(*shape):
        return normal(*shape, dtype=np.float32)

    if large:  # Enough blocks of 128 queries for any GPU.
        x, tokens = normal(10, 500, 240), random.permutation(500).astype(np.int32).reshape(2, 250)
        return (
            apart(24, 200, 131, 8, 24, term(1, 8, 200, 131)),
            apart(24, 250, 70, 8, 64, term(1, 8, 1, 70)),
            case(
                x, x, x, None, None, tokens, heads=10, size=40, starts=(0, 8, 16), steps=(16,) * 3
            ),
        )

    cases = [apart(2, 70, 131, 3, size) for size in (5, 8, 32, 40, 64, 80, 160, 168)]
    cases += [apart(1, queries, keys, 2, 24) for queries, keys in [(1, 1), (17, 64), (64, 65)]]
    cases += [apart(2, 9, 33, 2, 16, values=56), apart(2, 9, 33, 2, 48, values=8)]
    cases += [apart(0, 9, 5, 2, 16, term(0, 1, 9, 5))]
    x = normal(2, 5, 7, 96)
    cases += [
        case(x, x, x, heads=2, size=16, starts=(0, 32, 64)),
        case(x, x, x, heads=3, size=8, values=16, starts=(0, 8, 16), steps=(32, 32, 32)),
        case(x, x[:, :2], x[:, 3:], heads=4, size=16, starts=(8, 0, 16), steps=(16, 0, 0)),
    ]
    for size in (32, 136):
        cases += [
            apart(6, 19, 70, 2, size, term(1, 2, 19, 70), term(3, 1, 19, 70)),
            apart(6, 19, 70, 2, size, None, term(6, 1, 1, 70)),
        ]
    x, tokens = normal(2, 14, 15, 48), random.permutation(210).astype(np.int32).reshape(3, 70)
    for terms in [(None, None), (term(1, 2, 70, 70), term(3, 1, 70, 70))]:
        cases += [case(x, x, x, *terms, tokens, heads=2, size=8, starts=(0, 16, 32))]

    by_head = (None, None, None, np.array([3, -2, 0], np.float32))
    cases += [apart(2, 21, 70, 3, 16, *by_head)]
    for size, least, rest in [
        (32, 0.0, by_head),
        (48, 7.0, ()),
        (136, 1e-12, by_head),
        (6, 2.0, ()),
    ]:
        cases += [apart(2, 21, 70, 3, size, *rest)]
        cases[-1].attributes["min_norm"] = least

    # A first tile that is all masked, a row that is, and rows whose scores are lost in the mask.
    mask = np.zeros((1, 1, 5, 150), np.float32)
    mask[..., 0, :130], mask[..., 1, :], mask[..., 2, :] = -np.inf, -np.inf, LOWEST
    mask[..., 3, 20:] = LOWEST
    cases += [apart(2, 5, 150, 2, size, mask) for size in (16, 16, 6)]
    for guarded in cases[-2:]:
        guarded.attributes["zero_nan"] = 1
    # NaN stays in its own query, head or channel.
    q, k, v = (normal(3, 20, 48) for _ in range(3))
    q[0, 3, 0], k[1, 19, 24], v[2, 0, 47] = np.nan, np.nan, np.nan
    return (*cases, case(q, k, v, heads=2, size=24))


def check_attention(cases, device, offset=0, session=None):
    """Allows one rounding of the weights and one of the result. Returns each case's kernels."""
    kernels = []
    for case, ((y,), launches) in zip(
        cases, run_cases(cases, device, offset, session), strict=True
    ):
        expected, spread = attend(*case.inputs, attributes=case.attributes)
        # A float32 score of up to 16 is off by some 2**-20, and so is its weight.
        rounding = float(ml_dtypes.finfo(case.dtype).eps) / 2 + 2**-17
        error = abs(y.astype(np.float64) - expected)
        np.testing.assert_array_equal(np.isnan(error), np.isnan(expected), err_msg=repr(case))
        assert not (error > rounding * (spread + abs(expected))).any(), (case, np.nanmax(error))
        assert {launch.provider for launch in launches} <= {device}
        kernels.append([launch.kernel for launch in launches])
    return kernels
