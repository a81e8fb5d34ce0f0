"""A damaged model is optimized or refused with an InputError. Nothing else is ever raised.

ONNXFUSE_DAMAGED_MODELS=20000 runs more of them.
"""

import os
import random

import onnx
import pytest
from google.protobuf.message import DecodeError

from onnxfuse.errors import InputError
from onnxfuse.files.model_io import load_model
from onnxfuse.ops.schema import PRECISIONS
from onnxfuse.pipeline import optimize
from tests.support.random_graphs import RandomGraph

COUNT = int(os.environ.get("ONNXFUSE_DAMAGED_MODELS", 120))
BATCH = 20
NUMBERS = (-(2**40), -7, -1, 0, 1, 2, 3, 5, 11, 2**40)


def flip_bytes(model, pick):
    data = bytearray(model.SerializeToString())
    for _ in range(pick.randint(1, 4)):
        data[pick.randrange(len(data))] = pick.choice([0, 1, 255, pick.randrange(256)])
    try:
        model.CopyFrom(onnx.load_from_string(bytes(data)))
    except DecodeError:
        model.graph.ClearField("output")


def edit_list(values, pick, choices):
    position = pick.randint(0, len(values))
    if position < len(values) and pick.random() < 0.8:
        del values[position]
    if pick.random() < 0.7:
        values.insert(position, pick.choice(choices))


def edit_attribute(model, pick):
    attribute = pick.choice([a for node in model.graph.node for a in node.attribute])
    if attribute.ints:
        edit_list(attribute.ints, pick, NUMBERS)
    attribute.i, attribute.f = pick.choice(NUMBERS), pick.choice([0, -1, float("nan"), 1e38])
    for field, kind in (("i", attribute.INT), ("f", attribute.FLOAT)):
        if attribute.type != kind:
            attribute.ClearField(field)


def edit_wiring(model, pick):
    node = pick.choice(model.graph.node)
    if pick.random() < 0.8:
        edit_list(node.input, pick, ["", *(t.name for t in model.graph.initializer), "input0"])
    else:
        edit_list(node.output, pick, ["", "extra"])


def swap_op(model, pick):
    pick.choice(model.graph.node).op_type = pick.choice(model.graph.node).op_type


def edit_weight(model, pick):
    for tensor in pick.sample(list(model.graph.initializer), min(1, len(model.graph.initializer))):
        values = onnx.numpy_helper.to_array(tensor).copy()
        if values.size and pick.random() < 0.6:
            odd = NUMBERS if values.dtype.kind == "i" else (0, -1, float("nan"), float("inf"), 1e38)
            values.flat[pick.randrange(values.size)] = pick.choice(odd)
        else:
            values = pick.choice([values[None], values.ravel(), values.ravel()[:0], values.T])
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))


def edit_input(model, pick):
    declared = pick.choice(model.graph.input).type.tensor_type
    if pick.random() < 0.3:
        declared.elem_type = pick.randrange(30)
    else:
        edit_list(
            declared.shape.dim,
            pick,
            [onnx.TensorShapeProto.Dimension(dim_value=n) for n in NUMBERS],
        )


def edit_opset(model, pick):
    model.opset_import[0].version = pick.randint(-1, 40)


DAMAGE = (flip_bytes, edit_attribute, edit_wiring, swap_op, edit_weight, edit_input, edit_opset)


def damaged(seed):
    pick, model = random.Random(seed), RandomGraph(seed).model()
    pick.choice(DAMAGE)(model, pick)
    return model, pick.choice(PRECISIONS)


@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_result_is_well_formed_or_the_model_is_refused(first):
    for seed in range(first, first + BATCH):
        model, precision = damaged(seed)
        try:
            result = optimize(model, precision=precision)
        except InputError as error:
            assert str(error)
        else:
            assert len(load_model(result.model).graph.output) == len(model.graph.output)
