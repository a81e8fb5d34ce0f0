"""ONNXFUSE_ARCHITECTURES, as the build reads it and as the library holds a GPU to it."""

import os
import re
import shutil
import subprocess

import pytest

from onnxfuse.runtime import native
from tests.native.test_library import SOURCES


@pytest.fixture
def parse(tmp_path):
    """`parse(variable, option)` gives what CMake prints of its reading."""
    if not shutil.which("cmake"):
        pytest.skip("cmake is not installed")
    script = tmp_path / "parse.cmake"
    script.write_text(
        f"""cmake_minimum_required(VERSION 3.25)
        include("{SOURCES / "architectures.cmake"}")
        parse_architectures(code ptx)
        message("${{code}}|${{ptx}}")"""
    )

    def run(variable, option=""):
        command = ["cmake", f"-DONNXFUSE_ARCHITECTURES={option}", "-P", script]
        environment = os.environ | {"ONNXFUSE_ARCHITECTURES": variable}
        printed = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
        return " ".join(printed.split())

    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "80;90|80"),
        ("all", "80;90|80"),
        ("90", "90|"),
        ("sm_86", "86|"),
        ("9.0;8.6", "86;90|"),
        ("SM120, sm_90a 12.0", "90;120|"),
    ],
)
def test_each_spelling_is_read(parse, text, expected):
    assert parse(text) == parse("89", option=text or "all") == expected


@pytest.mark.parametrize(
    ("text", "message"), [("hopper", "holds 'hopper'. Give"), ("90;7.5", "holds '7.5', but")]
)
def test_a_bad_entry_is_named(parse, text, message):
    assert message in parse(text)


def test_the_library_names_its_architectures():
    names = native.info().architectures
    assert names and all(re.fullmatch(r"(sm|compute)_\d+", name) for name in names)
    assert ("sm_90" in names) == any("wgmma" in entry.needs for entry in native.declarations())


def test_a_gpu_that_the_build_does_not_hold_is_told_the_remedy(tmp_path):
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        pytest.skip("there is no C++ compiler")
    # The check needs only one of CUDA's names.
    (tmp_path / "cuda_runtime_api.h").write_text("using cudaError_t = int;")
    (tmp_path / "main.cpp").write_text(
        """#include <cstdio>
        #include "core/error.cpp"
        #include "core/family.cpp"
        int main() {
          for (int capability : {75, 80, 86, 89, 90, 120}) try {
            onnxfuse::require_code_for({0, "GPU", capability});
            std::puts("runs");
          } catch (const onnxfuse::DeviceError& error) {
            std::puts(error.what());
          }
        }"""
    )
    options = [
        "-std=c++20",
        "-DONNXFUSE_MACHINE_CODE=86,90",
        "-DONNXFUSE_PTX=",
        "-I.",
        "-I",
        SOURCES,
    ]
    subprocess.run([compiler, *options, "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
    turing, a100, *held, blackwell = subprocess.check_output(
        tmp_path / "main", text=True
    ).splitlines()
    assert held == ["runs"] * 3
    assert "need 8.0 (Ampere) or later" in turing
    assert "8.0, but this build of onnxfuse holds kernels for sm_86, sm_90 only" in a100
    assert "ONNXFUSE_ARCHITECTURES=120," in blackwell
