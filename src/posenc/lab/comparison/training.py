"""Training one model, in a way that can stop after any step and go on as if it had not."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from posenc.lab.comparison.corpus import Corpus
from posenc.lab.comparison.folder import Checkpoint, Folder
from posenc.lab.comparison.process_group import ProcessGroup
from posenc.lab.comparison.records import Settings

CHECKPOINT_SECONDS = 5.0
WARMUP_SHARE = 0.05
FINAL_RATE_SHARE = 0.1
MAX_GRADIENT_NORM = 1.0


def byte_losses(model: nn.Module, rows: Tensor, settings: Settings) -> Tensor:
    """The loss of each byte but the first in each row, given those before it."""
    autocast = settings.precision != "float32"
    with torch.autocast(rows.device.type, getattr(torch, settings.precision) if autocast else None, enabled=autocast):
        logits = model(rows[:, :-1])
    losses = nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten(), reduction="none")
    return losses.view(len(rows), -1)


def learning_rate(step: int, settings: Settings) -> float:
    warmup = math.ceil(WARMUP_SHARE * settings.steps)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (settings.steps - warmup))) / 2
    return settings.learning_rate * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine)


@dataclass
class History:
    """An entry for each step so far."""

    losses: list[float]
    seconds: list[float]

    @property
    def diverged(self) -> bool:
        return bool(self.losses) and not math.isfinite(self.losses[-1])


class Trainer:
    """A step's batch, rate and random numbers follow from its number, so a checkpoint needs to hold none of them."""

    def __init__(
        self, model: nn.Module, scheme: str, seed: int, corpus: Corpus, settings: Settings, group: ProcessGroup
    ) -> None:
        self.model, self.scheme, self.seed = model.to(group.device).train(), scheme, seed
        self.corpus, self.settings, self.group = corpus, settings, group
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self.scaler = torch.GradScaler(group.device.type, enabled=settings.precision == "float16")
        self.history = History([], [])

    def train(self, folder: Folder, on_step: Callable[[int], None]) -> History:
        if checkpoint := self.group.on_rank_zero(partial(folder.load_checkpoint, self.scheme, self.seed)):
            self._restore(checkpoint)
        model, history, saved = self.group.wrap(self.model), self.history, time.perf_counter()
        while len(history.losses) < self.settings.steps and not history.diverged:
            began = time.perf_counter()
            history.losses.append(self._step(model, len(history.losses)))
            history.seconds.append(time.perf_counter() - began)
            if self.group.rank == 0 and time.perf_counter() - saved >= CHECKPOINT_SECONDS:
                folder.save_checkpoint(*self._checkpoint())
                saved = time.perf_counter()
            on_step(len(history.losses))
        return history

    def _step(self, model: nn.Module, step: int) -> float:
        settings, group = self.settings, self.group
        torch.manual_seed(hash((self.seed, step, group.rank)))  # for an encoding with dropout
        rows = self.corpus.batch(self.seed, step)[group.rank :: group.size].to(group.device)
        # The ranks' gradients are averaged, and their shares of the batch may differ by a row.
        loss = byte_losses(model, rows, settings).mean() * (len(rows) * group.size / settings.batch_size)
        self.optimizer.param_groups[0]["lr"] = learning_rate(step, settings)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM, foreach=group.device.type != "mps")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return group.mean(loss.detach())

    def _checkpoint(self) -> Checkpoint:
        tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
        tensors |= {name: torch.tensor(values, dtype=torch.float64) for name, values in vars(self.history).items()}
        return tensors, {"scheme": self.scheme, "seed": self.seed, "scaler": self.scaler.state_dict()}

    def _restore(self, checkpoint: Checkpoint) -> None:
        tensors, notes = checkpoint
        weights, optimizer = {}, self.optimizer.state_dict()
        for key, tensor in tensors.items():
            part, _, name = key.partition(".")
            if part == "model":
                weights[name] = tensor
            elif part == "optimizer":
                index, _, name = name.partition(".")
                optimizer["state"].setdefault(int(index), {})[name] = tensor
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(optimizer)
        self.scaler.load_state_dict(notes["scaler"])
        self.history = History(tensors["losses"].tolist(), tensors["seconds"].tolist())
