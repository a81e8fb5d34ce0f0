"""Replace each call of a local function by the function's body.

ONNX's own inliner drops the default values of a function's attributes, which changes results, and
leaves out the domains that only a function imports.
"""

from collections.abc import Iterable, Mapping

import onnx

from onnxfuse.files.protos import all_nodes, copy_of, nested_nodes, standard_as_empty, subgraphs
from onnxfuse.files.validate import check_depth
from onnxfuse.ir.graph import Context

_Key = tuple[str, str, str]


def inline_functions(model: onnx.ModelProto, context: Context) -> None:
    """Edit the model in place. `context` must hold its opsets, and have its names reserved."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    inliner = _Inliner(model, context, functions)
    inliner.inline(model.graph, depth=0)
    needed = list(all_nodes(model, functions=False))
    kept: dict[_Key, onnx.FunctionProto] = {}
    for node in needed:  # The list grows as it is read.
        if (key := _callee(node)) in functions and key not in kept:
            kept[key] = copy_of(functions[key])
            needed += nested_nodes(kept[key].node)
            context.report.notes.append(f"local function {node.op_type!r} needs another opset")
    del model.functions[:]
    model.functions.extend(kept.values())


def _callee(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _definition(op: str, version: int) -> int | None:
    return onnx.defs.get_schema(op, version).since_version if onnx.defs.has(op, version) else None


class _Inliner:
    def __init__(
        self, model: onnx.ModelProto, context: Context, functions: Mapping[_Key, onnx.FunctionProto]
    ) -> None:
        self.model, self.context, self.functions = model, context, functions

    def inline(self, graph: onnx.GraphProto, depth: int) -> None:
        check_depth(depth)
        pending, done = list(reversed(graph.node)), []
        while pending:
            node = pending.pop()
            function = self.functions.get(_callee(node))
            if function is not None and self._adopt_opsets(function):
                pending += reversed(self._expand(node, function))
            else:
                for subgraph in subgraphs(node):
                    self.inline(subgraph, depth + 1)
                done.append(node)
        graph.ClearField("node")
        for node in done:
            graph.node.add().CopyFrom(node)

    def _adopt_opsets(self, function: onnx.FunctionProto) -> bool:
        """Import the function's domains, unless its ops mean something else in the model's."""
        opsets = self.context.opsets
        own = {standard_as_empty(opset.domain): opset.version for opset in function.opset_import}
        for node in nested_nodes(function.node):
            domain = standard_as_empty(node.domain)
            versions = {given[domain] for given in (own, opsets) if domain in given}
            meanings = versions if domain else {_definition(node.op_type, v) for v in versions}
            if len(meanings) > 1 and _callee(node) not in self.functions:
                return False
        for domain, version in own.items():
            if domain not in opsets:
                opsets[domain] = version
                self.model.opset_import.add(domain=domain, version=version)
        return True

    def _expand(self, call: onnx.NodeProto, function: onnx.FunctionProto) -> list[onnx.NodeProto]:
        attributes = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
        names = dict.fromkeys(function.input, "")
        names |= zip(function.input, call.input, strict=False)
        aliases = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and formal in names:
                aliases.append(onnx.helper.make_node("Identity", [names[formal]], [actual]))
            elif actual:
                names[formal] = actual
        nodes = [copy_of(node) for node in function.node]
        self._bind(nodes, names, attributes, call.name or function.name)
        return nodes + aliases

    def _bind(
        self,
        nodes: Iterable[onnx.NodeProto],
        names: dict[str, str],
        attributes: Mapping[str, onnx.AttributeProto],
        scope: str,
    ) -> None:
        """Give a copied body the caller's tensors and attributes, and fresh names for its own."""
        fresh = self.context.tensor_names.fresh
        names[""] = ""
        for name in (name for node in nodes for name in node.output if name not in names):
            names[name] = fresh(f"{scope}/{name}")
        for node in nodes:
            node.name = self.context.node_names.fresh(f"{scope}/{node.name or node.op_type}")
            node.input[:] = [names[name] for name in node.input]
            node.output[:] = [names[name] for name in node.output]
            for graph in subgraphs(node):
                sparse = (tensor.values for tensor in graph.sparse_initializer)
                given = [*graph.input, *graph.initializer, *sparse]
                own = [*(v.name for v in given), *(name for n in graph.node for name in n.output)]
                inner = names | {name: fresh(f"{scope}/{name}") for name in own}
                self._bind(graph.node, inner, attributes, scope)
                for value in (*given, *graph.output, *graph.value_info):
                    value.name = inner.get(value.name, value.name)
            for index, attribute in reversed(list(enumerate(node.attribute))):
                name, source = attribute.name, attribute.ref_attr_name
                if source in attributes:
                    attribute.CopyFrom(attributes[source])
                    attribute.name = name
                elif source:
                    del node.attribute[index]
