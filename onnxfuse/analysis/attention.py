"""Match softmax(q @ k' * scale + terms) @ v, and find the tensors that its heads are cut from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from onnxfuse.analysis.activations import clamp_bounds, scalar
from onnxfuse.analysis.arrangements import (
    Arrangement,
    Digit,
    by_axis,
    cut_of,
    has_sizes,
    merged,
    shape_of,
)
from onnxfuse.analysis.patterns import matches, op
from onnxfuse.ir.graph import FLOAT, FLOAT_TYPES, Array, Constant, Dim, Node, Shape, Tensor
from onnxfuse.ir.products import ONE, Product
from onnxfuse.ir.size_sources import RESHAPES
from onnxfuse.report import Refusal

# Bounds the walk back from an operand, so that the pass takes linear time.
_MAX_STEPS = 16
_LENGTH = op("ReduceL2", "x")
_DIRECTION = op("Div", "x", [op("Clip", _LENGTH), op("Max", _LENGTH)])


@dataclass(frozen=True)
class Operand:
    """A matrix for each head: [..., tokens, channels], or the transpose of that."""

    tensor: Tensor
    is_transposed: bool

    @property
    def shape(self) -> Shape:
        *leading, rows, columns = shape_of(self.tensor)
        return (*leading, columns, rows) if self.is_transposed else (*leading, rows, columns)

    @property
    def matrices(self) -> Product:
        return Product.of(self.shape[:-2])


@dataclass(frozen=True)
class Core:
    q: Operand
    k: Operand
    v: Operand
    result: Operand
    scale: float
    #: What is added to the scores, each with the shape that they have there.
    terms: tuple[tuple[Tensor, Shape], ...]
    #: A factor for each entry of the scores' third axis from the end.
    head_scales: Array | None
    #: For the cosines of queries and keys, the least length that they are divided by.
    min_norm: float | None
    #: The Softmax comes first.
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Heads:
    """An operand as ranges of the rows of `source`, which has `width` channels in each."""

    source: Tensor
    width: int
    count: int
    start: int
    step: int
    #: The operand is the ranges times this.
    factor: float = 1.0


def match_core(softmax: Node, opset: int) -> Core | Refusal | None:
    """None if the Softmax is not between two matrix products."""
    before, after = _walk_back(softmax.inputs[0]), _walk_on(softmax.outputs[0])
    if before is None or after is None:
        return None
    first, second = before[-1][0], after[-1]
    nodes = (softmax, *(node for node, _ in before), *after)
    inner = [node.outputs[0] for node in nodes if node is not second]
    if not all(
        len(t.shape or ()) >= 3 and has_sizes(t) for t in (*first.inputs, *second.inputs, *inner)
    ):
        return Refusal("the sizes of its matrices are unknown")
    rank = len(shape_of(softmax.inputs[0]))
    if softmax.attrs.get("axis", 1 if opset < 13 else -1) % rank != rank - 1:
        return Refusal("it does not run along the keys")
    if not all(t.may_disappear_into(nodes) for t in inner) or set(second.inputs) <= set(inner):
        return Refusal("its scores or weights have other readers")
    turns = sum(node.op == "Transpose" for node in after)
    if turns > 1 or second.inputs[turns] not in inner:
        return Refusal("its weights do not sum over the keys")
    q, k = Operand(first.inputs[0], False), Operand(first.inputs[1], True)
    v, result = (Operand(t, bool(turns)) for t in (second.inputs[1 - turns], second.outputs[0]))
    weights = Operand(second.inputs[turns], bool(turns))
    scores = [shape_of(node.outputs[0]) for node in nodes[: 1 + len(before)]]
    if (
        q.shape[:-2] != k.shape[:-2]
        or not weights.shape[:-2] == v.shape[:-2] == result.shape[:-2]
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
        or any(Product.of(shape[:-2]) != q.matrices for shape in (*scores, weights.shape))
        or any(shape[-2:] != (q.shape[-2], k.shape[-2]) for shape in (*scores, weights.shape))
    ):
        return Refusal("its matrices broadcast, or are not known to have matching sizes")
    scale, head_scales, terms = 1.0, None, []
    for node, x in reversed(before[:-1]):
        if node.op == "Add":
            terms.append((node.inputs[node.inputs[0] is x], shape_of(x)))
        elif node.op in ("Mul", "Div") and (
            terms or (head_scales is not None and not _factor(node))
        ):
            return Refusal("it scales its scores after a bias, or twice by head")
        elif factor := _factor(node):
            scale *= factor[1]
        elif by_head := _head_factors(node):
            head_scales = by_head[1]
    cosine, min_norm = (_as_direction(q), _as_direction(k)), None
    if cosine[0] and cosine[1] and cosine[0][1] == cosine[1][1]:
        q, k, min_norm = cosine[0][0], cosine[1][0], cosine[0][1]
    return Core(q, k, v, result, scale, tuple(terms), head_scales, min_norm, nodes)


def _head_factors(node: Node) -> tuple[Tensor, Array] | None:
    """The scores that a node multiplies by one constant for each head, and those constants."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.kind == "Mul" else ():
        heads = (x.shape or ())[-3:-2]
        if isinstance(other, Constant) and heads and x.shape == node.outputs[0].shape:
            values = other.array.ravel()
            if other.shape[-3:] == (*heads, 1, 1) and (len(values),) == heads:
                return x, values
    return None


