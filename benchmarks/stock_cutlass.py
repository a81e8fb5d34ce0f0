"""Builds stock_cutlass.cu for this GPU. Needs nvcc on the PATH, and nvidia-cutlass."""

import ctypes
import importlib.util
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from torch import Tensor

_MACROS = ("TILE_M", "TILE_N", "TILE_K", "WARP_M", "WARP_N", "STAGES")
_TILES = (
    (128, 128, 32, 64, 64, 4),
    (128, 64, 64, 64, 32, 3),
    (64, 64, 64, 32, 32, 5),
    (64, 128, 32, 32, 64, 4),
)


class Kernel:
    def __init__(self, folder: str, tile: tuple[int, ...]) -> None:
        (package,) = importlib.util.find_spec("cutlass_library").submodule_search_locations
        library = f"{folder}/{'_'.join(map(str, tile))}.so"
        command = [
            *("nvcc", "-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-arch=native"),
            *("-shared", "-Xcompiler=-fPIC", f"-I{package}/source/include", "-o", library),
            *(f"-D{name}={value}" for name, value in zip(_MACROS, tile, strict=True)),
        ]
        subprocess.run([*command, Path(__file__).with_suffix(".cu")], check=True)
        self._convolve = ctypes.CDLL(library).convolve
        self._convolve.restype = ctypes.c_bool

    def __call__(
        self,
        x: Tensor,
        w: Tensor,
        bias: Tensor,
        z: Tensor | None,
        y: Tensor,
        stride: Sequence[int],
        pad: Sequence[int],
    ) -> None:
        """Takes torch's channels-last tensors."""
        sizes = [size for tensor in (x, w, y) for size in tensor.movedim(1, -1).shape]
        pointers = (
            ctypes.c_void_p(None if t is None else t.data_ptr()) for t in (x, w, bias, z, y)
        )
        if not self._convolve((ctypes.c_int * 16)(*sizes, *stride, *pad), *pointers):
            raise RuntimeError("CUTLASS refused the problem")


def build() -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        return list(pool.map(partial(Kernel, folder), _TILES))
