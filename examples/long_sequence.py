"""Encode 131,072 tokens at width 512, and measure the error against float64."""

import time

import torch

import posenc

LENGTH, DIM = 131_072, 512

pe, x = posenc.Sinusoidal(DIM), torch.zeros(1, LENGTH, DIM)
backend = "cpu" if any(status.name == "cpu" and status.available for status in posenc.backends()) else "reference"
with posenc.use_backend(backend):
    start = time.perf_counter()
    out = pe(x)
    seconds = time.perf_counter() - start

# At these positions the plain formula in float64 is good to about 1e-11.
error, frequencies = 0.0, 10000 ** (-torch.arange(0, DIM, 2, dtype=torch.float64) / DIM)
for positions in torch.arange(LENGTH).split(4096):
    angles = positions[:, None] * frequencies
    exact = torch.stack((angles.sin(), angles.cos()), -1).flatten(1)
    error = max(error, (out[0, positions] - exact).abs().max().item())

print(f"{LENGTH:,} tokens at width {DIM}: backend {backend}, {seconds * 1000:.0f} ms, largest error {error:.1e}")
assert error < 5e-7
