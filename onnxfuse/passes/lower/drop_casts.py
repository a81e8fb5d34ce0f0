"""Drop the Casts that a mixed-precision model puts around an op to run it in float32."""

from onnxfuse.ir.graph import BFLOAT16, FLOAT, FLOAT16, Graph
from onnxfuse.ops import schema

# These compute in float32 at any type, and round once. Before fusion, X is their only data.
_WIDE_INSIDE = (schema.POINTWISE, schema.POOL, schema.GLOBAL_POOL, schema.SPATIAL_RESIZE)


def drop_casts(graph: Graph) -> None:
    for node in graph.nodes:
        if node.kind not in _WIDE_INSIDE or node.keep_fp32 or node.inputs[0].dtype != FLOAT:
            continue
        widening, narrowing = node.inputs[0].producer, node.outputs[0].sole_reader
        if widening is None or narrowing is None or {widening.kind, narrowing.kind} != {"Cast"}:
            continue
        x, y = widening.inputs[0], narrowing.outputs[0]
        if x.dtype == y.dtype and x.dtype in (FLOAT16, BFLOAT16) and not narrowing.keep_fp32:
            graph.remove(narrowing)
            node.inputs[0], node.outputs[0] = x, y
    graph.tidy()
