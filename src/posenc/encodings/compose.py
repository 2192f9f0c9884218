"""Several schemes as one."""

from typing import Any

from torch import Tensor, nn

from posenc import checks
from posenc.encodings.base import Encoding
from posenc.encodings.capped_rotary import CappedRotary
from posenc.functional import Offset, ScoreTerm

_BiasSum = nn.Module  # stored pickles may hold one in `_sum`, which is dropped on loading


class Compose(Encoding):
    """Applies each scheme's `embed` and `rotate` in turn, and adds up their score terms. `parts` holds the schemes.

    Examples:
        >>> import posenc
        >>> Compose(posenc.Rotary(8), posenc.ALiBi(2)).parts[1]
        ALiBi(num_heads=2)
    """

    def __init__(self, *encodings: Encoding) -> None:
        super().__init__()
        parts: list[Any] = []
        for encoding in encodings:
            if not isinstance(encoding, Encoding):
                raise TypeError(f"each argument must be a posenc.Encoding, but got {checks.describe(encoding)}")
            parts += encoding.parts if isinstance(encoding, Compose) else [encoding]
        axes = {part.axes for part in parts if type(part) is not Encoding}
        if len(axes) > 1:
            raise ValueError(f"the schemes must take the same positions, but have axes={[p.axes for p in parts]}")
        self.parts: Any = nn.ModuleList(parts)
        self.axes = next(iter(axes), None)
        self.extra_channels = sum(part.extra_channels for part in parts)
        self.attends_by_position = any(part.attends_by_position for part in parts)
        if len({part.num_heads for part in parts if _has_terms(part) and hasattr(part, "num_heads")}) > 1:
            raise ValueError(f"only schemes with the same num_heads can share one attend, but got {parts}")
        if sum(isinstance(part, CappedRotary) for part in parts) > 1:
            raise ValueError(f"only one scheme can say where far keys stand, but got {parts}")
        self._own_attend()

    @property
    def default_scale(self) -> float | None:  # type: ignore[override]
        """That of the part that has one."""
        scales = [part.default_scale for part in self.parts if part.default_scale is not None]
        if any(scale != scales[0] for scale in scales):
            raise ValueError(f"the schemes have the default scales {scales}; pass the scale= that they are to share")
        return scales[0] if scales else None

    def embed(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        for part in self.parts:
            x = part.embed(x, positions, offset=offset)
        return x

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        for part in self.parts:
            q, k = part.rotate(q, k, positions, **options)
        return q, k

    def score_terms(
        self, q: Tensor, k: Tensor, positions: Tensor | None, q_positions: Tensor | None
    ) -> list[ScoreTerm]:
        return [term for part in self.parts for term in part.score_terms(q, k, positions, q_positions)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None = None, **options: Any) -> Tensor:
        if (part := self._own_attend()) is not None:
            return part.attend(q, k, v, positions, **options)
        return super().attend(q, k, v, positions, **options)

    def reset_parameters(self) -> None:
        for part in self.parts:
            part.reset_parameters()

    def _own_attend(self) -> Encoding | None:
        """A user's scheme that overrides `attend`. It is looked up at each call, since `parts` can be edited."""
        own = [part for part in self.parts if type(part).attend is not Encoding.attend]
        if not own:
            return None
        others = [part for part in self.parts if _has_terms(part)]
        if any(part is not own[0] for part in own + others):
            raise ValueError(
                f"{type(own[0]).__name__} has an attend of its own, which would leave out the other schemes' terms; "
                "override score_terms in its place"
            )
        return own[0]  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_sum"})


def _has_terms(part: Encoding) -> bool:
    return type(part).score_terms is not Encoding.score_terms
