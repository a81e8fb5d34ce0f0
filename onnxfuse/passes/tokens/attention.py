"""Turn each attention core into FusedAttention, which reads its heads where they lie."""

import numpy as np

from onnxfuse.analysis.arrangements import shape_of
from onnxfuse.analysis.attention import (
    Core,
    Heads,
    Operand,
    find_heads,
    match_core,
    term_shape,
    unscaled,
)
from onnxfuse.analysis.hybrids import has_tokens
from onnxfuse.analysis.views import permute
from onnxfuse.ir.graph import BFLOAT16, FLOAT, FLOAT16, Constant, Graph, Shape, Tensor, Variable
from onnxfuse.ir.products import Product
from onnxfuse.ir.size_sources import SizeSources
from onnxfuse.ops import schema
from onnxfuse.report import Leftover, Refusal

# The widest head of the tiled kernels. Past it the two products outweigh the scores' traffic.
_MAX_CHANNELS = 160
# The function body needs Range and ScatterElements.
_FIRST_OPSET = 11
_HEAD_SCALES = schema.SPECS[schema.FUSED_ATTENTION].inputs.index("head_scales")
_SCALES = (2.0**-60, 2.0**60)


def fuse_attention(graph: Graph) -> None:
    if not has_tokens(graph):
        return
    sizes, report = SizeSources(graph), graph.context.report
    cores: dict[Tensor, Core] = {}
    for node in list(graph.nodes):
        sizes.see(node)
        core = match_core(node, graph.version) if node.kind == "Softmax" else None
        if isinstance(core, Refusal):
            report.unfused_attention.append(Leftover(node.label, core.reason))
        elif core is not None:
            cores[core.result.tensor] = core
        # At its second product, a core has all its operands behind it.
        elif node.kind == "MatMul" and (core := cores.pop(node.outputs[0], None)):
            label = core.nodes[0].label
            if refusal := _obstacle(graph, sizes, core) or _rewrite(graph, sizes, core):
                report.unfused_attention.append(Leftover(label, refusal.reason))
            else:
                report.blocks["attention"] += 1
    graph.tidy()


def _obstacle(graph: Graph, sizes: SizeSources, core: Core) -> Refusal | None:
    if (graph.context.target_type or core.result.tensor.dtype) not in (FLOAT16, BFLOAT16):
        return Refusal("only fp16 and bf16 have a faster kernel")
    if any(node.keep_fp32 for node in core.nodes):
        return Refusal("it matches a keep-fp32 pattern")
    if graph.version < _FIRST_OPSET:
        return Refusal(f"the model's opset is below {_FIRST_OPSET}")
    for channels in (core.q.shape[-1], core.v.shape[-1]):
        if not isinstance(channels, int) or not 1 < channels <= _MAX_CHANNELS:
            return Refusal(f"its heads are not known to have from 2 to {_MAX_CHANNELS} channels")
    if graph.context.has_disputed_sizes or not sizes.knows((*core.q.shape, *core.k.shape)):
        return Refusal("its sizes may not be those that ONNX Runtime infers")
    return None


