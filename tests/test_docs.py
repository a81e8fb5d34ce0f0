"""The README and the user's pages say what the product does."""

import inspect
import os
import re
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import typer

import onnxfuse
from onnxfuse.cli.commands import app
from tests.support.pages import ROOT, USER_PAGES, blocks, examples, run_examples


@pytest.mark.filterwarnings("ignore:onnxfuse is running on the CPU")
@pytest.mark.parametrize("page", USER_PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    run_examples(examples(page, gpu=False), tmp_path, monkeypatch)


def test_the_readme_installs_extras_that_exist():
    [extras] = re.findall(r'pip install "\.\[(.*?)\]"', blocks("README.md")[0].text)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {"test"} <= set(extras.split(",")) <= project["optional-dependencies"].keys()


def test_every_option_and_argument_is_documented():
    page = (ROOT / "docs/cli.md").read_text()
    for command in typer.main.get_command(app).commands.values():
        options = [name for entry in command.params for name in entry.opts if name[0] == "-"]
        assert [name for name in options if not re.search(f"`{name}[ `]", page)] == []
    rows = (ROOT / "docs/python-api.md").read_text().splitlines()
    for name in ("optimize", "verify", "bench", "tune"):
        [row] = [row for row in rows if row.startswith(f"| `{name}(")]
        parameters = inspect.signature(getattr(onnxfuse, name)).parameters.values()
        keywords = [entry.name for entry in parameters if entry.kind == entry.KEYWORD_ONLY]
        assert re.findall(r"`(\w+)`", row.split("|")[2]) == keywords


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_cpp_host_gives_the_originals_answer(sample, tmp_path, device):
    if "ONNXFUSE_ORT_INCLUDE" not in os.environ:
        pytest.skip("set ONNXFUSE_ORT_INCLUDE to a folder that holds ONNX Runtime's headers")
    header = next(Path(os.environ["ONNXFUSE_ORT_INCLUDE"]).rglob("onnxruntime_cxx_api.h"))
    runtime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    [source] = [block.text for block in blocks("docs/deployment.md") if block.language == "cpp"]
    (tmp_path / "host.cpp").write_text(source)
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    for provider in runtime.parent.glob("libonnxruntime_providers_*.so"):
        (tmp_path / provider.name).symlink_to(provider)
    onnxfuse.optimize(sample("resnet"), precision="fp32", function_bodies=False).save(
        tmp_path / "model.onnx"
    )
    flags = ["-std=c++17", f"-I{header.parent}", "-Wl,-rpath,$ORIGIN", "-o", "host"]
    subprocess.run(["c++", "host.cpp", runtime, *flags], cwd=tmp_path, check=True)

    command = ["./host", "model.onnx", onnxfuse.get_library_path(), *["cpu"] * (device == "cpu")]
    # The host finds CUDA's libraries where this process did.
    loaded = re.findall(r"(/\S*)/lib(?:cu|nv)\S*", Path("/proc/self/maps").read_text())
    folders = [*dict.fromkeys(loaded), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    variables = os.environ | {"LD_LIBRARY_PATH": ":".join(folders)}
    done = subprocess.run(command, cwd=tmp_path, env=variables, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert ("running its CPU kernels" in done.stderr) == (device == "cpu")
    original = onnxfuse.InferenceSession(sample("resnet"), providers=["CPUExecutionProvider"])
    [[logits]] = original.run(None, {"image": np.full((1, 3, 64, 64), 0.5, np.float32)})
    np.testing.assert_allclose(np.array(done.stdout.split(), float), logits, atol=1e-5)
