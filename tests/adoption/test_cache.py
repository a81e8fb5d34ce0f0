"""`InferenceSession(model, precision=...)` optimizes and checks a model once."""

import errno
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.files import atomic, model_io
from onnxfuse.parity import check
from tests.support.graphs import TOLERANCE, assert_close, build

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CPU = ["CPUExecutionProvider"]
FEED = {"x": np.random.default_rng(0).standard_normal((2, 8, 5, 7), np.float32)}


def network(scale=1.0):
    weights = scale * np.random.default_rng(1).standard_normal((32, 8, 3, 3), np.float32)
    return build("c = Conv(x, w) y = Relu(c)", "float[n,8,5,7] x", w=weights)


@pytest.fixture
def path(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def open_session(source, **options):
    return onnxfuse.InferenceSession(source, providers=CPU, **{"precision": "fp16"} | options)


def assert_right(session, model=None):
    plain = ort.InferenceSession((model or network()).SerializeToString(), providers=CPU)
    assert_close(session.run(None, FEED), plain.run(None, FEED), TOLERANCE["fp16"])


def test_the_same_content_is_optimized_once_however_it_is_given(path, cache, monkeypatch):
    first = open_session(path)
    found = first.optimization
    assert (found.status, found.was_cached, found.model.parents[1]) == ("passed", False, cache)
    assert "Convolutions fused: 1 of 1" in found.report
    assert [node.op_type for node in onnx.load(found.model).graph.node][-1] == "FusedConv"
    assert cache.stat().st_mode & 0o077 == 0
    monkeypatch.setattr(check, "verify", None)
    for source in (str(path), path.read_bytes(), network()):
        again = open_session(source, precision="FP16")
        assert again.optimization == replace(found, was_cached=True)
        assert_right(again)
    assert first._model_path == str(path)


def test_other_weights_options_or_versions_get_their_own_entries(tmp_path, cache, monkeypatch):
    path = tmp_path / "outside.onnx"
    for scale in (1, 2):  # Only the data file differs.
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(network(scale), path, save_as_external_data=True, location="data")
        assert_right(open_session(path), network(scale))
    for options in ({"precision": "keep"}, {"shapes": {"x": (2, 8, 5, 7)}}, {"keep_fp32": "c"}):
        assert not open_session(path, **options).optimization.was_cached
    monkeypatch.setattr("onnxfuse.adoption.cache._code_digest", lambda: "a later build")
    assert not open_session(path).optimization.was_cached
    assert len(list(cache.iterdir())) == 6


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)


DAMAGE = {
    "a weight": lambda folder: flip_a_bit(next(folder.glob("*.data"))),
    "no weights": lambda folder: next(folder.glob("*.data")).unlink(),
    "a short model": lambda folder: os.truncate(folder / "model.onnx", 100),
    "no model": lambda folder: (folder / "model.onnx").unlink(),
    "a short record": lambda folder: os.truncate(folder / "record.json", 10),
    "another record": lambda folder: (folder / "record.json").write_text("[1]"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(path, monkeypatch, damage):
    monkeypatch.setattr(model_io, "EXTERNAL_DATA_BYTES", 100)
    DAMAGE[damage](open_session(path).optimization.model.parent)
    mended = open_session(path)
    assert not mended.optimization.was_cached
    assert_right(mended)
    assert open_session(path).optimization.was_cached


def test_a_read_only_cache_is_read_and_what_it_lacks_is_made_in_memory(path, monkeypatch):
    open_session(path)

    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(atomic, "draft_for", refuse)
    assert open_session(path).optimization.was_cached
    with pytest.warns(RuntimeWarning, match="again at every start: .*Read-only") as caught:
        assert_right(open_session(path, precision="keep"))
    assert caught[0].filename == __file__


def test_a_cache_that_cannot_be_made_only_warns(path, tmp_path):
    (tmp_path / "home").write_text("a file")
    with pytest.warns(RuntimeWarning, match="again at every start"):
        session = open_session(path)
    assert isinstance(session.optimization.model, bytes)
    assert_right(session)


def test_of_processes_that_start_at_once_one_does_the_work(path):
    script = """
import sys, onnxfuse
session = onnxfuse.InferenceSession(sys.argv[1], None, ["CPUExecutionProvider"], precision="fp16")
print(session.optimization.was_cached)
"""
    command = [sys.executable, "-c", script, path]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(p.communicate()[0].strip() for p in processes) == ["False", "True", "True"]


def test_after_failed_parity_the_original_runs_and_nothing_is_kept(path, cache, monkeypatch):
    verify = check.verify
    monkeypatch.setattr(check, "verify", lambda *args, **kw: verify(*args, **kw, atol=0))
    with pytest.warns(RuntimeWarning, match="runs as it was, since the optimized one failed"):
        session = open_session(path)
    plain = ort.InferenceSession(path, providers=CPU)
    np.testing.assert_array_equal(session.run(None, FEED), plain.run(None, FEED))
    assert list(cache.glob("*/*.*")) == []


def test_an_unverified_model_warns_at_every_start():
    body = "c = Conv(x, w) n = RandomNormalLike(c) y = Add(c, n)"
    for was_cached in (False, True):
        with pytest.warns(RuntimeWarning, match="is not verified: .*random"):
            session = open_session(build(body, "float[2,8,5,7] x", w=(8, 8, 1, 1)))
        assert session.optimization.was_cached == was_cached


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (b"\xff" * 9, {}, "no ONNX model"),
        ("absent.onnx", {}, "absent.onnx"),
        (onnxfuse.optimize(network()).model, {}, "already optimized with other options"),
        (network(), {"precision": "half"}, "is not one of keep"),
        (network(), {"precision": None, "keep_fp32": ["c"]}, "need a precision"),
        (network(), {"precision": None, "max_lanes": 0}, "max_lanes must be at least 1"),
    ],
    ids=range(6),
)
def test_bad_input_is_named(source, options, message):
    with pytest.raises(onnxfuse.InputError, match=message):
        open_session(source, **options)
