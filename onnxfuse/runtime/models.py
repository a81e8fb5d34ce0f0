"""The little that a session reads from a model itself. It needs onnx, which is slow to import."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

OUR_DOMAIN = "ai.onnxfuse"
# These only give a tensor another shape.
_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def has_only_our_kernels(source: str | bytes) -> bool:
    nodes = _outline(source).graph.node
    others = [node for node in nodes if node.domain != OUR_DOMAIN]
    only_views = all(not node.domain and node.op_type in _VIEWS for node in others)
    return only_views and len(others) < len(nodes)


def with_our_ops_renamed(source: str | bytes) -> bytes | None:
    """None if the model has no bodies for them, or is too large for one message."""
    model = _outline(source)
    if not any(function.domain == OUR_DOMAIN for function in model.functions):
        return None
    renamed = f"{OUR_DOMAIN}.bodies"
    model.opset_import.add(domain=renamed, version=1)
    for entry in (*model.functions, *_nodes(model.graph)):
        if entry.domain == OUR_DOMAIN:
            entry.domain = renamed
    if isinstance(source, str):
        onnx.load_external_data_for_model(model, str(Path(source).parent))
    try:
        return bytes(model.SerializeToString())
    except EncodeError:
        return None


def _outline(source: str | bytes) -> onnx.ModelProto:
    """Without external data. It is empty for a file in ONNX Runtime's own format."""
    try:
        return onnx.load_from_string(
            source if isinstance(source, bytes) else Path(source).read_bytes()
        )
    except DecodeError:
        return onnx.ModelProto()


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
