"""Stand-ins for the times of layers, so that small test networks gain from int8 on any machine."""

from onnxfuse.calibration.clock import Clock


def favour_bytes(monkeypatch):
    monkeypatch.setattr(Clock, "on_floats", lambda *_: 1e6)
