"""The shared library as a file, and its trace."""

import re
import subprocess
from pathlib import Path

import numpy as np

import onnxfuse
from onnxfuse.runtime import native
from tests.native.harness import Case, build_model, open_session

SOURCES = Path(__file__).parents[2] / "custom_ops"


def inspect_with(*command):
    return subprocess.check_output([*command, onnxfuse.get_library_path()], text=True)


def test_only_the_entry_points_are_exported():
    exported = {
        line.split()[0] for line in inspect_with("nm", "-DP", "--defined-only").splitlines()
    }
    text = "".join(path.read_text() for path in SOURCES.glob("api/*.cpp"))
    entry_points = {"RegisterCustomOps", *re.findall(r"ONNXFUSE_EXPORT .*?(\w+)\(", text)}
    assert {"RegisterCustomOps", "OnnxfuseInfo"} <= exported <= entry_points


def test_it_needs_only_the_c_and_cpp_runtimes():
    needed = re.findall(r"NEEDED.*\[(?:lib)?(.+?)\.so", inspect_with("readelf", "--dynamic"))
    system = {"c", "m", "dl", "rt", "pthread", "gcc_s", "stdc++"}
    assert {name for name in needed if not name.startswith("ld-")} - system == set()
    assert "c" in needed


def test_it_has_the_version_of_the_package():
    assert native.info().version == onnxfuse.__version__


def test_the_trace_holds_the_runs_inside_it_with_their_names_and_work():
    x, w = np.ones((2, 5, 4, 6), np.float16), np.ones((8, 3, 3, 6), np.float16)
    model, feeds = build_model([Case("FusedConv", [x, w])])
    model.graph.node[0].name = name = 'a "b"\\\n\x1b[0m é 畳 🙂'
    session = open_session(model)
    session.run(None, feeds)
    with native.trace() as launches:
        (y,) = session.run(None, feeds)
    (launch,) = launches
    assert (launch.node, launch.provider, launch.kernel) == (name, "cpu", "cpu_conv")
    assert launch.flops == 2 * y.size * w[0].size
    assert launch.bytes == x.nbytes + w.nbytes + y.nbytes
