"""A model's chains as the nodes that they hold, for the tests of what those are."""

import onnx
from onnx import helper

from onnxfuse.files.protos import all_graphs
from onnxfuse.ops import links, schema


def attributes(node):
    values = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def link_nodes(node):
    """The node itself, unless it is a chain."""
    if node.op_type != schema.CONV_CHAIN:
        return [node]
    found, x, gate, outputs = [], node.input[0], "", dict(enumerate(node.output))
    for link in links.links_of(node.input, attributes(node), ""):
        inputs = [x, *link.inputs[1:]]
        if gate:
            inputs[schema.Input.INPUT_GATE] = gate
        while not inputs[-1]:
            inputs.pop()
        name = f"{node.name}/{len(found) + 1}" if found else node.name
        x = outputs.get(link.slot) or f"{name}/result"
        attrs = {**link.attrs, "revision": schema.revision_needed(link.op, link.attrs, len(inputs))}
        named = dict(zip(schema.SPECS[link.op].inputs, inputs, strict=False))
        gate = f"{name}/gate" if named.get("squeeze_W") else ""
        results = [x, gate] if gate else [x]
        found.append(
            helper.make_node(link.op, inputs, results, name, domain=schema.DOMAIN, **attrs)
        )
    return found


def unchained(model):
    """A copy that needs the library, since the new nodes have no bodies."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for graph in all_graphs(model)[::-1]:
        listed = [link.SerializeToString() for node in graph.node for link in link_nodes(node)]
        graph.ClearField("node")
        graph.node.extend(map(onnx.NodeProto.FromString, listed))
    return model
