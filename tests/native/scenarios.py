"""Checks that take several runs or the optimizer, shared by the CPU and the GPU tests."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxfuse
from onnxfuse.ops import schema
from onnxfuse.runtime import native
from tests.native.cases import Values, conv
from tests.native.harness import build_model, check_cases, open_session

# The largest relative error of a product's operand. TF32 may truncate where fp16 rounds.
OPERAND_ERROR = {"fp32": 0, "tf32": 2.0**-10, "fp16": 2.0**-11}


def check_changing_shapes(dtype, device):
    """One node meets a Z that is equal, smaller and larger, and an empty batch, in turn."""
    v = Values(dtype)
    w, bias = v.grid(16, 1, 1, 8, steps=2), v.vector(16)
    cases = [
        conv([v.grid(*x, 8, steps=2), w, bias, v.grid(*z)], activation="Relu", residual="Mul")
        for x, z in [
            ((2, 9, 7), (2, 9, 7, 16)),
            ((2, 9, 7), (2, 1, 1, 16)),
            ((2, 9, 7), (1, 9, 7, 1)),
            ((2, 1, 1), (2, 9, 7, 16)),
            ((1, 9, 1), (3, 1, 7, 16)),
            ((0, 9, 7), (1, 9, 7, 16)),
        ]
    ]
    session = open_session(build_model(cases[:1])[0], device)
    for case in cases * 2:
        check_cases([case], device, session=session)


def check_computed_weights(dtype, device):
    """W comes from the kernel just ahead, so a conv that read it early would see the last run's."""
    v = Values(dtype)
    for w, group in [((128, 3, 3, 64), 1), ((64, 3, 3, 1), 64)]:
        runs = [[v.grid(2, 14, 12, 64), v.grid(*w), v.vector(w[0])] for _ in range(3)]
        cases = [replace(conv(run, pads=[1, 1, 1, 1], group=group), constant=()) for run in runs]
        model = build_model(cases[:1])[0]
        inputs = model.graph.node[0].input
        copy = helper.make_node("Pointwise", [inputs[1]], ["w"], domain=schema.DOMAIN, revision=1)
        inputs[1] = "w"
        model.graph.node.insert(0, copy)
        session = open_session(model, device)
        for case in cases:
            check_cases([case], device, session=session)


def _conformance_cases():
    """Each case as a model with constant weights, its input and its expected output."""
    if "ONNXFUSE_CORPUS" not in os.environ:
        pytest.skip("set ONNXFUSE_CORPUS to a folder with ONNX's conv cases under conformance/")
    folders = sorted(Path(os.environ["ONNXFUSE_CORPUS"], "conformance").iterdir())
    assert folders
    for folder in folders:
        model = onnx.load(folder / "model.onnx")
        x, *weights, y = map(onnx.load_tensor, sorted(folder.glob("test_data_set_0/*.pb")))
        for declared, tensor in zip(model.graph.input[1:], weights, strict=False):
            tensor.name = declared.name
            model.graph.initializer.append(tensor)
        yield folder.name, model, numpy_helper.to_array(x), numpy_helper.to_array(y)


def _error_bound(model, x, precision):
    """The worst case of a sum of products, from the same conv on absolute values."""
    positive = onnx.ModelProto()
    positive.CopyFrom(model)
    for tensor in positive.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(abs(numpy_helper.to_array(tensor)), tensor.name))
    feeds = {model.graph.input[0].name: abs(x)}
    (magnitude,) = open_session(positive, library=False).run(None, feeds)
    # No sum has more terms than this. The expected output was summed in float32 as well.
    terms = 1 + max(np.prod(t.dims) // min(t.dims[:2]) for t in model.graph.initializer)
    return magnitude * (3 * OPERAND_ERROR[precision] + 2 * terms * 2.0**-24)


def check_conformance(precision, device):
    for name, model, x, expected in _conformance_cases():
        result = onnxfuse.optimize(model, precision=precision)
        if result.report.unfused_convs:
            # FusedConvTranspose has no such attribute.
            assert "output_shape" in [a.name for a in model.graph.node[0].attribute], name
            continue
        session = open_session(result.model, device)
        with native.trace() as launches:
            (actual,) = session.run(None, {model.graph.input[0].name: x})
        convs = [launch.provider for launch in launches if launch.op in schema.CONV_OPS]
        assert convs == [device], (name, launches)
        assert actual.shape == expected.shape, name
        assert (abs(actual - expected) <= _error_bound(model, x, precision)).all(), (name, launches)
