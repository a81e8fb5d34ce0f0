"""Sizes that are products of others, as where a model merges height and width into tokens.

A product's symbol is its factors in a fixed order, such as "4*s1*s2", so equal products are equal
symbols.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from onnxfuse.ir.graph import Dim


@dataclass(frozen=True)
class Product:
    number: int = 1
    #: Sorted.
    symbols: tuple[str, ...] = ()

    @staticmethod
    def of(dims: Iterable[Dim]) -> Product:
        factors = [factor for dim in dims for factor in str(dim).split("*")]
        numbers = [int(factor) for factor in factors if not _is_symbol(factor)]
        return Product(math.prod(numbers), tuple(sorted(filter(_is_symbol, factors))))

    @property
    def dim(self) -> Dim:
        if not self.symbols or not self.number:
            return self.number
        return "*".join((*[str(self.number)] * (self.number != 1), *self.symbols))

    def __mul__(self, other: Product) -> Product:
        return Product(self.number * other.number, tuple(sorted(self.symbols + other.symbols)))

    def over(self, other: Product) -> Product | None:
        """The quotient, if it is whole whatever the symbols are."""
        own, others = Counter(self.symbols), Counter(other.symbols)
        if other.number <= 0 or self.number % other.number or not others <= own:
            return None
        return Product(self.number // other.number, tuple(sorted((own - others).elements())))


def _is_symbol(factor: str) -> bool:
    return not factor.removeprefix("-").isdigit()


ONE = Product()
