"""What was read of a layer, as the value that users get."""

import math

import torch
from torch import Tensor

from posenc import ALiBi, Encoding, RelativeBias, Rotary, RotaryBase
from posenc.migrate.fit.layers import FEWEST_TOKENS, Reading
from posenc.migrate.probe.attention import visible
from posenc.migrate.report.result import Layer

_DRAWN = 32  # tokens


def layer_of(reading: Reading) -> Layer:
    scores = expected = None
    if (
        reading.seen is not None
        and not reading.grid
        and reading.seen.scores.shape[2] >= reading.seen.scores.shape[1] >= FEWEST_TOKENS
    ):
        q, k, bias = (x[0] for x in reading.seen)
        length = min(len(q), _DRAWN)
        keys = slice(len(k) - len(q), len(k) - len(q) + length)
        q, k, bias = q[:length], k[keys], bias[:length, keys]
        seen = visible(bias)
        bias = bias - bias.diagonal().nan_to_num(0, 0, 0)[:, None]
        scores = (q @ k.T * q.shape[1] ** -0.5 + bias).masked_fill(~seen, torch.nan)
        if (meant := _meant(reading)) is not None:
            expected = _scores_under(meant, q[0], k[0], length).masked_fill(~seen, torch.nan)
        elif not reading.doubt:
            expected = scores
    return Layer(
        path=reading.attention.path,
        kind=reading.kind,
        encoding=reading.encoding,
        problems=tuple(reading.details),
        details=reading.details,
        doubt=reading.doubt or reading.question,
        grid=reading.grid.order if reading.grid else "",
        line=next((site.line for site in reading.sites if site.line), reading.attention.line),
        scores=scores if scores is not None and scores.isfinite().any() else None,
        expected=expected,
    )


def _meant(reading: Reading) -> Encoding | None:
    """None where one full pass is as it should be."""
    assert reading.seen is not None
    head_dim = reading.seen.q.shape[-1]
    if reading.expected is not None:
        return reading.expected
    if "one_sided_bias" in reading.details:
        return ALiBi(reading.heads)
    is_wrong = reading.details.keys() & {"not_relative", "wrong_axis", "wrong_frequencies"}
    return Rotary(head_dim, rotary_dim=head_dim - head_dim % 2) if is_wrong and head_dim > 1 else None


def _scores_under(scheme: Encoding, query: Tensor, key: Tensor, length: int) -> Tensor:
    q, k = (x.expand(1, 1, length, -1) for x in (query, key))
    bias = torch.zeros(length, length, device="cpu")
    for part in scheme.modules():
        if isinstance(part, RotaryBase) and part.head_dim == len(query) and part.seq_dim == -2:
            q, k = part.rotate(q, k)
        elif isinstance(part, RelativeBias):
            bias = part.bias(length, length, dtype=torch.float32, device="cpu")[0].detach()
    return (q @ k.mT)[0, 0] / math.sqrt(len(query)) + bias - bias.diagonal()[:, None]
