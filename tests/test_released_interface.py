"""Programs and scripts written against the release still work. If one fails here, fix the code."""

import importlib
import json
from pathlib import Path

import pytest

from tests.compatibility.interface import describe
from tests.support.sources import RELEASED_PATHS

RELEASED = json.loads((Path(__file__).parent / "compatibility/interface.json").read_text())


def split(parameters):
    """Those that can be given by position, and the others."""
    end = parameters.index("*") if "*" in parameters else len(parameters)
    return parameters[:end], parameters[end + 1 :]


def accepts_the_same_calls(old, new):
    (old_positional, old_named), (positional, named) = split(old), split(new)
    added = positional[len(old_positional) :] + named
    return (
        len(positional) >= len(old_positional)
        and all(a in (b, b.split("=")[0]) for a, b in zip(old_positional, positional, strict=False))
        and set(old_named) <= set(added)
        and all("=" in entry or entry[0] == "*" or entry in old_named for entry in added)
    )


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=0 * e=0 c=2", True),
        ("a b=1 c=2", True),
        ("a * b=1 c=2", False),
        ("a d=0 b=1 * c=2", False),
        ("a b=2 * c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_what_counts_as_a_break(new, accepted):
    assert accepts_the_same_calls(["a", "b=1", "*", "c=2"], new.split()) == accepted


def test_every_name_result_and_flag_exists():
    assert sorted(set(RELEASED["names"]) - set(describe()["names"])) == []


def test_every_call_is_accepted():
    today = describe()["signatures"]
    broken = {
        name: (parameters, today.get(name))
        for name, parameters in RELEASED["signatures"].items()
        if name not in today or not accepts_the_same_calls(parameters, today[name])
    }
    assert broken == {}


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("onnxfuse.schema", "ACTIVATIONS"),
        ("onnxfuse.functions", "_SPELLED_ACTIVATIONS"),
        ("onnxfuse.passes.layout_rules", "RULES"),
        ("onnxfuse.passes.layout_rules", "ELEMENTWISE"),
        ("onnxfuse.passes.precision", "convert"),
        ("onnxfuse.passes.activations", "_SPELLINGS"),
    ],
)
def test_a_released_path_leads_to_the_module_itself(path, name):
    """Not to a copy of its names: an entry added to one of its tables must take effect."""
    module = importlib.import_module(path)
    assert module is importlib.import_module(RELEASED_PATHS[path])
    package, _, leaf = path.rpartition(".")
    assert getattr(importlib.import_module(package), leaf) is module
    assert hasattr(module, name)
