"""Draws layers.txt from the architectures' stages: `python -m benchmarks.costs.draw`."""

from collections.abc import Iterator
from functools import partial

from benchmarks.costs import classifiers, layers, others
from benchmarks.costs.builder import Network

# Each setting is SIZE:BATCH[:PRECISION]. The benchmarks' own settings come first.
ARCHITECTURES = {
    "resnet18": (classifiers.resnet18, "224x224:1 224x224:32 256x256:8 160x160:64:tf32 96x96:4"),
    "resnet50": (
        classifiers.resnet50,
        "224x224:1 224x224:32 224x224:1:tf32 224x224:32:tf32 288x288:8 160x160:128 256x256:2:f32",
    ),
    "resnext50": (classifiers.resnext50, "224x224:1 224x224:32 256x256:8 192x192:4:tf32"),
    "resnet_v2": (classifiers.resnet_v2, "320x320:2 256x256:24:bf16 192x192:8:tf32"),
    "cspdarknet53": (classifiers.cspdarknet53, "224x224:1 224x224:32 416x416:2 256x256:4:tf32"),
    "densenet121": (classifiers.densenet, "224x224:1 224x224:32 256x256:8"),
    "densenet_bc": (
        partial(classifiers.densenet, growth=48, depths=(4, 6, 6)),
        "320x320:2 192x192:48 160x160:8:tf32",
    ),
    "mobilenet_v1": (classifiers.mobilenet_v1, "192x192:1 160x160:64 300x300:4:tf32"),
    "mobilenet_v2": (classifiers.mobilenet_v2, "224x224:1 224x224:32 320x320:4 192x192:16:tf32"),
    "mobilenet_v3": (classifiers.mobilenet_v3, "224x224:1 224x224:32 256x256:8 160x160:1:tf32"),
    "mnasnet": (classifiers.mnasnet, "224x224:1 224x224:32 288x288:6:bf16"),
    "efficientnet_b0": (classifiers.efficientnet_b0, "224x224:1 224x224:32 260x260:8 192x192:96"),
    "efficientnet_v2": (classifiers.efficientnet_v2, "384x384:1 300x300:16"),
    "regnet_y": (classifiers.regnet_y, "224x224:1 224x224:32 288x288:4:tf32"),
    "regnet_x": (classifiers.regnet_x, "256x256:1 192x192:48 320x320:6"),
    "shufflenet_v2": (classifiers.shufflenet_v2, "224x224:1 224x224:32 256x256:8"),
    "xception": (classifiers.xception, "224x224:1 224x224:32 299x299:6"),
    "vgg11": (classifiers.vgg11, "224x224:1 224x224:32 160x160:6:tf32 96x96:4:f32"),
    "inception_v3": (classifiers.inception_v3, "299x299:1 299x299:32 331x331:6:tf32"),
    "convnext": (classifiers.convnext, "224x224:8 288x288:1 256x256:48:bf16 192x192:4:tf32"),
    "squeezenet": (classifiers.squeezenet, "227x227:1 259x259:32 195x195:8:tf32"),
    "iresnet": (classifiers.iresnet, "112x112:1 96x96:64 128x128:8:tf32"),
    "yolov8n": (others.yolov8, "640x640:1 640x640:8 384x640:2:tf32"),
    "yolov8m": (partial(others.yolov8, base=48), "736x1280:1 512x512:12"),
    "yolov4_tiny": (others.yolov4_tiny, "416x416:1 608x608:12 320x320:2:tf32"),
    "text_detector": (others.text_detector, "640x640:1 736x960:6"),
    "retinanet": (others.retinanet, "800x1088:1 512x512:8 640x640:2:tf32"),
    "deeplab": (others.deeplab, "512x512:4 384x384:1"),
    "hrnet": (others.hrnet, "256x192:1 384x288:24 512x512:2:tf32"),
    "lite_segmenter": (others.lite_segmenter, "512x1024:1 360x480:16 256x256:4:tf32"),
    "unet": (others.unet, "256x256:8 384x384:1 160x160:2:tf32 128x128:1:f32"),
    "unet3d": (partial(others.unet, widths=(32, 64, 128, 256), inputs=4), "64x80x80:1 32x48x48:2"),
    "vae_decoder": (others.vae_decoder, "40x40:1 16x24:3:bf16 16x16:1:tf32"),
    "esrgan": (others.esrgan, "128x128:1 90x160:4 48x48:1:tf32"),
    "style_transfer": (others.style_transfer, "512x512:1 256x320:6 240x240:1:tf32"),
    "r3d18": (others.r3d18, "16x112x112:4 8x128x128:1 8x96x96:2:tf32"),
    "x3d": (others.x3d, "16x160x160:1 8x192x192:8"),
    "hifigan": (others.hifigan, "400:1 150:8 200:1:tf32"),
    "wav2vec2": (others.wav2vec2, "80000:1 48000:8 32000:2:tf32"),
    "conformer": (others.conformer, "1500:1 1000:32 800:4:tf32"),
}

# No fit sees these, and its report is of them.
HELD_OUT = {
    *("resnet_v2", "mnasnet", "efficientnet_v2", "regnet_x", "inception_v3", "squeezenet"),
    *("yolov4_tiny", "hrnet", "retinanet", "esrgan", "x3d", "conformer"),
}

# How many times a workload counts in a fit, if not once. The suite's choices have also been timed
# inside their networks, which is better evidence than a layer timed alone.
IMPORTANCE = {
    f"{name} 224x224 batch {batch} {precision}": 4
    for name in (
        *("resnet18", "resnet50", "resnext50", "cspdarknet53", "densenet121"),
        *("mobilenet_v2", "mobilenet_v3", "efficientnet_b0"),
    )
    for batch, precision in ((1, "f16"), (32, "f16"), (32, "i8"), (256, "i8"), (512, "i8"))
}


def workloads() -> Iterator[layers.Workload]:
    for name, (stages, settings) in ARCHITECTURES.items():
        for setting in settings.split():
            size, batch, precision, *_ = (*setting.split(":"), "f16")
            network = Network(tuple(map(int, size.split("x"))), int(batch), precision)
            stages(network)
            yield layers.Workload(f"{name} {size} batch {batch} {precision}", dict(network.layers))


if __name__ == "__main__":
    layers.PATH.write_text(layers.to_text(workloads()))
