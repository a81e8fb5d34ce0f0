"""What a model takes as inputs, and seeded values for them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from onnxfuse.errors import InputError
from onnxfuse.files.model_io import ModelSource, borrow_model
from onnxfuse.harness.arrays import Feeds
from onnxfuse.harness.textures import Texture, patchy_noise

Shapes = Mapping[str, Sequence[int]]

# For all inputs together. A batch of 128 images at 1280x1280 takes 2.3 GiB.
MAX_INPUT_BYTES = 4 << 30

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_PIXEL_TYPES = (TensorProto.UINT8, TensorProto.INT8)


@dataclass(frozen=True)
class Sizes:
    """What to put in the dimensions that a model leaves open."""

    batch: int
    height: int
    width: int


@dataclass(frozen=True)
class InputSpec:
    """A graph input. A dimension is a size, a symbol, or None; `dims` is None without a rank."""

    name: str
    element_type: int
    dims: tuple[int | str | None, ...] | None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(self.element_type))

    @property
    def is_float(self) -> bool:
        return self.element_type in _FLOAT_TYPES

    @property
    def is_noise_meaningful(self) -> bool:
        """False for token ids, lengths and masks, where a guess may skip most of the model."""
        return self.element_type in _FLOAT_TYPES + _PIXEL_TYPES

    def fits(self, shape: Sequence[int]) -> bool:
        if self.dims is None:
            return True
        pairs = zip(self.dims, shape, strict=False)
        return len(shape) == len(self.dims) and all(d == n for d, n in pairs if isinstance(d, int))

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.dims is None:
            return
        declared = format_shape(self.dims)
        if len(shape) != len(self.dims):
            raise InputError(
                f"input {self.name!r} has rank {len(self.dims)} ({declared}), "
                f"but {format_shape(shape)} has rank {len(shape)}"
            )
        if not self.fits(shape):
            raise InputError(f"input {self.name!r} has shape {declared}, not {format_shape(shape)}")


class CannotGenerateError(InputError):
    """The model does not say enough about an input to make one up."""


def format_shape(dims: Sequence[int | str | None]) -> str:
    return "x".join("?" if dim is None else str(dim) for dim in dims) or "scalar"


def format_shapes(shapes: Shapes) -> str:
    return ", ".join(f"{name} {format_shape(shape)}" for name, shape in shapes.items())


def parse_shapes(
    arguments: Iterable[str], model: ModelSource, option: str = "--shape"
) -> dict[str, tuple[int, ...]]:
    """Reads `NAME:1x3x224x224` and `NAME=1,3,224,224`. Names may hold either separator.

    A shape with no name is for the only input of `model`, which is read just in that case.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    for argument in arguments:
        separator = max(argument.rfind(":"), argument.rfind("="))
        name, text = argument[: max(separator, 0)], argument[separator + 1 :]
        listing = text.strip().strip("[]()").rstrip(",")
        sizes = [size.strip() for size in re.split("[xX\u00d7*,]", listing)]
        if not all(re.fullmatch("0*[1-9][0-9]{0,17}", size) for size in sizes):
            raise InputError(
                f"{option} {argument!r} is not an input name and positive sizes, "
                f"as in {option} image:1x3x224x224"
            )
        name = name.strip() or _only_input(model, f"{option} {argument!r}")
        if name in shapes:
            raise InputError(f"{option} gives input {name!r} twice")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def input_specs(*models: onnx.ModelProto, shapes: Shapes | None = None) -> list[InputSpec]:
    """The first model's inputs, with every size that a later model or `shapes` fixes."""
    specs = {spec.name: spec for spec in _declared_inputs(models[0])}
    for other in (spec for model in models[1:] for spec in _declared_inputs(model)):
        if (spec := specs.get(other.name)) is None or other.dims is None:
            continue
        if spec.dims is None:
            specs[spec.name] = replace(spec, dims=other.dims)
        elif len(spec.dims) == len(other.dims):
            pairs = zip(spec.dims, other.dims, strict=True)
            dims = tuple(a if isinstance(a, int) or not isinstance(b, int) else b for a, b in pairs)
            specs[spec.name] = replace(spec, dims=dims)
    for name, shape in (shapes or {}).items():
        if name not in specs:
            raise InputError(f"the model has no input {name!r}; its inputs are {quoted(specs)}")
        if any(size < 1 for size in shape):
            raise InputError(f"the sizes of input {name!r} must be positive: {format_shape(shape)}")
        specs[name].check_shape(shape)
        specs[name] = replace(specs[name], dims=tuple(map(int, shape)))
    return _share_symbols(list(specs.values()), _declared_inputs(models[0]))


