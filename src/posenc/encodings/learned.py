"""A table of position vectors, trained with the model."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.types import Device

from posenc import checks, functional
from posenc.encodings.additive import Additive
from posenc.functional import Offset, check_table, row_range

Init = Literal["normal", "sinusoidal"]
Method = Literal["interpolate", "append", "repeat"]
INIT_STD = 0.02  # as in GPT-2, BERT and ViT


class Learned(Additive):
    """Adds row `start + position` of a trained table, as GPT-2 and BERT do (Gehring et al., 2017).

    Its one parameter, `weight`, is `(start + max_length, dim)`, so it loads the state dict of an `nn.Embedding`. A
    position outside `0 … max_length − 1` is an error.

    Args:
        start: rows reserved before the first position; 2 for RoBERTa, BART and OPT.
        init: normal with a deviation of 0.02, or the paper's sinusoid with zeros in the reserved rows.
        input_scale: as in `Additive`, and so are `dropout` and `seq_dim`.

    Examples:
        >>> Learned(512, 64)(torch.zeros(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    max_length: int
    start: int
    init: Init

    def __init__(
        self,
        max_length: int,
        dim: int,
        *,
        start: int = 0,
        init: Init = "normal",
        input_scale: float = 1.0,
        dropout: float = 0.0,
        seq_dim: int = -2,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(checks.width("dim", dim), input_scale=input_scale, dropout=dropout, seq_dim=seq_dim)
        self.set_options(
            max_length=checks.integer("max_length", max_length, 1),
            start=checks.integer("start", start, 0),
            init=checks.choice("init", init, Init),
        )
        self.weight = new_table(self.start + self.max_length, self.dim, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight.is_meta:  # it has no values, and drawing them there makes torch load its compiler
            return
        if self.init == "normal":
            nn.init.normal_(self.weight, std=INIT_STD)
        else:
            weight = self.weight.detach()
            waves = functional.Waves(self.dim)
            table = functional.sinusoid_table(self.max_length, waves, dtype=weight.dtype, device=weight.device)
            table = nn.functional.pad(table, (0, 0, self.start, 0))
            if hasattr(weight, "device_mesh"):  # FSDP2 has sharded it
                from torch.distributed.tensor import distribute_tensor

                table = distribute_tensor(table, weight.device_mesh, weight.placements)  # type: ignore[attr-defined]
            weight.copy_(table)

    @classmethod
    def from_weight(
        cls, weight: Tensor, *, start: int = 0, input_scale: float = 1.0, dropout: float = 0.0, seq_dim: int = -2
    ) -> "Learned":
        """A module with a trainable copy of a `(start + max_length, dim)` table."""
        length, dim = check_table(weight, start), weight.shape[1]
        new = cls(length, dim, start=start, input_scale=input_scale, dropout=dropout, seq_dim=seq_dim, device="meta")
        new.weight = copy_of(weight)
        return new

    def resized(self, max_length: int, method: Method = "interpolate", keep: int = 0) -> "Learned":
        """A new module for `max_length` positions, with a table of its own and the reserved rows unchanged.

        `"interpolate"` stretches the table linearly, which moves every position. `"append"` keeps every row and adds
        untrained ones, made as `init` says. Both need fine-tuning to work as well as before. `"repeat"` gives position
        `i` the row of `i mod` the old length, which suits an encoder whose output is pooled.

        Args:
            keep: interpolate only after so many positions, which are the best trained; 20 in Long-CLIP.

        Examples:
            >>> Learned(512, 64).resized(2048)
            Learned(max_length=2048, dim=64)
        """
        old = self.weight.detach()
        if checks.choice("method", method, Method) != "interpolate" and keep:
            raise ValueError(f'keep={keep} is for "interpolate"; "{method}" keeps every row')
        options: dict[str, Any] = self.get_options() | {"max_length": max_length}
        new = Learned(**options, device=old.device if method == "append" else "meta", dtype=old.dtype)
        if method == "interpolate":
            new.weight = nn.Parameter(functional.resize_table(old, max_length, start=self.start, keep=keep))
        elif method == "repeat":
            rows = self.start + torch.arange(max_length, device=old.device) % self.max_length
            new.weight = nn.Parameter(torch.cat((old[: self.start], old[rows])))
        elif max_length < self.max_length:
            raise ValueError(f'"append" cannot shrink max_length from {self.max_length} to {max_length}; interpolate')
        else:
            new.weight.detach()[: len(old)] = old
        return new.requires_grad_(self.weight.requires_grad).train(self.training)

    def forward(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        """`x * input_scale + weight[start + positions + offset]`, in the dtype of `x`."""
        if type(self).encode is not Learned.encode:
            return super().forward(x, positions, offset=offset)
        out = functional.add_rows(
            x,
            self.weight,
            positions,
            offset=offset,
            start=self.start,
            input_scale=self.input_scale,
            seq_dim=self.seq_dim,
        )
        return torch.dropout(out, self.dropout, True) if self.dropout and self.training else out

    def table(self, length: int, *, offset: int = 0, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
        """A differentiable copy of `length` rows, `(length, dim)`, by default in the dtype of `weight`."""
        if type(self).encode is not Learned.encode:
            return self.encode(torch.arange(length, device=self.weight.device) + offset, dtype=dtype).to(device=device)
        found = row_range(length, self.weight, offset=offset, start=self.start)
        return found.to(device=device, dtype=checks.float_dtype(dtype or found.dtype), copy=True)

    def encode(self, positions: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """The rows of these integer positions, `positions.shape + (dim,)`."""
        found = functional.rows(positions, self.weight, start=self.start)
        return found.to(checks.float_dtype(dtype or found.dtype))


def copy_of(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))


def new_table(rows: int, columns: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    checks.elements("a table", rows, columns)
    return nn.Parameter(torch.empty(rows, columns, device=device, dtype=checks.float_dtype(dtype)))
