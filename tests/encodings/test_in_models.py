"""Models of transformers give the same attention outputs with posenc's schemes in place of their own."""

import pytest
import torch
import transformers as hf

import posenc
from tests import ported
from tests.oracle import close

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 16}
TOKENS = torch.arange(2 * 37).view(2, 37) * 7 % 50
REAL = torch.arange(37) < torch.tensor([[37], [30]])


def tiny(config, model=hf.AutoModel.from_config):
    """Many position weights start at zero, where any port would pass."""
    model = model(config).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def named(model, *suffixes):
    return [module for module in model.modules() if type(module).__name__.endswith(suffixes)]


@torch.no_grad()
def same_outputs(model, layers, port, *args, watched=None, real=None, **kwargs):
    outputs = []
    for layer in watched or layers:
        layer.register_forward_hook(
            lambda module, inputs, out: outputs.append(out[0] if real is None else out[0][real])
        )
    model(*args, **kwargs)
    expected = outputs.copy()
    outputs.clear()
    for layer in layers:
        port(layer)
    model(*args, **kwargs)
    assert len(expected) >= len(layers) > 0
    for ours, theirs in zip(outputs, expected, strict=True):
        close(ours, theirs, 1e-5)


@pytest.mark.parametrize("interleave", [True, False])
def test_deepseek_v3(interleave):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
    config = hf.DeepseekV3Config(
        **SIZES, vocab_size=50, num_key_value_heads=4, q_lora_rank=8, kv_lora_rank=8, qk_nope_head_dim=10,
        qk_rope_head_dim=6, v_head_dim=8, rope_interleave=interleave, max_position_embeddings=64,
        rope_parameters=yarn | {"mscale": 1.0, "mscale_all_dim": 1.0},
    )  # fmt: skip
    model = tiny(config)
    same_outputs(model, named(model, "Attention"), ported.deepseek_v3, TOKENS, use_cache=False)


def test_llama4():
    config = hf.Llama4TextConfig(
        **SIZES, vocab_size=50, num_key_value_heads=2, head_dim=8, no_rope_layers=[1, 0], floor_scale=4,
        intermediate_size_mlp=16, moe_layers=[],
    )  # fmt: skip
    model = tiny(config)
    same_outputs(model, named(model, "Attention"), ported.llama4, TOKENS, use_cache=False)


def test_swin_with_shifted_windows():
    model = tiny(hf.SwinConfig(image_size=48, embed_dim=8, depths=[2, 2], num_heads=[2, 4], window_size=3))
    same_outputs(model, named(model, "SwinAttention"), ported.swin, torch.randn(2, 3, 48, 72))


@pytest.mark.parametrize("trained", [(0, 0), (2, 3)])
def test_swin_v2(trained):
    from transformers.models.swinv2.modeling_swinv2 import Swinv2SelfAttention

    layer = tiny(hf.Swinv2Config(), lambda config: Swinv2SelfAttention(config, 16, 2, (3, 5), trained))
    same_outputs(layer, [layer], lambda layer: ported.swinv2(layer, trained), torch.randn(2, 15, 16))


def test_beit():
    model = tiny(hf.BeitConfig(**SIZES, image_size=16, patch_size=4, use_relative_position_bias=True))
    watched = named(model, "BeitAttention")
    same_outputs(model, named(model, "BeitLayer"), ported.beit, torch.randn(2, 3, 16, 16), watched=watched)


def test_sam_with_windows_and_a_global_layer():
    config = hf.SamVisionConfig(**SIZES, image_size=24, patch_size=4, window_size=4, global_attn_indexes=[1], mlp_dim=8)
    model = tiny(config, hf.SamVisionModel)
    same_outputs(model, named(model, "Attention"), ported.sam, torch.randn(2, 3, 24, 24))


def test_sam_resized_to_another_grid():
    from transformers.models.sam.modeling_sam import SamVisionAttention

    layer = tiny(hf.SamVisionConfig(**SIZES), lambda config: SamVisionAttention(config, 4))
    same_outputs(layer, [layer], lambda layer: ported.sam(layer, (3, 7)), torch.randn(2, 3, 7, 32))


@pytest.mark.parametrize("kind", ["relative", "relative_key"])
def test_wav2vec2_bert(kind):
    reach = {"left_max_position_embeddings": 9, "right_max_position_embeddings": 3}
    model = tiny(hf.Wav2Vec2BertConfig(**SIZES, **reach, position_embeddings_type=kind))
    layers, features = named(model, "SelfAttention"), torch.randn(2, 37, 160)
    same_outputs(model, layers, ported.wav2vec2_bert, features, attention_mask=REAL.long(), real=REAL)


@pytest.mark.parametrize(
    "options",
    [
        {"position_buckets": 8, "share_att_key": True, "norm_rel_ebd": "layer_norm"},
        {"position_buckets": 8, "pos_att_type": ["p2c"]},
        {"pos_att_type": ["c2p"]},
        {},
    ],
)
def test_deberta_v2(options):
    usual = {"relative_attention": True, "max_relative_positions": 20, "pos_att_type": ["p2c", "c2p"]}
    model = tiny(hf.DebertaV2Config(**SIZES, vocab_size=50, **usual | options))
    port = lambda layer: ported.deberta_v2(layer, model.encoder)  # noqa: E731
    same_outputs(model, named(model, "SelfAttention"), port, TOKENS, attention_mask=REAL.long(), real=REAL)


@pytest.mark.pretrained
def test_mpnet_with_its_real_weights():
    name = "sentence-transformers/all-mpnet-base-v2"
    model = hf.AutoModel.from_pretrained(name).eval()
    texts = ["The lion kills the tiger, and the tiger kills the lion. " * 14, "A short one."]
    batch = hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    real, table = batch.attention_mask.bool(), model.embeddings.position_embeddings
    learned = posenc.Learned.from_weight(table.weight, start=2)

    def port(layer):
        ported.mpnet(layer, model.encoder)
        table.forward = lambda ids: learned.encode(posenc.positions.from_mask(real))

    same_outputs(model, named(model, "SelfAttention"), port, real=real, **batch)
