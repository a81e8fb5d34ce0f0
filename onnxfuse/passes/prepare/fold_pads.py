"""Move a Pad before a conv, and a Slice that crops its result, into the conv's own padding."""

from onnxfuse.analysis.convs import FUSED_OP, ConvForm, match_conv
from onnxfuse.analysis.pixels.pads import pad_label, pad_mode, reflects_too_far, spatial_amounts
from onnxfuse.analysis.sizes import Size, traced
from onnxfuse.ir.graph import FLOAT, Graph, Node, Tensor

_OPEN_END = 2**31 - 1


def fold_pads(graph: Graph) -> None:
    for conv in graph.nodes:
        while conv.kind == "Conv" and _fold_pad(conv):
            pass
    graph.tidy()  # A Pad stays for as long as something else reads it.


def fold_crops(graph: Graph) -> None:
    """Causal networks pad both ends, or run a transposed conv unpadded, and trim the result."""
    for crop in list(graph.nodes):
        conv = crop.inputs[0].producer if crop.kind == "Slice" else None
        if conv is not None and conv.kind in FUSED_OP:
            _fold_crop(graph, conv, crop)
    graph.tidy()


def _explicit_form(conv: Node) -> ConvForm | None:
    form = match_conv(conv)
    return form if isinstance(form, ConvForm) and "pads" in form.attrs else None


def _fold_pad(conv: Node) -> bool:
    found = move_before(conv.inputs[0], ("Pad",))
    form = _explicit_form(conv) if found else None
    if found is None or form is None:
        return False
    (pad, source), own = found, form.attrs["pads"]
    spatial, mode = spatial_amounts(pad, 1), pad_mode(pad)
    if mode is None or spatial is None or reflects_too_far(pad, spatial, 1):
        return False
    # A conv has one mode, and a reflection of a reflection is not a longer one.
    if any(own) and (mode == "reflect" or mode != form.attrs.get("pad_mode", "zeros")):
        return False
    conv.attrs = form.attrs | {"pads": [a + b for a, b in zip(own, spatial, strict=True)]}
    conv.attrs |= {"pad_mode": mode} if mode != "zeros" else {}
    conv.inputs[0] = source
    conv.pattern = (pad_label(mode), *conv.pattern)
    conv.keep_fp32 |= pad.keep_fp32
    return True


def move_before(x: Tensor, ops: tuple[str, ...]) -> tuple[Node, Tensor] | None:
    """The node that makes x by copying pixels, and what it reads.

    Both may lie beyond Casts to float32 and back, which mixed precision puts around such ops.
    """
    node = x.producer
    if node is not None and node.kind == "Cast" and node.inputs[0].dtype == FLOAT:
        node = node.inputs[0].producer
    if node is None or node.kind not in ops:
        return None
    source = node.inputs[0]
    if source.dtype != x.dtype and source.producer and source.producer.kind == "Cast":
        source = source.producer.inputs[0]
    if source.dtype != x.dtype or not source.shape or not x.shape:
        return None
    is_alike = len(source.shape) == len(x.shape) and source.shape[1:2] == x.shape[1:2]
    return (node, source) if is_alike else None


def _fold_crop(graph: Graph, conv: Node, crop: Node) -> None:
    form, amounts, y = _explicit_form(conv), cropped(crop), conv.outputs[0]
    if form is None or amounts is None or not _is_only_cropped(y, crop):
        return
    # A transposed conv's padding is what it drops of its result.
    steps = [1] * len(amounts) if conv.op != "Conv" else [-s for s in form.attrs["strides"] * 2]
    pads = [pad + n * step for pad, n, step in zip(form.attrs["pads"], amounts, steps, strict=True)]
    if min(pads) < 0:
        return
    result = crop.outputs[0]
    conv.attrs = form.attrs | {"pads": pads}
    if not any(pads) and conv.op == "Conv":
        conv.attrs.pop("pad_mode", None)
    conv.pattern += ("Crop",)
    conv.keep_fp32 |= crop.keep_fp32
    graph.remove(crop)
    conv.outputs[0] = result


def _is_only_cropped(y: Tensor, crop: Node) -> bool:
    """Whether all else that depends on y serves only to compute the crop's bounds."""
    found = [node for node in y.readers if node is not crop]
    if y.is_output or any(node.kind != "Shape" for node in found):
        return False
    for node in found:  # The list grows as it is read.
        if len(found) > 16 or not node.kind or any(tensor.is_output for tensor in node.outputs):
            return False
        found += [r for tensor in node.outputs for r in tensor.readers if r is not crop]
    return True


def cropped(crop: Node) -> list[int] | None:
    """How much a Slice takes from the start of each spatial axis, and then from each end."""
    shape, starts = crop.inputs[0].shape or (), crop.ints("starts", 1)
    ends = tuple(map(Size.of, crop.attrs.get("ends", ()))) or traced(crop.input(2))
    axes = crop.ints("axes", 3, range(len(starts or ())))
    if not (starts and ends and axes) or not all(-len(shape) <= a < len(shape) for a in axes):
        return None
    if not len(starts) == len(ends) == len(axes) or set(crop.ints("steps", 4, [1]) or ()) != {1}:
        return None
    before, after = [0] * len(shape), [0] * len(shape)
    for axis, start, end in zip(axes, starts, ends, strict=True):
        size, last = shape[axis], end.number
        if isinstance(size, int) and last is not None:
            first, last, _ = slice(start, last).indices(size)
            if first >= last:
                return None
            before[axis], after[axis] = first, size - last
            continue
        if last is None or last >= 0:
            gap = Size.of(0) if (last or 0) >= _OPEN_END else Size.of(size).plus(end, -1)
            last = -gap.number if gap and gap.number is not None else 1
        if start < 0 or last > 0:
            return None
        before[axis], after[axis] = start, -last
    return None if any(before[:2] + after[:2]) else before[2:] + after[2:]
