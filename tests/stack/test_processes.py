import pytest

from tests.processes import python, torchrun
from tests.schemes import SCHEMES

FORKED_WORKERS = """
import torch, posenc
torch.set_num_threads(2)
pe, rope, x = posenc.Sinusoidal(128), posenc.Rotary(128), torch.randn(4, 4096, 128)
expected = rope(pe(x))  # starts the parent's threads
loader = torch.utils.data.DataLoader(
    x, batch_size=None, collate_fn=lambda row: rope(pe(row)), num_workers=2, multiprocessing_context="fork", timeout=60
)
print(torch.allclose(torch.stack(list(loader)), expected, atol=1e-6))
"""


@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    torchrun("-m", "tests.stack.ranks", tmp_path)
    assert len(list(tmp_path.glob("*.passed"))) == 2 * len(SCHEMES)


def test_forked_dataloader_workers():
    assert python("-c", FORKED_WORKERS) == "True\n"
