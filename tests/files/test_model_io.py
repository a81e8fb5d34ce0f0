"""Loading names the fault in a bad file, and saving never leaves a partial one."""

import errno
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest

from onnxfuse.errors import InputError
from onnxfuse.files import model_io, validate
from onnxfuse.files.model_io import load_model, save_model
from onnxfuse.pipeline import optimize
from tests.support.graphs import X, assert_close, build, feeds, run


def conv_model(filters=64):
    return build("c = Conv(x, w) y = Relu(c)", w=(filters, 4, 3, 3))


def save_external(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(conv_model(), path, save_as_external_data=True, location="weights.bin")
    edit_entry(path, "location", location)
    return path


def edit_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    (entry,) = (e for e in model.graph.initializer[0].external_data if e.key == key)
    entry.value = value
    path.write_bytes(model.SerializeToString())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def large(monkeypatch):
    """Every model counts as large enough for a data file."""
    monkeypatch.setattr(model_io, "EXTERNAL_DATA_BYTES", 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "a directory"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_bytes(conv_model().SerializeToString()[:900]), "truncated"),
        (lambda path: path.write_bytes(conv_model().SerializeToString()[:2]), "truncated"),
        (lambda path: path.write_text("<html></html>"), "not an ONNX model"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda path: path.write_bytes(pickle.dumps({})), "PyTorch checkpoint"),
        (lambda path: zipfile.ZipFile(path, "w").writestr("data.pkl", b""), "PyTorch checkpoint"),
    ],
)
def test_bad_file(make, message, tmp_path):
    make(tmp_path / "model.onnx")
    with pytest.raises(InputError, match=rf"model\.onnx.*{message}"):
        load_model(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle through"),
        ("y = Relu(nowhere)", "'nowhere' is read, but nothing defines it"),
        ("y = Relu(x) y = Tanh(x)", "'y' is defined twice"),
    ],
)
def test_bad_graph(body, message):
    with pytest.raises(InputError, match=message):
        load_model(build(body))


def test_weight_with_too_little_data():
    model = conv_model()
    model.graph.initializer[0].dims[0] = 1 << 40
    with pytest.raises(InputError, match="the data of 'w' does not fit"):
        load_model(model)


def test_name_that_is_not_text(tmp_path):
    model = build("conv_result = Conv(x, w) y = Relu(conv_result)", w=(6, 4, 1, 1))
    path = tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString().replace(b"conv_result", b"conv\xffresult"))
    with pytest.raises(InputError, match="not valid UTF-8"):
        load_model(path)


