"""Where the commands write, checked before any slow work is done."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from onnxfuse.errors import InputError
from onnxfuse.files import atomic


def fused_name(model: Path) -> Path:
    stem = model.stem if model.suffix.lower() == ".onnx" else model.name
    return model.parent / f"{stem}.fused.onnx"


def check_output(path: Path, sources: Iterable[Path | None]) -> None:
    """Refuses a path that cannot be written, or that is one of the command's own inputs."""
    _check(path, [source for source in sources if source is not None], replaceable=None)


def check_model_output(
    path: Path, sources: Iterable[Path | None], replaceable: Path | None = None
) -> None:
    """Like check_output, for a model. It may replace the model `replaceable`, but not its data."""
    from onnxfuse.files.formats import misleading_name

    given = [source for source in (replaceable, *sources) if source is not None]
    _check(path, given, replaceable)
    if problem := misleading_name(path) or _data_at_risk(path, given):
        raise InputError(f"cannot write {str(path)!r}: {problem}")


def write_text(path: Path, text: str) -> None:
    """Leaves `path` whole, old or new, whatever happens."""
    atomic.write_file(path, [text.encode(errors="backslashreplace")])


def _check(path: Path, sources: list[Path], replaceable: Path | None) -> None:
    with atomic.explain_failure(path):
        if missing := next((source for source in sources if not source.exists()), None):
            raise InputError(f"cannot load {str(missing)!r}: the file does not exist")
        if problem := _obstacle(path, sources, replaceable):
            raise InputError(f"cannot write {str(path)!r}: {problem}")


def _obstacle(path: Path, sources: list[Path], replaceable: Path | None) -> str | None:
    if path.is_dir():
        return "it is a directory"
    if not path.parent.is_dir():
        return "its folder does not exist"
    if not os.access(path.parent, os.W_OK | os.X_OK):
        return "its folder is not writable"
    if path.exists() and not path.is_file():
        return "it is not a regular file"
    for source in sources:
        if source is not replaceable and _same(path, source):
            return "it is an input of this command"
        if _holds_weights(path, source):
            return f"it is the data file of {str(source)!r}, an input of this command"
    return "it is read-only" if path.exists() and not os.access(path, os.W_OK) else None


def _holds_weights(path: Path, source: Path) -> bool:
    from onnxfuse.files.model_io import data_places

    # Beside a link, even a new file would be read in place of the data beside the model itself.
    if not (path.exists() or source.is_symlink()):
        return False
    return any(_same(path, place) for place in data_places(source))


def _data_at_risk(path: Path, sources: list[Path]) -> str | None:
    """A save keeps an old data file only for the models beside it that use its own name."""
    from onnxfuse.files.model_io import data_places, saved_data_files

    for file, source in itertools.product(saved_data_files(path), sources):
        beside = any(_same(model.parent, path.parent) for model in (source, source.resolve()))
        names = {place.name for place in data_places(source) if _same(place, file)}
        if names and not (beside and file.name in names):
            return f"that would remove {file.name!r}, the data file of {str(source)!r}"
    return None


def _same(first: Path, second: Path) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)
