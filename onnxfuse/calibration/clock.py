"""How long a quantized layer takes, on bytes and in float16."""

import contextlib
from typing import Any

from onnxfuse.analysis.channel_groups import is_depthwise
from onnxfuse.analysis.features import weight_shape
from onnxfuse.errors import OnnxfuseError
from onnxfuse.passes.quantized.layers import Layer
from onnxfuse.passes.quantized.weights import groups_to_merge, padded
from onnxfuse.runtime import native

_HALVES_IN_A_VECTOR = 8
# docs/cost-models.md gives the estimates' median error.
_MEASURED_DOUBT, _ESTIMATED_DOUBT = 1.03, 1.1


def has_gpu() -> bool:
    return native.info().device is not None


class Clock:
    """Microseconds. Raises `OnnxfuseError` without a library that has the CUDA kernels."""

    def __init__(self, may_measure: bool) -> None:
        """It estimates for this GPU, or for an H100 if there is none, unless it can measure."""
        facts = native.call("OnnxfuseDeviceFacts")
        self._measures = may_measure and has_gpu()
        self._bandwidth = float(facts["memory_bytes_per_microsecond"])
        self._times: dict[str, float] = {}
        #: The factor by which a time may be off.
        self.doubt = _MEASURED_DOUBT if self._measures else _ESTIMATED_DOUBT
        self.source = f"{'timed on' if self._measures else 'estimated for'} {facts['name']}"

    def on_bytes(self, layer: Layer, has_borders: bool, writes_bytes: bool) -> float:
        filters, *_, width = weight_shape(layer.conv)
        groups = layer.conv.attrs["group"]
        channels = padded(width * groups)
        if groups > 1:
            groups = channels // (width * (groups_to_merge(layer.conv) or 1))
        fields = {"type": "i8", "input_type": "u8", "output_type": "u8" if writes_bytes else "f16"}
        sizes = {"channels": channels, "filters": padded(filters), "groups": groups}
        return self._time(fields | sizes | _common(layer) | {"borders": int(has_borders)})

    def on_floats(self, layer: Layer, expansion: Layer | None = None) -> float:
        """With the 1x1 layer that feeds it, if that is given."""
        filters, *_, width = weight_shape(layer.conv)
        groups = layer.conv.attrs["group"]
        channels = width * groups
        if groups == 1 or (is_depthwise(layer.conv) and filters == channels):
            channels, filters = _whole_vectors(channels), _whole_vectors(filters)
            groups = channels if groups > 1 else 1
        fields = {"type": "f16", "input_type": "f16", **_common(layer)}
        fields |= {"channels": channels, "filters": filters, "groups": groups}
        if expansion is not None:
            fields["expand"] = _whole_vectors(weight_shape(expansion.conv)[-1])
            fields["expand_activation"] = _common(expansion)["activation"]
        return self._time(fields)

    def moving(self, size_bytes: float) -> float:
        """A kernel that only reads and writes that much. It starts as the smallest layer does."""
        launch = self._time({"type": "f16", "input_type": "f16", "channels": 8, "filters": 8})
        return launch + self.traffic(size_bytes)

    def traffic(self, size_bytes: float) -> float:
        return size_bytes / self._bandwidth

    def _time(self, fields: dict[str, Any]) -> float:
        """Of the kernel that the planner would choose."""
        problem = " ".join(f"{name}={value}" for name, value in fields.items())
        if problem not in self._times:
            measured = []
            with contextlib.suppress(OnnxfuseError):  # The layer may not fit the GPU's memory.
                measured = native.measure(problem) if self._measures else []
            times = [each.microseconds for each in measured if each.correct]
            self._times[problem] = (
                times[0] if times else native.candidates(problem)[0].predicted or 0
            )
        return self._times[problem]


def _whole_vectors(channels: int) -> int:
    return channels + -channels % _HALVES_IN_A_VECTOR


def _common(layer: Layer) -> dict[str, Any]:
    """The fields that do not depend on the type. A clamp costs nothing in either."""
    conv, activation = layer.conv, layer.activation
    (batch, *inputs, _), (_, *outputs, _) = conv.inputs[0].shape or (), conv.outputs[0].shape or ()
    steps = (conv.attrs[name][: len(inputs)] for name in ("strides", "dilations", "pads"))
    axes = zip(inputs, outputs, weight_shape(conv)[1:-1], *steps, strict=True)
    spelled = (activation.name, *activation.params) if activation else ("Identity",)
    return {
        "constant": 1,
        "batch": batch,
        **{n: ":".join(map(str, a)) for n, a in zip("dhw"[-len(inputs) :], axes, strict=True)},
        "activation": ":".join(map(str, spelled)),
        "residual": "None" if layer.residual is None else "Add",
    }
