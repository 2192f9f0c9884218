"""A small Transformer that knows no scheme by name. Copy it to wire `embed`, `rotate` and `attend` into your own."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import posenc
from posenc import checks
from posenc.functional import all_true


@dataclass
class Cache:
    """What a causal `Transformer` remembers of earlier tokens. Start with `Cache()`, and pass it to every call."""

    length: int = 0
    keys_values: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # These have one entry for each token so far, or are None where no call has given them.
    positions: Tensor | None = None
    mask: Tensor | None = None
    documents: Tensor | None = None


class Transformer(nn.Module):
    """Embeddings and positions, then layers of self-attention and a feed-forward network.

    Args:
        encoding: an `Encoding`, or a name for `posenc.build`.
        causal: make a language model, whose tokens see only earlier ones.
        max_length: the rows of the table where `encoding` is `"learned"`.

    Examples:
        >>> model = Transformer(100, dim=32, num_heads=4, num_layers=2, encoding="rotary")
        >>> model(torch.tensor([[5, 7, 9]])).shape
        torch.Size([1, 3, 32])
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        dim: int,
        num_heads: int,
        num_layers: int,
        encoding: posenc.Encoding | str,
        causal: bool = False,
        max_length: int = 2048,
    ) -> None:
        super().__init__()
        if checks.width("dim", dim) % checks.width("num_heads", num_heads):
            raise ValueError(f"dim={dim} must be a multiple of num_heads={num_heads}")
        if not isinstance(encoding, (posenc.Encoding, str)):
            raise TypeError(f"encoding must be a posenc.Encoding or a name, but got {checks.describe(encoding)}")
        checks.elements("an embedding", checks.integer("vocab_size", vocab_size, 1), dim)
        self.causal = causal
        self.embedding = nn.Embedding(vocab_size, dim)
        self.layers = nn.ModuleList(_Layer(dim, num_heads) for _ in range(checks.width("num_layers", num_layers)))
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, vocab_size) if causal else nn.Identity()
        # What depends on the scheme comes last, so that one seed gives every scheme the same weights above.
        if isinstance(encoding, str):
            encoding = posenc.build(encoding, dim=dim, num_heads=num_heads, max_length=max_length, causal=causal)
        for seq_dim in {getattr(part, "seq_dim", -2) for part in encoding.modules()} - {-2}:
            raise ValueError(f"the encoding has seq_dim={seq_dim}, but this model's tokens lie along -2, the default")
        self.encoding = encoding
        self.narrow = nn.Linear(dim + encoding.extra_channels, dim) if encoding.extra_channels else nn.Identity()

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        cache: Cache | None = None,
        length: int | None = None,
    ) -> Tensor:
        """The result of `encode`; from a causal model, next-token logits `(batch, seq, vocab_size)`."""
        vectors = self.encode(tokens, positions, mask=mask, documents=documents, cache=cache, length=length)
        return self.head(vectors)  # type: ignore[no-any-return]

    def encode(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        cache: Cache | None = None,
        length: int | None = None,
    ) -> Tensor:
        """One context vector for each token, `(batch, seq, dim)`.

        Args:
            tokens: ids, `(batch, seq)`. With a cache, this and the next three describe the new tokens only.
            positions: by default they count the real tokens of each document.
            mask: True on real tokens, False on padding.
            documents: an id for each token of a packed row.
            cache: read, and extended with these tokens.
            length: for rotary rules that depend on length; see `Rotary.rotate`.
        """
        self._check(tokens, cache)
        past = cache or Cache()
        now = _extend(past, tokens, positions, mask, documents)
        positions, offset = (None, past.length) if now.positions is None else (now.positions[:, past.length :], 0)

        x = self.narrow(self.encoding.embed(self.embedding(tokens), positions, offset=offset))
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, _Layer)
            q, k, v = layer.project(x)
            q, k = self.encoding.rotate(q, k, positions, offset=offset, length=length)
            if past.length:
                k, v = (torch.cat(both, 2) for both in zip(past.keys_values[index], (k, v), strict=True))
            if cache is not None:
                now.keys_values.append((k, v))
            attended = self.encoding.attend(
                q, k, v, now.positions, causal=self.causal, mask=now.mask, documents=now.documents
            )
            x = layer.mix(x, attended)

        if cache is not None:  # only now, so that an error leaves it as it was
            vars(cache).update(vars(now))
        return self.norm(x)  # type: ignore[no-any-return]

    def _check(self, tokens: Tensor, cache: Cache | None) -> None:
        if checks.tensor("tokens", tokens).ndim != 2 or tokens.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"tokens must be ids of shape (batch, seq), but got {tokens.dtype} {tuple(tokens.shape)}")
        known = self.embedding.num_embeddings
        if tokens.is_cpu and not all_true((tokens >= 0) & (tokens < known), "a token id is outside the vocabulary"):
            raise ValueError(f"tokens has ids from {tokens.min()} to {tokens.max()}, but vocab_size={known}")
        if cache is None:
            return
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must be a posenc.lab.Cache(), but got {checks.describe(cache)}")
        if not self.causal:
            raise ValueError("a cache needs causal=True: in an encoder, later tokens change the earlier vectors")
        rows = len(cache.keys_values[0][0]) if cache.length else len(tokens)
        if rows != len(tokens):
            raise ValueError(f"the cache holds a batch of {rows}, but tokens has {len(tokens)}; start a new Cache()")


