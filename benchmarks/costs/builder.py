"""Writes a network down as the problems that its fused nodes give the library."""

from collections import Counter
from dataclasses import dataclass, replace

from benchmarks.costs.layers import Layer

Size = tuple[int, ...]

RELU, RELU6, SILU, GELU, HARD_SWISH = "Relu", "Clip:0:6", "Silu", "Gelu", "HardSwish"
SIGMOID, HARD_SIGMOID = "Sigmoid", "HardSigmoid:0.16666667:0.5"

# The library's order. It leaves out a field that has its default.
_FIELDS = """type input_type channels_first transposed tf32 constant batch channels filters groups
    d h w input_affine input_activation input_gate activation residual activation2 affine
    input_gap residual_gap output_gap expand expand_activation shortcut shortcut_d shortcut_h
    shortcut_w pool_d pool_h pool_w squeeze squeeze_activation excite_activation"""
_DEFAULTS = {"type": "f32", "input_type": "f32", "tf32": 1} | dict.fromkeys(
    ("batch", "channels", "filters", "groups"), 1
)
_PLAIN_AXIS = "1:1:1:1:1:0"


@dataclass(frozen=True)
class Tensor:
    size: Size
    channels: int
    #: The other channels of the wider tensor that this is a range of.
    gap: int = 0
    #: What its reader does to it first, as fields of a problem.
    reading: tuple[tuple[str, object], ...] = ()

    def read(self, **fields: object) -> "Tensor":
        return replace(self, reading=tuple(fields.items()))

    def scaled(self, factor: float) -> "Tensor":
        """After a pool or a resize."""
        return Tensor(tuple(max(1, int(n * factor)) for n in self.size), self.channels)

    def flat(self) -> "Tensor":
        return Tensor((1,) * len(self.size), self.channels)


def _axes(prefix, before, after, kernel, stride, dilation, pad) -> dict[str, str]:
    columns = zip(before, after, kernel, stride, dilation, pad, strict=True)
    names = "dhw"[-len(before) :]
    return {prefix + n: ":".join(map(str, c)) for n, c in zip(names, columns, strict=True)}


