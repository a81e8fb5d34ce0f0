"""Carry `keep_fp32` from a node to the nodes that it stands for."""

import fnmatch
import glob
from collections.abc import Sequence

import onnx

from onnxfuse.files.protos import all_nodes
from onnxfuse.ir.graph import Graph

# Ops that the passes may drop or rebuild. Their result is float32 only if their input is.
_REARRANGEMENTS = (
    *("Identity", "Dropout", "Transpose", "DepthToSpace"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze"),
)


def with_function_bodies(model: onnx.ModelProto, patterns: Sequence[str]) -> tuple[str, ...]:
    """The patterns for a model whose functions are inlined, as nodes named `CALL/NODE`."""
    functions = {(f.domain, f.name, f.overload) for f in model.functions if f.node}
    if not functions or not patterns:
        return tuple(patterns)
    result: list[str] = []
    for pattern in patterns:
        bodies, outlives_calls = [], False
        for node in all_nodes(model, functions=False):
            by_name, by_output = _matches(pattern, [node.name]), _matches(pattern, node.output)
            is_call = (node.domain, node.op_type, node.overload) in functions
            if is_call and (by_name or by_output):
                scope = glob.escape(node.name or node.op_type)
                bodies.append(f"{scope}/*")
            outlives_calls |= by_output or (by_name and not is_call)
        result += [*bodies, *[pattern] * (outlives_calls or not bodies)]
    return tuple(dict.fromkeys(result))


def spread_keeping(graph: Graph) -> None:
    """A kept If, Loop or Scan keeps all that is in it, and a kept rearrangement its source."""
    for outer in reversed(list(graph.walk())):
        for node in (node for node in reversed(outer.nodes) if node.keep_fp32):
            implied = [kept for inner in node.graphs for kept in inner.nodes]
            if node.kind in _REARRANGEMENTS and node.inputs and node.inputs[0].producer:
                implied.append(node.inputs[0].producer)
            for kept in implied:
                kept.keep_fp32 = True


def _matches(pattern: str, names: Sequence[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names if name)
