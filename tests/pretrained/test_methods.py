"""ReRoPE, Self-Extend and the sliding window in loaded models, and in checkpoints."""

import copy
import math

import pytest
import torch
import transformers
from torch.testing import assert_close

import posenc
from posenc.pretrained import extend, from_config, load_model, patch, unpatch
from posenc.pretrained.runtime import running
from tests.pretrained import tiny

METHODS = ["rerope", "self-extend", "window"]
CAUSAL = [name for name in tiny.ROTARY if name in tiny.CAUSAL]
LONG = 40
UNSCALED = {"gpt_oss": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}}
ORIGINAL = "original_max_position_embeddings"


def run(model, ids, cache=None, **options):
    with torch.no_grad():
        return model(input_ids=ids, **{running.cache_name(model): cache}, **options).logits


#: ReRoPE as Su gave it, which plain calls of the model can express.
PUBLISHED = {"window": 8, "far_temperature": 1.0, "log_scale": True}


def by_definition(model, method, ids):
    """Of a model with one layer: each query alone, with every key moved to the distance that the method gives it."""
    rows = []
    for i in range(ids.shape[1]):
        j = torch.arange(i + 1)
        distances = {
            "rerope": (i - j).clamp(max=8 if i >= tiny.LENGTH else i),
            "self-extend": torch.where(i - j < 4, i - j, i // 5 - j // 5 + 4 - 4 // 5),
            "window": (i - j).clamp(max=tiny.LENGTH),
        }[method]
        mask = ((i - j < tiny.LENGTH) | (j < 4) if method == "window" else j >= 0).long()
        sharpness = max(1, math.log(i + 1) / math.log(tiny.LENGTH)) if method == "rerope" else 1
        one = copy.deepcopy(model)
        for layer in (module for module in one.modules() if hasattr(module, "scaling")):
            layer.scaling *= sharpness
        positions = distances.max() - distances
        rows.append(run(one, ids[:, : i + 1], position_ids=positions[None], attention_mask=mask[None])[0, -1])
    return torch.stack(rows)[None]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("model_type", "implementation"),
    [("llama", "sdpa"), ("llama", "eager"), ("cohere", "sdpa"), ("gpt_neox", "sdpa"), ("gpt_oss", "eager")],
)
def test_logits_are_those_of_the_definition(model_type, implementation, method):
    changes = {"layer_types": ["full_attention"]} if model_type == "gpt_oss" else {}
    changes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}} if changes else {}
    model, ids = tiny.build(model_type, num_hidden_layers=1, **changes), tiny.ids(LONG)
    model.set_attn_implementation(implementation)
    expected = by_definition(model, method, ids)
    assert (run(model, ids) - expected).abs().max() > 0.05
    patch(model, method=method, length=LONG, **PUBLISHED if method == "rerope" else {})
    assert_close(run(model, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "implementation", "changes"),
    [
        ("llama", "sdpa", {}),
        ("llama", "eager", {}),
        ("gemma2", "eager", {"layer_types": ["full_attention"], "attn_logit_softcapping": 0.3}),
    ],
)
def test_by_default_far_keys_stand_at_five_eighths_and_are_cooled(model_type, implementation, changes):
    """The last query's weights at a temperature follow from the model's own, at the same distances."""
    model = tiny.build(model_type, num_hidden_layers=1, attn_implementation="eager", **changes)
    attention, ids, seen = model.model.layers[0].self_attn, tiny.ids(LONG), {}
    attention.v_proj.register_forward_hook(lambda _, args, out: seen.update(values=out[0]))
    attention.o_proj.register_forward_pre_hook(lambda _, args: seen.update(out=args[0][0, -1]))
    distances = torch.arange(LONG).flip(0).clamp(max=10)
    with torch.no_grad():
        given = {"position_ids": (10 - distances)[None], "attention_mask": torch.ones_like(ids)}
        weights = model(ids, output_attentions=True, **given).attentions[0][0, :, -1]
    plain, powers = seen["out"], weights[:, :-10] ** (1 / 0.4)
    weights[:, :-10] = powers * powers.sum(1, keepdim=True) ** (0.4 - 1)
    expected = (weights / weights.sum(1, keepdim=True) @ seen["values"]).flatten()
    assert (expected - plain).abs().max() > 0.05
    model.set_attn_implementation(implementation)
    run(patch(model, method="rerope"), ids)
    assert_close(seen["out"], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model_type", CAUSAL)
@pytest.mark.parametrize("method", ["rerope", "window"])
def test_one_instance_changes_and_only_past_the_trained_length(model_type, method):
    model, ids = tiny.build(model_type, **UNSCALED.get(model_type, {})), tiny.ids(LONG)
    other, before = type(model)(model.config).eval(), run(model, ids[:, : tiny.LENGTH])  # it shares the config
    other.load_state_dict(model.state_dict())
    config, keys = model.config.to_dict(), list(model.state_dict())
    whole = run(patch(model, method=method, length=LONG), ids)
    assert torch.equal(run(model, ids[:, : tiny.LENGTH]), before)
    assert_close(whole[:, : tiny.LENGTH], before, atol=1e-4, rtol=0)
    if model_type != "gptj":  # whose table ends there
        assert (whole - run(other, ids))[:, tiny.LENGTH :].abs().max() > 1e-3
    with torch.no_grad():
        _, cache = running.continued(model, None, input_ids=ids[:, :6])
    steps = [run(model, part, cache) for part in ids[:, 6:].split([9, 9, 1, 15], 1)]
    assert_close(torch.cat(steps, 1), whole[:, 6:], atol=1e-4, rtol=0)
    assert (other.config.to_dict(), list(model.state_dict())) == (config, keys)
    assert torch.equal(run(other, ids[:, : tiny.LENGTH]), before)
    assert torch.equal(run(unpatch(model), ids[:, : tiny.LENGTH]), before)
    assert (model.config.to_dict(), type(model.config)) == (config, type(other.config))
    assert [type(module) for module in model.modules()] == [type(module) for module in other.modules()]


@pytest.mark.parametrize(
    "rule",
    [
        {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, ORIGINAL: 8},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0, ORIGINAL: 8},
    ],
)
def test_a_model_with_a_rule_keeps_its_results_at_every_length_that_it_took(rule):
    source, ids = tiny.build("llama", rope_parameters=rule), tiny.ids(60)
    own = 32 if rule["rope_type"] == "dynamic" else 16
    model = patch(copy.deepcopy(source), method="rerope", length=60)
    whole = run(model, ids)
    for length in (own, 5, own - 3):
        assert torch.equal(run(model, ids[:, :length]), run(copy.deepcopy(source), ids[:, :length]))
    assert_close(whole[:, :own], run(source, ids[:, :own]), atol=1e-4, rtol=0)
    assert torch.equal(run(patch(model), ids), whole)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_short_input_in_a_long_padded_batch_or_cache_takes_the_models_own_path(implementation):
    source, ids = tiny.build("llama", attn_implementation=implementation), tiny.ids(LONG)
    model, mask = patch(copy.deepcopy(source), method="rerope"), (torch.arange(LONG) < 12).long()[None]
    options = {"attention_mask": mask.flip(1), "position_ids": (mask.flip(1).cumsum(1) - 1).clamp(min=0)}
    assert torch.equal(run(model, ids, **options), run(source, ids, **options))
    caches = [transformers.StaticCache(each.config, max_cache_len=LONG) for each in (model, source)]
    for part in ids[:, :12].split([9, 1, 2], 1):
        assert torch.equal(run(model, part, caches[0]), run(source, part, caches[1]))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(("options", "most"), [({"method": "self-extend", "length": 18}, 28), ({"leak": 2}, 22)])
