"""Take a model's large tensors out to a data file."""

from collections.abc import Callable
from typing import Any, BinaryIO

import onnx

from onnxfuse.files.protos import copy_without
from onnxfuse.files.validate import stored_bytes

_INLINE_TENSOR_BYTES = 1024
_DATA_ALIGNMENT = 4096
_TENSOR_HOLDERS: dict[type, tuple[str, ...]] = {
    onnx.ModelProto: ("graph",),
    onnx.GraphProto: ("node", "initializer"),
    onnx.NodeProto: ("attribute",),
    onnx.AttributeProto: ("t", "g"),
}


def move_weights(
    model: onnx.ModelProto,
    file: BinaryIO,
    location: str,
    on_write: Callable[[bytes], None] = lambda _: None,
) -> onnx.ModelProto:
    """Append the large tensors to `file`. Return a copy that looks for them at `location`."""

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
        reference.external_data.add(key="location", value=location)
        on_write(data)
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
    return light
