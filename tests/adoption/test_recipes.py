"""The recipes of docs/integrations.md, with the real libraries."""

import contextlib
import functools

import numpy as np
import pytest

import onnxfuse
from onnxfuse.runtime import environment
from tests.support.graphs import TOLERANCE, assert_close
from tests.support.pages import blocks

CPU = "CPUExecutionProvider"


@pytest.fixture
def run_recipe(tmp_path, monkeypatch, cache):
    """Runs a library's recipe as it is and without the patch. Returns the names of both runs."""
    monkeypatch.chdir(tmp_path)
    patch = onnxfuse.patch

    def run(library, models, before=lambda: None):
        [text] = (b.text for b in blocks("docs/integrations.md") if f"from {library}" in b.text)
        ours = patch
        if environment.inspect().obstacle:
            text = text.replace("CUDAExecutionProvider", CPU).replace("device=0", "device='cpu'")
            ours = functools.partial(patch, providers=[CPU])
        runs = {ours: {}, lambda _: contextlib.nullcontext(): {}}
        for stand_in, names in runs.items():
            monkeypatch.setattr(onnxfuse, "patch", stand_in, raising=False)
            before()
            exec(text, names)
        records = [path.read_text() for path in cache.glob("*/record.json")]
        assert len(records) == models
        assert all('"status": "passed"' in text and "(precision: fp16)" in text for text in records)
        return runs.values()

    return run


def test_rapidocr(run_recipe):
    pytest.importorskip("rapidocr")
    from PIL import Image, ImageDraw, ImageFont

    lines = ("Fused convolutions", "run 3 times faster")
    page = Image.new("RGB", (480, 160), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(page).text((20, 20 + 60 * row), line, "black", ImageFont.load_default(40))
    page.save("page.png")
    fused, plain = (names["result"] for names in run_recipe("rapidocr", models=3))
    assert fused.txts == plain.txts == lines
    np.testing.assert_allclose(fused.boxes, plain.boxes, atol=2)


def test_optimum(run_recipe, tmp_path):
    onnxruntime = pytest.importorskip("optimum.onnxruntime")
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    seed = functools.partial(torch.manual_seed, 0)
    seed()
    config = ResNetConfig(hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
    ResNetForImageClassification(config).save_pretrained("resnet")
    exported = onnxruntime.ORTModelForImageClassification.from_pretrained("resnet", export=True)
    exported.save_pretrained("resnet-onnx")
    fused, plain = run_recipe("optimum", models=1, before=seed)
    assert isinstance(fused["model"].session, onnxfuse.InferenceSession)
    actual, expected = ([names["result"].cpu().numpy()] for names in (fused, plain))
    assert_close(actual, expected, TOLERANCE["fp16"])
    fused["model"].save_pretrained("again")
    saved, original = (tmp_path / folder / "model.onnx" for folder in ("again", "resnet-onnx"))
    assert saved.read_bytes() == original.read_bytes()


def test_ultralytics(run_recipe, tmp_path, monkeypatch):
    # It would otherwise report its use, and install packages by itself.
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    ultralytics = pytest.importorskip("ultralytics")
    import torch
    from PIL import Image

    torch.manual_seed(0)
    network, random = ultralytics.YOLO("yolov8n.yaml"), np.random.default_rng(0)
    # Untrained, it finds nothing until its norms have statistics and a class has a higher score.
    for module in network.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.fill_(0.3)
    network.model.train()(torch.rand(2, 3, 128, 128))
    network.model.model[-1].cv3[-1][-1].bias.data[0] = 1
    (tmp_path / network.export(format="onnx", imgsz=128, simplify=False)).rename("yolo.onnx")
    Image.fromarray(random.integers(0, 256, (128, 128, 3), np.uint8)).save("street.jpg")
    fused, plain = (names["result"][0].boxes for names in run_recipe("ultralytics", models=1))
    assert len(plain.conf) > 0
    assert_close([fused.conf[:1].cpu().numpy()], [plain.conf[:1].cpu().numpy()], TOLERANCE["fp16"])
