"""Spell the quantizers' operator form in pairs: QLinearConv is a Conv between DQs and a Q."""

import itertools
from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from onnxfuse.files.protos import all_graphs, all_nodes, copy_of, standard_as_empty

_CONTRIB = "com.microsoft"
_PER_AXIS_OPSET = 13
# The float op of each, where the operands start, and where the result's scale lies. An operand is
# three inputs: its bytes, its scale and its zero point.
_FORMS: dict[tuple[str, str], tuple[str, Sequence[int], int]] = {
    ("", "QLinearConv"): ("Conv", (0, 3), 6),
    ("", "QLinearMatMul"): ("MatMul", (0, 3), 6),
    (_CONTRIB, "QGemm"): ("Gemm", (0, 3), 7),
    (_CONTRIB, "QLinearConcat"): ("Concat", range(2, 2**31, 3), 0),
    **{(_CONTRIB, f"QLinear{op}"): (op, (0, 3), 6) for op in ("Add", "Mul")},
    **{
        (_CONTRIB, f"QLinear{op}"): (op, (0,), 3)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
}
_BIASES = {"Conv": 8, "Gemm": 6}
# The attributes that the float ops do not have.
_LAYOUT, _SOFTMAX_OPSET = "channels_last", "opset"


def in_pairs(model: onnx.ModelProto) -> onnx.ModelProto:
    """A changed copy, or the model itself if it has no QLinearConv."""
    if all(node.op_type != "QLinearConv" for node in all_nodes(model, functions=False)):
        return model
    model = copy_of(model)
    opset = min(o.version for o in model.opset_import if not standard_as_empty(o.domain))
    graphs = all_graphs(model)
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    taken = {*constants, *(name for node in all_nodes(model) for name in node.output)}
    names = (name for n in itertools.count() if (name := f"onnxfuse/pair_{n}") not in taken)
    for graph in graphs[::-1]:
        nodes = [new for old in graph.node for new in _spelled(old, opset, constants, names)]
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def _spelled(
    node: onnx.NodeProto, opset: int, constants: dict[str, onnx.TensorProto], names: Iterator[str]
) -> list[onnx.NodeProto]:
    form = _FORMS.get((standard_as_empty(node.domain), node.op_type))
    settings = {a.name: a.i for a in node.attribute}
    if form is None or settings.get(_LAYOUT) or len(node.output) != 1:
        return [copy_of(node)]
    op, starts, result = form
    given = [*node.input, *[""] * 9]
    operands = [given[i : i + 3] for i in itertools.takewhile(lambda i: given[i], starts)]
    scales = [constants.get(scale) for _, scale, _ in operands]
    if not operands or any(s is None or s.data_type != onnx.TensorProto.FLOAT for s in scales):
        return [copy_of(node)]
    is_per_axis = any(size != 1 for scale in scales if scale for size in scale.dims)
    is_other_softmax = (settings.get(_SOFTMAX_OPSET, opset) < 13) != (opset < 13)
    # Without its zero point, a result has the type of its operands, which a Q would not know.
    is_untyped = given[result] and not given[result + 1]
    if (is_per_axis and opset < _PER_AXIS_OPSET) or is_other_softmax or is_untyped:
        return [copy_of(node)]

    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, inputs: Sequence[str], axis: int | None = None) -> str:
        present, axis = [name for name in inputs if name], axis if is_per_axis else None
        nodes.append(helper.make_node(op_type, present, [next(names)], axis=axis))
        return str(nodes[-1].output[0])

    weight_axis = 0 if op == "Conv" or settings.get("transB") else -1
    axes = (weight_axis if index == 1 else None for index in itertools.count())
    inputs = [add("DequantizeLinear", o, axis) for o, axis in zip(operands, axes, strict=False)]
    if op in _BIASES and given[_BIASES[op]]:
        unit = add("Mul", [operands[0][1], operands[1][1]])
        inputs.append(add("DequantizeLinear", [given[_BIASES[op]], unit], -1))
    y = add(op, inputs)
    nodes[-1].name = node.name
    nodes[-1].attribute.extend(a for a in node.attribute if a.name not in (_LAYOUT, _SOFTMAX_OPSET))
    if op == "Gemm":  # QGemm's alpha scales its bias too.
        alphas = [a.f for a in node.attribute if a.name == "alpha"]
        nodes[-1].attribute.extend(helper.make_attribute("beta", alpha) for alpha in alphas)
    if given[result]:
        add("QuantizeLinear", [y, *given[result : result + 2]])
    nodes[-1].output[0] = node.output[0]
    return nodes
