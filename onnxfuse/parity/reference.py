"""The true float32 answer, and how far the unfused model strays from it at a precision."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxfuse.files.protos import all_nodes
from onnxfuse.harness.inputs import Array, Feeds
from onnxfuse.harness.runner import Runner, runtime_errors
from onnxfuse.parity import probes
from onnxfuse.parity.compare import Noise, measure_noise

# One draw of the rounding errors can be small by luck, above all for an output of a few values.
_DITHERS = (1.0, 0.87, 0.74, 0.61)
_RANDOM_OPS = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"),
    *("RandomUniform", "RandomUniformLike"),
}


class Reference:
    """The original model in float32 on the CPU, with `extra_outputs` exposed as well."""

    def __init__(self, original: onnx.ModelProto, extra_outputs: Sequence[str] = ()) -> None:
        self._model = probes.with_outputs(probes.widened(original), extra_outputs)
        self._runner = Runner(self._model, "cpu")

    def run(self, feeds: Feeds) -> dict[str, Array]:
        return flatten(self._runner.run(_widened(feeds)))

    def random_outputs(self, feeds: Feeds, expected: Mapping[str, Array]) -> set[str]:
        """The outputs that differ from one run to the next."""
        if not any(_may_be_random(node) for node in all_nodes(self._model)):
            return set()
        repeats = [self.run(feeds) for _ in range(3)]
        return {
            name
            for name, array in expected.items()
            if not all(_identical(array, again.get(name)) for again in repeats)
        }

    def noise(
        self, feeds: Feeds, expected: Mapping[str, Array], precision: str
    ) -> dict[str, Noise]:
        with runtime_errors():
            rounded = probes.with_rounding(self._model, probes.ARITHMETIC[precision])
        runner = Runner(rounded, "cpu")
        noise = dict.fromkeys(expected, Noise())
        for dither in _DITHERS:
            dithered = {**_widened(feeds), probes.DITHER_INPUT: np.array(dither, np.float32)}
            for name, array in flatten(runner.run(dithered)).items():
                if name in expected:
                    noise[name] = noise[name].worst(measure_noise(expected[name], array))
        return noise


def flatten(results: Mapping[str, Any]) -> dict[str, Array]:
    """Spreads sequences and maps into arrays named `output[key]`."""
    arrays: dict[str, Array] = {}
    for name, value in results.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            arrays[f"len({name})"] = np.array(len(value))
            arrays.update(flatten({f"{name}[{key}]": item for key, item in items}))
        else:
            arrays[name] = np.asarray([] if value is None else value)
    return arrays


def _widened(feeds: Feeds) -> Feeds:
    return {
        name: array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array
        for name, array in feeds.items()
    }


def _may_be_random(node: onnx.NodeProto) -> bool:
    return node.op_type in _RANDOM_OPS or (node.op_type == "Dropout" and len(node.input) > 2)


def _identical(first: Array, second: Array | None) -> bool:
    return second is not None and np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
