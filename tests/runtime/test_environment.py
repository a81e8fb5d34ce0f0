"""Each usual set-up fault is named, with its fix."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import onnxfuse
from onnxfuse.runtime import environment
from onnxfuse.runtime.native import Device, LibraryInfo

VERSION = onnxfuse.__version__
HEALTHY = environment.Environment(
    onnxfuse=VERSION,
    python="3.12.0",
    onnx="1.23.0",
    onnxruntime="1.27.0",
    runtime_error=None,
    runtime_packages=("onnxruntime-gpu",),
    providers=("CUDAExecutionProvider", "CPUExecutionProvider"),
    library_path="libonnxfuse.so",
    library=LibraryInfo(VERSION, Device("A100", 80, 108), None),
    library_error=None,
    driver_api=13000,
    missing_libraries=(),
)
CPU_ONLY = {"providers": ("CPUExecutionProvider",)}


def test_a_healthy_machine_has_no_faults():
    assert (HEALTHY.faults, HEALTHY.to_dict()["gpu_ready"]) == ([], True)


@pytest.mark.parametrize(
    ("change", "problem", "fix"),
    [
        ({"driver_api": None}, "no NVIDIA driver", "--gpus all"),
        ({"driver_api": 12080}, "supports CUDA 12.8", "driver 580"),
        ({"onnxruntime": "1.9.0"}, "older than 1.27", "--upgrade"),
        ({"onnxruntime": None, "runtime_error": "gone"}, "does not import (gone)", "uninstall"),
        (CPU_ONLY, "no CUDA provider", "onnxruntime-gpu"),
        (
            {**CPU_ONLY, "runtime_packages": ("onnxruntime", "onnxruntime-gpu")},
            "has overwritten onnxruntime-gpu",
            "pip uninstall -y onnxruntime onnxruntime-gpu",
        ),
        ({"missing_libraries": ("libcublas.so.13",)}, "libcublas.so.13", "[cuda,cudnn]"),
        ({"library": None, "library_error": "not built"}, "not built", "pip install ."),
        ({"library": replace(HEALTHY.library, version="0.0.1")}, "version 0.0.1", "pip install ."),
        ({"library": LibraryInfo(VERSION, None, "no device")}, "no device", "CUDA_VISIBLE_DEVICES"),
        ({"library": LibraryInfo(VERSION, Device("V100", 70, 80), None)}, "than Turing", "7.5"),
    ],
)
def test_a_fault_rules_the_gpu_out(monkeypatch, change, problem, fix):
    machine = replace(HEALTHY, **change)
    [fault] = machine.faults
    assert problem in fault.problem
    assert fix in fault.fix
    monkeypatch.setattr(environment, "inspect", lambda: machine)
    assert environment.resolve_device("auto") == "cpu"
    with pytest.raises(onnxfuse.OnnxfuseError, match="cannot run on CUDA"):
        environment.resolve_device("CUDA")


def test_missing_cudnn_is_reported_but_leaves_the_gpu_in_use():
    machine = replace(HEALTHY, missing_libraries=("libcudnn.so.9",))
    assert ["cuDNN" in fault.problem for fault in machine.faults] == [True]
    assert machine.obstacle is None


def test_cuda_libraries_are_found_in_any_folder_of_the_import_path(monkeypatch, tmp_path):
    cuda, cudnn = tmp_path / "a/nvidia/cu13/lib", tmp_path / "b/nvidia/cudnn/lib"
    for library in (cuda / "libcudart.so.13", cudnn / "libcudnn.so.9"):
        library.parent.mkdir(parents=True)
        library.touch()
        monkeypatch.syspath_prepend(library.parents[3])
    searched = []
    runtime = SimpleNamespace(preload_dlls=lambda directory, **_: searched.append(directory))
    environment._load_cuda_libraries(runtime)
    assert searched == [str(cuda), str(cudnn)]


def test_an_old_onnx_is_reported_but_leaves_the_gpu_in_use():
    machine = replace(HEALTHY, onnx="1.17.0")
    assert [fault.problem for fault in machine.faults] == ["onnx 1.17.0 is older than 1.22"]
    assert machine.obstacle is None
