"""What the schemes that add a term to each attention score share."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.types import Device

from posenc import checks
from posenc._ops.attention import Bias
from posenc._ops.torch_compat import transformed, with_weight_views
from posenc.encodings.base import Encoding

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class RelativeBias(Encoding):
    """Adds to each attention score a term for the distance from query to key. A subclass defines `at`.

    It inherits `attend`, in memory linear in length; the dense `bias`; and a `score_mod` for FlexAttention. In all
    three the queries are the last of the keys.

    Examples:
        >>> class Logarithmic(RelativeBias):
        ...     def at(self, distances, dtype):
        ...         return -distances.abs().to(dtype).log1p().expand(self.num_heads, *distances.shape)
        >>> Logarithmic(1).bias(1, 3)
        tensor([[[-1.0986, -0.6931, -0.0000]]])
    """

    num_heads: int

    def __init__(self, num_heads: int) -> None:
        super().__init__()
        self.set_options(num_heads=checks.width("num_heads", num_heads))

    def at(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """The term at each distance, the key's position minus the query's: `(heads, *distances.shape)`."""
        raise NotImplementedError(f"{type(self).__name__} must define at(distances, dtype)")

    def bias(self, q_length: int, k_length: int, *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
        """The dense bias, `(heads, q_length, k_length)`, with no causal mask."""
        _check_lengths(q_length, k_length)
        checks.elements("a dense bias", self.num_heads, q_length, k_length)
        index = torch.arange(k_length, device=self._like().device)
        distances = index - index[k_length - q_length :, None]
        return self._checked_at(distances, checks.float_dtype(dtype or self._like().dtype)).to(device=device)

    def score_mod(self, q_length: int, k_length: int) -> ScoreMod:
        """The bias as a `score_mod` for FlexAttention, on the module's device, with no causal mask."""
        _check_lengths(q_length, k_length)
        like = self._like()
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        line = self._checked_at(torch.arange(1 - k_length, q_length, device=like.device), dtype)
        return lambda score, batch, head, query, key: score + line[head, key - query + (q_length - 1)]

    def heads_of(self, rank: int, world_size: int) -> slice:
        """The heads that one rank holds, where they are split across ranks in equal runs."""
        count, remainder = divmod(self.num_heads, checks.integer("world_size", world_size, 1))
        if remainder:
            raise ValueError(f"{self.num_heads} heads cannot be split equally over world_size={world_size}")
        first = checks.integer("rank", rank, 0, world_size - 1) * count
        return slice(first, first + count)

    def _checked_at(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        shape = self.num_heads, *distances.shape
        return checks.returned(f"{type(self).__name__}.at", self.at(distances, dtype), shape)

    def _like(self) -> Tensor:
        """A tensor with the module's device, and the dtype of its results by default."""
        return next(self.parameters(), self._device_anchor.new_empty(0, dtype=torch.get_default_dtype()))

    def _bias_for(self, q: Tensor, positions: Tensor | None) -> tuple[Bias, tuple[Tensor, ...]]:
        if self.axes is not None:
            raise ValueError(f"a RelativeBias takes distances on one axis, but this one has axes={self.axes}")
        if checks.tensor("q", q).ndim == 4 and q.shape[1] != self.num_heads:
            raise ValueError(
                f"q has {q.shape[1]} heads (axis 1) but this {type(self).__name__} has {self.num_heads}; "
                f"pass num_heads={q.shape[1]}, or use .shard where heads are split across ranks"
            )
        if positions is None or not torch.is_grad_enabled() or transformed():
            return self._checked_at, ()
        # The backward pass calls the bias again, by when torch.func.functional_call has put other weights back. It
        # differentiates each block with respect to these views, so that hooks on the weights run only once.
        views: list[Tensor] = []
        twin = with_weight_views(self, views)
        return twin._checked_at, tuple(views)


def _check_lengths(q_length: int, k_length: int) -> None:
    if checks.integer("q_length", q_length, 0) > checks.integer("k_length", k_length, 0):
        raise ValueError(
            f"the queries are the last of the keys, so q_length={q_length} cannot exceed k_length={k_length}"
        )
