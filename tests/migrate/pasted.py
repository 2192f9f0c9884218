"""Position modules in the ways that people write them, and a small model to put each in."""

import math

import torch
from torch import nn

DIM, LIMIT, VOCABULARY = 16, 300, 20


def waves(positions, dim=DIM, base=10000.0, halves=False, steps=None):
    angles = positions[..., None].float() * torch.exp(torch.arange(dim // 2) * (-math.log(base) / (steps or dim / 2)))
    return (
        torch.cat((angles.sin(), angles.cos()), -1)
        if halves
        else torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)
    )


def table(length=LIMIT, start=0, **options):
    return waves(torch.arange(start, start + length), **options)


def by_channel(exponent, length=LIMIT):
    channels = torch.arange(DIM)
    angles = torch.arange(length)[:, None] / 10000 ** exponent(channels)
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos())


class Model(nn.Module):
    """`use(self, tokens, x)` says how the position module, `deep.inner[0]`, is called."""

    def __init__(self, module, use=None, batch_first=True, dim=DIM):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, dim)
        self.deep = nn.ModuleDict({"inner": nn.ModuleList([module])})
        self.layer = nn.TransformerEncoderLayer(dim, 2, 16, batch_first=batch_first)
        self.use = use or call

    @property
    def module(self):
        return self.deep["inner"][0]

    def forward(self, tokens):
        return self.layer(self.use(self.module, tokens, self.tokens(tokens)))


PATH = "deep.inner.0"


def call(module, tokens, x):
    return module(x)


def add_result(module, tokens, x):
    return x + module(x)


def add_for_tokens(module, tokens, x):
    return x + module(tokens)


class Stored(nn.Module):
    """Every combination of a table's shape, name and storage, the axis, the input scale and dropout."""

    def __init__(self, values=None, shape="1Ld", key="pe", storage="buffer", batch_first=True, scale=1.0, dropout=0.0):
        super().__init__()
        values = table() if values is None else values
        values = {"1Ld": values[None], "L1d": values[:, None], "Ld": values}[shape]
        self.key, self.batch_first, self.scale, self.d_model = key, batch_first, scale, DIM
        self.drop = nn.Dropout(dropout)
        if storage in ("buffer", "unsaved"):
            self.register_buffer(key, values, persistent=storage == "buffer")
        else:
            setattr(self, key, values if storage == "attribute" else nn.Parameter(values, storage == "trained"))

    def forward(self, x):
        rows = getattr(self, self.key).flatten(0, -2)
        return self.drop(x * self.scale + (rows[: x.size(1)] if self.batch_first else rows[: x.size(0), None]))


class Buffered(nn.Module):
    def __init__(self, values=None):
        super().__init__()
        self.register_buffer("pe", (table() if values is None else values)[None])


class AtEachCall(nn.Module):
    def forward(self, x):
        return x + table(x.shape[-2], dim=x.shape[-1])


class InPlace(Buffered):
    def forward(self, x):
        x += self.pe[:, : x.size(1)]
        return x


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.pe = table(4)

    def forward(self, x):
        if len(self.pe) < x.size(1):
            self.pe = table(x.size(1))
        return x + self.pe[: x.size(1)]


class OneLength(Buffered):
    def forward(self, x):
        return x + self.pe


class ChannelsFirst(Buffered):
    def forward(self, x):
        return x + self.pe.mT[..., : x.size(2)]


class Alone(Buffered):
    def forward(self, x):
        return self.pe[:, : x.size(1)]


class ForEachRow(Buffered):
    def forward(self, ids):
        return self.pe[:, : ids.size(1)].repeat(len(ids), 1, 1)


class ForALength(Buffered):
    def forward(self, length):
        return self.pe[0, :length]


