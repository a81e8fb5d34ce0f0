"""Results survive ONNX Runtime's default rewrites, and have barriers only where they need them."""

import pytest

from tests.support.graphs import ALL_MODES, build, check, ops
from tests.support.rewritten_graphs import MODELS, SIZES, norm, recognizer


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_result_survives_the_rewrites(name, precision):
    check(MODELS[name](), SIZES, precision=precision, modes=ALL_MODES)


@pytest.mark.parametrize("kept", [["m", "d"], ["[mdpveqn]"], ["[mdpveqngy]"]])
def test_a_norm_that_is_partly_kept_in_float32_loads(kept):
    check(norm(17, centred=True), precision="fp16", keep_fp32=kept, modes=ALL_MODES)


def test_no_bfloat16_cast_feeds_a_norm_that_the_cuda_provider_fuses():
    graph = check(MODELS["rms norm"](), precision="bf16").model.graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    assert {makers[n.input[0]] for n in graph.node if n.op_type in ("Pow", "Div")} == {"Squeeze"}


def test_products_that_onnx_runtime_fuses_safely_get_no_barrier():
    attention = "c = Conv(x, w) t = Transpose<perm=[1,2,3,0]>(c) y = MatMul(t, k)"
    for model, precision in (
        (build(attention, w=(8, 4, 1, 1), k=(8, 5, 2, 3)), "fp16"),
        (recognizer([2, 0, 1]), "keep"),
        (norm(17, centred=True), "fp16"),
    ):
        assert "Unsqueeze" not in ops(check(model, SIZES, precision=precision, modes=ALL_MODES))
