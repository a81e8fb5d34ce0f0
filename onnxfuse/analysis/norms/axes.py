"""Which axis of a tensor holds the channels of the convs around it, before any layout changes."""

from onnxfuse.analysis.convs import FUSED_OP, ConvForm, match_conv
from onnxfuse.analysis.op_kinds import ELEMENTWISE
from onnxfuse.ir.graph import Constant, Graph, Node, Tensor

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_KEEP_AXES = ELEMENTWISE | frozenset(
    """AveragePool BatchNormalization Concat DepthToSpace Expand GlobalAveragePool GlobalMaxPool
    GroupNormalization InstanceNormalization LayerNormalization MaxPool Pad ReduceMax ReduceMean
    Resize Slice Softmax SpaceToDepth Split Tile Upsample""".split()  # noqa: SIM905
)


def channel_axes(graph: Graph) -> dict[Tensor, int]:
    """The axis for each tensor that a fusable conv makes or reads, or that leads to or from one.

    It is a hint about what pays, and no rewrite's correctness depends on it.
    """
    axes: dict[Tensor, int] = {}
    for node in graph.nodes:
        if node.kind in FUSED_OP and isinstance(match_conv(node), ConvForm):
            axes[node.inputs[0]] = axes[node.outputs[0]] = 1
    for forwards in (True, False) if axes else ():
        for node in graph.nodes if forwards else reversed(graph.nodes):
            data = node.inputs if node.kind in (*ELEMENTWISE, "Concat") else node.inputs[:1]
            sources, targets = (data, node.outputs) if forwards else (node.outputs, data)
            for source in [tensor for tensor in sources if tensor in axes][:2]:
                for target in targets:
                    axis = _carried(node, source, target, axes[source], forwards)
                    if axis is not None:
                        axes.setdefault(target, axis)
    return axes


def _carried(node: Node, source: Tensor, target: Tensor, axis: int, forwards: bool) -> int | None:
    old, new = source.shape, target.shape
    if not old or not new or isinstance(target, Constant):
        return None
    is_last = axis == len(old) - 1
    if node.kind in RESHAPES:
        if axis == 1 and old[:2] == new[:2]:
            return 1
        return len(new) - 1 if is_last and old[-1] == new[-1] else None
    if len(old) != len(new):
        return None
    if node.kind == "Transpose":
        perm = list(node.attrs.get("perm") or reversed(range(len(old))))
        if sorted(perm) != list(range(len(old))):
            return None
        return perm.index(axis) if forwards else int(perm[axis])
    return axis if node.kind in _KEEP_AXES or (node.kind == "MatMul" and is_last) else None