def test_input_past_what_the_settings_cover_is_refused(implementation, options, most):
    model = patch(tiny.build("llama", attn_implementation=implementation), **{"method": "rerope"} | options)
    assert run(model, tiny.ids(most)).isfinite().all()
    with pytest.raises(ValueError, match=f"has {most + 1} tokens, but .* was set up for at most {most}"):
        run(model, tiny.ids(most + 1))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_positions_may_start_anywhere_but_gaps_and_attention_weights_are_refused(implementation):
    model, ids = patch(tiny.build("llama", attn_implementation=implementation), method="rerope"), tiny.ids(LONG)
    positions, mask = torch.arange(LONG)[None], torch.ones_like(ids)
    assert_close(run(model, ids, position_ids=positions + 7), run(model, ids), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="position_ids has gaps"):
        run(model, ids, position_ids=positions + 9 * (positions > 20), attention_mask=mask)
    with pytest.raises(ValueError, match="leave output_attentions out"):
        run(model, ids, output_attentions=True)


@pytest.mark.parametrize("method", METHODS)
def test_a_call_that_looks_both_ways_is_refused(method):
    model, ids = patch(tiny.build("llama"), method=method, length=LONG), tiny.ids(LONG)
    for options in {"is_causal": False}, {"attention_mask": torch.ones(1, 1, LONG, LONG, dtype=torch.bool)}:
        with pytest.raises(ValueError, match="this call looks ahead too"):
            run(model, ids, **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("implementation", "cache"), [("sdpa", None), ("eager", None), ("sdpa", "static")])
