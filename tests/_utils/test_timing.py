import platform

import numpy as np
import pytest

from oodlib._utils import timing


@pytest.fixture
def rivals(monkeypatch):
    """Two rivals that move a made-up clock on by set amounts, and a log of their turns."""
    turns, costs = [], {"a": [1, 9, 2], "b": [5, 5, 5]}
    monkeypatch.setitem(timing.CLOCKS, "wall", lambda: sum(cost for _, cost in turns))
    return {k: lambda k=k: turns.append((k, costs[k].pop(0))) or len(turns) for k in costs}, turns


def test_rivals_take_turns_and_get_their_medians(rivals):
    table, returned = timing.race(rivals[0], rounds=3)
    assert "".join(name for name, _ in rivals[1]) == "ababab"
    assert table[["seconds", "low", "high"]].to_numpy().tolist() == [[2, 1, 9], [5, 5, 5]]
    assert returned == {"a": 5, "b": 6}


def test_patience_ends_a_race_after_a_whole_round(rivals):
    assert timing.race(rivals[0], rounds=3, patience=7)[0].rounds.tolist() == [2, 2]


def test_memory_is_seen():
    table, _ = timing.race({"large": lambda: np.ones(25_000_000), "small": list}, rounds=1)
    assert table.memory_gb.tolist() == pytest.approx([0.2, 0], abs=0.1)


@pytest.mark.parametrize(
    ("settings", "message"), [({"rounds": 0}, "1 round"), ({"rounds": 1, "clock": "cp"}, "'cpu'")]
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        timing.race({}, **settings)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_memory_that_was_freed_before_the_race_counts_when_it_is_used_again():
    def blocks():
        return [np.ones(10_000) for _ in range(1000)]

    kept = blocks()[::50]  # which keep the heap from shrinking
    table, _ = timing.race({"again": blocks}, 1)
    assert kept and table.memory_gb[0] > 0.06
