"""The optimized model equals the original, over seeded random graphs.

ONNXFUSE_RANDOM_GRAPHS=5000 runs more of them.
"""

import os

import onnx
import pytest

from onnxfuse.pipeline import convert_precision, optimize
from tests.support.graphs import assert_close, check, ops, run
from tests.support.random_graphs import RandomGraph

COUNT = int(os.environ.get("ONNXFUSE_RANDOM_GRAPHS", 200))


@pytest.mark.parametrize("seed", range(COUNT))
def test_float32_result_is_unchanged(seed):
    graph = RandomGraph(seed)
    shapes = {name: array.shape for name, array in graph.feeds.items()} if seed % 3 == 0 else None
    result = check(graph.model(), inputs=graph.feeds, shapes=shapes, tolerance=1e-4)
    assert not ops(result).keys() & {"Conv", "ConvTranspose"}
    assert not (shapes and ops(result)["Shape"] and "Loop" not in ops(result))


@pytest.mark.parametrize("seed", range(COUNT, COUNT + COUNT // 4))
def test_narrow_result_is_as_close_as_the_unfused_one(seed):
    graph = RandomGraph(seed)
    model = graph.model()
    precision, epsilon = ("fp16", 2**-11) if seed % 2 else ("bf16", 2**-8)
    fused, unfused = optimize(model, precision=precision).model, convert_precision(model, precision)
    for converted in (fused, unfused):
        onnx.checker.check_model(converted, full_check=True)
        assert converted.graph.input == model.graph.input
        assert converted.graph.output == model.graph.output
    outputs = (run(m, graph.feeds) for m in (model, fused, unfused))
    for exact, actual, baseline in zip(*outputs, strict=True):
        baseline_error = abs(baseline - exact).max() / max(abs(exact).max(), 1e-30)
        assert_close([actual], [exact], 4 * baseline_error + 32 * epsilon)
