"""Compute any known size at run time, from tensors that exist anyway."""

from collections.abc import Sequence

from onnxfuse.ir.graph import INT64, Dim, Graph, Node, Shape, Tensor, Variable
from onnxfuse.ir.products import Product
from onnxfuse.ir.reshaping import add_reshape, add_shape, can_reshape

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SEE_WHOLE_TENSOR = (*RESHAPES, "Transpose", "Shape")


class SizeSources:
    """Follows a sweep in graph order, so that it only reads tensors that come before the user.

    A symbol is read from the first tensor with it that the model rearranges or measures. An earlier
    one may be inside a chain, which a further reader would cut short.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources: dict[str, tuple[Tensor, int]] = {}
        self._settled: set[str] = set()
        self._shapes: dict[Tensor, Tensor] = {}
        self._sizes: dict[Dim, Tensor] = {}
        for tensor in (*graph.inputs, *graph.captured):
            self._note(tensor, settles=True)

    def see(self, node: Node) -> None:
        """Take note of a node's inputs, before it is rewritten."""
        for tensor in node.inputs:
            self._note(tensor, settles=node.kind in _SEE_WHOLE_TENSOR)

    def knows(self, shape: Sequence[Dim]) -> bool:
        return all(symbol in self._sources for symbol in Product.of(shape).symbols)

    def is_source(self, tensor: Tensor) -> bool:
        return any(
            self._sources[dim][0] is tensor for dim in tensor.shape or () if dim in self._sources
        )

    def vector(self, shape: Sequence[Dim], hint: str) -> Tensor:
        """The sizes as an int64 vector."""
        graph = self._graph
        numbers = graph.ints(f"{hint}_fixed", [dim if isinstance(dim, int) else 0 for dim in shape])
        if all(isinstance(dim, int) for dim in shape):
            return numbers
        # ONNX Runtime turns a plain Concat into a target with 0 and -1, which an empty batch fails.
        parts = [self._size(dim if isinstance(dim, str) else 0) for dim in shape]
        symbols = self._step("Concat", parts, hint, len(shape), axis=0)
        result = self._step("Add", [symbols, numbers], hint, len(shape))
        result.sizes = tuple(shape)
        return result

    def reshaped(self, x: Tensor, shape: Shape, hint: str) -> Tensor:
        if x.shape == shape:
            return x
        y = self._graph.variable(hint, x.dtype, shape)
        self.reshape(x, y)
        return y

    def reshape(self, x: Tensor, y: Variable) -> None:
        """Add the nodes that give x the shape of y."""
        assert x.shape is not None
        assert y.shape is not None
        y.in_region |= x.in_region
        if can_reshape(self._graph, x.shape, y.shape):
            add_reshape(self._graph, x, y)
        else:
            attrs = {"allowzero": 1} if self._graph.version >= 14 else {}
            self._graph.add("Reshape", [x, self.vector(y.shape, f"{y.name}_shape")], [y], attrs)

    def _note(self, tensor: Tensor, settles: bool) -> None:
        for axis, dim in enumerate(tensor.shape or ()):
            if isinstance(dim, str) and "*" not in dim and dim not in self._settled:
                if settles or dim not in self._sources:
                    self._sources[dim] = (tensor, axis)
                self._settled |= {dim} if settles else set()

    def _size(self, dim: Dim) -> Tensor:
        """One size, as a vector of one element."""
        if dim not in self._sizes:
            self._sizes[dim] = self._compute(dim)
        return self._sizes[dim]

    def _compute(self, dim: Dim) -> Tensor:
        if isinstance(dim, int):
            return self._graph.ints("size", [dim])
        first, _, rest = dim.partition("*")
        if rest:
            factors = [self._size(Product.of([part]).dim) for part in (first, rest)]
            return self._step("Mul", factors, "size", 1)
        tensor, axis = self._sources[dim]
        if tensor not in self._shapes:
            self._shapes[tensor] = add_shape(self._graph, tensor)
        return self._step(
            "Gather", [self._shapes[tensor], self._graph.ints("axis", [axis])], "size", 1
        )

    def _step(
        self, op: str, inputs: Sequence[Tensor], hint: str, length: int, **attrs: int
    ) -> Variable:
        result = self._graph.variable(hint, INT64, [length])
        self._graph.add(op, inputs, [result], attrs)
        return result
