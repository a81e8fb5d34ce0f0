"""Seeded random graphs, quantized by ONNX Runtime in each form, keep their answers.

ONNXFUSE_RANDOM_GRAPHS=5000 runs more of them.
"""

import os
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_static

import onnxfuse
from onnxfuse import pipeline
from tests.support.graphs import run
from tests.support.quantized_graphs import FORMS
from tests.support.random_graphs import RandomGraph

COUNT = int(os.environ.get("ONNXFUSE_RANDOM_GRAPHS", 200)) // 4


class WideGraph(RandomGraph):
    """Its convs are no stems, and it has no step whose range no grid could hold."""

    masked_softmax = guarded_log = RandomGraph.activation

    def input(self, shape):
        if not self.inputs:
            shape = (shape[0], self.random.choice([3, 16, 20, 32]), *shape[2:])
        return super().input(shape)

    def conv(self, x, filters=None, kernel=None):
        if filters is None and self.chance(0.7):
            filters = self.random.choice([x.shape[1], 16, 24, 32])
        return super().conv(x, filters, kernel)


def error(found, wanted):
    pairs = zip(found, wanted, strict=True)
    return max(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-6) for a, b in pairs)


@pytest.mark.parametrize("seed", range(COUNT))
def test_the_result_is_within_the_quantizations_noise(seed, tmp_path):
    graph, path = WideGraph(seed), tmp_path / "model.onnx"
    model, reader = graph.model(), SimpleNamespace(get_next=[None, graph.feeds].pop)
    try:
        onnx.save(onnx.version_converter.convert_version(model, max(graph.opset, 13)), path)
        quantize_static(path, path, reader, **list(FORMS.values())[seed % len(FORMS)])
        wanted = run(path, graph.feeds)
    except Exception as fault:
        pytest.skip(f"ONNX Runtime cannot quantize this graph: {type(fault).__name__}")
    fused = (onnxfuse.optimize if seed % 3 == 2 else pipeline.optimize)(path).model
    onnx.checker.check_model(fused, full_check=True)
    found = run(fused, graph.feeds)
    assert error(run(fused, graph.feeds, optimized=True, library=True), found) < 0.02
    if not error(found, wanted) < 0.03:
        parity = onnxfuse.verify(path, fused, inputs=graph.feeds, device="cpu")
        assert parity.status != "failed", str(parity)
