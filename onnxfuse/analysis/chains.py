"""Match the elementwise nodes after a tensor against the epilogue of our ops:

    activation2(activation(x * scale + bias) (+ or *) z) * post_scale + post_shift

The channel axis is the last one. Matching changes nothing in the graph.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxfuse.analysis.activations import MAX_READERS, Activation, channel_vector, match_activation
from onnxfuse.analysis.features import features
from onnxfuse.analysis.numerics import batch_norm_affine, in_range
from onnxfuse.ir.graph import FLOAT, Array, Constant, Graph, Node, Shape, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.report import Refusal

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# How far to look for a second operand that depends on the chain, which only words a refusal.
_MAX_SEARCH = 64


@dataclass(frozen=True)
class Affine:
    """x * scale + shift, per channel and in float64."""

    scale: Array = field(default_factory=lambda: np.ones(1))
    shift: Array = field(default_factory=lambda: np.zeros(1))
    nodes: tuple[Node, ...] = ()

    def then(self, other: "Affine") -> "Affine":
        with np.errstate(all="ignore"):
            return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def fits(self) -> bool:
        return in_range(self.scale, FLOAT) and in_range(self.shift, FLOAT)


@dataclass(frozen=True)
class Residual:
    op: str
    z: Tensor
    nodes: tuple[Node, ...]


Step = Affine | Activation | Residual


@dataclass(frozen=True)
class Chain:
    output: Tensor
    before: Affine = field(default_factory=Affine)
    activation: Activation | None = None
    residual: Residual | None = None
    activation2: Activation | None = None
    after: Affine | None = None
    nodes: tuple[Node, ...] = ()
    pattern: tuple[str, ...] = ()
    #: The next node, if an epilogue could hold its kind, and why this one cannot.
    blocked: tuple[Node, Refusal] | None = None


def match_chain(
    chain: Chain,
    claimed: Container[Node],
    head: Node | None = None,
    can_scale: Callable[[Array], bool] = lambda scale: True,
    takes_snake: bool = True,
) -> Chain:
    """Extend a chain as far as it goes without taking a `claimed` node.

    With a `head`, the chain starts at that reader, and its input may have other readers too.
    """
    while True:
        x = chain.output
        readers = [head] if head else x.readers[:MAX_READERS]
        steps = ((node, match_step(x, node)) for node in readers if node not in claimed)
        node, step = next(((n, s) for n, s in steps if s is not None), (None, None))
        if node is None or step is None:
            return chain
        if isinstance(step, Refusal):
            return replace(chain, blocked=(node, step)) if x.sole_reader else chain
        if any(taken in claimed for taken in step.nodes):
            return chain
        longer = (
            _extend(chain, step, can_scale) if takes_snake or describe(step) != "Snake" else None
        )
        if longer is None:
            full = Refusal(f"the epilogue has no place left for {describe(step)}")
            return replace(chain, blocked=(node, full)) if x.sole_reader else chain
        if head is None and not x.may_disappear_into(step.nodes):
            if isinstance(step, Residual) and step.op == "Mul" and is_gate(step.z, x):
                return chain  # Squeeze-excite: the multiply belongs to the next conv.
            return replace(chain, blocked=(node, _still_needed(x, step)))
        chain = replace(
            longer,
            output=step.nodes[-1].outputs[0],
            nodes=(*chain.nodes, *step.nodes),
            pattern=(*chain.pattern, describe(step)),
        )
        head = None


def epilogue(graph: Graph, chain: Chain) -> tuple[list[Tensor | None], dict[str, Any]]:
    """A chain's inputs from B onwards, and its attributes. The caller deals with the scale."""
    inputs: dict[int, Tensor | None] = {Input.B: vector(graph, chain, "bias", chain.before.shift)}
    attrs: dict[str, Any] = {}
    for name, activation in (("activation", chain.activation), ("activation2", chain.activation2)):
        if activation is not None:
            attrs[name] = activation.name
            if activation.params:
                attrs[f"{name}_params"] = [float(value) for value in activation.params]
            vectors = (("slope", activation.slope), ("frequency", activation.frequency))
            for index, (role, values) in zip(schema.ACTIVATION_VECTORS[name], vectors, strict=True):
                if values is not None:
                    inputs[index] = vector(graph, chain, role, values, neutral=None)
    if chain.residual is not None:
        inputs[Input.Z] = chain.residual.z
        attrs["residual"] = chain.residual.op
    if chain.after is not None:
        inputs[Input.SCALE] = vector(graph, chain, "scale", chain.after.scale, neutral=1)
        inputs[Input.SHIFT] = vector(graph, chain, "shift", chain.after.shift)
    return [inputs.get(index) for index in range(Input.B, max(inputs) + 1)], attrs


def vector(
    graph: Graph, chain: Chain, role: str, values: Array, neutral: int | None = 0
) -> Constant | None:
    """A float32 per-channel input, or None if it would change nothing."""
    if neutral is not None and (values == neutral).all():
        return None
    return graph.constant(f"{chain.output.name}_{role}", values, FLOAT)


def is_smaller(shape: Shape, other: Shape) -> bool:
    """Whether `shape` is known to broadcast along an axis where `other` may not."""
    return any(a == 1 and b != 1 for a, b in zip(shape, other, strict=True))


