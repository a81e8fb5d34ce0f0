"""Plants faults in copies of optimized models. Each returns the copy and the broken node's name."""

from onnx import numpy_helper

from onnxfuse.files.protos import copy_of
from onnxfuse.ops import schema
from tests.support.links import link_nodes


def _fused_convs(model):
    """A chain's links count one by one, under the chain's name."""
    found = []
    for node in model.graph.node:
        for link in link_nodes(node):
            link.name = node.name
            found += [link] * (link.op_type in (schema.FUSED_CONV, schema.MOBILE_CONV))
    return found


def _weight(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def _edit(tensor, change):
    values = change(numpy_helper.to_array(tensor).copy())
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def shift_one_bias(model, position=3):
    def shift(bias):
        bias[5] += 1
        return bias

    model = copy_of(model)
    node = _fused_convs(model)[position]
    _edit(_weight(model, node.input[schema.Input.B]), shift)
    return model, node.name


def swap_filter_axes(model):
    model = copy_of(model)
    node = [n for n in _fused_convs(model) if _weight(model, n.input[1]).dims[1] == 3][1]
    _edit(_weight(model, node.input[schema.Input.W]), lambda weight: weight.swapaxes(1, 2))
    return model, node.name
