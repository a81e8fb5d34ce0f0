"""Another interface for a model, on request: images as bytes, and float16 outputs.

It is added to the original in standard ops, before any pass. The result records it, so that
`verify` and `bench` can add the same to the original that they are given.
"""

import json
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxfuse.errors import InputError
from onnxfuse.files.protos import all_graphs, copy_of, nested_nodes, standard_as_empty, subgraphs

KEY = "onnxfuse.interface"

_MOST_CHANNELS = 4
# Before this, Sub and Div do not broadcast by themselves.
_OLDEST_OPSET = 7


@dataclass(frozen=True)
class Uint8Input:
    """The model takes pixels of 0 to 255 as [N, H, W, C], and works on `(pixel - mean) / std`.

    Each is one number, or one for each channel. `name` chooses among several image inputs.
    """

    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    name: str | None = None


def with_interface(
    model: onnx.ModelProto, image: Uint8Input | None, fp16_outputs: bool
) -> onnx.ModelProto:
    """A changed copy, or the model itself if nothing is asked or it has that interface."""
    if image is None and not fp16_outputs:
        return model
    if image is not None:
        image = _checked(image)
    record = json.dumps({"image": image and asdict(image), "fp16_outputs": fp16_outputs})
    if (present := _record_of(model)) is not None:
        if present != record:
            raise InputError("the model's interface was already changed; use the original model")
        return model
    model = copy_of(model)
    if image is not None:
        _take_bytes(model, image)
    if fp16_outputs:
        _give_float16(model)
    model.metadata_props.add(key=KEY, value=record)
    return model


def with_interface_of(original: onnx.ModelProto, optimized: onnx.ModelProto) -> onnx.ModelProto:
    if (record := _record_of(optimized)) is None:
        return original
    try:
        asked = json.loads(record)
        image, outputs = asked["image"] and Uint8Input(**asked["image"]), asked["fp16_outputs"]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"the model's metadata {KEY} is damaged: {error}") from None
    return with_interface(original, image, outputs)


def require_channels_last(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> None:
    """Refuses a shape for an image of bytes that is written in the original's order."""
    for value in model.graph.input:
        sizes = shapes.get(value.name, ())
        is_image = value.type.tensor_type.elem_type == TensorProto.UINT8 and len(sizes) == 4
        if is_image and sizes[1] <= _MOST_CHANNELS < sizes[3]:
            wanted = "x".join(str(sizes[axis]) for axis in (0, 2, 3, 1))
            raise InputError(f"as uint8, input {value.name!r} is channels-last, so give {wanted}")


def _record_of(model: onnx.ModelProto) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == KEY), None)


def _checked(image: Uint8Input) -> Uint8Input:
    if not isinstance(image, Uint8Input):
        raise InputError(f"uint8_input must be an onnxfuse.Uint8Input, not {image!r}")
    mean, std = _numbers("mean", image.mean), _numbers("std", image.std)
    if min(std) <= 0:
        raise InputError(f"std must be positive, and is {list(std)}")
    if min(std) < 1 or any(0 < value < 1 for value in mean):
        raise InputError(
            f"mean {list(mean)} and std {list(std)} look like fractions, but pixels run from 0 "
            "to 255; multiply both by 255"
        )
    return Uint8Input(mean, std, image.name)


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    values = np.asarray(given, object).ravel().tolist()
    if not values or not all(isinstance(v, numbers.Real) and math.isfinite(v) for v in values):
        raise InputError(f"{name} must be one finite number or one for each channel, not {given!r}")
    return tuple(map(float, values))


def _image_input(graph: onnx.GraphProto, name: str | None) -> onnx.ValueInfoProto:
    constants = {tensor.name for tensor in graph.initializer}
    images: list[onnx.ValueInfoProto] = [
        value
        for value in graph.input
        if value.name not in constants
        and value.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
        and len(value.type.tensor_type.shape.dim) == 4
    ]
    chosen = [value for value in images if name in (None, value.name)]
    if len(chosen) == 1:
        return chosen[0]
    if not images:
        raise InputError("the model has no float input of four axes to take as uint8")
    names = ", ".join(repr(value.name) for value in images)
    problem = "name the input to take as uint8" if chosen else f"{name!r} is no image input"
    raise InputError(f"{problem}; the model's image inputs are {names}")


