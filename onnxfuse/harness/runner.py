"""Runs a model, with its results by name.

onnx is slow to import, and a child process that only runs files does without it.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from onnxfuse.errors import OnnxfuseError
from onnxfuse.files.atomic import scratch_folder
from onnxfuse.harness.arrays import Array
from onnxfuse.runtime.environment import CPU_PROVIDER, CUDA_PROVIDER
from onnxfuse.runtime.library import get_library_path
from onnxfuse.runtime.session import InferenceSession

if TYPE_CHECKING:
    import onnx

# Failures reach the caller as exceptions; ONNX Runtime need not log them as well.
LOG_FATAL_ONLY = 4
_ONNX_BFLOAT16 = 16


class RunError(OnnxfuseError):
    """ONNX Runtime could not load or run a model."""


class LoadError(RunError):
    """It could not load the model, whatever the inputs."""


@contextlib.contextmanager
def runtime_errors(kind: type[RunError] = RunError) -> Iterator[None]:
    """Turns ONNX Runtime's exceptions, which share no base class, into `RunError`."""
    try:
        yield
    except OnnxfuseError:
        raise
    except Exception as error:
        raise kind(" ".join(str(error).split())) from error


class Runner:
    """A session for a few runs.

    On CUDA the model runs as it would be served, with the native library. On the CPU fused nodes
    run as their function bodies unless `library` is set, and ONNX Runtime's rewrites are off
    unless `rewrites` is.
    """

    def __init__(
        self,
        model: "onnx.ModelProto | Path",
        device: str,
        *,
        tf32: bool = True,
        rewrites: bool = False,
        library: bool = False,
    ) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = LOG_FATAL_ONLY
        providers: list[Any] = [CPU_PROVIDER]
        if device == "cuda":
            # An exhaustive cuDNN search would cost more than the few runs made here.
            settings = {"use_tf32": int(tf32), "cudnn_conv_algo_search": "HEURISTIC"}
            providers.insert(0, (CUDA_PROVIDER, settings))
        else:
            _spare_the_cpu(options)
            if not rewrites:
                options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            if library:
                options.register_custom_ops_library(get_library_path())
        with _loadable(model) as source, runtime_errors(LoadError):
            self._session = InferenceSession(source, options, providers, enable_fallback=0)

    def run(self, feeds: Mapping[str, Array], names: Sequence[str] | None = None) -> dict[str, Any]:
        names = names or [output.name for output in self._session.get_outputs()]
        options = ort.RunOptions()
        options.log_severity_level = LOG_FATAL_ONLY
        with runtime_errors():
            values = {name: _as_feed(array) for name, array in feeds.items()}
            return dict(zip(names, self._session.run(names, values, options), strict=True))


def _spare_the_cpu(options: ort.SessionOptions) -> None:
    """Holds a tensor only while it is needed, and each weight once. No result changes."""
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    # The default order converts every weight before the first layer runs.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")


def _as_feed(array: Any) -> Any:
    if array.dtype.name != "bfloat16":
        return array
    bits = array.view(np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_BFLOAT16)


@contextlib.contextmanager
def _loadable(model: "onnx.ModelProto | Path") -> Iterator["onnx.ModelProto | Path"]:
    """The model, or a temporary file for one that may be too large for a single protobuf."""
    with contextlib.ExitStack() as stack:
        if not isinstance(model, Path):
            from onnxfuse.files.model_io import needs_external_data, save_model

            if needs_external_data(model):
                path = stack.enter_context(scratch_folder()) / "model.onnx"
                save_model(model, path)
                model = path
        yield model
