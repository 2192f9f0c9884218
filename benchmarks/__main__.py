"""`python -m benchmarks [NAME ...]` prints the figures of docs/performance.md, and more.

Each benchmark runs in processes of its own, and a cell is the median of theirs.
"""

import re
import subprocess
import sys

from posenc.cli.info import info

RUNS = {
    "accuracy": 1,
    "sinusoid": 3,
    "rotation": 3,
    "bias": 3,
    "capping": 3,
    "long_attention": 1,
    "schemes": 1,
    "explorer": 1,
}
UNITS = {"µs": 1e-6, "ms": 1e-3}


def lines(name: str) -> list[str]:
    code = f"from benchmarks import timing; timing.steady_allocator(); from benchmarks.{name} import main; main()"
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout.split(
        "\n"
    )


def magnitude(cell: str) -> float:
    found = re.match(r"(-?[\d,.]*\d) ?(\w*)", cell.strip())
    return float(found[1].replace(",", "")) * UNITS.get(found[2], 1) if found else 0


def median(cells: tuple[str, ...]) -> str:
    return sorted(cells, key=magnitude)[len(cells) // 2]


if __name__ == "__main__":
    info()
    for name in sys.argv[1:] or RUNS:
        print(f"\n{name}, runs: {RUNS[name]}\n")
        for versions in zip(*(lines(name) for _ in range(RUNS[name])), strict=True):
            cells = zip(*(line.split("|") for line in versions), strict=True)
            print("|".join(map(median, cells)), flush=True)
