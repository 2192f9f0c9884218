"""What the schemes that add a term to each attention score share."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from posenc import checks
from posenc._ops.attention import exports
from posenc._ops.attention.exports import ScoreMod
from posenc._ops.attention.terms.formula import Formula, handle_of
from posenc.encodings.base import Encoding
from posenc.functional import ScoreTerm


class RelativeBias(Encoding):
    """Adds to each attention score a term for the distance from query to key. A subclass defines `at`.

    It inherits `attend`, in memory linear in length; the dense `bias`; and a `score_mod` for FlexAttention. In all
    three the queries are the last of the keys, unless `q_positions` says where they stand.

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
        self._handle = handle_of(self)

    def at(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """The term at each distance, the key's position minus the query's: `(heads, *distances.shape)`."""
        raise NotImplementedError(f"{type(self).__name__} must define at(distances, dtype)")

    @property
    def formula_key(self) -> Hashable:
        """A value that tells `at` from every other formula, or None. With one, small biases are cached.

        `at` must never change, except with the values of `formula_weight`.
        """
        return None

    @property
    def formula_weight(self) -> Tensor | None:
        """The one small tensor that a formula with a key learns. The cache compares its values at every call."""
        return None

    @property
    def formula_is_linear(self) -> bool:
        """Whether `at` is a fixed slope times the absolute distance. A GPU's kernel then needs no table."""
        return False

    @property
    def formula_reach(self) -> int | None:
        """An absolute distance past which `at` does not change, or None. It lets a GPU's kernel take `positions`."""
        return None

    def score_terms(
        self, q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None
    ) -> list[ScoreTerm]:
        if self.axes is not None:
            raise ValueError(f"a RelativeBias takes distances on one axis, but this one has axes={self.axes}")
        if checks.tensor("q", q).ndim == 4 and q.shape[1] != self.num_heads:
            raise ValueError(
                f"q has {q.shape[1]} heads (axis 1) but this {type(self).__name__} has {self.num_heads}; "
                f"pass num_heads={q.shape[1]}, or use .shard where heads are split across ranks"
            )
        weight = self.formula_weight
        return [Formula(self._checked_at, self, None if weight is None else [weight], self.formula_key, self._handle)]

    def bias(
        self,
        q_length: int,
        k_length: int,
        *,
        dtype: torch.dtype | None = None,
        device: Device = None,
        positions: Tensor | None = None,
        q_positions: Tensor | None = None,
    ) -> Tensor:
        """The dense bias, `(heads, q_length, k_length)`, with no causal mask.

        `positions` and `q_positions` are as in `attend`. If either has a batch axis, the result starts with one too.
        """
        like = self._like()
        places = _places(q_length, k_length, positions, q_positions, like.device)
        rows = 1 if places is None else max(len(places[0]), len(places[1]))
        checks.elements("a dense bias", rows, self.num_heads, q_length, k_length)
        dtype = checks.float_dtype(dtype or like.dtype)
        if places is None:
            return exports.default_bias(self._checked_at, q_length, k_length, dtype, like.device).to(device=device)
        found = exports.bias(self._checked_at, *places, dtype).to(device=device)
        return found if any(x is not None and x.ndim == 2 for x in (positions, q_positions)) else found[0]

    def score_mod(
        self, q_length: int, k_length: int, *, positions: Tensor | None = None, q_positions: Tensor | None = None
    ) -> ScoreMod:
        """The bias as a `score_mod` for FlexAttention, on the module's device, with no causal mask."""
        like = self._like()
        places = _places(q_length, k_length, positions, q_positions, like.device)
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        if places is None:
            return exports.default_score_mod(self._checked_at, q_length, k_length, dtype, like.device)
        return exports.score_mod(self._checked_at, *places, dtype)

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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = handle_of(self)


def _places(
    q_length: int, k_length: int, positions: Tensor | None, q_positions: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """The positions of the queries and of the keys, each `(rows, length)`, if either was given."""
    if checks.integer("q_length", q_length, 0) > checks.integer("k_length", k_length, 0) and q_positions is None:
        raise ValueError(
            f"the queries are the last of the keys, so q_length={q_length} cannot exceed k_length={k_length}; "
            "pass q_positions to say where they stand"
        )
    if positions is None and q_positions is None:
        return None
    keys = _rows("positions", torch.arange(k_length, device=device) if positions is None else positions, k_length)
    queries = keys[:, k_length - q_length :] if q_positions is None else _rows("q_positions", q_positions, q_length)
    if 1 not in (len(queries), len(keys)) and len(queries) != len(keys):
        raise ValueError(f"q_positions has {len(queries)} rows but positions has {len(keys)}; give the same batch")
    return queries.to(device), keys.to(device)


def _rows(name: str, given: Tensor, length: int) -> Tensor:
    given = checks.positions(given, name)
    if given.ndim not in (1, 2) or given.shape[-1] != length:
        raise ValueError(f"{name} has shape {tuple(given.shape)}, but must be ({length},) or (batch, {length})")
    return given if given.ndim == 2 else given[None]
