"""The user's own inputs, as people save them, checked against the model."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from onnxfuse.errors import InputError
from onnxfuse.harness.arrays import Array, Feeds
from onnxfuse.harness.inputs import (
    InputSpec,
    Shapes,
    Sizes,
    check_size,
    format_shape,
    generate_inputs,
    input_specs,
    quoted,
)

_OneSource = str | os.PathLike[str] | Mapping[str, Any] | np.ndarray[Any, Any]
InputSource = _OneSource | Iterable[_OneSource]

TIMING_SIZES = Sizes(1, 224, 224)
# What numpy.savez calls an array that was passed without a keyword.
_UNNAMED = re.compile(r"arr_\d+")


@dataclass
class Samples:
    """One set of feeds for each run, and what was done to the arrays to get them."""

    feeds: list[Feeds] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def load_samples(source: InputSource, specs: Sequence[InputSpec]) -> Samples:
    """Reads a mapping, an array, an .npz or .npy file, a folder of those files, or several such.

    Files are never unpickled.
    """
    samples = Samples()
    samples.feeds += each_sample(source, specs, samples)
    if not samples.feeds:
        raise InputError("the supplied inputs hold no sample")
    return samples


def each_sample(
    source: InputSource, specs: Sequence[InputSpec], notes: Samples, unbatched: bool = False
) -> Iterator[Feeds]:
    """As `load_samples`, with one file in memory at a time.

    With `unbatched`, an image may also lack its batch axis.
    """
    for one in _sources(source):
        with _arrays_of(one) as arrays:
            for chosen in _by_input(arrays, specs, notes):
                typed = {spec.name: _typed(chosen[spec.name], spec, notes) for spec in specs}
                for spec in specs if unbatched else ():
                    if spec.dims and len(spec.dims) > 2 and spec.fits((1, *typed[spec.name].shape)):
                        typed[spec.name] = typed[spec.name][None]
                yield from _unstacked(typed, specs)


def timing_inputs(
    *models: onnx.ModelProto, inputs: InputSource | None, shapes: Shapes | None, seed: int
) -> Feeds:
    """The first supplied sample, or seeded inputs with open sizes read as one 224x224 image."""
    specs = input_specs(*models, shapes=shapes)
    if inputs is not None:
        return load_samples(inputs, specs).feeds[0]
    return generate_inputs(specs, TIMING_SIZES, seed)


def _sources(source: InputSource) -> Iterator[_OneSource]:
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        files = sorted(Path(source).glob("[!.]*.[nN][pP][yzYZ]"))
        if not files:
            raise InputError(f"{os.fspath(source)} holds no .npz or .npy file")
        yield from files
    elif isinstance(source, str | os.PathLike | Mapping | np.ndarray):
        yield source
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        for item in source:
            yield from _sources(item)
    else:
        raise InputError(
            f"inputs must be paths, arrays or mappings of arrays, not {type(source).__name__}"
        )


@contextmanager
def _arrays_of(source: _OneSource) -> Iterator[Mapping[str, Any]]:
    """An archive's arrays are read on demand, so an extra one may hold anything."""
    if isinstance(source, Mapping):
        yield source
        return
    if isinstance(source, np.ndarray):
        yield {"arr_0": source}
        return
    path = os.fspath(source)
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith((b"PK", np.lib.format.MAGIC_PREFIX)):
                raise zipfile.BadZipFile("it starts as neither does")
            file.seek(0)
            check_size(os.path.getsize(path), path)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                loaded = {"arr_0": loaded}
            else:
                check_size(sum(member.file_size for member in loaded.zip.infolist()), path)
            yield loaded
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is not an .npz file or an .npy file: {error}") from error
    except (ValueError, MemoryError) as error:
        raise InputError(f"{path} must hold only plain numeric arrays: {error}") from error


