"""Read and write model files: clear errors on the way in, atomic saves on the way out."""

import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

from onnxfuse.errors import InputError
from onnxfuse.files.protos import all_tensors, copy_of, copy_without, serialized
from onnxfuse.files.validate import check_structure, stored_bytes

ModelSource = str | os.PathLike[str] | onnx.ModelProto

# Protobuf stops at 2 GiB, and serialising takes up to three times a message's size in memory.
# A model with more weights than this keeps them in a data file.
EXTERNAL_DATA_BYTES = 256 << 20
_INLINE_TENSOR_BYTES = 1024
_DATA_ALIGNMENT = 4096
_PROTOBUF_LIMIT = 2 << 30

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"PK\x03\x04": "a PyTorch checkpoint or other zip file; export it with torch.onnx.export",
    **{
        bytes([0x80, protocol]): "a pickled PyTorch checkpoint; export it with torch.onnx.export"
        for protocol in range(2, 6)
    },
}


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
            model = _parse(path)
        check_structure(model)
        for tensor in all_tensors(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                _load_external(tensor, path)
    except (InputError, OSError) as error:
        label = "the model" if in_memory else repr(str(source))
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"cannot load {label}: {reason}") from None
    return model


def _parse(path: Path) -> onnx.ModelProto:
    if not path.exists():
        raise InputError("the file does not exist")
    if not path.is_file():
        raise InputError(f"it is {'a directory' if path.is_dir() else 'not a regular file'}")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InputError("the file is empty")
    for signature, description in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(f"it is {description}")
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise InputError("an ONNX file cannot exceed 2 GiB; save the model with external data")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        raise InputError("it is truncated, nested too deeply, or not an ONNX model") from None
    return model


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


def _data_path(location: str, model_path: Path) -> Path:
    """Find a data file under the model's folder, or under the folder that the model links to.

    A Hugging Face cache links the model and its data into one `blobs` folder. A link that leads
    anywhere else could copy a private file into the optimized model.
    """
    outside = InputError(f"external data file {location!r} is outside the model's folder")
    relative = PurePosixPath(location)
    if relative.is_absolute() or ".." in relative.parts or "\0" in location:
        raise outside
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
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
    rename switch both files; the data file of the model that was replaced is then removed.
    """
    target = Path(path)
    if "\0" in str(target):
        raise InputError(f"cannot write {str(target)!r}: the name has a null character")
    try:
        if target.exists() and not target.is_file():
            kind = "a directory" if target.is_dir() else "not a regular file"
            raise InputError(f"cannot write {str(target)!r}: it is {kind}")
        _save(model, target)
    except OSError as error:
        raise InputError(f"cannot write {str(target)!r}: {error.strerror}") from None


def _save(model: onnx.ModelProto, target: Path) -> None:
    stale = _own_data_files(target)
    with contextlib.ExitStack() as stack:
        model_file, model_path = stack.enter_context(_temporary_beside(target))
        undo = stack.enter_context(contextlib.ExitStack())
        if needs_external_data(model):
            data_file, data_path = stack.enter_context(_temporary_beside(target))
            model, data_name = _move_weights(model, data_file, target.name)
            _sync(data_file)
            final = target.with_name(data_name)
            if not final.exists():
                undo.callback(final.unlink, missing_ok=True)
            data_path.replace(final)
            stale.discard(final)
        model_file.writelines(serialized(model))
        _sync(model_file)
        model_path.replace(target)
        undo.pop_all()
    for data_path in stale:
        data_path.unlink(missing_ok=True)


def _own_data_files(target: Path) -> set[Path]:
    """The data files that an earlier save wrote for the model now at `target`."""
    pattern = re.compile(re.escape(target.name) + r"\.[0-9a-f]{16}\.data")
    found = {path for path in target.parent.iterdir() if pattern.fullmatch(path.name)}
    if not found or not target.exists():
        return set()
    # A renamed copy of an earlier output may still need a file that the target does not name.
    content = target.read_bytes()
    return {path for path in found if os.fsencode(path.name) in content}


@contextlib.contextmanager
def _temporary_beside(target: Path) -> Iterator[tuple[BinaryIO, Path]]:
    path = target.with_name(f".onnxfuse-{secrets.token_hex(8)}.tmp")
    file = path.open("xb")
    try:
        with file:
            yield file, path
    finally:
        path.unlink(missing_ok=True)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _move_weights(model: onnx.ModelProto, file: BinaryIO, name: str) -> tuple[onnx.ModelProto, str]:
    """Write the large tensors to `file`. Return a model that refers to them, and the file name."""
    digest = hashlib.sha256()

    def without_data(tensor: onnx.TensorProto) -> onnx.TensorProto:
        data = tensor.raw_data
        if not data and (stored_bytes(tensor) or 0) > _INLINE_TENSOR_BYTES:
            data = onnx.numpy_helper.to_array(tensor).tobytes()
        if len(data) <= _INLINE_TENSOR_BYTES:
            return tensor
        file.write(bytes(-file.tell() % _DATA_ALIGNMENT))
        typed_field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        reference = copy_without(tensor, "raw_data", typed_field, "external_data")
        reference.data_location = onnx.TensorProto.EXTERNAL
        reference.external_data.add(key="offset", value=str(file.tell()))
        reference.external_data.add(key="length", value=str(len(data)))
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
        file.write(data)
        return reference

    def stripped(message: Any) -> Any:
        if isinstance(message, onnx.TensorProto):
            return without_data(message)
        holders = _TENSOR_HOLDERS[type(message)]
        copy = copy_without(message, *holders)
        for field in holders:
            value = getattr(message, field)
            if hasattr(value, "extend"):
                getattr(copy, field).extend(stripped(item) for item in value)
            elif message.HasField(field):
                getattr(copy, field).CopyFrom(stripped(value))
        return copy

    light: onnx.ModelProto = stripped(model)
    data_name = f"{name}.{digest.hexdigest()[:16]}.data"
    for tensor in all_tensors(light):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.external_data.add(key="location", value=data_name)
    return light, data_name


_TENSOR_HOLDERS: dict[type, tuple[str, ...]] = {
    onnx.ModelProto: ("graph",),
    onnx.GraphProto: ("node", "initializer"),
    onnx.NodeProto: ("attribute",),
    onnx.AttributeProto: ("t", "g"),
}
