"""The planner on the GPUs that people have, which needs none of them."""

import re

import numpy as np
import pytest

from benchmarks.costs import layers
from benchmarks.costs.library import Estimator, device_facts

# Capability, multiprocessors, shared KiB a block, L2 MiB, MHz and GB/s, from public listings.
CARDS = {
    "T4": (75, 40, 64, 4, 1590, 320),
    "A100": (80, 108, 163, 40, 1410, 2040),
    "A10": (86, 72, 99, 6, 1695, 600),
    "RTX 3090": (86, 82, 99, 6, 1695, 936),
    "Jetson AGX Orin": (87, 16, 163, 4, 1300, 205),
    "L4": (89, 58, 99, 48, 2040, 300),
    "L40S": (89, 142, 99, 96, 2520, 864),
    "RTX 4090": (89, 128, 99, 72, 2520, 1010),
    "H100": (90, 132, 227, 50, 1980, 3350),
    "B200": (100, 148, 227, 126, 1965, 8000),
    "RTX 5090": (120, 170, 99, 96, 2410, 1790),
}
PROBLEMS = sorted({problem for load in layers.read() for problem in load.problems()})


@pytest.mark.parametrize("card", CARDS)
def test_every_listed_layer_gets_a_tuned_kernel(card):
    capability, multiprocessors, shared, l2, megahertz, bandwidth = CARDS[card]
    device = {
        "name": card,
        "capability": capability,
        "multiprocessors": multiprocessors,
        "shared_bytes_per_block": shared << 10,
        "l2_bytes": l2 << 20,
        "clocks_per_microsecond": megahertz,
        "memory_bytes_per_microsecond": 1e3 * bandwidth,
    }
    family = {75: "sm75", 90: "sm90"}.get(capability, "sm80")
    absent = {"sm75": "direct|sm90|.*(bf16|tf32)", "sm80": "direct|sm90", "sm90": "direct"}[family]
    estimator = Estimator(device, family)
    names, values = list(estimator.candidates), estimator.terms.fitted[family]
    problems = [text for text in PROBLEMS if family != "sm75" or "bf16" not in text]
    chosen = {text: names[np.nanargmin(estimator(text, names, values))] for text in problems}
    assert len(chosen) > 3000
    assert [text for text, name in chosen.items() if re.match(absent, name)] == []


@pytest.mark.parametrize(
    ("setting", "family", "kibibytes"),
    [("sm80", "sm80", 163), ("sm86", "sm80", 99), ("sm75", "sm75", 64)],
)
def test_a_family_holds_the_device_to_its_shared_memory(setting, family, kibibytes, monkeypatch):
    monkeypatch.setenv("ONNXFUSE_FAMILY", "")
    own = device_facts()["shared_bytes_per_block"]
    monkeypatch.setenv("ONNXFUSE_FAMILY", setting)
    held = device_facts()
    assert (held["family"], held["shared_bytes_per_block"]) == (family, min(own, kibibytes << 10))
