"""Small Transformers as people write them, whose positions and attention can each be spelled in several ways."""

import math

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

VOCABULARY, HEADS, HEAD_DIM = 40, 4, 16
WIDTH = HEADS * HEAD_DIM


def ids(rows=2, length=12):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length))


def frequencies(dim=HEAD_DIM, base=10000.0):
    return base ** -(torch.arange(0, dim, 2) / dim)


def swap_halves(x):
    a, b = x.chunk(2, -1)
    return torch.cat((-b, a), -1)


def swap_neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def in_halves(angles):
    return torch.cat((angles, angles), -1)


def in_pairs(angles):
    return angles.repeat_interleave(2, -1)


def rope(spread=in_halves, swap=swap_halves, speeds=None, gain=1.0):
    """A function of `(batch, heads, seq, head_dim)` and the positions. It turns as many channels as it has angles."""
    speeds = frequencies() if speeds is None else speeds

    def turn(x, positions):
        angles = spread(positions[:, None] * speeds)
        x, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
        cos, sin = (angles.cos() * gain).to(x.dtype), (angles.sin() * gain).to(x.dtype)
        return torch.cat((x * cos + swap(x) * sin, rest), -1)

    return turn


def with_complex_numbers(x, positions):
    turns = torch.polar(torch.ones(()), positions[:, None] * frequencies())
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)


def with_matrices(x, positions):
    eye = torch.eye(HEAD_DIM)[:, None, None].expand(-1, 1, len(positions), -1)
    return torch.einsum("bhsi,sio->bhso", x, rope(in_pairs, swap_neighbours)(eye, positions)[:, 0].transpose(0, 1))


def by_slices(sign=1, join=lambda a, b: torch.stack((a, b), -1).flatten(-2)):
    def turn(x, positions):
        angles = positions[:, None] * frequencies()
        a, b = x[..., ::2], x[..., 1::2]
        return join(a * angles.cos() - b * angles.sin(), b * angles.cos() + sign * a * angles.sin())

    return turn


def in_place(x, positions):
    x = x.clone()
    for pair, speed in enumerate(frequencies()):
        a, b = x[..., 2 * pair].clone(), x[..., 2 * pair + 1].clone()
        x[..., 2 * pair] = a * (positions * speed).cos() - b * (positions * speed).sin()
        x[..., 2 * pair + 1] = b * (positions * speed).cos() + a * (positions * speed).sin()
    return x


def alibi(distance=torch.abs):
    slopes = 2.0 ** (-8 * torch.arange(1, HEADS + 1) / HEADS)
    return lambda queries, keys: -slopes[:, None, None] * distance(queries[:, None] - keys)


def by_matmul(q, k, v, bias):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (q @ k.mT / math.sqrt(q.shape[-1]) + bias.clamp(min=-1e4)).softmax(-1) @ v


def by_sdpa(q, k, v, bias):
    return scaled_dot_product_attention(q, k, v, bias.expand(len(q), q.shape[1], -1, -1), enable_gqa=True)


def by_einsum(q, k, v, bias):
    q, bias = q.unflatten(1, (k.shape[1], -1)), bias.expand(q.shape[1], -1, -1).unflatten(0, (k.shape[1], -1))
    scores = torch.einsum("bgrid,bgjd->bijgr", q, k) / math.sqrt(q.shape[-1]) + bias.permute(2, 3, 0, 1)
    return torch.einsum("bijgr,bgjd->bgrid", scores.softmax(2), v).flatten(1, 2)


def by_exp(q, k, v, bias):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.baddbmm(
        bias.expand(*q.shape[:2], -1, -1).flatten(0, 1), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25
    )
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True) @ v.flatten(0, 1)).unflatten(0, q.shape[:2])


def by_flex(q, k, v, bias):
    from torch.nn.attention.flex_attention import flex_attention

    bias = bias.expand(q.shape[1], -1, -1)
    return flex_attention(q, k, v, lambda score, row, head, i, j: score + bias[head, i, j], enable_gqa=True)


