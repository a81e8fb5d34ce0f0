"""The matcher for expressions that branch."""

import pytest

from onnxfuse.analysis.patterns import matches, op
from onnxfuse.ir.graph import Context
from onnxfuse.ir.importer import import_model
from tests.support.graphs import X, Y, build

GATED = op("Mul", "x", [op("Sigmoid", "x"), op("Elu", "x", where=lambda node: not node.attrs)])


def found(body, pattern=GATED, outputs=Y):
    _, graph = import_model(build(body, f"{X}, float[1] z", outputs), Context({}))
    return list(matches(pattern, graph.outputs[0]))


@pytest.mark.parametrize("gate", ["Sigmoid", "Elu"])
@pytest.mark.parametrize("operands", ["r, g", "g, r"])
def test_any_alternative_matches_in_either_order(gate, operands):
    (match,) = found(f"r = Relu(x) g = {gate}(r) y = Mul({operands})")
    assert match.tensors["x"].name == "r"
    assert [node.op for node in match.nodes] == [gate, "Mul"]
    assert match.is_private


@pytest.mark.parametrize("gate", ["Sigmoid(z)", "Tanh(x)", "Elu<alpha=2.0>(x)"])
def test_another_tensor_op_or_attribute_does_not_match(gate):
    assert found(f"g = {gate} y = Mul(x, g)") == []


def test_a_subtraction_keeps_its_order():
    assert found("g = Neg(x) y = Sub(g, x)", op("Sub", "x", op("Neg", "x"))) == []


def test_a_subexpression_may_be_shared_or_repeated():
    twice = op("Sub", op("Neg", "x"), op("Neg", "x"))
    bodies = ("a = Neg(x) y = Sub(a, a)", "a = Neg(x) b = Neg(x) y = Sub(a, b)")
    assert [len(found(body, twice)[0].nodes) for body in bodies] == [2, 3]


def test_a_tensor_that_the_caller_sees_is_not_private():
    (match,) = found("g = Sigmoid(x) y = Mul(x, g)", outputs=f"{Y}, float[?,?,?,?] g")
    assert not match.is_private
