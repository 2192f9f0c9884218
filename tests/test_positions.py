import pytest
import torch

from posenc import positions


def test_padding_on_either_side(device):
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 1, 0]])
    assert positions.from_mask(mask).tolist() == [[0, 0, 0, 1, 2], [0, 0, 1, 2, 0]]


def test_documents_restart(device):
    assert positions.from_lengths(torch.tensor([3, 0, 2])).tolist() == [0, 1, 2, 0, 1]
    assert positions.from_lengths([]).tolist() == []
    ids, mask = torch.tensor([[4, 4, 9, 9, 4], [1, 1, 1, 2, 2]]), torch.tensor([[1] * 5, [0, 1, 1, 1, 1]])
    assert positions.from_documents(ids, mask).tolist() == [[0, 1, 0, 1, 0], [0, 0, 1, 0, 1]]
    assert positions.from_documents(ids[:, :0]).shape == (2, 0)


def test_grids_are_row_major(device):
    assert positions.grid(2, 3).tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]
    assert positions.grid(2).tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: positions.from_mask(torch.zeros(3)), "boolean or integer"),
        (lambda: positions.from_lengths([2, -1]), "at least 0"),
        (lambda: positions.from_lengths([10**12]), "limit"),
        (lambda: positions.from_documents(torch.zeros(3)), "must be integers"),
        (lambda: positions.grid(10**6, 10**6), "limit"),
        (lambda: positions.multimodal([(1, 2, 3, 4)]), "a segment is"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_lengths_in_a_full_graph():
    compiled = torch.compile(positions.from_lengths, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([3, 2])).tolist() == [0, 1, 2, 0, 1]
    assert compiled(torch.tensor([1, 3])).tolist() == [0, 0, 1, 2]
    with pytest.raises(RuntimeError, match="negative"):
        compiled(torch.tensor([3, -1]))


def test_blocks_must_fill_the_grid():
    assert positions.in_blocks(3, 6, block=3)[8:10].tolist() == [[2, 2], [0, 3]]
    with pytest.raises(ValueError, match="3 x 4 is no whole number of blocks of 2 x 2"):
        positions.in_blocks(3, 4)
