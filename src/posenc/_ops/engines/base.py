"""What every engine offers. `backends.choose` picks one for a call, and `dispatch` connects it to autograd."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from posenc._ops.angles import Angles, Source
from posenc._ops.reference import Channels


class Pairing(NamedTuple):
    """Which channels turn together, and how."""

    interleaved: bool
    seq_axis: int
    inverse: bool
    skipped: int  # channels before the first that turns


class Engine:
    """Inputs are checked, and only `Traced` is given empty ones."""

    #: Its name in the table cache, since a kernel's sines differ from torch's in the last bit. None caches nothing.
    cache_name: str | None = None
    #: Whether autograd can follow its operations.
    is_differentiable = False

    def sinusoid(self, angles: Angles, shape: Sequence[int], length: int, channels: Channels) -> Tensor:
        """A new tensor of `shape`, with the waves of `length` positions for each row of `angles`."""
        raise NotImplementedError

    def add(self, x: Tensor, angles: Angles, channels: Channels, seq_axis: int, input_scale: float) -> Tensor:
        """`x * input_scale` plus the waves, which are computed in the dtype of `channels`."""
        raise NotImplementedError

    def rotate(self, xs: Sequence[Tensor], source: Source, pairing: Pairing) -> Sequence[Tensor]:
        raise NotImplementedError

    def scores(self, q: Tensor, k: Tensor, angles: Angles, pairing: Pairing) -> Tensor:
        """`q @ rotated(k).mT`, in the dtype of `q`, for a few queries with the heads of `k`."""
        return q @ self.rotate((k.to(q.dtype),), angles, pairing)[0].mT

    def rotate_in_place(self, xs: Sequence[Tensor], source: Source, pairing: Pairing) -> None:
        """No channels are skipped."""
        for x, out in zip(xs, self.rotate(xs, source, pairing), strict=True):
            x.copy_(out)
