"""What to quantize in a float model, and that model with its pairs put in.

The optimized model records its scheme, so that `verify` can hold it to the quantized original.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxfuse.calibration.steps import Steps
from onnxfuse.errors import InputError
from onnxfuse.files.protos import copy_of
from onnxfuse.pipeline import in_plain_float32

KEY = "onnxfuse.quantization"


@dataclass(frozen=True)
class Scheme:
    #: The convs whose weights become int8, by their results' names.
    convs: Sequence[str]
    #: The scale and the zero point of each tensor that becomes uint8.
    grids: Mapping[str, tuple[float, int]]
    #: Each conv and projection shortcut that share one integer sum, with their inputs' scales.
    sums: Sequence[Mapping[str, float]] = ()


def with_scheme(plain: onnx.ModelProto, scheme: Scheme) -> onnx.ModelProto:
    """A quantized copy of a model from `in_plain_float32`."""
    model = copy_of(plain)
    graph, convs = model.graph, set(scheme.convs)
    steps = Steps(plain)
    shared = {conv: own for scales in scheme.sums for conv, own in steps.shared(scales).items()}

    def constant(name: str, values: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def pair(name: str) -> Iterator[onnx.NodeProto]:
        scale, zero = scheme.grids[name]
        grid = (
            constant(f"{name}/scale", np.float32(scale)),
            constant(f"{name}/zero", np.uint8(zero)),
        )
        yield helper.make_node("QuantizeLinear", [name, *grid], [f"{name}/bytes"])
        yield helper.make_node("DequantizeLinear", [f"{name}/bytes", *grid], [f"{name}/quantized"])

    def quantized_weights(conv: onnx.NodeProto) -> onnx.NodeProto:
        y = conv.output[0]
        values, scales = steps.weights(y), shared[y] if y in shared else steps.own(y)
        whole = np.rint(values / scales.reshape(-1, *[1] * (values.ndim - 1))).astype(np.int8)
        name = conv.input[1] = f"{y}/weights"
        inputs = [constant(f"{name}/bytes", whole), constant(f"{name}/scale", scales)]
        return helper.make_node("DequantizeLinear", inputs, [name], axis=0)

    nodes = [node for v in graph.input if v.name in scheme.grids for node in pair(v.name)]
    for node in map(copy_of, graph.node):
        node.input[:] = [f"{x}/quantized" if x in scheme.grids else x for x in node.input]
        nodes += [quantized_weights(node)] if convs.intersection(node.output) else []
        nodes += [node, *(new for y in node.output if y in scheme.grids for new in pair(y))]
    del graph.node[:]
    graph.node.extend(nodes)
    replaced = {node.input[1] for node in plain.graph.node if convs.intersection(node.output)}
    replaced -= {name for node in nodes for name in node.input}
    if not any(attribute.HasField("g") for node in nodes for attribute in node.attribute):
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name in replaced:
                del graph.initializer[index]
    record = asdict(scheme)
    if not scheme.sums:  # Versions that do not know it can then read the rest.
        del record["sums"]
    model.metadata_props.add(key=KEY, value=json.dumps(record))
    return model


def is_calibrated(model: onnx.ModelProto) -> bool:
    return any(entry.key == KEY for entry in model.metadata_props)


def with_scheme_of(original: onnx.ModelProto, optimized: onnx.ModelProto) -> onnx.ModelProto:
    if not is_calibrated(optimized) or is_calibrated(original):
        return original
    record = next(entry.value for entry in optimized.metadata_props if entry.key == KEY)
    plain = in_plain_float32(original)[0]
    try:
        scheme = Scheme(**json.loads(record))
        convs = {node.output[0] for node in plain.graph.node if node.op_type == "Conv"}
        if unknown := set(scheme.convs) - convs:
            raise InputError(
                f"the optimized model was calibrated from another original: this one has no "
                f"convolution that makes {min(unknown)!r}"
            )
        return with_scheme(plain, scheme)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"the model's metadata {KEY} is damaged: {error}") from None
