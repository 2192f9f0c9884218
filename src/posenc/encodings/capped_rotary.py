"""Rotary encodings that keep every distance within those that a model was trained on."""

import math
from typing import Any

import torch
from torch import Tensor

from posenc import checks, functional
from posenc.encodings.base import Encoding
from posenc.encodings.rotary_base import RotaryBase
from posenc.functional import Offset, ScoreTerm


class CappedRotary(Encoding):
    """Rotates as `rotary` does within `window`, and squeezes longer distances. A subclass gives `squeezed`.

    With `s` for that function, a key at `j` that is `window` or more behind a query at `i` is scored at the distance
    `s(i) − s(j) + window − s(window)`. A key that far ahead mirrors this. `rotate` is that of `rotary`, so the cache
    is the usual one; `attend` moves the keys, and needs `positions` wherever they do not count 0, 1, 2, ….

    Examples:
        >>> import posenc
        >>> class SquareRoot(CappedRotary):
        ...     def squeezed(self, positions):
        ...         return positions.double().sqrt()
        >>> SquareRoot(posenc.Rotary(8), window=4).distances(torch.tensor([100]), torch.tensor([0, 99]))
        tensor([[-12.,  -1.]], dtype=torch.float64)
    """

    window: int
    #: Queries before this position keep their true distances.
    capped_from: int = 0
    #: The longest sequence whose squeezed distances the model knows. `attend` refuses a longer one.
    max_length: int | None = None
    #: The `temperature` of `functional.Far`.
    far_temperature: float = 1.0

    def __init__(self, rotary: RotaryBase, *, window: int) -> None:
        super().__init__()
        if not isinstance(rotary, RotaryBase):
            raise TypeError(f"rotary must be a posenc.Rotary, but got {checks.describe(rotary)}")
        if rotary.axes:
            raise ValueError("rotary takes coordinates, which have no one distance to cap; pass a Rotary")
        if rotary.seq_dim not in (-2, 2):
            raise ValueError(f"rotary has seq_dim={rotary.seq_dim}, but attend takes its tokens along -2, the default")
        if getattr(getattr(rotary, "scaling", None), "depends_on_length", False):
            raise ValueError(
                "the frequencies of rotary depend on the length; fix them, "
                "as in Rotary(head_dim, frequencies=rotary.frequencies(length))"
            )
        self.rotary = rotary
        self.set_options(window=checks.integer("window", window, 1))

    @property
    def head_dim(self) -> int:
        """That of `rotary`."""
        return self.rotary.head_dim

    def squeezed(self, positions: Tensor) -> Tensor:
        """Where the tokens at these positions stand when they are far apart."""
        raise NotImplementedError(f"{type(self).__name__} must define squeezed(positions)")

    def distances(self, q_positions: Tensor, k_positions: Tensor) -> Tensor:
        """`j − i` as the rotation sees it, `(..., queries, keys)`."""
        i, j = checks.positions(q_positions, "q_positions")[..., None], checks.positions(k_positions)[..., None, :]
        far = self.squeezed(j) - self.squeezed(i) + (j - i).sign() * self._gap(i)
        is_near = (j - i).abs() < self.window
        return torch.where(is_near | (i < self.capped_from) if self.capped_from else is_near, j - i, far)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        return self.rotary.rotate(q, k, positions, **options)

    def score_terms(
        self, q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None
    ) -> list[ScoreTerm]:
        if self.max_length is not None:
            self.check_length(k, positions, q_positions)
        step_scores = self._step_scores if type(self).moved is CappedRotary.moved else None
        return [functional.Far(self.window, self.moved, self.capped_from, step_scores, self.far_temperature)]

    def check_length(self, k: Tensor, positions: Tensor | None, q_positions: Tensor | None) -> None:
        """Raise if these arguments of `attend` span more than `max_length`."""
        if self.max_length is None or not checks.floats("k", k).numel():
            return
        message = (
            f"the input is longer than the {self.max_length:,} tokens that this {type(self).__name__} keeps within the "
            "trained distances; set it up again for a larger length"
        )
        queries = positions if q_positions is None else q_positions
        if queries is None:
            fits = k.shape[-2] <= self.max_length
        else:
            first = 0 if positions is None else checks.positions(positions).amin(-1, keepdim=True)
            fits = functional.all_true(checks.positions(queries) - first < self.max_length, message)
        if not fits:
            raise ValueError(message)

    def moved(self, x: Tensor, positions: Tensor, side: int) -> Tensor:
        """Rotated keys (`side` 0), or queries that look behind (1) or ahead (−1), as they are beyond the window."""
        delta = self.squeezed(positions) - positions
        if side:
            delta = delta + side * self._gap(positions)
        return self.rotary.shift(x, delta)

    def reset_parameters(self) -> None:
        self.rotary.reset_parameters()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.rotary!r}, {self.extra_repr()})"

    def _step_scores(self, q: Tensor, k: Tensor, q_position: Tensor, k_positions: Tensor) -> Tensor:
        """For one query, moving it is the same as moving each key the other way."""
        deltas = self.distances(q_position, k_positions)[:, 0] - (k_positions - q_position)
        return self.rotary.shifted_scores(q, k, deltas)

    def _gap(self, like: Tensor) -> Tensor:
        """What makes the far distances begin where the near ones end."""
        return self.window - self.squeezed(like.new_full((), self.window))


