"""optimize(): its options, and the passes in order."""

import numbers
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import onnx

from onnxfuse.analysis.arithmetic import fused_share, outline_of
from onnxfuse.analysis.convs import FUSED_OP, QUANTIZED_CONVS
from onnxfuse.analysis.kept import spread_keeping, with_function_bodies
from onnxfuse.errors import InputError
from onnxfuse.files.model_io import ModelSource, borrow_model, load_model, save_model
from onnxfuse.files.protos import all_graphs, all_nodes
from onnxfuse.ir.exporter import export_model
from onnxfuse.ir.graph import BFLOAT16, FLOAT, FLOAT16, Context, Graph
from onnxfuse.ir.importer import declare_inputs, import_model
from onnxfuse.ir.interface import Uint8Input, require_channels_last, with_interface
from onnxfuse.ir.operator_form import in_pairs
from onnxfuse.ops import links, schema
from onnxfuse.ops.exact_bodies import replace_bodies
from onnxfuse.passes import conditions
from onnxfuse.passes.fuse.delay_shuffles import delay_shuffles
from onnxfuse.passes.fuse.epilogues import fuse_epilogues
from onnxfuse.passes.fuse.gates import fuse_gates
from onnxfuse.passes.fuse.hoist_shapes import hoist_shapes, hoist_shapes_past_prologues
from onnxfuse.passes.fuse.inputs import fuse_inputs
from onnxfuse.passes.fuse.joined_epilogues import share_joined_epilogues
from onnxfuse.passes.fuse.norm_casts import drop_norm_casts
from onnxfuse.passes.fuse.pointwise import fuse_pointwise
from onnxfuse.passes.fuse.shuffles import fuse_shuffles
from onnxfuse.passes.fuse.simplify_joins import simplify_joins
from onnxfuse.passes.fuse.simplify_moves import simplify_moves
from onnxfuse.passes.layout.assign import assign_layout
from onnxfuse.passes.layout.norms import gather_norms
from onnxfuse.passes.lower.branches import merge_branches
from onnxfuse.passes.lower.drop_casts import drop_casts
from onnxfuse.passes.lower.embeddings import merge_embeddings, reach_embeddings
from onnxfuse.passes.lower.gemms import lower_gemms
from onnxfuse.passes.lower.norms import lower_norms
from onnxfuse.passes.lower.regroup_sums import regroup_sums
from onnxfuse.passes.lower.respell_activations import respell_activations
from onnxfuse.passes.lower.sample_affines import fold_sample_affines
from onnxfuse.passes.lower.subtractions import lower_subtractions
from onnxfuse.passes.phase import Phase
from onnxfuse.passes.prepare.fills import detach_noise
from onnxfuse.passes.prepare.fold_pads import fold_crops, fold_pads
from onnxfuse.passes.prepare.fold_repeats import fold_repeats
from onnxfuse.passes.prepare.fold_token_constants import fold_token_constants
from onnxfuse.passes.prepare.fold_unshuffles import fold_unshuffles
from onnxfuse.passes.prepare.normalize import normalize
from onnxfuse.passes.prepare.pool_pads import fold_pool_pads
from onnxfuse.passes.prepare.raise_opset import obstacle, raise_opset
from onnxfuse.passes.prepare.stacks import add_stacks
from onnxfuse.passes.prepare.unroll_sums import unroll_sums
from onnxfuse.passes.quantized.clamps import drop_idle_clamps, simplify_clamps
from onnxfuse.passes.quantized.lower import lower_quantized
from onnxfuse.passes.quantized.pairs import has_quantized_convs, replace_pairs
from onnxfuse.passes.quantized.preactivations import fold_early_clamps
from onnxfuse.passes.target.blocks import fuse_blocks
from onnxfuse.passes.target.byte_ends import fuse_byte_ends
from onnxfuse.passes.target.conv_chains import form_chains
from onnxfuse.passes.target.gated_units import fuse_gated_units
from onnxfuse.passes.target.gather_shuffles import gather_shuffles
from onnxfuse.passes.target.late_pools import delay_pools
from onnxfuse.passes.target.lower_pads import lower_pads
from onnxfuse.passes.target.norm_blocks import fuse_norms
from onnxfuse.passes.target.pad_channels import pad_channels
from onnxfuse.passes.target.precision import convert, convert_to_target
from onnxfuse.passes.target.resamplings import fuse_resamplings
from onnxfuse.passes.target.share_channels import share_channels
from onnxfuse.passes.target.shield import is_shielded, shield_from_rewrites
from onnxfuse.passes.target.siblings import merge_siblings
from onnxfuse.passes.target.stores import fuse_stores
from onnxfuse.passes.tokens.attention import fuse_attention
from onnxfuse.passes.tokens.heads import pack_heads
from onnxfuse.passes.tokens.linear import fold_pyramids, split_gates
from onnxfuse.passes.tokens.moves import collapse_moves
from onnxfuse.passes.tokens.shapes import reroute_shapes
from onnxfuse.report import Leftover, Report

