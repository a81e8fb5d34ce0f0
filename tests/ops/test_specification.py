"""The specification, the library's table and docs/ops.md describe the same ops."""

import re
from pathlib import Path

import pytest

from onnxfuse.ops import schema
from onnxfuse.ops.schema import SPECS, Input
from onnxfuse.runtime import native

PAGE = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
SECTIONS = dict(re.findall(r"^##+ (.+)\n((?:(?!##).*\n)*)", PAGE, re.MULTILINE))
# The ops whose section describes them by their difference from FusedConv.
LIKE_FUSED_CONV = (*schema.EPILOGUE_OPS, schema.MOBILE_CONV)


def quoted(text):
    return re.findall(r"`(\w+)`", text)


def section(op):
    (text,) = (text for title, text in SECTIONS.items() if op in re.findall(r"\w+", title))
    return text


def table(text, heading):
    """The cells of each row of the table whose first column has this heading."""
    found = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [row.strip("|").split("|") for row in found[1].splitlines()] if found else []


RANGES = {name for row in table(SECTIONS["Channel ranges"], "Attribute") for name in quoted(row[0])}


def test_the_library_has_the_same_ops_and_revision():
    library = native.op_table()
    assert library.revision == schema.REVISION
    assert {op: (own.inputs, own.outputs, own.attributes) for op, own in library.ops.items()} == {
        op: (spec.inputs, spec.outputs, set(spec.attributes)) for op, spec in SPECS.items()
    }


def test_the_named_positions_are_those_of_the_specification():
    for op in schema.EPILOGUE_OPS:
        named = {name.upper(): i for i, name in enumerate(SPECS[op].inputs) if name}
        assert named == {name: Input[name] for name in named}
    for layer, position in schema.MOBILE_LAYERS.items():
        assert SPECS[schema.MOBILE_CONV].inputs[position] == f"{layer}_W"
    for op, spec in SPECS.items():
        assert spec.added.keys() <= {*spec.inputs, *spec.attributes}
        if "destination" in spec.inputs:
            assert spec.inputs[schema.destination_position(op)] == "destination"


@pytest.mark.parametrize("op", SPECS)
def test_the_page_names_every_input_and_attribute(op):
    text = section(op) + (section(schema.FUSED_CONV) if op in LIKE_FUSED_CONV else "")
    words = {*re.findall(r"\w+", text), *(RANGES if "#channel-ranges" in text else ())}
    if "_params" in words:
        words |= {f"{word}_params" for word in words}
    words |= {prefix + word for prefix in words & {*schema.LINK_PREFIXES} for word in words}
    assert {*SPECS[op].inputs, *SPECS[op].attributes} - {""} - words == set()


@pytest.mark.parametrize("op", [schema.FUSED_CONV, schema.MOBILE_CONV])
def test_the_page_numbers_the_inputs_alike(op):
    listed = {
        int(position): name
        for positions, names, *_ in table(section(op), "#")
        for position, name in zip(positions.split(","), quoted(names), strict=True)
    }
    assert listed == dict(enumerate(SPECS[op].inputs))


@pytest.mark.parametrize("op", SPECS)
def test_the_page_has_no_attribute_that_the_op_lacks(op):
    listed = {name for row in table(section(op), "Attribute") for name in quoted(row[0])}
    assert listed - set(SPECS[op].attributes) == set()


def test_the_page_gives_each_part_its_revision():
    """A row lists ops, or parts `on` ops. `input_channels` comes with `input_start`."""
    documented = {}
    for revision, clauses in table(PAGE, "Revision")[1:]:
        for clause in clauses.split(";"):
            parts, _, ops = clause.rpartition(" on ")
            names = {*quoted(parts), *({*RANGES, "destination"} if "ranges" in parts else ())}
            names |= {"input_channels"} if "input_start" in names else set()
            for op in quoted(ops):
                own = names & {*SPECS[op].inputs, *SPECS[op].attributes} if parts else [None]
                documented |= {(op, name): int(revision) for name in own}
    specified = {(op, None): spec.since for op, spec in SPECS.items() if spec.since > 1}
    specified |= {(op, n): r for op, spec in SPECS.items() for n, r in spec.added.items()}
    assert documented == specified


@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "revision"),
    [
        (schema.FUSED_CONV, ["input_start", "output_start"], 14, 1),
        (schema.POINTWISE, ["activation"], 8, 1),
        (schema.POINTWISE, [], 11, 2),
        (schema.LAYER_NORM, [], 2, 2),
        (schema.CHANNEL_CONCAT, [], 40, 1),
        (schema.POOL, ["mode", "input_start"], 1, 2),
        (schema.POOL, ["input_start", "count_overhang"], 1, 3),
    ],
)
def test_a_node_gets_the_first_revision_with_all_that_it_uses(op, attributes, inputs, revision):
    assert schema.revision_needed(op, attributes, inputs) == revision
