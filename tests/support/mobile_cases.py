"""Mobile blocks for the kernel tests: an expansion, a depthwise filter and a projection."""

from tests.support.chain_cases import chain, typed

_CLIP, _ADDS = "Clip:-0.5:1.5", {"residual": "Add"}


def block(batch, size, narrow, wide, kernel=3, stride=1, activation="Relu", **fields):
    """Without its projection. There is no expansion if `narrow` is 0."""
    if narrow:
        fields = {"expand": narrow, "expand_activation": activation} | fields
    fields = {"pad": kernel // 2, "groups": wide, "activation": activation} | fields
    return chain(batch, size, wide, wide, kernel, stride, **fields)


BLOCKS = [
    block(3, (9, 31), 24, 376).then(104, **_ADDS),
    block(3, (17, 37), 40, 376, stride=2).then(72),
    block(2, (11, 13), 16, 376, 5).then(136, **_ADDS),
    block(3, (13, 35), 8, 376, 5, 2).then(168),
    # Few enough tiles for every cluster.
    *(
        block(1, (3 * stride + 1, 9), 16, wide, kernel, stride).then(filters, **_ADDS)
        for kernel in (3, 5)
        for stride in (1, 2)
        for wide, filters in [(376, 40), (760, 72), (1016, 8), (1400, 24)]
    ),
    # Samples share a tile, up to its last column.
    block(5, (7, 7), 160, 968, activation=_CLIP).then(320),
    block(3, (14, 14), 96, 200, stride=2, activation=_CLIP).then(160, activation="Relu"),
    block(2, (3, 15), 16, 48).then(16, **_ADDS, activation2="Relu"),
    block(2, (3, 16), 16, 48, activation="LeakyRelu:0.5").then(8),
    block(2, (5, 14), 24, 72, 5).then(24, activation="LeakyRelu:0.5", **_ADDS),
    block(2, (5, 31), 24, 72, stride=2).then(40),
    block(19, (1, 1), 16, 56).then(24),
    block(11, (2, 3), 16, 56, 5, 2).then(24),
    # Uneven padding, or none.
    block(3, (12, 14), 16, 96, stride=2, pad=0, end_pad=1).then(24),
    block(3, (12, 28), 16, 96, 5, 2, pad=1, end_pad=2).then(24),
    block(4, (8, 10), 16, 40, pad=0).then(24),
    block(3, (6, 5), 16, 40, pad=(2, 0), end_pad=(0, 4)).then(24),
    block(3, (6, 8), 16, 40, pad=2, activation="Identity").then(24),
    # Without an expansion.
    block(2, (15, 29), 0, 48).then(16, **_ADDS),
    block(3, (15, 29), 0, 136, stride=2, input_gap=8).then(264, activation="Silu"),
    block(3, (9, 6), 0, 72, 5, bias=False).then(40, bias=False),
    block(2, (9, 20), 24, 88, input_gap=16, constant=False).then(
        24, **_ADDS, residual_gap=8, output_gap=24, constant=False
    ),
    block(2, (9, 20), 24, 88, bias=False, activation="HardSwish").then(24),
    block(2, (9, 20), 24, 88, 5, 2, activation="Silu").then(24),
    # The tallest tiles with the most warps, in an A100's shared memory.
    *(block(3, (9, 31), 8, 376, kernel).then(8) for kernel in (3, 5)),
]

# Blocks take several tiles of these.
LONG_BLOCKS = [
    block(23, (45, 43), 16, 64).then(16, **_ADDS),
    block(37, (21, 19), 48, 128, stride=2).then(72),
]


# bfloat16 has the 3x3 filters.
TYPED_BLOCKS = BLOCKS + typed(
    [each for each in BLOCKS[:12] if each.cases[0].kernel == 3], ("bf16",)
)


def gated(*arguments, hidden, filters, last=None, **fields):
    gate = {"squeeze": hidden, "squeeze_activation": "Relu", "excite_activation": "Sigmoid"}
    return block(*arguments, **gate | fields).then(filters, input_gate=True, **last or {})


_HARD_GATE = {"activation": "HardSwish", "excite_activation": "HardSigmoid:0.25:0.375"}
_SILU_GATE = {"activation": "Silu", "squeeze_activation": "Silu"}
# Few enough pixels and enough channels for every instance and cluster.
_EVERY_CLUSTER = [
    gated(2, (9, 7), 24, 504, kernel, stride, hidden=12 * kernel + stride, filters=40)
    for kernel in (3, 5)
    for stride in (1, 2)
]

# For the kernel that takes whole samples.
SAMPLES = [
    *_EVERY_CLUSTER,
    *typed(_EVERY_CLUSTER[::2], ("bf16",)),
    gated(3, (14, 14), 112, 704, 5, hidden=28, filters=112, last=_ADDS, **_SILU_GATE),
    gated(2, (7, 7), 192, 1152, 5, hidden=48, filters=192, last=_ADDS, **_SILU_GATE),
    gated(2, (7, 7), 160, 960, 5, hidden=240, filters=160, **_HARD_GATE),
    gated(2, (14, 14), 112, 672, 5, 2, hidden=168, filters=160, **_HARD_GATE),
    gated(2, (16, 16), 40, 136, hidden=256, filters=128, bias=False, last={"bias": False}),
    gated(2, (5, 11), 16, 72, hidden=1, filters=8),
    gated(2, (6, 13), 16, 200, hidden=131, filters=24),
    gated(41, (1, 1), 8, 128, hidden=6, filters=384),
    block(2, (14, 14), 96, 576, activation=_CLIP).then(96, **_ADDS),
    block(2, (10, 10), 72, 328, 5, activation="Identity").then(248, activation="Relu"),
    block(2, (8, 8), 136, 264, activation="Silu", expand_activation="Relu").then(
        360, **_ADDS, activation2="Relu"
    ),
    block(2, (30, 3), 16, 72, 5).then(56),
    block(2, (8, 31), 200, 120, stride=2).then(72),
    # Uneven padding, or none.
    block(3, (12, 14), 16, 96, stride=2, pad=0, end_pad=1).then(24),
    block(3, (12, 18), 16, 96, 5, 2, pad=1, end_pad=2).then(24),
    block(3, (14, 18), 16, 96, pad=0).then(24),
    block(3, (13, 12), 16, 96, 5, pad=(4, 0), end_pad=(0, 4)).then(24),
    gated(
        *(2, (9, 12), 24, 88),
        hidden=16,
        filters=24,
        input_gap=16,
        constant=False,
        last={**_ADDS, "residual_gap": 8, "output_gap": 24, "constant": False},
    ),
]
