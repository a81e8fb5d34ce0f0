"""Resizes and pools of every small geometry, many to a model, against ONNX Runtime's CPU kernels.

A model's sizes are open, so one session serves the whole sweep. Its conv copies the input, whose
values are small integers that every type holds exactly.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from onnxfuse.pipeline import optimize
from tests.native.cases import RESIZE_MODES
from tests.native.harness import open_session
from tests.support.graphs import build

_CHANNELS = 4
_LARGEST = 32
_SCALES = (0.3, 1 / 3, 0.5, 0.6, 0.7, 0.9, 1.0, 1.1, 1.3, 1.5, 2.0, 2.5, 3.0, 10 / 3)


@dataclass
class Sweep:
    #: Each node's op, its inputs after the first (names, or arrays), and its attributes.
    nodes: list[tuple[str, list, dict]]
    #: Each run's spatial sizes, and those that it resizes to.
    runs: list[tuple[tuple[int, ...], tuple[int, ...]]]
    opset: int = 19

    def model(self):
        rank = len(self.runs[0][0])
        spatial = ",".join(f"n{axis}" for axis in range(rank))
        inputs = f"float[1,{_CHANNELS},{spatial}] x, int64[{rank}] sizes"
        copy = np.eye(_CHANNELS, dtype=np.float32).reshape(_CHANNELS, _CHANNELS, *[1] * rank)
        body = "c = Conv(x, w) all = Concat<axis=0>(kept, sizes)"
        model = build(body, inputs, "", self.opset, w=copy, kept=[1, _CHANNELS])
        graph, perm = model.graph, [0, *range(2, rank + 2), 1]
        for index, (op, operands, attributes) in enumerate(self.nodes):
            names = [x if isinstance(x, str) else f"k{index}" for x in operands]
            arrays = (x for x in operands if not isinstance(x, str))
            graph.initializer.extend(onnx.numpy_helper.from_array(x, f"k{index}") for x in arrays)
            graph.node.append(helper.make_node(op, ["c", *names], [f"t{index}"], **attributes))
            graph.node.append(
                helper.make_node("Transpose", [f"t{index}"], [f"y{index}"], perm=perm)
            )
            graph.output.append(helper.make_tensor_value_info(f"y{index}", 1, [None] * (rank + 2)))
        return model


def _resize_modes():
    roundings = [{"nearest_mode": rounding} for rounding in RESIZE_MODES["nearest_mode"]]
    return [
        {"coordinate_transformation_mode": transform, **mode}
        for transform in RESIZE_MODES["coordinate_transformation_mode"]
        for mode in (*roundings, {"mode": "linear"})
    ]


def _resizes_by_size(rank, largest):
    pairs = list(itertools.product(range(1, largest + 1), repeat=2))
    count = -(-len(pairs) // rank)
    runs = [tuple(zip(*(pairs * 2)[i::count][:rank], strict=True)) for i in range(count)]
    yield Sweep([("Resize", ["", "", "all"], mode) for mode in _resize_modes()], runs)


def _resizes_by_scale(opset):
    scales = [scale for scale in _SCALES if scale >= 1 or opset >= 11]
    pairs = [*zip(scales[::2], scales[::-2], strict=True), (2, 2), (1.1, 1.05)]
    modes = _resize_modes() if opset >= 11 else [{"mode": "nearest"}, {"mode": "linear"}]
    nodes = [
        ("Resize", [""] * (opset >= 11) + [np.float32([1, 1, *pair])], mode)
        for pair, mode in itertools.product(pairs, modes)
    ]
    yield Sweep(nodes, [((n, _LARGEST + 1 - n), (1, 1)) for n in range(1, _LARGEST + 1)], opset)


def _windows():
    for taps, stride in itertools.product(range(1, 6), range(1, 4)):
        if taps == stride == 1:
            continue
        window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2}
        if stride <= taps:
            yield from ((1, window | {"auto_pad": f"SAME_{end}"}) for end in ("UPPER", "LOWER"))
        pads = itertools.combinations_with_replacement(sorted({0, taps // 2, taps - 1}), 2)
        dilations = (1, 2) if taps in (2, 3) else (1,)
        for (low, high), dilation, ceil_mode in itertools.product(pads, dilations, (0, 1)):
            # On less input than this, the count of windows is negative.
            smallest = (taps - 1) * dilation + 2 - low - high - 2 * stride
            spread = {"dilations": [dilation] * 2} if dilation > 1 else {}
            placing = {"pads": [low, high, high, low], "ceil_mode": ceil_mode}
            yield max(smallest, 1), window | spread | placing


def _pools(opset):
    by_smallest = defaultdict(list)
    for smallest, window in _windows():
        nodes = by_smallest[smallest]
        nodes += [("MaxPool", [], window)] * (opset >= 19)
        if opset >= 19 or "dilations" not in window:
            nodes += [("AveragePool", [], window | {"count_include_pad": n}) for n in (0, 1)]
    for smallest, nodes in by_smallest.items():
        sizes = range(smallest, 9)
        shapes = [*zip(sizes, sizes, strict=True), *zip(sizes, reversed(sizes), strict=True)]
        yield Sweep(nodes, [(shape, (1, 1)) for shape in shapes], opset)


SWEEPS = {
    "resize_1d": lambda: _resizes_by_size(1, 8),
    "resize_2d": lambda: _resizes_by_size(2, _LARGEST),
    "scales": lambda: _resizes_by_scale(19),
    "scales_at_opset_10": lambda: _resizes_by_scale(10),
    "pools": lambda: _pools(19),
    "pools_before_opset_19": lambda: _pools(18),
}


def check_sweep(sweep, device, library=True):
    model = sweep.model()
    fused = optimize(model, precision="fp32").model
    ours = [node for node in fused.graph.node if node.op_type in ("Pool", "SpatialResize")]
    assert len(ours) == len(sweep.nodes)
    original, session = open_session(model, library=False), open_session(fused, device, library)
    random, wrong = np.random.default_rng(0), []
    for shape, sizes in sweep.runs:
        x = random.integers(-1000, 1000, (1, _CHANNELS, *shape)).astype(np.float32)
        feeds = {"x": x, "sizes": np.array(sizes)}
        rows = zip(sweep.nodes, session.run(None, feeds), original.run(None, feeds), strict=True)
        for node, got, want in rows:
            # A wrong pixel or divisor is off by far more than float32's roundings of 1000.
            if got.shape != want.shape or not (np.abs(got - want) <= 2e-3).all():
                wrong.append((node, shape, sizes))
    assert not wrong, "\n".join([f"{len(wrong)} differ", *map(str, wrong[:: len(wrong) // 12 + 1])])
