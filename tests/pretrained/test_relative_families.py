"""What `load` gives for the families with weights in their attention, against the model's own attention weights."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import posenc
from posenc.pretrained import extend, from_config, inspect, load, plots
from tests.pretrained import tiny

LAYERS = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 8}
TEXT = LAYERS | {"vocab_size": len(tiny.WORDS), "max_position_embeddings": 24, "pad_token_id": 1}
RELATIVE = TEXT | {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_biased_input": False}
V3 = RELATIVE | {"position_buckets": 6, "share_att_key": True, "norm_rel_ebd": "layer_norm", "layer_norm_eps": 0.1}
SOUND = LAYERS | {"feature_projection_input_dim": 6, "left_max_position_embeddings": 5}


def saved(folder, model_type, settings):
    """With weights that are large enough for every term to matter."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "embed_positions" not in name:
            weight.normal_(std=0.3)
    model.save_pretrained(folder)
    return model


def outputs(model, **inputs):
    """That of every module, by its path."""
    seen = {}
    for path, module in model.named_modules():
        module.register_forward_hook(lambda _, args, out, path=path: seen.update({path: out, f"{path}<": args}))
    model(**inputs, output_attentions=True)
    return seen


def by_head(x, heads=2):
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def weights_of(pe, q, k, **options):
    return pe.attend(q, k, torch.eye(k.shape[2]).expand(*k.shape[:2], -1, -1), **options)


def assert_gives(theirs, pe, q, k, **options):
    assert_close(weights_of(pe, *pe.rotate(q, k), **options), theirs, atol=1e-5, rtol=0)
    options.pop("mixes", None)
    assert (weights_of(posenc.Encoding(), q, k, **options) - theirs).abs().max() > 1e-3


@pytest.mark.parametrize("settings", [V3, RELATIVE, RELATIVE | {"pos_att_type": ["p2c"], "max_relative_positions": 5}])
def test_deberta_v2(settings, tmp_path):
    seen = outputs(saved(tmp_path, "deberta-v2", settings), input_ids=tiny.ids(40))
    q, k = (by_head(seen[f"encoder.layer.1.attention.self.{name}_proj"]) for name in ("query", "key"))
    if settings.get("share_att_key"):  # the projections ran on the embeddings last
        model, x = tiny.reload(tmp_path), seen["encoder.layer.1.attention.self<"][0]
        layer = model.encoder.layer[1].attention.self
        q, k = by_head(layer.query_proj(x)), by_head(layer.key_proj(x))
    assert_gives(seen[""].attentions[1], load(tmp_path, part="layer1"), q, k)


def test_deberta_with_a_table_too_is_extended_without_moving_its_buckets(source, out):
    model = saved(source, "deberta", RELATIVE | {"position_biased_input": True})
    seen, layer = outputs(model, input_ids=tiny.ids(24)), model.encoder.layer[0].attention.self
    q, k, _ = by_head(seen["encoder.layer.0.attention.self.in_proj"]).chunk(3, 3)
    assert_gives(seen[""].attentions[0], load(source, part="layer0"), q + layer.q_bias.view(2, 1, 8), k)
    assert [part.name for part in inspect(source).parts] == ["table", "layer0", "layer1"]
    assert extend(source, out, length=50, method="append").difference.is_rounding


def test_layers_that_are_alike_are_printed_once_and_one_must_be_named(cli, tmp_path):
    saved(tmp_path, "deberta-v2", V3)
    out = cli("inspect", tmp_path)[1]
    assert (out.count("scheme"), "part      layer0 to layer1\n" in out) == (1, True)
    with pytest.raises(ValueError, match="pass part='layer0' or part='layer1'"):
        load(tmp_path)
    built, loaded = eval(inspect(tmp_path).parts[0].python), load(tmp_path, part="layer0")
    built.load_state_dict(loaded.state_dict())
    q = torch.randn(1, 2, 30, 8)
    assert torch.equal(built.attend(q, q, q), loaded.attend(q, q, q))
    assert from_config(tiny.read(tmp_path), part="layer1").attend(q, q, q).isfinite().all()


@pytest.mark.parametrize("kind", ["relative_key", "relative", "rotary"])
def test_conformers(kind, tmp_path):
    settings = SOUND | {"position_embeddings_type": kind, "rotary_embedding_base": 50}
    model = saved(tmp_path, "wav2vec2-bert", settings)
    seen, path = outputs(model, input_features=torch.randn(1, 30, 6)), "encoder.layers.1.self_attn"
    q, k = (by_head(seen[f"{path}.linear_{name}"]) for name in "qk")
    if kind == "rotary":
        turned, plain = (by_head(seen[f"{path}.linear_{name}<"][0]) for name in "qv")
        assert_close(load(tmp_path)(plain), turned)
        assert "turns the input of the query and key projections" in inspect(tmp_path).parts[0].remarks[0]
    else:
        assert_gives(seen[path][1], load(tmp_path, part="layer1"), q, k)


