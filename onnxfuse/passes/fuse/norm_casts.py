"""Drop the Casts with which a mixed-precision model runs a norm and its activation in float32.

Our ops compute in float32 at any type. This follows fusion, which makes the activation part of
the norm's node.
"""

from onnxfuse.analysis.features import NORM_DATA
from onnxfuse.ir.graph import BFLOAT16, FLOAT, FLOAT16, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input


def drop_norm_casts(graph: Graph) -> None:
    for node in graph.nodes:
        if node.keep_fp32:
            continue
        if node.kind == schema.NORM_STATISTICS:
            _read_narrow(node, NORM_DATA)
        elif node.kind == schema.POINTWISE and node.input(Input.INPUT_NORM) is not None:
            _write_narrow(graph, node)
    graph.tidy()


def _before_widening(tensor: Tensor) -> Tensor | None:
    cast = tensor.producer
    if cast is None or cast.kind != "Cast" or cast.keep_fp32 or tensor.dtype != FLOAT:
        return None
    return cast.inputs[0] if cast.inputs[0].dtype in (FLOAT16, BFLOAT16) else None


def _read_narrow(node: Node, positions: tuple[int, ...], dtype: int = 0) -> bool:
    """Read all these inputs from before their Casts, if they had one type there."""
    given = {i: tensor for i in positions if (tensor := node.input(i)) is not None}
    sources = {i: source for i, t in given.items() if (source := _before_widening(t)) is not None}
    types = {source.dtype for source in sources.values()} | ({dtype} - {0})
    if len(sources) < len(given) or len(types) != 1:
        return False
    for index, source in sources.items():
        node.inputs[index] = source
    return True


def _write_narrow(graph: Graph, node: Node) -> None:
    y = node.outputs[0]
    casts = list(y.readers)
    if y.is_output or any(cast.kind != "Cast" or cast.keep_fp32 for cast in casts):
        return
    results: list[Variable] = [cast.outputs[0] for cast in casts]
    if len({result.dtype for result in results}) != 1 or any(r.is_output for r in results[1:]):
        return
    if _read_narrow(node, (Input.X, Input.Z), results[0].dtype):
        for cast in casts:
            graph.remove(cast)
        node.outputs[0], results[0].in_region = results[0], True
        for result in results[1:]:
            graph.redirect(result, results[0])
