"""Move a zero Pad into the padding of the Conv that reads it."""

from onnxfuse.analysis.convs import ConvForm, match_conv
from onnxfuse.ir.graph import Graph, Node


def fold_pads(graph: Graph) -> None:
    for conv in graph.nodes:
        while conv.kind == "Conv" and (pad := conv.inputs[0].producer) and pad.kind == "Pad":
            if not _fold(conv, pad):
                break
    graph.tidy()  # A Pad stays for as long as something else reads it.


def _fold(conv: Node, pad: Node) -> bool:
    form = match_conv(conv)
    if not isinstance(form, ConvForm) or "pads" not in form.attrs:
        return False
    rank = len(form.weight.shape)
    amounts = _zero_padding(pad, rank)
    source, padded = pad.inputs[0], conv.inputs[0]
    if amounts is None or any(amounts[:2] + amounts[rank : rank + 2]) or min(amounts) < 0:
        return False
    if source.shape is None or padded.shape is None or source.shape[1] != padded.shape[1]:
        return False
    spatial = amounts[2:rank] + amounts[rank + 2 :]
    conv.attrs["pads"] = [own + more for own, more in zip(form.attrs["pads"], spatial, strict=True)]
    conv.attrs.pop("auto_pad", None)
    conv.inputs[0] = source
    conv.pattern = ("Pad", *conv.pattern)
    conv.keep_fp32 |= pad.keep_fp32
    return True


def _zero_padding(pad: Node, rank: int) -> list[int] | None:
    """The amounts for every axis, if the node pads with zeros by constant amounts."""
    value = pad.constant(2)
    is_zero = pad.input(2) is None or (value is not None and not value.any())
    if pad.attrs.get("mode", "constant") != "constant" or pad.attrs.get("value") or not is_zero:
        return None
    amounts = pad.ints("pads", 1)
    return amounts if amounts and len(amounts) == 2 * rank and pad.input(3) is None else None
