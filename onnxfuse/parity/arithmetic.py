"""How each precision rounds, for graphs and for arrays alike."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from onnxfuse.harness.arrays import Array, Feeds

_Value = TypeVar("_Value")

DITHER_INPUT = "onnxfuse/dither"
_CHUNK_ELEMENTS = 1 << 16
_LARGEST_C = 2.0**126
_IN_NUMPY: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Clip": np.clip,
}


@dataclass(frozen=True)
class Arithmetic:
    """How a precision rounds. Without `rounds_results`, only the operands of products are."""

    significand_bits: int
    rounds_results: bool
    smallest_step: float = 0.0

    @property
    def roundoff(self) -> float:
        return 2.0**-self.significand_bits


ARITHMETIC = {
    # A float32 sum of some thousands of products, in any order, keeps about 18 of its 24 bits.
    "fp32": Arithmetic(18, rounds_results=True),
    "tf32": Arithmetic(11, rounds_results=False),
    "fp16": Arithmetic(11, rounds_results=True, smallest_step=2.0**-24),
    "bf16": Arithmetic(8, rounds_results=True),
}
# What lies between the quantizers, whose own steps the noisy model adds.
ARITHMETIC["int8"] = ARITHMETIC["fp16"]


@dataclass(frozen=True)
class StoredWeight:
    file: str
    offset: int
    dims: tuple[int, ...]


def split(
    x: _Value, dither: _Value, arithmetic: Arithmetic, apply: Callable[..., _Value]
) -> _Value:
    """Veltkamp's split: with c = x * (2^k + 1), c - (c - x) is x without its last k bits.

    Scaling by the dither, and back, makes the errors independent of another draw's.
    """
    x = apply("Mul", x, dither)
    # A finite c leaves an infinity, as in an attention mask, as it is.
    c = apply("Mul", x, 2.0 ** (24 - arithmetic.significand_bits) + 1)
    c = apply("Clip", c, -_LARGEST_C, _LARGEST_C)
    x = apply("Sub", c, apply("Sub", c, x))
    if arithmetic.smallest_step:
        # Float32 values near this one are `smallest_step` apart.
        offset = 1.5 * 2.0**23 * arithmetic.smallest_step
        x = apply("Sub", apply("Add", x, offset), offset)
    return apply("Div", x, dither)


def _compute(op_type: str, x: Array, *operands: Array | float) -> Array:
    return np.asarray(_IN_NUMPY[op_type](x, *map(np.float32, operands)))


def draw_inputs(
    weights: Mapping[str, StoredWeight], folder: Path, arithmetic: Arithmetic, dither: float
) -> Feeds:
    """The dither, and each weight rounded with it."""
    feeds = {DITHER_INPUT: np.array(dither, np.float32)}
    for name, weight in weights.items():
        values = np.fromfile(folder / weight.file, "<f4", math.prod(weight.dims), "", weight.offset)
        for start in range(0, values.size, _CHUNK_ELEMENTS):
            chunk = values[start : start + _CHUNK_ELEMENTS]
            with np.errstate(all="ignore"):
                chunk[:] = split(chunk, feeds[DITHER_INPUT], arithmetic, _compute)
        feeds[name] = values.reshape(weight.dims)
    return feeds
