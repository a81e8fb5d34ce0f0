"""The rounding that tolerances are derived from is that of the real number formats."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxfuse.harness.runner import Runner
from onnxfuse.harness.sandbox import open_sandbox
from onnxfuse.parity import probes
from onnxfuse.parity.arithmetic import ARITHMETIC
from onnxfuse.parity.flow import Flow
from onnxfuse.parity.rounding import NoisyModel, as_on_the_gpu
from tests.support.graphs import build, feeds


def run_rounded(text, precision, draw=0, opset=17, **feeds):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    reference = probes.as_reference(model)
    noisy = NoisyModel(reference, Flow(reference), ARITHMETIC[precision])
    return Runner(noisy.model, "cpu").run(feeds | noisy.draw(draw, None)())["y"]


NEGATE = "g (float[1, n] x) => (float[1, n] y) { y = Neg (x) }"


@pytest.mark.parametrize("opset", [7, 17])
@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", "float16"), ("bf16", ml_dtypes.bfloat16)]
)
def test_rounding_matches_a_cast(precision, dtype, opset):
    x = np.geomspace(1e-4, 6e4, 999, dtype=np.float32)[None]
    y = run_rounded(NEGATE, precision, opset=opset, x=x)
    np.testing.assert_array_equal(y, -x.astype(dtype).astype(np.float32))


def test_float16_rounding_underflows_but_never_overflows():
    x = np.array([[1e-9, 1.2 * 2.0**-24, 2.0**20, np.inf, 3e38]], np.float32)
    expected = np.array([[0, 2.0**-24, 2.0**20, np.inf, 3e38]], np.float32)
    np.testing.assert_array_equal(run_rounded(NEGATE, "fp16", x=x), -expected)


def test_tf32_rounds_only_the_operands_of_products():
    x = np.array([[1 + 2.0**-12]], np.float32)
    assert run_rounded(NEGATE, "tf32", x=x) == -x
    square = "g (float[1, 1] x) => (float[1, 1] y) { y = MatMul (x, x) }"
    assert run_rounded(square, "tf32", x=x) == 1


def test_shape_arithmetic_stays_exact():
    text = """g (float[1, n] x) => (float[2] y) {
        size = Shape (x)
        sizes = Cast <to = 1> (size)
        y = Add (sizes, sizes)
    }"""
    y = run_rounded(text, "bf16", draw=1, x=np.zeros((1, 1001), np.float32))
    assert y.tolist() == [2, 2002]


def test_subgraphs_and_unsorted_nodes_are_rounded():
    text = """g (float[1, 1] x, bool flag) => (float[1, 1] y) {
        y = If <then_branch = a () => (float[1, 1] p) { p = Neg (late) },
                else_branch = b () => (float[1, 1] q) { q = Abs (late) }> (flag)
        late = Identity (x)
    }"""
    x = np.array([[1 + 2.0**-12]], np.float32)
    assert run_rounded(text, "fp16", x=x, flag=np.array(True)) == -1


def test_weights_in_a_file_round_as_those_in_the_graph_do():
    model = build("y = Conv (x, w)", w=(40, 4, 3, 3))
    results = []
    with open_sandbox() as sandbox:
        for source in (model, sandbox.hold(model)):
            reference = probes.as_reference(source)
            noisy = NoisyModel(reference, Flow(reference), ARITHMETIC["fp16"])
            program, shared = sandbox.prepare(noisy.model), noisy.draw(3, sandbox.folder)
            results.append((len(shared()), sandbox.run(program, [feeds(model)], shared)[0]["y"]))
    assert [count for count, _ in results] == [1, 2]
    np.testing.assert_array_equal(results[0][1], results[1][1])


def test_float16_ops_round_and_overflow_on_the_cpu_as_on_the_gpu():
    body = "h = Cast <to = 10> (x) s = Mul (h, h) r = Sqrt (s) y = Cast <to = 1> (r)"
    model = build(body, "float[3] x", "float[3] y")
    emulated = as_on_the_gpu(model, probes.tensor_types(model))
    x = np.array([1 + 2.0**-12, 300, 1e-4], np.float32)
    assert Runner(emulated, "cpu").run({"x": x})["y"].tolist() == [1, np.inf, 0]
