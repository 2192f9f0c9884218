"""`make explorer-models` runs this, to make the weights that the package ships."""

import torch
from safetensors.torch import save_file

import posenc
from posenc import _files
from posenc.lab.explorer import models
from posenc.lab.transformer import Transformer

STEPS = 3000
BATCH_SIZE = 32
LEARNING_RATE = 1e-2


def train(scheme: str, steps: int = STEPS) -> Transformer:
    torch.manual_seed(0)
    model, generator = models.untrained(scheme), torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.1)
    for _ in range(steps):
        tokens = models.texts(BATCH_SIZE, models.TRAINED_LENGTH, generator)
        logits = model(tokens)[:, models.LAG :]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, : -models.LAG].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model


if __name__ == "__main__":
    every_model = torch.nn.ModuleDict({scheme: train(scheme) for scheme in posenc.SCHEMES})
    with _files.atomic(models.WEIGHTS, overwrite=True) as partial:
        save_file(every_model.half().state_dict(), partial)
