"""One recorded run of a model, with a stream and buffers of its own."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import cuda, native, pinned

DEVICE = "cuda"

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
#: Makes the graph of a lane whose inputs are filled.
RecordLane = Callable[["Lane"], None]


class NotCapturableError(OnnxfuseError):
    """The model cannot be replayed as a graph at any input shape."""


class Transfer(ctypes.Structure):
    """As in custom_ops/api/lanes.cpp."""

    _fields_ = (
        ("device", ctypes.c_void_p),
        ("stage", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("caller", ctypes.c_void_p),
    )


class Memory:
    """On the current GPU. ONNX Runtime's allocator would grow by doubling, and never shrink."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.address = cuda.allocate(max(size_bytes, 1))
        weakref.finalize(self, _free, self.address).atexit = False


def _free(address: int) -> None:
    with cuda.capture_lock, contextlib.suppress(cuda.CudaError):
        cuda.free(address)


class Buffer(Memory):
    """A tensor at a fixed address, and pinned memory to copy through."""

    def __init__(self, shape: Sequence[int], element_type: int, size_bytes: int) -> None:
        super().__init__(size_bytes)
        self.shape, self.element_type = tuple(shape), element_type
        self._stage = pinned.allocate([size_bytes], np.uint8)
        self._fields = (self.address, self._stage.ctypes.data, size_bytes)

    def transfer(self, value: Any) -> tuple[int, ...]:
        """The fields of a Transfer to or from an array or an OrtValue."""
        caller = value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()
        return (*self._fields, caller)


def _size_bytes(value: Any) -> int:
    return int(value.nbytes if isinstance(value, np.ndarray) else value.tensor_size_in_bytes())


class _Handles:
    """What a graph must give back."""

    def __init__(self, device_id: int) -> None:
        self._idle_streams = _idle_streams.setdefault(device_id, [])
        self.stream = self._idle_streams.pop() if self._idle_streams else cuda.create_stream()
        self.graph: int | None = None
        self.owners: list[object] = []

    def drop_graph(self) -> None:
        if self.graph is not None:
            cuda.destroy_graph(self.graph)
        self.graph = None
        while self.owners:
            self.owners.pop()

    def release(self) -> None:
        # After a device fault the call fails too, and there is nobody to tell.
        with cuda.capture_lock, contextlib.suppress(cuda.CudaError):
            self.drop_graph()
            self._idle_streams.append(self.stream)


class Lane:
    """It serves one call at a time."""

    def __init__(
        self, record: RecordLane, device_id: int, signature: Signature, feeds: Mapping[str, Any]
    ) -> None:
        cuda.set_device(device_id)
        self.device_id = device_id
        self.inputs = {
            name: Buffer(shape, kind, _size_bytes(feeds[name])) for name, kind, shape in signature
        }
        self.outputs: dict[str, Buffer] = {}
        self._handles = _Handles(device_id)
        self.stream = self._handles.stream
        self._entry = native.entry_point("OnnxfuseReplay")
        # Not at exit, when a daemon thread may still be replaying.
        weakref.finalize(self, self._handles.release).atexit = False
        self._submit([buffer.transfer(feeds[name]) for name, buffer in self.inputs.items()], ())
        record(self)

    def capture(self, enqueue: Callable[[], object], *owners: object) -> None:
        """`owners` hold the memory that the graph uses. They are freed from the last one on."""
        self._handles.drop_graph()
        self._handles.owners += owners
        self._handles.graph = cuda.capture(self.stream, enqueue)

    def output_bytes(self) -> list[bytes]:
        """Of the graph's outputs, after a launch if there is a graph."""
        pairs = [(each, np.empty(each.size_bytes, np.uint8)) for each in self.outputs.values()]
        self._submit([], [buffer.transfer(array) for buffer, array in pairs])
        return [array.tobytes() for _, array in pairs]

    def can_return(self, names: Sequence[str], on_gpu: bool) -> bool:
        return all(
            name in self.outputs and (on_gpu or self.outputs[name].element_type in DTYPES)
            for name in names
        )

    def replay(self, names: Sequence[str], feeds: Mapping[str, Any], on_gpu: bool) -> list[Any]:
        """Results are copied to fresh memory, so that the next replay cannot overwrite them."""
        wanted = [self.outputs[name] for name in names]
        if on_gpu:
            cuda.set_device(self.device_id)
            allocate = ort.OrtValue.ortvalue_from_shape_and_type
            results = [allocate(b.shape, b.element_type, DEVICE, self.device_id) for b in wanted]
        else:
            results = [np.empty(each.shape, DTYPES[each.element_type]) for each in wanted]
        inputs = [buffer.transfer(feeds[name]) for name, buffer in self.inputs.items()]
        self._submit(inputs, map(Buffer.transfer, wanted, results))
        return results

    def _submit(
        self, inputs: Sequence[tuple[int, ...]], outputs: Iterable[tuple[int, ...]]
    ) -> None:
        """One call does it all, since threads that each make several queue for Python's lock."""
        both = [*inputs, *outputs]
        handles = ctypes.c_void_p(self.stream), ctypes.c_void_p(self._handles.graph)
        transfers = (Transfer * len(both))(*both)  # type: ignore[misc]
        self._entry(self.device_id, *handles, transfers, len(inputs), len(both))
