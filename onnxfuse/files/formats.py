"""Tell what a model file is, and parse it: binary ONNX, or one of ONNX's text formats."""

import itertools
import re
import warnings
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnxfuse.errors import InputError

_PROTOBUF_LIMIT = 2 << 30
# The tag of `ir_version`, which is a binary model's first field. No text starts with it.
_BINARY_START = b"\x08"
_MAX_DETAIL_CHARACTERS = 300
_MAX_BRACKET_DEPTH = 200

_OTHER_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"PK\x03\x04": "a PyTorch checkpoint or other zip file; export it with torch.onnx.export",
    rb"\x80[\x02-\x05]": "a pickled PyTorch checkpoint; export it with torch.onnx.export",
    rb".{3}\0ORTM": "in ONNX Runtime's .ort format; use the .onnx model that it was made from",
}
# ONNX's own parser lets C++'s errors about numbers through, as the built-in ones.
_TEXT_ERRORS = (
    json_format.ParseError,
    text_format.ParseError,
    onnx.parser.ParseError,
    DecodeError,
    RuntimeError,
    ValueError,
    IndexError,
)


def parse_model(path: Path) -> onnx.ModelProto:
    """The model in a file, unchecked and without its external data."""
    if not path.exists():
        raise InputError("the file does not exist")
    if not path.is_file():
        raise InputError(f"it is {'a directory' if path.is_dir() else 'not a regular file'}")
    start = _start_of(path)
    if not start:
        raise InputError("the file is empty")
    for signature, description in _OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            raise InputError(f"it is {description}")
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise InputError("an ONNX file cannot exceed 2 GiB; save the model with external data")
    # A link's name, or else that of the file which it leads to.
    text = _text_format(path) or _text_format(path.resolve())
    if text and not start.startswith(_BINARY_START):
        return _parse_text(path.read_bytes(), text)
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        if re.fullmatch(rb"[\s -~]+", start):
            raise InputError(
                "it is text, and not an ONNX model unless its name gives the format: "
                ".textproto, .json or .onnxtxt"
            ) from None
        raise InputError("it is truncated, nested too deeply, or not an ONNX model") from None


def may_be_model(path: Path) -> bool:
    """A quick look, to pass over the other files in a folder."""
    return path.is_file() and (bool(_text_format(path)) or _start_of(path)[:1] == _BINARY_START)


def misleading_name(path: Path) -> str | None:
    """Why a binary model would not load again under this name.

    ONNX and ONNX Runtime choose a reader by the extension, and ONNX Runtime has none for text.
    """
    if _text_format(path) or path.suffix.lower() == ".ort":
        return (
            f"{path.suffix} names another format, and models are saved as binary ONNX; "
            "give an output name that ends in .onnx"
        )
    return None


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _text_format(path: Path) -> str | None:
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def _parse_text(content: bytes, name: str) -> onnx.ModelProto:
    try:
        if name == "onnxtxt" and _bracket_depth(content) > _MAX_BRACKET_DEPTH:
            raise ValueError("it is nested too deeply")
        # The warning asks for reports to ONNX, which calls one of the formats experimental.
        with warnings.catch_warnings(action="ignore"):
            model = onnx.load_model_from_string(content.decode("utf-8-sig"), name)
        # Only the binary reader limits how deeply every kind of message nests.
        return onnx.load_model_from_string(model.SerializeToString())
    except _TEXT_ERRORS as error:
        raise InputError(f"it is not an ONNX model in {name} format: {_brief(error)}") from None


def _bracket_depth(content: bytes) -> int:
    """Before onnx 1.24, its own parser recurses until the stack overflows."""
    tokens = re.findall(rb'"(?:[^"\\]|\\.)*+"?|#[^\n]*|[(){}]', content, re.DOTALL)
    steps = ((token in b"({") - (token in b")}") for token in tokens)
    return max(itertools.accumulate(steps), default=0)


def _brief(error: Exception) -> str:
    """The parsers give the position, then quote a line that may hold a whole tensor, then why."""
    message = error.args[0] if len(error.args) == 1 else error
    text = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
    text, half = " ".join(text.split()), _MAX_DETAIL_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"
