import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from posenc.pretrained import evaluate, extend, load_model
from posenc.pretrained.runtime import running
from tests.pretrained import tiny

LENGTH = 42  # no multiple of the chunk or of the stride


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(running, "CHUNK", 11)


def tokens(start=0, begins=False):
    return torch.tensor(tiny.tokenizer(begins=begins)(tiny.TEXT[start:], verbose=False).input_ids[: LENGTH + 1])


def one_pass(model, ids):
    with torch.no_grad():
        return F.cross_entropy(model(input_ids=ids[None, :-1]).logits[0], ids[1:], reduction="none").tolist()


def scores(folder, text=tiny.TEXT, **options):
    found = evaluate(folder, text, **{"length": LENGTH, "buckets": LENGTH} | options)
    return {score.method: score for score in found.scores}


def close(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "model_type", [name for name in tiny.CAUSAL if name != "qwen2"]
)  # it has a tokenizer of its own
def test_chunks_give_the_losses_of_one_pass(model_type, tmp_path):
    model = tiny.save(tmp_path, model_type)
    found = scores(tmp_path, methods=[], length=tiny.LENGTH)
    assert found["unchanged"].buckets == close(one_pass(model, tokens()[: tiny.LENGTH + 1]))


@pytest.mark.parametrize("model_type", ["gpt_neox", "phi3", "gpt2", "opt", "gptj", "mpt"])
def test_each_method_scores_as_the_checkpoint_that_extend_writes(model_type, tmp_path):
    model, ids = tiny.save(tmp_path / "source", model_type), tokens()
    found, short = scores(tmp_path / "source"), ids[: tiny.LENGTH + 1]
    baseline = sum(one_pass(model, short)) / tiny.LENGTH
    beyond = [score.beyond for score in found.values() if score.beyond is not None]
    assert beyond == sorted(beyond)
    assert len(found) > 2
    for method in found.keys() - {"unchanged", "sliding window"}:
        extend(tmp_path / "source", tmp_path / method, length=LENGTH, method=method, check=False)
        extended = (load_model if method in ("rerope", "self-extend") else tiny.reload)(tmp_path / method)
        inside, losses = sum(one_pass(extended, short)) / tiny.LENGTH, one_pass(extended, ids)
        assert found[method].buckets == close(losses)
        assert found[method].beyond == close(sum(losses[tiny.LENGTH :]) / (LENGTH - tiny.LENGTH))
        assert (found[method].inside, found[method].cost) == close((inside, inside - baseline))


@pytest.mark.parametrize("begins", [False, True])
def test_sliding_window(begins, tmp_path):
    model, ids = tiny.save(tmp_path, "gpt2", begins=begins), tokens(begins=begins)
    expected = one_pass(model, ids[:17])
    for end, count in (24, 8), (32, 8), (40, 8), (42, 2):
        window = ids[end - 16 : end + 1].clone()
        window[0] = 0 if begins else window[0]
        expected += one_pass(model, window)[-count:]
    found = scores(tmp_path, methods=[])
    assert found["sliding window"].buckets == close(expected)
    assert found["sliding window"].cost == 0
    assert found["unchanged"].buckets == close(expected[:16] + [None] * 26)
    assert list(found) == ["sliding window", "unchanged"]


def test_samples_are_averaged_and_an_endless_text_is_read_only_as_far_as_needed(tmp_path):
    model = tiny.save(tmp_path, "llama")
    endless = itertools.cycle(tiny.TEXT[i : i + 7] for i in range(0, len(tiny.TEXT), 7))
    expected = torch.tensor([one_pass(model, tokens(start)) for start in (0, 30, 900)]).mean(0).tolist()
    assert scores(tmp_path, endless, methods=[], starts=[900, 0, 30])["unchanged"].buckets == close(expected)


def test_text_with_few_tokens_to_the_character(tmp_path):
    tiny.save(tmp_path / "model", "gpt2")
    (tmp_path / "text").write_text(tiny.TEXT.replace(" ", " " * 50), encoding="utf-8")
    assert scores(tmp_path / "model", tmp_path / "text", methods=[]) == scores(tmp_path / "model", methods=[])


def test_progress_reaches_its_total_a_chunk_at_a_time(tmp_path):
    tiny.save(tmp_path, "llama")
    calls = []
    scores(tmp_path, methods=["yarn"], report=lambda *call: calls.append(call))
    assert [done for task, done, _ in calls if task == "yarn"] == [0, 11, 22, 33, 42]
    tasks = "all methods", "unchanged", "sliding window", "yarn"
    assert {task: done == total for task, done, total in calls} == dict.fromkeys(tasks, True)


def test_a_nested_language_model(tmp_path):
    model = tiny.save_gemma3(tmp_path)
    assert scores(tmp_path, methods=["yarn"])["unchanged"].buckets == close(one_pass(model, tokens()))


def test_replacing_a_rule_is_noted(tmp_path):
    tiny.save(tmp_path, "llama", rope_parameters={"rope_type": "linear", "factor": 2.0})
    (note,) = evaluate(tmp_path, tiny.TEXT, length=LENGTH, methods=["yarn", "ntk"], samples=0).notes
    assert note == "the model's own Linear rule is replaced by one that scales from 8 tokens"


@pytest.mark.parametrize(
    ("model_type", "changes", "options", "message"),
    [
        ("bert", {}, {}, "needs a causal language model"),
        ("gpt2", {}, {"length": 400}, "has 400 tokens, but length=400 needs 401"),
        ("gpt2", {}, {"starts": [10**6]}, "has 0 tokens from character 1,000,000 on"),
        ("gpt2", {}, {"text": __file__}, "pass a Path"),
        ("gpt2", {}, {"methods": ["yarn"]}, "does not apply"),
        ("gpt2", {}, {"dtype": "int8"}, "unknown dtype"),
        ("gpt2", {"vocab_size": 8}, {}, "use the model's own tokenizer"),
        ("bloom", {"seq_length": None}, {}, "give trained_length="),
        ("mpt", {}, {"trained_length": 20}, "over the model's limit of 16"),
    ],
)
def test_bad_requests(model_type, changes, options, message, tmp_path):
    tiny.save(tmp_path, model_type, **changes)
    with pytest.raises(ValueError, match=message):
        scores(tmp_path, **options)


def test_a_model_that_is_not_whole(tmp_path):
    tiny.save(tmp_path, "llama")
    stored = load_file(tmp_path / "model.safetensors")
    del stored["lm_head.weight"]
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="lacks lm_head.weight"):
        scores(tmp_path)
    tiny.edit(tmp_path, intermediate_size=5)
    with pytest.raises(ValueError, match=r"down_proj.weight has shape \(48, 16\), but the config asks for \(48, 5\)"):
        scores(tmp_path)
    tiny.edit(tmp_path, num_hidden_layers="two")
    with pytest.raises(ValueError, match="transformers cannot load .*num_hidden_layers"):
        scores(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(FileNotFoundError, match="has no tokenizer"):
        scores(tmp_path)