class SkipsPadding(nn.Module):
    def __init__(self, padding_id=7):
        super().__init__()
        self.padding_id, self.rows = padding_id, table(halves=True, steps=DIM // 2 - 1)
        self.register_buffer("dtype_holder", torch.empty(1))

    def forward(self, ids):
        real = ids != self.padding_id
        return self.rows[real.cumsum(1) + self.padding_id].to(self.dtype_holder) * real[..., None]


class Timesteps(nn.Module):
    def forward(self, t):
        return waves(t, halves=True, steps=DIM // 2 - 1)


class InverseFrequencies(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 10000 ** (-torch.arange(0, DIM, 2) / DIM))

    def forward(self, positions):
        angles = torch.outer(positions.to(self.inv_freq), self.inv_freq)
        return torch.cat((angles.cos(), angles.sin()), -1)[:, None]


class Lookup(nn.Module):
    def __init__(self, freeze=True):
        super().__init__()
        self.rows = nn.Embedding.from_pretrained(table() if freeze else torch.randn(LIMIT, DIM), freeze=freeze)

    def forward(self, x):
        return x + self.rows(torch.arange(x.size(1)))


class WithOffset(Buffered):
    def forward(self, x, start=0, mask=None):
        return x + self.pe[:, start : start + x.size(1)]


class WithStep(Buffered):
    def forward(self, x, step=None):
        return x + (self.pe[:, : x.size(1)] if step is None else self.pe[:, step])


class WithPositions(Buffered):
    def forward(self, x, position_ids=None):
        return x + (self.pe[:, : x.size(1)] if position_ids is None else self.pe[0, position_ids])


class Pair(Buffered):
    def forward(self, x, offset=0):
        rows = self.pe[:, offset : offset + x.size(1)]
        return nn.functional.dropout(x * 4 + rows, 0.2, self.training), rows


class Relative(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pe", table(2 * LIMIT - 1, 1 - LIMIT).flip(0)[None])
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        assert x.size(1) <= LIMIT
        return self.dropout(x * 4), self.dropout(self.pe[:, LIMIT - x.size(1) : LIMIT - 1 + x.size(1)])


def add_relative(module, tokens, x):
    x, rows = module(x)
    return x + rows[:, : x.size(1)]


class OneRow(Buffered):
    def forward(self, x):
        return x + self.pe[:, x.size(1)]


class CountsInItsDtype(nn.Module):
    def forward(self, x):
        return x + waves(torch.arange(x.size(1)).to(x.dtype)).to(x.dtype)


class Scaled(Buffered):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x + self.alpha * self.pe[:, : x.size(1)]


def variant(forward):
    return type("Variant", (Buffered,), {"forward": forward})()


def swap_back(module, tokens, x):
    return module(x).transpose(0, 1)


def dropped_channels_first(self, x):
    return nn.functional.dropout((x + self.pe[:, : x.size(1)]).mT.contiguous(), 0.1, self.training).mT


class Streaming(Buffered):
    seen = 0

    def forward(self, x):
        self.seen += x.size(1)
        return x + self.pe[:, self.seen - x.size(1) : self.seen]


def steps_of(tokens):
    return tokens[:, 0] * 41.5


#: Each sound module, and how the model calls it.
SOUND = {
    "base": lambda: Model(Stored(table(base=500))),
    "halves": lambda: Model(Stored(table(halves=True))),
    "from 1": lambda: Model(Stored(table(start=1, base=1e5, halves=True))),
    "first row zeros": lambda: Model(Stored(table() * (torch.arange(LIMIT) > 0)[:, None])),
    "periodic": lambda: Model(Stored(table(25).repeat(12, 1), dropout=0.1)),
    "at each call": lambda: Model(AtEachCall()),
    "in place": lambda: Model(InPlace()),
    "growing": lambda: Model(Growing()),
    "channels first": lambda: Model(ChannelsFirst(), lambda module, tokens, x: module(x.mT).mT),
    "table alone": lambda: Model(Alone(), add_result),
    "token ids": lambda: Model(Alone(), add_for_tokens),
    "for each row": lambda: Model(ForEachRow(), add_for_tokens),
    "a length": lambda: Model(ForALength(), lambda module, tokens, x: x + module(x.size(1))),
    "skips padding": lambda: Model(SkipsPadding(), add_for_tokens),
    "timesteps": lambda: Model(Timesteps(), lambda module, tokens, x: x + module(steps_of(tokens))[:, None]),
    "positions": lambda: Model(
        InverseFrequencies(), lambda module, tokens, x: x + module(torch.arange(x.size(1))).transpose(0, 1)
    ),
    "frozen lookup": lambda: Model(Lookup()),
    "bare lookup": lambda: Model(Lookup().rows, lambda module, tokens, x: x + module(torch.arange(x.size(1)))),
    "offset": lambda: Model(WithOffset(), lambda module, tokens, x: module(x, start=7, mask=tokens > 0)),
    "step": lambda: Model(WithStep()),
    "position ids": lambda: Model(WithPositions(), lambda module, tokens, x: module(x, tokens.argsort(stable=True))),
    "pair": lambda: Model(Pair(), lambda module, tokens, x: sum(module(x, 3))),
    "relative": lambda: Model(Relative(), add_relative),
    "swaps axes": lambda: Model(variant(lambda self, x: x.transpose(0, 1) + self.pe[0, : x.size(1), None]), swap_back),
    "drops in another order": lambda: Model(variant(dropped_channels_first)),
    "required offset": lambda: Model(
        variant(lambda self, x, at: x + self.pe[:, at : at + x.size(1)]), lambda module, tokens, x: module(x, 2)
    ),
    "required positions": lambda: Model(
        variant(lambda self, x, at: x + self.pe[0, at]), lambda module, tokens, x: module(x, tokens)
    ),
    "a device": lambda: Model(
        variant(lambda self, length, device: table(length).to(device)),
        lambda module, tokens, x: x + module(x.size(1), x.device),
    ),
    "direct forward": lambda: Model(Stored(), lambda module, tokens, x: module.forward(x)),
}
#: Each holds the sinusoid and equals it on the example, or nearly. Replacing any of them would change the model.
DECEPTIVE = {
    "trainable scale": (Scaled, "trainable alpha"),
    "streaming": (Streaming, "called again"),
    "shifts in training": (
        lambda: variant(lambda self, x: x + self.pe[:, int(self.training) :][:, : x.size(1)]),
        "training mode",
    ),
    "rarely shifts in training": (
        lambda: variant(lambda self, x: x + self.pe[:, int(self.training and torch.rand(()) < 0.2) :][:, : x.size(1)]),
        "training mode",
    ),
    "drops whole tokens": (
        lambda: variant(lambda self, x: nn.functional.dropout1d(x + self.pe[:, : x.size(1)], 0.3, self.training)),
        "training mode",
    ),
    "drops the table only": (
        lambda: variant(lambda self, x: x + nn.functional.dropout(self.pe[:, : x.size(1)], 0.3, self.training)),
        "training mode",
    ),
    "clamps far out": (
        lambda: variant(lambda self, x: x + self.pe[0, torch.arange(x.size(1)).clamp(max=280)]),
        "no formula",
    ),
    "detaches": (lambda: variant(lambda self, x: x.detach() + self.pe[:, : x.size(1)]), "stops the gradient"),
    "clips": (lambda: variant(lambda self, x: (x + self.pe[:, : x.size(1)]).clamp(min=-9)), "other values"),
    "multiplies": (lambda: variant(lambda self, x: x * self.pe[:, : x.size(1)]), "not its input plus a table"),
    "nudged": (lambda: Stored(table() + 3e-5 * torch.eye(LIMIT, DIM)), "near the sinusoid"),
}