class Attention(nn.Module):
    """`turn` acts on queries and keys, unless `turn_keys` is given, and `before` on their input."""

    def __init__(
        self, turn=None, bias=None, attend=by_matmul, causal=True, key_heads=HEADS, fused=False, norm=False,
        turn_keys=None, before=None,
    ):  # fmt: skip
        super().__init__()
        self.sizes = WIDTH, key_heads * HEAD_DIM, key_heads * HEAD_DIM
        self.projections = nn.ModuleList(
            nn.Linear(WIDTH, size) for size in ([sum(self.sizes)] if fused else self.sizes)
        )
        self.norm = nn.RMSNorm(HEAD_DIM) if norm else nn.Identity()
        for weight in self.norm.parameters():
            nn.init.normal_(weight)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.turn, self.turn_keys, self.before = turn or leave, turn_keys or turn or leave, before or leave
        self.bias, self.attend, self.causal = bias, attend, causal

    def forward(self, x, positions, cache=None):
        x = self.before(x, positions)
        projected = torch.cat([projection(x) for projection in self.projections], -1).split(self.sizes, -1)
        q, k, v = (each.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for each in projected)
        q, k = self.turn(self.norm(q), positions), self.turn_keys(self.norm(k), positions)
        places = torch.arange(x.shape[1])
        k, v, places, allowed = cache(k, v, positions) if cache else (k, v, positions, places[:, None] >= places)
        bias = torch.zeros(allowed.shape).masked_fill(~allowed & self.causal, -math.inf)
        bias = bias + self.bias(positions, places) if self.bias else bias
        return self.out(self.attend(q, k, v, bias.to(q.dtype)).transpose(1, 2).flatten(2))


def leave(x, positions):
    return x


class Model(nn.Module):
    """`layers` gives each layer options of its own. `add` puts a table into the embeddings."""

    def __init__(self, layers=({}, {}), add=leave, **options):
        super().__init__()
        self.embedding, self.add = nn.Embedding(VOCABULARY, WIDTH), add
        self.layers = nn.ModuleList(Attention(**options | own) for own in layers)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, caches=None, offset=lambda layer: 0, table_offset=None):
        count = torch.arange(tokens.shape[1])
        x = self.add(self.embedding(tokens), count + (offset(0) if table_offset is None else table_offset))
        for index, layer in enumerate(self.layers):
            x = x + layer(nn.functional.layer_norm(x, [WIDTH]), count + offset(index), caches and caches[index])
        return self.head(x)


class Cache:
    """Growing. Past `window` it drops the oldest keys, apart from the first `sinks`."""

    def __init__(self, window=10**6, sinks=0):
        self.window, self.sinks, self.kept = window, sinks, None

    def __len__(self):
        return 0 if self.kept is None else self.kept[0].shape[2]

    def __bool__(self):
        return True

    def __call__(self, k, v, positions):
        new = k, v, positions[None, None, :, None]
        kept = new if self.kept is None else [torch.cat(pair, 2) for pair in zip(self.kept, new, strict=True)]
        slots = torch.arange(kept[0].shape[2])
        self.kept = [x[:, :, (slots < self.sinks) | (slots >= len(slots) - self.window)] for x in kept]
        return *kept[:2], kept[2].flatten(), slots[-len(positions) :, None] >= slots


class Ring:
    """Preallocated. Once it is full, each token takes the slot of the oldest."""

    def __init__(self, size):
        self.k, self.v = torch.zeros(2, 2, HEADS, size, HEAD_DIM)
        self.places, self.ages, self.count = torch.zeros(size, dtype=torch.long), torch.full((size,), 10**6), 0

    def __call__(self, k, v, positions):
        ages = torch.arange(self.count, self.count + len(positions))
        slots, self.count = ages % len(self.ages), self.count + len(positions)
        self.k[:, :, slots], self.v[:, :, slots], self.places[slots], self.ages[slots] = k, v, positions, ages
        return self.k, self.v, self.places, ages[:, None] >= self.ages


def decode(model, cache=Cache, offset=lambda done, caches, layer: done, prompt=5, steps=9, **options):
    """`offset` is the position of the first new token, from the number of tokens so far."""
    caches, tokens, done = [cache() for _ in model.layers], ids(2, prompt), 0
    for _ in range(steps):
        logits = model(tokens, caches, lambda layer: offset(done, caches, layer), **options)  # noqa: B023
        tokens, done = logits[:, -1:].argmax(-1), done + tokens.shape[1]
