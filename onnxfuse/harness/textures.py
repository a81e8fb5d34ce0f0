"""Random float32 tensors that make an image network respond."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Texture = Callable[[np.random.Generator, tuple[int, ...]], Floats]

_PATCH_SIZES = ((2, 8), (12, 4), (32, 64))
_LINE_PITCH, _GLYPH_PITCH, _STROKE, _MARGIN = 48, 18, 3, 12


def patchy_noise(random: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    """Normal noise of unit variance, with oblong patches in its last two axes.

    White noise looks the same from every direction, and pooling averages it away, so a network
    would give nearly one answer for all of it even with its filters transposed.
    """
    values = np.asarray(random.standard_normal(shape, np.float32))
    if len(shape) < 4 or not values.size:
        return values
    for rows, columns in _PATCH_SIZES:
        grid = (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
        coarse = random.standard_normal(grid, np.float32).take(np.arange(shape[-2]) // rows, -2)
        values += coarse.take(np.arange(shape[-1]) // columns, -1)
    values /= math.sqrt(len(_PATCH_SIZES) + 1)
    return values


def printed_page(random: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    """Lines of dark strokes on a light ground, for detectors that answer noise with zeros."""
    if len(shape) != 4:
        return patchy_noise(random, shape)
    batch, _, height, width = shape
    pages = np.ones((batch, 1, height, width), np.float32)
    for page in pages:
        for top in range(_MARGIN, height - 2 * _MARGIN, _LINE_PITCH):
            for left in range(_MARGIN, width - 2 * _MARGIN, _GLYPH_PITCH):
                # A glyph is 21 by 13: two bars and two stems, each in one of three places.
                for row, column in random.integers(3, size=(2, 2)) * (9, 5) + (top, left):
                    page[:, row : row + _STROKE, left : left + 13] = -1
                    page[:, top : top + 21, column : column + _STROKE] = -1
    return pages + np.float32(0.05) * random.standard_normal(shape, np.float32)
