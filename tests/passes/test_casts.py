"""A float32 island of one op, in a model that is otherwise float16."""

import numpy as np
import onnx
import pytest

from tests.support.graphs import attributes, batch_norm, build, check, nodes, ops

NORM = "BatchNormalization(wide, gamma, beta, mean, var)"
ISLANDS = {
    "Pointwise": NORM,
    "Pool": "AveragePool<kernel_shape=[2,2]>(wide)",
    "GlobalPool": "GlobalAveragePool(wide)",
    "SpatialResize": 'Resize<mode="linear">(wide, , scales)',
}


def mixed(island, rest="", outputs="", back="narrow = Cast<to=10>(b)"):
    model = build(
        f"c = Conv(x, w) wide = Cast<to=1>(c) b = {island} {back} r = Relu(narrow) y = Conv(r, v)"
        f" {rest}",
        inputs="float16[2,4,5,7] x",
        outputs=f"float16[?,?,?,?] y{outputs}",
        w=np.linspace(-1, 1, 32, dtype=np.float16).reshape(8, 4, 1, 1),
        v=np.linspace(-0.5, 1, 64, dtype=np.float16).reshape(8, 8, 1, 1),
        scales=[1.0, 1.0, 2.0, 2.0],
        **batch_norm(8),
    )
    model.graph.node[2].name = "island"
    return model


def check_half(model, **options):
    return check(model, tolerance=2**-7, **options)


@pytest.mark.parametrize("op", ISLANDS)
def test_the_casts_around_one_op_are_dropped(op):
    result = check_half(mixed(ISLANDS[op]))
    assert ops(result)["Cast"] == 0
    assert ops(result)[op] == (op != "Pointwise")


@pytest.mark.parametrize("precision", ["keep", "fp16", "fp32"])
def test_a_batch_norm_between_casts_joins_its_conv(precision):
    result = check_half(mixed(NORM), precision=precision)
    assert result.report.fusions["Conv+BatchNorm+Relu"] == 1


def test_another_reader_of_the_widened_input_keeps_its_cast():
    result = check_half(mixed(NORM, "z = Exp(wide)", ", float[?,?,?,?] z"))
    assert ops(result)["Cast"] == 1


def test_a_result_that_is_also_read_in_float32_stays_wide():
    result = check_half(mixed(NORM, outputs=", float[?,?,?,?] b"))
    assert ops(result)["Cast"] == 1  # The conv stores float32 itself.
    assert len(nodes(result, "Pointwise")) == 1


def test_a_cast_to_another_type_keeps_its_rounding():
    result = check_half(mixed(NORM, back="whole = Cast<to=6>(b) narrow = Cast<to=10>(whole)"))
    assert ops(result)["Cast"] == 2


def test_a_node_that_is_asked_to_stay_float32_does():
    result = check_half(mixed(NORM), precision="fp16", keep_fp32=["island"])
    assert ops(result)["Cast"] == 1


def test_a_kept_cast_stops_rounding():
    result = check_half(mixed(NORM), precision="fp16", keep_fp32=["narrow", "r", "y"])
    casts = [attributes(cast)["to"] for cast in nodes(result, "Cast")]
    assert casts == [onnx.TensorProto.FLOAT16]