# Every pass, in order. The graph has been normalized before the first.
PHASES = (
    Phase(
        "prepare",
        (
            # Layout would otherwise carry the Pad, or the sum's extra axis, into the region.
            fold_pads,
            fold_pool_pads,
            fold_crops,
            # These two take the conv's padding as the first has left it.
            fold_repeats,
            fold_unshuffles,
            detach_noise,
            add_stacks,
            unroll_sums,
            fold_token_constants,
        ),
        conditions.fits_specification,
    ),
    # Everything after this sees the channel axis last, for convs and Gemms alike.
    Phase("layout", (gather_norms, assign_layout), conditions.convs_are_ours),
    # While each conv is bare, and each pair is still a Clip.
    Phase(
        "quantized",
        (lower_quantized, drop_idle_clamps, fold_early_clamps),
        conditions.fits_specification,
    ),
    Phase(
        "lower",
        (
            # While a Pointwise node is still one BatchNorm.
            drop_casts,
            merge_branches,
            reroute_shapes,
            reach_embeddings,
            lower_gemms,
            # After lower_gemms has extended the regions.
            lower_norms,
            split_gates,
            fuse_attention,
            # Once every op that treats each token alike is one node.
            collapse_moves,
            regroup_sums,
            # After regroup_sums has made `x * (scale + 1)` of `x + x * scale`.
            fold_sample_affines,
            merge_embeddings,
            respell_activations,
            lower_subtractions,
        ),
        conditions.epilogues_are_empty,
    ),
    Phase(
        "fuse",
        (
            # These two clear the way for the epilogues.
            hoist_shapes,
            delay_shuffles,
            # A chain is cheapest in its producer's epilogue, so that has the first pick.
            fuse_epilogues,
            fuse_shuffles,
            # These two rewrite weights that have their biases and scales.
            pack_heads,
            fold_pyramids,
            fuse_pointwise,
            # Ahead of the prologues, which cost more than an epilogue.
            share_joined_epilogues,
            drop_norm_casts,
            hoist_shapes_past_prologues,
            # Takes whole Pointwise nodes, and needs the entry Transposes as they are.
            fuse_inputs,
            # The gates that no conv took.
            fuse_gates,
            simplify_joins,
            # Last, to drop the slices that nothing reads any more.
            simplify_moves,
        ),
        conditions.fits_specification,
    ),
    # Weights are narrowed only now that everything has been folded into them.
    Phase("precision", (convert_to_target,), conditions.types_are_final, is_global=True),
    Phase(
        "channels",
        (
            # Padding can renumber a ChannelGather, but cannot see through a Transpose or a Pad.
            gather_shuffles,
            lower_pads,
            pad_channels,
        ),
        conditions.types_are_final,
    ),
    Phase(
        "blocks",
        (
            fuse_blocks,
            # A conv may take a norm beside its shortcut, but a block takes no conv with a norm.
            fuse_norms,
            fuse_gated_units,
            fuse_resamplings,
            delay_pools,
            # The convs that are still plain. It leaves slices for the next to read in place.
            merge_siblings,
            share_channels,
        ),
        conditions.types_are_final,
    ),
    # A conv that stores another layout or type takes no pool, range or statistics.
    Phase("stores", (fuse_stores, fuse_byte_ends), conditions.types_are_final),
    # This late, since a barrier hides its tensor from our passes too.
    Phase("shield", (shield_from_rewrites,), is_shielded),
    # Last, so that a chain keeps its links out of nothing, and no pass need know of chains.
    Phase("chains", (form_chains,), conditions.fits_specification),
)

