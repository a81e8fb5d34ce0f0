"""The ways in for a service, on the GPU: the cache, the patch, bytes and pinned arrays."""

import json
import logging
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.files.protos import copy_of
from onnxfuse.runtime import cuda, native
from tests.gpu.serving import CUDA, assert_identical, image, open_session, run_on_our_kernels
from tests.support.graphs import TOLERANCE, assert_close, run

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::RuntimeWarning")]
CPU = "CPUExecutionProvider"


def test_a_patched_session_runs_our_kernels_and_can_move(sample, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    onnx.save(sample("resnet"), tmp_path / "model.onnx")
    with onnxfuse.patch("fp16", cuda_graph=True):
        session = ort.InferenceSession(tmp_path / "model.onnx", ort.SessionOptions(), [CUDA, CPU])
    assert session.optimization.status == "passed"
    feed = {"image": image()}
    first = run_on_our_kernels(session, feed)
    assert_close(first, run(sample("resnet"), feed), TOLERANCE["fp16"])
    session.set_providers([CPU])
    with native.trace() as launches:
        assert_close(session.run(None, feed), first, TOLERANCE["fp16"])
    assert (launches, session.graph_count) == ([], 0)
    session.set_providers([CUDA])
    for _ in range(2):
        assert_identical(session.run(None, feed), first)
    assert session.graph_count == 1


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_bytes_in_and_float16_out_without_bodies(sample, precision):
    options = {"uint8_input": onnxfuse.Uint8Input((124, 116, 104), 58), "fp16_outputs": True}
    model = onnxfuse.optimize(
        sample("resnet"), precision=precision, function_bodies=False, **options
    ).model
    parity = onnxfuse.verify(sample("resnet"), model, device="cuda")
    assert parity.passed, str(parity)
    assert parity.kernels
    assert not parity.cpu_nodes


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "yolo", "unet"])
def test_float16_bodies_run_on_cuda_without_the_library(sample, name):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    model = onnxfuse.optimize(
        sample(name), precision="fp16", shapes={"image": (1, 3, 64, 64)}
    ).model
    session = ort.InferenceSession(model.SerializeToString(), options, [CUDA])
    feed = {"image": image()}
    assert_close(session.run(None, feed), run(sample(name), feed), TOLERANCE["fp16"])


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_pinned_input_is_read_in_place(fused_sample, cuda_graph):
    model = fused_sample("yolo", "fp16")
    plain, session = open_session(model), open_session(model, cuda_graph=cuda_graph)
    x = onnxfuse.pinned_empty((8, 3, 256, 256))
    assert not x.flags.owndata
    for seed in range(3):
        x[...] = image(8, 256, 256, seed)
        expected = run_on_our_kernels(plain, {"image": x.copy()})
        for given in (x, x.copy()):  # The copy is staged, in pieces.
            assert_identical(session.run(None, {"image": given}), expected)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_lanes_with_sessions_read_one_copy_of_the_weights(sample, precision, caplog):
    original = copy_of(sample("unet"))
    output = original.graph.output[0]
    original.graph.node.append(onnx.helper.make_node("Abs", [output.name], ["left_to_the_runtime"]))
    output.name = "left_to_the_runtime"
    pixels = onnxfuse.Uint8Input(128, 64)
    model = onnxfuse.optimize(original, precision=precision, uint8_input=pixels).model
    session = open_session(model, cuda_graph=True)
    random = np.random.default_rng(0)
    feeds = [{"image": random.integers(0, 256, (n, 32, 48, 3), np.uint8)} for n in (1, 2)]
    with caplog.at_level(logging.INFO, "onnxfuse"):
        assert all(session.run(None, feed)[0].std() > 0 for feed in feeds)
    assert (caplog.messages, session.graph_count) == ([], 2)
    for value in session._graphs._record._sessions._weights._values.values():
        zeros = np.zeros(value.tensor_size_in_bytes(), np.uint8)
        cuda.copy(value.data_ptr(), zeros.ctypes.data, zeros.size, cuda.DEFAULT_STREAM)
        cuda.synchronize(cuda.DEFAULT_STREAM)
    for feed in feeds:
        assert set(session.run(None, feed)[0].flat) == {0.5}  # the sigmoid of nothing


def test_optimize_ends_with_a_timing(sample, tmp_path):
    onnx.save(sample("resnet"), tmp_path / "model.onnx")
    command = [sys.executable, "-m", "onnxfuse", "optimize", tmp_path / "model.onnx", "--json"]
    timing = json.loads(subprocess.check_output(command))["timing"]
    assert timing.keys() == {"original_ms", "optimized_ms"}, timing
    assert min(timing.values()) > 0
