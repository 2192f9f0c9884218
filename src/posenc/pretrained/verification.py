"""Running a written checkpoint at its new size, the way that its users will: with plain transformers."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posenc import Rotary
from posenc._progress import ProgressCallback
from posenc.pretrained import limits, running
from posenc.pretrained.checkpoint import Checkpoint
from posenc.pretrained.families import WRAPPERS
from posenc.pretrained.parts import Model, describe_checkpoint, with_weights

_TASK = "running the result"


def run(folder: Path, size: int, device: torch.device, report: ProgressCallback) -> str:
    """Raise unless the model takes `size` tokens or pixels and gives finite numbers. Return what was done."""
    checkpoint = Checkpoint(folder)
    model = with_weights(describe_checkpoint(checkpoint), checkpoint)
    report(_TASK, 0, size)
    # Most processors are slow at 16-bit arithmetic.
    dtype = torch.float32 if device.type == "cpu" else "auto"
    network, _ = running.load_network(folder, checkpoint.config, _class_name(checkpoint), dtype)
    _check_frequencies(network, model)
    if model.text_parts:
        _check_tokenizer(checkpoint, folder, size)
        done = f"{size:,} tokens"
    else:
        pixels = _pixels(checkpoint, folder, size)
        done = f"{size} x {size} pixels" + " from its own image processor" * limits.has_image_processor(checkpoint)
    with running.transformers_doing(f"run the result on {done}, so nothing was written"), torch.inference_mode():
        network.to(device)
        if model.text_parts:
            out = _run_text(network, model, size, report)
        else:
            out = network(pixel_values=pixels.to(device, network.dtype))[0]
    if not out.isfinite().all():
        raise ValueError(f"the result gives NaN or infinity on {done}, so nothing was written; check the source")
    report(_TASK, size, size)
    return f"reloaded as {type(network).__name__} and run on {done}"


def _class_name(checkpoint: Checkpoint) -> str:
    with running.transformers_doing("find the model's class") as transformers:
        for name in checkpoint.config.get("architectures") or ():
            found = getattr(transformers, name, None)
            if isinstance(found, type) and issubclass(found, torch.nn.Module):
                return str(name)
    return "AutoModelForImageTextToText" if checkpoint.config["model_type"] in WRAPPERS else "AutoModel"


def _check_frequencies(network: Any, model: Model) -> None:
    """transformers passes over what it does not understand in a config, so see what it made of this one."""
    for name, part in model.parts.items():
        if isinstance(part.encoding, Rotary) and not part.has_hard_limit:
            buffer = "rotary_emb." + (f"{name}_inv_freq" if name else "inv_freq")
            for key, theirs in network.named_buffers():
                if not key.endswith(buffer) or "vision" in key:
                    continue
                ours = part.encoding.frequencies()
                if theirs.shape != ours.shape or not torch.allclose(theirs.double(), ours, rtol=1e-4, atol=0):
                    raise ValueError(
                        "this release of transformers reads other frequencies from the new config than were meant, "
                        "so nothing was written; try another method"
                    )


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


def _run_text(network: Any, model: Model, length: int, report: ProgressCallback) -> Tensor:
    config, device = network.config.get_text_config(), network.device
    # Padding takes no position in some models, so a token that is not padding reaches the last one.
    ids = torch.full((length,), 4 if getattr(config, "pad_token_id", None) == 3 else 3, device=device)
    if model.family.causal and network.can_generate():
        for done, logits in running.logits_in_chunks(network, ids, length - 1):  # noqa: B007
            report(_TASK, done, length)
        return logits
    inputs = {"input_ids": ids[None]}
    if config.is_encoder_decoder and len(model.text_parts) < len(model.parts):
        frames = 2 * config.max_source_positions  # Whisper's convolutions halve them
        inputs = {"input_features": torch.zeros(1, config.num_mel_bins, frames, device=device, dtype=network.dtype)}
    if config.is_encoder_decoder and "decoder" in model.parts:
        inputs["decoder_input_ids"] = ids[None]
    # Without its head, whose logits for every token could take more memory than all the rest.
    return network.base_model(**inputs)[0]  # type: ignore[no-any-return]
