"""The relative biases. A distance is the key's position minus the query's."""

from bisect import bisect_left

import torch
from torch import Tensor

from posenc import checks

MAX_DISTANCE = 2**20


def alibi_slopes(num_heads: int) -> list[float]:
    """BLOOM's and MPT's slopes: a geometric series for the largest power of two heads, then values between its terms.

    Examples:
        >>> [1 / slope for slope in alibi_slopes(6)]
        [4.0, 16.0, 64.0, 256.0, 2.0, 8.0]
    """
    n = 1 << (checks.width("num_heads", num_heads).bit_length() - 1)
    return [2.0 ** (-8 * (head + 1 if head < n else head - n + 0.5) / n) for head in range(num_heads)]


def alibi(distances: Tensor, slopes: Tensor) -> Tensor:
    """`−slope · |distance|`, `(heads, *distances.shape)`, in the dtype of `slopes`."""
    return slopes[(slice(None),) + (None,) * distances.ndim] * distances.abs().neg().to(slopes.dtype)


def t5_buckets(*, num_buckets: int = 32, max_distance: int = 128, bidirectional: bool = True) -> list[int]:
    """T5's bucket for each distance from `−max_distance` to `max_distance`. Further ones share the end buckets.

    Half of a direction's buckets hold one distance each, and the rest widen logarithmically. Their edges are found in
    integers, so no rounding of a logarithm can move one.

    Examples:
        >>> t5_buckets(num_buckets=8, max_distance=4)
        [3, 3, 2, 1, 0, 5, 6, 7, 7]
    """
    directions = 2 if checks.flag("bidirectional", bidirectional) else 1
    each = checks.integer("num_buckets", num_buckets, 2 * directions, 1024) // directions
    exact, wide = each // 2, each - each // 2
    distances = range(checks.integer("max_distance", max_distance, exact + 1, MAX_DISTANCE) + 1)
    # Bucket exact + k starts at the least n with (n / exact)^wide >= (max_distance / exact)^k.
    edges = [bisect_left(distances, max_distance**k * exact ** (wide - k), key=lambda n: n**wide) for k in range(wide)]
    behind = [n if n < exact else exact - 1 + bisect_left(edges, n + 1) for n in distances]
    return behind[::-1] + [each + bucket if bidirectional else 0 for bucket in behind[1:]]


def t5_bias(distances: Tensor, weight: Tensor, buckets: Tensor) -> Tensor:
    """`weight[bucket, head]`, `(heads, *distances.shape)`, with `buckets` from `t5_buckets`."""
    reach = buckets.shape[0] // 2
    index = checks.integers("positions", distances).clamp(-reach, reach) + reach
    found = buckets.index_select(0, index.flatten())
    return weight.T.contiguous().gather(1, found.expand(weight.shape[1], -1)).view(weight.shape[1], *distances.shape)


def deberta_buckets(buckets: int = 256, max_distance: int | None = 512) -> list[int]:
    """DeBERTa's row for each distance from `−reach` to `reach`, beyond which it does not change.

    Half the buckets on each side hold one distance, and the others widen up to `max_distance`. Without that, all hold
    one. The rows count the query's position minus the key's, so they fall.

    Examples:
        >>> deberta_buckets(4, 5)
        [7, 7, 7, 6, 5, 4, 3, 2, 1, 1, 0]
    """
    buckets = checks.width("buckets", buckets)
    if max_distance is None:
        return [min(row, 2 * buckets - 1) for row in range(2 * buckets, -1, -1)]
    exact = buckets // 2
    if buckets % 2:
        raise ValueError(f"buckets must be even, but got {buckets}")
    if max_distance == -1:
        raise ValueError("max_distance=-1 in a config stands for its max_position_embeddings; pass that")
    reach = checks.integer("max_distance", max_distance, exact + 2, checks.MAX_WIDTH)
    gaps = torch.arange(reach, -reach - 1, -1, device="cpu")
    # In float32, since DeBERTa's rounding decides where a bucket ends.
    widest = torch.tensor((reach - 1) / exact, dtype=torch.float32, device="cpu")
    far = exact + ((gaps.abs().float() / exact).log() / widest.log() * (exact - 1)).ceil()
    signed = torch.where(gaps.abs() <= exact, gaps, gaps.sign() * far)
    return (signed.long() + buckets).clamp(0, 2 * buckets - 1).tolist()
