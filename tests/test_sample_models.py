"""The committed sample models are the ones that their generator builds."""

from pathlib import Path

import onnx
import pytest

from sample_models import generate


@pytest.mark.parametrize("name", generate.BUILDERS)
def test_the_saved_sample_is_valid_and_current(sample, name):
    saved = onnx.load(Path(generate.__file__).with_name(f"{name}.onnx"))
    onnx.checker.check_model(saved, full_check=True)
    assert saved.graph == sample(name).graph, "run sample_models/generate.py"
