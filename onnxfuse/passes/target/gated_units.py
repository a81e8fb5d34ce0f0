"""Compute a gated unit such as WaveNet's `tanh(a) * sigmoid(b)` in one Pointwise node."""

from onnxfuse.analysis.features import features
from onnxfuse.ir.graph import Graph
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input
from onnxfuse.passes.conditions import types_are_final
from onnxfuse.passes.phase import needs

_ACTIVATION = ("activation", "activation_params")


@needs(types_are_final)
def fuse_gated_units(graph: Graph) -> None:
    for node in graph.nodes:
        z = node.input(Input.Z) if node.kind == schema.POINTWISE else None
        gate = z.producer if z is not None and z.sole_reader else None
        if gate is None or gate.kind != schema.POINTWISE or "activation" not in gate.attrs:
            continue
        if features(gate) <= {"X", *_ACTIVATION}:
            node.inputs[Input.Z] = gate.inputs[Input.X]
            node.attrs |= {f"residual_{k}": v for k, v in gate.attrs.items() if k in _ACTIVATION}
            graph.remove(gate)
            graph.context.report.blocks["gated unit in one pass"] += 1
    graph.tidy()
