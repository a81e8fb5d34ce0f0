"""One recorded run of a model, with a stream and buffers of its own.

ONNX Runtime's own capture does not fit. It keeps a graph per thread, and captures in global mode,
which fails other threads' allocations. So a run is recorded here, on a stream of our own, with
ONNX Runtime told neither to capture nor to wait.

A graph holds raw pointers into its session: the arena, staging buffers, cached constants. A later
run at another shape may free or rewrite those, so each lane has a session to itself, which never
runs again once it is recorded.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import cuda, pinned

_DEVICE = "cuda"
# The CPU stages one piece of an input while the GPU fetches the one before it.
_PIECE_BYTES = 4 << 20

# By device. A session uses its stream until the moment it is collected, so streams are reused
# and never destroyed.
_idle_streams: dict[int, list[int]] = {}

# By ONNX element type. NumPy has no bfloat16, so those tensors come and go only through DLPack.
DTYPES: dict[int, np.dtype[Any]] = {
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

# The name, element type and shape of each input.
Signature = tuple[tuple[str, int, tuple[int, ...]], ...]
SessionFactory = Callable[[int], ort.InferenceSession]


class NotCapturableError(OnnxfuseError):
    """The model cannot be replayed as a graph at any input shape."""


def allocate(shape: Sequence[int], element_type: int, device_id: int) -> ort.OrtValue:
    return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element_type, _DEVICE, device_id)


class _Buffer:
    """Device memory at a fixed address, with what a replay needs of it read in advance."""

    def __init__(self, shape: Sequence[int], element_type: int, device_id: int) -> None:
        self.value = allocate(shape, element_type, device_id)
        self.shape, self.element_type = tuple(shape), element_type
        self._address: int = self.value.data_ptr()
        self._size_bytes: int = self.value.tensor_size_in_bytes()

    @cached_property
    def _stage(self) -> tuple[np.ndarray[Any, Any], int]:
        """Pinned bytes of the same size, and their address."""
        stage = pinned.allocate([self._size_bytes], np.uint8)
        return stage, stage.ctypes.data

    def fill(self, source: int, stream: int) -> None:
        if not cuda.is_pageable(source):
            cuda.copy(self._address, source, self._size_bytes, stream)
            return
        # The driver would stage it too, but for one thread at a time.
        _, stage = self._stage
        for start in range(0, self._size_bytes, _PIECE_BYTES):
            size = min(_PIECE_BYTES, self._size_bytes - start)
            ctypes.memmove(stage + start, source + start, size)
            cuda.copy(self._address + start, stage + start, size, stream)

    def copy_to(self, target: int, stream: int) -> None:
        if self._size_bytes:
            cuda.copy(target, self._address, self._size_bytes, stream)

    def fetch(self, stream: int) -> np.ndarray[Any, Any]:
        """An array that holds the values once the stream is done, until the next fetch."""
        stage, address = self._stage
        self.copy_to(address, stream)
        return np.ndarray(self.shape, DTYPES[self.element_type], stage)


class _Handles:
    """What a graph must give back."""

    def __init__(self, device_id: int, factory: SessionFactory) -> None:
        self._factory = factory  # It holds the weights.
        self._idle_streams = _idle_streams.setdefault(device_id, [])
        self.stream = self._idle_streams.pop() if self._idle_streams else cuda.create_stream()
        self.graph: int | None = None
        self.session: ort.InferenceSession | None = None

    def release(self) -> None:
        # After a device fault the call fails too, and there is nobody to tell.
        with cuda.capture_lock, contextlib.suppress(cuda.CudaError):
            if self.graph is not None:
                cuda.destroy_graph(self.graph)
            self.session = None
            self._idle_streams.append(self.stream)


class Lane:
    """It serves one call at a time."""

    def __init__(
        self,
        open_session: SessionFactory,
        device_id: int,
        signature: Signature,
        feeds: Mapping[str, Any],
    ) -> None:
        cuda.set_device(device_id)
        self._device_id = device_id
        self._inputs = {name: _Buffer(shape, kind, device_id) for name, kind, shape in signature}
        self._outputs: dict[str, _Buffer] = {}
        self._handles = _Handles(device_id, open_session)
        # Not at exit, when a daemon thread may still be replaying.
        weakref.finalize(self, self._handles.release).atexit = False
        self._record(open_session(self._handles.stream), feeds)

    def _record(self, session: ort.InferenceSession, feeds: Mapping[str, Any]) -> None:
        stream, self._handles.session = self._handles.stream, session
        _require_device_tensors(session)
        if self._inputs.keys() != {value.name for value in session.get_inputs()}:
            raise NotCapturableError("the inputs override an initializer or omit an optional value")
        binding = session.io_binding()
        for name, buffer in self._inputs.items():
            binding.bind_ortvalue_input(name, buffer.value)
        self._copy_in(feeds)
        cuda.synchronize(stream)

        # The first run finds the shapes. It takes more memory than the planned runs after it.
        first, options = ort.RunOptions(), ort.RunOptions()
        first.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._arena())
        for each in (first, options):
            each.add_run_config_entry("gpu_graph_id", "-1")
        names = [output.name for output in session.get_outputs()]
        for name in names:
            binding.bind_output(name, _DEVICE, self._device_id)
        session.run_with_iobinding(binding, first)
        found = [(value.shape(), value.element_type()) for value in binding.get_outputs()]
        binding.clear_binding_outputs()
        for name, (shape, element_type) in zip(names, found, strict=True):
            self._outputs[name] = _Buffer(shape, element_type, self._device_id)
            binding.bind_ortvalue_output(name, self._outputs[name].value)

        # Nothing may be allocated while recording, and the arena settles on its second run.
        for each in (first, options, options):
            session.run_with_iobinding(binding, each)
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._handles.graph = cuda.capture(
            stream, lambda: session.run_with_iobinding(binding, options)
        )

    def _arena(self) -> str:
        return f"{'gpu' if _DEVICE == 'cuda' else _DEVICE}:{self._device_id}"

    def can_return(self, names: Sequence[str], on_gpu: bool) -> bool:
        return all(
            name in self._outputs and (on_gpu or self._outputs[name].element_type in DTYPES)
            for name in names
        )

    def replay(self, names: Sequence[str], feeds: Mapping[str, Any], on_gpu: bool) -> list[Any]:
        """Results are copied to fresh memory, so that the next replay cannot overwrite them."""
        stream, graph = self._handles.stream, self._handles.graph
        assert graph is not None
        results = []
        cuda.set_device(self._device_id)
        try:
            self._copy_in(feeds)
            cuda.launch_graph(graph, stream)
            for buffer in map(self._outputs.__getitem__, names):
                if on_gpu:
                    results.append(allocate(buffer.shape, buffer.element_type, self._device_id))
                    buffer.copy_to(results[-1].data_ptr(), stream)
                else:
                    results.append(buffer.fetch(stream))
        finally:
            cuda.synchronize(stream)
        return results if on_gpu else [result.copy() for result in results]

    def _copy_in(self, feeds: Mapping[str, Any]) -> None:
        for name, buffer in self._inputs.items():
            value = feeds[name]
            source = value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()
            buffer.fill(source, self._handles.stream)


def _require_device_tensors(session: ort.InferenceSession) -> None:
    """A value that ONNX Runtime reads on the host would be frozen into the graph."""
    values = [*session.get_inputs(), *session.get_outputs()]
    places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
    for value, place in zip(values, places, strict=True):
        memory = place.name.lower() if place is not None else ""
        if "cpu" in memory or "pinned" in memory or not value.type.startswith("tensor"):
            raise NotCapturableError(f"{value.name!r} is not a tensor on the GPU")
