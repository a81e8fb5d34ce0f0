"""Runs a model that is in memory, for verify and tune."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from google.protobuf.message import EncodeError

from onnxfuse.errors import OnnxfuseError
from onnxfuse.files.model_io import save_model
from onnxfuse.harness.inputs import Feeds
from onnxfuse.runtime.environment import CPU_PROVIDER, CUDA_PROVIDER
from onnxfuse.runtime.session import InferenceSession

# Failures reach the caller as exceptions; ONNX Runtime need not log them as well.
LOG_FATAL_ONLY = 4
_PROTOBUF_LIMIT_BYTES = (2 << 30) - 1


class RunError(OnnxfuseError):
    """ONNX Runtime could not load or run a model."""


@contextlib.contextmanager
def runtime_errors() -> Iterator[None]:
    """Turns ONNX Runtime's exceptions, which share no base class, into `RunError`."""
    try:
        yield
    except OnnxfuseError:
        raise
    except Exception as error:
        raise RunError(" ".join(str(error).split())) from error


class Runner:
    """A session whose results are by name.

    On the CPU the graph runs as written, with none of ONNX Runtime's rewrites, and fused nodes run
    as their function bodies. On CUDA it runs as it would be served, with the native library.
    """

    def __init__(self, model: onnx.ModelProto, device: str, *, tf32: bool = True) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = LOG_FATAL_ONLY
        providers: list[Any] = [CPU_PROVIDER]
        if device == "cuda":
            # An exhaustive cuDNN search would cost more than the few runs made here.
            settings = {"use_tf32": int(tf32), "cudnn_conv_algo_search": "HEURISTIC"}
            providers.insert(0, (CUDA_PROVIDER, settings))
        else:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # Several of these sessions are alive at once, and idle ones should not burn the cores.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with _loadable(model) as source, runtime_errors():
            self._session = InferenceSession(source, options, providers, enable_fallback=0)

    def run(self, feeds: Feeds, names: Sequence[str] | None = None) -> dict[str, Any]:
        names = names or [output.name for output in self._session.get_outputs()]
        options = ort.RunOptions()
        options.log_severity_level = LOG_FATAL_ONLY
        with runtime_errors():
            values = {name: _as_feed(array) for name, array in feeds.items()}
            return dict(zip(names, self._session.run(names, values, options), strict=True))


def _as_feed(array: Any) -> Any:
    if array.dtype != ml_dtypes.bfloat16:
        return array
    bits = array.view(np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)


@contextlib.contextmanager
def _loadable(model: onnx.ModelProto) -> Iterator[bytes | Path]:
    """The model's bytes, or a temporary file for one too large for a single protobuf."""
    try:
        serialized = model.SerializeToString()
    except (EncodeError, ValueError):
        serialized = None
    if serialized is not None and len(serialized) < _PROTOBUF_LIMIT_BYTES:
        yield serialized
        return
    del serialized
    with tempfile.TemporaryDirectory(prefix="onnxfuse-") as folder:
        save_model(model, Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx")
