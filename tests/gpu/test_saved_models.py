"""The models that earlier releases saved still give their outputs on the CUDA kernels."""

import pytest

import onnxfuse
from tests.compatibility.saved import MODELS, assert_gives_saved_outputs, fused_nodes, label
from tests.gpu.serving import CUDA

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("path", MODELS, ids=label)
def test_a_saved_model_gives_its_outputs(path):
    launches = assert_gives_saved_outputs(onnxfuse.InferenceSession(path, providers=[CUDA]), path)
    ran = {(launch.node, launch.provider) for launch in launches}
    assert ran == {(node.name, "cuda") for node in fused_nodes(path)}
