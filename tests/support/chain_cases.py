"""Chains of dense convolutions for the kernel tests."""

import functools
from dataclasses import dataclass, replace

from tests.support.byte_cases import ByteCase
from tests.support.conv_cases import Case


@dataclass(frozen=True)
class Link:
    layer: Case
    stored: bool = False
    offset: int = 0  # the channel of its input at which the result before it starts


@dataclass(frozen=True)
class Chain:
    links: tuple
    type: str = "f16"
    summed: bool = False  # in int8, its shortcut is

    def then(self, filters, *, stores=False, before=0, after=0, skip=0, leave=0, **fields):
        """With a further 1x1 layer. It reads `before` and `after` other channels, and neither the
        first `skip` nor the last `leave` of the result before it, which it `stores`."""
        *others, last = self.links
        made = last.layer
        channels = before + made.filters - skip - leave + after
        maker = Link(made.but(output_gap=before + after), stores, last.offset)
        size = made.output_shape[1:4][-len(made.size) :]
        layer = Case(made.batch, size, channels, filters, input_gap=skip + leave, **fields)
        return replace(self, links=(*others, maker, Link(layer, offset=before - skip)))

    @functools.cached_property
    def cases(self):
        """Each link as a Case, or as a ByteCase."""
        if self.type != "i8":
            return [link.layer.but(type=self.type) for link in self.links]
        return [
            ByteCase(
                link.layer,
                input_zero=90 + 20 * i,
                residual_zero=77,
                output_zero=110 + 20 * i,
                halves=link is self.links[-1] and link.layer.filters % 32 > 0,
                summed=self.summed and link.layer.shortcut > 0,
            )
            for i, link in enumerate(self.links)
        ]

    @property
    def text(self):
        return " then ".join(
            f"{case.text} stored={int(link.stored)} offset={link.offset}"
            for case, link in zip(self.cases, self.links, strict=True)
        )


def chain(*arguments, **fields):
    return Chain((Link(Case(*arguments, **fields)),))


_RELU, _LEAKY = {"activation": "Relu"}, {"activation": "LeakyRelu:0.5"}
_JOINS = {"residual": "Add", "activation2": "Relu"}


def bottleneck(batch, size, width, next_width, stride=1, **join):
    head = chain(batch, size, width, width, 3, stride, 1, **_RELU)
    body = head.then(4 * width, **(join | {"activation2": "Relu"} if join else _JOINS))
    return body.then(next_width, stores=True, **_RELU) if next_width else body


CHAINS = [
    bottleneck(2, (13, 11), 64, 64),
    bottleneck(3, (9, 20), 64, 128, shortcut=64),
    bottleneck(2, (13, 11), 128, 128, 2, shortcut=256, shortcut_stride=2),
    bottleneck(1, (10, 7), 128, 256),
    bottleneck(1, (1, 1), 48, 16),
    bottleneck(2, (7, 9), 80, 0, shortcut=48, shortcut_stride=2),
    bottleneck(2, (300,), 32, 48),
    bottleneck(2, (3, 6, 5), 32, 80),
    # Without a head.
    chain(3, (9, 7), 128, 256, **_JOINS).then(128, stores=True, **_RELU),
    chain(2, (9, 7), 64, 208, shortcut=80, shortcut_stride=2).then(48, stores=True, **_LEAKY),
    chain(2, (77,), 96, 384, activation="Clip:-0.5:1.5").then(96, residual="Add"),
    chain(1, (5, 5), 256, 1040, input_gap=16, constant=False, **_RELU).then(256, **_JOINS),
    chain(2, (9, 7), 16, 16, **_RELU).then(16),
    # Cross-stage units, whose results share wider tensors.
    chain(2, (13, 11), 32, 64, 3, pad=1, residual="Add", **_LEAKY).then(32, stores=True, **_LEAKY),
    chain(2, (13, 11), 128, 128, 3, pad=1, residual="Add", residual_gap=128, **_LEAKY)
    .then(128, **_LEAKY)
    .then(256, before=128, **_LEAKY),
    chain(2, (21, 18), 32, 64, 3, 2, 1, **_LEAKY).then(128).then(32, stores=True, skip=64),
    chain(2, (21, 18), 48, 96, 3, 2, 1).then(160, **_LEAKY).then(48, stores=True, leave=80),
    chain(2, (9, 14), 48, 48, 3, pad=1, residual="Add").then(96, before=96, **_LEAKY),
    chain(2, (9, 14), 16, 112, 5, pad=4, dilation=2).then(80, stores=True, skip=80, after=16),
    chain(2, (9, 14), 64, 208, **_RELU).then(112, stores=True, before=48, leave=112, **_JOINS),
    chain(1, (9, 14), 528, 48, **_RELU).then(304, output_gap=16),
    chain(2, (9, 14), 80, 80, 3, pad=1, activation="Silu").then(80, stores=True),
]


def growth(batch, size, before, width=32, **prologue):
    """DenseNet's 3x3 convolution, and the next layer's 1x1."""
    prologue = prologue or {"input_affine": True, "input_activation": "Relu"}
    head = chain(batch, size, 4 * width, width, 3, pad=1)
    return head.then(4 * width, stores=True, before=before, **prologue, **_RELU)


# Only Hopper has a kernel for these, in 16-bit types.
GROWTHS = [
    growth(2, (13, 11), 64),
    growth(1, (7, 7), 992),
    growth(3, (9, 20), 240, 48),
    growth(2, (5, 3), 24, 8, input_activation="Clip:-0.5:1.5"),
    growth(2, (150,), 0, 24, input_affine=True),
    growth(35, (31, 29), 160),
    growth(19, (31, 29), 336, 16),
    # The tail goes round its ring while the head's products crowd out its loads.
    growth(32, (7, 7), 832),
    growth(32, (14, 14), 768),
]

# Blocks take several tiles of these.
LONG_CHAINS = [
    bottleneck(25, (57, 55), 64, 64),
    bottleneck(23, (59, 57), 128, 128, 2, shortcut=192, shortcut_stride=2),
    chain(41, (62, 57), 32, 64, 3, 2, 1, residual="Add").then(64).then(48, before=32, **_LEAKY),
    chain(45, (31, 29), 64, 128, **_JOINS).then(64, stores=True, after=64, **_RELU),
]


def typed(chains, types=("f16", "bf16", "i8")):
    found = [replace(each, type=kind) for each in chains for kind in types]
    joins = (c for c in found if c.type == "i8" and any(link.layer.shortcut for link in c.links))
    return [*found, *(replace(each, summed=True) for each in joins)]
