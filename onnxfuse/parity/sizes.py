"""Chooses the sizes that a model leaves open: large enough to exercise it, and cheap to run."""

import math
from collections.abc import Sequence

import onnx

from onnxfuse.harness.inputs import InputSpec, Sizes, concrete_shapes, generate_inputs
from onnxfuse.harness.runner import RunError
from onnxfuse.parity import probes
from onnxfuse.parity.pair import Pair

# No two sizes of an image are equal, so that a swapped axis shows.
_IMAGES = (Sizes(2, 8, 16), Sizes(2, 16, 32), Sizes(2, 32, 64), Sizes(2, 64, 96))
# For a model that runs at none of those.
_USUAL_IMAGES = (Sizes(1, 224, 224), Sizes(1, 48, 320), Sizes(1, 512, 512))
_SHORTEST, _TOKENS = 24, 96
# A sequence grows to this many values, which are 1.5 s of a 16 kHz waveform in a batch of two.
_SEQUENCE_VALUES = 2 * 24_576
_USUAL_SEQUENCES = tuple(Sizes(1, n, n) for n in (224, 512, 3000, 16_000, 98_304, 480_000))
# Multiply-adds in one run. Two cores take about half a second, and a check makes four to ten runs.
_BUDGET = 1.2e10
# Rounding a result takes as long as this many multiply-adds.
_COST_OF_A_VALUE = 200


def sizes_to_try(pair: Pair, specs: Sequence[InputSpec]) -> list[Sizes]:
    """The best sizes first, then those to fall back on if the model does not run."""
    ladder, usual = _ladder(specs)
    rungs = {tuple(concrete_shapes(specs, sizes)): sizes for sizes in ladder}
    volumes = {sizes: sum(map(math.prod, shapes)) for shapes, sizes in rungs.items()}
    ladder, step = list(volumes), 0
    known: tuple[int, float] | None = None  # The last step that ran, and its cost.
    while step < len(ladder) - 1:
        if (cost := _cost(pair, specs, ladder[step])) is None:
            step += 1
            continue
        volume = volumes[ladder[step]]
        below, cost_below = (volumes[ladder[known[0]]], known[1]) if known else (0, 0.0)
        limit = volume + (_BUDGET - cost) * (volume - below) / max(cost - cost_below, 1)
        reach = sum(volumes[sizes] <= limit for sizes in ladder) - 1
        if cost > _BUDGET:
            step = max(reach, known[0]) if known else step
            break
        # One run cannot tell a fixed cost, such as a decoder's, from one that grows.
        reach = reach if known else max(reach, step + 1)
        if reach <= step:
            break
        known, step = (step, cost), reach
    return [*ladder[step::-1], *ladder[step + 1 :], *usual]


def _ladder(specs: Sequence[InputSpec]) -> tuple[Sequence[Sizes], Sequence[Sizes]]:
    def open_axes(spec: InputSpec) -> int:
        dims = spec.dims or ()
        return sum(not isinstance(dim, int) for dim in dims[len(dims) > 1 :])

    if any(open_axes(spec) > 1 or (open_axes(spec) and len(spec.dims or ()) > 3) for spec in specs):
        return _IMAGES, _USUAL_IMAGES
    ladder = [Sizes(2, _SHORTEST, _SHORTEST)]
    is_signal = any(spec.is_float and open_axes(spec) for spec in specs)
    while True:
        longer = Sizes(2, 2 * ladder[-1].width, 2 * ladder[-1].width)
        values = max(map(math.prod, concrete_shapes(specs, longer)), default=0)
        is_room = is_signal and max(values, 2 * longer.width) <= _SEQUENCE_VALUES
        if longer.width > _TOKENS and not is_room:
            return ladder, _USUAL_SEQUENCES
        ladder.append(longer)


def _cost(pair: Pair, specs: Sequence[InputSpec], sizes: Sizes) -> float | None:
    """The multiply-adds of a run at these sizes, or None if it fails."""
    products = [node for node in pair.reference.graph.node if pair.flow.is_product(node)]
    tensors = dict.fromkeys(name for node in products for name in (*node.input[:2], node.output[0]))
    model = probes.with_outputs(pair.reference, [f"{name}/onnxfuse/shape" for name in tensors])
    nodes = []
    for node in model.graph.node:  # A tensor is held until its last reader has run.
        names = [name for name in (*node.input, *node.output) if tensors.pop(name, False) is None]
        nodes += [
            node,
            *(onnx.helper.make_node("Shape", [n], [f"{n}/onnxfuse/shape"]) for n in names),
        ]
    probes.set_nodes(model.graph, nodes)
    feeds = probes.widened_feeds(generate_inputs(specs, sizes, seed=0))
    try:
        [results] = pair.sandbox.run(pair.sandbox.prepare(model), [feeds])
    except RunError:
        return None
    cost = 0.0
    for node in products:
        x, weight, y = (
            results[f"{name}/onnxfuse/shape"].tolist() for name in (*node.input[:2], node.output[0])
        )
        if node.op_type == "MatMul":
            cost += math.prod(y) * x[-1]
        elif node.op_type == "Gemm":
            cost += math.prod(x) * y[1]
        else:
            cost += math.prod(y if node.op_type == "Conv" else x) * math.prod(weight[1:])
        cost += _COST_OF_A_VALUE * math.prod(y)
    return cost
