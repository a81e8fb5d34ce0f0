"""Move work that comes before a conv into it: a pre-activation, a gate, a Transpose or a Cast."""

from onnxfuse.analysis.chains import fits_input_gate
from onnxfuse.analysis.convs import regroups_input
from onnxfuse.analysis.features import features
from onnxfuse.analysis.prologues import prologue_of, take_prologue
from onnxfuse.analysis.views import channels_last
from onnxfuse.ir.graph import FLOAT, Graph, Node
from onnxfuse.ops import schema
from onnxfuse.ops.schema import Input


def fuse_inputs(graph: Graph) -> None:
    convs = [node for node in graph.nodes if node.kind in schema.CONV_OPS]
    for conv in convs:
        before = prologue_of(conv, {"W", "B", "Z", "residual"})
        if before is not None and _gate_fits(conv, before):
            take_prologue(graph, conv, before)
    for conv in convs:
        _read_channels_first(conv)
        _read_float32(conv)
        if _take_saturation(conv):
            _read_float32(conv)
    graph.tidy()


def _gate_fits(conv: Node, pointwise: Node) -> bool:
    gate = pointwise.input(Input.Z)
    if gate is None:
        return True
    shape, weight = pointwise.inputs[Input.X].shape, conv.inputs[Input.W].shape
    assert shape is not None
    assert weight is not None
    # With a larger kernel or a stride, the conv would multiply each element more than once.
    per_pixel = {*weight[1:-1], *conv.attrs["strides"], conv.attrs["group"]} == {1}
    is_gate = fits_input_gate(gate, pointwise.inputs[Input.X])
    is_gate &= pointwise.attrs["residual"] == "Mul" and shape[-1] == weight[-1]
    return per_pixel and is_gate


def _read_channels_first(conv: Node) -> None:
    x = conv.inputs[Input.X]
    transpose = x.producer
    if transpose is None or transpose.kind != "Transpose" or x.shape is None:
        return
    if tuple(transpose.attrs.get("perm", ())) != channels_last(len(x.shape)):
        return
    is_free = set(x.shape[1:-1]) == {1}
    # A stem regroups its input anyway, so it gains nothing from a shared copy.
    if not is_free and (regroups_input(conv) or x.sole_reader):
        conv.inputs[Input.X] = transpose.inputs[0]
        conv.attrs["input_layout"] = "channels_first"


def _take_saturation(conv: Node) -> bool:
    """A stem takes the Clip that is left of a quantized image's pair."""
    clip = conv.inputs[Input.X].producer
    if clip is None or clip.grid is None or not regroups_input(conv):
        return False
    if any(name.startswith("input_") for name in features(conv) - {"input_layout"}):
        return False
    conv.inputs[Input.X] = clip.inputs[0]
    conv.attrs |= {"input_activation": "Clip", "input_activation_params": list(clip.grid.bounds)}
    return True


def _read_float32(conv: Node) -> None:
    """A conv that regroups its input rounds it on the way."""
    cast = conv.inputs[Input.X].producer
    if cast is None or cast.kind != "Cast" or not regroups_input(conv):
        return
    source = cast.inputs[0]
    if source.dtype == FLOAT and source.shape == conv.inputs[Input.X].shape:
        conv.inputs[Input.X] = source
