"""Kernels are offered only what they have declared."""

import itertools

import pytest

from onnxfuse.runtime import native
from tests.support import byte_cases
from tests.support.conv_cases import TYPES, Case
from tests.support.conv_shapes import AWKWARD, BLOCKS, random_case
from tests.support.conv_shapes_passes import CASES
from tests.support.problems import chains_and_bytes

CLAMPS = ("Identity", "Relu", "Clip")
COMMON = (*CLAMPS, "LeakyRelu", "Silu", "HardSwish", "Gelu")
# What the small kernel ahead takes off a problem.
PREPARED = {
    *("float_input", "channels_first", "input_range"),
    *("input_affine", "input_activation", "input_gate", "input_norm", "input_snake"),
    *("reflect_padding", "edge_padding"),
}
# And what those after it take off.
FINISHED = {
    *("float_output", "dropped_filters", "shuffle", "channels_first_output", "output_range"),
    *("snake", "activation", "activation2", "uncommon_epilogue"),
    *("residual", "broadcast", "residual_range"),
}

BYTES = {"type=i8": "i8", "input_type=u8": "byte_input", "output_type=u8": "byte_output"}

# Each turns on at least one feature.
CHANGES = [
    *({"type": name} for name in TYPES),
    *({name: True} for name in ("float_input", "channels_first", "input_affine", "input_gate")),
    *({name: False} for name in ("aligned", "constant")),
    {"input_gap": 8},
    {"input_activation": "Relu"},
    {"transposed": True, "pad": 0},
    {"dilation": 2},
    {"stride": 2},
    {"size": (3, 19, 21), "kernel": 1, "pad": 0},
    {"activation": "Mish"},
    {"activation2": "Relu"},
    {"affine": True},
    {"residual": "Mul"},
    {"residual": "Add", "broadcast": 1},
    {"residual": "Add", "residual_gap": 8},
    {"output_gap": 8},
    {"batch": 1 << 22},
]
PLAIN = [
    Case(2, (19, 21), 64, 64),
    Case(2, (19, 21), 3, 64, 3, pad=1),
    *(Case(2, (19, 21), 64, 64, size, pad=1, groups=n) for size in (3, 5) for n in (1, 4, 64)),
]


def features(case):
    """Of one convolution, worked out apart from the library."""

    def kind(activation):
        return activation.partition(":")[0]

    def pads(size, output, kernel, stride, dilation, pad):
        span = (kernel - 1) * dilation + 1
        if case.transposed:
            return pad or (size - 1) * stride + span != output
        return pad or (output - 1) * stride + span > size

    _, _, kernels, strides, dilations, _ = zip(*case.axes, strict=True)
    padded = any(itertools.starmap(pads, case.axes))
    joins = case.residual != "None"
    common = kind(case.activation) in COMMON and kind(case.activation2) in CLAMPS
    used = {
        case.type: True,
        "float_input": case.float_input and case.type in ("f16", "bf16"),
        "channels_first": case.channels_first,
        "input_range": case.input_gap,
        "input_affine": case.input_affine,
        "input_activation": case.input_activation != "Identity",
        "input_gate": case.input_gate,
        "transposed": case.transposed,
        "groups": case.groups > 1,
        "depth": case.axes[0] != (1, 1, 1, 1, 1, 0),
        "window": max(kernels) > 1,
        "stride": max(strides) > 1,
        "dilation": max(dilations) > 1,
        "zero_padding": padded and (case.pad_mode == "zeros" or case.transposed),
        "reflect_padding": padded and case.pad_mode == "reflect",
        "edge_padding": padded and case.pad_mode == "edge",
        "input_norm": case.input_norm,
        "input_snake": case.input_activation == "Snake",
        "snake": "Snake" in (case.activation, case.activation2),
        "float_output": case.float_output and case.type in ("f16", "bf16"),
        "dropped_filters": case.dropped,
        "shuffle": max(case.factors) > 1,
        "channels_first_output": case.channels_first_output,
        "bias": True,
        "activation": case.activation != "Identity",
        "residual": joins or case.shortcut,
        "broadcast": joins and case.broadcast,
        "residual_range": joins and case.residual_gap,
        "activation2": case.activation2 != "Identity",
        "uncommon_epilogue": not common or case.affine or case.residual == "Mul",
        "output_range": case.output_gap,
        "variable_weights": not case.constant,
        "unaligned": not case.aligned,
        "huge": case.batch >= 1 << 22,
    }
    return {name for name, present in used.items() if present}


