"""Finds the native library."""

import os
import sys
from pathlib import Path

import onnxfuse
from onnxfuse.errors import OnnxfuseError

LIBRARY_NAME = "libonnxfuse.so"
OVERRIDE_VARIABLE = "ONNXFUSE_LIBRARY"


def get_library_path() -> str:
    """The file to pass to `SessionOptions.register_custom_ops_library`."""
    if override := os.environ.get(OVERRIDE_VARIABLE):
        if not Path(override).is_file():
            raise OnnxfuseError(f"{OVERRIDE_VARIABLE} names {override}, which is not a file")
        return str(Path(override).resolve())
    for folder in _package_folders():
        if (candidate := folder / "lib" / LIBRARY_NAME).is_file():
            return str(candidate.resolve())
    raise OnnxfuseError(
        f"{LIBRARY_NAME} is not built. Run `pip install .` in the onnxfuse checkout, "
        f"or set {OVERRIDE_VARIABLE} to the library's path."
    )


def _package_folders() -> list[Path]:
    """An editable install splits the package in two, and a checkout can hide an installed copy."""
    return [Path(entry) for entry in onnxfuse.__path__] + [
        Path(entry, "onnxfuse") for entry in sys.path if entry
    ]
