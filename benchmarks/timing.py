"""Interleaved timing, and peak memory in a process of its own."""

import ctypes
import multiprocessing
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

Work = Callable[[], object]
Races = Iterator[tuple[str, dict[str, Work]]]


def steady_allocator() -> None:
    """Make glibc reuse freed memory for blocks of every size, as a GPU's caching allocator does.

    Left alone it maps fresh pages at moments that depend on the order of calls, and page faults then change a time by a
    factor of ten.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def race(contenders: Mapping[str, Work], seconds: float = 1.0, fewest: int = 7) -> dict[str, float]:
    """Median seconds per call. Contenders take turns in shuffled order, so that drift and noise fall on all alike."""
    repeats = {}
    for name, work in contenders.items():
        work()
        once = _time(work, 1)
        repeats[name] = 1 if once > 1 else max(1, int(0.005 / min(once, _time(work, 1))))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler, end = list(contenders), random.Random(0), time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples[order[0]]) < fewest:
        shuffler.shuffle(order)
        for name in order:
            if repeats[name] > 1:
                contenders[name]()  # so that none pays for the caches that another left
            samples[name].append(_time(contenders[name], repeats[name]))
    return {name: statistics.median(values) for name, values in samples.items()}


def print_races(title: str, races: Iterable[tuple[str, Mapping[str, Work]]]) -> None:
    """A Markdown table: posenc's time, and that time over each other contender's. Below 1, posenc is faster."""
    results = [(label, race(contenders)) for label, contenders in races]
    peers = list(dict.fromkeys(name for _, times in results for name in times if name != "posenc"))
    rows = [
        [label, duration(t["posenc"]), *(f"{t['posenc'] / t[peer]:.2f}" if peer in t else "" for peer in peers)]
        for label, t in results
    ]
    print_table([title, "posenc", *(f"÷ {peer}" for peer in peers)], rows)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (headers, ["---"] * len(headers), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def footprint(prepare: Callable[..., Work], *arguments: object) -> tuple[float, float]:
    """The seconds that `prepare(*arguments)()` takes, and the megabytes that it adds to peak memory (Linux only)."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_footprint, (prepare, *arguments))


def _footprint(prepare: Callable[..., Work], *arguments: object) -> tuple[float, float]:
    work = prepare(*arguments)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, seconds = _peak(), _time(work, 1)
    return seconds, _peak() - before


def _peak() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _time(work: Work, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats
