"""An ONNX Runtime that ignores function overloads runs the library, and never the wrong body.

Set ONNXFUSE_OLD_RUNTIME to the folder from `pip install --no-deps --target F onnxruntime==1.24.*`.
"""

import os

import numpy as np
import onnx
import pytest

import onnxfuse
from sample_models.generate import BUILDERS
from tests.compatibility.saved import MODELS, label
from tests.native.separate_process import run_separately
from tests.support.graphs import TOLERANCE, assert_close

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


@pytest.mark.parametrize("rewrites", [False, True])
def test_with_the_library_it_gives_every_saved_models_outputs(rewrites):
    jobs, wanted = [], []
    for path in MODELS:
        model = onnx.load(path)
        with (
            np.load(path.with_name("inputs.npz")) as x,
            np.load(path.with_name("outputs.npz")) as y,
        ):
            jobs.append((label(path), model.SerializeToString(), dict(x)))
            wanted.append([y[value.name] for value in model.graph.output])
    old = os.environ["ONNXFUSE_OLD_RUNTIME"]
    outcomes = run_separately(jobs, onnxfuse.get_library_path(), rewrites, PYTHONPATH=old)
    assert len(outcomes) > 4
    for path, outputs, expected in zip(MODELS, outcomes, wanted, strict=True):
        assert not isinstance(outputs, str), f"{label(path)}: {outputs}"
        assert_close(outputs, expected, TOLERANCE[path.stem])


def test_with_the_library_it_passes_over_tuning_records_and_needs_no_bodies(sample):
    model = onnxfuse.optimize(sample("yolo"), function_bodies=False).model
    convs = [node for node in model.graph.node if node.op_type == "FusedConv"]
    convs[0].attribute.append(onnx.helper.make_attribute("tuning", ["1|GPU|0.1.0|problem|direct"]))
    [actual] = run_on_the_old_runtime([model], onnxfuse.get_library_path())
    [expected] = run_on_the_old_runtime([sample("yolo")])
    assert_close(actual, expected, TOLERANCE["fp32"])
