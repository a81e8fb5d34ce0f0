"""What a Pad adds, in the terms of a window's own padding."""

from onnxfuse.ir.graph import Node


def spatial_amounts(pad: Node, channel_axis: int) -> list[int] | None:
    """The amounts before each spatial axis and then after each, if the Pad adds nothing else."""
    amounts, rank = pad.ints("pads", 1), len(pad.inputs[0].shape or ())
    if not amounts or len(amounts) != 2 * rank or pad.input(3) is not None or min(amounts) < 0:
        return None
    others = (0, channel_axis % rank)
    spatial = [amount for place, amount in enumerate(amounts) if place % rank not in others]
    return spatial if sum(spatial) == sum(amounts) else None


def fill_value(pad: Node) -> float | None:
    """None if the Pad copies pixels, or its value is computed."""
    if pad.attrs.get("mode", "constant") != "constant":
        return None
    if pad.input(2) is None:
        return float(pad.attrs.get("value", 0))
    value = pad.constant(2)
    return float(value.item()) if value is not None and value.size == 1 else None


def pad_mode(pad: Node) -> str | None:
    """The conv's `pad_mode` that fills as the node does."""
    mode: str = pad.attrs.get("mode", "constant")
    if mode in ("reflect", "edge"):
        return mode
    return "zeros" if fill_value(pad) == 0 else None


def reflects_too_far(pad: Node, amounts: list[int], channel_axis: int) -> bool:
    """Whether a reflection is known to be as long as its axis."""
    sizes = list(pad.inputs[0].shape or ())
    del sizes[channel_axis], sizes[0]
    pairs = zip(sizes * 2, amounts, strict=True)
    return pad_mode(pad) == "reflect" and any(isinstance(s, int) and s <= n for s, n in pairs)


def pad_label(mode: str) -> str:
    """Its name in the report's patterns."""
    return {"reflect": "ReflectPad", "edge": "EdgePad"}.get(mode, "Pad")
