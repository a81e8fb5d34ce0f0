"""Resizes and pools match ONNX Runtime's kernels at ties and edges, on the CPU."""

import pytest

from tests.support.sweeps import SWEEPS, check_sweep


@pytest.mark.parametrize("library", [False, True], ids=["bodies", "kernels"])
@pytest.mark.parametrize("name", SWEEPS)
def test_every_small_geometry(name, library):
    for sweep in SWEEPS[name]():
        check_sweep(sweep, "cpu", library)
