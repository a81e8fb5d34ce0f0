"""Folded constants are what ONNX Runtime computes, and 16-bit ones are rounded once."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxfuse.ir.graph import Constant, Context
from onnxfuse.ir.importer import import_model
from onnxfuse.passes.prepare.fold_constants import FOLDABLE
from onnxfuse.passes.prepare.normalize import normalize
from onnxfuse.pipeline import optimize
from tests.support.graphs import build, initializer, nodes
from tests.support.op_cases import Draw, draw_case, opsets_of, try_run


def folded(model):
    """The value of y, or None if it is not folded. An output is never folded, so a node reads y."""
    model.graph.node.append(onnx.helper.make_node("Reader", ["y"], [], domain="local"))
    _, graph = import_model(model, Context({}))
    normalize(graph)
    (y,) = graph.nodes[-1].inputs
    return y.array if isinstance(y, Constant) else None


@pytest.mark.parametrize("op", sorted(FOLDABLE))
def test_folded_value_is_the_one_that_runs(op):
    draw, compared = Draw(op), 0
    for dtype in (np.float32, np.int64, np.float16) * 4:
        opset = draw.choice(opsets_of(op))
        case = draw_case(draw, op, opset)
        for name, x in case.inputs.items():
            case.inputs[name] = x.astype(dtype) if x.dtype == np.float32 else x
        wide = {
            n: x.astype(np.float32) if x.dtype == np.float16 else x for n, x in case.inputs.items()
        }
        model = build("", "", "", opset, **case.inputs)
        case.nodes[0].output[0] = "y"
        model.graph.node.extend(case.nodes)
        case.inputs = wide
        expected, value = try_run(case.model(opset), wide), folded(model)
        if expected and value is not None:
            with np.errstate(over="ignore"):
                np.testing.assert_array_equal(value, expected[0].astype(value.dtype), repr(case))
            compared += 1
    assert compared


@pytest.mark.parametrize(
    ("body", "a", "b", "expected"),
    [
        ("y = Div(a, b)", [-7, 7, 2**62 + 1], [2, -2, 1], [-3, -3, 2**62 + 1]),
        ("y = Mod(a, b)", [-7, 7], [2, -2], [1, -1]),
        ("y = Mod<fmod=1>(a, b)", [-7, 7], [2, -2], [-1, 1]),
        ("y = Cast<to=7>(a)", [-2.7, 2.7], [0], [-2, 2]),
        ("y = ReduceMean(a)", [-3, -4], [0], [-3]),
        ("y = Pad(a, b)", [1, 2, 3], [-1, 1], [2, 3, 0]),
        ("y = ReduceSum<noop_with_empty_axes=1>(a)", [1, 2], [0], [1, 2]),
        ("y = Div(a, b)", [1], [0], None),
        ("y = Div(a, b)", [-(2**63)], [-1], None),
        ("y = Mod(a, b)", [-(2**63)], [-1], None),
        ("y = Gather(a, b)", [1.0], [3], None),
    ],
)
def test_edge_of_an_op(body, a, b, expected):
    value = folded(build(body, "", "", a=a, b=b))
    assert (None if value is None else value.tolist()) == expected


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "norm", ["n = ReduceL2(v, axes)", "q = Mul(v, v) s = ReduceSum(q, axes) n = Sqrt(s)"]
)
def test_normalized_weight_is_rounded_once(norm, dtype):
    """The sum of the squares is past float16's range."""
    v = (np.random.default_rng(0).normal(size=(64, 64, 3)) * 8).astype(dtype)
    name = np.dtype(dtype).name
    body = f"{norm} w = Div(v, n) y = Conv(x, w)"
    result = optimize(build(body, f"{name}[1,64,9] x", f"{name}[?,?,?] y", 22, v=v, axes=[0, 1]))
    weight = initializer(result.model, nodes(result, "FusedConv")[0].input[1])
    exact = v.astype(np.float64) / np.linalg.norm(v.astype(np.float64), axis=(0, 1))
    assert weight.dtype == dtype
    half_a_step = float(ml_dtypes.finfo(dtype).eps) / 2 + 2**-18
    np.testing.assert_allclose(weight.astype(float), exact.swapaxes(1, 2), half_a_step, 2**-25)


def test_only_a_cast_rounds_within_an_expression():
    values = {"big": np.float16([2048]), "one": np.float16([1]), "odd": [2049.0]}
    assert folded(build("s = Add(big, one) y = Sub(s, big)", "", "", **values)) == 1
    assert folded(build("s = Cast<to=10>(odd) y = Sub(s, big)", "", "", **values)) == 0