_BLOCK_PHASES = ("blocks", "chains")
_ELEMENT_TYPES = {"fp32": FLOAT, "tf32": FLOAT, "fp16": FLOAT16, "bf16": BFLOAT16}
# Round came with it, and so did the inputs of Clip.
_QUANTIZED_OPSET = 11
_OLDEST_OPSET = 7
_BFLOAT16_OPSET = _PER_AXIS_OPSET = 13
_MAX_SIZE = 2**63 - 1


@dataclass(frozen=True)
class OptimizeResult:
    model: onnx.ModelProto
    report: Report

    def save(self, path: str | os.PathLike[str]) -> None:
        save_model(self.model, path)


def optimize(
    model: ModelSource,
    *,
    precision: str = "keep",
    shapes: Mapping[str, Sequence[int]] | None = None,
    keep_fp32: Iterable[str] = (),
    block_fusion: bool = True,
    uint8_input: Uint8Input | None = None,
    fp16_outputs: bool = False,
    function_bodies: bool = True,
    spare: Callable[[onnx.ModelProto, Report], Mapping[str, str]] = lambda *_: {},
) -> OptimizeResult:
    """`onnxfuse.optimize`, for a model that needs no calibration.

    At `keep`, `spare` names the quantized convs that are to run on floats, and says why.
    """
    precision, sizes = checked_precision(precision), checked_shapes(shapes)
    patterns = (keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32)
    report = Report(precision)
    original = borrow_model(model)
    report.ops_before = count_ops(original)
    report.nodes_before = report.ops_before.total()
    adapted = with_interface(original, uint8_input, fp16_outputs)
    if uint8_input is not None:
        require_channels_last(adapted, sizes)
    if is_optimized(original):
        _check_already_optimized(original, precision, sizes, patterns, adapted is original)
        report.notes.append("the model is already optimized, so it is unchanged")
        return _finish(load_model(original), report, function_bodies)
    patterns = with_function_bodies(original, patterns)
    context = Context({}, report, patterns, _ELEMENT_TYPES.get(precision, 0), block_fusion)
    context.spared = spare(adapted, report) if precision == "keep" else {}
    header, graph = import_model(in_pairs(adapted), context)
    outline = outline_of(adapted)
    del original, adapted  # A model that was read from a file is freed here.
    spread_keeping(graph)
    if _prepare(graph, sizes, _opset_for(precision)):
        _read_quantized(graph, precision)
        convs = (*FUSED_OP, *QUANTIZED_CONVS)
        report.convs = sum(node.kind in convs for inner in graph.walk() for node in inner.nodes)
        converted = _run_phases(graph, precision, block_fusion)
        if sizes or report.fusions or converted:
            fused = export_model(header, graph, frozen=bool(sizes))
            report.fused_arithmetic = fused_share(outline, fused) if report.unfused_convs else 1.0
            return _finish(fused, report, function_bodies)
    report.fused_arithmetic = 0.0
    report.transposes.clear()
    report.notes[:] = ["nothing could be fused, so the model is unchanged"]
    unchanged = with_interface(load_model(model), uint8_input, fp16_outputs)
    return _finish(unchanged, report, function_bodies)


def is_optimized(model: onnx.ModelProto) -> bool:
    return any(node.domain == schema.DOMAIN for node in all_nodes(model))


