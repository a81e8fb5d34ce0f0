"""Finds the first node at which two models part."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from onnxfuse.harness.arrays import Feeds
from onnxfuse.parity import probes
from onnxfuse.parity.compare import Tolerance
from onnxfuse.parity.counterparts import Counterpart
from onnxfuse.parity.noise import RANDOM, judge_trial
from onnxfuse.parity.pair import Pair
from onnxfuse.parity.result import Divergence, LayerReport, Overflow
from onnxfuse.parity.survey import Extent
from onnxfuse.parity.trial import Trial

# A run holds all the tensors that it returns, so those of a large model are taken in turns.
_ELEMENTS_IN_A_RUN = 1 << 26


def compare_layers(
    pair: Pair,
    feeds: Feeds,
    extents: Mapping[str, Extent],
    overflow: Overflow | None,
    tolerance: Tolerance | None,
    progress: Callable[[str], None],
) -> LayerReport:
    """Compares every float tensor that both main graphs compute, in the optimized one's order."""
    sources = {name: node for node in pair.reference.graph.node for name in node.output}
    layers = [
        layer
        for layer in pair.counterparts
        if layer.origin is not None and layer.tensor in extents and layer.tensor in sources
    ]
    compared, divergence = 0, None
    for group in in_turns(layers, {name: extent.elements for name, extent in extents.items()}):
        trial = Trial(pair, [feeds], tolerance, progress, layers=group)
        verdicts = {case.inner: comparison for case, comparison in judge_trial(trial)}
        for layer in (layer for layer in group if layer in verdicts):
            compared += verdicts[layer].reason != RANDOM
            if divergence is None and verdicts[layer].verdict == "mismatch":
                nodes = (pair.counterparts.makers[layer.stored], sources[layer.tensor])
                node, original = map(probes.label, nodes)
                divergence = Divergence(node, original, layer.tensor, verdicts[layer].reason)
        if divergence:
            break
    if overflow is None:
        return LayerReport(compared, divergence, None)
    return LayerReport(compared, divergence, overflow.first, overflow.nodes)


def in_turns(
    layers: Sequence[Counterpart], counts: Mapping[str, float]
) -> Iterator[list[Counterpart]]:
    group: list[Counterpart] = []
    elements = 0.0
    for layer in layers:
        if group and elements + counts[layer.tensor] > _ELEMENTS_IN_A_RUN:
            yield group
            group, elements = [], 0.0
        group.append(layer)
        elements += counts[layer.tensor]
    if group:
        yield group
