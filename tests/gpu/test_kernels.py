"""Every convolution kernel that accepts a problem, against a float64 reference."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.conv_cases import (
    ACTIVATIONS,
    AWKWARD,
    TYPES,
    Case,
    make_operands,
    random_case,
    reference,
)
from tests.gpu.device_memory import Buffer

pytestmark = pytest.mark.gpu

GUARD_BYTES = 256
FLOAT32_ERROR = 2e-5  # of sums near 1 in float32, through two activations and a scale


def upload(case, operands):
    buffers = []
    for name, values in operands.items():
        if values is None:
            buffers.append(None)
            continue
        narrow = name in ("w", "z", "input_gate") or (name == "x" and not case.float_input)
        array = values.astype(TYPES[case.type] if narrow else np.float32)
        if name == "x" and case.channels_first:
            array = np.moveaxis(array, -1, 1)
        buffers.append(Buffer.holding(array, 0 if case.aligned else array.itemsize))
    return buffers


def outputs(case, operands):
    """Yields each kernel's name and output, which starts out poisoned and has a guard after it."""
    dtype = np.dtype(TYPES[case.type])
    size = math.prod(case.output_shape) * dtype.itemsize
    output = Buffer(size + GUARD_BYTES, 0 if case.aligned else dtype.itemsize)
    buffers = [*upload(case, operands), output]
    for kernel in native.kernels(case.text):
        output.poison()
        native.launch(case.text, kernel.name, [b and b.address for b in buffers])
        guard = output.read(np.uint8, GUARD_BYTES, at=size)
        assert (guard == 0xFF).all(), f"{kernel.name} wrote past the output"
        yield kernel.name, output.read(dtype, case.output_shape)


def wrong_elements(actual, expected, error=FLOAT32_ERROR):
    rounding = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    actual = actual.astype(np.float64)
    with np.errstate(invalid="ignore"):
        close = abs(actual - expected) <= (rounding + error) * abs(expected) + error
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.argwhere(~np.where(np.isfinite(expected), close, same))


def check(case, operands=None):
    operands = operands or make_operands(case)
    expected = reference(case, operands)
    faults, accepted = [], None
    for name, actual in outputs(case, operands):
        if actual.tobytes() == accepted:  # sums are exact, so most kernels agree to the bit
            continue
        wrong = wrong_elements(actual, expected)
        if len(wrong) == 0:
            accepted = actual.tobytes()
        else:
            at = tuple(wrong[0].tolist())
            faults.append(f"{name}: {len(wrong)} wrong; at {at}, {actual[at]} for {expected[at]}")
    assert not faults, "\n".join([case.text, *faults])


@pytest.mark.parametrize("element_type", TYPES)
@pytest.mark.parametrize("index", range(len(AWKWARD)))
def test_awkward_shapes(index, element_type):
    check(AWKWARD[index].but(type=element_type))


@pytest.mark.parametrize("seed", range(200))
def test_random_geometry_and_epilogue(seed):
    check(random_case(seed))


@pytest.mark.parametrize("element_type", ["f16", "tf32", "f32"])
@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((1, 2, 5, 5), (1, 2, 3, 3)),
        ((2, 3, 9, 9), (1, 3, 3, 3)),
        ((32, 8, 8, 8), (32, 8, 2, 2)),
        ((32, 2, 4), (17, 2, 2)),
        ((32, 15, 6), (17, 15, 2)),
        ((64, 64, 64), (128, 64, 7)),
        ((1, 2, 5, 5, 5), (1, 2, 3, 3, 3)),
        ((2, 3, 9, 9, 9), (1, 3, 3, 3, 3)),
    ],
)
def test_grid_of_strides_pads_and_dilations(x, w, element_type):
    for stride, pad, dilation in itertools.product((1, 2), (0, 1), (1, 2)):
        check(Case(x[0], x[2:], x[1], w[0], w[2:], stride, pad, None, dilation, type=element_type))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "case",
    [
        Case(1, (9, 10), 24, 24, 3, pad=1),
        Case(1, (9, 10), 24, 24, 3, pad=1, groups=24),
        Case(1, (9, 10), 24, 24, 3, pad=1, groups=6),
        Case(1, (9, 10), 32, 32, 3, pad=1, groups=2),
        Case(1, (9, 10), 3, 24, 3, 2, 1, channels_first=True),
    ],
    ids=["dense", "depthwise", "groups_of_4", "groups_of_16", "stem"],
)
def test_nan_and_infinity_reach_only_the_outputs_that_read_them(case, activation):
    case = case.but(activation=activation)
    operands = make_operands(case)
    for y, x, channel, value in [(1, 1, 0, np.nan), (7, 2, 1, np.inf), (4, 8, -1, -np.inf)]:
        operands["x"][0, 0, y, x, channel] = value
    check(case, operands)


@pytest.mark.parametrize(("element_type", "bound"), [("f32", 1e-6), ("tf32", 4e-4)])
@pytest.mark.parametrize("channels", [3, 64])
def test_float32_keeps_the_precision_asked_for(channels, element_type, bound):
    """Rounding both operands to TF32's 11 bits costs 2.9e-4; truncating them would cost 7.7e-4."""
    case = Case(2, (9, 10), channels, 32, 3, pad=1, type=element_type, bias=False)
    operands, rng = make_operands(case), np.random.default_rng(0)
    for name in "xw":
        operands[name] = rng.standard_normal(operands[name].shape, np.float32).astype(np.float64)
    expected = reference(case, operands)
    for name, actual in outputs(case, operands):
        assert np.linalg.norm(actual - expected) < bound * np.linalg.norm(expected), name


@pytest.mark.parametrize("batch", [1100, 2100], ids=["past_2_gib", "past_2_to_the_31"])
@pytest.mark.parametrize(
    "sample",
    [
        Case(1, (128, 128), 64, 64, 3, pad=1, activation="Relu"),
        Case(1, (128, 128), 64, 64),
        Case(1, (128, 128), 64, 64, 3, pad=1, groups=64),
        Case(1, (128, 128), 3, 64, 3, pad=1),
    ],
    ids=["3x3", "1x1", "depthwise", "stem"],
)
def test_the_far_end_of_a_huge_tensor(sample, batch):
    case, operands = sample.but(batch=batch), make_operands(sample)
    expected = reference(sample, operands)
    x, y = Buffer(batch * operands["x"].size * 2), Buffer(batch * expected.size * 2)
    x.poison()
    x.write(operands["x"].astype(np.float16), at=x.size // batch * (batch - 1))
    buffers = [x, *upload(sample, operands)[1:], y]
    best_of_each_family = {}
    for kernel in native.kernels(case.text):
        best_of_each_family.setdefault(kernel.name.partition("_f16")[0], kernel.name)
    del best_of_each_family["direct"]
    assert best_of_each_family
    for name in best_of_each_family.values():
        y.poison()
        native.launch(case.text, name, [b and b.address for b in buffers])
        actual = y.read(np.float16, sample.output_shape, at=y.size // batch * (batch - 1))
        assert len(wrong_elements(actual, expected)) == 0, name
