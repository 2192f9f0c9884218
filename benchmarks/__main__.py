"""`python -m benchmarks [NAME ...]` prints the tables of docs/performance.md."""

import importlib
import sys

from benchmarks.timing import steady_allocator
from posenc.cli.info import info

if __name__ == "__main__":
    steady_allocator()
    info()
    print()
    for name in sys.argv[1:] or ("accuracy", "sinusoid", "rotation", "bias", "schemes", "capping", "explorer"):
        importlib.import_module(f"benchmarks.{name}").main()
