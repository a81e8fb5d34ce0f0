"""The float32 bodies of a model that carries quicker ones, or none.

They say what the kernels compute, so `verify` needs them. They lie in the model's metadata, where
no runtime finds them.
"""

import base64
import zlib
from collections.abc import Sequence

import onnx
from google.protobuf.message import DecodeError

from onnxfuse.errors import InputError
from onnxfuse.ops import schema

KEY = "onnxfuse.exact_bodies"


def replace_bodies(model: onnx.ModelProto, others: Sequence[onnx.FunctionProto]) -> None:
    """Gives our ops other bodies, and sets the exact ones aside unless they already are."""
    ours = [function for function in model.functions if function.domain == schema.DOMAIN]
    if ours == list(others):
        return
    if not any(entry.key == KEY for entry in model.metadata_props):
        packed = zlib.compress(onnx.ModelProto(functions=ours).SerializeToString())
        model.metadata_props.add(key=KEY, value=base64.b64encode(packed).decode())
    _set_bodies(model, others)


def restore_bodies(model: onnx.ModelProto) -> None:
    for entry in model.metadata_props:
        if entry.key == KEY:
            try:
                holder = onnx.ModelProto.FromString(zlib.decompress(base64.b64decode(entry.value)))
            except (ValueError, zlib.error, DecodeError) as error:
                raise InputError(f"the model's metadata {KEY} is damaged: {error}") from None
            _set_bodies(model, holder.functions)


def _set_bodies(model: onnx.ModelProto, bodies: Sequence[onnx.FunctionProto]) -> None:
    for index in reversed(range(len(model.functions))):
        if model.functions[index].domain == schema.DOMAIN:
            del model.functions[index]
    model.functions.extend(bodies)
