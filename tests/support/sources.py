"""The project's source files, and what each of them imports or includes."""

import ast
import importlib.util
import os
import re
from pathlib import Path

import onnxfuse

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "custom_ops"

# Modules that only keep a released import path alive, and the modules that they stand for.
RELEASED_PATHS = {
    "onnxfuse.schema": "onnxfuse.ops.schema",
    "onnxfuse.functions": "onnxfuse.ops.functions",
    "onnxfuse.passes.layout_rules": "onnxfuse.passes.layout.rules",
    "onnxfuse.passes.precision": "onnxfuse.passes.target.precision",
    "onnxfuse.passes.activations": "onnxfuse.analysis.activations",
}


def source_files(folder):
    return sorted(
        path for path in folder.rglob("*") if path.suffix in (".py", ".cpp", ".hpp", ".cu", ".cuh")
    )


def python_imports():
    """For each of our modules, the modules that it imports, in functions too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in source_files(ROOT / "onnxfuse")
    }
    modules = {name.removesuffix(".__init__") for name in paths}
    found = {}
    for name, path in paths.items():
        names = _imported_names(ast.parse(path.read_text()), package=name.rpartition(".")[0])
        found[name.removesuffix(".__init__")] = {_home(each, modules) for each in names}
    return found


def _imported_names(tree, package):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "onnxfuse":
            yield f"onnxfuse.{node.attr}"


def _home(name, modules):
    """The module that defines a dotted name. The package loads its public names on first use."""
    package, _, leaf = name.rpartition(".")
    if package == "onnxfuse" and leaf in onnxfuse.__all__:
        return getattr(onnxfuse, leaf).__module__
    return name if name in modules else package or name


def native_includes():
    """For each C++ file, the headers that it includes. Ours are paths relative to custom_ops."""
    found = {}
    for path in (path for path in source_files(NATIVE) if path.suffix != ".py"):
        headers = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE)
        beside = {name: path.parent / name for name in headers}
        found[path.relative_to(NATIVE).as_posix()] = {
            os.path.relpath(near, NATIVE) if near.is_file() else name
            for name, near in beside.items()
        }
    return found
