"""Optimized models in the user's cache folder, each made and checked once.

An entry is a folder with the model and a record of its files' digests and its verdict. The record
is written last, under the entry's lock, and an entry that does not match it is made again.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import platformdirs

import onnxfuse
from onnxfuse.errors import InputError
from onnxfuse.files import atomic
from onnxfuse.files.model_io import borrow_model, save_model, saved_data_files
from onnxfuse.files.protos import all_nodes, serialized
from onnxfuse.runtime import environment

_MODEL, _RECORD = "model.onnx", "record.json"
_CONVS = ("Conv", "ConvTranspose")
_PACKAGE = Path(onnxfuse.__file__).parent


@dataclass(frozen=True)
class Optimization:
    #: The verdict of the parity check, and its reason.
    status: str
    reason: str
    report: str
    #: The file in the cache, or the model's bytes if that cannot be written. None if it failed.
    model: Path | bytes | None
    was_cached: bool = False
    #: Why the cache could not be written.
    obstacle: str | None = None


def optimized(
    source: str | bytes,
    device: str,
    precision: str,
    shapes: Mapping[str, Sequence[int]] | None,
    keep_fp32: Sequence[str],
    needs_convs: bool = False,
) -> Optimization | None:
    """None if it is optimized already, or lacks the convolutions that it needs to have.

    `device` is where it is checked, and so is a part of the key.
    """
    from onnxfuse.pipeline import checked_precision, checked_shapes, is_optimized

    original = borrow_model(_parsed(source) if isinstance(source, bytes) else source)
    options: dict[str, Any] = {
        "precision": checked_precision(precision),
        "shapes": checked_shapes(shapes),
    }
    if is_optimized(original):
        onnxfuse.optimize(original, **options, keep_fp32=keep_fp32)  # It refuses other options.
        return None
    if needs_convs and not any(node.op_type.endswith(_CONVS) for node in all_nodes(original)):
        return None
    root = platformdirs.user_cache_path("onnxfuse")
    folder = root / _key(original, device, [options, list(keep_fp32)])
    make = functools.cache(lambda: _make(original, device, options, keep_fp32))
    try:
        # Saving a large model locks its own folder, so that one cannot be held here.
        for path in (root, folder, lock := folder / "lock"):
            path.mkdir(0o700, parents=True, exist_ok=True)
        with atomic.exclusive(lock):
            if found := _read(folder):
                return found
            made = make()
            try:
                return _write(folder, *made)
            except InputError as error:
                obstacle = str(error)
    except OSError as error:
        obstacle = str(error)
    model, facts = make()
    return Optimization(**facts, model=model and model.SerializeToString(), obstacle=obstacle)


def _parsed(data: bytes) -> onnx.ModelProto:
    from google.protobuf.message import DecodeError

    try:
        return onnx.load_from_string(data)
    except DecodeError:
        raise InputError("cannot load the model: these bytes are no ONNX model") from None


def _key(original: onnx.ModelProto, device: str, options: object) -> str:
    machine = environment.inspect()
    gpu = machine.gpu if device == "cuda" else None
    # The check ran this GPU's kernels, after this runtime's rewrites.
    facts = [options, machine.onnxfuse, machine.onnxruntime, gpu and gpu.name, _code_digest()]
    return _digest([json.dumps(facts, sort_keys=True).encode()], serialized(original))[:32]


@functools.cache
def _code_digest() -> str:
    """Two builds may have one version."""
    library = environment.inspect().library_path
    files = [*sorted(_PACKAGE.rglob("*.py")), *([Path(library)] if library else [])]
    return _digest(path.read_bytes() for path in files)


def _digest(*parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in (piece for part in parts for piece in part):
        digest.update(piece)
    return digest.hexdigest()


def _make(
    original: onnx.ModelProto, device: str, options: dict[str, Any], keep_fp32: Sequence[str]
) -> tuple[onnx.ModelProto | None, dict[str, Any]]:
    from onnxfuse.parity.repair import optimize_and_check

    fuse = functools.partial(onnxfuse.optimize, original, **options)
    check = functools.partial(onnxfuse.verify, original, device=device)
    result, parity = optimize_and_check(fuse, keep_fp32, check)
    assert parity is not None
    facts = {"status": parity.status, "reason": parity.reason, "report": str(result.report)}
    return None if parity.status == "failed" else result.model, facts


def _digests(folder: Path) -> dict[str, str]:
    digests = {}
    for path in (folder / _MODEL, *saved_data_files(folder / _MODEL)):
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _read(folder: Path) -> Optimization | None:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        facts = {name: record[name] for name in ("status", "reason", "report")}
        if facts["status"] not in ("passed", "not verified") or record["files"] != _digests(folder):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return Optimization(**facts, model=folder / _MODEL, was_cached=True)


def _write(folder: Path, model: onnx.ModelProto | None, facts: dict[str, Any]) -> Optimization:
    # A failure is not kept, since its cause may pass, as a lack of memory does.
    if model is None:
        return Optimization(**facts, model=None)
    save_model(model, folder / _MODEL)
    record = {**facts, "files": _digests(folder)}
    atomic.write_file(folder / _RECORD, [json.dumps(record, indent=1).encode()])
    return Optimization(**facts, model=folder / _MODEL)
