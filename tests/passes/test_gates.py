"""A squeeze-excite multiply joins the Pointwise node that reads it."""

import pytest

from onnxfuse.ops.schema import Input
from tests.support.attention_graphs import gated_residual
from tests.support.block_graphs import SIZES
from tests.support.graphs import Y, attributes, check, initializer, nodes


def gates(result):
    """Whether each Pointwise node has a gate."""
    return [len(node.input) > Input.INPUT_GATE for node in nodes(result, "Pointwise")]


@pytest.mark.parametrize("join", ["Add (gated, t)", "Add (t, gated)", "Mul (t, gated)"])
@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
def test_the_gate_and_the_residual_are_one_pass(join, precision):
    result = check(gated_residual(join), SIZES, precision=precision)
    assert gates(result) == [True]
    assert attributes(nodes(result, "Pointwise")[0])["revision"] == 2


def test_a_gated_node_is_padded_with_its_neighbours():
    result = check(gated_residual(channels=14), SIZES, precision="fp16")
    assert gates(result) == [True]
    assert initializer(result.model, nodes(result, "FusedConv")[0].input[1]).shape[0] == 16


@pytest.mark.parametrize(
    "options",
    [
        {"outputs": f"{Y}, float[?,?,?,?] gated"},
        {"gate": "AveragePool <kernel_shape = [30, 1]> (c)"},
        {"join": "Abs (t) h = Tanh (t) a = Add (h, gated)", "outputs": f"{Y}, float[?,?,?,?] a"},
    ],
)
def test_a_product_that_is_needed_or_is_no_gate_stays_apart(options):
    result = check(gated_residual(**options), SIZES)
    assert not any(gates(result))
    assert {attributes(node)["revision"] for node in nodes(result, "Pointwise")} == {1}


def test_keep_fp32_on_the_multiply_holds_for_the_joined_node():
    result = check(gated_residual(), SIZES, precision="fp16", keep_fp32=["gated"])
    assert gates(result) == [True]
    assert [item.node for item in result.report.kept_wide] == [nodes(result, "Pointwise")[0].name]
