"""Small networks with siblings, resizes and pools that need no launch of their own."""

import functools
import random

from tests.support.chain_graphs import Net

SIZES = {"N": 2, "H": 8, "W": 12}


def upsampled(net, x, factor=2.0, mode="nearest"):
    scales = net.constant([1.0, 1.0, factor, factor])
    return net.op(f'Resize <mode = "{mode}">', x, "", scales)


def inception(order=1):
    net = Net()
    x = net.stem(32)
    for _ in range(2):
        pooled = net.op("AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", x)
        wide, narrow = net.conv(net.conv(x, 16), 32, 5), net.conv(net.conv(x, 32), 16, 3)
        x = net.concat(*[net.conv(x, 48), wide, narrow, net.conv(pooled, 16)][::order])
    return net.model(x)


BOX = "AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>"


def pooled_branches(pool=BOX):
    """Two Inception units whose pools have many more channels than their branches have filters."""
    net = Net()
    x = net.stem(96)
    for filters in (16, 32):
        pooled = net.conv(net.op(pool, x), filters)
        x = net.concat(net.conv(x, 48), net.conv(net.conv(x, 16), 48, 3), pooled)
    return net.model(x)


def towers():
    net = Net()
    x = net.stem(32)
    return net.model(net.conv(x, 32, 3), net.conv(x, 16, 3), net.conv(x, 16, 3, "Silu"))


def fusion_layer(mode="nearest"):
    """HRNet's: each of three resolutions is the sum of all of them."""
    net = Net()
    high = net.stem(16)
    middle = net.conv(high, 32, 3, stride=2)
    low = net.conv(middle, 48, 3, stride=2)

    def total(first, second, third):
        return net.add(net.add(first, second), third, "Relu")

    def down(x, filters, then=""):
        return net.conv(x, filters, 3, then, stride=2)

    def up(x, filters, factor):
        return upsampled(net, net.conv(x, filters, then=""), factor, mode)

    return net.model(
        total(high, up(middle, 16, 2.0), up(low, 16, 4.0)),
        total(down(high, 32), middle, up(low, 32, 2.0)),
        total(down(down(high, 16, "Silu"), 48), down(middle, 48), low),
    )


def neck(mode="nearest"):
    """YOLO's: a resize between two Concats."""
    net = Net()
    high = net.stem(16)
    low = net.conv(high, 32, 3, stride=2)
    top = net.conv(net.concat(upsampled(net, low, mode=mode), high), 16, 3)
    return net.model(net.concat(net.conv(top, 16, 3, stride=2), low))


def transition(pool="kernel_shape = [2, 2], strides = [2, 2]", then="", filters=16):
    """DenseNet's."""
    net = Net()
    x = net.stem(16)
    x = net.concat(x, net.conv(x, 16, 3))
    x = net.preactivate(x)
    x = net.op(f"AveragePool <{pool}>", net.conv(x, filters, then=then))
    return net.model(net.concat(x, net.conv(x, 16, 3)))


def random_network(seed):
    """Two resolutions, whose tensors share readers, sums and Concats in every way."""
    rng, net = random.Random(seed), Net()
    high = net.stem(16)
    levels, read = ([high], [net.conv(high, 16, 3, stride=2)]), set()

    def pick(level):
        read.add(name := rng.choice(levels[level][-3:]))
        return name

    def term(level, filters):
        """A new tensor of this level."""
        kind = rng.choice(["conv", "conv", "across", "across"])
        x = pick(level if kind == "conv" else 1 - level)
        if kind == "conv" or level or net.widths[x] != filters:
            x = net.conv(x, filters, rng.choice([1, 1, 3]), rng.choice(["Relu", ""]))
        if kind == "conv":
            return x
        if level:
            return net.op("AveragePool <kernel_shape = [2, 2], strides = [2, 2]>", x)
        return upsampled(net, x, mode=rng.choice(["nearest", "linear"]))

    for _ in range(rng.randint(4, 10)):
        level, kind = rng.randrange(2), rng.choice(["term", "sum", "join"])
        x = pick(level)
        parts = [
            term(level, net.widths[x] if kind == "sum" else 16) for _ in range(rng.randint(1, 2))
        ]
        if kind == "term" or net.widths[x] > 48:
            levels[level].extend(parts)
            continue
        parts.insert(rng.randint(0, len(parts)), x)
        y = net.concat(*parts) if kind == "join" else functools.reduce(net.add, parts)
        levels[level].append(net.activate(y, rng.choice(["Relu", ""]) * (kind == "sum")))
    return net.model(*(name for level in levels for name in level if name not in read))


MODELS = {
    "inception": inception,
    "reversed_inception": lambda: inception(-1),
    "pooled_branches": pooled_branches,
    "towers": towers,
    "fusion_layer": fusion_layer,
    "bilinear_fusion_layer": lambda: fusion_layer("linear"),
    "neck": neck,
    "bilinear_neck": lambda: neck("linear"),
    "transition": transition,
}
