"""What the optimizer fused, what it left and why."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

_ROWS_SHOWN = 6
_QUOTED_NAME = re.compile(r"(?<!\w)'[^']*'(?!\w)")


def printable(text: str) -> str:
    """Escape control and direction characters, so that a name cannot act on the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclass(frozen=True)
class Refusal:
    """Why a match failed, in words for the user."""

    reason: str


@dataclass(frozen=True)
class Leftover:
    """A node that the optimizer could not improve."""

    node: str
    reason: str


@dataclass
class Report:
    precision: str = "keep"
    nodes_before: int = 0
    nodes_after: int = 0
    #: Fused convs and Gemms, by the chain that each replaces, such as "Conv+Add+Relu".
    fusions: Counter[str] = field(default_factory=Counter)
    #: Fusions that reach past one convolution, by kind.
    blocks: Counter[str] = field(default_factory=Counter)
    #: Nodes of the optimized model, by op. Constant nodes are not counted.
    ops: Counter[str] = field(default_factory=Counter)
    unfused_convs: list[Leftover] = field(default_factory=list)
    #: Fused convs whose chain stops before an op that an epilogue could otherwise hold.
    shortened_chains: list[Leftover] = field(default_factory=list)
    transposes: list[Leftover] = field(default_factory=list)
    #: Nodes that fp16 or bf16 conversion left in their own type on purpose.
    kept_wide: list[Leftover] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Convs that end a region and do the work of its Transpose or Cast.
    stores: list[Leftover] = field(default_factory=list)
    #: Group and instance norms that are still standard ops.
    unfused_norms: list[Leftover] = field(default_factory=list)
    #: The Softmax of each attention core that stays with ONNX Runtime, in a model with convs.
    unfused_attention: list[Leftover] = field(default_factory=list)
    #: The original's convolutions that run, with its local functions inlined.
    convs: int = 0
    #: The share of their multiply-adds that is fused, or None if shapes cannot be inferred.
    fused_arithmetic: float | None = None
    #: Nodes of the original, by op.
    ops_before: Counter[str] = field(default_factory=Counter)
    #: The part of `ops` that ONNX Runtime's own kernels run.
    standard_ops: Counter[str] = field(default_factory=Counter)
    #: Whether fused convolutions are float32 because the original's are.
    keeps_float32: bool = False
    #: The convolutions that run on bytes, and those of an int8 model that run on floats.
    quantized_convs: int = 0
    float_convs: list[Leftover] = field(default_factory=list)
    #: After calibration: the relative error against the float model, and a classifier's share of
    #: equal answers.
    quantization_error: float | None = None
    top1_agreement: float | None = None

    @property
    def fused_convs(self) -> int:
        return max(self.convs - len(self.unfused_convs), 0)

    def to_dict(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "convs": self.convs,
            "fused_convs": self.fused_convs,
            "fused_arithmetic": self.fused_arithmetic,
            "transposes_before": self.ops_before["Transpose"],
            "transposes_after": self.ops["Transpose"],
            "casts_before": self.ops_before["Cast"],
            "casts_after": self.ops["Cast"],
            "standard_ops": dict(self.standard_ops.most_common()),
            "nodes_before": self.nodes_before,
            "nodes_after": self.nodes_after,
            "fusions": dict(self.fusions.most_common()),
            "blocks": dict(self.blocks.most_common()),
            "stores": [asdict(item) for item in self.stores],
            "ops": dict(self.ops.most_common()),
            "unfused_convs": [asdict(item) for item in self.unfused_convs],
            "quantized_convs": self.quantized_convs,
            "float_convs": [asdict(item) for item in self.float_convs],
            "quantization_error": self.quantization_error,
            "top1_agreement": self.top1_agreement,
            "unfused_norms": [asdict(item) for item in self.unfused_norms],
            "unfused_attention": [asdict(item) for item in self.unfused_attention],
            "shortened_chains": [asdict(item) for item in self.shortened_chains],
            "transposes": [asdict(item) for item in self.transposes],
            "kept_wide": [asdict(item) for item in self.kept_wide],
            "notes": list(self.notes),
        }

    def to_text(self, verbose: bool = False) -> str:
        """Like reasons are counted and long lists are cut, unless it is `verbose`."""
        limit = None if verbose else _ROWS_SHOWN
        lines = list(self._bottom_line(verbose))
        lines.append(
            f"Nodes: {self.nodes_before} -> {self.nodes_after} (precision: {self.precision})"
        )
        lines += [f"Fused chains: {self.fusions.total()}", *_rows(self.fusions, limit)]
        if self.blocks:
            lines += [f"Block fusions: {self.blocks.total()}", *_rows(self.blocks, limit)]
        if self.fusions and verbose:
            lines.append(f"Ops: {_listing(self.ops, None)}")
        for title, items in (
            ("Convolutions left unfused", self.unfused_convs),
            ("Convolutions on float kernels", self.float_convs),
            ("Norms left unfused", self.unfused_norms),
            ("Attention left unfused", self.unfused_attention),
            ("Chains cut short", self.shortened_chains),
            ("Stored in the model's layout or type", self.stores),
            ("Transposes left", self.transposes),
            ("Not narrowed", self.kept_wide),
        ):
            if items:
                lines.append(f"{title}: {len(items)}")
                each = (f"  {item.node}: {item.reason}" for item in items)
                lines += each if verbose else _rows(_grouped(items), limit)
        lines += [f"Note: {note}" for note in self.notes]
        if self.keeps_float32:
            lines.append("Hint: the model stays float32. --precision fp16 is usually faster.")
        return "\n".join(map(printable, lines))

    def _bottom_line(self, verbose: bool) -> Iterator[str]:
        if self.convs:
            share = ""
            if self.fused_arithmetic is not None:
                # What is neither all nor nothing is not rounded to those.
                percent = 100 * self.fused_arithmetic
                percent = percent if percent in (0, 100) else min(max(round(percent), 1), 99)
                share = f", with {percent:.0f}% of their arithmetic"
            yield f"Convolutions fused: {self.fused_convs} of {self.convs}{share}"
        if self.quantized_convs or self.float_convs:
            yield f"Convolutions in int8: {self.quantized_convs} of {self.convs}"
        if self.quantization_error is not None:
            same = self.top1_agreement
            top1 = "" if same is None else f", top-1 agreement {same:.1%}"
            yield f"Against the float model: relative error {self.quantization_error:.1%}{top1}"
        yield ", ".join(
            f"{op}s: {self.ops_before[op]} -> {self.ops[op]}" for op in ("Transpose", "Cast")
        )
        left = _listing(self.standard_ops, None if verbose else 2 * _ROWS_SHOWN)
        yield f"Left to ONNX Runtime: {left or 'nothing'}"

    def __str__(self) -> str:
        return self.to_text()


def _grouped(items: Sequence[Leftover]) -> Counter[str]:
    """Reasons that differ only in the names that they quote are one, in the first one's words."""
    groups: dict[str, list[Leftover]] = {}
    for item in items:
        groups.setdefault(_QUOTED_NAME.sub("", item.reason), []).append(item)
    rows: Counter[str] = Counter()
    for group in groups.values():
        more = f" and {len(group) - 1} more" * (len(group) > 1)
        rows[f"{group[0].node}{more}: {group[0].reason}"] = len(group)
    return rows


def _rows(counts: Counter[str], limit: int | None) -> list[str]:
    shown = counts.most_common(limit if limit and len(counts) > limit + 1 else None)
    rest = counts.total() - sum(count for _, count in shown)
    others = [(f"of {len(counts) - len(shown)} other kinds; --verbose lists them", rest)]
    return [f"  {count:5}  {text}" for text, count in shown + others * bool(rest)]


def _listing(ops: Counter[str], limit: int | None) -> str:
    shown = ops.most_common(limit)
    rest = ops.total() - sum(count for _, count in shown)
    return ", ".join(f"{count} {op}" for op, count in shown) + f" and {rest} more" * bool(rest)