class ReRoPE(CappedRotary):
    """Treats every distance beyond `window` as `window` itself (rectified RoPE; Su, 2023). It needs no training.

    Args:
        rotary: the encoding that the model was trained with.
        window: five eighths of the trained length works well.
        leak: beyond the window, count one position for every `leak` tokens, in place of none.
        trained_length: past it, `rotate` also multiplies the query at `i` by `ln(i + 1) / ln(trained_length)`, so that
            attention stays as sharp among more keys.
        capped_from: queries before this position rotate plainly. At the trained length, shorter input is unchanged.
        max_length: refuse longer input. With a `leak`, distances still grow, and in the end pass the trained ones.
        far_temperature: below 1, the best of the far keys take weight from the rest, and the rest take less from the
            near keys; see `functional.Far`. Without fine-tuning, 0.4 retrieves better than `trained_length` does.

    Examples:
        >>> import posenc
        >>> ReRoPE(posenc.Rotary(8), window=3).distances(torch.tensor([6]), torch.arange(7))
        tensor([[-3, -3, -3, -3, -2, -1,  0]])
    """

    leak: float | None
    trained_length: int | None

    def __init__(
        self,
        rotary: RotaryBase,
        *,
        window: int,
        leak: float | None = None,
        trained_length: int | None = None,
        capped_from: int = 0,
        max_length: int | None = None,
        far_temperature: float = 1.0,
    ) -> None:
        super().__init__(rotary, window=window)
        if leak is not None and checks.number("leak", leak) < 1:
            raise ValueError(f"leak is the number of tokens for each position, so at least 1, but got {leak}")
        self.set_options(
            leak=None if leak is None else float(leak),
            trained_length=None if trained_length is None else checks.integer("trained_length", trained_length, 2),
            capped_from=checks.integer("capped_from", capped_from, 0),
            max_length=None if max_length is None else checks.integer("max_length", max_length, 1),
            far_temperature=float(checks.number("far_temperature", far_temperature, above=0)),
        )
        self.attends_by_position = capped_from > 0

    def squeezed(self, positions: Tensor) -> Tensor:
        if self.leak is None:
            return torch.zeros_like(positions)
        return positions.to(torch.float32 if positions.is_mps else torch.float64) / self.leak

    def rotate(
        self, q: Tensor, k: Tensor, positions: Tensor | None = None, *, offset: Offset = 0, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if self.trained_length is None:
            return self.rotary.rotate(q, k, positions, offset=offset, **options)
        inplace = checks.flag("inplace", options.pop("inplace", False))
        wide = torch.promote_types(checks.floats("q", q).dtype, torch.float32)  # so that q is rounded only once
        new_q, new_k = self.rotary.rotate(
            q.to(wide), checks.floats("k", k).to(wide), positions, offset=offset, **options
        )
        new_q = self.sharpened(new_q, positions, offset=offset)
        return (q.copy_(new_q), k.copy_(new_k)) if inplace else (new_q.to(q.dtype), new_k.to(k.dtype))

    def sharpened(self, q: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        """The queries times their factors for `trained_length`."""
        if self.trained_length is None:
            return q
        counts = functional.token_positions(q, positions, offset=offset).detach() + 1
        ratios = counts.to(torch.promote_types(q.dtype, torch.float32)) / self.trained_length
        return functional.scale_tokens(q, 1 + ratios.clamp(min=1).log() / math.log(self.trained_length))


class SelfExtend(CappedRotary):
    """Beyond `window`, gives each `group` of tokens one position (Jin et al., 2024). It needs no training.

    The groups start at position 0, so `attend` needs the positions that `rotate` had, offset included, for a result
    that does not depend on padding.

    Args:
        max_length: refuse longer input. A model trained at `L` takes up to `(L − window) · group + window` tokens.

    Examples:
        >>> import posenc
        >>> SelfExtend(posenc.Rotary(8), window=2, group=2).distances(torch.tensor([7]), torch.arange(8))
        tensor([[-4, -4, -3, -3, -2, -2, -1,  0]])
    """

    attends_by_position = True
    group: int

    def __init__(self, rotary: RotaryBase, *, window: int, group: int, max_length: int | None = None) -> None:
        super().__init__(rotary, window=window)
        self.set_options(
            group=checks.integer("group", group, 1),
            max_length=None if max_length is None else checks.integer("max_length", max_length, 1),
        )

    @classmethod
    def for_length(
        cls, rotary: RotaryBase, trained_length: int, length: int, *, window: int | None = None
    ) -> "SelfExtend":
        """With groups that fit `length` tokens, and by default a window of a quarter of the trained length.

        The groups use two thirds of the distances past the window, since the longest ones are the least trained.

        Examples:
            >>> import posenc
            >>> SelfExtend.for_length(posenc.Rotary(8), 2048, 8192)
            SelfExtend(Rotary(head_dim=8), window=512, group=8, max_length=12800)
        """
        trained = checks.integer("trained_length", trained_length, 1)
        window = max(trained // 4, 1) if window is None else checks.integer("window", window, 1, trained)
        room = max((trained - window) * 2 // 3, 1)
        group = max(math.ceil((checks.integer("length", length, 1) - window) / room), 1)
        return cls(rotary, window=window, group=group, max_length=max((trained - window) * group + window, length))

    def squeezed(self, positions: Tensor) -> Tensor:
        return positions // self.group
