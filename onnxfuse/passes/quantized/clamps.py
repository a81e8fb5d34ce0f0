"""Leave as few of the pairs' Clips as say the same, so that activations and epilogues show.

Quantizers put a pair after every op, and most of those can never saturate.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxfuse.analysis.activations import Activation, clamp_bounds, match_activation
from onnxfuse.ir.graph import Array, Graph, Node, Tensor
from onnxfuse.ops.grid import UNBOUNDED, Bounds, Grid, clamped
from onnxfuse.passes.quantized.pairs import set_grid

# Each value of these is one of their inputs', or a mean of some.
_WITHIN_INPUT = frozenset(
    """DepthToSpace Flatten GlobalAveragePool GlobalMaxPool Identity MaxPool Reshape Slice
    SpaceToDepth Split Squeeze Transpose Unsqueeze""".split()  # noqa: SIM905
)
_GATES = ("Sigmoid", "HardSigmoid")
_SAMPLES = 2049


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Sigmoid": _sigmoid,
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "Silu": lambda x: x * _sigmoid(x),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
}


def simplify_clamps(graph: Graph) -> None:
    graph.tidy()
    known: dict[Tensor, Bounds] = {}
    for node in list(graph.nodes):
        if node.grid is not None:
            _settle(graph, node, known)
        elif node.kind:
            known |= dict.fromkeys(node.outputs, _range_of(node, known))
    graph.tidy()
    for node in list(graph.nodes):
        if node.kind and node.grid is not None:
            _move_past_activation(graph, node)
    graph.tidy()


def drop_idle_clamps(graph: Graph) -> None:
    """They have stayed only for their grids."""
    for node in list(graph.nodes):
        if node.kind == "Clip" and node.is_idle:
            graph.bypass(node, node.inputs[0])
    graph.tidy()


def _range_of(node: Node, known: dict[Tensor, Bounds]) -> Bounds:
    ranges = [known.get(tensor, UNBOUNDED) for tensor in node.inputs]
    is_resize = node.op == "Resize" and node.attrs.get("mode") != "cubic"
    if node.op in _WITHIN_INPUT:
        return ranges[0]
    if node.op == "AveragePool" or (is_resize and not node.attrs.get("extrapolation_value")):
        return min(ranges[0][0], 0), max(ranges[0][1], 0)
    if node.op == "Concat":
        return min(low for low, _ in ranges), max(high for _, high in ranges)
    if node.op in ("Relu", "Clip") and (bounds := clamp_bounds(node.inputs[0], node)):
        return clamped(ranges[0], bounds)
    if node.op in _GATES:
        low, high = sorted(_gate(node, np.clip(ranges[0], -1e30, 1e30)))
        return float(low), float(high)
    return UNBOUNDED


def _gate(node: Node, x: Array) -> Array:
    defaults = {"alpha": 0.2, "beta": 0.5} if node.op == "HardSigmoid" else {}
    params = (node.attrs.get(name, default) for name, default in defaults.items())
    return _FUNCTIONS[node.op](x, *params)


def _settle(graph: Graph, clip: Node, known: dict[Tensor, Bounds]) -> None:
    """Takes in the clamps before it, and finds out whether it ever acts."""
    assert clip.grid is not None
    grid = clip.grid.within(known.get(clip.inputs[0], UNBOUNDED))
    while (before := clip.inputs[0].producer) and clip.inputs[0].sole_reader:
        if before.kind not in ("Relu", "Clip") or not clamp_bounds(before.inputs[0], before):
            break
        clip.inputs[0] = before.inputs[0]
        graph.remove(before)
    # Bytes that are never negative need no zero point, and so no correction at the borders.
    grid = replace(grid, zero=0) if grid.bounds[0] >= 0 else grid
    set_grid(graph, clip, grid)
    x = clip.inputs[0]
    clip.is_idle = grid.holds(known.get(x, UNBOUNDED))
    known[clip.outputs[0]] = known[x] if clip.is_idle else grid.bounds
    if x.producer is not None and x.producer.kind == "Mul" and x.sole_reader:
        _free_gate(x.producer, grid, known)


def _free_gate(product: Node, after: Grid, known: dict[Tensor, Bounds]) -> None:
    """In `x * gate(x)`, the gate's Clip goes if the product's own does as much.

    They may differ by a step of either.
    """
    for index, clipped in enumerate(product.inputs):
        x, clip = product.inputs[1 - index], clipped.producer
        if clip is None or clip.grid is None or not clipped.sole_reader:
            continue
        gate = clip.inputs[0].producer
        if gate is None or gate.kind not in _GATES or gate.inputs[0] is not x:
            continue
        sizes = np.geomspace(2**-10, 2**30, _SAMPLES)
        values = np.clip([*sizes, *-sizes], *known.get(x, UNBOUNDED))
        exact = _gate(gate, values)
        meant = np.clip(values * np.clip(exact, *clip.grid.bounds), *after.bounds)
        error = np.abs(np.clip(values * exact, *after.bounds) - meant)
        if (error <= np.maximum(after.scale, np.abs(values) * clip.grid.scale)).all():
            product.inputs[index] = clip.inputs[0]
            product.outputs[0].forget_origin()


def _move_past_activation(graph: Graph, first: Node) -> None:
    """Clip, activation and Clip lose the first Clip, if the second can then do its work."""
    x = first.outputs[0]
    activation = match_activation(x, x.readers[0]) if x.readers else None
    if activation is None or activation.name not in _FUNCTIONS or activation.gain != 1:
        return
    second = activation.nodes[-1].outputs[0].sole_reader
    if second is None or second.grid is None or not x.may_disappear_into(activation.nodes):
        return
    assert first.grid is not None
    if (grid := _for_both(first.grid.bounds, activation, second.grid)) is not None:
        set_grid(graph, second, grid)
        second.is_idle = False
        graph.redirect(x, first.inputs[0])
        for node in activation.nodes:
            node.outputs[0].forget_origin()


def _for_both(bounds: Bounds, activation: Activation, after: Grid) -> Grid | None:
    """The grid whose bounds do what both Clips did, to half a step."""

    def function(x: Array) -> Array:
        return _FUNCTIONS[activation.name](x, *activation.params)

    inside = function(np.linspace(*bounds, _SAMPLES))
    grid = after.within((float(inside.min()), float(inside.max())))
    distances = np.geomspace(2**-10, 2**30, _SAMPLES)
    outside = np.concatenate([bounds[0] - distances, bounds[1] + distances])
    meant = np.clip(function(np.clip(outside, *bounds)), *after.bounds)
    error = np.abs(np.clip(function(outside), *grid.bounds) - meant).max()
    return grid if math.isfinite(error) and error <= after.scale / 2 else None
