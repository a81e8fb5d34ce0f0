"""Runs the commands and the Python examples of a Markdown page, as a reader would."""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from onnxfuse import cli

ROOT = Path(__file__).parents[2]
USER_PAGES = ("README.md", "docs/cli.md", "docs/python-api.md", "docs/parity.md", "docs/int8.md")

_BLOCK = re.compile(r"^(<!-- needs a GPU -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# These made the environment that the tests run in.
_SET_UP = ("python3 -m venv ", ". .venv/bin/activate", "pip install ", "python -m pytest")


@dataclass(frozen=True)
class Block:
    needs_gpu: bool
    language: str
    text: str


def blocks(page):
    found = _BLOCK.findall((ROOT / page).read_text())
    return [Block(bool(marker), language, text) for marker, language, text in found]


def examples(page, *, gpu):
    return [b for b in blocks(page) if b.language in ("sh", "python") and b.needs_gpu == gpu]


def run_examples(chosen, folder, monkeypatch):
    """Runs blocks in order, in a folder that holds the sample models."""
    assert chosen
    ignored = shutil.ignore_patterns("*.fused.onnx")
    shutil.copytree(ROOT / "sample_models", folder / "sample_models", ignore=ignored)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    names = {}
    for block in chosen:
        if block.language == "python":
            exec(block.text, names)
            continue
        for command in re.split(r" && |\n", block.text.strip()):
            if not command.startswith(_SET_UP):
                _run_command(command, monkeypatch)


def _run_command(command, monkeypatch):
    arguments = shlex.split(command)
    assert arguments[0] == "onnxfuse", command
    monkeypatch.setattr("sys.argv", arguments)
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 0, command
