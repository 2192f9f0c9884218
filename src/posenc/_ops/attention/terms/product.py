"""A second dot product of queries and keys."""

from dataclasses import dataclass

from torch import Tensor

from posenc import checks
from posenc._ops.attention.call import Block, Call, Term, by_key_head, sliced
from posenc._ops.attention.terms.dense import Dense


@dataclass(frozen=True)
class Product(Term):
    """Adds `queries[i] · keys[j]` to `q[i] · k[j]`, before the scale, in linear memory.

    Args:
        queries: `(batch, heads, queries, width)`, with 1 for any of the first three axes that is shared.
        keys: `(1 or batch, 1 or key_heads, keys, width)`.

    Examples:
        >>> import torch
        >>> from posenc.functional import attend
        >>> q, v = torch.zeros(1, 1, 1, 1), torch.eye(2)[None, None]
        >>> prefer_last = Product(q + 1, torch.tensor([0.0, 1.0]).view(1, 1, 2, 1))
        >>> attend(q, torch.zeros(1, 1, 2, 1), v, terms=[prefer_last]).flatten()
        tensor([0.2689, 0.7311])
    """

    queries: Tensor
    keys: Tensor

    def checked(self, call: Call) -> "Product":
        queries, keys = checks.floats("queries", self.queries).shape, checks.floats("keys", self.keys).shape
        shared = zip((*queries[:3], *keys[:2]), (*call.q.shape[:3], *call.k.shape[:2]), strict=False)
        fits = len(queries) == len(keys) == 4 and keys[2] == call.k.shape[2] and keys[3] == queries[3]
        if not fits or any(size != 1 and size != wanted for size, wanted in shared):
            raise ValueError(
                f"a Product's queries and keys have shapes {tuple(queries)} and {tuple(keys)}, but must have one width "
                f"and start as q and k do, with {tuple(call.q.shape[:3])} and {tuple(call.k.shape[:3])}"
            )
        scaled = self.queries.to(call.dtype) * call.factor
        return Product(scaled.expand(*call.q.shape[:2], -1, -1), self.keys)

    def part(self, call: Call, block: Block) -> "Product":
        return Product(
            sliced(self.queries, block.rows, block.heads, block.queries),
            sliced(self.keys, block.rows, call.key_heads(block), block.keys),
        )

    def values(self, call: Call) -> Tensor:
        keys = self.keys.to(call.dtype).expand(call.q.shape[0], -1, -1, -1)
        return by_key_head(self.queries, keys.mT)

    def prepared(self, call: Call) -> Term:
        return Dense(self.values(call)) if self.queries.shape[2] == 1 else self
