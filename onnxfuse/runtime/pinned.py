"""Arrays in page-locked memory, which the GPU reads and writes without the CPU's help."""

import contextlib
import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxfuse.errors import InputError
from onnxfuse.runtime import cuda, environment


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Like `numpy.empty`, for an input that is filled in place and reaches the GPU in one copy.

    Allocating is slow, so keep the array. Without a usable GPU it is an ordinary one.
    """
    ordinary = np.empty(shape, dtype)
    if ordinary.dtype.hasobject:
        raise InputError("a pinned array cannot hold Python objects")
    return ordinary if environment.inspect().obstacle else allocate(ordinary.shape, ordinary.dtype)


def allocate(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    size_bytes = max(1, int(np.prod(shape)) * np.dtype(dtype).itemsize)
    address = cuda.allocate_pinned(size_bytes)
    # Every view of the array keeps this alive.
    memory = (ctypes.c_byte * size_bytes).from_address(address)
    weakref.finalize(memory, _free, address).atexit = False
    return np.ndarray(shape, dtype, memoryview(memory))


def _free(address: int) -> None:
    with cuda.capture_lock, contextlib.suppress(cuda.CudaError):
        cuda.free_pinned(address)