def _rewrite(graph: Graph, sizes: SizeSources, core: Core) -> Refusal | None:
    operands, y = (core.q, core.k, core.v), core.result.tensor
    # A factor cannot move out of the values, or past a division by the length.
    may_scale = (*[core.min_norm is None] * 2, False)
    found = [
        [heads for heads in find_heads(x, scales) if heads.source.dtype == y.dtype]
        for x, scales in zip(operands, may_scale, strict=True)
    ]
    count = max((options[0].count for options in found if options), default=1)
    if count == 1 and core.terms and len(core.q.shape) > 3 and isinstance(core.q.shape[-3], int):
        count = core.q.shape[-3]  # A mask may repeat along this axis, which only heads can.
    if core.head_scales is not None:
        count = len(core.head_scales)
    chosen = [next((h for h in options if h.count == count), None) for options in found]
    terms = _terms(graph, core, count)
    if isinstance(terms, Refusal):
        return terms
    if any(h is None and x.tensor.dtype != y.dtype for h, x in zip(chosen, operands, strict=True)):
        return Refusal("its operands differ in type")
    sequences = core.q.matrices.over(Product(count))
    assert sequences is not None
    heads = [
        own or _interleave(graph, sizes, x, (sequences.dim, count), scales)
        for own, x, scales in zip(chosen, operands, may_scale, strict=True)
    ]
    scale = core.scale * heads[0].factor * heads[1].factor
    if not _SCALES[0] < scale < _SCALES[1]:
        return Refusal("its scale is out of range")
    inputs = [
        sizes.reshaped(h.source, (sequences.dim, x.shape[-2], h.width), f"{h.source.name}_rows")
        for h, x in zip(heads, operands, strict=True)
    ]
    inputs += [_as_term(graph, sizes, term, shape) for term, shape in terms]
    attrs = {
        "heads": count,
        "key_channels": core.q.shape[-1],
        "value_channels": core.v.shape[-1],
        "starts": [h.start for h in heads],
        "steps": [h.step for h in heads],
        "scale": scale,
    }
    if any(node.op == "IsNaN" for node in core.nodes):
        attrs["zero_nan"] = 1
    if core.min_norm is not None:
        attrs["min_norm"] = float(core.min_norm)
    split = (sequences.dim, core.q.shape[-2], count, core.v.shape[-1])
    rows = graph.variable(f"{y.name}_rows", y.dtype, (*split[:2], Product.of(split[2:]).dim))
    rows.in_region = True
    node = graph.add(schema.FUSED_ATTENTION, inputs, [rows], attrs, core.nodes)
    if core.head_scales is not None:
        node.set_input(_HEAD_SCALES, graph.constant(f"{y.name}_scales", core.head_scales, FLOAT))
    # The model's own merge of the heads cancels these.
    perm = [0, 2, 3, 1] if core.result.is_transposed else [0, 2, 1, 3]
    assert isinstance(y, Variable)
    sizes.reshape(_transposed(graph, sizes.reshaped(rows, split, f"{y.name}_heads"), perm), y)
    return None


def _terms(graph: Graph, core: Core, heads: int) -> list[tuple[Tensor, Shape]] | Refusal:
    """What is added to the scores, with the constants of one shape summed."""
    terms: list[tuple[Tensor, Shape]] = []
    for term, scores in core.terms:
        if (shape := term_shape(term, scores, heads)) is None:
            return Refusal("a bias or mask broadcasts along the keys, or along an inner batch axis")
        last = terms[-1][0] if terms and terms[-1][1] == shape else None
        if isinstance(term, Constant) and isinstance(last, Constant):
            with np.errstate(all="ignore"):
                total = np.add(last.array.ravel(), term.array.ravel(), dtype=np.float32)
            term = graph.constant(f"{term.name}_sum", total)
            terms.pop()
        terms.append((term, shape))
    return terms if len(terms) <= 2 else Refusal("it adds more than two tensors to its scores")


def _transposed(graph: Graph, x: Tensor, perm: list[int]) -> Tensor:
    y = graph.variable(f"{x.name}_moved", x.dtype, permute(x.shape, tuple(perm)))
    node = graph.add("Transpose", [x], [y], {"perm": perm})
    node.reason = "attention has its heads side by side, and the ops around it do not"
    return y


def _interleave(
    graph: Graph, sizes: SizeSources, x: Operand, leading: Shape, may_scale: bool
) -> Heads:
    """Copy an operand's heads into rows."""
    tensor, factor = unscaled(x.tensor) if may_scale else (x.tensor, 1.0)
    tensor = sizes.reshaped(tensor, (*leading, *shape_of(tensor)[-2:]), f"{tensor.name}_heads")
    rows = _transposed(graph, tensor, [0, 3, 1, 2] if x.is_transposed else [0, 2, 1, 3])
    count, channels = int(leading[1]), int(x.shape[-1])
    return Heads(rows, count * channels, count, 0, channels, factor)


def _as_term(graph: Graph, sizes: SizeSources, term: Tensor, shape: Shape) -> Tensor:
    if isinstance(term, Constant):
        return graph.constant(
            f"{term.name}_term", term.array.reshape([int(d) for d in shape]), FLOAT
        )
    if term.dtype != FLOAT:
        wide = graph.variable(f"{term.name}_wide", FLOAT, term.shape)
        graph.add("Cast", [term], [wide], {"to": FLOAT})
        term = wide
    return sizes.reshaped(term, shape, f"{term.name}_term")
