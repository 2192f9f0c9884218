"""What release 0.2.0 stored in this folder, by `python -m tests.released.v0_2.cases`.

Files like these are on users' disks, so never edit or remake them.
"""

import pickle
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import posenc
from tests import schemes
from tests.migrate import pasted

HERE = Path(__file__).parent
METHODS = ("rerope", "self-extend", "window", "dynamic")
DIM, HEADS = 8, 2
X = torch.arange(96.0).sin().view(2, 6, DIM)
TOKENS = torch.arange(80).view(2, 40) * 7 % 19


class Bare(nn.Module):
    """One attention module as self-attention, as that with equal copies, and as cross-attention."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(DIM, HEADS, batch_first=True)

    def forward(self, x):
        keys = x, x + 0, x.flip(1), x[:, :4]
        return torch.stack([self.attention(x, key, key)[0] for key in keys])


class OwnLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder()

    def forward(self, x):
        x = self.encoder.position_encoding.embed(x)
        for layer in self.encoder.layers:
            x = layer(x)
        return x


class Translator(nn.Transformer):
    def __init__(self):
        super().__init__(DIM, HEADS, 1, 1, 4, batch_first=True)

    def forward(self, x):
        return super().forward(x, x.flip(1))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, HEADS, 4, batch_first=True), 2)


def replaced(model):
    assert posenc.replace(model, (TOKENS,), save_table=True).replaced
    return model


def models():
    attached = {
        "rotary": (encoder(), posenc.Rotary(DIM // HEADS)),
        "learned and t5": (Translator(), posenc.Compose(posenc.Learned(6, DIM), posenc.T5Bias(HEADS))),
        "bare": (Bare(), posenc.Rotary(DIM // HEADS)),
        "own loop": (OwnLoop(), posenc.Sinusoidal(DIM)),
    }
    kinds = "base", "periodic", "skips padding", "step", "table alone", "relative"
    return {
        **{f"attached, {name}": posenc.attach(*pair) for name, pair in attached.items()},
        **{f"replaced, {name}": replaced(pasted.SOUND[name]()) for name in kinds},
        **{f"scheme, {name}": schemes.Block(name) for name in schemes.SCHEMES},
    }


@torch.no_grad()
def result(name, model):
    given = {"attached": X, "replaced": TOKENS[:, :9], "scheme": X.view(1, 6, 16)}[name.partition(",")[0]]
    return model.eval()(given).contiguous()


@torch.no_grad()
def logits(model):
    """Inside the trained length of 16 tokens, and then beyond it."""
    return torch.cat([model(TOKENS[:1, :length]).logits for length in (16, 40)], 1)


def store():
    from tests.pretrained import tiny

    torch.manual_seed(0)
    stored = models()
    results = {name: result(name, model) for name, model in stored.items()}
    (HERE / "models.pickle").write_bytes(pickle.dumps(stored))
    with tempfile.TemporaryDirectory() as source:
        tiny.save(source, "llama", hidden_size=16, num_attention_heads=2, num_hidden_layers=1, intermediate_size=4)
        for method in METHODS:
            posenc.pretrained.extend(source, HERE / method, length=40, method=method)
            results[method] = logits(posenc.pretrained.load_model(HERE / method))
    save_file(results, HERE / "results.safetensors")


if __name__ == "__main__":
    from tests.released.v0_2 import cases  # so that the pickles name this module, and not __main__

    cases.store()
