"""The interface that every scheme shares."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from posenc import functional
from posenc._ops.attention import Bias
from posenc._ops.constant import Constant
from posenc.functional._arguments import Offset


class Encoding(nn.Module):
    """The three places where a scheme can act on a Transformer. Alone, it is the scheme `"none"`.

    A model calls all three, and each scheme overrides the one it needs. `positions` is always None (0, 1, 2, …) or a
    tensor of shape `(seq,)`, `(1, seq)` or `(batch, seq)`. `offset`, an int or a 0-d integer tensor, is added to it.

    Examples:
        >>> pe, x, q = Encoding(), torch.randn(2, 5, 32), torch.randn(2, 4, 5, 8)
        >>> x = pe.embed(x)                      # once, on the token embeddings
        >>> q, k = pe.rotate(q, q)               # each layer, before the KV cache
        >>> pe.attend(q, k, k, causal=True).shape  # each layer, after it
        torch.Size([2, 4, 5, 8])
    """

    #: How much wider `embed` makes its input.
    extra_channels: int = 0
    #: How many coordinates make a position on a grid; None where a position is one number.
    axes: int | None = None

    def __init__(self) -> None:
        super().__init__()
        self._options: dict[str, Any] = {}
        # Follows .to() as a buffer would, without being one. It tells formulas where to put what they make.
        self._home = torch.empty(0, device=_real(torch.empty(0).device))

    def embed(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        """Put positions into token embeddings, `(batch, seq, dim)`. By default, return `x`."""
        return x

    def rotate(
        self, q: Tensor, k: Tensor, positions: Tensor | None = None, *, offset: Offset = 0, length: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Put positions into the new tokens' queries and keys. By default, return `q, k`."""
        return q, k

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor | None = None,
        *,
        causal: bool = False,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """`softmax(q·kᵀ · scale + bias) · v`, where the queries are the last of the keys, as with a KV cache.

        A query with no allowed key gives zeros.

        Args:
            q: `(batch, heads, queries, head_dim)`.
            k: `(batch, key_heads, keys, head_dim)`, where `key_heads` divides `heads`.
            v: `(batch, key_heads, keys, any width)`.
            positions: one for each key. A bias needs them only where distances differ from those of the indices.
            causal: let a query see no later index, whatever the positions.
            mask: boolean, True where attention is allowed. `(batch, keys)` for padding, or `(batch, heads, queries,
                keys)` with 1 for any shared axis but the last.
            documents: one id for each key; attention stays among equal ids.
            scale: by default `1 / √head_dim`.
            dropout: on the attention weights. As in SDPA it applies in eval mode too, so pass 0 there.
        """
        bias, weights = self._bias_for(q)
        return functional.attend(
            q, k, v, None if self.axes else positions,  # no grid scheme has a bias, so none needs them here
            bias=bias, weights=weights, causal=causal, mask=mask, documents=documents, scale=scale, dropout=dropout,
        )  # fmt: skip

    def reset_parameters(self) -> None:
        """Draw the learned weights afresh, if there are any."""

    def extra_repr(self) -> str:
        parameters = inspect.signature(type(self).__init__).parameters
        return ", ".join(
            f"{name}={value!r}"
            for name in parameters
            if (value := self._options.get(name, parameters[name].default)) != parameters[name].default
        )

    def _bias_for(self, q: Tensor) -> tuple[Bias | None, tuple[Tensor, ...]]:
        """The bias for these queries, and the weights that it reads."""
        return None, ()

    def _constants(self) -> Iterable[Constant]:
        return ()

    def _fix(self, **options: Any) -> None:
        """Store options as attributes that cannot be set again, since values derived from them would not follow."""
        self._options.update(options)
        self.__dict__.update(options)
        self._move_constants()

    def _move_constants(self) -> None:
        """Copy them now, so that no call has to, least of all one that is being compiled or captured."""
        for constant in self._constants():
            constant.beside(self._home)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_options", ()):
            raise AttributeError(f"{name} is fixed once a {type(self).__name__} is built; build another with {name}=")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Encoding":
        moved = fn(self._home)
        self._home = torch.empty(0, dtype=moved.dtype, device=_real(moved.device))
        self._move_constants()
        return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]


class Additive(Encoding):
    """A scheme that acts on the embeddings: calling it is `embed`."""

    def embed(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        return self(x, positions, offset=offset)  # type: ignore[no-any-return]


def _real(device: torch.device) -> torch.device:
    """Formulas have nothing to load later, so on the meta device they stay usable on the CPU."""
    return torch.device("cpu") if device.type == "meta" else device
