"""The rounding that tolerances are derived from is that of the real number formats."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxfuse.harness.runner import Runner
from onnxfuse.parity import probes


def run_rounded(text, precision, dither=1.0, opset=17, **feeds):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    rounded = probes.with_rounding(model, probes.ARITHMETIC[precision])
    feeds[probes.DITHER_INPUT] = np.array(dither, np.float32)
    return Runner(rounded, "cpu").run(feeds)["y"]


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
    y = run_rounded(text, "bf16", dither=0.87, x=np.zeros((1, 1001), np.float32))
    assert y.tolist() == [2, 2002]


def test_subgraphs_and_unsorted_nodes_are_rounded():
    text = """g (float[1, 1] x, bool flag) => (float[1, 1] y) {
        y = If <then_branch = a () => (float[1, 1] p) { p = Neg (late) },
                else_branch = b () => (float[1, 1] q) { q = Abs (late) }> (flag)
        late = Identity (x)
    }"""
    x = np.array([[1 + 2.0**-12]], np.float32)
    assert run_rounded(text, "fp16", x=x, flag=np.array(True)) == -1
