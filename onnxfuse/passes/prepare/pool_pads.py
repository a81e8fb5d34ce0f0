"""Move a Pad before a pool into the pool's own padding, as networks from TensorFlow need."""

import math

from onnxfuse.analysis.activations import clamp_bounds
from onnxfuse.analysis.pixels.pads import fill_value, spatial_amounts
from onnxfuse.ir.graph import Graph, Node, Tensor
from onnxfuse.passes.prepare.fold_pads import move_before


def fold_pool_pads(graph: Graph) -> None:
    for pool in graph.nodes:
        if pool.kind in ("MaxPool", "AveragePool") and _has_plain_window(pool):
            _fold(graph, pool)
    graph.tidy()


def _is_strided(pool: Node) -> bool:
    return any(stride != 1 for stride in pool.attrs.get("strides", ()))


def _has_plain_window(pool: Node) -> bool:
    """With `ceil_mode`, the last window may start in a Pad but not in the pool's own padding."""
    auto_pad = pool.attrs.get("auto_pad", "NOTSET")
    return (
        (auto_pad == "NOTSET" or (auto_pad == "VALID" and not any(pool.attrs.get("pads", ()))))
        and set(pool.attrs.get("dilations", ())) <= {1}
        and not (pool.attrs.get("ceil_mode") and _is_strided(pool))
        and not any(indices.name for indices in pool.outputs[1:])
    )


def _fold(graph: Graph, pool: Node) -> None:
    found = move_before(pool.inputs[0], ("Pad",))
    amounts = spatial_amounts(found[0], 1) if found else None
    if found is None or amounts is None:
        return
    (pad, source), window = found, list(pool.attrs["kernel_shape"]) * 2
    own = pool.attrs.get("pads") or [0] * len(window)
    if not len(amounts) == len(window) == len(own):
        return
    pads = [a + b for a, b in zip(own, amounts, strict=True)]
    # Every window must keep a real pixel.
    if any(amount >= taps for amount, taps in zip(pads, window, strict=True)):
        return
    value = fill_value(pad)
    if pool.op == "MaxPool" and (value is None or not value <= _lower_bound(source)):
        return
    if pool.op == "AveragePool":
        if value != 0 or not _may_count_padding(graph, pool, pads):
            return
        pool.attrs["count_include_pad"] = 1
    for name in ("auto_pad", "ceil_mode"):
        pool.attrs.pop(name, None)
    pool.attrs["pads"], pool.inputs[0] = pads, source
    pool.keep_fp32 |= pad.keep_fp32


def _lower_bound(x: Tensor) -> float:
    clamp = x.producer
    bounds = clamp_bounds(clamp.inputs[0], clamp) if clamp and clamp.inputs else None
    return bounds[0] if bounds else -math.inf


def _may_count_padding(graph: Graph, pool: Node, pads: list[int]) -> bool:
    # Some releases of ONNX Runtime average wrongly over unequal pads, on either provider.
    if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
        return False
    if pool.attrs.get("count_include_pad"):
        return True
    # Before opset 19 the attribute would also count the taps that overhang a small input.
    sizes = zip((pool.inputs[0].shape or ())[2:], pool.attrs["kernel_shape"], strict=False)
    fits = all(isinstance(size, int) and size >= taps for size, taps in sizes)
    counts_alike = fits or graph.version >= 19 or not _is_strided(pool)
    return counts_alike and not any(pool.attrs.get("pads", ()))