def _take_bytes(model: onnx.ModelProto, image: Uint8Input) -> None:
    value = _image_input(model.graph, image.name)
    name, declared = value.name, value.type.tensor_type
    opsets = (o.version for o in model.opset_import if not standard_as_empty(o.domain))
    if min(opsets, default=0) < _OLDEST_OPSET:
        raise InputError(f"a uint8 input needs opset {_OLDEST_OPSET} or later")
    if any(output.name == name for output in model.graph.output):
        raise InputError(f"input {name!r} is also an output, so it cannot become uint8")
    dims = list(map(copy_of, declared.shape.dim))
    first, last = dims[1].dim_value, dims[3].dim_value
    is_last = 0 < last <= _MOST_CHANNELS and not 0 < first <= _MOST_CHANNELS
    mean, std = (np.array(values, np.float32) for values in (image.mean, image.std))
    channels = max(last if is_last else first, 0) or max(mean.size, std.size)
    if {mean.size, std.size} - {1, channels}:
        raise InputError(
            f"input {name!r} has {channels} channels, but mean has {mean.size} values "
            f"and std {std.size}"
        )

    # In the layout that the model had, the optimizer knows a scale and shift before a conv.
    shape = (-1,) if is_last else (-1, 1, 1)
    steps: list[tuple[str, Any]] = [("Cast", {"to": TensorProto.FLOAT})]
    steps += [] if is_last else [("Transpose", {"perm": [0, 3, 1, 2]})]
    steps += [("Sub", mean.reshape(shape))] * bool(mean.any())
    steps += [("Div", std.reshape(shape))] * bool((std != 1).any())
    steps += [("Cast", {"to": declared.elem_type})] * (declared.elem_type != TensorProto.FLOAT)
    stem = _free_stem(model, name)
    _rename(model, name, f"{stem}{len(steps) - 1}")
    nodes, x = [], name
    for index, (op, operand) in enumerate(steps):
        y, inputs = f"{stem}{index}", [x]
        if isinstance(operand, np.ndarray):
            inputs.append(f"{y}/operand")
            constant = onnx.numpy_helper.from_array(operand)
            nodes.append(helper.make_node("Constant", [], inputs[1:], value=constant))
            operand = {}
        nodes.append(helper.make_node(op, inputs, [y], f"{y}/{op}", **operand))
        x = y
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    value.name, declared.elem_type = name, TensorProto.UINT8
    if not is_last:
        del declared.shape.dim[:]
        declared.shape.dim.extend(dims[axis] for axis in (0, 2, 3, 1))


def _give_float16(model: onnx.ModelProto) -> None:
    graph = model.graph
    inputs = {value.name for value in graph.input}
    wide = [v.name for v in graph.output if v.type.tensor_type.elem_type == TensorProto.FLOAT]
    for name in dict.fromkeys(wide):
        if name in inputs:
            raise InputError(f"output {name!r} is also an input, so it cannot become float16")
        inner = _free_stem(model, name) + "0"
        _rename(model, name, inner)
        cast = helper.make_node("Cast", [inner], [name], f"{inner}/Cast", to=TensorProto.FLOAT16)
        graph.node.append(cast)
        for value in graph.output:
            if value.name == inner:
                value.name, value.type.tensor_type.elem_type = name, TensorProto.FLOAT16


def _free_stem(model: onnx.ModelProto, name: str) -> str:
    """A start that no name in the model has."""
    used = [each for node in nested_nodes(model.graph.node) for each in (node.name, *node.output)]
    used += [entry.name for g in all_graphs(model) for entry in (*g.input, *g.initializer)]
    stem = f"{name}/interface_"
    while any(isinstance(other, str) and other.startswith(stem) for other in used):
        stem += "_"
    return stem


def _rename(model: onnx.ModelProto, old: str, new: str) -> None:
    """At every depth, so that a subgraph's own tensor of that name still hides the outer one."""
    graphs = [model.graph]
    for graph in graphs:
        sparse = (tensor.values for tensor in graph.sparse_initializer)
        for entry in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
            if entry.name == old:
                entry.name = new
        for node in graph.node:
            graphs.extend(subgraphs(node))
            for names in (node.input, node.output):
                for index, name in enumerate(names):
                    if name == old:
                        names[index] = new
