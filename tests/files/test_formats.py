"""Text formats load, other formats are named, and nothing is saved under a misleading name."""

import warnings

import onnx
import onnxruntime as ort
import pytest

from onnxfuse.errors import InputError
from onnxfuse.files.model_io import load_model, save_model
from tests.support.graphs import assert_close, build, feeds, run

TEXT_SUFFIXES = [".textproto", ".txtpb", ".prototxt", ".pbtxt", ".json", ".onnxjson"]
TEXT_SUFFIXES += [".onnxtxt", ".onnxtext"]
HEADER = b'<ir_version: 8, opset_import: ["": 17]>'


@pytest.fixture
def model():
    return build("c = Conv(x, w) y = Relu(c)", w=(6, 4, 3, 3))


@pytest.mark.parametrize("suffix", TEXT_SUFFIXES)
def test_text_loads_without_a_warning(model, suffix, tmp_path):
    onnx.save(model, tmp_path / f"model{suffix}")
    with warnings.catch_warnings(action="error"):
        loaded = load_model(tmp_path / f"model{suffix}")
    assert_close(run(loaded, feeds(model)), run(model, feeds(model)), 1e-5)


def test_text_in_capitals_with_a_byte_order_mark_behind_a_link(model, tmp_path):
    onnx.save(model, tmp_path / "model.json")
    (tmp_path / "M.JSON").write_bytes(b"\xef\xbb\xbf" + (tmp_path / "model.json").read_bytes())
    (tmp_path / "latest").symlink_to("M.JSON")
    assert load_model(tmp_path / "latest") == model


def test_text_with_external_data(model, tmp_path):
    expected = model.SerializeToString()
    onnx.save(model, tmp_path / "model.txtpb", save_as_external_data=True, size_threshold=0)
    assert load_model(tmp_path / "model.txtpb").SerializeToString() == expected


@pytest.mark.parametrize("name", ["model.json", "model.onnxtxt", "model.ort", "model"])
def test_a_binary_model_loads_under_any_name(model, name, tmp_path):
    (tmp_path / name).write_bytes(model.SerializeToString())
    assert load_model(tmp_path / name) == model


BAD_TEXT = {
    "config.json": (b'{"hidden_size": 8}', "json format.*hidden_size"),
    "list.json": (b"[1, 2]", "json format"),
    "empty.json": (b"{}", "no IR version"),
    "deep.json": (b"[" * 100_000, "json format"),
    "latin.json": (b'{"doc_string": "caf\xe9"}', "json format.*utf-8"),
    "caffe.prototxt": (b'name: "net"', 'textproto format: 1:1.*no field named "name"'),
    "long.txtpb": (b"ir_version: " + b"x" * 100_000, "textproto format"),
    "deep.txtpb": (b"graph {" + b"node { attribute { g {" * 5000, "textproto format"),
    "cut.onnxtxt": (HEADER + b"\ng (float x) => (float y) { y = Relu(x", r"line: 2.*character \)"),
    "deep.onnxtxt": (HEADER + b"g (" + b"seq(" * 200_000, "nested too deeply"),
    "huge.onnxtxt": (HEADER + b"g (float[" + b"9" * 30 + b"] x) => () {}", "onnxtxt format"),
    "text.onnx": (HEADER, r"it is text.*\.onnxtxt"),
}


@pytest.mark.parametrize("name", BAD_TEXT)
def test_bad_text_gets_one_short_line(name, tmp_path):
    content, message = BAD_TEXT[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}") as caught:
        load_model(tmp_path / name)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 400 + len(str(tmp_path))


@pytest.mark.parametrize("name", ["model.ort", "model.onnx", "model.json"])
def test_onnx_runtimes_own_format_is_named(model, name, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / name)
    options.add_session_config_entry("session.save_model_format", "ORT")
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    with pytest.raises(InputError, match=r"ONNX Runtime's \.ort format; use the \.onnx model"):
        load_model(tmp_path / name)


@pytest.mark.parametrize("suffix", [*TEXT_SUFFIXES, ".ort", ".ORT"])
def test_a_name_that_promises_another_format_is_refused(model, suffix, tmp_path):
    with pytest.raises(InputError, match=r"names another format.*ends in \.onnx"):
        save_model(model, tmp_path / f"out{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["out.onnx", "out.pb", "out.bin", "out"])
def test_what_is_saved_loads_in_onnx_and_its_runtime(model, name, tmp_path):
    save_model(model, tmp_path / name)
    assert onnx.load(tmp_path / name) == model
    assert_close(run(tmp_path / name, feeds(model)), run(model, feeds(model)), 0)
