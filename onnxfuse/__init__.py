"""Fuses the convolution chains of ONNX models and runs them on fast CUDA kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxfuse.adoption.patching import patch
    from onnxfuse.adoption.session import InferenceSession
    from onnxfuse.calibration.optimize import optimize
    from onnxfuse.errors import InputError, OnnxfuseError
    from onnxfuse.ir.interface import Uint8Input
    from onnxfuse.measure.benchmark import bench
    from onnxfuse.measure.tuning import tune
    from onnxfuse.parity.check import verify
    from onnxfuse.runtime.library import get_library_path
    from onnxfuse.runtime.pinned import pinned_empty

__version__ = "0.1.0"

__all__ = [
    "InferenceSession",
    "InputError",
    "OnnxfuseError",
    "Uint8Input",
    "bench",
    "get_library_path",
    "optimize",
    "patch",
    "pinned_empty",
    "tune",
    "verify",
]

# Names load on first use, so that `onnxfuse --help` imports neither onnx nor ONNX Runtime. No
# submodule may share a name with one of them: importing it would replace the function.
_HOMES = {
    "InferenceSession": "adoption.session",
    "InputError": "errors",
    "OnnxfuseError": "errors",
    "Uint8Input": "ir.interface",
    "bench": "measure.benchmark",
    "get_library_path": "runtime.library",
    "optimize": "calibration.optimize",
    "patch": "adoption.patching",
    "pinned_empty": "runtime.pinned",
    "tune": "measure.tuning",
    "verify": "parity.check",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
