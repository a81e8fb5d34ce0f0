"""`patch` reaches the sessions that other code builds, and nothing else."""

import dataclasses
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession as ImportedEarlier

import onnxfuse
from onnxfuse.runtime import environment, session
from tests.support.graphs import TOLERANCE, assert_close, build

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FEED = {"x": np.random.default_rng(0).standard_normal((2, 8, 5, 7), np.float32)}
# Folding its constant takes a session of the optimizer's own.
MODEL = build("k = Tanh(w) c = Conv(x, k) y = Relu(c)", "float[2,8,5,7] x", w=(8, 8, 3, 3))
BYTES = MODEL.SerializeToString()


def test_sessions_are_ours_inside_the_block_and_the_runtimes_own_outside():
    before = ort.InferenceSession(BYTES, providers=[CPU])
    with onnxfuse.patch("fp16", providers=[CPU]):
        inside = [
            ImportedEarlier(BYTES),
            ort.InferenceSession(path_or_bytes=BYTES, providers=[CUDA]),
        ]
        assert isinstance(before, ort.InferenceSession)
    assert type(ort.InferenceSession(BYTES, providers=[CPU])) is ImportedEarlier
    assert [each.optimization.was_cached for each in inside] == [False, True]
    for each in inside:
        assert isinstance(each, onnxfuse.InferenceSession)
        assert "(precision: fp16)" in each.optimization.report
        assert_close(each.run(None, FEED), before.run(None, FEED), TOLERANCE["fp16"])


def test_the_latest_patch_decides_until_it_is_undone():
    def precision():
        return ort.InferenceSession(BYTES).optimization.report.split("precision: ")[1][:4]

    outer = onnxfuse.patch(providers=[CPU])
    try:
        with onnxfuse.patch("fp16", providers=[CPU]) as inner:
            assert precision() == "fp16"
            inner.undo()
            assert precision() == "keep"
        assert precision() == "keep"
    finally:
        outer.undo()


def test_a_session_that_asks_for_another_provider_keeps_its_model():
    with onnxfuse.patch("fp16"), pytest.warns(RuntimeWarning, match="keeps its model as it is"):
        assert ort.InferenceSession(BYTES, providers=[CPU]).optimization is None


def test_without_a_gpu_a_session_that_asks_for_cuda_goes_to_the_cpu(monkeypatch):
    machine = dataclasses.replace(environment.inspect(), driver_api=None)
    monkeypatch.setattr(environment, "inspect", lambda: machine)
    monkeypatch.setattr(session, "_cpu_warning", threading.Lock())
    with onnxfuse.patch("fp16"), pytest.warns(RuntimeWarning, match="no NVIDIA driver"):
        found = ort.InferenceSession(BYTES, providers=[(CUDA, {"device_id": 0}), CPU])
    found.set_providers([CUDA])
    assert (found.optimization, found.get_providers()) == (None, [CPU])


def test_what_only_the_runtime_can_load_or_save_is_left_to_it(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with onnxfuse.patch("fp16", providers=[CPU]):
        saving = ort.InferenceSession(BYTES, options)
        with pytest.warns(RuntimeWarning, match="cannot be optimized"):
            loading = ort.InferenceSession(tmp_path / "model.ort")
    assert saving.optimization is loading.optimization is None
    np.testing.assert_array_equal(loading.run(None, FEED), saving.run(None, FEED))


def test_set_providers_keeps_the_model_the_options_and_the_fallback(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxfuse.files.model_io.EXTERNAL_DATA_BYTES", 100)
    onnx.save(MODEL, tmp_path / "model.onnx")
    options = session._with_library(ort.SessionOptions())  # as a CUDA session leaves them
    options.add_session_config_entry("mine", "1")
    found = onnxfuse.InferenceSession(tmp_path / "model.onnx", options, [CPU], precision="fp16")
    before = found.run(None, FEED)
    found.disable_fallback()
    found.set_providers([CPU], [{}])
    with onnxfuse.runtime.native.trace() as launches:
        np.testing.assert_array_equal(found.run(None, FEED), before)
    assert (launches, found._enable_fallback) == ([], False)
    assert found.get_session_options().get_session_config_entry("mine") == "1"


def test_a_bad_argument_is_refused_before_anything_is_patched():
    for options in ({"precision": "half"}, {"providers": CUDA}):
        with pytest.raises(onnxfuse.InputError):
            onnxfuse.patch(**options)
    assert type(ort.InferenceSession(BYTES, providers=[CPU])) is ImportedEarlier


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_model_with_nothing_to_gain_runs_as_it_is(cache):
    dense = build("y = MatMul(x, w)", "float[2,8,5,7] x", w=(7, 7))
    for model in (dense, onnxfuse.optimize(MODEL, precision="fp16").model):
        expected = ort.InferenceSession(model.SerializeToString(), providers=[CPU]).run(None, FEED)
        with onnxfuse.patch("fp16", providers=[CPU]):
            found = ort.InferenceSession(model.SerializeToString())
        np.testing.assert_array_equal(found.run(None, FEED), expected)
        assert found.optimization is None
    assert not cache.exists()
