"""The optimizer's part, which many processes run and so must not import torch."""

from pathlib import Path

import onnx

import onnxfuse


def optimize(source: Path, shape: tuple[int, ...], precision: str, target: Path) -> None:
    model = onnx.load(source)
    given = model.graph.input[0]
    given.type.tensor_type.shape.dim[0].dim_value = shape[0]
    onnx.save(
        onnxfuse.optimize(model, precision=precision, shapes={given.name: shape}).model, target
    )
