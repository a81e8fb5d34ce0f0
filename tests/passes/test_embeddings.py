"""The projections of a time embedding or a style code become one product."""

import pytest

from tests.support.graphs import check, nodes, ops
from tests.support.norm_graphs import EMBEDDED, SIZES, with_embedding

MERGED = "projection of an embedding, merged with the others"


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_shifts_ahead_of_norms_are_ranges_of_one_product(precision):
    result = check(with_embedding(EMBEDDED["shifts"]), precision=precision)
    assert result.report.blocks[MERGED] == 2
    assert ops(result)["FusedGemm"] == 2
    assert not ops(result).keys() & {"Gemm", "Sigmoid", "Mul", "Add", "ChannelSplit", "Pointwise"}


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_a_scale_and_a_shift_need_one_split(precision):
    result = check(with_embedding(EMBEDDED["scale and shift"]), precision=precision)
    assert (ops(result)["FusedGemm"], ops(result)["ChannelSplit"]) == (2, 1)
    assert not ops(result).keys() & {"Gemm", "Split", "Mul", "Add", "Pointwise", "NormStatistics"}


@pytest.mark.parametrize("case", EMBEDDED)
def test_an_open_batch(case):
    result = check(with_embedding(EMBEDDED[case], is_open=True), SIZES)
    assert result.report.blocks[MERGED] == 2


def test_different_activations_of_the_code_are_different_inputs():
    body = EMBEDDED["shifts"].replace("s2 = Sigmoid", "s2 = Tanh")
    assert not check(with_embedding(body)).report.blocks[MERGED]


def test_a_projection_that_something_else_reads_is_left():
    model = with_embedding(EMBEDDED["shifts"])
    model.graph.output.add(name="p1").type.CopyFrom(model.graph.input[1].type)
    model.graph.output[1].type.tensor_type.shape.dim[1].dim_value = 12
    assert not check(model).report.blocks[MERGED]


def test_a_kept_projection_is_not_merged():
    result = check(with_embedding(EMBEDDED["shifts"]), precision="fp16", keep_fp32=["p1"])
    assert not result.report.blocks[MERGED]
    assert len(nodes(result, "FusedGemm")) == 3
