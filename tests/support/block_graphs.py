"""Small models that call for block fusions, shared by the CPU and the GPU tests."""

import random

from tests.support.graphs import batch_norm, build

IMAGE = "float[N,3,H,W] x"
SIZES = {"N": 3, "H": 30, "W": 37}
SAME = "<pads = [1, 1, 1, 1]>"


def stem(pool="kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"):
    body = f"""
        c = Conv <strides = [2, 2], pads = [3, 3, 3, 3]> (x, w, b)
        r = Relu (c)
        y = MaxPool <{pool}> (r)
    """
    return build(body, IMAGE, w=(64, 3, 7, 7), b=(64,))


def shortcut(main="Identity (second)", inputs=IMAGE, side="Identity (t)"):
    body = f"""
        t = Conv (x, w0)
        first = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (t, w1)
        second = Conv {SAME} (first, w2, b2)
        main = {main}
        source = {side}
        side = Conv <strides = [2, 2]> (source, ws, bs)
        sum = Add (side, main)
        y = Relu (sum)
    """
    weights = {
        "w0": (24, 3, 1, 1),
        "w1": (40, 24, 3, 3),
        "w2": (40, 40, 3, 3),
        "ws": (40, 24, 1, 1),
    }
    return build(body, inputs, b2=(40,), bs=(40,), wo=(24, 3, 1, 1), **weights)


def mobile(**options):
    body = """
        t = Conv (x, w0)
        e = Conv (t, we, be)
        wide = HardSwish (e)
        d = Conv <group = 40, strides = [2, 2], pads = [2, 2, 2, 2]> (wide, wd, bd)
        a = Relu (d)
        mean = GlobalAveragePool (a)
        s = Conv (mean, w1, b1)
        hidden = Relu (s)
        g = Conv (hidden, w2)
        gate = Sigmoid (g)
        gated = Mul (a, gate)
        y = Conv (gated, wp)
    """
    weights = {"w0": (8, 3, 1, 1), "we": (40, 8, 1, 1), "wd": (40, 1, 5, 5), "wp": (8, 40, 1, 1)}
    gate = {"w1": (10, 40, 1, 1), "b1": (10,), "w2": (40, 10, 1, 1)}
    return build(body, IMAGE, be=(40,), bd=(40,), **weights, **gate, **options)


def dense_block(first="MaxPool <kernel_shape = [2, 2]>", **options):
    body = f"""
        t = Conv (x, w0)
        f0 = {first} (t)
        f1 = Conv {SAME} (f0, w1)
        c1 = Concat <axis = 1> (f0, f1)
        n = BatchNormalization (c1, gamma, beta, mean, var)
        r = Relu (n)
        f2 = Conv (r, w2)
        c2 = Concat <axis = 1> (f0, f1, f2)
        f3 = Conv {SAME} (c2, w3)
        c3 = Concat <axis = 1> (c2, f3)
        y = Conv (c3, w4)
    """
    weights = {"w0": (16, 3, 1, 1), "w1": (8, 16, 3, 3), "w2": (8, 24, 1, 1), "w3": (8, 32, 3, 3)}
    return build(body, IMAGE, w4=(8, 40, 1, 1), **weights, **batch_norm(24), **options)


def cross_stage(joined="left, last", tail="y = Conv (joined, w3)", width=32):
    body = f"""
        t = Conv (x, w0)
        left, right = Split <axis = 1> (t, halves)
        inner = Conv {SAME} (right, w1)
        sum = Add (inner, right)
        last = Conv (sum, w2)
        joined = Concat <axis = 1> ({joined})
        {tail}
    """
    weights = {"w0": (32, 3, 1, 1), "w1": (16, 16, 3, 3), "w2": (16, 16, 1, 1)}
    return build(body, IMAGE, w3=(16, width, 1, 1), halves=[16, 16], **weights)


def two_joins_of_one_tensor():
    """Both wide tensors start with the same copy, which ONNX Runtime must not merge."""
    body = """
        t = Conv (x, w0)
        p = MaxPool <kernel_shape = [2, 2]> (t)
        a = Conv (p, w1)
        b = Conv (p, w2)
        ca = Concat <axis = 1> (p, a)
        cb = Concat <axis = 1> (p, b)
        y = Sub (ca, cb)
    """
    return build(body, IMAGE, w0=(8, 3, 1, 1), w1=(8, 8, 1, 1), w2=(8, 8, 1, 1))


MODELS = {
    "stem": stem,
    "shortcut": shortcut,
    "mobile": mobile,
    "dense_block": dense_block,
    "cross_stage": cross_stage,
    "yolo_stage": lambda: cross_stage("left, right, sum, last", width=64),
    "two_joins": two_joins_of_one_tensor,
}


def random_joins(seed):
    """Convs, Concats, Splits and pools that share their tensors in every way."""
    rng = random.Random(seed)
    lines, weights, widths, read = ["t0 = Conv (x, w0)"], {"w0": (16, 3, 1, 1)}, {"t0": 16}, set()

    def pick(among=None):
        names = among or list(widths)
        name = rng.choice(names[-3:] if rng.random() < 0.7 else names)
        read.add(name)
        return name

    def conv(name, x, filters):
        kernel = rng.choice([1, 3])
        weights[f"w{name}"] = (filters, widths[x], kernel, kernel)
        lines.append(f"{name} = Conv {SAME * (kernel == 3)} ({x}, w{name})")

    for step in range(1, rng.randint(5, 16)):
        name, x = f"t{step}", pick()
        kind = rng.choice(
            ["conv"] * 4 + ["residual", "join", "join", "join", "split", "stage", "other"]
        )
        if kind == "join" and widths[x] <= 64:
            parts = [x, *(pick() for _ in range(rng.randint(1, 3)))]
            parts = sorted(set(parts), key=list(widths).index) if rng.random() < 0.8 else parts
            lines.append(f"{name} = Concat <axis = 1> ({', '.join(parts)})")
            widths[name] = sum(widths[part] for part in parts)
        elif kind in ("split", "stage") and widths[x] > 8:
            weights[f"s{step}"] = [8, widths[x] - 8]
            lines.append(f"{name}a, {name}b = Split <axis = 1> ({x}, s{step})")
            widths |= {f"{name}a": 8, f"{name}b": widths[x] - 8}
            if kind == "stage":
                conv(f"{name}c", f"{name}b", 8)
                widths[f"{name}c"] = 8
                conv(f"{name}d", pick(), widths[x] - 8)
                lines.append(f"{name} = Concat <axis = 1> ({name}a, {name}d)")
                widths[name] = widths[x]
                read |= {f"{name}a", f"{name}b"}
        elif kind == "residual":
            z = pick()
            conv(f"{name}c", x, widths[z])
            lines.append(f"{name} = Add ({name}c, {z})")
            widths[name] = widths[z]
        elif kind == "other":
            op = rng.choice(["MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", "Abs"])
            lines.append(f"{name} = {op} ({x})")
            widths[name] = widths[x]
        else:
            filters = rng.choice([8, 8, 16, 16, 6])
            conv(name, x, filters)
            widths[name] = filters
    results = [name for name in widths if name not in read or rng.random() < 0.05]
    for name in results:
        conv(f"y{name}", name, 4)
    outputs = [f"y{name}" for name in results] + [name for name in widths if rng.random() < 0.05]
    declared = ", ".join(f"float[?,?,?,?] {name}" for name in outputs)
    return build("\n".join(lines), IMAGE, declared, **weights)
