"""What the optimizer fused, what it left and why."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any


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

    def to_dict(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "nodes_before": self.nodes_before,
            "nodes_after": self.nodes_after,
            "fusions": dict(self.fusions.most_common()),
            "blocks": dict(self.blocks.most_common()),
            "stores": [asdict(item) for item in self.stores],
            "ops": dict(self.ops.most_common()),
            "unfused_convs": [asdict(item) for item in self.unfused_convs],
            "unfused_norms": [asdict(item) for item in self.unfused_norms],
            "unfused_attention": [asdict(item) for item in self.unfused_attention],
            "shortened_chains": [asdict(item) for item in self.shortened_chains],
            "transposes": [asdict(item) for item in self.transposes],
            "kept_wide": [asdict(item) for item in self.kept_wide],
            "notes": list(self.notes),
        }

    def to_text(self) -> str:
        lines = [f"Nodes: {self.nodes_before} -> {self.nodes_after} (precision: {self.precision})"]
        lines.append(f"Fused chains: {self.fusions.total()}")
        lines += [f"  {count:5}  {pattern}" for pattern, count in self.fusions.most_common()]
        if self.blocks:
            lines.append(f"Block fusions: {self.blocks.total()}")
            lines += [f"  {count:5}  {kind}" for kind, count in self.blocks.most_common()]
        if self.fusions:
            lines.append("Ops: " + ", ".join(f"{n} {op}" for op, n in self.ops.most_common()))
        for title, items in (
            ("Convolutions left unfused", self.unfused_convs),
            ("Norms left unfused", self.unfused_norms),
            ("Attention left unfused", self.unfused_attention),
            ("Chains cut short", self.shortened_chains),
            ("Stored in the model's layout or type", self.stores),
            ("Transposes left", self.transposes),
            ("Not narrowed", self.kept_wide),
        ):
            if items:
                lines.append(f"{title}: {len(items)}")
                lines += [f"  {item.node}: {item.reason}" for item in items]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self.to_text()
