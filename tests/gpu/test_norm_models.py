"""Models with group and instance norms on the GPU, against the original in true float32."""

import pytest

import onnxfuse
from onnxfuse.ops import schema
from tests.support.graphs import feeds
from tests.support.norm_graphs import BLOCKS, EMBEDDED, SPELLINGS, between_convs, with_embedding

pytestmark = pytest.mark.gpu


def assert_parity(model, precision, inputs=None):
    fused = onnxfuse.optimize(model, precision=precision).model
    result = onnxfuse.verify(model, fused, inputs=inputs or feeds(model), device="cuda")
    assert result.passed, f"{result}\nkernels: {result.kernels}"
    ours = [node.name for node in fused.graph.node if node.domain == schema.DOMAIN]
    assert (sorted(result.gpu_nodes), result.cpu_nodes) == (sorted(ours), ())


@pytest.mark.parametrize("block", ["residual after", "adain", "chosen style", "concat", "tokens"])
def test_blocks(block):
    assert_parity(between_convs(*BLOCKS[block]), "fp16")


@pytest.mark.parametrize("case", EMBEDDED)
def test_embeddings(case):
    assert_parity(with_embedding(EMBEDDED[case]), "fp16")


@pytest.mark.parametrize(("axes", "precision"), [(1, "fp32"), (2, "bf16"), (3, "fp16")])
def test_open_sizes(axes, precision):
    model = between_convs(SPELLINGS["torch"][0], axes=axes, is_open=True)
    assert_parity(model, precision, feeds(model, {"n": 3, "d": 4, "h": 19, "w": 33}))
