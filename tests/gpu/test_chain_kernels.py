"""Every kernel for chains, link by link against float64, or against exact integers."""

import numpy as np
import pytest

from onnxfuse.runtime import native
from tests.gpu.device_memory import Buffer
from tests.gpu.test_kernels import FLOAT32_ERROR, GUARD_BYTES, epsilon, wrong_elements
from tests.support import byte_cases, conv_cases
from tests.support.chain_cases import CHAINS, GROWTHS, LONG_CHAINS, typed
from tests.support.families import hold_to, skip_bf16_on_turing, skip_without_hopper

pytestmark = pytest.mark.gpu

_FLOAT32 = ("bias", "expand_b", "squeeze_b", "excite_b", "input_scale", "input_shift")


class FloatLayer:
    POISON = np.nan

    def __init__(self, case, seed):
        self.case, self.given = case, conv_cases.make_operands(case, seed)
        self.type = conv_cases.TYPES[case.type]
        self.operands = {
            conv_cases.LAUNCH_NAMES.get(name, name): values.astype(
                "f" if name in _FLOAT32 else self.type
            )
            for name, values in self.given.items()
            if values is not None
        }

    def meant(self, x):
        given = self.given | {"x": x.astype(np.float64)}
        if self.case.input_affine:  # whose result is rounded, and here is not exact
            x = x.astype("f") * self.operands["input_scale"] + self.operands["input_shift"]
            given |= {
                "x": self.stored(x).astype(np.float64),
                "input_scale": None,
                "input_shift": None,
            }
        return conv_cases.reference(self.case, given)

    def stored(self, y):
        return y.astype(self.type)

    def wrong(self, actual, meant, is_exact):
        # An input that was not stored may have been rounded the other way.
        is_exact &= self.case.activation in conv_cases.INPUT_ACTIVATIONS
        return wrong_elements(actual, meant, FLOAT32_ERROR if is_exact else 2 * epsilon(self.case))


class ByteLayer:
    POISON = 101

    def __init__(self, case, seed):
        self.case, self.type = case, np.float16 if case.halves else np.uint8
        self.given, self.bias = byte_cases.make_operands(case, seed)
        self.operands = {name: each for name, each in self.given.items() if each is not None}

    def meant(self, x):
        return byte_cases.values(self.case, self.given | {"X": x}, self.bias)

    def stored(self, y):
        return byte_cases.stored(self.case, y)

    def wrong(self, actual, meant, is_exact):
        return byte_cases.wrong_elements(self.case, actual, meant)


def _name(step, operand):
    side, _, operand = operand.rpartition(".")
    return f"{'_'.join(filter(None, (step, side)))}.{operand}".lstrip(".")


