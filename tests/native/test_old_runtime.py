"""An ONNX Runtime that ignores function overloads must refuse a model, not run the wrong body.

Set ONNXFUSE_OLD_RUNTIME to the folder from `pip install --no-deps --target F onnxruntime==1.24.*`.
"""

import os

import numpy as np
import pytest

import onnxfuse
from sample_models.generate import BUILDERS
from tests.native.separate_process import run_separately

pytestmark = pytest.mark.skipif(
    "ONNXFUSE_OLD_RUNTIME" not in os.environ,
    reason="set ONNXFUSE_OLD_RUNTIME to a folder that holds onnxruntime 1.24",
)


def run_on_the_old_runtime(models, library=None):
    feeds = {"image": np.ones((1, 3, 32, 32), np.float32)}
    jobs = [(model.graph.name, model.SerializeToString(), feeds) for model in models]
    return run_separately(jobs, library, PYTHONPATH=os.environ["ONNXFUSE_OLD_RUNTIME"])


def test_it_runs_the_originals_and_refuses_the_optimized_models(sample, fused_sample):
    outcomes = run_on_the_old_runtime([*map(sample, BUILDERS), *map(fused_sample, BUILDERS)])
    for outputs in outcomes[: len(BUILDERS)]:
        assert np.isfinite(outputs[0]).all()
    for error in outcomes[len(BUILDERS) :]:
        assert "NeedsOnnxRuntime_1_27" in error


def test_the_library_says_which_version_it_needs(fused_sample):
    (error,) = run_on_the_old_runtime([fused_sample("resnet")], onnxfuse.get_library_path())
    assert "onnxfuse needs ONNX Runtime 1.27 or later, but this is 1.24" in error
