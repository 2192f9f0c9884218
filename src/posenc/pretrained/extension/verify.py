"""Running a written checkpoint at its new size, and beside its source on input that both take."""

from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posenc._progress import ProgressCallback, silent
from posenc.pretrained.describe import methods
from posenc.pretrained.describe.description import Model
from posenc.pretrained.describe.parts import describe_checkpoint, with_weights
from posenc.pretrained.runtime import rotation, running
from posenc.pretrained.runtime.angles import forget_earlier_calls
from posenc.pretrained.runtime.loading import make_ready
from posenc.pretrained.runtime.patching import towers
from posenc.pretrained.source import limits, record
from posenc.pretrained.source.checkpoint import Checkpoint

_TASK = "running the result"
_LONGEST_COMPARED, _USUAL_LENGTH = 2048, 512
_ROUNDING = 1e-4  # as a share of the largest output


@dataclass(frozen=True)
class Difference:
    """How the result's output differs from the source's.

    Attributes:
        input: what both were given.
        largest: the largest difference in any number.
        scale: the largest of the source's numbers.
    """

    input: str
    largest: float
    scale: float

    @property
    def is_rounding(self) -> bool:
        return self.largest <= _ROUNDING * self.scale

    def __str__(self) -> str:
        if self.largest == 0:
            return f"the output on {self.input} is identical to the source's"
        return f"the output on {self.input} differs by up to {self.largest:.2g}, in numbers up to {self.scale:.3g}"


def run(
    source: Checkpoint, folder: Path, size: int, trained: int | None, device: torch.device, report: ProgressCallback
) -> tuple[str, Difference]:
    """Raise unless the model takes `size` tokens or pixels and gives finite numbers. Return what was done and seen."""
    report(_TASK, 0, size)
    checkpoint = Checkpoint(folder)
    new = _Loaded(checkpoint, device, is_verified=True)
    short = _short_length(describe_checkpoint(source), source, trained, size)
    if new.model.text_parts:
        _check_tokenizer(checkpoint, folder, size)
        method = record.summary(checkpoint.config)
        done, given = f"{size:,} tokens" + f" under {method}" * bool(method), f"{short:,} tokens"
    else:
        done = f"{size} x {size} pixels" + " from its own image processor" * limits.has_image_processor(checkpoint)
        given, pixels = "one picture, at each model's own size,", _pixels(checkpoint, folder, size)
    with running.transformers_doing(f"run the result on {done}, so nothing was written"):
        outputs = new.on_text(size, report) if new.model.text_parts else new.on_pixels(pixels)
        found = new.summary(short)
    if not all(each.isfinite().all() for each in outputs):
        raise ValueError(f"the result gives NaN or infinity on {done}, so nothing was written; check the source")
    proof = f"reloaded as {type(new.network).__name__} and run on {done}; its weights loaded{new.compared}"
    del new  # before the source is loaded
    old = _Loaded(source, device)
    with running.transformers_doing("run the source, so nothing was written"):
        expected = old.summary(short)
    report(_TASK, size, size)
    return proof, Difference(given, float((found - expected).abs().max()), float(expected.abs().max()))


