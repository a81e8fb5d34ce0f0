"""Where the pairs of a float model's convs belong: where the layer before can write bytes."""

from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from onnxfuse.analysis.convs import takes_byte_shortcut
from onnxfuse.calibration.scheme import Scheme
from onnxfuse.calibration.steps import Steps
from onnxfuse.ops.grid import HIGHEST_BYTE, Bounds
from onnxfuse.passes.quantized.weights import padded

# These pass bytes on as they are, so their tensors share one grid.
MOVES = ("Concat", "MaxPool", "Resize", "Slice", "Split")
_EPILOGUE = ("Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid")
_SMALLEST_SCALE = float(np.finfo(np.float16).tiny)


class Placement:
    """Of a model from `in_plain_float32`. Convs go by their results' names."""

    def __init__(self, plain: onnx.ModelProto) -> None:
        self._nodes = list(plain.graph.node)
        self._weights = {tensor.name: list(tensor.dims) for tensor in plain.graph.initializer}
        self._outputs, self._steps = {value.name for value in plain.graph.output}, Steps(plain)
        self._makers = {name: node for node in self._nodes for name in node.output}
        self._readers: dict[str, list[onnx.NodeProto]] = {}
        for node in self._nodes:
            for name in node.input:
                self._readers.setdefault(name, []).append(node)
        convs = (node for node in self._nodes if node.op_type == "Conv" and not node.domain)
        #: Those that have constant weights.
        self.convs = [node.output[0] for node in convs if node.input[1] in self._weights]
        #: The most convs on a path to each tensor.
        self._depths: dict[str, int] = {}
        for node in self._nodes:
            depth = self._depths.get(self._deepest(node), 0) + (node.op_type == "Conv")
            self._depths |= dict.fromkeys(node.output, depth)

    def scheme(
        self, convs: Collection[str], ranges: Mapping[str, Bounds], summing: Container[str] = ()
    ) -> Scheme:
        """Those in `summing` take their projection shortcuts into their sums, where they can."""
        grids = self._grids([self._makers[name].input[0] for name in convs], ranges)
        made = set(convs)
        added: list[str] = []
        sums: list[dict[str, float]] = []
        for node in self._nodes:
            deepest = self._deepest(node)
            if node.op_type != "Conv" and self._joins_epilogue(node, made):
                made.add(node.output[0])
            if node.op_type != "Add" or deepest not in made:
                continue
            others = [x for x in node.input if x != deepest and x not in self._weights]
            conv, side = (self._bare_conv(x) for x in (deepest, next(iter(others), "")))
            is_pair = conv in summing and side in convs and self._can_sum(conv, side)
            scales = self._input_scales((conv, side), ranges) if is_pair else {}
            if len(scales) == 2 and self._steps.shared(scales):
                sums.append(scales)
            else:
                added += others
        return Scheme(list(convs), grids | self._grids(added, ranges), sums)

    def _input_scales(self, convs: Iterable[str], ranges: Mapping[str, Bounds]) -> dict[str, float]:
        grids = {conv: self._grids(self._makers[conv].input[:1], ranges) for conv in convs}
        return {conv: scale for conv, own in grids.items() for scale, _ in own.values()}

    def _bare_conv(self, tensor: str) -> str:
        """The conv that makes it, through at most a BatchNorm, and for one reader alone."""
        node = self._makers.get(tensor)
        if node is None or len(self._readers[tensor]) > 1 or tensor in self._outputs:
            return ""
        if node.op_type == "BatchNormalization":
            return node.input[0] if self._bare_conv(node.input[0]) == node.input[0] else ""
        return tensor if node.op_type == "Conv" else ""

    def _can_sum(self, conv: str, side: str) -> bool:
        """Whether a kernel takes the second as a projection shortcut in the first one's sum."""
        nodes = self._makers[conv], self._makers[side]
        settings, side_settings = map(_settings, nodes)
        (filters, channels, *kernel), side_shape = (self._weights[n.input[1]] for n in nodes)
        return (
            takes_byte_shortcut((padded(filters), *kernel, padded(channels)))
            and settings.get("group", 1) == side_settings.get("group", 1) == 1
            and side_shape == [filters, side_shape[1], 1, 1]
            and not any(side_settings.get("pads", ()))
        )

    def _grids(
        self, tensors: Collection[str], ranges: Mapping[str, Bounds]
    ) -> dict[str, tuple[float, int]]:
        grids: dict[str, tuple[float, int]] = {}
        for tensor in tensors:
            family = self._family(tensor)
            sources = [name for name in family if not self._moved(self._makers.get(name))]
            if sources[0] not in grids and all(name in ranges for name in sources):
                lows, highs = zip(*(ranges[name] for name in sources), strict=True)
                grids |= dict.fromkeys(sources, _grid(min(*lows, 0), max(*highs, 0)))
        return grids

    def _deepest(self, node: onnx.NodeProto) -> str:
        return max(node.input, key=lambda name: self._depths.get(name, 0), default="")

    def _joins_epilogue(self, node: onnx.NodeProto, in_epilogue: Container[str]) -> bool:
        inside = [name in in_epilogue for name in node.input if name and name not in self._weights]
        if node.op_type == "BatchNormalization":
            return inside == [True] and self._makers[node.input[0]].op_type == "Conv"
        if node.op_type == "Add":  # The conv at the end of the longer path takes it.
            return self._deepest(node) in in_epilogue
        return node.op_type in (*_EPILOGUE, "Mul") and bool(inside) and all(inside)

    def _moved(self, node: onnx.NodeProto | None) -> list[str]:
        """The inputs whose values the node only passes on."""
        if node is None or node.op_type not in MOVES or node.domain:
            return []
        settings = _settings(node)
        if node.op_type in ("Concat", "Split") and settings.get("axis", 0) != 1:
            return []
        if settings.get("mode", b"nearest") != b"nearest" or (
            node.op_type == "MaxPool" and len(node.output) > 1
        ):
            return []
        return list(node.input if node.op_type == "Concat" else node.input[:1])

    def _family(self, tensor: str) -> list[str]:
        """The tensors that moves link with this one."""
        family = [tensor]
        for name in family:  # The list grows as it is read.
            nodes = [self._makers.get(name), *self._readers.get(name, ())]
            for node in (node for node in nodes if node is not None):
                linked = [*self._moved(node), *node.output] if self._moved(node) else []
                family += [x for x in dict.fromkeys(linked) if name in linked and x not in family]
        return family


def _settings(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def _grid(low: float, high: float) -> tuple[float, int]:
    scale = float(np.float32(max((high - low) / HIGHEST_BYTE, _SMALLEST_SCALE)))
    return scale, round(-low / scale)
