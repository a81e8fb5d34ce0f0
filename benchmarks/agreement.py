"""How often a calibrated ResNet-50 gives the float32 model's class, on photos that it has not seen.

    python -m benchmarks.agreement FOLDER

The folder holds photos of 224x224. Every fifth calibrates, and the others judge. This needs torch,
transformers and Pillow, downloads microsoft/resnet-50, and uses the GPU if there is one.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from PIL import Image

import onnxfuse
from onnxfuse.harness.runner import Runner
from onnxfuse.runtime.environment import resolve_device

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo(path: Path) -> dict[str, np.ndarray]:
    pixels = (np.asarray(Image.open(path).convert("RGB")) / 255 - MEAN) / DEVIATION
    return {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    photos = [photo(path) for path in sorted(parser.parse_args().folder.iterdir())]
    network = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    example, file = torch.from_numpy(photos[0]["x"]), io.BytesIO()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(network.eval(), (example,), file, dynamo=False, **options)
    model = onnx.load_from_string(file.getvalue())
    result = onnxfuse.optimize(model, precision="int8", calibration=photos[::5])
    del photos[::5]
    runner = Runner(result.model, device := resolve_device("auto"))
    with torch.no_grad():
        wanted = np.concatenate([network(torch.from_numpy(x["x"])).logits for x in photos])
    found = np.concatenate([scores for x in photos for scores in runner.run(x).values()])
    same = np.mean(found.argmax(1) == wanted.argmax(1))
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    print(f"{result.report.quantized_convs} convolutions in int8, on {device}")
    print(f"top-1 agreement {same:.2%} on {len(photos)} photos, relative error {error:.1%}")


if __name__ == "__main__":
    main()
