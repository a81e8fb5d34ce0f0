"""A default CUDA session, with ONNX Runtime's rewrites on, loads our results and agrees."""

import onnxruntime
import pytest

import onnxfuse
from onnxfuse.ops import schema
from onnxfuse.runtime import native
from tests.support import joined_graphs, rewritten_graphs
from tests.support.graphs import TOLERANCE, assert_close, feeds, run

pytestmark = pytest.mark.gpu

MODELS = rewritten_graphs.MODELS | joined_graphs.MODELS
SIZES = joined_graphs.SIZES | rewritten_graphs.SIZES


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_default_session_loads_runs_and_matches(name, precision, library):
    model = MODELS[name]()
    fused, inputs = onnxfuse.optimize(model, precision=precision).model, feeds(model, SIZES)
    assert any(node.domain == schema.DOMAIN for node in fused.graph.node)
    options = onnxruntime.SessionOptions()
    if library:
        options.register_custom_ops_library(onnxfuse.get_library_path())
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(fused.SerializeToString(), options, providers)
    session.disable_fallback()
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    with native.trace() as launches:
        actual = session.run(None, inputs)
    assert_close(actual, run(model, inputs), TOLERANCE[precision])
    assert bool(launches) == library
    assert [launch.kernel for launch in launches if launch.kernel.startswith("cpu")] == []
