"""Shapes from the command line, generated inputs and supplied ones."""

import numpy as np
import onnx
import pytest

from onnxfuse import InputError
from onnxfuse.harness.inputs import Sizes, generate_inputs, input_specs, parse_shapes

SIZES = Sizes(batch=2, height=6, width=10)


def taking(inputs):
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => (float y) {{ y = Abs (x) }}'
    return onnx.parser.parse_model(text)


ONE_INPUT = taking("float[n, 3, w] x")


def generated_shapes(*models, shapes=None):
    feeds = generate_inputs(input_specs(*models, shapes=shapes), SIZES, seed=0)
    return {name: array.shape for name, array in feeds.items()}


@pytest.mark.parametrize("text", ["1x3x8", "1X3X8", "1,3,8", "[1, 3, 8]", " 1 x 3 x 8"])
def test_shape_spellings(text):
    assert parse_shapes([f"scope/x:0:{text}"], ONE_INPUT) == {"scope/x:0": (1, 3, 8)}
    assert parse_shapes([f"x:0={text}"], ONE_INPUT) == {"x:0": (1, 3, 8)}
    assert parse_shapes([text], ONE_INPUT) == {"x": (1, 3, 8)}


@pytest.mark.parametrize("text", ["", "x", "x:", "x:1xx3", "x:0x3", "x:-1x3", "x:1.5", "x:²"])
def test_malformed_shapes_are_refused(text):
    with pytest.raises(InputError, match="as in --shape image:1x3x224x224"):
        parse_shapes([text], ONE_INPUT)


def test_a_repeated_shape_is_refused():
    with pytest.raises(InputError, match="twice"):
        parse_shapes(["x:1", "x:2"], ONE_INPUT)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("float[n, 3, h, w]", (2, 3, 6, 10)),
        ("float[?, ?, ?, ?]", (2, 3, 6, 10)),
        ("float[n, h, w, 3]", (2, 6, 10, 3)),
        ("float[n, 3, side, side]", (2, 3, 6, 6)),
        ("float[-1, 80, t]", (2, 80, 10)),
        ("float[n, 3, d, h, w]", (2, 3, 16, 6, 10)),
        ("float[0, 3, 0, 0]", (2, 3, 6, 10)),
        ("float[samples]", (10,)),
        ("float", ()),
    ],
)
def test_open_sizes_are_filled_in(declared, shape):
    assert generated_shapes(taking(f"{declared} x")) == {"x": shape}


def test_a_size_given_for_one_input_holds_for_its_symbol():
    model = taking("float[n, 4] x, float[n, 7] z")
    assert generated_shapes(model, shapes={"z": (5, 7)}) == {"x": (5, 4), "z": (5, 7)}


def test_sizes_frozen_in_the_optimized_model_are_used():
    assert generated_shapes(taking("float[n, t] x"), taking("float[9, t] x")) == {"x": (9, 10)}


def test_inputs_are_seeded_and_have_their_declared_types():
    specs = input_specs(taking("float16[4, 3, 64, 64] x, uint8[99] pixels, int32[2] ids"))
    first, again, other = (generate_inputs(specs, SIZES, seed) for seed in (1, 1, 2))
    assert [array.dtype for array in first.values()] == [np.float16, np.uint8, np.int32]
    assert 0.9 < first["x"].std(dtype=np.float64) < 1.1
    np.testing.assert_array_equal(first["x"], again["x"])
    assert not np.array_equal(first["x"], other["x"])


def test_an_enormous_input_is_refused_before_it_is_made():
    with pytest.raises(InputError, match="over the limit of 4 GiB"):
        generated_shapes(taking("float[100000, 3, 100000, 100000] x"))


def test_a_length_is_that_of_the_sequence_and_scales_are_positive():
    specs = input_specs(taking("int64[n, t] x, int64[n] lengths, float[3] scales"))
    feeds = generate_inputs(specs, SIZES, seed=0)
    assert feeds["lengths"].tolist() == [10, 10]
    assert feeds["scales"].min() >= 0.5
