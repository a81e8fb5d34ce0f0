"""A run whose tensors are moved out of the arena gives the same results, in little memory."""

import ctypes

import numpy as np
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.runtime import models, native, session
from tests.support.graphs import build

GUARD = 4096


@pytest.fixture(autouse=True)
def ended():
    yield
    native.call("OnnxfuseEndRelocation")


def has_only_our_kernels(model):
    return models.has_only_our_kernels(model.SerializeToString())


class Relocated:
    """On the library's CPU kernels, which go through the same adapters."""

    def __init__(self, model, inputs):
        options = session._with_library(None)
        self.session = ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self.expected = self.session.run(None, inputs)
        self.outputs = [np.zeros_like(y) for y in self.expected]
        self.binding = self.session.io_binding()
        for name, x in inputs.items():
            self.binding.bind_cpu_input(name, x)
        for value, y in zip(self.session.get_outputs(), self.outputs, strict=True):
            self.binding.bind_ortvalue_output(value.name, ort.OrtValue.ortvalue_from_numpy(y))
        bound = [y.ctypes.data for y in self.outputs]
        native.call("OnnxfuseStartRelocation", (ctypes.c_void_p * len(bound))(*bound), len(bound))
        self.run()
        self.size = native.call("OnnxfusePlanRelocation")["bytes"]
        self.memory = np.full(self.size + 2 * GUARD, 0xFF, np.uint8)
        self.start = GUARD - self.memory.ctypes.data % 256
        native.call("OnnxfuseRelocate", ctypes.c_void_p(self.memory.ctypes.data + self.start))

    def run(self):
        for y in self.outputs:
            y.fill(np.nan)
        self.session.run_with_iobinding(self.binding)


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "yolo"])
def test_results_stay_the_same_and_inside_the_planned_memory(fused_sample, name):
    model = fused_sample(name, "fp16")
    assert has_only_our_kernels(model)
    x = np.random.default_rng(0).standard_normal((2, 3, 32, 48), np.float32)
    moved = Relocated(model, {"image": x})
    moved.run()
    for actual, expected in zip(moved.outputs, moved.expected, strict=True):
        np.testing.assert_array_equal(actual, expected)
    touched = np.flatnonzero(moved.memory != 0xFF) - moved.start
    assert 0 <= touched[0] < 256
    assert moved.size - 512 < touched[-1] < moved.size


def chain():
    body = "a = Conv(x, w) b = Conv(a, w) c = Conv(b, w) d = Conv(c, w) y = Conv(d, w)"
    return onnxfuse.optimize(build(body, "float[n,8,4,8] x", w=(8, 8, 1, 1))).model


def test_a_chain_needs_two_tensors_and_refuses_a_run_of_another_size():
    moved = Relocated(chain(), {"x": np.ones((1, 8, 4, 8), np.float32)})
    assert moved.size == 2 * 8 * 4 * 8 * 4
    with pytest.raises(Exception, match="differs from the one that its memory was planned from"):
        moved.session.run(None, {"x": np.ones((2, 8, 4, 8), np.float32)})


def test_any_kernel_of_the_runtimes_rules_it_out(sample):
    assert has_only_our_kernels(chain())
    assert not has_only_our_kernels(sample("resnet"))
    model = build("a = Conv(x, w) y = Sin(a)", "float[1,8,4,8] x", w=(8, 8, 1, 1))
    assert not has_only_our_kernels(onnxfuse.optimize(model).model)
