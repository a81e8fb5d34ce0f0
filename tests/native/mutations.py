"""Random edits to the custom nodes of a model. Each returns what it did, in words."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxfuse.ops import schema

# Small, or past a limit. AddressSanitizer aborts where a huge valid output would get an error.
INTEGERS = (-(2**63), -(2**31), -1, 0, 0, 1, 1, 2, 2, 3, 4, 7, 2**31 - 1, 2**32, 2**63 - 1)
FLOATS = (-1.0, 0.0, 1e-30, 0.3, 0.5, 1.0, 2.5, 2e9, 3e38, math.inf, -math.inf, math.nan)
WORDS = (*schema.ACTIVATIONS, "Add", "Mul", "max", "average", "linear", "SAME_UPPER", "SAME_LOWER")
WORDS += (
    "channels_first",
    "reflect",
    "edge",
    "align_corners",
    "ceil",
    "",
    "1|||",
    "\0",
    "x" * 5000,
)
TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT64)
TYPES += (TensorProto.UINT8, TensorProto.DOUBLE)


def set_attribute(pick, graph, node):
    name = pick.choice([*schema.ATTRIBUTES[node.op_type], "revision"])
    pool = pick.choice([INTEGERS, FLOATS, WORDS])
    value = pick.choice([pick.choice(pool), pick.choices(pool, k=pick.randint(1, 7))])
    _remove_attribute(node, name)
    node.attribute.append(helper.make_attribute(name, value))
    return f"{name} = {value!r:.200}"


def change_a_value(pick, graph, node):
    attribute = pick.choice(node.attribute)
    if values := attribute.ints or attribute.floats:
        values[pick.randrange(len(values))] = pick.choice(INTEGERS if attribute.ints else FLOATS)
    elif attribute.type == attribute.STRING:
        attribute.s = pick.choice(WORDS).encode()
    elif attribute.type == attribute.INT and attribute.name != "revision":
        attribute.i = pick.choice(INTEGERS)
    return f"{attribute.name} = {helper.get_attribute_value(attribute)!r:.200}"


def drop_attribute(pick, graph, node):
    name = pick.choice(node.attribute).name
    _remove_attribute(node, name)
    return f"no {name}"


def change_a_tensor(pick, graph, node):
    tensors = [tensor for tensor in graph.initializer if tensor.name in node.input]
    if not tensors:
        return rewire(pick, graph, node)
    tensor = pick.choice(tensors)
    shape, element = list(tensor.dims), tensor.data_type
    axis, choice = pick.randint(0, max(len(shape) - 1, 0)), pick.random()
    if choice < 0.7 and shape:
        shape[axis] = pick.choice([0, 1, 2, max(shape[axis] - 1, 0), shape[axis] + 1])
    elif choice < 0.85:
        shape[axis : axis + 1] = pick.choice([[], [1, *shape[axis : axis + 1]]])
    else:
        element = pick.choice(TYPES)
    values = np.full(shape, 1, helper.tensor_dtype_to_np_dtype(element))
    if element == TensorProto.INT64 and values.size:
        values.flat[0] = pick.choice(INTEGERS)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return f"{tensor.name} is {values.dtype}{shape}"


def rewire(pick, graph, node):
    earlier = list(graph.node)[: list(graph.node).index(node)]
    names = [t.name for t in graph.initializer] + [y for other in earlier for y in other.output]
    index, name = pick.randint(0, len(node.input)), pick.choice(["", pick.choice(names)])
    node.input[index : index + 1] = [name]
    return f"input {index} is {name!r}"


def change_an_output(pick, graph, node):
    output, choice = pick.choice(graph.output), pick.random()
    if choice < 0.4:
        output.type.tensor_type.elem_type = pick.choice(TYPES)
        return f"{output.name} has type {output.type.tensor_type.elem_type}"
    node.output.insert(pick.randint(0, len(node.output)), "" if choice < 0.7 else "extra")
    return f"outputs are {node.output}"


def change_the_op(pick, graph, node):
    node.op_type = pick.choice(schema.OPS)
    return "has another op"


def _remove_attribute(node, name):
    for attribute in [attribute for attribute in node.attribute if attribute.name == name]:
        node.attribute.remove(attribute)


WEIGHTS = {
    set_attribute: 3,
    change_a_value: 5,
    drop_attribute: 1,
    change_a_tensor: 6,
    rewire: 2,
    change_an_output: 1,
    change_the_op: 1,
}


def mutate(pick, model):
    """Makes one to three edits to one custom node of `model`, and describes them."""
    node = pick.choice([node for node in model.graph.node if node.domain == schema.DOMAIN])
    edits = pick.choices(list(WEIGHTS), list(WEIGHTS.values()), k=pick.choice([1, 1, 2, 3]))
    done = [edit(pick, model.graph, node) for edit in edits if node.attribute]
    return f"{node.op_type} {node.name}: {'; '.join(done)}"
