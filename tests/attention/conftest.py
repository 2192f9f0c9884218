import pytest

from posenc._ops.attention import planning


@pytest.fixture
def small_blocks(monkeypatch):
    """So that short inputs cross every edge."""
    sizes = {
        "FEWEST_QUERIES": 2,
        "CPU_QUERIES": 7,
        "CPU_SCORES": 400,
        "TILE_SCORES": 200,
        "ACCELERATOR_QUERIES": 8,
        "ACCELERATOR_BYTES": 4000,
        "BLOCK_OVERHEAD": 10,
    }
    for name, value in sizes.items():
        monkeypatch.setattr(planning, name, value)
