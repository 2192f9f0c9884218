"""Attention from its definition, and a comparison of values and gradients with it."""

import pytest
import torch

import posenc
from tests.oracle import close

schemes = pytest.mark.parametrize("name", ["none", "alibi", "t5"])


def dense(
    pe, q, k, v, positions=None, *,
    causal=False, mask=None, documents=None, scale=None, q_positions=None, q_documents=None, window=None, bias=None,
    lookups=(),
):  # fmt: skip
    queries, keys = q.shape[2], k.shape[2]
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    allowed = torch.ones_like(scores, dtype=torch.bool)
    if causal or window or isinstance(pe, posenc.RelativeBias) or any(x.k_coordinates is None for x in lookups):
        key_at = torch.atleast_2d(torch.arange(keys) if positions is None else positions)
        query_at = key_at[:, keys - queries :] if q_positions is None else torch.atleast_2d(q_positions)
        distances = key_at[:, None] - query_at[:, :, None]
    if isinstance(pe, posenc.RelativeBias):
        scores = scores + pe.at(distances, q.dtype).transpose(0, 1)
    for x in lookups:
        own = distances if x.k_coordinates is None else x.k_coordinates[:, None] - x.q_coordinates[:, :, None]
        rows = (own - x.first_distance).clamp(0, x.table.shape[-2] - 1).expand(len(q), -1, -1)
        vectors = x.vectors.repeat_interleave(q.shape[1] // x.vectors.shape[1], 1)
        table = x.table.expand(q.shape[1], -1, -1)[:, rows]
        term = torch.einsum(f"bh{'j' if x.of_keys else 'i'}d,hbijd->bhij", vectors, table)
        scores = scores + term * ((q.shape[-1] ** -0.5 if scale is None else scale) if x.scaled else 1)
    if causal:
        allowed = allowed.tril(keys - queries) if q_positions is None else allowed & (distances[:, None] <= 0)
    if window:
        allowed = allowed & (distances[:, None].abs() < window)
    if mask is not None:
        allowed = allowed & (mask[:, None, None] if mask.ndim == 2 else mask)
    if documents is not None:
        own = documents[:, keys - queries :] if q_documents is None else q_documents
        allowed = allowed & (documents[:, None, None] == own[:, None, :, None])
    if bias is not None:
        scores, allowed = scores + bias, allowed & (bias != -torch.inf)
    return (scores.masked_fill(~allowed, torch.finfo(q.dtype).min).softmax(-1) * allowed) @ v


def build(name, heads):
    pe = posenc.build(name, dim=heads, num_heads=heads, causal=False).double()
    for weight in pe.parameters():
        weight.data.normal_()
    return pe


def check(pe, q, k, v, *positions, attend=None, **options):
    attend = attend or pe.attend
    given = [x for x in (q, k, v, *positions, *options.values(), *pe.parameters()) if isinstance(x, torch.Tensor)]
    given += [x for lookup in options.get("lookups", ()) for x in (lookup.vectors, lookup.table)]
    for x in (q, k, v):
        x.requires_grad_()
    inputs = [x for x in given if x.requires_grad]
    ours, expected = attend(q, k, v, *positions, **options), dense(pe, q, k, v, *positions, **options)
    close(ours, expected, 1e-12)
    with torch.no_grad():
        close(attend(q, k, v, *positions, **options), expected, 1e-12)
    incoming = torch.randn_like(ours)
    gradients = (torch.autograd.grad(out, inputs, incoming, materialize_grads=True) for out in (ours, expected))
    for a, b in zip(*gradients, strict=True):
        close(a, b, 1e-10)


class Learned(posenc.RelativeBias):
    """A user's bias, which takes fractional positions too."""

    def __init__(self, num_heads=2, dropout=0.0):
        super().__init__(num_heads)
        self.network = torch.nn.Sequential(torch.nn.Linear(1, num_heads), torch.nn.Dropout(dropout)).double()
        self.unused = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))

    def at(self, distances, dtype):
        return self.network(distances.double()[..., None]).sin().movedim(-1, 0).to(dtype)
