"""Time rival functions fairly, and watch their memory."""

import ctypes
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pandas as pd
import psutil

from oodlib._utils.names import check_name

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def race(
    rivals: Mapping[str, Callable[[], Any]],
    rounds: int,
    clock: str = "wall",
    patience: float = float("inf"),
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Call each rival once a round, so that a slow spell of the machine hits them all.

    Args:
        rivals: The functions to time, by name.
        rounds: How many times to call each.
        clock: ``"wall"``, or ``"cpu"`` for the time that this process's threads spent working.
        patience: Start no further round once this many seconds are spent.

    Returns:
        A row for each ``rival``, and what each returned last. A row has the median ``seconds``,
        the fastest (``low``) and slowest (``high``) of the ``rounds``, and ``memory_gb``: the most
        that the process grew during a call.
    """
    check_name("clock", clock, CLOCKS)
    if rounds < 1:
        raise ValueError(f"A race needs at least 1 round, not {rounds}.")
    times: dict[str, list[float]] = {name: [] for name in rivals}
    grown, returned = dict.fromkeys(rivals, 0), dict.fromkeys(rivals)
    for done in range(rounds):
        for name, rival in rivals.items():
            returned[name] = None
            if not done and platform.libc_ver()[0] == "glibc":
                ctypes.CDLL("libc.so.6").malloc_trim(0)  # reusing what it has kept would not show
            with _watching() as sizes:
                start = CLOCKS[clock]()
                returned[name] = rival()
                times[name].append(CLOCKS[clock]() - start)
            grown[name] = max(grown[name], max(sizes) - sizes[0])
        if sum(map(sum, times.values())) >= patience:
            break
    rows = [
        (name, statistics.median(taken), min(taken), max(taken), len(taken), grown[name] / 1e9)
        for name, taken in times.items()
    ]
    columns = ["rival", "seconds", "low", "high", "rounds", "memory_gb"]
    return pd.DataFrame(rows, columns=columns), returned


@contextmanager
def _watching() -> Iterator[list[int]]:
    """Note the process's resident bytes before a block, every 10 ms of it, and after it."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield sizes
    finally:
        done.set()
        watcher.join()
    sizes.append(process.memory_info().rss)
