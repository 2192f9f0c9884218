"""What release 0.1.0 stored in this folder, by `python -m tests.released.cases`.

Files like these are on users' disks, so never edit or remake them.
"""

import contextlib
import pickle
from pathlib import Path

import torch
from safetensors.torch import save_file

import posenc
from posenc import compat, scaling
from posenc.lab import Transformer
from posenc.lab.comparison import Settings, compare, training

HERE = Path(__file__).parent
TEXT = "".join(f"Café number {n} has {n * n % 17} tables.\n" for n in range(40))
SETTINGS = Settings(steps=6, length=8, batch_size=4, dim=4, num_heads=2, num_layers=1, held_out=64, device="cpu")


class UsersBias(posenc.RelativeBias):
    def __init__(self, num_heads):
        super().__init__(num_heads)
        self.rate = torch.nn.Parameter(torch.rand(num_heads))
        self.device, self.options = "mine", "mine too"  # names that a base class must not take later

    def at(self, distances, dtype):
        return (-distances.abs().to(dtype).log1p()[..., None] * self.rate.to(dtype)).movedim(-1, 0)


class UsersRule(scaling.Scaling):
    def frequencies(self, dim, base, length=0):
        return [frequency / 3 for frequency in super().frequencies(dim, base, length)]


MODULES = {
    "none": posenc.Encoding,
    "index": lambda: posenc.IndexColumn(start=0),
    "sinusoidal": lambda: posenc.Sinusoidal.preset("fairseq", 8, input_scale=1.5, dropout=0.1),
    "learned": lambda: posenc.Learned(6, 8, start=2, input_scale=2.0),
    "rotary": lambda: posenc.Rotary(4, base=100, layout="interleaved"),
    "rotary_given": lambda: posenc.Rotary(4, frequencies=[0.3]),
    "rotary_linear": lambda: posenc.Rotary(4, scaling=scaling.Linear(2)),
    "rotary_ntk": lambda: posenc.Rotary(4, scaling=scaling.NTK(2)),
    "rotary_dynamic": lambda: posenc.Rotary(4, scaling=scaling.DynamicNTK(2, 3)),
    "rotary_yarn": lambda: posenc.Rotary(4, scaling=scaling.YaRN(4, 16)),
    "rotary_llama3": lambda: posenc.Rotary(4, scaling=scaling.Llama3(8, 16)),
    "rotary_longrope": lambda: posenc.Rotary(4, scaling=scaling.LongRoPE([1, 2], [3, 4], 3, factor=2)),
    "rotary_proportional": lambda: posenc.Rotary(4, scaling=scaling.Proportional(0.5)),
    "rotary_users_rule": lambda: posenc.Rotary(4, scaling=UsersRule()),
    "alibi": lambda: posenc.ALiBi(2),
    "alibi_given": lambda: posenc.ALiBi(2, slopes=[0.3, 0.7]),
    "t5": lambda: posenc.T5Bias(2, num_buckets=8, max_distance=6),
    "users_bias": lambda: UsersBias(2),
    "sinusoidal_grid": lambda: posenc.SinusoidalGrid.preset("mae", 8),
    "learned_grid": lambda: posenc.LearnedGrid((2, 3), 8),
    "resized_grid": lambda: posenc.LearnedGrid((3, 2), 8).resized((2, 3), mode="bilinear"),
    "multi_axis_rotary": lambda: posenc.MultiAxisRotary(4),
    "tutorial": lambda: compat.PositionalEncoding(8, 10),
    "tutorial_length_first": lambda: compat.Positional_Encoding(10, 8),
    "transformer": lambda: Transformer(6, dim=4, num_heads=2, num_layers=1, encoding="t5", causal=True),
}


@torch.no_grad()
def result(module):
    if isinstance(module, Transformer):
        return module(torch.arange(6)[None])
    positions = posenc.positions.grid(2, 3) if module.axes else None
    x = module.eval().embed(torch.arange(48.0).sin().view(1, 6, 8), positions)
    v = x[..., -8:].unflatten(-1, (2, 4)).transpose(1, 2)
    return module.attend(*module.rotate(v, v, positions), v, positions).contiguous()


def run_comparison(folder, **options):
    """The text is read from the working folder, so that no path of this computer is recorded."""
    Path("text.txt").write_bytes(TEXT.encode())
    return compare("text.txt", output=folder, settings=SETTINGS, **options)


def store():
    torch.manual_seed(0)
    modules = {name: make() for name, make in MODULES.items()}
    state = torch.nn.ModuleDict(modules).state_dict()
    save_file(state, HERE / "state_dicts.safetensors")
    save_file({name: result(module) for name, module in modules.items()}, HERE / "results.safetensors")
    (HERE / "modules.pickle").write_bytes(pickle.dumps({name: (m, repr(m)) for name, m in modules.items()}))

    def stop_in_the_learned_table(task, done, total):
        if (task, done) == ("learned", 3):
            raise KeyboardInterrupt

    training.CHECKPOINT_SECONDS = 0
    run_comparison(HERE / "finished")
    with contextlib.suppress(KeyboardInterrupt):
        run_comparison(HERE / "interrupted", report=stop_in_the_learned_table)
    Path("text.txt").unlink()


if __name__ == "__main__":
    from tests.released import cases  # so that the pickles name this module, and not __main__

    cases.store()
