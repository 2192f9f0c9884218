import copy
import functools

import pytest
import torch
import transformers
from torch.testing import assert_close

import posenc
from posenc.pretrained import patch, register_family, unpatch
from posenc.pretrained.describe import families
from posenc.pretrained.runtime import running
from tests.pretrained import tiny
from tests.processes import python

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
UNPICKLE = """
import sys, torch
models, ids = torch.load(f"{sys.argv[1]}/models.pt", weights_only=False)
found = [model(ids)[0] for model in models]
from posenc.pretrained import unpatch
torch.save([(x, unpatch(model)(ids)[0]) for x, model in zip(found, models)], f"{sys.argv[1]}/results.pt")
"""


def run(model, length=12, **options):
    with torch.no_grad():
        return model(input_ids=tiny.ids(length), **options)[0]


@pytest.mark.parametrize("model_type", tiny.ROTARY)
def test_same_output_by_our_rotation_and_back_again(model_type, monkeypatch):
    model = tiny.build(model_type)
    other, before, keys = copy.deepcopy(model), run(model), list(model.state_dict())
    rotations, rotate = [], posenc.functional.rotate
    monkeypatch.setattr(posenc.functional, "rotate", lambda *a, **k: rotations.append(1) or rotate(*a, **k))

    assert patch(model) is model
    rotations.clear()  # those of its own check
    assert_close(run(model), before, atol=1e-4, rtol=0)
    assert len(rotations) == 2 * model.config.num_hidden_layers
    assert list(model.state_dict()) == keys
    assert torch.equal(run(other), before)
    assert torch.equal(run(unpatch(model)), before)
    assert len(rotations) == 2 * model.config.num_hidden_layers
    assert [type(module) for module in model.modules()] == [type(module) for module in other.modules()]


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox", "gptj", "gemma3_text"])
def test_generate_with_left_padding(model_type):
    model, ids = tiny.build(model_type), tiny.ids(10).view(2, 5)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    generate = functools.partial(model.generate, ids, attention_mask=mask, min_new_tokens=8, max_new_tokens=8)
    before = generate(do_sample=False)
    patch(model)
    assert torch.equal(generate(do_sample=False), before)


def test_dynamic_scaling_forgets_a_long_call():
    model = tiny.build("llama", rope_parameters=DYNAMIC)
    first, _, again = (run(model, length) for length in (24, 200, 24))
    assert (first - again).abs().max() > 0.1  # the fault in transformers
    patch(model)
    ours, _, again = (run(model, length) for length in (24, 200, 24))
    assert torch.equal(ours, again)
    assert_close(ours, first, atol=1e-4, rtol=0)


def test_a_pinned_length_makes_cached_decoding_equal_one_pass():
    model, ids = tiny.build("llama", rope_parameters=DYNAMIC), tiny.ids(40)
    whole = run(model, 40)
    _, cache = running.continued(patch(model, length=40), None, input_ids=ids[:, :20])
    assert_close(running.continued(model, cache, input_ids=ids[:, 20:])[0], whole[:, 20:], atol=1e-4, rtol=0)


def test_far_positions_give_what_near_ones_do():
    model, far = tiny.build("llama"), torch.arange(12)[None] + 2**25
    near = run(model)
    assert (run(model, position_ids=far, attention_mask=torch.ones(1, 12)) - near).abs().max() > 0.1
    assert_close(run(patch(model), position_ids=far), near, atol=1e-4, rtol=0)


def test_another_rule_keeps_base_and_partial_rotation():
    model = tiny.build("gpt_neox")
    scaled = tiny.build("gpt_neox", rope_scaling={"rope_type": "yarn", "factor": 4.0})
    scaled.load_state_dict(model.state_dict())
    before = run(model, 40)
    assert_close(run(patch(model, scaling=posenc.scaling.YaRN(4, tiny.LENGTH)), 40), run(scaled, 40), atol=1e-4, rtol=0)
    assert_close(run(patch(model), 40), before, atol=1e-4, rtol=0)
    assert torch.equal(run(unpatch(model), 40), before)


def test_gradients_casts_copies_and_saving(tmp_path):
    model, ids = tiny.build("llama"), tiny.ids(12)
    twin = copy.deepcopy(patch(model))
    assert torch.equal(run(twin), run(model))
    for each in (model, unpatch(twin)):
        each(ids, labels=ids).loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()], atol=1e-5, rtol=0)
    model.save_pretrained(tmp_path)
    assert torch.equal(run(tiny.reload(tmp_path)), run(twin))
    assert run(model.bfloat16()).dtype == torch.bfloat16


