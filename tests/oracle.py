"""The formulas in mpmath, and ways to compare with them."""

import mpmath
import torch

mpmath.mp.dps = 50
FAR = [0, 1, -1, 15, 16, 257, 4095, 65537, 10**6, 2**24 + 1, -(10**9) - 7, 2**31 - 1, 2**31, -(2**31)]


def ladder(dim, base=10000):
    return [mpmath.mpf(base) ** (-mpmath.mpf(2 * k) / dim) for k in range((dim + 1) // 2)]


def cos_sin(positions, frequencies):
    return tuple(
        torch.tensor([[float(f(mpmath.mpf(p) * w)) for w in frequencies] for p in positions], dtype=torch.float64)
        for f in (mpmath.cos, mpmath.sin)
    )


def sinusoid(positions, dim):
    return torch.stack(cos_sin(positions, ladder(dim))[::-1], -1).flatten(1)[:, :dim]


def close(actual, expected, atol=1e-6):
    """Element by element, to an absolute tolerance that may be a tensor. Shapes must be equal."""
    actual = actual.detach().cpu().double()
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    assert actual.shape == expected.shape
    excess = (actual - expected).abs() - (atol.cpu() if isinstance(atol, torch.Tensor) else atol)
    assert (excess <= 0).all(), f"off by {excess.max():.3g} more than the tolerance"


def drift(positions):
    """What a peer that forms its angles in float32 may be off by, as a column."""
    return 1e-6 + 2.5e-7 * torch.as_tensor(positions).abs()[..., None].double()