def match_step(x: Tensor, node: Node) -> Step | Refusal | None:
    if x.shape is None:
        return None
    if activation := match_activation(x, node):
        return activation
    if node.kind == "Clip" and node.inputs[0] is x:
        return Refusal("the bounds of its Clip are not ordered constants")
    if node.kind == "PRelu" and node.inputs[0] is x:
        return Refusal("the slope of its PRelu is not a per-channel constant")
    if node.kind == "BatchNormalization" and len(x.shape) == 2:
        pair = batch_norm_affine(node)
        return None if pair is None else Affine(*pair, (node,))
    if node.kind == schema.POINTWISE and features(node) == {"X", "W", "B"}:
        scale, shift = node.constant(Input.W), node.constant(Input.B)  # A BatchNorm.
        return None if scale is None or shift is None else Affine(scale, shift, (node,))
    if node.kind in _ARITHMETIC and node.inputs[0] is not node.inputs[1]:
        other = node.inputs[node.inputs[0] is x]
        values = channel_vector(other, x)
        return _residual(x, other, node) if values is None else _affine(x, values, node)
    return None


def _affine(x: Tensor, values: Array, node: Node) -> Affine | None:
    ones, zeros, x_first = np.ones_like(values), np.zeros_like(values), node.inputs[0] is x
    if node.op == "Add":
        return Affine(ones, values, (node,))
    if node.op == "Mul":
        return Affine(values, zeros, (node,))
    if node.op == "Sub":
        return Affine(ones, -values, (node,)) if x_first else Affine(-ones, values, (node,))
    return Affine(1 / values, zeros, (node,)) if x_first and values.all() else None


def _residual(x: Tensor, z: Tensor, node: Node) -> Residual | Refusal | None:
    if node.op not in ("Add", "Mul"):
        return None
    if x.shape is None or z.shape is None or len(z.shape) != len(x.shape):
        return Refusal(f"{_name(z)!r} is not known to have the rank of the result")
    if is_smaller(x.shape, z.shape):
        gates = node.op == "Mul" and is_gate(x, z)
        return None if gates else Refusal(f"{_name(z)!r} is larger than the result")
    if isinstance(x.shape[-1], str) and z.shape[-1] not in (1, x.shape[-1]):
        return Refusal(f"{_name(z)!r} may have more channels than the result")
    return Residual(node.op, z, (node,))


def is_gate(gate: Tensor, gated: Tensor) -> bool:
    """Whether `gate` has a single position, and `gated` has more."""
    return set((gate.shape or ())[1:-1]) == {1} != set((gated.shape or ())[1:-1])


def fits_input_gate(gate: Tensor, x: Tensor) -> bool:
    """Whether `gate` has exactly one value for each sample and channel of `x`."""
    assert x.shape is not None
    return gate.shape == (x.shape[0], *[1] * (len(x.shape) - 2), x.shape[-1])


def _extend(chain: Chain, step: Step, can_scale: Callable[[Array], bool]) -> Chain | None:
    if isinstance(step, Affine):
        linear = not (chain.activation or chain.activation2 or chain.after)
        commutes = chain.residual is None or (chain.residual.op == "Add" and not step.scales)
        before, after = chain.before.then(step), (chain.after or Affine()).then(step)
        if linear and commutes and before.fits and can_scale(before.scale):
            return replace(chain, before=before)
        return replace(chain, after=after) if after.fits else None
    if chain.activation2 or (chain.after and not _commutes(chain.after, step)):
        return None
    if isinstance(step, Residual):
        return None if chain.residual else replace(chain, residual=step)
    if step.gain != 1:
        channels = chain.output.shape[-1] if chain.output.shape else None
        if not isinstance(channels, int) or not in_range(np.array([step.gain]), FLOAT):
            return None
        chain = replace(chain, after=Affine(np.full(channels, step.gain), np.zeros(channels)))
    if chain.activation or chain.residual:
        return replace(chain, activation2=step)
    return replace(chain, activation=step)


def _commutes(after: Affine, step: Step) -> bool:
    """Whether the step may come before the scale, as HiFi-GAN's LeakyRelu before its mean's."""
    is_homogeneous = isinstance(step, Activation) and step.name in ("Relu", "LeakyRelu", "PRelu")
    return is_homogeneous and bool((after.scale > 0).all() and not after.shift.any())


def describe(step: Step) -> str:
    if isinstance(step, Activation):
        return step.name
    if isinstance(step, Residual):
        return step.op
    op = step.nodes[0].op
    return "BatchNorm" if op not in _ARITHMETIC else "Bias" if op in ("Add", "Sub") else "Scale"


def _name(tensor: Tensor) -> str:
    return tensor.origin.name if tensor.origin else tensor.name


def _still_needed(x: Tensor, step: Step) -> Refusal:
    others = [reader for reader in x.readers[:MAX_READERS] if reader not in step.nodes]
    if x.is_output or any(n.op == "Transpose" and n.outputs[0].is_output for n in others):
        return Refusal(f"{_name(x)!r} is a graph output")
    for node in x.readers[:MAX_READERS]:
        if node.kind in ("Add", "Mul") and any(_depends_on(z, x) for z in node.inputs):
            return Refusal(f"the other operand of {node.label!r} is computed from {_name(x)!r}")
    return Refusal(f"{_name(x)!r} has other readers")


def _depends_on(tensor: Tensor, source: Tensor) -> bool:
    found = [tensor]
    for current in found:  # The list grows as it is read.
        if len(found) > _MAX_SEARCH:
            break
        if isinstance(current, Variable) and current is not source and current.producer:
            found += current.producer.inputs
    return source in found[1:]
