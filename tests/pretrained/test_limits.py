"""sentence-transformers' limits, checked by loading the result with it."""

import pytest
import torch

from posenc.pretrained import extend, inspect
from posenc.pretrained.source.checkpoint import Checkpoint
from tests.pretrained import tiny

LONGER = 40
SETTINGS = "sentence_bert_config.json"


@pytest.fixture
def source(tmp_path):
    tiny.save(tmp_path / "source", "bert")
    return tmp_path / "source"


@pytest.fixture
def library():
    """Imported late, since that takes seconds."""
    import sentence_transformers.sentence_transformer.modules

    return sentence_transformers


def tokens(model, task):
    return model.preprocess([tiny.TEXT], task=task)["input_ids"].shape[1]


def limits(length):
    return [
        {"document_length": length, "query_length": length},
        {"processing_kwargs": {"text": {"max_length": length}, "audio": {"max_length": 9}}},
        {"processing_kwargs": {"common": {"max_length": length}}},
        {"processor_kwargs": {"model_max_length": length}},
        {"tokenizer_args": {"model_max_length": length}},
    ]


@pytest.mark.parametrize(("before", "after"), list(zip(limits(8), limits(LONGER), strict=True)))
def test_each_limit_is_raised_and_reported(before, after, source, out):
    tiny.edit(source, SETTINGS, **before)
    assert any("sentence-transformers allows 8 tokens" in warning for warning in inspect(source).warnings)
    extend(source, out, length=LONGER, method="interpolate", check=False)
    assert tiny.read(out, SETTINGS) == after | {"max_seq_length": LONGER}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "settings"),
    [*((SETTINGS, settings) for settings in limits(8)), ("sentence_roberta_config.json", {"max_seq_length": 8})],
)
def test_sentence_transformers_takes_the_new_length(file, settings, library, source, out, tmp_path):
    saved = tmp_path / "saved"
    library.SentenceTransformer(str(source)).save(str(saved), create_model_card=False)
    (saved / SETTINGS).rename(saved / file)
    tiny.edit(saved, file, **settings)
    extend(saved, out, length=LONGER, method="interpolate", check=False)
    for folder, length in ((saved, 8), (out, LONGER)):
        model = library.SentenceTransformer(str(folder))
        assert (tokens(model, "query"), tokens(model, "document")) == (length, length)
    assert model.encode_document(tiny.TEXT, output_value="token_embeddings").shape == (LONGER, 48)


@pytest.mark.parametrize(("expands", "query_length"), [(True, 6), (False, LONGER)])
def test_colbert_keeps_the_width_that_it_fills_queries_to(expands, query_length, source, out):
    file = "config_sentence_transformers.json"
    tiny.edit(source, file, document_length=8, query_length=6, do_query_expansion=expands)
    tiny.edit(source, "artifact.metadata", doc_maxlen=8, query_maxlen=6)
    extend(source, out, length=LONGER, method="interpolate", check=False)
    assert tiny.read(out, file) == {
        "document_length": LONGER,
        "query_length": query_length,
        "do_query_expansion": expands,
    }
    assert tiny.read(out, "artifact.metadata") == {"doc_maxlen": LONGER, "query_maxlen": 6}


def test_settings_that_would_overrule_the_new_config(source, out):
    tiny.edit(source, SETTINGS, config_kwargs={"position_embedding_type": "absolute"})
    assert extend(source, source.parent / "harmless", length=LONGER, method="interpolate", check=False).after == LONGER
    tiny.edit(source, SETTINGS, config_kwargs={"max_position_embeddings": tiny.LENGTH})
    with pytest.raises(ValueError, match="config_kwargs in .* sets max_position_embeddings.*move it to config.json"):
        extend(source, out, length=LONGER, method="interpolate", check=False)


def test_a_modules_folder_is_copied_at_every_depth(source, out):
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Router"}]')
    deep = source / "1_Router/query_0_Router/text_0_Dense"
    deep.mkdir(parents=True)
    for router in deep.parents[:2]:
        tiny.edit(router, "router_config.json")
    (deep / "pytorch_model.bin").write_text("unread")
    with pytest.raises(FileNotFoundError, match="but no 1_Router/query_0_Router/text_0_Dense/model.safetensors"):
        extend(source, out, length=LONGER, method="interpolate", check=False)
    (deep / "model.safetensors").write_text("weights")
    left_out = extend(source, out, length=LONGER, method="interpolate", check=False).left_out
    assert left_out == [f"{deep.relative_to(source)}/pytorch_model.bin"]
    assert (out / deep.relative_to(source) / "model.safetensors").read_text() == "weights"


def test_a_second_transformer_would_stay_short(source, out):
    (source / "modules.json").write_text('[{"path": ""}]')
    tiny.edit(source, "router_config.json", types={"query_0_Transformer": "Transformer"})
    tiny.save(source / "query_0_Transformer", "bert")
    with pytest.raises(ValueError, match="also runs the model in query_0_Transformer, which would keep its old size"):
        extend(source, out, length=LONGER, method="interpolate", check=False)


@pytest.mark.slow
def test_a_router_after_the_transformer_gives_the_same_embeddings(library, source, out, tmp_path):
    parts = library.sentence_transformer.modules
    router = parts.Router.for_query_document([parts.Dense(48, 5)], [parts.Dense(48, 5)])
    model = library.SentenceTransformer(modules=[parts.Transformer(str(source)), parts.Pooling(48), router])
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert extend(tmp_path / "saved", out, length=LONGER, method="append").left_out == []
    longer = library.SentenceTransformer(str(out))
    for task in ("query", "document"):
        assert tokens(longer, task) == LONGER
        assert torch.equal(*(each.encode("w1 w2", task=task, convert_to_tensor=True) for each in (model, longer)))


@pytest.mark.slow
def test_a_router_of_transformers_names_them(library, source, tmp_path):
    parts = library.sentence_transformer.modules
    router = parts.Router.for_query_document(*([parts.Transformer(str(source)), parts.Pooling(48)] for _ in range(2)))
    library.SentenceTransformer(modules=[router]).save(str(tmp_path / "saved"), create_model_card=False)
    with pytest.raises(FileNotFoundError, match="give subfolder= one of document_0_Transformer, query_0_Transformer$"):
        Checkpoint(tmp_path / "saved")


def test_sentence_transformers_takes_the_new_length_of_a_dynamic_rule_without_a_config_of_its_own(source, out):
    from sentence_transformers import SentenceTransformer

    tiny.save(source, "modernbert")
    SentenceTransformer(str(source), device="cpu").save(str(source))
    (source / "sentence_bert_config.json").unlink()
    extend(source, out, length=64, method="dynamic")
    assert SentenceTransformer(str(out), device="cpu").max_seq_length == 64
