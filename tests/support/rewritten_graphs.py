"""Models whose optimized forms meet the patterns that ONNX Runtime's rewrites get wrong."""

from tests.support.graphs import build

_SEQUENCE = "c = Conv(x, w) r = Relu(c) s = Squeeze(r, two)"
_CENTRED = "m = ReduceMean<axes=[-1]>(c) d = Sub(c, m)"
_SCALED = (
    "p = Pow(d, square) v = ReduceMean<axes=[-1]>(p) e = Add(v, epsilon) q = Sqrt(e) n = Div(d, q)"
    " g = Mul(n, gain)"
)


def recognizer(perm, batch="N", rest="y = Add(p, bias)"):
    """A dense head on a conv's columns."""
    size = 16 if perm[-1] == 1 else 10 if perm[-1] == 2 else 2
    body = f"{_SEQUENCE} t = Transpose<perm={perm}>(s) p = MatMul(t, dense) {rest}"
    weights = {"w": (16, 8, 3, 3), "two": [2], "dense": (size, size), "bias": (size,)}
    return build(body, f"float[{batch},8,3,12] x", "float[?,?,?] y", **weights)


def fused_product():
    """A FusedGemm, whose body's MatMul reads a moved first axis."""
    body = """c = Conv(x, w) r = Relu(c) t = Transpose<perm=[1,2,3,0]>(r) p = MatMul(t, dense)
        a = Relu(p) y = Transpose<perm=[3,0,1,2]>(a)"""
    return build(body, w=(8, 4, 1, 1), dense=(2, 2))


def norm(opset, centred):
    """A spelled norm after a Gather, which ends the region and keeps the narrow type."""
    body = f"k = Conv(x, w) c = Gather(k, rows) {_CENTRED} {_SCALED} y = Add(g, bias)"
    if not centred:
        body = f"k = Conv(x, w) d = Gather(k, rows) {_SCALED} y = Relu(g)"
    vectors = {"gain": (7,), "bias": (7,), "square": 2.0, "epsilon": 0.1, "rows": [1, 0]}
    return build(body, opset=opset, w=(8, 4, 1, 1), **vectors)


def tanh_gelu():
    body = (
        "c = Conv(x, w) s = Gather(c, rows) p = Pow(s, three) k = Mul(p, cubic) a = Add(s, k)"
        " b = Mul(a, slope) t = Tanh(b) g = Add(t, one) h = Mul(s, half) m = Mul(h, g) y = Neg(m)"
    )
    numbers = {"three": 3.0, "cubic": 0.044715, "slope": 0.7978845608, "one": 1.0, "half": 0.5}
    return build(body, w=(8, 4, 1, 1), rows=[1, 0], **numbers)


def branches():
    """The branch's conv and the outer one inline to equal names, and share a subexpression."""
    body = """
        a = Conv(x, w) b = Conv(a, v) m = ReduceMax<keepdims=0>(b) f = Greater(m, low)
        y = If<
            then_branch = first () => (float[?,?,?,?] p) { c = Conv(a, v) p = Conv(c, u) },
            else_branch = second () => (float[?,?,?,?] q) { q = Identity(b) }
        >(f)"""
    return build(body, w=(8, 4, 1, 1), v=(8, 8, 1, 1), u=(8, 8, 1, 1), low=-1e3)


MODELS = {
    "sequence first": lambda: recognizer([2, 0, 1]),
    "sequence first, fixed batch": lambda: recognizer([2, 0, 1], batch=2),
    "sequence first, one sample": lambda: recognizer([2, 0, 1], batch=1),
    "batch last": lambda: recognizer([1, 2, 0], batch=2),
    "channels first": lambda: recognizer([1, 0, 2]),
    "two heads": lambda: recognizer(
        [2, 0, 1], rest="k = Neg(dense) q = MatMul(t, k) y = Mul(p, q)"
    ),
    "residual": lambda: recognizer(
        [2, 0, 1], rest="a = Add(t, p) q = MatMul(a, dense) y = Transpose<perm=[1,2,0]>(q)"
    ),
    "fused product": fused_product,
    "layer norm, opset 13": lambda: norm(13, centred=True),
    "layer norm, opset 17": lambda: norm(17, centred=True),
    "rms norm": lambda: norm(17, centred=False),
    "tanh gelu": tanh_gelu,
    "branches": branches,
}
SIZES = {"N": 2}
