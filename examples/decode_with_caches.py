"""Decode one token at a time with three kinds of KV cache. For every scheme, each equals the matching full pass."""

import torch

import posenc

LENGTH, SINKS, WINDOW = 12, 2, 4


def project(pe, x, offset=0):
    """q, k and v of new tokens. `offset` says how many came before. Keys are rotated before they enter a cache."""
    v = pe.embed(x, offset=offset)[..., -32:].unflatten(-1, (4, 8)).transpose(1, 2)  # stands for your projections
    return *pe.rotate(v, v, offset=offset), v


def steps(pe, x):
    return [(step, *project(pe, x[:, step : step + 1], step)) for step in range(LENGTH)]


def growing(pe, x):
    """The query is the last of the keys, which is what `attend` assumes."""
    keys, values = [], []
    for _, q, k, v in steps(pe, x):
        keys.append(k)
        values.append(v)
        yield pe.attend(q, torch.cat(keys, 2), torch.cat(values, 2), causal=True)


def preallocated(pe, x):
    """Slot `j` is for position `j`, so causality hides the slots that are still empty."""
    keys, values = torch.zeros(2, 1, 4, LENGTH, 8)
    for step, q, k, v in steps(pe, x):
        keys[:, :, [step]], values[:, :, [step]] = k, v
        yield pe.attend(q, keys, values, q_positions=torch.tensor([step]), causal=True)


def ring(pe, x):
    """The first tokens stay, and each later one takes the slot of the oldest. `held` is the position in each slot."""
    keys, values = torch.zeros(2, 1, 4, SINKS + WINDOW, 8)
    held = torch.full((SINKS + WINDOW,), -1)
    for step, q, k, v in steps(pe, x):
        slot = step if step < SINKS else SINKS + (step - SINKS) % WINDOW
        keys[:, :, [slot]], values[:, :, [slot]], held[slot] = k, v, step
        yield pe.attend(q, keys, values, held, q_positions=torch.tensor([step]), mask=held >= 0, causal=True)


torch.manual_seed(0)
x, index = torch.randn(1, LENGTH, 32), torch.arange(LENGTH)
is_in_ring = (index < SINKS) | (index[:, None] - index < WINDOW)

for name in posenc.SCHEMES:
    pe = posenc.build(name, dim=32, num_heads=4, max_length=LENGTH, causal=True).requires_grad_(False)
    for cache, mask in ((growing, None), (preallocated, None), (ring, is_in_ring[None, None])):
        full_pass = pe.attend(*project(pe, x), causal=True, mask=mask)
        torch.testing.assert_close(torch.cat(list(cache(pe, x)), 2), full_pass)
    print(f"{name}: three caches equal the full pass")
