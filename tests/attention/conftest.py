import pytest

from posenc._ops.attention import coalesce, plan, skip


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
    }
    for name, value in sizes.items():
        monkeypatch.setattr(plan, name, value)
    monkeypatch.setattr(coalesce, "BLOCK_OVERHEAD", 10)
    monkeypatch.setattr(coalesce, "LONG_BLOCK", 14)
    monkeypatch.setattr(skip, "FEWEST_KEYS", 0)


@pytest.fixture
def plans(monkeypatch):
    """Each plan that has been made, as a list of blocks."""
    found, original = [], plan.blocks
    monkeypatch.setattr(plan, "blocks", lambda *arguments: found.append(original(*arguments)) or found[-1])
    return found
