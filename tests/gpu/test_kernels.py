"""Every convolution kernel that accepts a problem, against a float64 reference."""

import functools
import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.gpu.device_memory import Buffer
from tests.support.conv_cases import (
    ACTIVATIONS,
    INPUT_ACTIVATIONS,
    LAUNCH_NAMES,
    TYPES,
    Case,
    make_operands,
    reference,
    reference_gate,
    reference_norm,
    rounded,
)
from tests.support.conv_shapes import AWKWARD, BLOCKS, STEM, random_case
from tests.support.families import skip_bf16_on_turing
from tests.support.norms import is_same_norm

pytestmark = pytest.mark.gpu

GUARD_BYTES = 256
OPERANDS = [LAUNCH_NAMES.get(name, name) for name in make_operands(Case(1, (1,), 1, 1))]
FLOAT32_ERROR = 2e-5  # of sums near 1 in float32, through two activations and a scale


def upload(case, operands):
    buffers = []
    for name, values in operands.items():
        if values is None:
            buffers.append(None)
            continue
        narrow = (
            name.endswith("w")
            or name in ("z", "input_gate", "shortcut", "norm_sample_scale", "norm_sample_shift")
            or (name == "x" and not case.float_input)
        )
        gap = {"x": case.input_gap, "z": case.residual_gap}.get(name, 0)
        values = np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, gap)], constant_values=np.nan)
        array = values.astype(TYPES[case.type] if narrow else np.float32)
        if name == "x" and case.channels_first:
            array = np.moveaxis(array, -1, 1)
        buffers.append(Buffer.holding(array, 0 if case.aligned else array.itemsize))
    return buffers


def launch(case, kernel, inputs, output, second=None):
    """`inputs` are in the order of OPERANDS. The second output is the gate or the norm."""
    buffers = dict(zip(OPERANDS, inputs, strict=True)) | {"Y": output}
    if case.squeeze or case.norm:
        buffers["norm.Y" if case.norm else "excite.Y"] = second
    native.launch(case.text, kernel, {name: b and b.address for name, b in buffers.items()})


def outputs(case, operands, only=None):
    """Yields each candidate's name and both outputs. These start out poisoned, and have guards."""
    if case.type == "bf16":
        skip_bf16_on_turing()
    batch, *sizes, channels = case.stored_shape
    first = (batch, *sizes, channels + case.output_gap)
    shapes = [
        (batch, channels, *sizes) if case.channels_first_output else first,
        (batch, 2, channels) if case.norm else (batch, case.filters * bool(case.squeeze)),
    ]
    types = [np.dtype("f" if wide else TYPES[case.type]) for wide in (case.float_output, case.norm)]
    layouts = [(t, s, math.prod(s) * t.itemsize) for t, s in zip(types, shapes, strict=True)]
    results = [
        Buffer(size + GUARD_BYTES, 0 if case.aligned else t.itemsize) for t, _, size in layouts
    ]
    inputs = upload(case, operands)

    def run(name):
        for result in results:
            result.poison()
        launch(case, name, inputs, *results)
        for result, (dtype, shape, size) in zip(results, layouts, strict=True):
            guard = result.read(np.uint8, GUARD_BYTES, at=size)
            assert (guard == 0xFF).all(), f"{name} wrote outside the output"
            yield result.read(dtype, shape)

    candidates = [c for c in native.candidates(case.text) if only is None or c.name in only]
    assert candidates, f"nothing runs {case}"
    for kernel in candidates:
        y, second = run(kernel.name)
        if case.norm:  # whose sums, unlike the others here, depend on their order
            _, again = run(kernel.name)
            assert second.tobytes() == again.tobytes(), f"{kernel.name} does not repeat its norm"
        y = np.moveaxis(y, 1, -1) if case.channels_first_output else y
        assert set(y[..., channels:].tobytes()) <= {0xFF}, f"{kernel.name} wrote outside the range"
        yield kernel.name, y[..., :channels], second


def wrong_elements(actual, expected, error=FLOAT32_ERROR):
    rounding = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    actual = actual.astype(np.float64)
    with np.errstate(invalid="ignore"):
        close = abs(actual - expected) <= (rounding + error) * abs(expected) + error
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.argwhere(~np.where(np.isfinite(expected), close, same))


def epsilon(case):
    return float(ml_dtypes.finfo(TYPES[case.type]).eps)


def is_rounded(case, values):
    return np.array_equal(values, rounded(case, values), equal_nan=True)


