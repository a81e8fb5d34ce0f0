"""No contender is favoured by what ran before it."""

from collections import Counter
from itertools import pairwise, permutations
from types import SimpleNamespace

import pytest

from benchmarks import turns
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


@pytest.mark.parametrize(("seconds", "rounds"), [(0.01, 8), (0.7, 4), (9, 2)])
def test_slow_contenders_stop_after_an_even_number_of_rounds(seconds, rounds, monkeypatch):
    taken = []
    monkeypatch.setattr(turns, "sample_ms", lambda run, _: taken.append(run) or [1.0])
    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: seconds * len(taken)))
    assert turns.medians_ms({"a": "a", "b": "b"}) == {"a": 1, "b": 1}
    assert Counter(taken) == {"a": rounds, "b": rounds}
