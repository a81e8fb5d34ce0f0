"""One copy of a model's weights on the GPU, for several sessions."""

import math
import secrets

import numpy as np
import onnx
import onnxruntime as ort

from onnxfuse.runtime import cuda, lane
from onnxfuse.runtime.models import OUR_DOMAIN

_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


class SharedWeights:
    """Sessions that load `model` with the given options share the weights of its fused nodes.

    This object must outlive them. Options cannot be copied and never forget an initializer, so the
    weights get new names, which no other model that is loaded with those options can have.
    """

    def __init__(self, source: str | bytes, options: ort.SessionOptions, device_id: int) -> None:
        model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        tensors, prefix = _shareable(model.graph), secrets.token_hex(8)
        names = {tensor.name: f"{prefix}/{tensor.name}" for tensor in tensors}
        for tensor in tensors:
            tensor.name = names[tensor.name]
        for node in model.graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
        # It keeps its values, so a session that declines the shared ones is still right.
        self.model: bytes = model.SerializeToString()
        self._values = {tensor.name: _upload(tensor, device_id) for tensor in tensors}
        for name, value in self._values.items():
            options.add_initializer(name, value)


def _shareable(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """The constants that only our nodes read, since ONNX Runtime may rewrite any other."""
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return []
    ours = {name for node in graph.node if node.domain == OUR_DOMAIN for name in node.input}
    ours -= {name for node in graph.node if node.domain != OUR_DOMAIN for name in node.input}
    ours -= {value.name for value in (*graph.input, *graph.output)}
    return [
        tensor
        for tensor in graph.initializer
        if tensor.name in ours and tensor.data_type in _FLOAT_TYPES and math.prod(tensor.dims)
    ]


def _upload(tensor: onnx.TensorProto, device_id: int) -> ort.OrtValue:
    array = np.ascontiguousarray(onnx.numpy_helper.to_array(tensor))
    shape, kind = list(tensor.dims), tensor.data_type
    owner = ort.OrtValue.ortvalue_from_shape_and_type(shape, kind, lane.DEVICE, device_id)
    cuda.copy(owner.data_ptr(), array.ctypes.data, array.nbytes, cuda.DEFAULT_STREAM)
    cuda.synchronize(cuda.DEFAULT_STREAM)
    # Options refuse a value that owns its memory. This view keeps the owner alive.
    return ort.OrtValue.from_dlpack(owner.__dlpack__())
