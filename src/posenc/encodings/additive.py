"""What the schemes that add a vector to each embedding share."""

import torch
from torch import Tensor
from torch.types import Device

from posenc import checks, functional
from posenc.encodings.base import Encoding
from posenc.functional import Offset, without_autocast


class Additive(Encoding):
    """Adds a vector for each position to `(..., seq, dim)`. A subclass defines `encode`. Calling it is `embed`.

    Args:
        dim: the width of the input, or None to accept whatever `encode` returns.
        input_scale: multiplies the input first; the original Transformer uses `√dim`.
        dropout: applied to the sum in training.
        seq_dim: the axis of the tokens; 0 for `(seq, batch, dim)`.

    Examples:
        >>> class Binary(Additive):
        ...     def encode(self, positions, *, dtype=None):
        ...         return (positions[..., None] // 2 ** torch.arange(self.dim, device=positions.device) % 2).to(dtype)
        >>> Binary(3)(torch.zeros(1, 3), offset=6)
        tensor([[0., 1., 1.]])
    """

    dim: int
    input_scale: float
    dropout: float
    seq_dim: int

    def __init__(
        self, dim: int | None = None, *, input_scale: float = 1.0, dropout: float = 0.0, seq_dim: int = -2
    ) -> None:
        super().__init__()
        if dim is not None:
            self.set_options(dim=checks.width("dim", dim))
        self.set_options(
            input_scale=checks.number("input_scale", input_scale),
            dropout=checks.probability("dropout", dropout),
            seq_dim=checks.integer("seq_dim", seq_dim),
        )

    def encode(self, positions: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """The vector of each position, `positions.shape + (dim,)`. `forward` asks for float32 or float64."""
        raise NotImplementedError(f"{type(self).__name__} must define encode(positions, *, dtype)")

    def forward(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        """`x * input_scale + encode(positions + offset)`, with the shape, dtype and device of `x`."""
        positions = functional.token_positions(x, positions, offset=offset, seq_dim=self.seq_dim, axes=self.axes)
        with without_autocast(x):
            vectors = self.encode(positions, dtype=torch.promote_types(x.dtype, torch.float32))
        checks.input_width(x, getattr(self, "dim", vectors.shape[-1]))
        checks.returned(f"{type(self).__name__}.encode", vectors, (*positions.shape[:2], x.shape[-1]))
        out = functional.add_vectors(x, vectors, input_scale=self.input_scale, seq_dim=self.seq_dim)
        return torch.dropout(out, self.dropout, True) if self.dropout and self.training else out

    def embed(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        return self(x, positions, offset=offset)  # type: ignore[no-any-return]

    def table(self, length: int, *, offset: int = 0, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
        """The vectors of `length` positions from `offset` on, by default on the module's device."""
        checks.elements("a table", checks.integer("length", length, 0), getattr(self, "dim", 1))
        positions = torch.arange(length, device=self.default_device) + checks.integer("offset", offset)
        return self.encode(positions, dtype=checks.float_dtype(dtype)).to(device=device)
