"""The few CUDA runtime calls that graph replay, DLPack and timing need.

They go to the same `libcudart` that ONNX Runtime uses, which `environment.inspect` loads.
"""

import ctypes
import threading
from collections.abc import Callable
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache

from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import environment

# The handle of the legacy default stream, in CUDA and in DLPack alike.
DEFAULT_STREAM = 1

# Creating a CUDA session or freeing memory waits for the whole device, which would break a capture
# in progress.
capture_lock = threading.RLock()

_NON_BLOCKING = _FOR_EVERY_DEVICE = 1
_CAPTURE_THREAD_LOCAL = 1
_DIRECTION_FROM_POINTERS = 4
_CLOCK_KHZ, _MEMORY_CLOCK_KHZ, _MEMORY_BUS_BITS = 13, 36, 37

_ARGUMENT_TYPES: dict[str, list[type]] = {
    "cudaSetDevice": [c_int],
    "cudaDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cudaMemGetInfo": [POINTER(c_size_t), POINTER(c_size_t)],
    "cudaMalloc": [POINTER(c_void_p), c_size_t],
    "cudaFree": [c_void_p],
    "cudaHostAlloc": [POINTER(c_void_p), c_size_t, c_uint],
    "cudaFreeHost": [c_void_p],
    "cudaMemsetAsync": [c_void_p, c_int, c_size_t, c_void_p],
    "cudaMemcpyAsync": [c_void_p, c_void_p, c_size_t, c_int, c_void_p],
    "cudaStreamCreateWithFlags": [POINTER(c_void_p), c_uint],
    "cudaStreamSynchronize": [c_void_p],
    "cudaStreamBeginCapture": [c_void_p, c_int],
    "cudaStreamEndCapture": [c_void_p, POINTER(c_void_p)],
    "cudaGraphInstantiateWithFlags": [POINTER(c_void_p), c_void_p, c_ulonglong],
    "cudaGraphDestroy": [c_void_p],
    "cudaGraphExecDestroy": [c_void_p],
}


class CudaError(OnnxfuseError):
    """A CUDA runtime call failed."""


@cache
def _runtime() -> ctypes.CDLL:
    # A session on the CPU gets here with no CUDA library loaded, if it is given managed memory.
    obstacle = environment.inspect().obstacle
    try:
        library = ctypes.CDLL(environment.CUDA_RUNTIME_LIBRARY)
    except OSError as error:
        raise CudaError(f"cannot load the CUDA runtime: {obstacle or error}") from None
    library.cudaGetErrorString.restype = ctypes.c_char_p
    for name, types in _ARGUMENT_TYPES.items():
        getattr(library, name).argtypes = types
    return library


def _call(name: str, *arguments: object) -> None:
    runtime = _runtime()
    if status := getattr(runtime, name)(*arguments):
        # Left set, the error would be blamed on ONNX Runtime's next launch from this thread.
        runtime.cudaGetLastError()
        raise CudaError(f"{name}: {runtime.cudaGetErrorString(status).decode()}")


def set_device(device_id: int) -> None:
    _call("cudaSetDevice", device_id)


def clock_hz(device_id: int) -> float:
    return 1e3 * _attribute(_CLOCK_KHZ, device_id)


def memory_bytes_per_second(device_id: int) -> float:
    """The nominal bandwidth: two transfers a clock."""
    bus_bytes = _attribute(_MEMORY_BUS_BITS, device_id) / 8
    return 2e3 * _attribute(_MEMORY_CLOCK_KHZ, device_id) * bus_bytes


def _attribute(attribute: int, device_id: int) -> int:
    value = c_int()
    _call("cudaDeviceGetAttribute", byref(value), attribute, device_id)
    return value.value


def used_memory_bytes() -> int:
    """Memory in use on the current GPU, by every process."""
    free, total = _memory_bytes()
    return total - free


def free_memory_share() -> float:
    free, total = _memory_bytes()
    return free / total


def _memory_bytes() -> tuple[int, int]:
    free, total = c_size_t(), c_size_t()
    _call("cudaMemGetInfo", byref(free), byref(total))
    return free.value, total.value


def allocate(size_bytes: int) -> int:
    address = c_void_p()
    _call("cudaMalloc", byref(address), size_bytes)
    return address.value or 0


def free(address: int) -> None:
    _call("cudaFree", address)


def allocate_pinned(size_bytes: int) -> int:
    address = c_void_p()
    _call("cudaHostAlloc", byref(address), size_bytes, _FOR_EVERY_DEVICE)
    return address.value or 0


def free_pinned(address: int) -> None:
    _call("cudaFreeHost", address)


def poison(address: int, size_bytes: int, stream: int) -> None:
    """Sets every bit, which makes NaN of any float."""
    _call("cudaMemsetAsync", address, 0xFF, size_bytes, stream)


def copy(target: int, source: int, size_bytes: int, stream: int) -> None:
    _call("cudaMemcpyAsync", target, source, size_bytes, _DIRECTION_FROM_POINTERS, stream)


def synchronize(stream: int) -> None:
    _call("cudaStreamSynchronize", stream)


def create_stream() -> int:
    stream = c_void_p()
    _call("cudaStreamCreateWithFlags", byref(stream), _NON_BLOCKING)
    return stream.value or 0


def capture(stream: int, enqueue: Callable[[], object]) -> int:
    """Records what `enqueue` puts on the stream, and returns it as an executable graph.

    Thread-local mode leaves other threads free to allocate and launch meanwhile.
    """
    graph, executable = c_void_p(), c_void_p()
    _call("cudaStreamBeginCapture", stream, _CAPTURE_THREAD_LOCAL)
    try:
        try:
            enqueue()
        except BaseException:
            # The stream must leave capture mode, and the first error is the one that explains.
            _runtime().cudaStreamEndCapture(stream, byref(graph))
            _runtime().cudaGetLastError()
            raise
        _call("cudaStreamEndCapture", stream, byref(graph))
        _call("cudaGraphInstantiateWithFlags", byref(executable), graph, 0)
    finally:
        if graph:
            _call("cudaGraphDestroy", graph)
    return executable.value or 0


def destroy_graph(graph: int) -> None:
    _call("cudaGraphExecDestroy", graph)
