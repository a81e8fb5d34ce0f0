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
        ("", "75;80;90;100;120|75;80"),
        ("all", "75;80;90;100;120|75;80"),
        ("90", "90|"),
        ("sm_86", "86|"),
        ("7.5", "75|"),
        ("90,75", "75;90|75"),
        ("9.0;8.6", "86;90|"),
        ("SM120, sm_90a 12.0", "90;120|"),
    ],
)
def test_each_spelling_is_read(parse, text, expected):
    assert parse(text) == parse("89", option=text or "all") == expected


@pytest.mark.parametrize(
    ("text", "message"), [("hopper", "holds 'hopper'. Give"), ("90;7.0", "holds '7.0', but")]
)
def test_a_bad_entry_is_named(parse, text, message):
    assert message in parse(text)


def test_the_library_names_its_architectures():
    names = native.info().architectures
    assert names and all(re.fullmatch(r"(sm|compute)_\d+", name) for name in names)
    assert ("sm_90" in names) == any("wgmma" in entry.needs for entry in native.declarations())


def verdicts(folder, machine_code, ptx):
    """What a build of these says to each GPU, by capability."""
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        pytest.skip("there is no C++ compiler")
    # The check needs only one of CUDA's names.
    (folder / "cuda_runtime_api.h").write_text("using cudaError_t = int;")
    (folder / "main.cpp").write_text(
        """#include <cstdio>
        #include "core/error.cpp"
        #include "core/family.cpp"
        using namespace onnxfuse;
        int main() {
          for (int capability : {70, 75, 80, 86, 89, 90, 103, 110, 120}) try {
            const Device device{0, "GPU", capability};
            std::printf("%d ", capability);
            require_code_for(device);
            std::puts(abilities_of(device).has(Ability::kDependentLaunch) ? "overlaps" : "runs");
          } catch (const DeviceError& error) {
            std::puts(error.what());
          }
        }"""
    )
    defined = [f"-DONNXFUSE_MACHINE_CODE={machine_code}", f"-DONNXFUSE_PTX={ptx}"]
    command = [compiler, "-std=c++20", *defined, "-I.", "-I", SOURCES, "main.cpp", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    lines = subprocess.check_output(folder / "main", text=True).splitlines()
    return {int(line.split()[0]): line.split(maxsplit=1)[1] for line in lines}


def test_a_gpu_that_the_build_does_not_hold_is_told_the_remedy(tmp_path):
    said = verdicts(tmp_path, "75,86,90", "75")
    assert [said[n] for n in (75, 86, 89, 90)] == ["runs", "runs", "runs", "overlaps"]
    assert "need 7.5 (Turing) or later" in said[70]
    assert "8.0, but this build of onnxfuse holds kernels for sm_75, sm_86, sm_90" in said[80]
    assert "ONNXFUSE_ARCHITECTURES=120," in said[120]


def test_launches_overlap_wherever_the_default_build_has_code_that_waits(tmp_path):
    said = verdicts(tmp_path, "75,80,90,100,120", "75,80")
    assert [n for n in said if said[n] == "overlaps"] == [90, 103, 120]
    assert [n for n in said if said[n] == "runs"] == [75, 80, 86, 89, 110]
