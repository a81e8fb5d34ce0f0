"""Where a ConvChain node keeps the inputs and attributes of its links."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import onnx

from onnxfuse.ops import schema

_INNER_KEY = "onnxfuse.inner_tensor"
_POSITIONS = {name: at for at, name in enumerate(schema.SPECS[schema.CONV_CHAIN].inputs)}

_Tensor = TypeVar("_Tensor")


@dataclass(frozen=True)
class Link(Generic[_Tensor]):
    """A link as a node of its own op, except that the chain's X stands for its X and its gate."""

    op: str
    inputs: list[_Tensor]
    attrs: dict[str, Any]
    #: The index of its prefix, and of its output.
    slot: int


def slots(count: int) -> list[int]:
    """Those of a chain's links, in the order in which they run."""
    return [*range(1, count), 0]


def positions(op: str, slot: int) -> dict[int, int]:
    """For each input of `op` after X that a link may have, its position in the chain's node."""
    names = (schema.LINK_PREFIXES[slot] + name for name in schema.SPECS[op].inputs)
    return {own: _POSITIONS[name] for own, name in enumerate(names) if own and name in _POSITIONS}


def links_of(
    inputs: Sequence[_Tensor], attrs: Mapping[str, Any], absent: _Tensor
) -> list[Link[_Tensor]]:
    """The links of the chain that has these inputs and attributes."""
    found: list[Link[_Tensor]] = []
    is_gated = len(inputs) > _POSITIONS["conv1_squeeze_W"]
    for slot in slots(sum(f"{prefix}op" in attrs for prefix in schema.LINK_PREFIXES)):
        prefix = schema.LINK_PREFIXES[slot]
        op = attrs[f"{prefix}op"]
        given = {own: inputs[at] for own, at in positions(op, slot).items() if at < len(inputs)}
        if is_gated and len(found) == 1:
            given[schema.Input.INPUT_GATE] = inputs[0]
        own_inputs = [inputs[0], *(given.get(own, absent) for own in range(1, max(given) + 1))]
        names = (name for name in schema.ATTRIBUTES[op] if prefix + name in attrs)
        found.append(Link(op, own_inputs, {name: attrs[prefix + name] for name in names}, slot))
    return found


def runs_bytes(node: onnx.NodeProto) -> bool:
    """Whether the node is a QuantizedConv, or a chain of them."""
    ops = (node.op_type.encode(), *(entry.s for entry in node.attribute if entry.name == "op"))
    return node.domain == schema.DOMAIN and schema.QUANTIZED_CONV.encode() in ops


def record_inner_tensors(node: onnx.NodeProto, names: Iterable[str]) -> None:
    for number, name in enumerate(names, 1):
        node.metadata_props.add(key=f"{_INNER_KEY}{number}", value=name)


def inner_tensors(node: onnx.NodeProto) -> list[str]:
    """The original's tensors that the node rounds to its type, but has no output for."""
    return [entry.value for entry in node.metadata_props if entry.key.startswith(_INNER_KEY)]