def convert_precision(model: ModelSource, precision: str) -> onnx.ModelProto:
    """The model at another precision, in standard ops and with nothing fused.

    ONNX Runtime has almost no bfloat16 kernels, so there each op runs in float32 and its inputs
    and outputs are rounded.
    """
    precision = checked_precision(precision)
    if precision in _ELEMENT_TYPES:
        header, graph = import_model(borrow_model(model), Context({}))
        if _prepare(graph, {}, _opset_for(precision)):
            dtype = _ELEMENT_TYPES[precision]
            if convert(graph, dtype, emulate=dtype == BFLOAT16):
                for inner in list(graph.walk()):
                    shield_from_rewrites(inner)
                return export_model(header, graph, frozen=False)
    return load_model(model)


def in_plain_float32(
    model: onnx.ModelProto, keep_fp32: Sequence[str] = ()
) -> tuple[onnx.ModelProto, set[str]]:
    """The model as calibration takes it, and the results of the nodes that the patterns match.

    Its functions are inlined, its constants folded, and its opset has a scale for each filter.
    """
    header, graph = import_model(model, Context({}, keep_fp32=tuple(keep_fp32)))
    spread_keeping(graph)
    if _prepare(graph, {}, _PER_AXIS_OPSET):
        convert(graph, FLOAT)
    kept = {tensor.name for node in graph.nodes if node.keep_fp32 for tensor in node.outputs}
    return export_model(header, graph, frozen=False), kept


def laid_out(
    model: onnx.ModelProto, sizes: Mapping[str, Sequence[int]], keep_fp32: Sequence[str]
) -> Graph:
    """A quantized model's graph, as it is when its layers are put on bytes."""
    context = Context({}, keep_fp32=with_function_bodies(model, tuple(keep_fp32)))
    _, graph = import_model(in_pairs(model), context)
    spread_keeping(graph)
    if _prepare(graph, sizes, _OLDEST_OPSET):
        _read_quantized(graph, "keep")
        for phase in takewhile(lambda phase: phase.name != "quantized", PHASES):
            phase.run(graph)
    return graph


def _prepare(graph: Graph, sizes: Mapping[str, Sequence[int]], opset: int) -> bool:
    """Infer shapes and fold constants. Return False if the model's opset rules out any change."""
    declare_inputs(graph, sizes)
    if "" not in graph.context.opsets:
        return False
    for needed in dict.fromkeys((_OLDEST_OPSET, opset)):
        if graph.version < needed:
            refusal = obstacle(graph, needed)
            if refusal is not None:
                raise InputError(
                    f"the model has opset {graph.version}, and {refusal.reason}; "
                    f"export it again with opset {needed} or later"
                )
            raise_opset(graph, needed)
        normalize(graph)
    return True


def _opset_for(precision: str) -> int:
    return _BFLOAT16_OPSET if precision == "bf16" else _OLDEST_OPSET


def _read_quantized(graph: Graph, precision: str) -> None:
    """At `keep` and `int8` a quantized model runs on bytes. At any other it is dequantized."""
    is_old = graph.version < _QUANTIZED_OPSET
    if has_quantized_convs(graph) and not (is_old and obstacle(graph, _QUANTIZED_OPSET)):
        if is_old:
            raise_opset(graph, _QUANTIZED_OPSET)
        for inner in list(graph.walk()):
            replace_pairs(inner)
        normalize(graph)
        for inner in list(graph.walk()):
            simplify_clamps(inner)
    context = graph.context
    has_pairs = any(node.grid for inner in graph.walk() for node in inner.nodes)
    if has_pairs and precision in ("keep", "int8"):
        context.target_type, context.runs_bytes = FLOAT16, True
        context.keeps_unquantized = precision == "keep"
    elif precision == "int8":
        raise InputError(
            "the model has no quantized convolution, so int8 needs samples of its inputs: "
            "give --calibrate DATA, or calibration= in Python"
        )
    elif has_pairs:
        context.report.notes.append(f"the model was quantized, and now runs in {precision}")
        for inner in list(graph.walk()):
            drop_idle_clamps(inner)


