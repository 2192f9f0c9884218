"""From the scores of zero queries to the bias that gives them."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from posenc import ALiBi, RelativeBias, T5Bias, functional
from posenc.identify import tolerance
from posenc.migrate.probe.attention import visible

_T5_BUCKETS, _T5_DISTANCES = (32, 64, 16, 8, 128, 256, 320), (128, 256, 64, 32, 16, 512, 800, 1024)
_FEWEST_STEPS = 6  # of a rise that is no accident


class ByDistance(NamedTuple):
    """The bias `(heads, distances)` at each distance that a query sees, less that at 0. Keys ahead are positive."""

    distances: Tensor
    values: Tensor
    error: float


class MeasuredBias(RelativeBias):
    """A bias that follows no formula of posenc's, at the distances from `first` on. Its ends hold beyond them."""

    def __init__(self, values: Tensor, first: int) -> None:
        super().__init__(len(values))
        self.set_options(first=first, last=first + values.shape[1] - 1)
        self.register_constant("values", values)

    def at(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """The measured term at each distance."""
        values, first = self.get_constant("values", distances.device), self.get_options()["first"]
        return values[:, (distances - first).clamp(0, values.shape[1] - 1)].to(dtype)


def by_distance(scores: Tensor, dtype: torch.dtype) -> ByDistance | None:
    """None unless square `scores` depend on distance alone, but for a constant in each row, which softmax ignores."""
    seen = visible(scores).all(0)
    seen &= seen.diagonal()[:, None]
    if not seen.any():
        return None
    error = 4 * tolerance(dtype) * float(scores[:, seen].abs().max()) + 1e-7
    positions = torch.arange(len(seen), device="cpu")
    distances, places = (positions - positions[:, None])[seen].unique(return_inverse=True)
    terms = (scores - scores.diagonal(dim1=1, dim2=2)[..., None])[:, seen].double()
    values = terms.new_zeros(len(terms), len(distances)).index_add_(1, places, terms) / places.bincount()
    return ByDistance(distances, values, error) if (terms - values[:, places]).abs().max() <= error else None


def rising_side(bias: ByDistance) -> str:
    """`"ahead"` or `"behind"` if some head's bias keeps rising with distance on that side; otherwise empty."""
    for side, sign in ("ahead", 1), ("behind", -1):
        outward = bias.values[:, bias.distances * sign >= 0].flip([1] * (sign < 0))
        if outward.shape[1] > _FEWEST_STEPS:
            steps = outward[:, :: max(outward.shape[1] // 16, 1)].diff()
            if (steps > bias.error / 4).all(1).any():
                return side
    return ""


def as_scheme(bias: ByDistance) -> RelativeBias:
    return _as_alibi(bias) or _as_t5(bias) or MeasuredBias(_filled(bias).float(), int(bias.distances[0]))


def _as_alibi(bias: ByDistance) -> ALiBi | None:
    spans, heads = bias.distances.abs().double(), len(bias.values)
    fitted = -(bias.values @ spans) / (spans @ spans)
    for slopes in functional.alibi_slopes(heads), [float(f"{slope:.6g}") for slope in fitted]:
        exact = -spans * spans.new_tensor(slopes)[:, None]
        if min(slopes) >= 0 and ((bias.values - exact).abs() <= bias.error + 1e-5 * exact.abs()).all():
            return ALiBi(heads, slopes=None if slopes == functional.alibi_slopes(heads) else slopes)
    return None


def _as_t5(bias: ByDistance) -> T5Bias | None:
    changes = (bias.values.diff().abs() > bias.error).any(0)
    is_bidirectional = bool(bias.distances[-1] > 0)
    for count, reach in itertools.product(_T5_BUCKETS, _T5_DISTANCES) if not changes.all() else ():
        if reach > count // 2:
            options = {"num_buckets": count, "max_distance": reach, "bidirectional": is_bidirectional}
            buckets = torch.tensor(functional.t5_buckets(**options), device="cpu")  # type: ignore[arg-type]
            buckets = buckets[bias.distances.clamp(-reach, reach) + reach]
            if torch.equal(buckets.diff() != 0, changes):
                with torch.random.fork_rng(devices=[]):
                    scheme = T5Bias(len(bias.values), device="cpu", **options).requires_grad_(False)  # type: ignore[arg-type]
                scheme.weight.zero_()[buckets] = bias.values.T.to(scheme.weight)
                return scheme
    return None


def _filled(bias: ByDistance) -> Tensor:
    """A distance that no query sees takes the value of the next that one does."""
    every = torch.arange(int(bias.distances[0]), int(bias.distances[-1]) + 1, device="cpu")
    return bias.values[:, torch.searchsorted(bias.distances, every)]
