"""The 8-bit layers: those of some float16 networks, as a quantized model would have them."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.costs.builder import Network
from benchmarks.costs.draw import ARCHITECTURES
from benchmarks.costs.layers import Layer, Workload
from onnxfuse.passes.quantized.weights import padded

# Each setting is SIZE:BATCH.
SETTINGS = {
    "resnet18": "224x224:1 224x224:32 256x256:128",
    "resnet50": "224x224:1 224x224:32 224x224:256 288x288:8 224x224:512",
    "resnext50": "224x224:1 224x224:32",
    "cspdarknet53": "224x224:32 416x416:2",
    "densenet121": "224x224:32",
    "mobilenet_v2": "224x224:1 224x224:32 320x320:64",
    "efficientnet_b0": "224x224:32",
    "vgg11": "160x160:6",
    "yolov8n": "640x640:1 640x640:8",
    "yolov8m": "512x512:12",
    "unet": "256x256:8",
    "resnet_v2": "256x256:24",
    "mnasnet": "288x288:6",
    "inception_v3": "299x299:16",
    "yolov4_tiny": "608x608:12",
    "retinanet": "800x1088:1",
}

_KEPT = {"constant", "batch", "channels", "filters", "groups", "h", "w", "residual"}
_SHORTCUT = {"shortcut", "shortcut_h", "shortcut_w"}
_RANGES = {"input_gap", "residual_gap", "output_gap"}
_CURVES = ("Silu", "HardSwish", "LeakyRelu", "Gelu")


def in_int8(layer: Layer, ranges: bool = False) -> Iterator[Layer]:
    given = dict(field.split("=") for field in layer.problem.split())
    parts = [each for part in layer.parts for each in in_int8(part)]
    if layer.parts and "shortcut" not in given:
        yield from parts
        return
    kept = _KEPT | _SHORTCUT | (_RANGES if ranges else set())
    fields = {name: value for name, value in given.items() if name in kept}
    channels, filters, groups = (int(given.get(n, 1)) for n in ("channels", "filters", "groups"))
    if channels <= 4 or "w" not in given or "transposed" in given:
        return
    fields |= {"channels": padded(channels), "filters": padded(filters)}
    if groups > 1:
        fields["groups"] = fields["channels"] * groups // channels
    # A Relu is left to saturation. After any other activation, padding needs its correction.
    if given.get("activation", "").startswith(_CURVES):
        fields |= {"activation": given["activation"], "borders": int(given["w"][-2:] != ":0")}
    text = " ".join(f"{name}={value}" for name, value in fields.items())
    yield Layer(f"type=i8 input_type=u8 output_type=u8 {text}", tuple(parts))


def with_summed(layer: Layer) -> list[Layer]:
    """A shortcut also comes as calibration makes it, which has no quick parts."""
    summed = layer.problem.replace(" shortcut=", " summed=1 shortcut=")
    return [layer, Layer(summed)] if summed != layer.problem else [layer]


def workloads() -> list[Workload]:
    found = []
    for name, settings in SETTINGS.items():
        for size, batch in (setting.split(":") for setting in settings.split()):
            network = Network(tuple(map(int, size.split("x"))), int(batch), "f16")
            ARCHITECTURES[name][0](network)
            counts: Counter[Layer] = Counter()
            for layer, count in network.layers.items():
                for each in in_int8(layer):
                    counts.update(dict.fromkeys(with_summed(each), count))
            found.append(Workload(f"{name} {size} batch {batch} i8", dict(counts)))
    return found
