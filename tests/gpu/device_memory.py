"""GPU memory for the kernel tests, straight from the driver."""

import ctypes
from functools import cache

import numpy as np


@cache
def _driver():
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    return driver


def _call(name, *arguments):
    words = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
    status = getattr(_driver(), name)(*words)
    assert status == 0, f"{name} failed with error {status}"


class Buffer:
    """`size` bytes that start `offset` bytes into their allocation, and end with it."""

    def __init__(self, size, offset=0):
        self._base = ctypes.c_uint64()
        _call("cuMemAlloc_v2", ctypes.byref(self._base), size + offset)
        self.address, self.size = self._base.value + offset, size

    def __del__(self):
        _driver().cuMemFree_v2(self._base)

    @classmethod
    def holding(cls, array, offset=0):
        buffer = cls(array.nbytes, offset)
        buffer.write(array)
        return buffer

    def write(self, array, at=0):
        array = np.ascontiguousarray(array)
        _call("cuMemcpyHtoD_v2", self.address + at, array.ctypes.data, array.nbytes)

    def read(self, dtype, shape, at=0):
        array = np.empty(shape, dtype)
        _call("cuMemcpyDtoH_v2", array.ctypes.data, self.address + at, array.nbytes)
        return array

    def poison(self):
        """Fills it with a NaN of every type."""
        _call("cuMemsetD8_v2", self.address, 0xFF, self.size)