def generate_inputs(
    specs: Sequence[InputSpec], sizes: Sizes, seed: int, texture: Texture = patchy_noise
) -> Feeds:
    """Floats of about unit size, uniform bytes, full lengths, and ones for ids and masks."""
    if seed < 0:
        raise InputError(f"the seed must not be negative, and is {seed}")
    shapes = concrete_shapes(specs, sizes)
    check_size(
        sum(math.prod(shape) * s.dtype.itemsize for s, shape in zip(specs, shapes, strict=True)),
        "the generated inputs",
    )
    random = np.random.default_rng(seed)
    feeds: Feeds = {}
    for spec, shape in zip(specs, shapes, strict=True):
        if spec.is_float and len(shape) < 2 and math.prod(shape) <= 4:
            # More likely scales or thresholds than data.
            values = np.asarray(random.uniform(0.5, 1, shape), spec.dtype)
        elif spec.is_float:
            values = texture(random, shape).astype(spec.dtype, copy=False)
        elif spec.element_type in _PIXEL_TYPES:
            values = random.integers(0, 256, shape, np.uint8).view(spec.dtype)
        elif len(shape) == 1 and "len" in spec.name.lower():
            values = np.full(shape, _sequence_length(specs, shapes), spec.dtype)
        else:
            values = np.ones(shape, spec.dtype)
        feeds[spec.name] = np.asarray(values)
    return feeds


def concrete_shapes(specs: Sequence[InputSpec], sizes: Sizes) -> list[tuple[int, ...]]:
    if len(specs) == 1 and len(specs[0].dims or ()) == 1:  # A waveform with no batch axis.
        sizes = replace(sizes, batch=sizes.width)
    symbols: dict[str, int] = {}
    return [_concrete_shape(spec, sizes, symbols) for spec in specs]


def _sequence_length(specs: Sequence[InputSpec], shapes: Sequence[tuple[int, ...]]) -> int:
    """The first size that the model leaves open, other than a batch's."""
    pairs = (
        zip(spec.dims or (), shape, strict=True) for spec, shape in zip(specs, shapes, strict=True)
    )
    sizes = (size for axes in pairs for dim, size in list(axes)[1:] if not isinstance(dim, int))
    return next(sizes, 1)


def _only_input(model: ModelSource, argument: str) -> str:
    names = [spec.name for spec in _declared_inputs(borrow_model(model))]
    if len(names) != 1:
        raise InputError(
            f"{argument} must name its input, as in NAME:1x3x224x224; "
            f"the model's inputs are {quoted(names)}"
        )
    return names[0]


def _declared_inputs(model: onnx.ModelProto) -> list[InputSpec]:
    # Before IR 4, every initializer is listed as an input too.
    constants = {tensor.name for tensor in model.graph.initializer}
    specs = []
    for value in model.graph.input:
        if value.name in constants:
            continue
        tensor = value.type.tensor_type
        dims = tuple(_declared_size(dim) for dim in tensor.shape.dim)
        specs.append(
            InputSpec(value.name, tensor.elem_type, dims if tensor.HasField("shape") else None)
        )
    return specs


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    # Some exporters write an open size as 0, -1 or "?", and none means that two sizes are equal.
    if dim.dim_value > 0:
        return dim.dim_value
    return dim.dim_param if dim.dim_param not in ("", "?") else None


def _share_symbols(specs: list[InputSpec], declared: list[InputSpec]) -> list[InputSpec]:
    """A symbol that was given a size on one input has that size on the others."""
    sizes = {
        symbol: size
        for spec, original in zip(specs, declared, strict=True)
        for symbol, size in zip(original.dims or (), spec.dims or (), strict=False)
        if isinstance(symbol, str) and isinstance(size, int)
    }
    return [
        replace(spec, dims=tuple(sizes.get(d, d) if isinstance(d, str) else d for d in spec.dims))
        if spec.dims
        else spec
        for spec in specs
    ]


def _concrete_shape(spec: InputSpec, sizes: Sizes, symbols: dict[str, int]) -> tuple[int, ...]:
    if spec.element_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise CannotGenerateError(f"input {spec.name!r} is not a tensor of numbers")
    if spec.dims is None:
        raise CannotGenerateError(f"input {spec.name!r} has no declared rank; give it a --shape")
    rank = len(spec.dims)
    if rank < 4:
        guesses = (
            [sizes.batch, sizes.height, sizes.width] if rank == 3 else [sizes.batch, sizes.width]
        )
    elif rank == 4 and spec.dims[3] in (1, 3, 4) and not isinstance(spec.dims[1], int):
        guesses = [sizes.batch, sizes.height, sizes.width, 3]
    else:
        guesses = [sizes.batch, 3, *[16] * (rank - 4), sizes.height, sizes.width]
    return tuple(
        dim if isinstance(dim, int) else symbols.setdefault(dim, guess) if dim else guess
        for dim, guess in zip(spec.dims, guesses, strict=False)
    )


def check_size(size_bytes: int, what: str) -> None:
    if size_bytes > MAX_INPUT_BYTES:
        raise InputError(
            f"{what} would take {size_bytes >> 30:,} GiB, over the limit of "
            f"{MAX_INPUT_BYTES >> 30} GiB; use smaller shapes"
        )


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "(none)"