@pytest.mark.parametrize(("stage", "window"), [(0, 4), (1, 3)])
def test_swin_v2_whose_last_window_is_cut_to_the_grid(stage, window, tmp_path):
    settings = {"image_size": 12, "patch_size": 2, "embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2]}
    model = saved(tmp_path, "swinv2", settings | {"window_size": 4, "pretrained_window_sizes": [3, 2]})
    seen, path = (
        outputs(model, pixel_values=torch.randn(1, 3, 12, 12)),
        f"encoder.layers.{stage}.blocks.0.attention.self",
    )
    q, k = (torch.nn.functional.normalize(by_head(seen[f"{path}.{name}"]), dim=3) for name in ("query", "key"))
    bias = load(tmp_path, part=f"stage{stage}")
    assert bias.shape == (window, window)
    assert_gives(seen[path][1], bias, q * model.get_submodule(path).logit_scale.exp(), k, scale=1.0)
    assert len(plots.encodings(inspect(tmp_path)).axes) >= 2


@pytest.mark.parametrize("layer", [0, 1])
def test_inkling_with_the_factor_that_inspect_names(layer, tmp_path):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    settings = TEXT | heads | {f"swa_{name}": value for name, value in heads.items()}
    settings |= {"d_rel": 3, "rel_extent": 9, "sliding_window_size": 6, "local_layer_ids": [0]}
    settings |= {"log_scaling_n_floor": 4, "log_scaling_alpha": 0.5, "mlp_layer_types": ["dense"] * 2}
    seen, path = outputs(saved(tmp_path, "inkling_text", settings), input_ids=tiny.ids(20)), f"layers.{layer}.self_attn"
    q, k = (seen[f"{path}.{name}_norm"].transpose(1, 2) for name in "qk")
    mixes, found = by_head(seen[f"{path}.r_proj"]), inspect(tmp_path)
    if layer:
        formula = found.parts[1].remarks[1].rpartition(" by ")[2]
        factors = torch.tensor([[eval(formula, {"ln": math.log, "p": p})] for p in range(20)])
        q, mixes = q * factors, mixes * factors
    options = {"causal": True, "scale": 1 / 8, "window": None if layer else 6, "mixes": mixes}
    assert_gives(seen[path][1], load(tmp_path, part=f"layer{layer}"), q, k, **options)
    assert "the convolution self_attn.k_sconv is not described" in found.warnings


def test_roformer_and_its_stored_table(source, out):
    seen = outputs(saved(source, "roformer", TEXT), input_ids=tiny.ids(24))
    q, k = (by_head(seen[f"encoder.layer.1.attention.self.{name}"]) for name in ("query", "key"))
    assert_gives(seen[""].attentions[1], load(source), q, k)
    assert extend(source, out, length=50, method="extrapolate").difference.is_rounding
    table = tiny.reload(out).encoder.embed_positions
    assert_close(table.weight, table.create_weight())


def test_esm_runs_on_the_frequencies_that_it_stores(tmp_path):
    """Those of the published ESM-2 were rounded to float16."""
    saved(tmp_path, "esm", TEXT | {"position_embedding_type": "rotary", "rope_theta": 50.0, "mask_token_id": 0})
    assert repr(load(tmp_path)) == "Rotary(head_dim=8, base=50.0)"
    stored = load_file(tmp_path / "model.safetensors")
    changed = {name: 0.7 * values for name, values in stored.items() if name.endswith("inv_freq")}
    save_file(stored | changed, tmp_path / "model.safetensors")
    seen = outputs(
        transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="eager"), input_ids=tiny.ids(20)
    )
    q, k = (by_head(seen[f"encoder.layer.1.attention.self.{name}"]) for name in ("query", "key"))
    assert_gives(seen[""].attentions[1], eval(inspect(tmp_path).parts[0].python), q, k)


def test_longt5_has_a_second_bias_for_its_pooled_keys(tmp_path):
    settings = tiny.SETTINGS["t5"] | {"encoder_attention_type": "transient-global", "global_block_size": 2}
    layer = saved(tmp_path, "longt5", settings).encoder.block[0].layer[0].TransientGlobalSelfAttention
    assert torch.equal(load(tmp_path, part="encoder").bias(30, 30)[:, 10:20], layer.compute_bias(10)[0, 0])
    theirs = layer.compute_side_bias(torch.ones(1, 40), torch.ones(1, 20))[0]
    assert torch.equal(load(tmp_path, part="global").bias(20, 20).repeat_interleave(2, 1), theirs)
