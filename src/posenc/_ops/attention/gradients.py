"""`torch.autograd.grad` for lists in which only some tensors take part."""

from collections.abc import Sequence

import torch
from torch import Tensor


def gradients(
    outputs: Sequence[Tensor | None], inputs: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """One for each input; None where it requires none, or no output depends on it."""
    pairs = [(x, g) for x, g in zip(outputs, grads, strict=True) if x is not None and g is not None and x.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    used, incoming = zip(*pairs, strict=True)
    leaves = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(used, leaves, incoming, create_graph=torch.is_grad_enabled(), allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]
