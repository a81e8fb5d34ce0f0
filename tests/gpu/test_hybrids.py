"""Random hybrid networks in a default CUDA session, against the original in float32."""

import onnxruntime
import pytest

import onnxfuse
from onnxfuse.runtime import native
from tests.support.graphs import TOLERANCE, assert_close, run
from tests.support.hybrid_graphs import HybridGraph

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_a_hybrid_network_matches(seed, library):
    graph = HybridGraph(seed)
    model, options = graph.model(), onnxruntime.SessionOptions()
    if library:
        options.register_custom_ops_library(onnxfuse.get_library_path())
    fused = onnxfuse.optimize(model, precision="fp16").model.SerializeToString()
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(fused, options, providers, enable_fallback=False)
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    with native.trace() as launches:
        actual = session.run(None, graph.feeds)
    assert_close(actual, run(model, graph.feeds), TOLERANCE["fp16"])
    assert {launch.provider for launch in launches} <= {"cuda"}
    kernels = [launch.kernel for launch in launches if launch.op == "FusedAttention"]
    assert (
        kernels
        == ["attention_32" if graph.channels <= 32 * graph.heads else "attention_64"] * 2 * library
    )
