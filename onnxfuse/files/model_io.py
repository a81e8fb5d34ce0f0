"""Read and write model files: clear errors on the way in, atomic saves on the way out."""

import contextlib
import hashlib
import os
import re
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import onnx

from onnxfuse.errors import InputError
from onnxfuse.files import atomic
from onnxfuse.files.formats import may_be_model, misleading_name, parse_model
from onnxfuse.files.protos import all_tensors, copy_of, serialized
from onnxfuse.files.validate import check_structure, stored_bytes
from onnxfuse.files.weights import move_weights

ModelSource = str | os.PathLike[str] | onnx.ModelProto

# Protobuf stops at 2 GiB, and serialising takes up to three times a message's size in memory.
# A model with more weights than this keeps them in a data file.
EXTERNAL_DATA_BYTES = 256 << 20
# A model whose weights are in a data file is far smaller than this.
_MAX_GRAPH_BYTES = 64 << 20


def load_model(source: ModelSource) -> onnx.ModelProto:
    """Return a checked model that the caller owns, with its external data loaded."""
    model = borrow_model(source)
    return copy_of(model) if model is source else model


def borrow_model(source: ModelSource) -> onnx.ModelProto:
    """Like load_model, but a ModelProto is returned itself, so the result must not be changed."""
    in_memory = isinstance(source, onnx.ModelProto)
    if not in_memory and not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a path or an onnx.ModelProto, not {type(source).__name__}")
    try:
        if isinstance(source, onnx.ModelProto):
            model, path = source, None
        else:
            path = Path(source)
            model = parse_model(path)
        check_structure(model)
        for tensor in all_tensors(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                _load_external(tensor, path)
    except (InputError, OSError) as error:
        label = "the model" if in_memory else repr(str(source))
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"cannot load {label}: {reason}") from None
    return model


def data_places(path: Path) -> list[Path]:
    """Every path at which the model in this file looks for external data, found or not."""
    try:
        model = parse_model(path)
    except (InputError, OSError):
        return []
    entries = (entry for tensor in all_tensors(model) for entry in tensor.external_data)
    names = {os.fsdecode(entry.value) for entry in entries if entry.key == "location"}
    return [folder / name for folder in _data_folders(path) for name in names if "\0" not in name]


def _load_external(tensor: onnx.TensorProto, model_path: Path | None) -> None:
    if model_path is None:
        raise InputError(f"the external data of {tensor.name!r} is not loaded; pass the path")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path = _data_path(location, model_path)
    size = path.stat().st_size
    expected = stored_bytes(tensor)
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset if expected is None else expected))
    except ValueError:
        offset = length = -1
    if min(offset, length) < 0 or expected not in (None, length):
        raise InputError(f"the external data of {tensor.name!r} has a wrong offset or length")
    if offset + length > size:
        raise InputError(
            f"external data file {location!r} is too short: it has {size:,} bytes, "
            f"and {tensor.name!r} ends at {offset + length:,}"
        )
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _data_folders(model_path: Path) -> tuple[Path, Path]:
    return model_path.parent.resolve(), model_path.resolve().parent


def _data_path(location: str, model_path: Path) -> Path:
    """Find a data file under the model's folder, or under the folder that the model links to.

    A Hugging Face cache links the model and its data into one `blobs` folder. A link that leads
    anywhere else could copy a private file into the optimized model.
    """
    outside = InputError(f"external data file {location!r} is outside the model's folder")
    relative = PurePosixPath(location)
    if relative.is_absolute() or ".." in relative.parts or "\0" in location:
        raise outside
    folders = _data_folders(model_path)
    for folder in folders:
        if (folder / relative).is_file():
            path = (folder / relative).resolve()
            if not any(path.is_relative_to(allowed) for allowed in folders):
                raise outside
            return path
    raise InputError(f"external data file {location!r} is missing; it belongs beside the model")


def needs_external_data(model: onnx.ModelProto) -> bool:
    """Whether save_model writes a data file. Such a model is best given to other tools by path."""
    sizes = (stored_bytes(tensor) or tensor.ByteSize() for tensor in all_tensors(model))
    return sum(sizes) > EXTERNAL_DATA_BYTES


def save_model(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """Write a model so that `path` is always either the whole old model or the whole new one.

    A large model's weights go to `<name>.<digest>.data`. Naming that file by its content lets one
    rename switch both files. Data files of this name that no model needs any more are removed.
    """
    target = Path(path)
    with atomic.explain_failure(target):
        if problem := _save_obstacle(target):
            raise InputError(f"cannot write {str(target)!r}: {problem}")
        try:
            _save(model, target)
        finally:
            # Tidying up neither fails a save nor hides why one failed.
            with contextlib.suppress(OSError):
                _remove_unused_data(target)


def _save_obstacle(target: Path) -> str | None:
    if "\0" in str(target):
        return "the name has a null character"
    if target.exists() and not target.is_file():
        return f"it is {'a directory' if target.is_dir() else 'not a regular file'}"
    return misleading_name(target)


def _save(model: onnx.ModelProto, target: Path) -> None:
    if not needs_external_data(model):
        atomic.write_file(target, serialized(model))
        return
    with atomic.draft_for(target) as data, atomic.draft_for(target) as graph:
        light, data_name = _move_to_named_file(model, data.file, target.name)
        graph.file.writelines(serialized(light))
        data.sync()
        graph.sync()
        # Between the renames, the data file would look unused to another save.
        with atomic.exclusive(target.parent):
            data.publish(target.with_name(data_name))
            graph.publish(target)


def saved_data_files(target: Path) -> list[Path]:
    """The data files that saves to `target` have written, and that the next one may remove."""
    pattern = re.escape(target.name) + r"\.[0-9a-f]{16}\.data"
    return [path for path in target.parent.glob("*.data") if re.fullmatch(pattern, path.name)]


def _remove_unused_data(target: Path) -> None:
    """Remove the data files of replaced models, and of saves that failed or were killed.

    A copy of an earlier output, or one that was renamed, keeps its data file.
    """
    unused = {path.name for path in saved_data_files(target)}
    if not unused:
        return
    with atomic.exclusive(target.parent):
        # If the target cannot be read, it may need any of them.
        if target.exists():
            unused -= _named_in(target, unused)
        for path in target.parent.iterdir():
            with contextlib.suppress(OSError):
                if unused and path.stat().st_size < _MAX_GRAPH_BYTES and may_be_model(path):
                    unused -= _named_in(path, unused)
        for name in unused:
            target.with_name(name).unlink(missing_ok=True)


def _named_in(path: Path, names: set[str]) -> set[str]:
    content = path.read_bytes()
    return {name for name in names if os.fsencode(name) in content}


def _move_to_named_file(
    model: onnx.ModelProto, file: BinaryIO, name: str
) -> tuple[onnx.ModelProto, str]:
    """Move the weights to `file`, and return the model with the name that the file must get."""
    digest = hashlib.sha256()

    def include(data: bytes) -> None:
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)

    light = move_weights(model, file, location="", on_write=include)
    data_name = f"{name}.{digest.hexdigest()[:16]}.data"
    for tensor in all_tensors(light):
        for entry in tensor.external_data:
            if entry.key == "location" and not entry.value:
                entry.value = data_name
    return light, data_name