def test_padded_generation_equals_a_full_pass_over_each_row(method, implementation, cache):
    model, ids = patch(tiny.build("llama"), method=method, length=LONG), tiny.ids(44).view(2, 22)
    model.set_attn_implementation(implementation)
    mask = (torch.arange(22) >= torch.tensor([[7], [0]])).long()
    out = model.generate(
        ids, attention_mask=mask, min_new_tokens=6, max_new_tokens=6, do_sample=False, cache_implementation=cache,
        output_logits=True, return_dict_in_generate=True, disable_compile=True,
    )  # fmt: skip
    for row, padding in enumerate((7, 0)):
        alone = run(model, out.sequences[row, None, padding:-1])[0, -6:]
        assert_close(torch.stack(out.logits, 1)[row], alone, atol=1e-4, rtol=0)


def test_packed_documents_count_their_own_positions():
    model, ids = patch(tiny.build("llama"), method="rerope"), tiny.ids(50)
    positions = torch.cat((torch.arange(20), torch.arange(30)))[None]
    packed = run(model, ids, position_ids=positions, use_cache=False)
    assert_close(packed[:, 20:], run(model, ids[:, 20:]), atol=1e-4, rtol=0)


def test_a_cast_after_the_patch_does_not_round_the_frequencies():
    model, ids = patch(tiny.build("llama"), method="rerope"), tiny.ids(2000)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    expected = run(model, ids)
    rotary = model.model.rotary_emb.to(torch.bfloat16)
    assert rotary.original.inv_freq.dtype == torch.bfloat16
    assert_close(run(model, ids), expected, atol=5e-3, rtol=0)


def test_it_trains_and_a_failed_patch_keeps_the_earlier_one():
    model, ids = patch(tiny.build("llama").train(), method="rerope"), tiny.ids(LONG)
    assert model.model.layers[0].training
    expected = run(model, ids)
    with pytest.raises(ValueError, match="needs length="):
        patch(model, method="self-extend")
    assert torch.equal(run(model, ids), expected)
    model(input_ids=ids, labels=ids).loss.backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_the_text_model_of_a_wrapper(tmp_path):
    model, ids = tiny.save_gemma3(tmp_path), tiny.ids(LONG)
    before = run(model, ids)
    after = run(patch(model, method="rerope"), ids)
    assert_close(after[:, :8], before[:, :8], atol=1e-5, rtol=0)
    assert (after - before).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("model_type", "changes", "options", "message"),
    [
        ("modernbert", {}, {"method": "rerope"}, "rerope needs a causal language model"),
        ("llama", {"is_causal": False}, {"method": "rerope"}, "this llama looks both ways"),
        ("gemma3_text", {"use_bidirectional_attention": True}, {"method": "window"}, "looks both ways"),
        ("llama", {}, {"method": "self-extend", "group": 2, "length": 29}, "reach only 28 of length=29"),
        ("gpt2", {}, {"method": "rerope"}, "rerope needs a rotary model"),
        ("mistral", {"sliding_window": 8}, {"method": "rerope"}, "sees only a window"),
        ("llama", {}, {"method": "yarn"}, "unknown method 'yarn'"),
        ("llama", {}, {"window": 4}, "window is a setting of a method"),
        ("llama", {}, {"method": "rerope", "group": 2}, "group belongs to self-extend"),
        ("llama", {}, {"method": "rerope", "window": 17}, "over the 16 tokens"),
        ("llama", {"attn_implementation": "flex_attention"}, {"method": "window"}, "set_attn_implementation"),
    ],
)
def test_refusals(model_type, changes, options, message):
    with pytest.raises(ValueError, match=message):
        patch(tiny.build(model_type, **changes), **options)


