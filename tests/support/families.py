"""Holding the GPU to an earlier family, and what such a GPU cannot run."""

import pytest

from onnxfuse.runtime import native


def hold_to(family, monkeypatch):
    """Sets ONNXFUSE_FAMILY. Only the default build has Turing's code for a later GPU."""
    if family == "sm75" and "compute_75" not in native.info().architectures:
        pytest.skip("this build lacks the PTX for compute_75")
    monkeypatch.setenv("ONNXFUSE_FAMILY", family)


def skip_bf16_on_turing():
    if native.call("OnnxfuseDeviceFacts")["family"] == "sm75":
        pytest.skip("Turing has no bfloat16")


def skip_without_hopper():
    if native.call("OnnxfuseDeviceFacts")["family"] != "sm90":
        pytest.skip("needs Hopper")
