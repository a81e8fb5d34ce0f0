"""Memory that both the host and a GPU can reach is read only once its stream has written it.

The producers here are stand-ins; tests/gpu/test_session.py has CuPy and PyTorch themselves.
"""

import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.runtime import cuda, dlpack, environment

PINNED, MANAGED = 3, 13
VALUES = np.arange(1, 7, dtype=np.float32)


class Producer:
    """A tensor whose write is still queued, on a stream of its own or on the default one."""

    def __init__(self, kind, index=0, takes_stream=True):
        self.memory, self.device = np.zeros_like(VALUES), (kind, index)
        self.takes_stream = takes_stream
        self.ordered_before = set() if takes_stream else {cuda.DEFAULT_STREAM}

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None, **_):
        if stream is not None and not self.takes_stream:
            raise RuntimeError("host memory has no stream")
        self.ordered_before.add(stream)
        return self.memory.__dlpack__()

    def finish(self):
        self.memory[:] = VALUES


def wait_on(monkeypatch, producer, device):
    current = [0]

    def synchronize(stream):
        if stream in producer.ordered_before and current == [device]:
            producer.finish()

    monkeypatch.setattr(cuda, "set_device", lambda index: current.__setitem__(0, index))
    monkeypatch.setattr(cuda, "synchronize", synchronize)


@pytest.mark.parametrize("session_device", [None, 0])
@pytest.mark.parametrize(
    ("kind", "index", "takes_stream"),
    [(MANAGED, 0, True), (MANAGED, 1, True), (PINNED, 0, True), (PINNED, 0, False)],
)
def test_the_write_is_waited_for(monkeypatch, session_device, kind, index, takes_stream):
    producer = Producer(kind, index, takes_stream)
    wait_on(monkeypatch, producer, index)
    feeds, on_gpu = dlpack.import_feeds({"x": producer}, session_device)
    np.testing.assert_array_equal(feeds["x"], VALUES, strict=True)
    assert not on_gpu


def test_a_session_on_the_cpu_waits_too(monkeypatch):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[6] x) => (float[6] y) { y = Neg(x) }'
    )
    session = onnxfuse.InferenceSession(model, providers=["CPUExecutionProvider"])
    producer = Producer(MANAGED)
    wait_on(monkeypatch, producer, 0)
    np.testing.assert_array_equal(session.run(None, {"x": producer}), [-VALUES])


@pytest.mark.parametrize("writer", [0, 1], ids=["the current GPU", "the session's"])
def test_torchs_pinned_memory_waits_for_torchs_stream(monkeypatch, writer):
    producer = Producer(PINNED, takes_stream=False)

    def current_stream(device):
        return SimpleNamespace(synchronize=producer.finish if device == writer else lambda: None)

    streams = SimpleNamespace(current_device=lambda: 0, current_stream=current_stream)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Producer, cuda=streams))
    feeds, _ = dlpack.import_feeds({"x": producer}, 1)
    np.testing.assert_array_equal(feeds["x"], VALUES)


def test_without_the_cuda_runtime_the_memory_is_not_read(monkeypatch):
    environment.inspect()
    monkeypatch.setattr(environment, "CUDA_RUNTIME_LIBRARY", "libabsent.so")
    monkeypatch.setattr(cuda, "_runtime", cuda._runtime.__wrapped__)
    with pytest.raises(onnxfuse.OnnxfuseError, match="cannot load the CUDA runtime"):
        dlpack.import_feeds({"x": Producer(MANAGED)}, None)
