import dataclasses

import pytest

from posenc._progress import silent
from posenc.lab.comparison import Settings, compare


@pytest.fixture
def tiny():
    return Settings(steps=6, length=8, batch_size=5, dim=16, num_heads=2, num_layers=1, held_out=256, device="cpu")


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("".join(f"Café number {n} has {n * n % 17} tables.\n" for n in range(120)).encode())
    return path


@pytest.fixture
def trial(tmp_path, text, tiny):
    """Compare on the small text, into a folder of this name, with these changes to the tiny settings."""

    def run(folder="out", schemes=("rotary",), sources=text, report=silent, **changes):
        settings = dataclasses.replace(tiny, **changes)
        return compare(sources, output=tmp_path / folder, schemes=schemes, settings=settings, report=report)

    return run


@pytest.fixture
def figures():
    """The runs of a comparison, less their timings."""
    return lambda comparison: [dataclasses.replace(run, bytes_per_second=None) for run in comparison.runs]