class _Layer(nn.Module):
    """The weights on either side of attention, with the norms before each branch."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.out = nn.Linear(dim, dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim)
        )

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each `(batch, heads, seq, head_dim)`."""
        qkv: Tensor = self.qkv(x).unflatten(-1, (3, self.num_heads, -1))
        return qkv.transpose(1, 3).unbind(2)

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)  # type: ignore[no-any-return]


def _extend(
    past: Cache, tokens: Tensor, positions: Tensor | None, mask: Tensor | None, documents: Tensor | None
) -> Cache:
    """The positions, mask and documents of the earlier tokens and the new ones together."""
    batch, count = tokens.shape
    now = Cache(past.length + count)

    def join(name: str, old: Tensor | None, new: Tensor | None, default: Tensor) -> Tensor:
        if new is not None and tuple(checks.tensor(name, new).shape) not in ((count,), (1, count), (batch, count)):
            raise ValueError(f"{name} has shape {tuple(new.shape)}, but tokens has {(batch, count)}; give one for each")
        old = default[:, : past.length] if old is None else old
        new = default[:, past.length :] if new is None else new
        return torch.cat((old.expand(batch, -1), new.expand(batch, -1)), 1) if past.length else torch.atleast_2d(new)

    if mask is not None or past.mask is not None:
        now.mask = join("mask", past.mask, mask, tokens.new_ones(1, now.length, dtype=torch.bool))
    if documents is not None or past.documents is not None:
        if past.length and past.documents is None:
            raise ValueError("the cached tokens have no documents; pass documents from the first call on")
        last = tokens.new_zeros(1, 1) if past.documents is None else past.documents[:, -1:]  # new tokens continue it
        now.documents = join("documents", past.documents, documents, last.expand(-1, now.length))
    if any(given is not None for given in (positions, past.positions, now.mask, now.documents)):
        ids = tokens.new_zeros(1, now.length) if now.documents is None else now.documents
        counted = posenc.positions.from_documents(
            *torch.broadcast_tensors(ids, *(() if now.mask is None else (now.mask,)))
        )
        if positions is None and past.positions is not None and past.length:
            # Go on from the last real token, which may have been given any position.
            real = torch.ones_like(counted) if now.mask is None else now.mask.expand_as(counted).long()
            last = real[:, : past.length].cumsum(1).argmax(1, keepdim=True).expand(batch, 1)
            lead = (past.positions - counted[:, : past.length]).expand(batch, -1).gather(1, last)
            counted = counted + lead * (ids == ids.expand(batch, -1).gather(1, last))
        now.positions = join("positions", past.positions, positions, counted)
    return now
