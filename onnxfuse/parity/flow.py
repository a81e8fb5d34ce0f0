"""How rounding spreads through a model, and the choices at which it turns into jumps.

A choice is a node whose result changes by a whole step when a float that it reads changes by a
little: a ranking, a threshold, a rounded length. Two right models choose differently now and then,
so what follows a choice can be compared only if both make it from the same numbers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import TensorProto

from onnxfuse.files.protos import all_graphs, all_nodes, nested_nodes, subgraphs
from onnxfuse.parity import probes

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
_SIZE_OPS = ("Shape", "Size")
# Choices that give floats, each with the first of its inputs that it chooses by.
_STEPPED = {
    **dict.fromkeys(("Ceil", "Floor", "Hardmax", "Mod", "OneHot", "Range", "Round", "Shrink"), 0),
    **dict.fromkeys(("Sign", "ThresholdedRelu", "TopK", "Unique"), 0),
    **dict.fromkeys(("GridSample", "MaxRoiPool", "Resize", "RoiAlign", "Upsample"), 1),
}
# Rounding makes no NaN. A quantizer's steps are small and many, so they add up as rounding does.
_NOT_CHOICES = (*_SIZE_OPS, "IsInf", "IsNaN", "QuantizeLinear", "DynamicQuantizeLinear")
_RANDOM_OPS = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"),
    *("RandomUniform", "RandomUniformLike"),
}


@dataclass(frozen=True)
class Choice:
    #: Where the node is in the main graph.
    position: int
    node: onnx.NodeProto
    #: The tensors that it chooses by.
    inputs: tuple[str, ...]
    #: Whether its subgraph chooses by numbers that it has itself made inexact.
    is_sealed: bool
    #: The input that it holds against a threshold, if it is that kind of choice.
    thresholded: str = ""


class Flow:
    """The facts about a model from `probes.as_reference`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.types: Mapping[str, int] = probes.tensor_types(model)
        self.is_random = any(_may_be_random(node) for node in all_nodes(model))
        self._readers: dict[str, list[onnx.NodeProto]] = {}
        for node in all_nodes(model):
            for name in node.input:
                self._readers.setdefault(name, []).append(node)
        self._outputs = {value.name for inner in all_graphs(model) for value in inner.output}

        stored = {tensor.name for tensor in graph.initializer}
        #: Tensors that carry data, as against sizes, scales and thresholds, which stay exact.
        self.data = {v.name for v in graph.input if _may_be_image(v) and v.name not in stored}
        self._spread(graph, self.data)
        #: Tensors that are no constants, if only because they follow from an input's size.
        self.variable = {v.name for v in graph.input if v.name not in stored}
        for node in nested_nodes(graph.node):
            if not self.variable.isdisjoint(probes.reads(node)):
                self.variable.update(node.output)
        self.variable |= self.data
        #: Tensors that follow a product, and so do differ between two right models.
        self.inexact: set[str] = set()
        self._spread(graph, self.inexact)

        self.choices: list[Choice] = []
        #: The threshold of each choice that has one, by the choice's index.
        self.thresholds: dict[int, str] = {}
        #: The choices, by index, that each tensor or its shape depends on.
        self.behind: dict[str, frozenset[int]] = {}
        #: Tensors that follow a product that follows a choice, as a detector's second stage does.
        self.second_stage: set[str] = set()
        made = {name for node in graph.node for name in node.output}
        handed_over: dict[str, None] = {}
        for position, node in enumerate(graph.node):
            read = list(dict.fromkeys(probes.reads(node)))
            behind = frozenset[int]().union(*(self.behind.get(name, ()) for name in read))
            if (behind and self.has_product(node)) or not self.second_stage.isdisjoint(read):
                self.second_stage.update(node.output)
            if choice := self._choice(position, node, made):
                behind |= {len(self.choices)}
                self.choices.append(choice)
            if behind:
                self.behind.update(dict.fromkeys(node.output, behind))
                if node.op_type not in _SIZE_OPS:
                    handed_over.update(dict.fromkeys(n for n in read if n not in self.behind))
        #: The last tensors before any choice. They show a fault even if nothing is chosen.
        self.frontier = [n for n in handed_over if n in made and self._is_float_data(n)]

    def is_product(self, node: onnx.NodeProto) -> bool:
        types = (self.types.get(name) for name in node.input[:2])
        return node.op_type in PRODUCTS and TensorProto.FLOAT in types

    def has_product(self, node: onnx.NodeProto) -> bool:
        return any(map(self.is_product, nested_nodes([node])))

    def _is_float_data(self, name: str) -> bool:
        return name in self.data and self.types.get(name) in _FLOATS

    def _spread(self, graph: onnx.GraphProto, marked: set[str]) -> None:
        """Marks the results of products, and whatever is computed from a marked tensor."""
        for node in graph.node:
            for inner in subgraphs(node):
                if not marked.isdisjoint(node.input):
                    marked.update(v.name for v in inner.input if self.types.get(v.name) in _FLOATS)
                self._spread(inner, marked)
            follows = node.op_type not in _SIZE_OPS and not marked.isdisjoint(probes.reads(node))
            if follows or self.is_product(node):
                marked.update(node.output)

    def _choice(self, position: int, node: onnx.NodeProto, made: set[str]) -> Choice | None:
        deciding = [name for inner in nested_nodes([node]) for name in self._deciding(inner)]
        if not deciding:
            return None
        is_sealed = False
        if any(subgraphs(node)):
            own: set[str] = set()
            for inner in subgraphs(node):
                self._spread(inner, own)
            is_sealed = not own.isdisjoint(deciding)
            deciding = [name for name in probes.reads(node) if self._is_float_data(name)]
        inputs = tuple(name for name in dict.fromkeys(deciding) if name in made)
        if not (inputs or is_sealed):
            return None
        operands: Sequence[str] = node.input[1::3] if node.op_type == "NonMaxSuppression" else ()
        if node.op_type in _COMPARISONS:
            operands = sorted(node.input, key=lambda name: name not in inputs)
        if len(operands) == 2 and operands[0] in inputs and operands[1] not in ("", *inputs):
            self.thresholds[len(self.choices)] = operands[1]
            return Choice(position, node, inputs, is_sealed, operands[0])
        return Choice(position, node, inputs, is_sealed)

    def _deciding(self, node: onnx.NodeProto) -> Iterator[str]:
        """The float data by which a node without subgraphs chooses."""
        if node.op_type in _NOT_CHOICES or any(subgraphs(node)) or self._is_continuous(node):
            return
        used = (name for name in node.output if name in self._readers or name in self._outputs)
        is_discrete = any(self.types.get(name, _FLOATS[0]) not in _FLOATS for name in used if name)
        if is_discrete or node.op_type in _STEPPED:
            yield from filter(self._is_float_data, node.input[_STEPPED.get(node.op_type, 0) :])

    def _is_continuous(self, node: onnx.NodeProto) -> bool:
        """Whether it interpolates, or spells an activation as Where(x > c, x, f(x)) does."""
        if node.op_type == "GridSample":
            return all(attribute.s != b"nearest" for attribute in node.attribute)
        if node.op_type not in _COMPARISONS or node.output[0] in self._outputs:
            return False
        return all(
            reader.op_type == "Where"
            and self.data.issuperset(reader.input[1:])
            and not set(reader.input[1:]).isdisjoint(node.input)
            for reader in self._readers.get(node.output[0], ())
        )


def _may_be_image(value: onnx.ValueInfoProto) -> bool:
    """Scalars and vectors are more often scales or thresholds."""
    tensor = value.type.tensor_type
    return not tensor.HasField("shape") or len(tensor.shape.dim) > 1


def _may_be_random(node: onnx.NodeProto) -> bool:
    return node.op_type in _RANDOM_OPS or (node.op_type == "Dropout" and len(node.input) > 2)
