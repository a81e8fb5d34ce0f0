"""Outputs that pass through a ranking, a threshold or a rounded length."""

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.parity import probes
from onnxfuse.parity.counterparts import Counterpart, Twin
from onnxfuse.parity.flow import Choice, Flow
from tests.support.graphs import build
from tests.support.task_graphs import detector, edited, speech

LABELS = "int64[?,?,?] y"
BEST = "ArgMax <axis = 1, keepdims = 0>"


def verify(original, source=None, precision="fp16", **options):
    fused = onnxfuse.optimize(source or original, precision=precision).model
    return onnxfuse.verify(original, fused, device="cpu", **options)


def constant(model, value):
    stored = ((t.name, onnx.numpy_helper.to_array(t)) for t in model.graph.initializer)
    [name] = (name for name, array in stored if array.size == 1 and array == np.float32(value))
    return name


@pytest.mark.parametrize("ending", ["masked", "suppressed"])
def test_a_detector_that_detects_nothing_is_still_checked_to_its_end(ending):
    model = detector(0, ending, threshold=0.9999)
    right = verify(model)
    assert right.passed, str(right)
    assert "nothing passed a threshold" in str(right)
    box_head = [node for node in model.graph.node if node.op_type == "Conv"][-2].input[1]
    for name, change in [
        (box_head, lambda weight: weight[::-1]),
        (constant(model, 0.5), lambda scale: 1.1 * scale),
        (constant(model, 0.9999), lambda threshold: threshold + 0.02),
    ]:
        assert verify(model, edited(model, name, change)).status == "failed", name


def test_the_tensor_that_goes_into_a_choice_is_named_as_the_cause():
    model = detector(1, "top")
    class_head = [node for node in model.graph.node if node.op_type == "Conv"][-1].input[1]
    result = verify(model, edited(model, class_head, lambda weight: 1.1 * weight))
    assert "which goes into a choice" in result.reason
    assert [c.verdict for c in result.choices].count("mismatch") == 1


def test_a_waveform_is_long_enough_for_its_strides():
    result = verify(speech(0))
    assert result.passed, str(result)
    assert result.input_shapes == {"image": (2, 1, 24576)}


@pytest.mark.parametrize(
    "ending",
    [
        "t = Transpose <perm = [0, 2, 3, 1]> (c) y = ArgMax <axis = 3, keepdims = 0> (t)",
        """t = Transpose <perm = [0, 3, 2, 1]> (c) r = Tanh (t)
           y = ArgMax <axis = 3, keepdims = 0> (r)""",
        "t = Identity (c) y = ArgMin <axis = 1, keepdims = 0> (t)",
        "y = local.Best (c)",
        f"""y = If <then_branch = a () => (int64[?,?,?] p) {{ n = Transpose (c) p = {BEST} (n) }},
                    else_branch = b () => (int64[?,?,?] q) {{ q = {BEST} (c) }}> (flag)""",
        f"""y = If <then_branch = a () => (int64[?,?,?] p) {{ n = Exp (c) p = {BEST} (n) }},
                    else_branch = b () => (int64[?,?,?] q) {{ q = {BEST} (c) }}> (flag)""",
    ],
)
def test_a_choice_is_followed_wherever_the_optimizer_leaves_it(ending):
    function = """<domain: "local", opset_import: ["": 18]>
        Best (v) => (best) { s = Softplus (v) best = ArgMax <axis = 1, keepdims = 0> (s) }"""
    inputs = "float[2,4,9,9] x, bool flag"
    functions = function if "local" in ending else ""
    model = build(f"c = Conv (x, w) {ending}", inputs, LABELS, functions=functions, w=(9, 4, 1, 1))
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 4, 9, 9)), "flag": True}
    right = verify(model, precision="bf16", inputs=feeds)
    assert right.passed, str(right)
    assert len(right.choices) == 1
    wrong = verify(model, edited(model, "w", lambda w: 1.2 * w), "bf16", inputs=feeds)
    assert (wrong.status, wrong.choices[0].verdict) == ("failed", "mismatch")


def test_a_label_that_a_subgraph_computes_and_chooses_is_never_passed():
    body = f"""y = If <then_branch = a () => (int64[?,?,?] p) {{ c = Conv (x, w) p = {BEST} (c) }},
                       else_branch = b () => (int64[?,?,?] q) {{ q = {BEST} (x) }}> (flag)"""
    model = build(body, "float[1,4,1,1] x, bool flag", LABELS, w=(9, 4, 1, 1))
    result = verify(model, inputs={"x": np.ones((1, 4, 1, 1)), "flag": True})
    assert result.status == "not verified"
    assert "a choice in If" in result.reason


def test_a_second_stage_that_never_ran_is_not_verified():
    body = """c = Conv (x, w) rows = Reshape (c, flat) best = ReduceMax <keepdims = 0> (rows, one)
              hit = Equal (best, far) chosen = Compress <axis = 0> (rows, hit)
              y = MatMul (chosen, m)"""
    weights = {"w": (6, 4, 1, 1), "flat": [-1, 7], "one": [1], "far": 99.0, "m": (7, 3)}
    model = build(body, outputs="float[?,?] y", **weights)
    result = verify(model)
    assert result.status == "not verified"
    assert "output 'y': it is empty" in result.reason


@pytest.mark.parametrize(
    ("body", "choices"),
    [
        ("b = Greater (c, zero) n = Neg (c) y = Where (b, c, n)", []),
        ("b = Greater (c, zero) y = Where (b, c, zero)", ["Greater"]),
        ("s = Shape (c) f = Cast <to = 1> (s) r = Floor (f) t = ReduceSum (r) y = Mul (c, t)", []),
        ("r = Round (c) i = Cast <to = 6> (r) y = Cast <to = 1> (i)", ["Round", "Cast"]),
        ("y, unused = MaxPool <kernel_shape = [2, 2]> (c)", []),
    ],
)
def test_which_nodes_are_choices(body, choices):
    model = probes.as_reference(build(f"c = Conv (x, w) {body}", w=(6, 4, 1, 1), zero=0.0))
    assert [choice.node.op_type for choice in Flow(model).choices] == choices


@pytest.mark.parametrize(
    ("other", "is_sorted", "is_tie"),
    [
        ([2, 0, 1], 1, True),
        ([0, 2, 3], 1, True),
        ([0, 0, 1], 1, False),
        ([0, 2, 4], 1, False),
        ([0, 2, 5], 1, False),
        ([1, 2, 0], 1, False),
        ([1, 2, 0], 0, True),
        ([0, 2], 1, False),
    ],
)
def test_another_ranking_is_a_tie_only_if_it_picks_equal_values(other, is_sorted, is_tie):
    node = onnx.helper.make_node("TopK", ["x", "k"], ["values", "rows"], sorted=is_sorted)
    twin = Twin(Choice(0, node, ("x",), False), 0, [Counterpart("x", "x", None)])
    ranked = np.array([[9.0, 5.0, 9.0, 5.0, 1.0]])
    assert twin.is_tie(ranked, np.array([[0, 2, 1]]), np.array([other])) == is_tie