def _by_input(
    arrays: Mapping[str, Any], specs: Sequence[InputSpec], samples: Samples
) -> list[Feeds]:
    """Each unnamed array that suits a model's only input is a sample of it."""
    names, given = [spec.name for spec in specs], list(arrays)
    unnamed = [name for name in given if _UNNAMED.fullmatch(str(name))]
    if set(names) <= set(given):
        used, chosen = names, [{name: np.asarray(arrays[name]) for name in names}]
    elif unnamed and len(specs) == 1:
        found = {name: np.asarray(arrays[name]) for name in unnamed}
        used = [name for name in unnamed if _count(found[name], specs[0])] or unnamed[:1]
        chosen = [{names[0]: found[name]} for name in used]
    elif unnamed:
        keywords = ", ".join(f"{name!r}: ..." for name in names)
        raise InputError(
            f"the supplied arrays have no names, and the model has {len(names)} inputs; "
            f"save them with numpy.savez(file, **{{{keywords}}})"
        )
    else:
        raise InputError(
            f"the supplied inputs are named {quoted(given)}, but the model's are {quoted(names)}"
        )
    if extra := [name for name in given if name not in used]:
        samples.note(f"the model does not take the supplied {quoted(extra)}, which went unused")
    return chosen


def _typed(array: Array, spec: InputSpec, samples: Samples) -> Array:
    """Floats round to the input's type. Other conversions must be exact."""
    is_text = spec.element_type == TensorProto.STRING and array.dtype.kind in "UO"
    if is_text or not spec.element_type:
        return array
    if array.dtype.newbyteorder("=") == spec.dtype:
        return np.asarray(array, spec.dtype, order="C")
    problem = f"input {spec.name!r} has type {spec.dtype}, not {array.dtype}"
    is_float = array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16
    if spec.element_type == TensorProto.STRING or not (is_float or array.dtype.kind in "iub"):
        raise InputError(problem)
    if spec.is_float and array.dtype.kind in "iu" and array.ndim > 1:
        raise InputError(f"{problem}; convert the array, scaled as the model expects")
    with np.errstate(all="ignore"):
        converted = np.asarray(array.astype(spec.dtype, order="C"))
    if spec.is_float:
        is_kept = np.array_equal(np.isfinite(converted), np.isfinite(array))
    else:
        is_kept = np.array_equal(converted, array)
    if not is_kept:
        raise InputError(f"{problem}, and some of the values do not fit it")
    samples.note(f"input {spec.name!r} was converted from {array.dtype} to {spec.dtype}")
    return converted


def _count(array: Array, spec: InputSpec) -> int:
    """How many samples the array holds: along one more axis, or along a fixed batch axis."""
    if spec.fits(array.shape):
        return 1
    if array.ndim and spec.fits(array.shape[1:]):
        return len(array)
    batch = spec.dims[0] if spec.dims and len(spec.dims) > 1 else None
    if isinstance(batch, int) and spec.fits((batch, *array.shape[1:])) and len(array) % batch == 0:
        return len(array) // batch
    return 0


def _unstacked(arrays: Feeds, specs: Sequence[InputSpec]) -> list[Feeds]:
    """An array that holds one sample serves every sample of the others."""
    parts: dict[str, list[Array]] = {}
    for spec in specs:
        array = arrays[spec.name]
        if not (count := _count(array, spec)):
            spec.check_shape(array.shape)
        is_stacked = spec.dims is not None and array.ndim > len(spec.dims)
        if is_stacked:
            parts[spec.name] = [array[index, ...] for index in range(count)]
        else:
            parts[spec.name] = np.split(array, count) if count > 1 else [array]
    counts = {len(pieces) for pieces in parts.values()} - {1}
    if len(counts) > 1:
        listing = (f"{len(parts[n])} of {n!r} ({format_shape(arrays[n].shape)})" for n in parts)
        raise InputError(f"the inputs hold different numbers of samples: {', '.join(listing)}")
    return [
        {name: pieces[index % len(pieces)] for name, pieces in parts.items()}
        for index in range(max(counts, default=1))
    ]
