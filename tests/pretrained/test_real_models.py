"""Real checkpoints from the hub. The text is Python's own help, which every installation has."""

import doctest
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from huggingface_hub import model_info
from huggingface_hub.errors import HfHubHTTPError
from PIL import Image
from torch.testing import assert_close

from posenc.pretrained import evaluate, extend, inspect, load, patch, plots

pytestmark = pytest.mark.pretrained
TEXT = topics["specialnames"]


def served(name):
    """A mirror of the hub may not carry every model. Any other failure is a failure."""
    try:
        model_info(name)
    except HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        pytest.skip(f"this hub does not serve {name}")
    return name


@pytest.mark.parametrize("function", [load, inspect, evaluate, extend, plots.encodings, plots.losses])
def test_docstring_examples_that_download(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")
    source = function.__doc__.replace("# doctest: +SKIP", "")
    examples = doctest.DocTestParser().get_doctest(source, function.__globals__, function.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)[:2]
    assert attempted > failed == 0


def test_whisper():
    encoder, decoder = inspect("openai/whisper-tiny").parts
    assert (encoder.table.convention, encoder.table.rounding) == ("whisper", "float16")
    assert decoder.table.convention == "learned"


def test_t5():
    model = transformers.T5Model.from_pretrained("google-t5/t5-small")
    for part in ("encoder", "decoder"):
        theirs = getattr(model, part).block[0].layer[0].SelfAttention.compute_bias(200, 200)[0]
        assert torch.equal(load("google-t5/t5-small", part=part).bias(200, 200), theirs)


def test_roberta_has_512_trained_positions():
    found = inspect("FacebookAI/roberta-base")
    assert (found.parts[0].python, found.warnings) == ("posenc.Learned(max_length=512, dim=768, start=2)", [])


def test_distilgpt2_stretches_well_but_a_sliding_window_is_better():
    found = evaluate("distilbert/distilgpt2", TEXT, length=2048, methods=["interpolate"], samples=0)
    sliding, stretched, unchanged = found.scores
    assert (sliding.method, stretched.method, unchanged.beyond) == ("sliding window", "interpolate", None)
    assert stretched.beyond < sliding.beyond + 0.5
    assert 0 < stretched.cost < 0.5


def test_pythia_at_twice_its_length():
    found = evaluate(served("EleutherAI/pythia-70m"), TEXT, length=4096, methods=["yarn", "rerope"], samples=1)
    last = {score.method: score.buckets[-1] for score in found.scores}
    assert max(last["yarn"], last["rerope"], last["sliding window"]) < last["unchanged"] - 1
    needles = {score.method: score.retrieval for score in found.scores}
    assert min(found.probe.inside.overall.rate, needles["rerope"].overall.rate) > 0.6
    assert max(each.control.found for each in needles.values()) <= 4
    assert found.recommendation.method == "rerope"


def test_pythia_extended_by_default_is_the_source_through_pipeline(tmp_path):
    name = served("EleutherAI/pythia-70m")
    extend(name, tmp_path / "out", length=2304, check=False)
    generator = transformers.pipeline(
        "text-generation", model=str(tmp_path / "out"), trust_remote_code=True, dtype="float32"
    )
    source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = generator.tokenizer(TEXT, truncation=True, return_tensors="pt").input_ids
    assert ids.shape == (1, 2304)
    with torch.no_grad():
        ours, theirs = (model(ids[:, :2048], logits_to_keep=8).logits for model in (generator.model, source))
    assert torch.equal(ours, theirs)


def test_patched_smollm2_generates_the_same_tokens():
    name = served("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    before = model.generate(**prompt, do_sample=False, min_new_tokens=48, max_new_tokens=48)
    assert torch.equal(patch(model).generate(**prompt, do_sample=False, min_new_tokens=48, max_new_tokens=48), before)


def test_minilm_embeds_1000_tokens(tmp_path):
    from sentence_transformers import SentenceTransformer

    name, short = "sentence-transformers/all-MiniLM-L6-v2", ["A kitten sat on the mat.", TEXT[:600]]
    extend(name, tmp_path / "out", length=1024)
    model = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert (model.encode(short) == SentenceTransformer(name, device="cpu").encode(short)).all()
    text = "the cat " * 499
    assert len(model.encode(text, output_value="token_embeddings")) == 1000
    cats, kitten, taxes = model.encode([text, "A kitten.", "Income tax law."], convert_to_tensor=True)
    assert cats @ kitten > cats @ taxes + 0.1


@pytest.mark.parametrize(
    ("name", "kind", "size", "options"),
    [
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", 384, {"interpolate_pos_encoding": True}),
        ("facebook/dinov2-small", "AutoModel", 448, {}),
    ],
)
def test_larger_images_through_the_models_own_processor(name, kind, size, options, tmp_path):
    extend(name, tmp_path / "out", image_size=size)
    picture = Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).convert("RGB")
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out")(picture, return_tensors="pt")
    assert pixels["pixel_values"].shape == (1, 3, size, size)
    source, result = (getattr(transformers, kind).from_pretrained(each) for each in (name, tmp_path / "out"))
    with torch.no_grad():
        assert_close(result(**pixels)[0], source(**pixels, **options)[0], atol=1e-3, rtol=0)
