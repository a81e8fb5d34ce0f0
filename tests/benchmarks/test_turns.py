"""No contender is favoured by what ran before it."""

from collections import Counter
from itertools import pairwise, permutations

import pytest

from benchmarks.turns import order


@pytest.mark.parametrize("count", [1, 2, 5, 12])
def test_each_round_has_each_contender_once(count):
    names = [f"{number:02}" for number in range(count)]
    turns = list(order(names, 8))
    assert [sorted(turns[at : at + count]) for at in range(0, len(turns), count)] == [names] * 8


@pytest.mark.parametrize(("names", "times"), [("abc", {3, 4}), ("abcd", {2, 3})])
def test_each_follows_each_other_about_equally_often(names, times):
    followed = Counter(pairwise(order(names, 8)))
    assert followed.keys() == set(permutations(names, 2))
    assert set(followed.values()) == times
