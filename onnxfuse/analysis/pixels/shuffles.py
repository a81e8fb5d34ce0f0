"""Recognise a pixel shuffle or unshuffle of a channels-first tensor, in any spelling.

Each moves elements between a packed tensor, [N, C * prod(factors), sizes...], and a spread one,
[N, C, sizes * factors...].
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from onnxfuse.analysis.sizes import Size, Sizes, product, traced
from onnxfuse.analysis.views import is_feature_map
from onnxfuse.ir.graph import Array, Node, Tensor

#: A shuffle between channels-last tensors. It exists only from the layout phase to the fuse phase,
#: and its attributes are `factors`, `order` and `spreads`, as in `Shuffle`.
PIXEL_SHUFFLE = "PixelShuffle"

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
# TorchScript's exporter takes six nodes at open sizes.
_MAX_NODES = 8
_MAX_CHANNELS = 1 << 16
_OPEN_END = 2**31 - 1


@dataclass(frozen=True)
class Shuffle:
    source: Tensor
    #: The last one gives the result.
    nodes: tuple[Node, ...]
    #: Whether the source is the packed tensor.
    spreads: bool
    factors: tuple[int, ...]
    #: The packed channel for each offset and spread channel: [factors..., C], flattened.
    order: Array

    @property
    def result_channels(self) -> int:
        return len(self.order) // (math.prod(self.factors) if self.spreads else 1)


def match_shuffle(first: Node) -> Shuffle | None:
    """The shuffle that starts at this node. For a join of strided slices, that is the Concat."""
    if not first.kind or not first.inputs or not is_feature_map(first.inputs[0]):
        return None
    channels = (first.inputs[0].shape or ())[1]
    if not isinstance(channels, int) or not 0 < channels <= _MAX_CHANNELS:
        return None
    if first.op in ("DepthToSpace", "SpaceToDepth"):
        return _single_op(first, channels)
    if first.op == "Concat":
        return _joined_slices(first, channels)
    return _spelled(first) if first.op in _RESHAPES else None


def _single_op(node: Node, channels: int) -> Shuffle | None:
    spreads, block = node.op == "DepthToSpace", node.attrs["blocksize"]
    packed, mode = channels if spreads else channels * block**2, node.attrs.get("mode", "DCR")
    if block < 1 or packed % block**2 or packed > _MAX_CHANNELS or mode not in ("DCR", "CRD"):
        return None
    order = np.arange(packed)
    order = order if mode == "DCR" else order.reshape(-1, block**2).T.ravel()
    return Shuffle(node.inputs[0], (node,), spreads, (block, block), order)


def _spelled(first: Node) -> Shuffle | None:
    """Reshapes, one Transpose, and reshapes again."""
    x = first.inputs[0]
    source = sizes = tuple(map(Size.of, x.shape or ()))
    nodes, split, perm, is_proven = [first], source, None, True
    while len(nodes) <= _MAX_NODES:
        node = nodes[-1]
        if node.kind == "Transpose" and perm is None:
            split, perm = sizes, node.attrs.get("perm", [])
            if sorted(perm) != list(range(len(split))):
                return None
            sizes = tuple(split[axis] for axis in perm)
        elif node.kind in _RESHAPES and (reshaped := _reshaped(node, sizes)):
            is_proven &= not reshaped[0].is_bound
            sizes = (replace(reshaped[0], is_bound=False), *reshaped[1:])
            keeps_batch = is_proven or (node.outputs[0].shape or ())[:1] == (x.shape or ())[:1]
            if perm is not None and len(sizes) == len(source) and keeps_batch:
                before, after = _runs(split, range(len(split)), source), _runs(split, perm, sizes)
                for spreads, sides in ((True, (before, after)), (False, (after, before))):
                    if found := _moves(split, *sides):
                        return Shuffle(x, tuple(nodes), spreads, *found)
        else:
            return None
        following = node.outputs[0].sole_reader
        if following is None or following.inputs[0] is not node.outputs[0]:
            return None
        nodes.append(following)
    return None


def _reshaped(node: Node, source: Sizes) -> Sizes | None:
    """The result's sizes. The first `is_bound` if they hold only as long as the batch stays."""
    one = Size.of(1)
    if node.op != "Reshape":
        axes = node.ints("axes", 1)
        if not axes:
            return None
        if node.op == "Squeeze":
            dropped = {axis % len(source) for axis in axes}
            return tuple(size for axis, size in enumerate(source) if axis not in dropped)
        rank, rest = len(source) + len(axes), iter(source)
        added = {axis % rank for axis in axes}
        return tuple(one if axis in added else next(rest, one) for axis in range(rank))
    target = list(traced(node.input(1)) or ())
    for axis, size in enumerate(target[: len(source)]):
        if size.number == 0 and not node.attrs.get("allowzero"):
            target[axis] = source[axis]
    total = product(source)
    # A batch of -1 would take up what a division that was rounded down has lost.
    is_loose = target[:1] == [Size.of(-1)] and any(size.is_bound for size in target)
    target = [replace(size, is_bound=False) for size in target] if is_loose else target
    if Size.of(-1) in target:
        axis = target.index(Size.of(-1))
        rest_size = product(target[:axis] + target[axis + 1 :])
        solved = total and rest_size and total.over(rest_size)
        if solved is None:
            return None
        target[axis] = solved
    # The Reshape fails unless the volume stays, so nothing that was rounded down lost anything.
    exact = tuple(replace(size, is_bound=False) for size in target)
    is_valid = all(size.factor > 0 and not size.offset for size in exact)
    if not exact or not is_valid or product(exact) != total:
        return None
    return (replace(exact[0], is_bound=is_loose), *exact[1:])


