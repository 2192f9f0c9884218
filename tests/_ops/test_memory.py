import random

import torch

from posenc._ops.memory import overlap


def test_overlap_is_exact_for_slices_of_one_tensor():
    rng, addresses, answers = random.Random(0), torch.arange(4 * 5 * 6).view(4, 5, 6), set()
    for _ in range(2000):
        x, other = (
            addresses[tuple(slice(rng.randrange(n), rng.randint(1, n + 3), rng.randint(1, 2)) for n in addresses.shape)]
            for _ in range(2)
        )
        answers.add(shared := bool(torch.isin(x.contiguous(), other.contiguous()).any()))
        assert overlap(x, other.transpose(0, 1)) == shared
    assert answers == {True, False}
