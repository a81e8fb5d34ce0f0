"""Fold a pixel unshuffle into the Conv that reads it.

Tap t of the packed tensor's offset a is tap t * factor + a of the spread one, so the window, the
stride and the padding all grow by the factor. The number of products stays.
"""

import numpy as np

from onnxfuse.analysis.convs import ConvForm, match_conv
from onnxfuse.analysis.pixels.shuffles import Shuffle, match_shuffle
from onnxfuse.ir.graph import Graph, Node


def fold_unshuffles(graph: Graph) -> None:
    for node in graph.nodes:
        shuffle = match_shuffle(node)
        if shuffle is None or shuffle.spreads:
            continue
        packed = shuffle.nodes[-1].outputs[0]
        forms = [(conv, form) for conv in packed.readers if (form := _dense_form(conv, shuffle))]
        # Another reader needs the packed tensor anyway, and a conv runs best on that.
        if packed.may_disappear_into([conv for conv, _ in forms]):
            for conv, form in forms:
                _fold(graph, conv, form, shuffle)
    graph.tidy()


def _dense_form(conv: Node, shuffle: Shuffle) -> ConvForm | None:
    form = match_conv(conv) if conv.kind == "Conv" else None
    if not isinstance(form, ConvForm) or form.attrs.keys() & {"auto_pad", "pad_mode"}:
        return None
    is_dense = {form.attrs["group"], *form.attrs["dilations"]} == {1}
    return form if is_dense and form.weight.shape[1] == len(shuffle.order) else None


def _fold(graph: Graph, conv: Node, form: ConvForm, shuffle: Shuffle) -> None:
    filters, _, *kernel = form.weight.shape
    factors, axes = np.array(shuffle.factors), len(kernel)
    weight = form.weight.array[:, shuffle.order].reshape(filters, *factors, -1, *kernel)
    interleaved = (axis for i in range(axes) for axis in (axes + 2 + i, 1 + i))
    weight = weight.transpose(0, axes + 1, *interleaved).reshape(filters, -1, *factors * kernel)
    conv.inputs[0] = shuffle.source
    conv.inputs[1] = graph.constant(f"{form.weight.name}_spread", weight, form.weight.dtype)
    strides, pads = factors * form.attrs["strides"], np.tile(factors, 2) * form.attrs["pads"]
    conv.attrs = form.attrs | {"strides": strides.tolist(), "pads": pads.tolist()}
    conv.pattern = ("Unshuffle", *conv.pattern)
    conv.keep_fp32 |= any(node.keep_fp32 for node in shuffle.nodes)
