"""Small seeded models for four tasks, ending as real ones do, and faults to plant in them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxfuse.files.protos import copy_of
from sample_models.generate import INPUT, Network


def _ints(net, *values):
    return net.constant(values, np.int64)


def _results(net, op, count, *inputs, **attributes):
    outputs = [f"{op.lower()}_{len(net.nodes)}_{index}" for index in range(count)]
    net.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
    net.channels.update(dict.fromkeys(outputs, 1))
    return outputs


def _finish(net, integers=(), **outputs):
    for name, tensor in outputs.items():
        outputs[name] = (net.op("Identity", tensor), None)
    model = net.finish(**outputs)
    for value in model.graph.output:
        if value.name in integers:
            value.type.tensor_type.elem_type = TensorProto.INT64
    return model


def _trunk(net, activation):
    x = net.block(net.block(INPUT, 16, 3, activation, stride=2), 24, 3, activation, stride=2)
    return net.op("Add", x, net.block(x, 24, 3, activation))


def classifier(seed, ending="label"):
    net = Network("classifier", seed)
    logits = net.classify(_trunk(net, "Relu"), 40)
    if ending == "logits":
        return _finish(net, logits=logits)
    return _finish(net, ["label"], label=net.op("ArgMax", net.op("Softmax", logits), axis=1))


def detector(seed, ending="suppressed", threshold=0.55):
    """Boxes are in pixels, so they are some hundred times larger than the scores."""
    net = Network("detector", seed)
    x = _trunk(net, "Silu")

    def head(channels):
        y = net.op("Reshape", net.conv(x, channels, 1, bias=True), _ints(net, 0, channels, -1))
        return net.op("Sigmoid", y)

    boxes = net.op("Mul", head(4), net.constant([[900], [600], [90], [60]]))
    scores = head(3)
    if ending == "raw":
        return _finish(net, predictions=net.op("Concat", boxes, scores, axis=1))
    boxes = net.op("Transpose", boxes, perm=[0, 2, 1])
    if ending == "top":
        best = net.op("ReduceMax", scores, axes=[1], keepdims=0)
        best, rows = _results(net, "TopK", 2, best, _ints(net, 20))
        rows = net.op("Unsqueeze", rows, _ints(net, 2))
        return _finish(net, scores=best, boxes=net.op("GatherND", boxes, rows, batch_dims=1))
    if ending == "masked":
        best = net.op("Reshape", net.op("ReduceMax", scores, axes=[1]), _ints(net, -1))
        mask = net.op("Greater", best, net.constant(threshold))
        chosen = net.op("Compress", net.op("Reshape", boxes, _ints(net, -1, 4)), mask, axis=0)
        return _finish(net, boxes=net.op("Mul", chosen, net.constant(0.5)))
    limits = (_ints(net, 50), net.constant([0.45]), net.constant([threshold]))
    kept = net.op("NonMaxSuppression", boxes, scores, *limits, center_point_box=1)
    chosen = net.op("GatherND", boxes, net.op("Gather", kept, _ints(net, 0, 2), axis=1))
    count = net.op("Gather", net.op("Shape", kept), _ints(net, 0))
    return _finish(net, ["count"], count=count, boxes=net.op("Mul", chosen, net.constant(0.5)))


def segmenter(seed, ending="labels"):
    net = Network("segmenter", seed)
    logits = net.conv(_trunk(net, "HardSwish"), 5, 1, bias=True)
    logits = net.op("Resize", logits, "", net.constant([1, 1, 4, 4]), mode="linear")
    if ending == "labels":
        return _finish(net, ["labels"], labels=net.op("ArgMax", logits, axis=1, keepdims=0))
    mask = net.op("Greater", net.op("Sigmoid", logits), net.constant(0.5))
    return _finish(net, mask=net.op("Cast", mask, to=TensorProto.FLOAT))


def speech(seed, ending="wave"):
    """Encodes a waveform, rounds a duration up, and decodes that many frames."""
    net = Network("speech", seed)
    net.channels[INPUT] = 1

    def conv(x, channels, size, stride=1):
        weight = net.weight((channels, net.channels[x], size), net.channels[x] * size, 1.3)
        return net.op("Conv", x, weight, net.bias(channels), channels=channels, strides=[stride])

    x = net.op("LeakyRelu", conv(net.op("LeakyRelu", conv(INPUT, 16, 40, 20)), 16, 16, 8))
    durations = net.op("Ceil", net.op("Mul", net.op("Sigmoid", conv(x, 1, 1)), net.constant(9.0)))
    frames = net.op("Mul", net.op("ReduceMean", durations, keepdims=0), net.constant(12.0))
    end = net.op("Reshape", net.op("Cast", frames, to=TensorProto.INT64), _ints(net, 1))
    x = net.op("Slice", x, _ints(net, 0), end, _ints(net, 2))
    model = _finish(net, wave=net.op("Tanh", conv(x, 1, 7)))
    wave = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", 1, "samples"])
    model.graph.input[0].CopyFrom(wave)
    return model


TASKS = {
    f"{build.__name__}-{ending}": (build, ending)
    for build, endings in (
        (classifier, ("label", "logits")),
        (detector, ("raw", "top", "masked", "suppressed")),
        (segmenter, ("labels", "mask")),
        (speech, ("wave",)),
    )
    for ending in endings
}


def edited(model, name, change):
    model = copy_of(model)
    [tensor] = (tensor for tensor in model.graph.initializer if tensor.name == name)
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype), name))
    return model


def with_fault(model, seed, strength):
    """One conv has noise in its weights, one filter scaled, or one filter reversed."""
    random = np.random.default_rng(seed)
    convs = [node for node in model.graph.node if node.op_type == "Conv"]
    name, kind = convs[random.integers(len(convs))].input[1], random.integers(3)

    def change(weight):
        wrong, chosen = weight.copy(), random.integers(len(weight))
        if kind == 0:
            wrong += random.normal(0, weight.std(), weight.shape)
        elif kind == 1:
            wrong[chosen] *= 2
        else:
            wrong[chosen] = weight[chosen].ravel()[::-1].reshape(weight.shape[1:])
        return weight + strength * (wrong - weight)

    return edited(model, name, change)


def before_choices(model):
    """The model up to the first tensors that its ending reads, which vary continuously."""
    stops = ("ArgMax", "TopK", "Greater", "NonMaxSuppression", "Ceil")
    first = next((node for node in model.graph.node if node.op_type in stops), None)
    if first is None:
        return model
    model = copy_of(model)
    names = first.input[: 2 if first.op_type == "NonMaxSuppression" else 1]
    del model.graph.output[:]
    model.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names
    )
    return model
