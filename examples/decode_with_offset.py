"""Decode one token at a time with a KV cache. `offset` says how many tokens came before."""

import torch

import posenc

torch.manual_seed(0)
x = torch.randn(1, 10, 32)


def heads(x):
    return x.unflatten(-1, (4, 8)).transpose(1, 2)


for name in ("sinusoidal", "learned", "rotary", "alibi", "t5"):
    pe = posenc.build(name, dim=32, num_heads=4, max_length=10, causal=True)

    v = heads(pe.embed(x))
    all_at_once = pe.attend(*pe.rotate(v, v), v, causal=True)

    keys, values, outputs = [], [], []
    for step in range(10):
        v = heads(pe.embed(x[:, step : step + 1], offset=step))
        q, k = pe.rotate(v, v, offset=step)  # before the cache
        keys.append(k)
        values.append(v)
        outputs.append(pe.attend(q, torch.cat(keys, 2), torch.cat(values, 2), causal=True))  # after it

    torch.testing.assert_close(torch.cat(outputs, 2), all_at_once)
    print(f"{name}: ten cached steps equal one full pass")