def check(case, operands=None, error=FLOAT32_ERROR):
    operands = operands or make_operands(case)
    if case.input_activation not in INPUT_ACTIVATIONS:
        # An input may round the other way, to the type or to TF32.
        error = max(error, 2 * epsilon(case.but(type="f16") if case.type == "tf32" else case))
    whole = reference(case, operands)
    answer_for = functools.cache(functools.partial(reference, case, operands))
    has_snake = "Snake" in (case.activation, case.activation2)
    finished = {entry.name for entry in native.candidates(case.text) if entry.finishes_output}
    faults, accepted, normed = [], None, None
    for name, actual, gate in outputs(case, operands):
        apart = name == native.APART
        # The parts of a block are the planner's choice, and may have passes of their own.
        shortcuts = [True, False][: 1 + bool(case.norm)] if apart and case.shortcut else [False]
        has_pass = name in finished or apart
        ways = list(itertools.product(shortcuts, [False, True][: 1 + (has_snake and has_pass)]))
        if case.float_output and has_pass and is_rounded(case, actual):
            actual = actual.astype(TYPES[case.type])
        if case.norm:
            if actual.tobytes() != normed:
                normed, norm = actual.tobytes(), reference_norm(case, operands, actual)
            if not is_same_norm(gate, norm, actual):
                faults.append(f"{name}: the norm is wrong")
        if case.squeeze:
            # Apart, the mean is of the stored result. It and the hidden layer may each round the
            # other way.
            reads_stored = apart or name.startswith("sm90_gate")
            right = reference_gate(case, operands, actual.astype(float) if reads_stored else whole)
            if len(wrong_elements(gate, right, max(2 * epsilon(case), FLOAT32_ERROR))):
                faults.append(f"{name}: the gate is wrong")
        if not apart and actual.tobytes() == accepted:  # sums are exact, so most agree to the bit
            continue
        answers = (answer_for(*way) if any(way) else whole for way in ways)
        wrong, expected = min(
            ((wrong_elements(actual, answer, error), answer) for answer in answers),
            key=lambda pair: len(pair[0]),
        )
        if len(wrong):
            at = tuple(wrong[0].tolist())
            faults.append(f"{name}: {len(wrong)} wrong; at {at}, {actual[at]} for {expected[at]}")
        elif not apart:
            accepted = actual.tobytes()
    assert not faults, "\n".join([case.text, *faults])


@pytest.mark.parametrize("element_type", TYPES)
@pytest.mark.parametrize("index", range(len(AWKWARD)))
def test_awkward_shapes(index, element_type):
    check(AWKWARD[index].but(type=element_type))


@pytest.mark.parametrize("element_type", ["f16", "bf16", "tf32"])
@pytest.mark.parametrize("index", range(len(BLOCKS)))
def test_blocks(index, element_type):
    """Whole, where this GPU has a kernel for that, and as their parts."""
    case = BLOCKS[index].but(type=element_type)
    if element_type == "tf32" and (case.expand or case.squeeze):
        case = case.but(type="f32")  # TF32 would round what passes between the layers
    check(case)


@pytest.mark.parametrize("family", ["sm80", "sm86"])
@pytest.mark.parametrize("index", range(len(AWKWARD) + len(BLOCKS)))
def test_within_an_earlier_gpus_limits(index, family, monkeypatch):
    """Less shared memory gives other schedules, and a launch that needs more is refused."""
    monkeypatch.setenv("ONNXFUSE_FAMILY", family)
    check([*AWKWARD, *BLOCKS][index].but(type="f16" if family == "sm86" else "bf16"))


@pytest.mark.parametrize("index", range(len(BLOCKS)))
def test_measure_checks_and_times_every_way_to_run_a_block(index):
    problem = BLOCKS[index].text
    results = native.measure(problem)
    assert [entry.name for entry in results] == [entry.name for entry in native.candidates(problem)]
    assert native.APART in [entry.name for entry in results]
    assert [
        entry for entry in results if not (entry.correct and 0 < entry.microseconds < 1e6)
    ] == []


def test_a_chain_of_convolutions_runs_with_its_operands_bound_by_name():
    first = Case(2, (9, 11), 16, 24, 3, pad=1, activation="Relu")
    second = Case(2, (9, 11), 24, 40, 3, 2, 1)
    ahead, main = make_operands(first), make_operands(second, seed=1)
    main["x"] = rounded(first, reference(first, ahead))
    buffers = {
        "Y": Buffer(math.prod(second.output_shape) * 2),
        **dict(zip(("X", "conv1.W", "conv1.B"), upload(first, ahead), strict=False)),
        **dict(zip(("W", "B"), upload(second, main)[1:], strict=False)),
    }
    buffers["Y"].poison()
    addresses = {name: buffer.address for name, buffer in buffers.items()}
    native.launch(f"{first} then {second}", native.APART, addresses)
    actual = buffers["Y"].read(np.float16, second.output_shape)
    assert len(wrong_elements(actual, reference(second, main))) == 0


def test_narrow_weights_can_give_a_float32_output():
    case = Case(2, (9, 11), 16, 24, 3, pad=1, activation="Relu")
    operands, y = make_operands(case), Buffer(math.prod(case.output_shape) * 4)
    inputs = dict(zip("XWB", upload(case, operands), strict=False))
    addresses = {name: buffer.address for name, buffer in (inputs | {"Y": y}).items()}
    native.launch(f"{case} output_type=f32", "direct", addresses)
    np.testing.assert_array_equal(y.read(np.float32, case.output_shape), reference(case, operands))