def functions(*bodies):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    return "".join(f"{header} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))


def test_function_that_calls_itself():
    with pytest.raises(InputError, match="calls itself"):
        load_model(build("y = local.F0(x)", functions=functions("y = local.F0(x)")))


def test_function_that_reads_an_undefined_tensor():
    with pytest.raises(InputError, match="'nowhere' is read"):
        load_model(build("y = local.F0(x)", functions=functions("y = Relu(nowhere)")))


def test_node_limit(monkeypatch):
    monkeypatch.setattr(validate, "MAX_NODES", 1)
    with pytest.raises(InputError, match="more than 1 nodes"):
        load_model(conv_model())


def test_node_limit_counts_inlined_functions():
    doubling = [f"t = local.F{i + 1}(x) y = local.F{i + 1}(t)" for i in range(40)]
    model = build("y = local.F0(x)", functions=functions(*doubling, "y = Relu(x)"))
    with pytest.raises(InputError, match="more than 1,000,000 nodes"):
        load_model(model)


def nested(depth):
    body = "y0 = Conv(x, w)"
    for level in range(depth):
        body = f"""y{level + 1} = If(flag) <
            then_branch = a () => (float[?,?,?,?] y{level}) {{ {body} }},
            else_branch = b () => (float[?,?,?,?] e) {{ e = Neg(x) }}>"""
    return build(body, f"{X}, bool flag", f"float[?,?,?,?] y{depth}", w=(4, 4, 1, 1))


def test_subgraph_depth_limit():
    assert optimize(nested(validate.MAX_SUBGRAPH_DEPTH)).report.fusions == {"Conv": 1}
    with pytest.raises(InputError, match="nest deeper than the limit of 24"):
        load_model(nested(validate.MAX_SUBGRAPH_DEPTH + 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, model: data.unlink(), "is missing"),
        (lambda data, model: os.truncate(data, 100), "too short"),
        (lambda data, model: edit_entry(model, "offset", "-4"), "wrong offset or length"),
        (lambda data, model: edit_entry(model, "length", "many"), "wrong offset or length"),
    ],
)
def test_damaged_external_data(damage, message, tmp_path):
    path = save_external(tmp_path)
    damage(tmp_path / "weights.bin", path)
    with pytest.raises(InputError, match=message):
        load_model(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(way, tmp_path):
    save_external(tmp_path)
    outside = tmp_path / "weights.bin"
    location = {"relative": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way]
    path = save_external(tmp_path / "inner", location)
    (tmp_path / "inner" / "link.bin").symlink_to(outside)
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(path)


def test_external_data_that_is_not_loaded(tmp_path):
    with pytest.raises(InputError, match="pass the path"):
        optimize(onnx.load(save_external(tmp_path), load_external_data=False))


def test_links_of_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "modèle préféré"
    save_external(blobs).rename(blobs / "1a")
    (blobs / "weights.bin").rename(blobs / "2b")
    snapshot.mkdir()
    (snapshot / "MODEL.ONNX").symlink_to("../blobs/1a")
    (snapshot / "weights.bin").symlink_to("../blobs/2b")
    assert load_model(snapshot / "MODEL.ONNX") == conv_model()


def test_small_model_is_one_file_of_protobufs_own_bytes(fused_sample, tmp_path):
    save_model(fused_sample("resnet"), tmp_path / "out.onnx")
    assert contents(tmp_path) == {"out.onnx": fused_sample("resnet").SerializeToString()}


@pytest.mark.usefixtures("large")
def test_saving_twice_gives_the_same_files(tmp_path):
    result, path = optimize(conv_model()), tmp_path / "out.onnx"
    result.save(path)
    first = contents(tmp_path)
    result.save(path)
    assert len(first) == 2
    assert contents(tmp_path) == first
    assert load_model(path) == result.model
    onnx.checker.check_model(path, full_check=True)


@pytest.mark.usefixtures("large")
def test_replacing_a_model_removes_its_data_file(tmp_path):
    for filters in (64, 32):
        save_model(conv_model(filters), tmp_path / "out.onnx")
    assert len(contents(tmp_path)) == 2
    assert load_model(tmp_path / "out.onnx") == conv_model(32)


@pytest.mark.usefixtures("large")
def test_subgraph_weights_are_stored_once(tmp_path):
    body = """y = Loop(count, , x) <body = a (int64 i, bool go, float[?,?,?,?] v)
        => (bool on, float[?,?,?,?] p) { on = Identity(go) p = Conv<pads=[4,4,4,4]>(v, w) }>"""
    model = build(body, count=2, w=(4, 4, 9, 9))
    optimize(model).save(tmp_path / "out.onnx")
    (data,) = tmp_path.glob("*.data")
    assert data.stat().st_size == 4 * 4 * 9 * 9 * np.float32().itemsize
    assert_close(run(tmp_path / "out.onnx", feeds(model)), run(model, feeds(model)), 1e-5)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("call", [("fsync", 1), ("fsync", 2), ("replace", 1), ("replace", 2)])
@pytest.mark.parametrize("filters", [32, 64], ids=["other weights", "same weights"])
def test_failed_save_leaves_the_earlier_output_alone(call, filters, tmp_path, monkeypatch):
    save_model(conv_model(), tmp_path / "out.onnx")
    before, (name, failing), calls = contents(tmp_path), call, []
    real = getattr(os, name)

    def full_disk(*arguments):
        calls.append(arguments)
        if len(calls) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(*arguments)

    monkeypatch.setattr(os, name, full_disk)
    with pytest.raises(InputError, match=r"out\.onnx.*No space left"):
        save_model(conv_model(filters), tmp_path / "out.onnx")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "message"), [("", "a directory"), ("no/out.onnx", "No such"), ("a\0b", "null")]
)
def test_unwritable_output(name, message, tmp_path):
    with pytest.raises(InputError, match=f"cannot write.*{message}"):
        save_model(conv_model(), tmp_path / name)
    assert not contents(tmp_path)
