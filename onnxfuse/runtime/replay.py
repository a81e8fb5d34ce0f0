"""CUDA graphs behind a plain `run()`: one per input signature, usable from any thread.

ONNX Runtime's own capture does not fit. It keeps a graph per thread, and captures in global mode,
which fails other threads' allocations. So a run is recorded here, on a stream of our own, with
ONNX Runtime told neither to capture nor to wait.

A graph holds raw pointers into its session: the arena, staging buffers, cached constants. A later
run at another shape may free or rewrite those, so each graph has a session to itself, which never
runs again once it is recorded.
"""

import contextlib
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import cuda

# Creating a CUDA session waits for the whole device, which would break a capture in progress.
capture_lock = threading.RLock()

_DEVICE = "cuda"
_log = logging.getLogger(__name__)

# By device. A session uses its stream until the moment it is collected, so streams are reused
# and never destroyed.
_idle_streams: dict[int, list[int]] = {}

# Another thread's device-wide wait can spoil a capture, so one failure proves nothing.
_MAX_FAILURES = 3

# By ONNX element type. NumPy has no bfloat16, so those tensors come and go only through DLPack.
_DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in {
        1: "float32",
        2: "uint8",
        3: "int8",
        4: "uint16",
        5: "int16",
        6: "int32",
        7: "int64",
        9: "bool",
        10: "float16",
        11: "float64",
        12: "uint32",
        13: "uint64",
    }.items()
}
_ELEMENT_TYPES = {dtype: code for code, dtype in _DTYPES.items()}

# The name, element type and shape of each input.
Signature = tuple[tuple[str, int, tuple[int, ...]], ...]
SessionFactory = Callable[[int], ort.InferenceSession]


class NotCapturableError(OnnxfuseError):
    """The model cannot be replayed as a graph at any input shape."""


@dataclass(frozen=True)
class _Buffer:
    """Device memory at a fixed address, with what a replay needs of it read in advance."""

    value: ort.OrtValue
    address: int
    size_bytes: int
    shape: tuple[int, ...]
    element_type: int

    @staticmethod
    def allocate(shape: Sequence[int], element_type: int, device_id: int) -> "_Buffer":
        value = _allocate(shape, element_type, device_id)
        size_bytes = value.tensor_size_in_bytes()
        return _Buffer(value, value.data_ptr(), size_bytes, tuple(shape), element_type)


def _allocate(shape: Sequence[int], element_type: int, device_id: int) -> ort.OrtValue:
    return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element_type, _DEVICE, device_id)


class _Handles:
    """What a graph must give back."""

    def __init__(self, device_id: int) -> None:
        self._idle_streams = _idle_streams.setdefault(device_id, [])
        self.stream = self._idle_streams.pop() if self._idle_streams else cuda.create_stream()
        self.graph: int | None = None
        self.session: ort.InferenceSession | None = None

    def release(self) -> None:
        # After a device fault the call fails too, and there is nobody to tell.
        with capture_lock, contextlib.suppress(cuda.CudaError):
            if self.graph is not None:
                cuda.destroy_graph(self.graph)
            self.session = None
            self._idle_streams.append(self.stream)


class Graph:
    """One recorded run, and the buffers that it reads and writes."""

    def __init__(self, open_session: SessionFactory, device_id: int) -> None:
        cuda.set_device(device_id)
        self._device_id = device_id
        self._lock = threading.Lock()
        self._inputs: dict[str, _Buffer] = {}
        self._outputs: dict[str, _Buffer] = {}
        self._handles = _Handles(device_id)
        self._open_session = open_session
        # Not at exit, when a daemon thread may still be replaying.
        weakref.finalize(self, self._handles.release).atexit = False

    def record(self, signature: Signature, feeds: Mapping[str, Any]) -> None:
        stream = self._handles.stream
        session = self._handles.session = self._open_session(stream)
        _require_device_tensors(session)
        if {name for name, _, _ in signature} != {value.name for value in session.get_inputs()}:
            raise NotCapturableError("the inputs override an initializer or omit an optional value")
        binding = session.io_binding()
        for name, element_type, shape in signature:
            self._inputs[name] = _Buffer.allocate(shape, element_type, self._device_id)
            binding.bind_ortvalue_input(name, self._inputs[name].value)
        self._copy_in(feeds)
        cuda.synchronize(stream)

        options = ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", "-1")
        names = [output.name for output in session.get_outputs()]
        for name in names:
            binding.bind_output(name, _DEVICE, self._device_id)
        session.run_with_iobinding(binding, options)
        found = [(value.shape(), value.element_type()) for value in binding.get_outputs()]
        binding.clear_binding_outputs()
        for name, (shape, element_type) in zip(names, found, strict=True):
            self._outputs[name] = _Buffer.allocate(shape, element_type, self._device_id)
            binding.bind_ortvalue_output(name, self._outputs[name].value)

        # Nothing may be allocated while recording, and the arena settles on its second run.
        for _ in range(2):
            session.run_with_iobinding(binding, options)
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._handles.graph = cuda.capture(
            stream, lambda: session.run_with_iobinding(binding, options)
        )

    def can_return(self, names: Sequence[str], on_gpu: bool) -> bool:
        return all(
            name in self._outputs and (on_gpu or self._outputs[name].element_type in _DTYPES)
            for name in names
        )

    def replay(self, names: Sequence[str], feeds: Mapping[str, Any], on_gpu: bool) -> list[Any]:
        """Results are copied to fresh memory, so that the next replay cannot overwrite them."""
        stream, graph = self._handles.stream, self._handles.graph
        assert graph is not None
        results = []
        with self._lock:
            cuda.set_device(self._device_id)
            try:
                self._copy_in(feeds)
                cuda.launch_graph(graph, stream)
                for buffer in map(self._outputs.__getitem__, names):
                    if on_gpu:
                        result = _allocate(buffer.shape, buffer.element_type, self._device_id)
                    else:
                        result = np.empty(buffer.shape, _DTYPES[buffer.element_type])
                    results.append(result)
                    if buffer.size_bytes:
                        cuda.copy(_address(result), buffer.address, buffer.size_bytes, stream)
            finally:
                cuda.synchronize(stream)
        return results

    def _copy_in(self, feeds: Mapping[str, Any]) -> None:
        for name, buffer in self._inputs.items():
            source = _address(feeds[name])
            cuda.copy(buffer.address, source, buffer.size_bytes, self._handles.stream)


