"""Blocks as lists of steps: their text, their parts, and the ones that the optimizer forms."""

import pytest

import onnxfuse
from onnxfuse.errors import OnnxfuseError
from onnxfuse.runtime import native
from tests.native.harness import open_session
from tests.native.test_kernel_table import on_hopper
from tests.support import block_graphs, chain_graphs, quantized_graphs
from tests.support.conv_cases import Case
from tests.support.families import hold_to
from tests.support.graphs import build, feeds

needs_hopper = pytest.mark.skipif(not on_hopper(), reason="only Hopper runs blocks whole")


def best(problem):
    return native.candidates(str(problem))[0].predicted


def apart(problem):
    (entry,) = (entry for entry in native.candidates(str(problem)) if entry.name == native.APART)
    return entry.predicted


def traced(model, precision="fp16"):
    session = open_session(onnxfuse.optimize(model, precision=precision).model)
    with native.trace() as launches:
        session.run(None, feeds(model, block_graphs.SIZES))
    return launches


def test_apart_is_priced_as_the_best_of_each_part():
    expansion = Case(8, (14, 14), 24, 144, activation="Relu")
    rest = Case(8, (14, 14), 144, 144, 3, pad=1, groups=144, squeeze=6)
    block = rest.but(expand=24, expand_activation="Relu")
    assert apart(block) == pytest.approx(best(expansion) + best(rest), rel=1e-4)


def test_a_chain_that_no_kernel_declares_runs_as_its_parts():
    layers = [Case(8, (14, 14), c, k, 3, pad=1) for c, k in [(16, 64), (64, 32), (32, 8)]]
    chain = " then ".join(map(str, layers))
    assert native.kernels(chain) == []
    assert apart(chain) == pytest.approx(sum(map(best, layers)), rel=1e-4)


@needs_hopper
def test_a_kernel_matches_a_list_however_it_is_spelled():
    depthwise = Case(8, (14, 14), 144, 144, 3, pad=1, groups=144)
    chain = f"{Case(8, (14, 14), 24, 144)} then {depthwise}"
    assert native.kernels(chain) == native.kernels(depthwise.but(expand=24).text) != []


def test_the_trace_names_the_blocks_that_a_launch_is_a_part_of():
    parts = [launch for launch in traced(block_graphs.mobile()) if launch.op == "MobileConv"]
    assert [part.kernel for part in parts] == [
        *["cpu_conv"] * 2,
        "cpu_global_pool",
        *["cpu_conv"] * 2,
    ]
    whole, rest = parts[1].blocks
    assert [part.blocks for part in parts] == [(whole,), *[(whole, rest)] * 4]
    assert whole.replace(" expand=8 expand_activation=HardSwish", "") == rest
    assert (
        rest == f"{parts[1].problem} squeeze=10 squeeze_activation=Relu excite_activation=Sigmoid"
    )


def stem(channels):
    body = """
        c = Conv <strides = [2, 2], pads = [3, 3, 3, 3]> (x, w)
        y = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (c)
    """
    return build(body, f"float[N,{channels},H,W] x", w=(64, channels, 7, 7))


def shortcut(channels):
    body = """
        t = Conv (x, w0)
        u = Conv (x, w1)
        r = Relu (t)
        s = Relu (u)
        main = Conv (r, w)
        side = Conv (s, ws)
        y = Add (side, main)
    """
    first, second = (channels, 3, 1, 1), (64, channels, 1, 1)
    return build(body, block_graphs.IMAGE, w0=first, w1=first, w=second, ws=second)


def expansion(channels, size, stride, group):
    body = f"""
        t = Conv (x, w0)
        r = Relu (t)
        e = Conv (r, we)
        wide = Relu (e)
        y = Conv <group = {256 // group}, strides = [{stride}, {stride}]> (wide, wd)
    """
    weights = {"w0": (channels, 3, 1, 1), "we": (256, channels, 1, 1)}
    return build(body, block_graphs.IMAGE, wd=(256, group, size, size), **weights)


@needs_hopper
@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (stem, [(1,), (3,), (4,)]),
        (shortcut, [(32,), (40,), (64,)]),
        (
            expansion,
            [
                (8, 3, 1, 1),
                (192, 5, 2, 8),
                (256, 3, 2, 1),
                (8, 7, 1, 1),
                (8, 3, 3, 1),
                (8, 3, 1, 16),
            ],
        ),
    ],
    ids=["stem", "shortcut", "expansion"],
)
def test_the_optimizer_forms_only_blocks_that_some_kernel_runs(make, sizes):
    """On both sides of each of the optimizer's limits."""
    blocks = {block for size in sizes for launch in traced(make(*size)) for block in launch.blocks}
    assert blocks
    assert [block for block in blocks if not native.kernels(block)] == []


@pytest.mark.parametrize("family", ["", "sm86"])
def test_the_optimizer_forms_only_dense_chains_that_some_kernel_runs(family, monkeypatch):
    hold_to(family, monkeypatch)
    models = [(make(), "fp16") for make in chain_graphs.MODELS.values()]
    launches = [
        launch
        for model in [*models, (chain_graphs.exact_bottlenecks(), "keep")]
        for launch in traced(*model)
    ]
    chains = {launch.blocks[0] for launch in launches if launch.op == "ConvChain"}
    dense = [chain for chain in chains if "groups=" not in chain]
    if family or not on_hopper():
        dense = [chain for chain in dense if "input_affine" not in chain]
    assert len(dense) > 10
    assert [chain for chain in dense if not native.kernels(chain)] == []


@pytest.mark.parametrize("family", ["", "sm86", "sm75"])
@pytest.mark.parametrize("summed", [False, True])
def test_some_kernel_runs_an_8_bit_shortcut(summed, family, monkeypatch):
    hold_to(family, monkeypatch)
    model = quantized_graphs.exact_shortcut(summed)
    [block] = {block for launch in traced(model, "int8") for block in launch.blocks}
    assert native.kernels(block)


@pytest.mark.parametrize("kernel", [(3, 3), (5, 5), (7, 7), (3, 5)])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 1), (1, 8), (1, 9), (2, 2)])
def test_8_bit_groups_are_merged_unless_the_depthwise_kernel_takes_them(kernel, stride, dilation):
    steps = {"strides": [stride] * 2, "dilations": [dilation] * 2}
    model = quantized_graphs.exact_layer((56, 56), 32, 32, kernel, 0, group=32, **steps)
    problem = next(
        each.problem for each in traced(model, "int8") if "type=i8" in (each.problem or "")
    )
    best = native.kernels(problem)[0].name
    assert "_i8_" in best
    assert ("depthwise" in best) == (
        max(kernel) == min(kernel) < 7 and stride * dilation in (1, 2, 8)
    )


@pytest.mark.parametrize(
    ("name", "message"), [("bias", "'bias' names no operand"), ("expand.W", "no step 'expand'")]
)
def test_an_operand_that_the_problem_lacks_is_refused(name, message):
    with pytest.raises(OnnxfuseError, match=message):
        native.launch("batch=1", "direct", {name: 256})


@pytest.mark.parametrize("problem", ["batch=1", "expand=0 squeeze=2", "expand=8 shortcut=8"])
def test_a_list_of_buffers_may_hold_some_for_steps_that_the_problem_lacks(problem):
    """Every operand is bound before the GPU, or else the kernel's name, is found wanting."""
    with pytest.raises(OnnxfuseError, match=r"CUDA failed|'none' cannot run"):
        native.launch(problem, "none", [256] * native.LAUNCH_BUFFER_COUNT)