def _runs(split: Sizes, axes: range | list[int], merged: Sizes) -> list[list[int]] | None:
    """The `axes` of `split`, other than those of size 1, that make up each axis of `merged`."""
    left = [axis for axis in axes if split[axis].number != 1]
    runs: list[list[int]] = []
    for size in merged:
        runs.append([])
        while product(split[axis] for axis in runs[-1]) != size:
            if not left:
                return None
            runs[-1].append(left.pop(0))
    return None if left else runs


def _moves(
    split: Sizes, packed: list[list[int]] | None, spread: list[list[int]] | None
) -> tuple[tuple[int, ...], Array] | None:
    """The factors and the order, if axes go only from the channels to the end of a spatial one."""
    if packed is None or spread is None or packed[0] != spread[0]:
        return None
    pairs = list(zip(packed[2:], spread[2:], strict=True))
    if any(wide[: len(narrow)] != narrow for narrow, wide in pairs):
        return None
    moved = [wide[len(narrow) :] for narrow, wide in pairs]
    counts = {axis: split[axis].number or 0 for axis in packed[1]}
    channels = math.prod(counts.values())
    if not any(moved) or not 0 < channels <= _MAX_CHANNELS:
        return None
    perm = [packed[1].index(axis) for axis in itertools.chain(*moved, spread[1])]
    order = np.arange(channels).reshape(*counts.values()).transpose(perm).ravel()
    return tuple(math.prod(counts[axis] for axis in axes) for axes in moved), order


def _joined_slices(concat: Node, channels: int) -> Shuffle | None:
    """YOLOv5's Focus: a Concat on channels of every phase of a strided slice."""
    rank = len(concat.inputs[0].shape or ())
    if concat.attrs["axis"] % rank != 1 or len(concat.inputs) < 2:
        return None
    sources, offsets, steps = zip(*(_phase(part, rank) for part in concat.inputs), strict=True)
    if len(set(sources)) > 1 or len(set(steps)) > 1 or math.prod(steps[0]) != len(offsets):
        return None
    wanted = list(itertools.product(*map(range, steps[0])))
    if sorted(offsets) != wanted:
        return None
    order = np.add.outer([offsets.index(at) * channels for at in wanted], np.arange(channels))
    return Shuffle(sources[0], (concat,), False, steps[0], order.ravel())


def _phase(part: Tensor, rank: int) -> tuple[Tensor, tuple[int, ...], tuple[int, ...]]:
    """The tensor that strided Slices take a part from, with each spatial axis's start and step."""
    found: dict[int, tuple[int, int]] = {}
    while (node := part.producer) and node.kind == "Slice" and (shape := node.inputs[0].shape):
        starts, ends, steps = node.ints("starts", 1), node.ints("ends", 2), node.ints("steps", 4)
        axes = node.ints("axes", 3, range(len(starts or ())))
        if not (starts and ends and steps and axes):
            break
        taken: dict[int, tuple[int, int]] = {}
        fits = True
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
            size = shape[axis]
            fits &= end >= (size if isinstance(size, int) else _OPEN_END) and 0 <= start < step
            taken |= {axis % rank: (start, step)} if step > 1 else {}
        if not fits or taken.keys() & {0, 1, *found}:
            break
        found |= taken
        part = node.inputs[0]
    phases = [found.get(axis, (0, 1)) for axis in range(2, rank)]
    return part, tuple(start for start, _ in phases), tuple(step for _, step in phases)
