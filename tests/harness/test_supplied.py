"""Inputs as people save them."""

import numpy as np
import onnx
import pytest

from onnxfuse import InputError
from onnxfuse.harness.inputs import input_specs
from onnxfuse.harness.supplied import load_samples

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def load(source, inputs="float[2, 3] x"):
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => (float y) {{ y = Abs (x) }}'
    return load_samples(source, input_specs(onnx.parser.parse_model(text)))


SAVERS = {
    "named": (lambda file: np.savez(file, x=X), ""),
    "npy": (lambda file: np.save(file, X), ""),
    "unnamed": (lambda file: np.savez(file, X), ""),
    "other orders": (lambda file: np.savez_compressed(file, x=np.asfortranarray(X, ">f4")), ""),
    "float64": (lambda file: np.savez(file, x=np.float64(X)), "from float64 to float32"),
    "float16": (lambda file: np.save(file, np.float16(X)), "from float16 to float32"),
    "extra key": (lambda file: np.savez(file, x=X, labels=[3]), "'labels'"),
    "extra object": (lambda file: np.savez(file, x=X, meta={"a": 1}), "'meta'"),
    "unnamed labels": (lambda file: np.savez(file, [3, 4], X), "'arr_0'"),
}


@pytest.mark.parametrize("form", SAVERS)
def test_every_form_gives_the_same_feeds(form, tmp_path):
    save, note = SAVERS[form]
    with (tmp_path / "inputs.dat").open("wb") as file:
        save(file)
    samples = load(tmp_path / "inputs.dat")
    [feeds] = samples.feeds
    np.testing.assert_array_equal(feeds["x"], X, strict=True)
    assert feeds["x"].flags.c_contiguous
    assert [note in text for text in samples.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    "source",
    [
        [{"x": X}, {"x": X + 1}],
        (array for array in (X, X + 1)),
        np.stack([X, X + 1]),
        np.concatenate([X, X + 1]),
        {"arr_0": X, "arr_1": X + 1},
    ],
)
def test_several_samples(source):
    assert [feeds["x"].tolist() for feeds in load(source).feeds] == [X.tolist(), (X + 1).tolist()]


def test_one_value_serves_every_sample_and_exact_integers_convert():
    samples = load({"x": np.stack([X, X]), "rate": 16000}, "float[2, 3] x, int32 rate")
    assert [(feeds["rate"].dtype, feeds["rate"].shape) for feeds in samples.feeds] == [
        (np.int32, ())
    ] * 2


@pytest.mark.parametrize(
    ("source", "inputs", "message"),
    [
        ({"x": np.full((2, 3), 1e300)}, "float[2, 3] x", "do not fit"),
        ({"x": [0.5]}, "int64[1] x", "do not fit"),
        ({"x": [2**40]}, "int32[1] x", "do not fit"),
        ({"x": np.uint8(X)}, "float[2, 3] x", "scaled as the model expects"),
        ({"x": ["a"]}, "float[1] x", "has type float32, not <U1"),
        ({"arr_0": X, "arr_1": X}, "float[2, 3] x, float[2, 3] z", "have no names"),
        ({"x": np.zeros((3, 3))}, "float[2, 3] x", "has shape 2x3, not 3x3"),
        ({"x": [X, X], "z": [X, X, X]}, "float[2, 3] x, float[2, 3] z", "2 of 'x'"),
        ([], "float[2, 3] x", "no sample"),
        (3, "float[2, 3] x", "not int"),
    ],
)
def test_what_is_ambiguous_is_refused(source, inputs, message):
    with pytest.raises(InputError, match=message):
        load(source, inputs)


def test_an_empty_folder_and_a_cut_file_are_named(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.npz or \.npy file"):
        load(tmp_path)
    np.savez(tmp_path / "cut.npz", x=X)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:90])
    with pytest.raises(InputError, match=r"cut\.npz is not an \.npz file"):
        load(tmp_path)
