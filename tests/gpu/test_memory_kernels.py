"""The memory-bound kernels at the sizes where they change how they share out their work."""

import numpy as np
import pytest

from tests.gpu.test_kernels import check
from tests.native.harness import Case, by_name, check_cases, run_cases
from tests.native.named_cases import named
from tests.support import conv_cases
from tests.support.norms import norm_of

pytestmark = pytest.mark.gpu

WHOLE, PARTS = "norm_statistics", "norm_statistics_parts"


@pytest.fixture(params=[np.float16, np.float32])
def dtype(request):
    return request.param


def eighths(dtype, *shape):
    return (np.random.default_rng(shape).integers(-16, 17, shape, np.int8) / 8).astype(dtype)


def statistics(x, group):
    batch, channels = len(x), x.shape[-1]
    inputs = by_name(
        "NormStatistics",
        X=x,
        scale=eighths(np.float32, channels),
        bias=eighths(np.float32, channels)[::-1].copy(),
        sample_scale=eighths(x.dtype, batch, channels),
        sample_shift=eighths(x.dtype, 1, channels),
    )
    expected = norm_of(x, group, 1e-5, inputs[1:])
    return Case("NormStatistics", inputs, {"group_channels": group}, [expected], normed=x)


def drifting(dtype, *shape):
    """Each channel and each stretch of pixels has its own mean, so a part that is lost shows."""
    drift = np.linspace(0, 8, shape[1])[:, None] + np.arange(shape[2]) % 7
    return (eighths(np.float32, *shape) + drift).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "group", "kernel"),
    [
        ((1, 1000, 512), 16, WHOLE),  # wide blocks
        ((2, 250, 360), 10, WHOLE),  # slabs of no power of two
        ((300, 9, 328), 1, WHOLE),  # slabs that grow, the last one cut short
        ((3, 7, 768), 256, WHOLE),  # the widest group of one launch
        ((600, 2500, 2), 1, WHOLE),  # many rounds
        ((3, 1, 528), 264, PARTS),  # a group in several slabs, and one part
        ((2, 5003, 320), 10, PARTS),  # slabs that cut through groups
        ((1, 102001, 64), 1, PARTS),  # several rounds, and many parts
        ((2, 9001, 150), 3, PARTS),  # pairs of channels
        ((1, 6007, 301), 43, PARTS),  # single channels
        ((2, 5500, 771), 771, PARTS),  # a group's entries are joined in runs
        ((40, 2, 2112), 2112, PARTS),  # more channels in a group than threads in a team
    ],
    ids=str,
)
def test_statistics(shape, group, kernel, dtype):
    ((launch,),) = check_cases([statistics(drifting(dtype, *shape), group)], "cuda")
    assert launch.kernel == kernel


def test_statistics_do_not_depend_on_the_direction_of_the_walk():
    x = np.random.default_rng(0).normal(5, size=(2, 30001, 64)).astype(np.float16)
    # Each launch goes against the one before it.
    results = run_cases([statistics(x, 4)] * 3, "cuda")
    assert len({norm.tobytes() for (norm,), _ in results}) == 1


def test_a_nan_in_one_part_reaches_only_its_group():
    x = drifting(np.float16, 2, 30001, 64)
    x[0, -1, 5], x[1, 0, 63], x[1, 17000, 0] = np.nan, np.inf, -np.inf
    ((launch,),) = check_cases([statistics(x, 4)], "cuda")
    assert launch.kernel == PARTS


@pytest.mark.parametrize("shape", [(3, 131, 67, 72), (700, 3, 1000), (2500, 1000)], ids=str)
def test_pointwise_on_several_pixels_a_thread(shape, dtype):
    batch, channels = shape[0], shape[-1]
    x, z = eighths(dtype, *shape), eighths(dtype, *shape)[::-1].copy()
    norm, vector = eighths(np.float32, batch, 2, channels), eighths(np.float32, channels)
    gate = eighths(dtype, batch, *[1] * (len(shape) - 2), channels)
    snake = {"activation": "Snake", "slope": vector / 4, "frequency": vector[::-1].copy()}
    unit = {"activation": "Tanh", "residual": "Mul", "residual_activation": "Sigmoid"}
    cases = [
        named("Pointwise", X=x, input_norm=norm, activation="Relu", Z=z),
        named("Pointwise", X=x, input_norm=norm, input_gate=gate, W=vector),
        named("Pointwise", exact=False, X=x, **snake),
        named("Pointwise", exact=False, X=x, Z=z, **unit),
    ]
    kernels = [launch.kernel for (launch,) in check_cases(cases, "cuda")]
    assert kernels == ["pointwise", "pointwise_gated", "pointwise", "pointwise"]


def resized(x, scales, mode):
    """With half-pixel coordinates. Powers of two keep every weight exact."""
    for axis, scale in enumerate(scales, 1):
        last = x.shape[axis] - 1
        at = np.clip((np.arange(int(x.shape[axis] * scale)) + 0.5) / scale - 0.5, 0, last)
        low = (np.ceil(at - 0.5) if mode == "nearest" else at).astype(int)
        part = ((at - low) * (mode == "linear")).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = x.take(low, axis) * (1 - part) + x.take(np.minimum(low + 1, last), axis) * part
    return x


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((1, 35, 33, 384), [2, 8]),
        ((2, 29, 32, 21), [8, 8]),  # vectors that cross pixels
        ((5, 83, 67, 21), [4, 1]),  # rows that are no whole vectors
        ((43, 37, 40, 1), [8, 4]),  # planes
        ((1, 605, 23, 512), [0.25, 2]),  # rows that share nothing
        ((1, 13, 21, 23, 40), [2, 4, 2]),
        ((3, 13, 21, 24, 5), [4, 4, 2]),
    ],
    ids=str,
)
def test_resize_in_strips_of_rows(shape, scales, mode):
    x = eighths(np.float16, *shape)
    attributes = {"mode": mode, "scales": [float(scale) for scale in scales]}
    expected = resized(x, scales, mode)
    ((launch,),) = check_cases([Case("SpatialResize", [x], attributes, [expected], True)], "cuda")
    kind = mode if mode == "nearest" else "bilinear" if len(scales) == 2 else "trilinear"
    assert launch.kernel == f"resize_{kind}"


NORMED = {"input_norm": True, "input_activation": "Relu"}
PLANAR = {"channels_first": True, "float_input": True}


@pytest.mark.parametrize(
    "case",
    [
        conv_cases.Case(3, (83, 90), 64, 8, pad=2, pad_mode="reflect", input_gate=True, **NORMED),
        conv_cases.Case(2, (19, 20, 21), 64, 8, pad=1, pad_mode="edge", input_gap=8, **NORMED),
        conv_cases.Case(2, (13, 17), 72, 8, pad=2, pad_mode="reflect", **PLANAR, **NORMED),
        conv_cases.Case(2, (13, 17), 75, 8, pad=2, pad_mode="reflect", **PLANAR, **NORMED),
        conv_cases.Case(3, (45, 47), 8, 256, shuffle=2, output_gap=8),
        conv_cases.Case(2, (45, 47), 8, 152, dropped=2, channels_first_output=True),
        conv_cases.Case(2, (45, 47), 8, 152, dropped=1, float_output=True),
    ],
    ids=str,
)
def test_passes_around_a_convolution(case):
    check(case)
