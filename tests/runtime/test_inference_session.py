"""`InferenceSession` and the library's bindings, as far as they go without a GPU."""

import dataclasses
import subprocess
import sys
import threading
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.ops import schema
from onnxfuse.runtime import environment, native, session

CPU = ["CPUExecutionProvider"]
FEED = {"image": np.random.default_rng(0).standard_normal((1, 3, 16, 32), np.float32)}


@pytest.fixture
def no_gpu(monkeypatch):
    machine = dataclasses.replace(environment.inspect(), driver_api=None)
    monkeypatch.setattr(environment, "inspect", lambda: machine)
    monkeypatch.setattr(session, "_cpu_warning", threading.Lock())


@pytest.fixture
def fused(fused_sample):
    return fused_sample("unet").SerializeToString()


@pytest.fixture
def expected(sample):
    return ort.InferenceSession(sample("unet").SerializeToString(), providers=CPU).run(None, FEED)


def test_without_a_gpu_it_runs_the_bodies_and_warns_once(no_gpu, fused, expected, tmp_path):
    (tmp_path / "model.onnx").write_bytes(fused)
    with pytest.warns(RuntimeWarning, match="no NVIDIA driver") as caught:
        sessions = [
            onnxfuse.InferenceSession(tmp_path / "model.onnx"),
            onnxfuse.InferenceSession(fused, cuda_graph=True),
        ]
    assert [warning.filename for warning in caught] == [__file__]
    for each in sessions:
        assert isinstance(each, ort.InferenceSession)
        with native.trace() as launches:
            np.testing.assert_allclose(each.run(None, FEED), expected, atol=1e-5)
        assert (launches, each.get_providers(), each.graph_count) == ([], CPU, 0)


@pytest.mark.parametrize(
    "providers",
    [["CUDAExecutionProvider"], [("CUDAExecutionProvider", {"device_id": 0}), *CPU]],
)
def test_cuda_asked_for_by_name_raises(no_gpu, fused, providers):
    with pytest.raises(onnxfuse.OnnxfuseError, match="no NVIDIA driver"):
        onnxfuse.InferenceSession(fused, providers=providers)


def test_the_cpu_asked_for_by_name_is_silent(no_gpu, fused, expected):
    with warnings.catch_warnings(action="error"):
        on_cpu = onnxfuse.InferenceSession(fused, ort.SessionOptions(), CPU, [{}])
        on_cpu.set_providers(CPU)
    np.testing.assert_allclose(on_cpu.run(["mask"], FEED), expected, atol=1e-5)


class Tensor:
    """Another library's tensor."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


def test_dlpack_tensors_on_the_host_are_accepted(fused, expected):
    on_cpu = onnxfuse.InferenceSession(fused, providers=CPU)
    np.testing.assert_allclose(
        on_cpu.run(None, {"image": Tensor(FEED["image"])}), expected, atol=1e-5
    )
    with pytest.raises(onnxfuse.InputError, match="on GPU 0, but the session runs on the CPU"):
        on_cpu.run(None, {"image": Tensor(FEED["image"], device=(2, 0))})


def test_the_library_registers_once_and_traces_what_it_runs(fused, expected):
    options = session._with_library(session._with_library(None))
    with_library = ort.InferenceSession(fused, options, providers=CPU)
    with native.trace() as launches:
        np.testing.assert_allclose(with_library.run(None, FEED), expected, atol=1e-5)
    nodes = [n for n in onnx.load_from_string(fused).graph.node if n.domain == schema.DOMAIN]
    assert {(run.node, run.op) for run in launches} == {(n.name, n.op_type) for n in nodes}
    assert {run.provider for run in launches} == {"cpu"}
    first = launches[0]
    assert first.flops == 2 * 16 * 32 * 16 * 27
    assert any(kernel.name.startswith("direct") for kernel in native.kernels(first.problem))


def test_the_librarys_errors_become_exceptions():
    assert native.info().version == onnxfuse.__version__
    with pytest.raises(onnxfuse.OnnxfuseError):
        native.kernels("not a problem")
    with pytest.raises(onnxfuse.OnnxfuseError):
        native.launch("not a problem", "direct", [None] * native.LAUNCH_BUFFER_COUNT)


def test_the_library_path_can_be_overridden(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXFUSE_LIBRARY", str(tmp_path / "other.so"))
    with pytest.raises(onnxfuse.OnnxfuseError, match=r"ONNXFUSE_LIBRARY names .*other\.so"):
        onnxfuse.get_library_path()
    (tmp_path / "other.so").write_text("not a library")
    assert onnxfuse.get_library_path() == str(tmp_path / "other.so")
    with pytest.raises(onnxfuse.OnnxfuseError, match="cannot load the native library"):
        native.info()


def test_public_names_are_lazy_and_survive_submodule_imports():
    script = """
import importlib, pkgutil, sys, typer
slow = {"numpy", "onnx", "onnxruntime", "rich"} - set(sys.modules)  # An old typer imports rich.
import onnxfuse, onnxfuse.cli
assert not slow & set(sys.modules), "imported too early"
for module in pkgutil.walk_packages(onnxfuse.__path__, "onnxfuse."):
    importlib.import_module(module.name)
assert all(callable(getattr(onnxfuse, name)) for name in onnxfuse.__all__)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_model_in_memory_is_accepted(fused_sample, expected):
    on_cpu = onnxfuse.InferenceSession(fused_sample("unet"), providers=CPU)
    np.testing.assert_allclose(on_cpu.run(None, FEED), expected, atol=1e-5)
    with pytest.raises(TypeError, match="not int"):
        onnxfuse.InferenceSession(7)


def test_registering_the_library_by_hand_as_well_is_explained(monkeypatch, fused):
    monkeypatch.setattr(environment, "resolve_device", lambda device: device)
    options = ort.SessionOptions()
    options.register_custom_ops_library(onnxfuse.get_library_path())
    with pytest.raises(onnxfuse.InputError, match="do not call register_custom_ops_library"):
        onnxfuse.InferenceSession(fused, options, ["CUDAExecutionProvider"])
