"""Sessions read one copy of the weights. Host memory stands in for the GPU's."""

import ctypes

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.runtime import cuda, lane, session
from onnxfuse.runtime.shared_weights import SharedWeights
from tests.support.graphs import build

FEED = {"image": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    monkeypatch.setattr(lane, "DEVICE", "cpu")
    monkeypatch.setattr(cuda, "synchronize", lambda stream: None)
    monkeypatch.setattr(cuda, "copy", lambda to, source, size, _: ctypes.memmove(to, source, size))


def open_session(model, options):
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
def test_sessions_read_the_shared_copy_and_other_models_do_not(fused_sample, precision):
    model, options = (
        fused_sample("unet", precision).SerializeToString(),
        session._with_library(None),
    )
    expected = open_session(model, options).run(None, FEED)
    weights = SharedWeights(model, options, 0)
    sharing = [open_session(weights.model, options) for _ in range(2)]
    for each in sharing:
        np.testing.assert_array_equal(each.run(None, FEED), expected)
    for value in weights._values.values():
        ctypes.memset(value.data_ptr(), 0, value.tensor_size_in_bytes())
    for each in sharing:
        assert set(each.run(None, FEED)[0].flat) == {0.5}  # the sigmoid of nothing
    np.testing.assert_array_equal(open_session(model, options).run(None, FEED), expected)


def test_a_constant_that_the_runtime_reads_too_is_not_shared():
    original = build("c = Conv(x, w) y = Relu(c)", "float[2,8,5,7] x", w=(8, 8, 1, 1))
    model = onnxfuse.optimize(original).model
    assert SharedWeights(model.SerializeToString(), ort.SessionOptions(), 0)._values
    model.graph.node.append(onnx.helper.make_node("Neg", model.graph.node[0].input[1:2], ["n"]))
    assert not SharedWeights(model.SerializeToString(), ort.SessionOptions(), 0)._values
