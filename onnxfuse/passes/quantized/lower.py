"""Run the quantized convs, and what moves data between them, on bytes.

Each tensor that is stored as bytes keeps its float self, made from them by a Requantize. Those that
nothing reads are dropped at the end, and the passes that follow see only what is left in floats.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxfuse.ir.graph import Array, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.grid import UNBOUNDED, Bounds, Grid, clamped
from onnxfuse.passes.quantized.grids import joined, model_grids, moved, moves_bytes, stored_grids
from onnxfuse.passes.quantized.layers import Layer, match_layers
from onnxfuse.passes.quantized.weights import constants_of, padded
from onnxfuse.report import Leftover


def lower_quantized(graph: Graph) -> None:
    if not graph.context.runs_bytes:
        return
    grids = model_grids(graph)
    layers, refused = match_layers(graph, grids)
    graph.context.report.float_convs += [Leftover(n.name, r.reason) for n, r in refused.items()]
    writer = _Writer(graph, grids, stored_grids(graph, grids, layers))
    by_last_node = {(layer.nodes or [layer.conv])[-1]: layer for layer in layers}
    absorbed = {node for layer in layers for node in (layer.conv, *layer.nodes)}
    for node in list(graph.nodes):
        if node in by_last_node:
            writer.add_layer(by_last_node[node])
        elif node not in absorbed and (node.grid is not None or moves_bytes(node)):
            writer.carry(node)
    graph.tidy()
    for node in graph.nodes:
        if node.kind == schema.REQUANTIZE:
            _take_clip(node)
    graph.tidy()


def _take_clip(reader: Node) -> None:
    """A Requantize clamps as the Clip that gave it its grid does."""
    unclamped: list[Variable] = []
    while (node := reader.inputs[0].producer) is not None and reader.inputs[0].sole_reader:
        if node.grid is not None:
            reader.inputs[0] = node.inputs[0]
            for tensor in unclamped:
                tensor.forget_origin()
        if node.kind != "Transpose":
            return
        reader = node
        unclamped += node.outputs


def _channels(tensor: Tensor) -> int:
    assert tensor.shape is not None
    return int(tensor.shape[-1])


def _clamp(name: str, bounds: Bounds, grid: Grid | None = None) -> dict[str, Any]:
    """The attributes of a clamp, unless storing on `grid` does all that it does."""
    low, high = grid.saturation if grid else UNBOUNDED
    rounded_away = 0.499 * grid.scale if grid else 0.0
    if bounds[0] <= low + rounded_away and bounds[1] >= high - rounded_away:
        return {}
    return {name: "Clip", f"{name}_params": [float(bound) for bound in bounds]}


class _Writer:
    def __init__(self, graph: Graph, own: dict[Tensor, Grid], wanted: dict[Tensor, Grid]) -> None:
        self._graph, self._own, self._wanted = graph, own, wanted
        #: The bytes that a layer has made of each float tensor, or that were moved from those.
        self._stored: dict[Tensor, tuple[Variable, Grid]] = {}
        self._converted: dict[tuple[Tensor, Grid], Variable] = {}

    def add_layer(self, layer: Layer) -> None:
        graph, conv, y = self._graph, layer.conv, layer.output
        assert isinstance(y, Variable)
        x, grid = self._bytes(conv.inputs[0])
        attrs, side_x, side = dict(conv.attrs), None, None
        if layer.shortcut:
            side_x, side_grid = self._bytes(layer.shortcut.conv.inputs[0])
            side = layer.shortcut.product(side_grid)
            attrs |= {"shortcut_strides": side.conv.attrs["strides"], "shortcut_summed": 1}
            graph.context.report.blocks["convolution with its projection shortcut"] += 1
        constants = constants_of(layer.product(grid), side)
        attrs["group"] = constants.group
        if constants.border_bias is not None:
            attrs["pad_value"] = grid.zero
        z = None
        if layer.residual is not None:
            z, z_grid = self._bytes(layer.residual)
            attrs["residual_grid"] = z_grid.attribute
        stored = self._wanted.get(y)
        attrs |= _epilogue(layer, stored)

        def constant(role: str, values: Array | None) -> Tensor | None:
            return None if values is None else graph.constant(f"{conv.name}_{role}", values)

        inputs = [x, constant("weight", constants.weight), constant("bias", constants.bias), z]
        inputs += [constant("scale", constants.scale), constant("borders", constants.border_bias)]
        inputs += [None, None if stored else self._float16()]
        inputs += [side_x, constant("shortcut_weight", constants.shortcut_weight)]
        if stored is not None:
            result = self._variable(y, onnx.TensorProto.UINT8)
        else:
            result = y if padded(_channels(y)) == _channels(y) else self._variable(y, y.dtype)
        node = graph.add(schema.QUANTIZED_CONV, inputs, [result], attrs, [conv, *layer.nodes])
        node.pattern = ("QuantizedConv", *layer.pattern)
        y.in_region = True
        graph.context.report.quantized_convs += 1 + bool(side)
        if stored is not None:
            self._store(y, result, stored)
        elif result is not y:
            graph.add(schema.CHANNEL_SPLIT, [result], [y], {"starts": [0], "ends": [_channels(y)]})

    def carry(self, node: Node) -> None:
        """Runs a Clip or a move on bytes, if they are there and are wanted after it."""
        sources, results = moved(node), list(node.outputs)
        wish = next(filter(None, map(self._wanted.get, results)), None)
        if wish is None or not any(source in self._stored for source in sources):
            return
        if node.grid is not None:
            stored = self._stored[sources[0]]
            # Its bytes serve as they are, unless the Clip acts or other steps are wanted.
            if not (wish.has_steps_of(stored[1]) and wish.holds(stored[1].bounds)):
                stored = self._convert(sources[0], wish), wish
            self._graph.remove(node)
            self._store(results[0], *stored)
            return
        parts = [self._stored.get(source) for source in sources]
        if joined(part and part[1] for part in parts) is None:
            parts = [
                part if part and part[1].has_steps_of(wish) else (self._convert(source, wish), wish)
                for source, part in zip(sources, parts, strict=True)
            ]
        grid = joined(part and part[1] for part in parts)
        assert grid is not None
        inputs = [*(part[0] for part in parts if part), *node.inputs[len(sources) :]]
        outputs = [self._variable(y, onnx.TensorProto.UINT8) for y in results]
        self._graph.add(node.op, inputs, outputs, node.attrs, [node])
        for y, output in zip(results, outputs, strict=True):
            self._store(y, output, grid)

    def _bytes(self, tensor: Tensor) -> tuple[Variable, Grid]:
        wanted = self._wanted[tensor]
        return self._stored.get(tensor) or (self._convert(tensor, wanted), wanted)

    def _convert(self, tensor: Tensor, grid: Grid) -> Variable:
        if (tensor, grid) not in self._converted:
            y = self._converted[tensor, grid] = self._variable(tensor, onnx.TensorProto.UINT8)
            attrs = {"output_grid": grid.attribute, **_clamp("activation", grid.bounds, grid)}
            self._record_origin(tensor, y, grid)
            if tensor in self._stored:
                tensor, source = self._stored[tensor]
                attrs["input_grid"] = source.attribute
            elif _channels(y) != _channels(tensor):
                # Only the conv's weights may tell how many channels there are.
                attrs |= {"input_start": 0, "input_channels": _channels(tensor)}
                attrs |= {"output_start": 0, "output_channels": _channels(y)}
            self._graph.add(schema.REQUANTIZE, [tensor], [y], attrs)
            return y
        return self._converted[tensor, grid]

    def _store(self, y: Variable, stored: Variable, grid: Grid) -> None:
        self._stored[y] = stored, grid
        self._record_origin(y, stored, grid)
        attrs: dict[str, Any] = {"input_grid": grid.attribute}
        if _channels(stored) != _channels(y):
            attrs |= {"input_start": 0, "input_channels": _channels(y)}
        self._graph.add(schema.REQUANTIZE, [stored, None, self._float16()], [y], attrs)

    def _record_origin(self, y: Tensor, stored: Variable, grid: Grid) -> None:
        """Bytes on a later tensor's grid may be coarser than `y`, or clamped further."""
        own = self._own.get(y)
        if y.origin and own and own.scale == grid.scale and grid.holds(own.bounds):
            origin = replace(y.origin, channels=_channels(y), grid=tuple(grid.attribute))
            stored.origin = stored.origin or origin

    def _variable(self, like: Tensor, dtype: int) -> Variable:
        shape = (*(like.shape or ())[:-1], padded(_channels(like)))
        suffix = "bytes" if dtype == onnx.TensorProto.UINT8 else "padded"
        return self._graph.variable(f"{like.name}_{suffix}", dtype, shape)

    def _float16(self) -> Tensor:
        return self._graph.constant("output_like", np.zeros((), np.float16))


def _epilogue(layer: Layer, stored: Grid | None) -> dict[str, Any]:
    before, after, last = layer.before, layer.after, layer.last
    if layer.activation is None:
        before, after = UNBOUNDED, before
    if layer.residual is None:
        after, last = UNBOUNDED, after
    attrs = _clamp("activation2", clamped(last, stored.bounds) if stored else last, stored)
    if layer.activation is not None:
        attrs["activation"] = layer.activation.name
        if layer.activation.params:
            attrs["activation_params"] = list(map(float, layer.activation.params))
    for name, bounds in (("sum_bounds", before), ("activation_bounds", after)):
        if not all(map(math.isinf, bounds)):
            attrs[name] = list(map(float, bounds))
    return attrs | ({"output_grid": stored.attribute} if stored else {})
