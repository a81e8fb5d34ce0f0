"""No command may write over what it reads, by whatever name or link."""

import os
from pathlib import Path

import onnx
import pytest

from onnxfuse.cli import files
from onnxfuse.errors import InputError
from tests.support.graphs import build

CHECKS = {
    "optimize": lambda output, model: files.check_model_output(output, [model, None]),
    "bench": lambda output, model: files.check_output(output, [model]),
    "tune": lambda output, model: files.check_model_output(output, [None], replaceable=model),
}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """A model with a data file, and several ways to reach the two."""
    monkeypatch.chdir(tmp_path)
    for folder in ("store", "snapshot", "second"):
        os.mkdir(folder)
    for name in ("store/m.onnx", "store/m.json"):
        model = build("y = Conv(x, w)", w=(64, 4, 3, 3))
        onnx.save(model, name, save_as_external_data=True, location="w.bin")
    os.symlink("store/m.onnx", "link.onnx")
    os.symlink("../link.onnx", "second/link.onnx")
    os.symlink("store", "alias")
    os.symlink("../store/m.onnx", "snapshot/m.onnx")
    os.symlink("../store/w.bin", "snapshot/w.bin")
    os.link("store/w.bin", "hard.bin")


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize(
    "model", ["store/m.onnx", "store/m.json", "link.onnx", "second/link.onnx", "snapshot/m.onnx"]
)
def test_the_weights_are_refused(check, model):
    for output in ("store/w.bin", "alias/w.bin", "snapshot/w.bin", "hard.bin"):
        with pytest.raises(InputError, match=f"data file of '{model}', an input of this command"):
            check(Path(output), Path(model))


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_a_new_file_that_would_hide_the_weights_is_refused(check):
    with pytest.raises(InputError, match="data file of"):
        check(Path("w.bin"), Path("link.onnx"))
    check(Path("w.bin"), Path("store/m.onnx"))


@pytest.mark.parametrize("output", ["link.onnx", "store/m.onnx", "alias/m.onnx"])
def test_only_tune_may_replace_the_model(output):
    CHECKS["tune"](Path(output), Path("link.onnx"))
    for command in ("optimize", "bench"):
        with pytest.raises(InputError, match="it is an input of this command"):
            CHECKS[command](Path(output), Path("link.onnx"))


@pytest.mark.parametrize("command", ["optimize", "tune"])
def test_an_input_that_borrows_the_outputs_old_data_file_keeps_it(command):
    name = "out.onnx.0123456789abcdef.data"
    os.rename("store/w.bin", f"store/{name}")
    os.symlink(name, "store/w.bin")
    for path, location in (("above.onnx", f"store/{name}"), ("store/copy.onnx", name)):
        model = onnx.load("store/m.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        Path(path).write_bytes(model.SerializeToString())
    CHECKS[command](Path("store/out.onnx"), Path("store/copy.onnx"))
    for model in ("above.onnx", "link.onnx"):
        with pytest.raises(InputError, match=f"would remove '{name}', the data file of '{model}'"):
            CHECKS[command](Path("store/out.onnx"), Path(model))


def test_the_output_of_a_text_model_is_binary():
    model = Path("store/m.json")
    assert files.fused_name(model) == Path("store/m.json.fused.onnx")
    for command in ("optimize", "tune"):
        with pytest.raises(InputError, match=r"ends in \.onnx"):
            CHECKS[command](Path("out.json"), model)
