"""Run the elementwise ops that follow a conv's pixel shuffle before it, where the epilogue is."""

from dataclasses import replace

import numpy as np

from onnxfuse.analysis.chains import Affine, Chain, match_chain
from onnxfuse.analysis.pixels.shuffles import PIXEL_SHUFFLE
from onnxfuse.ir.graph import Constant, Graph, Node, Tensor, Variable
from onnxfuse.ops import schema


def delay_shuffles(graph: Graph) -> None:
    for conv in graph.nodes:
        if conv.kind not in schema.CONV_OPS or conv.attrs["group"] != 1:
            continue
        own = match_chain(Chain(conv.outputs[0]), ())
        shuffle = own.output.sole_reader
        if shuffle is None or shuffle.kind != PIXEL_SHUFFLE or not shuffle.attrs["spreads"]:
            continue
        if own.residual is not None or own.after is not None:
            continue
        start = replace(own, output=shuffle.outputs[0], before=Affine(), nodes=())
        chain = match_chain(start, ())
        if chain.residual is not None:  # It is not shuffled, so the chain ends before it.
            chain = match_chain(start, chain.residual.nodes)
        if chain.nodes:
            _move_ahead(graph, shuffle, chain)
    graph.tidy()


def _move_ahead(graph: Graph, shuffle: Node, chain: Chain) -> None:
    x, offsets = shuffle.inputs[0], np.argsort(shuffle.attrs["order"])
    packed: dict[Tensor, Tensor] = {shuffle.outputs[0]: x}
    for node in chain.nodes:
        y = node.outputs[0]
        node.outputs[0] = packed[y] = graph.variable(f"{y.name}_packed", y.dtype, x.shape)
        packed[y].in_region = True
    for node in chain.nodes:
        for index, tensor in enumerate(node.inputs):
            if tensor in packed:
                node.inputs[index] = packed[tensor]
            elif isinstance(tensor, Constant) and tensor.array.size > 1:
                values = tensor.array.take(offsets % tensor.shape[-1], axis=-1)
                node.inputs[index] = graph.constant(f"{tensor.name}_packed", values, tensor.dtype)
    assert isinstance(chain.output, Variable)
    shuffle.inputs[0], shuffle.outputs[0] = packed[chain.output], chain.output