@pytest.mark.slow
def test_patched_models_unpickle_in_a_new_process(tmp_path):
    options = {}, {"scaling": posenc.scaling.Linear(2)}, {"method": "rerope"}, {"method": "window", "length": 99}
    models = [patch(tiny.build("llama"), **each) for each in options]
    torch.save((models, tiny.ids(40)), tmp_path / "models.pt")
    python("-c", UNPICKLE, str(tmp_path))
    for model, (found, restored) in zip(models, torch.load(tmp_path / "results.pt"), strict=True):
        assert_close(found, run(model, 40))
        assert_close(restored, run(unpatch(model), 40))


@pytest.mark.parametrize("is_through_a_layer", [False, True])
def test_a_method_stays_when_the_attention_implementation_changes(is_through_a_layer):
    model = patch(tiny.build("llama"), method="rerope")
    before = run(model, 40)
    if is_through_a_layer:
        model.model.layers[0].self_attn.config._attn_implementation = "eager"
    else:
        model.set_attn_implementation("eager")
    assert model.config._attn_implementation == "eager"
    assert_close(run(model, 40), before, atol=1e-4, rtol=0)
    assert (run(unpatch(model), 40) - before).abs().max() > 1e-2


def test_short_input_goes_to_the_function_that_is_registered_now(monkeypatch):
    model, calls = patch(tiny.build("llama"), method="rerope"), []
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    own = functions["sdpa"]
    monkeypatch.setitem(functions._local_mapping, "sdpa", lambda *a, **k: calls.append(1) or own(*a, **k))
    run(model)
    assert len(calls) == model.config.num_hidden_layers


def test_compiles_to_one_graph():
    model = patch(tiny.build("llama", num_hidden_layers=1))
    assert_close(run(torch.compile(model, backend="eager", fullgraph=True)), run(model), atol=1e-4, rtol=0)


def test_a_nested_language_model(tmp_path):
    model = tiny.save_gemma3(tmp_path)
    before = run(model)
    assert (run(patch(model, scaling=posenc.scaling.Linear(8))) - before).abs().max() > 1e-3
    assert_close(run(patch(model)), before, atol=1e-4, rtol=0)


def test_layers_with_hooks_like_those_of_accelerate():
    model = tiny.build("llama")
    layer, before = model.model.layers[1].self_attn, run(model)
    layer.forward = layer.forward
    with pytest.raises(ValueError, match="has replaced LlamaAttention.forward"):
        patch(model)
    assert torch.equal(run(model), before)
    layer._old_forward, layer.forward = layer.forward, lambda *a, **k: layer._old_forward(*a, **k)
    assert_close(run(patch(model)), before, atol=1e-4, rtol=0)
    assert torch.equal(run(unpatch(model)), before)


def test_a_layout_that_the_family_has_wrong_is_caught_before_any_change(monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})
    model = tiny.build("cohere")
    model.config.model_type = "mine"
    monkeypatch.setattr(type(model.config), "model_type", "mine")
    before, classes = run(model), [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match="unknown model_type 'mine'.*register_family"):
        patch(model)
    for differences, cause in ({}, "its frequencies differ"), ({"angles": "pairs"}, "differs by .* from layout='half'"):
        register_family("mine", like="llama", **differences)
        with pytest.raises(ValueError, match=f"was not patched: .*{cause}"):
            patch(model)
        assert [type(module) for module in model.modules()] == classes
    register_family("mine", like="llama", angles="pairs", layout="interleaved")
    assert_close(run(patch(model)), before, atol=1e-4, rtol=0)


def test_frequencies_changed_by_hand_are_not_put_back():
    model, ids = tiny.build("llama"), tiny.ids(tiny.LENGTH)
    model.model.rotary_emb.inv_freq /= 2
    expected = model(ids).logits
    with pytest.raises(ValueError, match="not those of its config.*pass it as scaling="):
        patch(model)
    assert_close(patch(model, scaling=posenc.scaling.Linear(2))(ids).logits, expected, atol=1e-4, rtol=0)


def test_what_cannot_be_patched():
    with pytest.raises(ValueError, match="needs a rotary model of transformers, but got gpt2"):
        patch(tiny.build("gpt2"))
    with pytest.raises(ValueError, match="pixtral rotates only the patches of images"):
        patch(transformers.PixtralVisionModel(transformers.PixtralVisionConfig(hidden_size=64, num_hidden_layers=1)))
    with pytest.raises(TypeError, match="call from_pretrained first"):
        patch("owner/model")
