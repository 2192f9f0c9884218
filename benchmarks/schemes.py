"""The schemes of published checkpoints against the code that defines them, at each model's usual size."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed
from diffusers.pipelines.shap_e.renderer import posenc_nerf
from transformers.models.beit import modeling_beit as beit
from transformers.models.deberta_v2 import modeling_deberta_v2 as deberta
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.dinov3_vit import modeling_dinov3_vit as dinov3
from transformers.models.ministral3.modeling_ministral3 import get_llama_4_attn_scale
from transformers.models.sam import modeling_sam as sam
from transformers.models.swin import modeling_swin as swin
from transformers.models.swinv2 import modeling_swinv2 as swinv2
from transformers.models.wav2vec2_bert import modeling_wav2vec2_bert as wav2vec

import posenc
from benchmarks.timing import Races, Work, footprint, print_races, print_table
from tests import ported

Pair = dict[str, Work]
SDPA: dict[str, Any] = {"attn_implementation": "sdpa"}


def layers(theirs: torch.nn.Module, port: Callable[[Any], None], *args: Any, **kwargs: Any) -> Pair:
    """A whole attention layer, projections included, before and after its port."""
    ours = copy.deepcopy(theirs.eval())
    port(ours)
    return {"posenc": partial(ours, *args, **kwargs), "its library": partial(theirs, *args, **kwargs)}


def conformer(kind: str, length: int) -> Pair:
    config, x = hf.Wav2Vec2BertConfig(position_embeddings_type=kind, **SDPA), torch.randn(1, length, 1024)
    table = wav2vec.Wav2Vec2BertRelPositionalEmbedding(config)(x) if kind == "relative" else None
    return layers(
        wav2vec.Wav2Vec2BertSelfAttention(config), ported.wav2vec2_bert, x, relative_position_embeddings=table
    )


def deberta_v3(length: int) -> Pair:
    config = hf.DebertaV2Config(
        hidden_size=768, num_attention_heads=12, num_hidden_layers=1, relative_attention=True, position_buckets=256,
        share_att_key=True, norm_rel_ebd="layer_norm", pos_att_type=["p2c", "c2p"],
    )  # fmt: skip
    encoder, x = deberta.DebertaV2Encoder(config), torch.randn(1, length, 768)
    shared = {"relative_pos": encoder.get_rel_pos(x), "rel_embeddings": encoder.get_rel_embedding()}
    mask = encoder.get_attention_mask(torch.ones(1, length, dtype=torch.int64))
    return layers(encoder.layer[0].attention.self, partial(ported.deberta_v2, encoder=encoder), x, mask, **shared)


def beit_base() -> Pair:
    theirs = beit.BeitLayer(hf.BeitConfig(use_relative_position_bias=True, **SDPA)).eval()
    ours, x = copy.deepcopy(theirs), torch.randn(1, 197, 768)
    ported.beit(ours)
    return {
        "posenc": partial(ours.attention, x),
        "its library": lambda: theirs.attention(x, theirs.relative_position_bias((14, 14))),
    }


SEQUENCES: dict[str, Callable[[int], Pair]] = {
    "`ShawBias`, wav2vec2-BERT": partial(conformer, "relative_key"),
    "`TransformerXL`, wav2vec2-BERT": partial(conformer, "relative"),
    "`Disentangled`, DeBERTa-v3-base": deberta_v3,
}


def attention() -> Races:
    for name, make in SEQUENCES.items():
        yield f"{name}, 512 tokens", make(512)
    config = hf.SamVisionConfig(**SDPA)
    for label, window, x in (
        ("25 windows", 14, torch.randn(25, 14, 14, 768)),
        ("global", 0, torch.randn(1, 64, 64, 768)),
    ):
        yield f"`DecomposedBias`, SAM-base, {label}", layers(sam.SamVisionSdpaAttention(config, window), ported.sam, x)
    theirs = swin.SwinAttention(hf.SwinConfig(**SDPA), 96, 3, 7)
    yield "`GridBias`, Swin-T, 64 windows", layers(theirs, ported.swin, torch.randn(64, 49, 96))
    yield "`GridBias`, BEiT-base", beit_base()
    theirs = swinv2.Swinv2SelfAttention(hf.Swinv2Config(), 96, 3, 8)
    yield "`ContinuousGridBias`, Swin V2-T, 64 windows", layers(theirs, ported.swinv2, torch.randn(64, 64, 96))


def trailing_channels() -> Pair:
    q, rope = torch.randn(1, 128, 512, 192), posenc.Rotary(192, rotary_dim=64, channels="last", layout="interleaved")
    k, for_keys = torch.randn(1, 1, 512, 64), posenc.Rotary(64, layout="interleaved")
    cos, sin = (x.repeat(1, 1, 2) for x in rope.cos_sin(torch.arange(512)[None]))

    def theirs() -> object:
        turned, k_turned = deepseek.apply_rotary_pos_emb_interleave(q[..., 128:], k, cos, sin)
        return torch.cat((q[..., :128], turned), -1), k_turned

    return {"posenc": lambda: (rope(q), for_keys(k)), "its library": theirs, "a copy": q.clone}


def image_rotary() -> Pair:
    q, k = torch.randn(2, 8, 12, 201, 64)
    rope, cells = posenc.MultiAxisRotary.preset("dinov3", 64), posenc.positions.dinov3(14, 14)
    tables = dinov3.DINOv3ViTRotaryEmbedding(hf.DINOv3ViTConfig()).eval()(torch.zeros(1, 3, 224, 224))
    return {
        "posenc": lambda: rope.rotate(q, k, cells),
        "its library": lambda: dinov3.apply_rotary_pos_emb(q, k, *tables),
        "a copy": lambda: (q.clone(), k.clone()),
    }


def video_rotary() -> Pair:
    q, rope, cells = (
        torch.randn(1, 12, 7800, 128),
        posenc.MultiAxisRotary.preset("wan"),
        posenc.positions.grid(5, 30, 52),
    )
    tables = [x.view(7800, 128).float() for x in WanRotaryPosEmbed(128, (1, 1, 1), 64)(torch.zeros(1, 1, 5, 30, 52))]
    return {"posenc": lambda: rope(q, cells), "its library": lambda: apply_rotary_emb(q, tables), "a copy": q.clone}


def temperature(offset: int) -> Pair:
    q, pe, at = torch.randn(1, 32, 2048, 128), posenc.QueryTemperature(0.1, 16384), torch.arange(2048)[None] + offset
    return {
        "posenc": lambda: pe.rotate(q, q, offset=offset),
        "its library": lambda: q * get_llama_4_attn_scale(at, 0.1, 16384).to(q.dtype),
        "a copy": q.clone,
    }


def others() -> Races:
    yield '`channels="last"`, DeepSeek-V3, 512 tokens', trailing_channels()
    yield "`dinov3`, 8 images", image_rotary()
    yield "`wan`, 7,800 tokens", video_rotary()
    yield "`QueryTemperature`, Ministral 3, the first 2,048 tokens", temperature(0)
    yield "`QueryTemperature`, 2,048 tokens past its length", temperature(20000)
    theirs, cells = sam.SamPositionalEmbedding(hf.SamVisionConfig(hidden_size=2)), posenc.positions.sam(64, 64)
    ours = posenc.FourierFeatures.from_weight(theirs.positional_embedding)
    yield "`FourierFeatures`, SAM's grid", {"posenc": lambda: ours.encode(cells), "its library": lambda: theirs(cells)}
    nerf, points = posenc.FourierFeatures(3, 15, kind="shap_e"), torch.rand(65536, 3)
    yield (
        "`FourierFeatures`, Shap-E, 65,536 points",
        {"posenc": lambda: nerf.encode(points), "its library": lambda: posenc_nerf(points)},
    )


def long_call(name: str, who: str) -> Work:
    return torch.no_grad()(SEQUENCES[name](4096)[who])


@torch.no_grad()
def main() -> None:
    print_races("One attention layer", attention())
    print_races("The scheme alone", others())
    rows = []
    for name in SEQUENCES:
        (our_time, ours), (their_time, theirs) = (footprint(long_call, name, who) for who in ("posenc", "its library"))
        rows.append(
            [name, f"{ours:,.0f} MB", f"{theirs:,.0f} MB", f"{ours / theirs:.2f}", f"{our_time / their_time:.2f}"]
        )
    print_table(["One layer at 4,096 tokens", "posenc", "its library", "÷ its memory", "÷ its time"], rows)