class _Loaded:
    """A checkpoint as `load_model` runs it."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, is_verified: bool = False) -> None:
        config = checkpoint.config
        self.model = with_weights(describe_checkpoint(checkpoint), checkpoint)
        # Most processors are slow at 16-bit arithmetic.
        dtype = torch.float32 if device.type == "cpu" else "auto"
        with torch.random.fork_rng(devices=[]):  # so that a head which was not saved is the same in both
            torch.default_generator.manual_seed(0)
            self.network, _ = running.load_network(
                checkpoint.fetch(), config, running.class_name(config, self.model), dtype
            )
        self.tower = _main_tower(self.network, self.model)
        self.compared = _compare(self.tower, self.model) if is_verified else ""
        make_ready(self.network, self.model, record.arguments(config), forget_earlier_calls)
        with running.transformers_doing(f"move the model to {device}"):
            self.network.to(device)

    def summary(self, length: int) -> Tensor:
        """The output on a short text; or on a smooth picture, as a mean over the patches."""
        if self.model.text_parts:
            return self.on_text(length, silent)[0].float().cpu()
        assert self.model.image_size is not None
        channels = getattr(self.network.config, "num_channels", 3)
        coarse = torch.randn(1, channels, 4, 4, generator=torch.Generator().manual_seed(0))
        out = self.on_pixels(torch.nn.functional.interpolate(coarse, self.model.image_size, mode="bilinear"))[-1]
        return (out.mean((2, 3)) if out.ndim == 4 else out.mean(1) if out.ndim == 3 else out).float().cpu()

    @torch.inference_mode()
    def on_text(self, length: int, report: ProgressCallback) -> list[Tensor]:
        return [_run_text(self.network, self.tower, self.model, length, report)]

    @torch.inference_mode()
    def on_pixels(self, pixels: Tensor) -> list[Tensor]:
        out = self.network(pixel_values=pixels.to(self.network.device, self.network.dtype))[0]
        return list(out) if isinstance(out, (tuple, list)) else [out]  # a backbone gives one for each stage


def _short_length(model: Model, source: Checkpoint, trained: int | None, size: int) -> int:
    """As much as the source takes, since a method may change only the later positions."""
    if not model.text_parts:
        return 0
    own = trained or methods.length_of(model, source.config) or model.text_parts[0].trained_length or _USUAL_LENGTH
    return min(own, size, _LONGEST_COMPARED)


def _main_tower(network: Any, model: Model) -> Any:
    if model.main.path and isinstance(named := getattr(network, model.main.path[-1], None), torch.nn.Module):
        return named  # such as the decoder, whose encoder may be of the same type
    found = [module for module in towers(network) if module.config.model_type == model.main.model_type]
    return found[0] if found and model.family.towers else network


def _compare(tower: Any, model: Model) -> str:
    """Raise unless the loaded model holds what the new config and tables were meant to give it."""
    try:
        found = [part.reader.verify(part, tower) for part in model.main.parts]
        compared = dict.fromkeys(filter(None, [rotation.verify(model.main.rotary_parts, tower), *found]))
    except ValueError as error:
        raise ValueError(f"{error}, so nothing was written; try another method") from None
    return f", with the intended {' and '.join(compared)}" if compared else ""


def _check_tokenizer(checkpoint: Checkpoint, folder: Path, length: int) -> None:
    # The other formats may need sentencepiece, which the model itself does not.
    limit = running.load_tokenizer(folder).model_max_length if "tokenizer.json" in checkpoint.files else length
    if limit < length:
        raise ValueError(f"the tokenizer would still cut text at {limit:,} tokens, so nothing was written")


def _pixels(checkpoint: Checkpoint, folder: Path, size: int) -> Tensor:
    channels, generator = checkpoint.config.get("num_channels", 3), torch.Generator().manual_seed(0)
    if not limits.has_image_processor(checkpoint):
        return torch.randn(1, channels, size, size, generator=generator)
    picture = torch.randint(256, (size, size, channels), dtype=torch.uint8, generator=generator).numpy()
    with running.transformers_doing("run the image processor") as transformers:
        load = transformers.AutoImageProcessor.from_pretrained
        processor = load(folder, trust_remote_code=False, local_files_only=True)
        pixels: Tensor = processor(picture, return_tensors="pt", input_data_format="channels_last")["pixel_values"]
    if pixels.shape[-2:] != (size, size):
        raise ValueError(f"the image processor would give {tuple(pixels.shape[-2:])} pixels, so nothing was written")
    return pixels


def _run_text(network: Any, tower: Any, model: Model, length: int, report: ProgressCallback) -> Tensor:
    config, device = network.config.get_text_config(), network.device
    # Padding takes no position in some models, so only other tokens reach the last one.
    usable = range(3, min(getattr(config, "vocab_size", 0) or 16, 16))
    words = torch.tensor([word for word in usable if word != getattr(config, "pad_token_id", None)] or [0])
    ids = words[torch.randint(len(words), (length,), generator=torch.Generator().manual_seed(0))].to(device)
    if model.family.towers and network.config.is_encoder_decoder and not tower.config.is_encoder_decoder:
        network, config = tower, tower.config  # a decoder runs without its encoder
    if model.main.causal and network.can_generate():
        for chunk in running.read_in_chunks(network, ids, length - 1):
            report(_TASK, chunk.end, length)
        return chunk.logits
    inputs = {"input_ids": ids[None]}
    if config.is_encoder_decoder and len(model.text_parts) < len(model.main.parts):
        frames = 2 * config.max_source_positions  # Whisper's convolutions halve them
        inputs = {"input_features": torch.zeros(1, config.num_mel_bins, frames, device=device, dtype=network.dtype)}
    if tower.config.is_encoder_decoder and "decoder_input_ids" in signature(tower.forward).parameters:
        inputs["decoder_input_ids"] = ids[None]
    # Without its head, whose logits for every token could take more memory than all the rest.
    return getattr(tower, "base_model", tower)(**inputs)[0]  # type: ignore[no-any-return]
