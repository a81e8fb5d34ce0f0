"""FusedAttention through its CPU kernel and its function body, and what it refuses."""

from dataclasses import replace

import numpy as np
import pytest

from tests.native.attention_cases import attention_cases, check_attention
from tests.native.harness import DTYPES, Case, build_model, open_session
from tests.native.test_function_bodies import with_bodies


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernel_matches_float64(dtype):
    kernels = check_attention(attention_cases(DTYPES[dtype]), "cpu")
    assert {name for (name,) in kernels} == {"cpu_attention", "empty"}


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_body_matches_float64(dtype):
    # ONNX Runtime's Softmax has its own answers for infinite rows.
    cases = [
        case
        for case in attention_cases(DTYPES[dtype])
        if all(x is None or np.isfinite(x).all() for x in case.inputs)
    ]
    session = open_session(with_bodies(cases)[0], library=False)
    assert not any(check_attention(cases, "cpu", session=session))


X = np.ones((2, 6, 16), np.float32)
SETTINGS = {"heads": 2, "key_channels": 8, "value_channels": 8, "starts": [0] * 3, "steps": [8] * 3}
VALID = Case("FusedAttention", [X, X, X], SETTINGS | {"revision": 4})


def run(case):
    model, feeds = build_model([case])
    return open_session(model).run(None, feeds)[0]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"heads": None}, "attribute heads must be given"),
        ({"heads": 3}, "the last head of input Q ends at channel 24"),
        ({"starts": [0, 0, 1]}, "the last head of input V ends at channel 17"),
        ({"steps": [8, 8]}, "three values"),
        ({"scale": -1.0}, "finite and positive"),
    ],
)
def test_bad_attributes_are_refused(attributes, message):
    with pytest.raises(Exception, match=message):
        run(replace(VALID, attributes=VALID.attributes | attributes))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X, X[:1], X], "one batch size"),
        ([X, X, X[:, :5]], "a value for each key"),
        ([X, X[:, :0], X[:, :0]], "no key"),
        ([X, X, X, np.ones((3, 1, 6, 6), np.float32)], "2 sequences"),
        ([X, X, X, None, np.ones((1, 1, 6, 1), np.float32)], "input mask has shape"),
        ([X, X, X, None, None, np.zeros((2, 2), np.int32)], "a sample has 6 queries"),
    ],
)
def test_bad_inputs_are_refused(inputs, message):
    with pytest.raises(Exception, match=message):
        run(replace(VALID, inputs=inputs))


def test_a_row_outside_the_sample_reads_its_last():
    tokens = np.array([[0, 1, 2], [3, 4, -7]], np.int32)
    np.testing.assert_array_equal(run(replace(VALID, inputs=[X, X, X, None, None, tokens])), X)
