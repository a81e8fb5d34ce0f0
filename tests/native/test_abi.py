"""custom_ops/ort/abi.hpp against ONNX Runtime's own header.

Set ONNXFUSE_ORT_INCLUDE to a folder that holds onnxruntime_c_api.h, at any depth.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ABI = HERE.parents[1] / "custom_ops" / "ort" / "abi.hpp"


@pytest.fixture
def check(tmp_path):
    """`check(text)` compiles the assertions against that abi.hpp, and returns the errors."""
    if "ONNXFUSE_ORT_INCLUDE" not in os.environ:
        pytest.skip("set ONNXFUSE_ORT_INCLUDE to the folder of ONNX Runtime's headers")
    (header,) = Path(os.environ["ONNXFUSE_ORT_INCLUDE"]).rglob("onnxruntime_c_api.h")

    def compile_against(text):
        entries = re.findall(r"constexpr Entry<.*> (\w+);", text)
        (custom_op,) = re.findall(r"struct CustomOp \{(.*?)\};", text, re.DOTALL)
        fields = re.findall(r"\(\*(\w+)\)", custom_op)
        assert len(entries) == text.count("constexpr Entry<") > 0
        assert len(fields) == custom_op.count(";") - 1  # all but the version
        lines = [f"CHECK_ENTRY({name})" for name in entries]
        lines += [f"CHECK_FIELD(CustomOp, {name})" for name in fields]
        (tmp_path / "abi.hpp").write_text(text)
        (tmp_path / "declarations.inc").write_text("\n".join(lines))
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only"]
        command += ["-I", tmp_path, "-I", header.parent, "-I", header.parents[2]]
        command += [HERE / "abi_check.cpp"]
        result = subprocess.run(command, capture_output=True, text=True)
        return result.stderr if result.returncode else ""

    return compile_against


def test_every_declaration_matches_the_official_header(check):
    assert check(ABI.read_text()) == ""


def test_planted_faults_are_caught(check):
    text = ABI.read_text()
    faults = {
        "slot of GetErrorMessage": ("Entry<2,", "Entry<3,"),
        "signature of MemoryInfoGetId": ("OrtMemoryInfo*, int*)", "OrtMemoryInfo*, int64_t*)"),
        "offset of CreateKernel": ("uint32_t version;", "uint32_t version, more[3];"),
        "kBFloat16": ("kBFloat16 = 16", "kBFloat16 = 15"),
    }
    for right, wrong in faults.values():
        text = text.replace(right, wrong)
    errors = check(text)
    assert [name for name in faults if name not in errors] == []