class Network:
    """Collects the layers of one network at one batch and precision."""

    def __init__(self, size: Size, batch: int, precision: str) -> None:
        self.size, self.batch, self.precision = size, batch, precision
        self.is_half = precision in ("f16", "bf16")
        #: Off where groups or concatenations keep the optimizer from padding channels.
        self.pads = True
        self.layers: Counter[Layer] = Counter()

    def input(self, channels: int, *, float32: bool = False) -> Tensor:
        narrowed = {"input_type": "f32"} if float32 else {}
        return Tensor(self.size, channels).read(channels_first=int(channels > 1), **narrowed)

    def padded(self, channels: int, size: Size = (2,)) -> int:
        """The count that the optimizer would pad to."""
        element = 2 if self.is_half else 4
        is_flat = max(size) == 1
        if not self.pads or (is_flat and channels <= 32):
            return channels
        for boundary, growth in () if is_flat else ((128, 1.07), (32, 1.34)):
            if (wider := channels + -channels % (boundary // element)) <= growth * channels:
                return wider
        return channels + -channels % (16 // element)

    def describe(
        self,
        x: Tensor,
        filters: int,
        kernel: int | Size = 1,
        stride: int | Size = 1,
        activation: str = "",
        *,
        dilation: int = 1,
        pad: int | None = None,
        exact: bool = False,
        add: Tensor | None = None,
        **fields: object,
    ) -> tuple[dict[str, object], Tensor]:
        """A convolution's fields and its result. With `exact`, the filters are not padded."""
        kernel, stride, dilations = (
            (n,) * len(x.size) if isinstance(n, int) else n for n in (kernel, stride, dilation)
        )
        pads = [(k - 1) // 2 * dilation if pad is None else pad for k in kernel]
        size = tuple(
            (n - 1) * s + k - 2 * p
            if fields.get("transposed")
            else (n + 2 * p - (k - 1) * dilation - 1) // s + 1
            for n, k, s, p in zip(x.size, kernel, stride, pads, strict=True)
        )
        if not exact and "groups" not in fields:
            filters = self.padded(filters, size)
        element = self.precision if self.is_half else "f32"
        fields = {
            "type": element,
            "input_type": element,
            "tf32": int(self.precision != "f32"),
            "constant": 1,
            "batch": self.batch,
            "channels": x.channels,
            "filters": filters,
            **_axes("", x.size, size, kernel, stride, dilations, pads),
            "activation": activation,
            "input_gap": x.gap,
            **({"residual": "Add", "residual_gap": add.gap} if add else {}),
            **dict(x.reading),
            **fields,
        }
        return fields, Tensor(size, filters, fields.get("output_gap", 0))

    def conv(self, *arguments, **options) -> Tensor:
        fields, y = self.describe(*arguments, **options)
        self.layers[layer_of(fields)] += 1
        return y

    def depthwise(self, x: Tensor, *arguments, **options) -> Tensor:
        return self.conv(x, x.channels, *arguments, groups=x.channels, **options)

    def classifier(self, x: Tensor) -> None:
        self.conv(x.flat(), 1000, exact=True)

    def pooled_stem(self, x: Tensor, filters: int) -> Tensor:
        """A 7x7 convolution of stride 2 with its max pool."""
        fields, y = self.describe(x, filters, 7, 2, RELU)
        size = tuple((n + 1) // 2 for n in y.size)
        pool = _axes("pool_", y.size, size, (3, 3), (2, 2), (1, 1), (1, 1))
        self.layers[layer_of(fields | pool, layer_of(fields))] += 1
        return Tensor(size, y.channels)

    @staticmethod
    def shortcut(side: Tensor, y: Tensor, stride: int) -> dict[str, object]:
        axes = _axes("shortcut_", side.size, y.size, (1, 1), (stride,) * 2, (1, 1), (0, 0))
        return {"shortcut": side.channels, **axes}

    def with_shortcut(
        self, x: Tensor, filters: int, kernel: int, side: Tensor, stride: int, **options
    ) -> Tensor:
        """A convolution that is added to a 1x1 projection of `side`."""
        fields, y = self.describe(x, filters, kernel, **options)
        parts = layer_of(self.describe(side, filters, 1, stride)[0]), layer_of(fields | _ADDS)
        if self.is_half and len(x.size) == 2 and x.channels > 32:
            self.layers[layer_of(fields | self.shortcut(side, y, stride), *parts)] += 1
        else:
            self.layers.update(parts)
        return y

    def mobile(
        self,
        x: Tensor,
        width: int,
        kernel: int,
        stride: int,
        activation: str,
        gate: tuple[int, str, str] | None = None,
        *,
        groups: int = 0,
        linear: bool = False,
    ) -> Tensor:
        """An expansion to `width` (0 for none), its depthwise convolution, and perhaps a gate.

        With `linear`, only the expansion has the activation.
        """
        joins = self.is_half and kernel in (3, 5)
        expansion, wide = self.describe(x, width, 1, 1, activation) if width else (None, x)
        window = (kernel, stride, "" if linear else activation)
        fields, y = self.describe(wide, wide.channels, *window, groups=groups or wide.channels)
        layers = [layer_of(fields)]
        if gate:
            hidden, first, second = gate
            squeeze, squeezed = self.describe(y.flat(), hidden, 1, 1, first)
            excite, _ = self.describe(squeezed, y.channels, 1, 1, second, exact=True)
            layers += [layer_of(squeeze), layer_of(excite)]
            fields |= {
                "squeeze": squeezed.channels,
                "squeeze_activation": first,
                "excite_activation": second,
            }
            layers = [layer_of(fields, *layers)] if joins else layers
        if expansion:
            layers.insert(0, layer_of(expansion))
            if joins and x.channels <= 192:
                fields |= {"expand": x.channels, "expand_activation": activation}
                fields["input_gap"] = x.gap
                layers = [layer_of(fields, *layers)]
        self.layers.update(layers)
        return y.read(input_gate=1) if gate else y


_ADDS = {"residual": "Add"}


def layer_of(fields: dict[str, object], *parts: Layer) -> Layer:
    names = _FIELDS.split()
    given = sorted(fields.items(), key=lambda field: names.index(field[0]))
    text = " ".join(
        f"{name}={value}"
        for name, value in given
        if value not in (_DEFAULTS.get(name, 0), "", _PLAIN_AXIS)
    )
    return Layer(text, parts)