def _run_phases(graph: Graph, precision: str, block_fusion: bool) -> bool:
    """Return whether any type was converted."""
    converted = [
        phase.run(graph) for phase in PHASES if block_fusion or phase.name not in _BLOCK_PHASES
    ]
    for inner in graph.walk():
        _record(inner, precision)
    return any(converted)


def _record(graph: Graph, precision: str) -> None:
    report = graph.context.report
    for node in graph.nodes:
        if node.kind in schema.TUNABLE_OPS:
            report.fusions["+".join(node.pattern)] += 1
            report.keeps_float32 |= precision == "keep" and node.inputs[1].dtype == FLOAT
            if precision == "fp32":
                node.attrs["math"] = "fp32"
        elif node.kind == schema.QUANTIZED_CONV:
            report.fusions["+".join(node.pattern)] += 1
        elif node.kind == "Transpose":
            report.transposes.append(Leftover(node.label, node.reason or "it is the model's own"))


def _finish(model: onnx.ModelProto, report: Report, function_bodies: bool) -> OptimizeResult:
    if not function_bodies:
        replace_bodies(model, [])
    report.ops = count_ops(model)
    report.standard_ops = count_ops(model, but=schema.DOMAIN)
    report.nodes_after = report.ops.total()
    return OptimizeResult(model, report)


def count_ops(model: onnx.ModelProto, but: str | None = None) -> Counter[str]:
    nodes = (node for node in all_nodes(model, functions=False) if node.domain != but)
    return Counter(node.op_type for node in nodes if node.op_type != "Constant")


def checked_precision(precision: str) -> str:
    known = (*schema.PRECISIONS, "int8")
    if not isinstance(precision, str) or precision.lower() not in known:
        raise InputError(f"precision {precision!r} is not one of {', '.join(known)}")
    return precision.lower()


def checked_shapes(shapes: Mapping[str, Sequence[int]] | None) -> dict[str, tuple[int, ...]]:
    if shapes is not None and not isinstance(shapes, Mapping):
        raise InputError(f"shapes must map input names to sizes, but is {shapes!r}")
    checked = {}
    for name, sizes in (shapes or {}).items():
        given = list(sizes) if isinstance(sizes, Iterable) else [None]
        valid = [
            int(s) for s in given if isinstance(s, numbers.Integral) and 0 < int(s) <= _MAX_SIZE
        ]
        if len(valid) != len(given):
            raise InputError(f"the shape of {name!r} must be positive integers, but is {sizes!r}")
        checked[name] = tuple(valid)
    return checked


def _check_already_optimized(
    model: onnx.ModelProto,
    precision: str,
    sizes: Mapping[str, tuple[int, ...]],
    patterns: Sequence[str],
    same_interface: bool,
) -> None:
    """Refuse options that would have given another model, since they cannot be applied now."""
    types = {t.name: t.data_type for graph in all_graphs(model) for t in graph.initializer}
    found = {"keep"}
    for node in all_nodes(model, functions=False):
        if links.runs_bytes(node):
            found.add("int8")
        elif node.domain == schema.DOMAIN and node.op_type in schema.PLANNED_OPS:
            exact = any(a.name == "math" and a.s == b"fp32" for a in node.attribute)
            dtype = types.get("".join(node.input[1:2]), FLOAT)
            found.add({FLOAT16: "fp16", BFLOAT16: "bf16"}.get(dtype, "fp32" if exact else "tf32"))
    declared = {
        value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in model.graph.input
    }
    same_shapes = all(declared.get(name) == shape for name, shape in sizes.items())
    same_arithmetic = precision in found and (not patterns or "tf32" in found)
    if not (same_arithmetic and same_shapes and same_interface):
        raise InputError(
            "the model is already optimized with other options; optimize the original model"
        )
