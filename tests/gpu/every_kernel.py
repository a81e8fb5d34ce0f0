"""Launches every convolution kernel on small problems, with no reference, for compute-sanitizer.

    compute-sanitizer --tool racecheck python -m tests.gpu.every_kernel [SHARE SHARES]

Each kernel gets the smallest problems that show it something new. Several processes can each take
a share, counted from 0.
"""

import dataclasses
import functools
import itertools
import math
import sys
from collections import defaultdict

from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import native
from tests.gpu.test_byte_kernels import byte_results, stem_results
from tests.gpu.test_chain_kernels import Trial
from tests.gpu.test_kernels import outputs
from tests.support import (
    byte_cases,
    chain_cases,
    conv_shapes,
    conv_shapes_passes,
    conv_shapes_patch,
    conv_shapes_thin,
    mobile_cases,
)
from tests.support.conv_cases import Case, make_operands

MODULES = (conv_shapes, conv_shapes_passes, conv_shapes_patch, conv_shapes_thin)
# These change the arithmetic alone, and so no access to memory.
ARITHMETIC = {"activation", "activation2", "expand_activation", "bias", "constant"}


def listed_cases():
    lists = [value for module in MODULES for value in vars(module).values() if type(value) is list]
    cases = {case for each in lists for case in each if isinstance(case, Case)}
    return {case.but(type=kind) for case in cases for kind in ("f16", "bf16", "tf32", "f32")}


def traits(case):
    fields = (field for field in dataclasses.fields(case) if field.name not in ARITHMETIC)
    used = {field.name for field in fields if getattr(case, field.name) != field.default}
    # The 16-bit types share their code.
    return {"size"} if case.type == "bf16" else {*used, len(case.size)}


def byte_traits(case):
    return traits(case.layer) | {name for name in ("input_zero", "halves") if getattr(case, name)}


def chosen(cases, traits_of, layer_of=lambda case: case):
    """Each problem, with the kernels that it is to run on."""
    seen = defaultdict(set)

    def size(case):
        return math.prod(layer_of(case).output_shape) * layer_of(case).channels, case.text

    for case in sorted(cases, key=size):
        try:
            names = [kernel.name for kernel in native.candidates(case.text)]
        except OnnxfuseError:  # not a problem in this type, or in this family
            continue
        if new := [name for name in names if not traits_of(case) <= seen[name]]:
            for name in new:
                seen[name] |= traits_of(case)
            yield case, new


def run_floats(case, names):
    return [name for name, _, _ in outputs(case, make_operands(case), only=names)]


def run_bytes(case, names):
    return [name for name, _ in byte_results(case, byte_cases.make_operands(case)[0], names)]


def run_stem(case, source):
    return stem_results(case, source, writes_bytes=source != "f16")[0]


def run_chain(chain):
    trial = Trial(chain)
    return [trial.run(kernel.name) for kernel in native.kernels(chain.text)]


def work():
    """Each problem's text, and what runs it."""
    for case, names in chosen(listed_cases(), traits):
        yield case.text, functools.partial(run_floats, case, names)
    small = [case for case in byte_cases.CASES if case.layer.batch < 10]
    for case, names in chosen(small, byte_traits, lambda case: case.layer):
        yield case.text, functools.partial(run_bytes, case, names)
    for case, source in itertools.product(byte_cases.STEMS, ("u8", "f16", "f32")):
        yield f"{case.text}, from {source}", functools.partial(run_stem, case, source)
    for chain in chain_cases.typed(chain_cases.CHAINS, ("f16", "i8")) + chain_cases.GROWTHS[:5]:
        yield chain.text, functools.partial(run_chain, chain)
    for chain in mobile_cases.BLOCKS + mobile_cases.SAMPLES:
        yield chain.text, functools.partial(run_chain, chain)


def main(share=0, shares=1):
    own = list(work())[share::shares]
    for done, (text, run) in enumerate(own, 1):
        print(f"{done} of {len(own)}: {len(run())} kernels on {text}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
