"""A model gives the same answer with the library and, through its function bodies, without it."""

import random

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from onnxfuse.ops.functions import Call, Functions, operand_position
from tests.native.cases import GROUPS, RESIZE_MODES, Values, make_cases
from tests.native.harness import (
    DTYPES,
    Case,
    assert_matches,
    build_model,
    onnx_type,
    open_session,
    run_cases,
)

SPELLED_BY_OPSET = ["norm_statistics", "conv_norms", "pad_modes", "stores", "snake"]


def with_bodies(cases, opset=22):
    model, feeds = build_model(cases)
    model.opset_import[0].version = opset
    functions = Functions(opset)
    for node, case in zip(model.graph.node, cases, strict=True):
        types = tuple(0 if x is None else onnx_type(x.dtype) for x in case.inputs)
        attributes = {name: value for name, value in case.attributes.items() if value is not None}
        operand = case.inputs[operand_position(case.op, types)]
        call = Call(
            case.op,
            types,
            onnx_type(case.output_types[0]),
            case.inputs[0].ndim,
            attributes,
            operand.shape,
        )
        node.overload = functions.overload_for(call)
    model.functions.extend(functions.to_protos())
    return model, feeds


def meets_a_runtime_limit(case):
    """ONNX Runtime's max pools drop NaN, and its Conv refuses SAME padding with a dilation."""
    if case.attributes.get("mode") == "max":
        return np.isnan(case.inputs[0].astype(np.float32)).any()
    return {"auto_pad", "dilations"} <= case.attributes.keys()


# bfloat16 takes the same casts as float16.
@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("group", GROUPS)
def test_body_matches_the_reference_that_the_kernels_match(group, dtype):
    check_bodies(group, dtype)


@pytest.mark.parametrize("opset", [7, 11, 13, 18])
@pytest.mark.parametrize("group", SPELLED_BY_OPSET)
def test_body_in_an_earlier_opset(group, opset):
    check_bodies(group, "f16", opset)


def check_bodies(group, dtype, opset=22, device="cpu"):
    cases = [case for case in make_cases(group, DTYPES[dtype]) if not meets_a_runtime_limit(case)]
    session = open_session(with_bodies(cases, opset)[0], device, library=False)
    for case, (outputs, launches) in zip(cases, run_cases(cases, device, 0, session), strict=True):
        assert launches == []
        for actual, expected in zip(outputs, case.expected, strict=True):
            assert_matches(case, actual, expected)


def random_pool(pick, v, size):
    kernel = [pick.randint(1, 4) for _ in size]
    attributes = {"mode": pick.choice(["max", "average"]), "kernel_shape": kernel}
    if pick.random() < 0.2:
        attributes["auto_pad"] = pick.choice(["SAME_UPPER", "SAME_LOWER"])
        attributes["strides"] = [pick.randint(1, taps) for taps in kernel]
    else:
        attributes["ceil_mode"] = pick.randint(0, 1)
        attributes["strides"] = [pick.randint(1, 4) for _ in size]
        attributes["pads"] = [pick.randrange(taps) for taps in kernel * 2]
        # A dilation above the input's size could leave a window with nothing but padding.
        attributes["dilations"] = [pick.randint(1, min(length, 2)) for length in size]
    if attributes["mode"] == "average":
        attributes["count_include_pad"] = pick.randint(0, 1)
    return Case("Pool", [v.grid(2, *size, 3)], attributes)


def random_resize(pick, v, size):
    x = v.grid(2, *size, 3)
    attributes = {name: pick.choice(values) for name, values in RESIZE_MODES.items()}
    if pick.random() < 0.5:
        return Case("SpatialResize", [x, np.array([pick.randint(1, 14) for _ in size])], attributes)
    attributes["scales"] = [pick.choice([0.5, 0.6, 1.0, 1.1, 1.5, 2.0, 3.0]) for _ in size]
    return Case("SpatialResize", [x], attributes)


def random_conv(pick, v, size):
    kernel = [pick.randint(1, 4) for _ in size]
    op = pick.choice(["FusedConv", "FusedConvTranspose"])
    attributes = {
        "group": 2,
        "strides": [pick.randint(1, 4) for _ in size],
        "dilations": [pick.randint(1, 2) for _ in size],
        "pads": [pick.randint(0, taps) for taps in kernel * 2],
    }
    if op == "FusedConvTranspose":
        attributes["output_padding"] = [pick.randrange(step) for step in attributes["strides"]]
    if pick.random() < 0.4:
        attributes["pad_mode"] = pick.choice(["edge", "reflect"]) if op == "FusedConv" else "edge"
    if attributes.get("pad_mode") == "reflect":  # ONNX Runtime versions differ on a longer one
        attributes["pads"] = list(map(min, attributes["pads"], [n - 1 for n in size * 2]))
    if pick.random() < 0.3:
        factors = [pick.randint(1, 2) for _ in size]
        attributes |= {"kept_filters": 4, "shuffle": factors}
    return Case(op, [v.grid(2, *size, 4), v.grid(6, *kernel, 2)], attributes)


def output_or_none(model, feeds, library):
    session = open_session(model, library=library)
    try:
        return session.run(None, feeds)[0]
    except (Fail, InvalidArgument, RuntimeException):
        return None


@pytest.mark.parametrize("make", [random_pool, random_resize, random_conv])
def test_kernel_and_body_agree_on_random_geometry_and_refuse_the_same(make):
    pick, v, compared = random.Random(0), Values(np.float32), 0
    for _ in range(150):
        case = make(pick, v, [pick.randint(1, 7) for _ in range(pick.randint(1, 3))])
        model, feeds = with_bodies([case])
        kernel, body = (output_or_none(model, feeds, library) for library in (True, False))
        assert (kernel is None) == (body is None), case
        if body is not None:
            assert kernel.shape == body.shape, case
            assert_matches(case, kernel, body)
            compared += body.size > 0
    assert compared > 100
