"""The layout rule for pixel shuffles and unshuffles, which become one node until the fuse phase."""

from onnxfuse.analysis.pixels.shuffles import PIXEL_SHUFFLE, match_shuffle
from onnxfuse.analysis.views import NOT_WANTED, Layout, channels_last
from onnxfuse.ir.graph import Node, Variable
from onnxfuse.ir.reshaping import is_disputed
from onnxfuse.report import Refusal


def shuffle(layout: Layout, node: Node) -> Refusal | None:
    found = match_shuffle(node) if node.inputs[0] in layout.views else None
    if found is None or found.nodes[-1].outputs[0].shape is None:
        return Refusal("its channel count is unknown")
    graph, x, y = layout.graph, found.source, found.nodes[-1].outputs[0]
    assert x.shape is not None
    assert y.shape is not None
    order = channels_last(len(x.shape))
    # Past the last conv, a shuffle may still become that conv's store.
    if y not in layout.wanted and not (found.spreads and layout.views[x].order == order):
        return NOT_WANTED
    if is_disputed(graph, x.shape):
        return Refusal("its sizes may not be those that ONNX Runtime infers")
    # At open sizes, inference loses the batch and the channels in the Reshapes.
    y.shape = (x.shape[0], found.result_channels, *y.shape[2:])
    attrs = {"factors": found.factors, "order": found.order, "spreads": found.spreads}
    stored = layout.ordered(x, order, node)
    graph.add(PIXEL_SHUFFLE, [stored], [layout.result(y, order)], attrs, found.nodes)
    return None


def ends_at(layout: Layout, node: Node) -> bool:
    """Whether an elementwise node joins a shuffle's result to a tensor from outside the region.

    No epilogue can do that, and the shuffled store can write the outer tensor's layout.
    """
    makers = (layout.views[t].stored.producer for t in node.inputs if t in layout.views)
    is_mixed = any(
        isinstance(t, Variable) and t.shape and t not in layout.views for t in node.inputs
    )
    return is_mixed and all(maker and maker.kind == PIXEL_SHUFFLE for maker in makers)
