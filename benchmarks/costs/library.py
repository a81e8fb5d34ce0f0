"""The library's cost models, asked about any device and with any values of their terms."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse.runtime import native


class _DeviceFacts(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("capability", ctypes.c_int),
        ("multiprocessors", ctypes.c_int),
        ("shared_bytes_per_block", ctypes.c_int),
        ("l2_bytes", ctypes.c_int),
        ("clocks_per_microsecond", ctypes.c_double),
        ("memory_bytes_per_microsecond", ctypes.c_double),
    )


@dataclass(frozen=True)
class Terms:
    names: list[str]
    start: np.ndarray
    #: The values that the library was built with, by family.
    fitted: dict[str, np.ndarray]
    fitted_int8: dict[str, np.ndarray]


def terms() -> Terms:
    reply = native.call("OnnxfuseTerms")
    tables = (
        {family: np.array(values) for family, values in reply[key]}
        for key in ("fitted", "fitted_int8")
    )
    return Terms(reply["names"], np.array(reply["start"]), *tables)


def device_facts() -> dict[str, Any]:
    """The current GPU's sizes, rates and family, or an H100's if there is no GPU."""
    return native.call("OnnxfuseDeviceFacts")


class Estimator:
    """Prices candidates for one device, planned as one family."""

    def __init__(self, device: Mapping[str, Any], family: str) -> None:
        numbers = (device[name] for name, _ in _DeviceFacts._fields_[1:])
        self._facts = _DeviceFacts(device["name"].encode(), *numbers)
        self.family, self.terms = family, terms()
        kernels = {kernel.name: index for index, kernel in enumerate(native.kernels())}
        self.candidates = kernels | {native.APART: -1}

    def __call__(self, problem: str, candidates: Sequence[str], values: np.ndarray) -> np.ndarray:
        """Microseconds by candidate, or NaN, for one list of values or for each row of several."""
        indices = np.array([self.candidates[name] for name in candidates], np.intc)
        sets = np.ascontiguousarray(values, float).reshape(-1, len(self.terms.names))
        times = np.empty((*values.shape[:-1], len(indices)))
        native.call(
            "OnnxfuseEstimate",
            *(ctypes.byref(self._facts), self.family.encode(), problem.encode()),
            *(len(indices), indices.ctypes, len(sets), sets.ctypes, times.ctypes),
        )
        return times
