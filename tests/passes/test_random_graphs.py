"""The optimized model equals the original, over seeded random graphs.

Each runs with ONNX Runtime's rewrites on and off, and with and without the library.

ONNXFUSE_RANDOM_GRAPHS=5000 runs more of them.
"""

import os

import numpy as np
import onnx
import pytest

from onnxfuse.pipeline import convert_precision, optimize
from tests.support.graphs import ALL_MODES, assert_close, check, ops, rounding_each_result, run
from tests.support.random_graphs import RandomGraph

COUNT = int(os.environ.get("ONNXFUSE_RANDOM_GRAPHS", 200))


@pytest.mark.parametrize("seed", range(COUNT))
def test_float32_result_is_unchanged(seed):
    graph = RandomGraph(seed)
    shapes = {name: array.shape for name, array in graph.feeds.items()} if seed % 3 == 0 else None
    result = check(
        graph.model(), inputs=graph.feeds, shapes=shapes, tolerance=1e-4, modes=ALL_MODES
    )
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
    exact, baseline = run(model, graph.feeds), run(rounding_each_result(unfused), graph.feeds)
    results = [run(fused, graph.feeds, *mode) for mode in ALL_MODES]
    results.append(run(rounding_each_result(fused), graph.feeds, library=True))
    for want, plain, *actual in zip(exact, baseline, *results, strict=True):
        baseline_error = abs(plain - want).max() / max(abs(want).max(), 1e-30)
        assert np.isfinite(baseline_error)
        assert_close(actual, [want] * len(actual), 4 * baseline_error + 32 * epsilon)