@pytest.mark.parametrize("activation", ["Silu", "HardSwish"])
def test_an_expansion_whose_activation_is_not_exact(activation):
    """An expanded value may round the other way, which moves a sum by at most its last place."""
    case = Case(2, (9, 10), 72, 72, 3, pad=1, groups=72, expand=24, expand_activation=activation)
    check(case, error=2 * epsilon(case))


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
        Case(1, (9, 10), 24, 24, 3, pad=1, groups=24, input_activation="Relu"),
        Case(1, (9, 10), 24, 24, 5, pad=2, groups=24),
        Case(1, (19, 20), 24, 24, 7, pad=3, groups=24),
        Case(1, (9, 10), 24, 24, (1, 7), pad=(0, 3), groups=24),
        Case(1, (9, 10), 24, 72, 3, pad=2, dilation=2, groups=24),
        Case(1, (9, 10), 24, 24, 3, pad=1, groups=6),
        Case(1, (9, 10), 32, 32, 3, pad=1, groups=2),
        Case(1, (9, 10), 48, 48, 3, pad=1, groups=2),
        Case(1, (9, 10), 3, 24, 3, 2, 1, channels_first=True),
        Case(1, (19, 20), 3, 24, **STEM, pool_pad=1),
        Case(1, (9, 10), 24, 24, 3, pad=1, groups=24, expand=8, expand_activation="Relu"),
    ],
    ids=[
        "dense",
        "depthwise",
        "depthwise_after_relu",
        "depthwise_5x5",
        "depthwise_7x7",
        "depthwise_1x7",
        "dilated_with_multiplier",
        "groups_of_4",
        "groups_of_16",
        "groups_of_24",
        "stem",
        "stem_with_pool",
        "expansion",
    ],
)
def test_nan_and_infinity_reach_only_the_outputs_that_read_them(case, activation):
    case = case.but(activation=activation)
    operands = make_operands(case)
    for y, x, channel, value in [(1, 1, 0, np.nan), (7, 2, 1, np.inf), (4, 8, -1, -np.inf)]:
        operands["x"][0, 0, y, x, channel] = value
    check(case, operands)


@pytest.mark.parametrize("activation", ["Silu", "Gelu"])
@pytest.mark.parametrize("element_type", ["f16", "bf16"])
def test_an_approximated_activation_on_every_finite_input(activation, element_type):
    case = Case(1, (64, 64), 16, 16, activation=activation, type=element_type, bias=False)
    operands = make_operands(case)
    values = np.arange(1 << 16, dtype=np.uint16).view(TYPES[element_type]).astype(np.float32)
    operands["x"].flat, operands["w"].flat = np.where(np.isfinite(values), values, 0), np.eye(16)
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
    for name, actual, _ in outputs(case, operands):
        assert np.linalg.norm(actual - expected) < bound * np.linalg.norm(expected), name


@pytest.mark.parametrize("batch", [1100, 2100], ids=["past_2_gib", "past_2_to_the_31"])
@pytest.mark.parametrize(
    "sample",
    [
        Case(1, (128, 128), 64, 64, 3, pad=1, activation="Relu"),
        Case(1, (128, 128), 64, 64),
        Case(1, (128, 128), 64, 64, 3, pad=1, groups=64),
        Case(1, (128, 128), 64, 64, 5, pad=2, groups=64),
        Case(1, (128, 128), 72, 72, 3, pad=1, groups=3),
        Case(1, (128, 128), 3, 64, 3, pad=1),
        Case(1, (128, 128), 64, 3, 2, 2, transposed=True),
    ],
    ids=["3x3", "1x1", "depthwise", "depthwise_5x5", "groups_of_24", "stem", "head"],
)
def test_the_far_end_of_a_huge_tensor(sample, batch):
    case, operands = sample.but(batch=batch), make_operands(sample)
    expected = reference(sample, operands)
    x, y = Buffer(batch * operands["x"].size * 2), Buffer(batch * expected.size * 2)
    x.poison()
    x.write(operands["x"].astype(np.float16), at=x.size // batch * (batch - 1))
    inputs = [x, *upload(sample, operands)[1:]]
    best_of_each_family = {}
    for kernel in native.kernels(case.text):
        best_of_each_family.setdefault(kernel.name.partition("_f16")[0], kernel.name)
    del best_of_each_family["direct"]
    assert best_of_each_family
    for name in best_of_each_family.values():
        y.poison()
        launch(case, name, inputs, y)
        actual = y.read(np.float16, sample.output_shape, at=y.size // batch * (batch - 1))
        assert len(wrong_elements(actual, expected)) == 0, name
