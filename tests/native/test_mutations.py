"""Seeded mutations of saved models run or fail cleanly on the CPU kernels, under sanitizers.

Set ONNXFUSE_SANITIZED_LIBRARY to a build with ONNXFUSE_SANITIZE (see docs/building.md), and
ONNXFUSE_MUTATION_SEED to try other mutations.
"""

import copy
import os
import random
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from sample_models.generate import BUILDERS
from tests.native.cases import GROUPS, make_cases
from tests.native.harness import DTYPES, build_model
from tests.native.mutations import mutate
from tests.native.separate_process import run_separately

pytestmark = pytest.mark.skipif(
    "ONNXFUSE_SANITIZED_LIBRARY" not in os.environ,
    reason="set ONNXFUSE_SANITIZED_LIBRARY to a build with AddressSanitizer",
)

SEED = int(os.environ.get("ONNXFUSE_MUTATION_SEED", "0"))


def run_sanitized(jobs):
    library = os.path.abspath(os.environ["ONNXFUSE_SANITIZED_LIBRARY"])
    # The sanitizer must be loaded first, and needs the C++ runtime to follow exceptions.
    linked = subprocess.check_output(["ldd", library], text=True)
    preloaded = [re.search(rf"=> (\S*/lib{name}\.so\S*)", linked) for name in ("asan", r"stdc\+\+")]
    assert all(preloaded), f"{library} was not built by GCC with ONNXFUSE_SANITIZE"
    return run_separately(
        jobs,
        library,
        LD_PRELOAD=" ".join(match[1] for match in preloaded),
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=16",
    )


def run_mutants(pick, originals):
    """Runs a mutant of each `(model, feeds)`. Returns how many ran and the library's errors."""
    jobs = []
    for original, feeds in originals:
        model = copy.deepcopy(original)
        jobs.append((mutate(pick, model), model.SerializeToString(), feeds))
    errors = [outcome for outcome in run_sanitized(jobs) if isinstance(outcome, str)]
    return len(jobs) - len(errors), [error for error in errors if "onnxfuse: " in error]


def test_mutants_of_single_nodes():
    pick, originals = random.Random(SEED), []
    for group in GROUPS:
        cases = [case for dtype in DTYPES.values() for case in make_cases(group, dtype)]
        small = [case for case in cases if all(np.size(x) < 4000 for x in case.inputs)]
        for case in pick.choices(small, k=150):
            originals.append(build_model([replace(case, constant=range(len(case.inputs)))]))
    ran, errors = run_mutants(pick, originals)
    # Otherwise the mutations would not reach the kernels, or the checks ahead of them.
    assert min(ran, len(errors)) > len(originals) / 5


def test_mutants_of_optimized_models(fused_sample):
    feeds = {"image": np.ones((1, 3, 16, 16), np.float32)}
    models = [fused_sample(name, precision) for name in BUILDERS for precision in ("keep", "fp16")]
    ran, errors = run_mutants(random.Random(SEED), [(model, feeds) for model in models] * 8)
    assert ran > 0 and len(errors) > 0