@pytest.fixture(scope="module")
def declared():
    return {entry.name: entry for entry in native.declarations()}


def test_no_kernel_is_offered_a_feature_that_it_has_not_declared(declared):
    cases = [case.but(**change) for case in PLAIN for change in CHANGES]
    cases += [
        *AWKWARD,
        *map(random_case, range(200)),
        *(case for case in CASES if not (case.norm or case.shortcut)),
    ]
    for case in cases:
        for kernel in native.kernels(case.text):
            used = features(case) - (PREPARED if kernel.prepares_input else set())
            used -= FINISHED if kernel.finishes_output else set()
            single = [steps[0] for steps in declared[kernel.name].patterns if len(steps) == 1]
            assert any(used <= known for known in single), (kernel.name, case.text)
    # The cases use every feature that any kernel knows.
    known = set().union(*(step for entry in declared.values() for step in entry.patterns[0]))
    assert known - set().union(*map(features, cases)) == set(BYTES.values())


def test_bytes_go_only_to_kernels_that_declare_them(declared):
    for text in byte_cases.problems():
        used = {feature for word, feature in BYTES.items() if word in text.split()}
        for kernel in native.kernels(text):
            known = set().union(
                *(step for steps in declared[kernel.name].patterns for step in steps)
            )
            known |= {"byte_input"} if kernel.prepares_input else set()
            known |= {"byte_output"} if kernel.finishes_output else set()
            assert ({"i8"} if "i8" in used else used) <= known, (kernel.name, text)


@pytest.mark.parametrize("family", ["sm90", "sm86"])
def test_a_part_that_a_kernel_lacks_costs_a_pass_and_not_the_kernel(family, monkeypatch):
    def names(case):
        return {kernel.name for kernel in native.kernels(case.text)}

    if family != "sm90":
        monkeypatch.setenv("ONNXFUSE_FAMILY", family)
    plain = Case(2, (19, 21), 64, 64, 3)
    for change in [
        {"input_norm": True},
        {"input_activation": "Snake"},
        {"activation": "Snake"},
        {"size": (17, 19), "pad": 1, "pad_mode": "reflect"},
        {"dropped": 4, "shuffle": 2, "channels_first_output": True, "float_output": True},
    ]:
        assert names(plain.but(**change)) >= names(plain) > {"direct"}, change
    for case in CASES:
        assert native.candidates(case.text)[0].name != "direct" or not case.aligned, case.text


@pytest.mark.parametrize("change", [{}, *CHANGES[3:6], *CHANGES[8:10], *CHANGES[16:19]], ids=str)
def test_a_block_goes_only_to_kernels_that_declare_its_list(change, declared):
    for case in BLOCKS:
        if (case.expand or case.input_gap) and change.keys() & {"float_input", "channels_first"}:
            continue  # not a valid problem
        case = case.but(**change)
        ahead = bool(case.expand) + bool(case.shortcut)
        length = ahead + 1 + (case.pool_pad is not None) + 3 * bool(case.squeeze)
        assert native.APART in [entry.name for entry in native.candidates(case.text)]
        for kernel in native.kernels(case.text):
            patterns = [steps for steps in declared[kernel.name].patterns if len(steps) == length]
            used = features(case) - (PREPARED if kernel.prepares_input else set())
            assert any(used <= steps[ahead] for steps in patterns), kernel.name


def test_a_family_is_offered_only_kernels_that_need_no_more_than_it_has(declared, monkeypatch):
    monkeypatch.setenv("ONNXFUSE_FAMILY", "sm80")
    cases = [case.but(type=kind) for case in AWKWARD + BLOCKS for kind in TYPES]
    texts = [case.text for case in cases] + chains_and_bytes()
    offered = {kernel.name for text in texts for kernel in native.kernels(text)}
    assert offered == {
        name for name, entry in declared.items() if entry.needs <= {"async_copy", "mma", "half_mma"}
    }
