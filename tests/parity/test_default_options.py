"""The optimized model is also run as users run it, where ONNX Runtime rewrites it first."""

import os
import signal

import pytest

import onnxfuse
from onnxfuse.harness import sandbox
from tests.support.graphs import build

MODEL = build("c = Conv (x, w) y = Relu (c)", w=(6, 4, 3, 3))
RUN = sandbox.run_program


def is_fused_and_rewritten(program):
    return program.setting.rewrites and b"FusedConv" in program.path.read_bytes()


def crash(program, *arguments):
    if is_fused_and_rewritten(program):
        os.kill(os.getpid(), signal.SIGSEGV)
    return RUN(program, *arguments)


def crash_with_the_library(program, *arguments):
    return (crash if program.setting.library else RUN)(program, *arguments)


def crash_on_the_original_too(program, *arguments):
    if program.setting.rewrites:
        os.abort()
    return RUN(program, *arguments)


def miscompute(program, samples, *arguments):
    if is_fused_and_rewritten(program):
        samples = [{"x": 1.01 * feeds["x"]} for feeds in samples]
    return RUN(program, samples, *arguments)


@pytest.mark.parametrize(
    ("runtime", "status", "text"),
    [
        (crash, "failed", "default rewrites: the process crashed (Segmentation fault)"),
        (crash_with_the_library, "failed", "default rewrites and the library"),
        (miscompute, "failed", "with ONNX Runtime's default rewrites, its relative error"),
        (crash_on_the_original_too, "passed", "neither model runs on the CPU with"),
    ],
)
def test_what_the_rewrites_break_is_a_verdict(monkeypatch, runtime, status, text):
    monkeypatch.setattr(sandbox, "run_program", runtime)
    result = onnxfuse.verify(MODEL, onnxfuse.optimize(MODEL).model, device="cpu")
    assert (result.status, text in str(result)) == (status, True), str(result)