def _as_direction(operand: Operand) -> tuple[Operand, float] | None:
    """The x of an operand that is x / max(|x|, least), and that least length."""
    y, node = operand.tensor, operand.tensor.producer
    if operand.is_transposed:
        turns = node is not None and node.kind == "Transpose"
        if node is None or not turns or node.attrs.get("perm") != swap(shape_of(y)):
            return None
        y = node.inputs[0]
    for found in matches(_DIRECTION, y):
        x, (length, bound, _) = found.tensors["x"], found.nodes
        bounds, rank = clamp_bounds(length.outputs[0], bound), len(shape_of(y))
        is_last = length.ints("axes", 1) in ([-1], [rank - 1]) and length.attrs.get("keepdims", 1)
        is_free = not any(node.keep_fp32 for node in found.nodes) and x.shape == y.shape
        if is_last and is_free and bounds and 0 <= bounds[0] < bounds[1] == math.inf:
            return Operand(x, False), bounds[0]
    return None


def _factor(node: Node) -> tuple[Tensor, float] | None:
    """The operand that a node multiplies by a positive number, and that number."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.kind in ("Mul", "Div") else ():
        value = scalar(other, len(x.shape or ()))
        if value and 0 < value < math.inf and (node.op == "Mul" or x is node.inputs[0]):
            return x, value if node.op == "Mul" else 1 / value
    return None


def _is_idle(node: Node) -> bool:
    is_float = node.kind == "Cast" and {node.inputs[0].dtype, node.outputs[0].dtype} <= {
        *FLOAT_TYPES
    }
    return is_float or node.kind in RESHAPES


def _walk_back(scores: Tensor, steps: int = 10) -> list[tuple[Node, Tensor]] | None:
    """Each node back to the first product, with the input that carries the scores."""
    node = scores.producer
    if node is None or not steps:
        return None
    if node.kind == "MatMul":
        return [(node, scores)]
    if factor := _factor(node) or _head_factors(node):
        sources = [factor[0]]
    else:
        sources = node.inputs if node.kind == "Add" else node.inputs[: _is_idle(node)]
    for x in sources:
        if (node.op != "Add" or x.shape == scores.shape) and (rest := _walk_back(x, steps - 1)):
            return [(node, x), *rest]
    return None


def _walk_on(weights: Tensor) -> list[Node] | None:
    """Each node up to the second product."""
    nodes: list[Node] = []
    while weights.readers and len(nodes) < _MAX_STEPS:
        if guard := _nan_guard(weights):
            nodes += guard
            weights = guard[-1].outputs[0]
            continue
        node = next((n for n in weights.readers if n.kind == "MatMul"), weights.readers[0])
        nodes.append(node)
        if node.kind == "MatMul":
            return nodes
        is_turn = node.kind == "Transpose" and node.attrs.get("perm") == swap(weights.shape or ())
        keeps_matrix = (node.outputs[0].shape or ())[-2:] == (weights.shape or ())[-2:]
        if not (is_turn or (_is_idle(node) and keeps_matrix)):
            return None
        weights = node.outputs[0]
    return None


def _nan_guard(weights: Tensor) -> tuple[Node, ...]:
    """The nodes that give zeros to a query whose keys are all masked."""
    for where in (node for node in weights.readers if node.kind == "Where"):
        test, fill = where.inputs[0].producer, scalar(where.inputs[1], len(weights.shape or ()))
        is_test = test is not None and test.kind == "IsNaN" and test.inputs[0] is weights
        if test is not None and is_test and fill == 0 and where.inputs[2] is weights:
            return test, where
    return ()


def swap(shape: Shape) -> list[int]:
    """The permutation of the last two axes."""
    return [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]


def unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    factor = _factor(tensor.producer) if tensor.producer else None
    return factor or (tensor, 1.0)


def find_heads(operand: Operand, may_scale: bool) -> Iterator[Heads]:
    """Each tensor that the operand can be read from in place, the earliest first."""
    path = [operand.tensor]
    while len(path) < _MAX_STEPS and (source := _source(path[-1], may_scale)) is not None:
        path.append(source)
    for first in reversed(range(len(path))):
        place: Arrangement | None = Arrangement.of(path[first])
        factor = 1.0
        for x, y in zip(path[first:0:-1], path[:first][::-1], strict=True):
            node = y.producer
            assert node is not None
            if place and (cut := cut_of(y)):
                place = place.sliced(shape_of(x), cut)
            elif place and node.op in (*RESHAPES, "Transpose"):
                place = place.moved(node)
            factor *= unscaled(y)[1]
        if place and operand.is_transposed:
            place = place.transposed(shape_of(operand.tensor), swap(operand.shape))
        if place and (heads := _heads(place, operand, factor)):
            yield heads


def _source(y: Tensor, may_scale: bool) -> Tensor | None:
    node = y.producer
    if node is None or node.keep_fp32:
        return None
    widens = node.kind == "Cast" and y.dtype == FLOAT and _is_idle(node)
    if widens or node.kind in (*RESHAPES, "Transpose") or cut_of(y):
        x = node.inputs[0]
    else:
        x = unscaled(y)[0] if may_scale else y
    return x if x is not y and has_sizes(x) else None


def _heads(place: Arrangement, operand: Operand, factor: float) -> Heads | None:
    tokens, channels = (Product.of([dim]) for dim in operand.shape[-2:])
    axes = by_axis(place.digits, (operand.matrices.dim, tokens.dim, channels.dim))
    if axes is None or axes[2] != (Digit(channels, ONE),) or len(axes[1]) > 1:
        return None
    width = axes[1][0].stride if axes[1] else Product.of(shape_of(place.stored)[-1:])
    leading = list(axes[0])
    head = (
        leading.pop() if leading and leading[-1].stride != tokens * width else Digit(ONE, channels)
    )
    sequences = Product.of(shape_of(place.stored)).over(tokens * width)
    if sequences is None or tuple(leading) != merged([Digit(sequences, tokens * width)]):
        return None
    if width.symbols or head.size.symbols or head.stride.symbols:
        return None
    count, step = head.size.number, head.stride.number
    if place.offset + (count - 1) * step + channels.number > width.number:
        return None
    return Heads(place.stored, width.number, count, place.offset, step, factor)


def term_shape(term: Tensor, scores: Shape, heads: int) -> Shape | None:
    """The shape that FusedAttention takes a term in, if it broadcasts in a way that the op can."""
    if term.shape is None or len(term.shape) > len(scores):
        return None
    shape = (*[1] * (len(scores) - len(term.shape)), *term.shape)
    if shape[-1] != scores[-1] or any(a not in (1, b) for a, b in zip(shape, scores, strict=True)):
        return None
    # The matrices, as runs along which the term either varies or repeats.
    runs: list[tuple[bool, Product]] = []
    for own, size in zip(shape[:-2], scores[:-2], strict=True):
        if size != 1:
            joined = runs.pop()[1] if runs and runs[-1][0] == (own != 1) else ONE
            runs.append((own != 1, joined * Product.of([size])))
    per_head: Dim = 1
    if heads > 1:
        varies, last = runs.pop()
        if (rest := last.over(Product(heads))) is None:
            return None
        runs += [(varies, rest)] * (rest != ONE)
        per_head = heads if varies else 1
    period = runs.pop()[1] if runs and runs[-1][0] else ONE
    return None if any(varies for varies, _ in runs) else (period.dim, per_head, *shape[-2:])