def test_the_report_builds_the_encoding_and_another_method_replaces_the_record(tmp_path):
    tiny.save(tmp_path / "source", "llama")
    done = extend(tmp_path / "source", tmp_path / "a", length=LONG, method="rerope", check=False)
    expected = posenc.ReRoPE(from_config(tiny.raw("llama")), window=10, capped_from=16, far_temperature=0.4)
    assert repr(eval(done.encodings[""])) == repr(expected)
    again = extend(tmp_path / "a", tmp_path / "b", length=LONG, method="yarn", check=False)
    assert "yarn replaces the rerope that the source records" in again.notes
    assert "posenc" not in (tmp_path / "b/config.json").read_text()
    assert torch.equal(*(run(load(tmp_path / "b"), tiny.ids(LONG)) for load in (load_model, tiny.reload)))


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("modernbert", {"method": "rerope"}, "needs a rotary model that is causal"),
        ("gpt2", {"method": "rerope"}, "needs a rotary model whose layers rotate"),
        ("llama", {"method": "rerope", "engine": "vllm"}, "only posenc applies; use method='yarn'"),
        ("llama", {"method": "best"}, "give text="),
        ("llama", {"method": "best", "text": tiny.TEXT, "samples": 0}, "samples"),
        ("bert", {"method": "best", "text": tiny.TEXT}, "needs a causal language model"),
        ("llama", {"method": "best", "text": tiny.TEXT}, "no method can be chosen: .*too short for the needles"),
    ],
)
def test_what_extend_refuses(model_type, options, message, tmp_path):
    tiny.save(tmp_path / "source", model_type)
    with pytest.raises(ValueError, match=message):
        extend(tmp_path / "source", tmp_path / "out", length=LONG, **options)
    assert not (tmp_path / "out").exists()


def test_a_method_that_could_not_be_loaded_is_not_recorded_even_without_the_check(tmp_path):
    tiny.save(tmp_path / "source", "mistral", sliding_window=8)
    with pytest.raises(ValueError, match="sees only a window"):
        extend(tmp_path / "source", tmp_path / "out", length=LONG, method="rerope", check=False)


def test_options_of_from_pretrained(tmp_path):
    tiny.save(tmp_path, "llama")
    model = load_model(tmp_path, torch_dtype=torch.bfloat16, trust_remote_code=False, attn_implementation="eager")
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    with pytest.raises(ValueError, match="runs no code"):
        load_model(tmp_path, trust_remote_code=True)


def test_the_coordinates_of_an_image_are_refused():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    settings = {name: value for name, value in tiny.raw("llama").items() if name != "model_type"}
    model = transformers.Qwen2VLTextModel(transformers.Qwen2VLTextConfig(**settings, rope_parameters=rope))
    positions = torch.arange(20).expand(3, 1, 20).clone()
    assert patch(model, method="rerope")(tiny.ids(20), position_ids=positions)[0].isfinite().all()
    positions[0, 0, 2:6] = 2
    with pytest.raises(ValueError, match="coordinates of an image"):
        model(tiny.ids(20), position_ids=positions)


@pytest.mark.parametrize(
    ("record", "message"), [({"method": "rerope", "depth": 2}, "unknown key 'depth'"), ({"window": 2}, "method")]
)
def test_a_record_that_is_not_understood_is_refused(record, message, tmp_path):
    tiny.save(tmp_path, "llama")
    tiny.edit(tmp_path, posenc=record)
    with pytest.raises((ValueError, TypeError), match=message):
        load_model(tmp_path)
