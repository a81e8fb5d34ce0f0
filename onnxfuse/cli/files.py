"""Where the commands write, checked before any slow work is done."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from onnxfuse.errors import InputError


def fused_name(model: Path) -> Path:
    stem = model.stem if model.suffix.lower() == ".onnx" else model.name
    return model.parent / f"{stem}.fused.onnx"


def check_output(path: Path, sources: Iterable[Path | None]) -> None:
    """Refuses a path that cannot be written, or that is one of the command's own inputs."""
    sources = [source for source in sources if source is not None]
    try:
        if missing := next((source for source in sources if not source.exists()), None):
            raise InputError(f"cannot load {str(missing)!r}: the file does not exist")
        problem = _obstacle(path, sources)
    except OSError as error:
        problem = error.strerror
    if problem:
        raise InputError(f"cannot write {str(path)!r}: {problem}")


def write_text(path: Path, text: str) -> None:
    """Leaves `path` whole, old or new, whatever happens."""
    temporary = path.with_name(f".onnxfuse-{secrets.token_hex(8)}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from None
    finally:
        temporary.unlink(missing_ok=True)


def _files_of(source: Path) -> list[Path]:
    """A file, and the external data that it names if it is a model."""
    import onnx
    from google.protobuf.message import DecodeError

    from onnxfuse.files.protos import all_tensors

    try:
        model = onnx.ModelProto.FromString(source.read_bytes() if source.is_file() else b"")
    except (DecodeError, OSError):
        return [source]
    entries = (entry for tensor in all_tensors(model) for entry in tensor.external_data)
    names = {entry.value for entry in entries if entry.key == "location"}
    return [source, *filter(os.path.isfile, (source.parent / name for name in names))]


def _obstacle(path: Path, sources: Iterable[Path]) -> str | None:
    if path.is_dir():
        return "it is a directory"
    if not path.parent.is_dir():
        return "its folder does not exist"
    if not os.access(path.parent, os.W_OK | os.X_OK):
        return "its folder is not writable"
    if not path.exists():
        return None
    if not path.is_file():
        return "it is not a regular file"
    if any(path.samefile(file) for source in sources for file in _files_of(source)):
        return "it is an input of this command"
    return None if os.access(path, os.W_OK) else "it is read-only"
