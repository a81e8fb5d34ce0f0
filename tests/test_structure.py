"""Imports and includes run one way, and each folder is small enough to take in at a glance."""

import graphlib
from collections import Counter

import pytest

from tests.support import sources
from tests.support.sources import NATIVE, RELEASED_PATHS, ROOT

# From the bottom up. A layer may import itself and the layers before it.
PYTHON_LAYERS = [
    *("errors", "report", "files", "ops", "ir", "analysis", "passes", "pipeline"),
    *("runtime", "harness", "calibration", "parity", "adoption", "measure", "cli", "__main__"),
]
# A folder may include its own headers, and those of a lower rank.
NATIVE_RANKS = {"core": 0, "ops": 1, "cpu": 2, "plan": 2, "kernels": 3}
NATIVE_RANKS |= dict.fromkeys(("ort", "api", "host"), 4)
MAX_FILES_IN_A_FOLDER = 22


@pytest.fixture(scope="module")
def imports():
    """Pairs of our modules, in parts, without the package's own name."""
    return [
        (module.split(".")[1:], name.split(".")[1:])
        for module, names in sources.python_imports().items()
        for name in sorted(names)
        if "." in module and module not in RELEASED_PATHS and name.startswith("onnxfuse.")
    ]


@pytest.fixture(scope="module")
def includes():
    found = sources.native_includes()
    return [(path, header) for path in found for header in sorted(found[path])]


def top(path):
    return path.split("/")[0]


def test_every_module_has_a_layer():
    modules = sources.python_imports().keys() - RELEASED_PATHS.keys() - {"onnxfuse"}
    assert {module.split(".")[1] for module in modules} == set(PYTHON_LAYERS)


def test_imports_run_downwards(imports):
    rank = PYTHON_LAYERS.index
    assert (["cli", "commands"], ["parity"]) in [(a, b[:1]) for a, b in imports]
    assert [(a, b) for a, b in imports if rank(b[0]) > rank(a[0])] == []


def test_a_server_needs_none_of_the_optimizer(imports):
    assert {b[0] for a, b in imports if a[0] == "runtime"} == {"runtime", "errors"}


def test_no_phase_imports_another(imports):
    phases = {path.parent.name for path in ROOT.glob("onnxfuse/passes/*/__init__.py")}
    assert len(phases) > 1
    inside = [(a, b) for a, b in imports if a[0] == b[0] == "passes" and phases & set(b[1:2])]
    assert [(a, b) for a, b in inside if a[:2] != b[:2]] == []


def test_nothing_imports_a_module_by_its_old_path():
    found = sources.python_imports()
    assert [module for module, names in found.items() if names & RELEASED_PATHS.keys()] == []


def test_every_native_source_has_a_rank():
    assert set(map(top, sources.native_includes())) == NATIVE_RANKS.keys()


def test_includes_run_downwards(includes):
    ours = [(a, b) for a, b in includes if (NATIVE / b).is_file() and top(a) != top(b)]
    assert ("kernels", "core") in {(top(a), top(b)) for a, b in ours}
    assert [(a, b) for a, b in ours if NATIVE_RANKS[top(b)] >= NATIVE_RANKS[top(a)]] == []


def test_no_headers_include_each_other():
    graphlib.TopologicalSorter(sources.native_includes()).prepare()


def test_only_the_adapters_see_the_runtime(includes):
    users = {top(a) for a, b in includes if top(b) == "ort" or "onnxruntime" in b}
    assert users == {"ort"}


@pytest.mark.parametrize("folder", ["onnxfuse", "custom_ops", "benchmarks"])
def test_no_folder_is_crowded(folder):
    counts = Counter(path.parent for path in sources.source_files(ROOT / folder))
    assert counts
    assert {path: n for path, n in counts.items() if n > MAX_FILES_IN_A_FOLDER} == {}
