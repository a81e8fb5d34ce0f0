"""The child process, and the files that stand in for memory."""

import gc
import os

import numpy as np
import pytest

from onnxfuse.harness.runner import RunError
from onnxfuse.harness.sandbox import open_sandbox
from onnxfuse.harness.worker import Worker
from tests.support.graphs import build


def test_a_worker_passes_on_errors_and_outlives_a_crash():
    with Worker() as worker:
        first = worker.call(os.getpid)
        with pytest.raises(ValueError, match="invalid literal"):
            worker.call(int, "x")
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(RunError, match=r"crashed \(Aborted\)"):
            worker.call(os.abort)
        second = worker.call(os.getpid)
    assert second != first
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)


def test_weights_and_large_results_are_files_for_as_long_as_they_are_needed():
    model = build("y = Mul (x, w)", "float[600,1] x", "float[600,600] y", w=np.ones(600, "f"))
    x = np.arange(600, dtype=np.float32)[:, None]
    with open_sandbox() as sandbox:
        held = sandbox.hold(model)
        assert held.ByteSize() < 500
        [results] = sandbox.run(sandbox.prepare(held), [{"x": x}])
        np.testing.assert_array_equal(results["y"], np.repeat(x, 600, axis=1))
        [path] = results.files()
        del results
        gc.collect()
        assert not path.exists()
    assert not sandbox.folder.exists()
