"""The kernel table and the heuristic, which need no GPU."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import native
from tests.support.conv_cases import TYPES, Case, convolve, make_operands
from tests.support.conv_shapes import AWKWARD, BLOCKS, random_case
from tests.support.problems import chains_and_bytes


def names(case):
    return [kernel.name for kernel in native.kernels(case.text)]


def on_hopper():
    device = native.info().device
    return device is None or device.capability == 90


def test_names_are_unique():
    table = [kernel.name for kernel in native.kernels()]
    assert len(table) == len(set(table))


@pytest.mark.skipif(not on_hopper(), reason="Hopper's kernels are not offered on this GPU")
def test_the_awkward_shapes_reach_every_kernel():
    cases = [*AWKWARD, *BLOCKS]
    reached = {name for case in cases for kind in TYPES for name in names(case.but(type=kind))}
    reached |= {kernel.name for text in chains_and_bytes() for kernel in native.kernels(text)}
    assert {kernel.name for kernel in native.kernels()} - reached == set()
    assert [case for case in BLOCKS if not names(case)] == []


def test_the_general_kernel_is_always_offered_and_chosen_only_when_alone():
    for case in [*AWKWARD, *map(random_case, range(300))]:
        offered = names(case)
        assert "direct" in offered
        assert offered[0] != "direct" or len(offered) == 1, case.text


def test_true_float32_is_never_given_tf32():
    for case in AWKWARD:
        assert not [name for name in names(case.but(type="f32")) if "tf32" in name]


@pytest.mark.parametrize("family", ["sm80", "sm86"])
def test_the_family_switch_leaves_hopper_out(family, monkeypatch):
    case = Case(32, (14, 14), 256, 256, 3, pad=1)
    monkeypatch.setenv("ONNXFUSE_FAMILY", family)
    assert names(case)[0].startswith("sm80_f16")
    assert not [name for name in names(case) if name.startswith("sm90")]
    monkeypatch.setenv("ONNXFUSE_FAMILY", "volta")
    with pytest.raises(OnnxfuseError, match="ONNXFUSE_FAMILY is 'volta'"):
        names(case)


@pytest.mark.parametrize(
    "head",
    [
        Case(8, (256, 256), 32, 2),
        Case(1, (256, 256), 64, 3, 3, pad=1),
        Case(1, (320, 320), 24, 1, 2, 2, transposed=True, activation="Sigmoid"),
    ],
    ids=["segmentation", "restoration", "text_detection"],
)
def test_a_head_with_few_filters_gets_the_kernel_for_them(head):
    assert names(head)[0].startswith(("head", "narrow"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("colour=red", "'colour' is unknown"),
        ("batch=x", "'x' is no number"),
        ("type=f8", "'f8' is not a known value"),
        ("channels=6 groups=4", "multiples of the groups"),
        ("w=4:4:1:0:1:0", "out of range"),
        ("type=f16 input_type=bf16", "the weights' type or float32"),
        ("output_type=f16", "the weights' type or float32"),
        ("shortcut=8 residual=Add", "takes the place of the residual"),
        ("filters=4 then channels=8", "does not have the shape"),
        ("batch=1 then type=f16 input_type=f16", "of the type that the step before it makes"),
        ("squeeze=2 then batch=1", "must read all of its channels through it"),
        ("norm=1 then batch=1", "cannot come before another"),
        ("batch=9999999999 filters=9999999999", "10\\^12 elements"),
    ],
)
def test_a_malformed_problem_is_refused(text, message):
    with pytest.raises(OnnxfuseError, match=message):
        native.kernels(text)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_kernel_tests_reference_agrees_with_onnx(transposed):
    case = Case(2, (3, 5, 6), 4, 3, (2, 3, 2), (1, 2, 3), (0, 2, 1), (1, 0, 1), (2, 1, 2))
    case = case.but(transposed=transposed)
    operands = make_operands(case)
    x, w = (np.moveaxis(operands[name], -1, 1) for name in "xw")
    node = helper.make_node(
        "ConvTranspose" if transposed else "Conv",
        ["x", "w"],
        ["y"],
        strides=case.stride,
        dilations=case.dilation,
        pads=case.pad + case.end_pad,
    )
    (expected,) = ReferenceEvaluator(node).run(
        None, {"x": x, "w": w.swapaxes(0, 1) if transposed else w}
    )
    actual = convolve(case, operands["x"], operands["w"])
    np.testing.assert_array_equal(actual, np.moveaxis(expected, 1, -1))