class GraphCache:
    """Keeps a graph for each of the first `limit` signatures. Others are left to a plain run."""

    def __init__(self, open_session: SessionFactory, device_id: int, limit: int) -> None:
        self._open_session = open_session
        self._device_id = device_id
        self._limit = limit
        self._graphs: dict[Signature, Graph] = {}
        self._failures = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def replay(
        self, names: Sequence[str], feeds: Mapping[str, Any], on_gpu: bool
    ) -> list[Any] | None:
        """The results, or None if no graph serves these inputs."""
        feeds = {name: _dense(value) for name, value in feeds.items()}
        graph = self._graphs.get(_signature(feeds))
        if graph is None or not graph.can_return(names, on_gpu):
            return None
        return graph.replay(names, feeds, on_gpu)

    def learn(self, feeds: Mapping[str, Any]) -> None:
        """Records a graph for inputs that have just run correctly, if there is room for one."""
        if not self._has_room():
            return
        feeds = {name: _dense(value) for name, value in feeds.items()}
        signature = _signature(feeds)
        if not signature:
            return
        with capture_lock:
            if signature in self._graphs or not self._has_room():
                return
            try:
                graph = Graph(self._open_session, self._device_id)
                graph.record(signature, feeds)
            except Exception as error:
                _log.info("could not record a CUDA graph for %s: %s", signature, str(error))
                final = isinstance(error, NotCapturableError)
                self._failures = _MAX_FAILURES if final else self._failures + 1
                if self._failures == _MAX_FAILURES:
                    message = f"running without a CUDA graph: {' '.join(str(error).split())}"
                    warnings.warn(message, RuntimeWarning, stacklevel=3)
            else:
                self._graphs[signature] = graph
                self._failures = 0

    def _has_room(self) -> bool:
        return len(self._graphs) < self._limit and self._failures < _MAX_FAILURES


def _dense(value: Any) -> Any:
    return np.asarray(value, order="C") if isinstance(value, np.ndarray) else value


def _address(value: Any) -> int:
    return int(value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr())


def _signature(feeds: Mapping[str, Any]) -> Signature:
    """Empty for inputs that a graph cannot take: strings, sequences and empty tensors."""
    entries = []
    for name, value in feeds.items():
        if isinstance(value, np.ndarray) and value.dtype in _ELEMENT_TYPES:
            entries.append((name, _ELEMENT_TYPES[value.dtype], value.shape))
        elif isinstance(value, ort.OrtValue) and value.is_tensor():
            entries.append((name, value.element_type(), tuple(value.shape())))
        else:
            return ()
        if 0 in entries[-1][2]:
            return ()
    return tuple(sorted(entries))


def _require_device_tensors(session: ort.InferenceSession) -> None:
    """A value that ONNX Runtime reads on the host would be frozen into the graph."""
    values = [*session.get_inputs(), *session.get_outputs()]
    places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
    for value, place in zip(values, places, strict=True):
        memory = place.name.lower() if place is not None else ""
        if "cpu" in memory or "pinned" in memory or not value.type.startswith("tensor"):
            raise NotCapturableError(f"{value.name!r} is not a tensor on the GPU")