class Trial:
    """A chain's operands on the GPU. Each result lies in a tensor with its reader's other input."""

    def __init__(self, chain):
        kind = ByteLayer if chain.type == "i8" else FloatLayer
        self.chain, self.layers = chain, [kind(case, i) for i, case in enumerate(chain.cases)]
        self.inputs, self.results, self.addresses = [], [], {}
        for i, (link, layer) in enumerate(zip(chain.links, self.layers, strict=True)):
            step = f"conv{i + 1}" * (i + 1 < len(self.layers))
            gaps = {"X": link.layer.input_gap, "Z": link.layer.residual_gap}
            for name, values in layer.operands.items():
                if name != "X" or i == 0:
                    margin = [*[(0, 0)] * (values.ndim - 1), (0, gaps.get(name, 0))]
                    self.inputs.append(
                        Buffer.holding(np.pad(values, margin, constant_values=kind.POISON))
                    )
                    self.addresses[_name(step, name)] = self.inputs[-1].address
            wide, own, _ = self.tensor(i)
            self.results.append(Buffer(wide.nbytes + GUARD_BYTES))
            if link.stored or link.layer.output_gap or not step:
                address = self.results[-1].address + own.start * wide.itemsize
                self.addresses[_name(step, "Y")] = address

    def tensor(self, i):
        """What link i writes into, as it is beforehand; the link's channels; and its reader's."""
        made, layer = self.chain.links[i].layer, self.layers[i]
        shape = (*made.output_shape[:4], made.filters + made.output_gap)
        wide, own, read = np.full(shape, layer.POISON, layer.type), slice(0, made.filters), None
        if i + 1 < len(self.layers):
            reader = self.chain.links[i + 1]
            own, read = (
                slice(max(start, 0), max(start, 0) + count)
                for start, count in (
                    (reader.offset, made.filters),
                    (-reader.offset, reader.layer.channels),
                )
            )
            wide[..., read] = self.layers[i + 1].operands["X"]
            wide[..., own] = layer.POISON
        return wide, own, read

    def run(self, kernel):
        """The tensors afterwards."""
        before = [self.tensor(i)[0] for i in range(len(self.layers))]
        for buffer, wide in zip(self.results, before, strict=True):
            buffer.poison()
            buffer.write(wide)
        native.launch(self.chain.text, kernel, self.addresses)
        for buffer, wide in zip(self.results, before, strict=True):
            guard = buffer.read(np.uint8, GUARD_BYTES, at=wide.nbytes)
            assert (guard == 0xFF).all(), f"{kernel} wrote past the end"
        return [
            b.read(wide.dtype, wide.shape) for b, wide in zip(self.results, before, strict=True)
        ]

    def faults(self, tensors):
        x, is_exact = self.layers[0].operands["X"], True
        for i, (link, layer, actual) in enumerate(
            zip(self.chain.links, self.layers, tensors, strict=True)
        ):
            wide, own, read = self.tensor(i)
            meant, is_stored = layer.meant(x), link.stored or read is None
            wide[..., own] = actual[..., own]
            if wide.tobytes() != actual.tobytes():
                yield f"link {i} wrote outside its range"
            if is_stored and len(wrong := layer.wrong(actual[..., own], meant, is_exact)):
                at = tuple(wrong[0].tolist())
                yield f"link {i}: {len(wrong)} wrong; at {at}, {wide[..., own][at]} for {meant[at]}"
            if not is_stored:
                wide[..., own] = layer.stored(meant)
            x, is_exact = wide[..., read or own], is_stored or i == 0


def check(chain):
    if chain.type == "bf16":
        skip_bf16_on_turing()
    trial, faults, accepted = Trial(chain), [], set()
    names = [kernel.name for kernel in native.kernels(chain.text)]
    for name in names:
        tensors = trial.run(name)
        bits = b"".join(tensor.tobytes() for tensor in tensors)
        if bits != b"".join(tensor.tobytes() for tensor in trial.run(name)):
            faults.append(f"{name} does not repeat its result")
        if bits not in accepted:
            faults += [f"{name}: {fault}" for fault in trial.faults(tensors)]
            accepted.add(bits)
    assert not faults, "\n".join([chain.text, *faults])
    return names


@pytest.mark.parametrize("family", ["", "sm86", "sm75"])
@pytest.mark.parametrize("chain", typed(CHAINS))
def test_chains(chain, family, monkeypatch):
    hold_to(family, monkeypatch)
    if chain.type == "bf16":
        skip_without_hopper()
    names = check(chain)
    if native.call("OnnxfuseDeviceFacts")["family"] == "sm90":
        assert any(name.startswith("sm90") for name in names), names
    # Turing's shared memory cannot hold so wide a shortcut.
    fits = family != "sm75" or chain.type == "i8" or chain.links[1].layer.shortcut < 256
    assert any(name.startswith("sm80") for name in names) == (fits and chain.type != "bf16"), names


@pytest.mark.parametrize("chain", typed(LONG_CHAINS, ("f16", "i8")))
def test_blocks_that_take_several_tiles(chain):
    assert check(chain)


@pytest.mark.parametrize("chain", typed(GROWTHS, ("f16", "bf16")))
def test_growth(chain):
    skip_without_hopper()
    assert any(name.endswith("growth") for name in check(chain))


@pytest.mark.parametrize("chain", typed(CHAINS[:3] + CHAINS[15:17], ("f16", "i8")))
def test_whole_and_apart_agree(chain):
    results = native.measure(chain.text)
    assert len(results) > 1
    assert [result.name for result in results if not result.correct] == []
