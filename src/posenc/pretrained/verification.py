"""Running a written checkpoint at its new size, the way that its users will."""

from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posenc._progress import ProgressCallback
from posenc.pretrained import capping, limits, running
from posenc.pretrained.checkpoint import Checkpoint
from posenc.pretrained.description import Model
from posenc.pretrained.parts import describe_checkpoint, with_weights
from posenc.pretrained.patching import patch, towers

_TASK = "running the result"


def run(folder: Path, size: int, device: torch.device, report: ProgressCallback) -> str:
    """Raise unless the model takes `size` tokens or pixels and gives finite numbers. Return what was done."""
    checkpoint = Checkpoint(folder)
    model = with_weights(describe_checkpoint(checkpoint), checkpoint)
    report(_TASK, 0, size)
    # Most processors are slow at 16-bit arithmetic.
    dtype = torch.float32 if device.type == "cpu" else "auto"
    network, _ = running.load_network(folder, checkpoint.config, running.class_name(checkpoint.config, model), dtype)
    tower = _main_tower(network, model)
    compared = _compare(tower, model)
    if method := capping.recorded(checkpoint.config):
        patch(network, **method.settings())
        done = f"{size:,} tokens under {method.method}"
    elif model.text_parts:
        _check_tokenizer(checkpoint, folder, size)
        done = f"{size:,} tokens"
    else:
        pixels = _pixels(checkpoint, folder, size)
        done = f"{size} x {size} pixels" + " from its own image processor" * limits.has_image_processor(checkpoint)
    with running.transformers_doing(f"run the result on {done}, so nothing was written"), torch.inference_mode():
        network.to(device)
        if model.text_parts:
            out = _run_text(network, tower, model, size, report)
        else:
            out = network(pixel_values=pixels.to(device, network.dtype))[0]
    outputs = out if isinstance(out, (tuple, list)) else [out]  # a backbone gives one for each stage
    if not all(each.isfinite().all() for each in outputs):
        raise ValueError(f"the result gives NaN or infinity on {done}, so nothing was written; check the source")
    report(_TASK, size, size)
    return f"reloaded as {type(network).__name__} and run on {done}; its weights loaded{compared}"


def _main_tower(network: Any, model: Model) -> Any:
    if model.main.path and isinstance(named := getattr(network, model.main.path[-1], None), torch.nn.Module):
        return named  # such as the decoder, whose encoder may be of the same type
    found = [module for module in towers(network) if module.config.model_type == model.main.model_type]
    return found[0] if found and model.family.towers else network


def _compare(tower: Any, model: Model) -> str:
    """Raise unless the loaded model holds what the new config and tables were meant to give it."""
    try:
        compared = dict.fromkeys(filter(None, [part.row.verify(part, tower) for part in model.main.parts]))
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
    # Padding takes no position in some models, so a token that is not padding reaches the last one.
    ids = torch.full((length,), 4 if getattr(config, "pad_token_id", None) == 3 else 3, device=device)
    if model.family.towers and network.config.is_encoder_decoder and not tower.config.is_encoder_decoder:
        network, config = tower, tower.config  # a decoder runs without its encoder
    if model.main.family.causal and network.can_generate():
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
