"""Models in folders."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from posenc.pretrained import evaluate, extend, inspect, load
from posenc.pretrained.source.checkpoint import Checkpoint
from tests.pretrained import tiny


@pytest.fixture
def source(tmp_path):
    tiny.save(tmp_path / "source", "gpt2")
    return tmp_path / "source"


def scores(folder):
    return evaluate(folder, tiny.TEXT, length=20, methods=[]).scores


def dangle(path):
    path.unlink(missing_ok=True)
    path.symlink_to("../blobs/gone")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "model.safetensors of .* is truncated or damaged"),
        ("model.safetensors", lambda data: b"", "truncated or damaged"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", lambda data: data[:-20], r"config.json of .* is not valid JSON: .* line \d+"),
        ("config.json", lambda data: b"\xff\x00\x80", "not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: b'{"model_type": "gpt2", "n_embd": "x"}', "config.json of .*: n_embd must be"),
        ("config.json", None, "has no config.json"),
    ],
)
def test_damaged_files(source, file, damage, message):
    path = source / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        load(source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{\r\n"model_type": "llama"}', encoding=encoding)
    assert load(tmp_path).head_dim == 128


def test_a_pickle_is_refused(source):
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="has pytorch_model.bin but no model.safetensors, and a pickle"):
        load(source)


def test_a_shard_must_be_in_the_folder(source):
    (source / "model.safetensors").rename(source.parent / "model.safetensors")
    tiny.edit(source, "model.safetensors.index.json", weight_map={"wpe.weight": "../model.safetensors"})
    with pytest.raises(FileNotFoundError, match="has no ../model.safetensors"):
        load(source)


def test_a_file_in_place_of_its_folder(source):
    with pytest.raises(NotADirectoryError, match="name the model's folder"):
        load(source / "config.json")


@pytest.mark.parametrize("subfolder", ["source", "./source/"])
def test_a_subfolder(source, subfolder):
    checkpoint = Checkpoint(source.parent, subfolder=subfolder)
    assert (checkpoint.name, checkpoint.fetch(), checkpoint.commit) == (str(source), source, None)
    name = "transformer.wpe.weight"
    assert torch.equal(checkpoint.tensor(name), load_file(source / "model.safetensors")[name])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has no config.json; give subfolder= one of source$"),
        ({"subfolder": "absent"}, "has no files in subfolder='absent'"),
        ({"subfolder": "source/config.json"}, "has no files in subfolder='source/config.json'"),
        ({"subfolder": "../source"}, "is not inside the model"),
        ({"subfolder": 1}, "subfolder= must be the name of a folder"),
        ({"revision": "main"}, "is a folder, and only a model on the hub has revisions; leave revision= out"),
        ({"revision": ""}, "must be a string that names a branch"),
    ],
)
def test_bad_options(source, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        Checkpoint(source.parent, **options)


@pytest.mark.slow
def test_a_folder_is_read_without_the_hubs_libraries(source):
    program = (
        "import sys; from posenc.pretrained import inspect; inspect(sys.argv[1]); "
        "print({'huggingface_hub', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, source], text=True) == "set()\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_in_the_config_changes_no_result(encoding, source, tmp_path, out):
    (source / "generation_config.json").unlink()  # transformers then turns to config.json
    expected = scores(source)
    extend(source, tmp_path / "plain", length=32, method="interpolate", check=False)
    config = source / "config.json"
    config.write_text(config.read_text(encoding="utf-8"), encoding=encoding)

    assert scores(source) == expected
    extend(source, out, length=32, method="interpolate")
    assert (out / "config.json").read_bytes() == (tmp_path / "plain/config.json").read_bytes()


def test_an_adapter_is_neither_dropped_nor_applied_by_chance(source, out):
    tiny.edit(source, "adapter_config.json", peft_type="LORA")
    assert inspect(source).parts[0].length == tiny.LENGTH
    with pytest.raises(ValueError, match="holds an adapter beside the model.*merge_and_unload"):
        extend(source, out, length=32, method="interpolate", check=False)
    with pytest.raises(ValueError, match="holds an adapter"):
        scores(source)
    (source / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match="is only an adapter; name its base model"):
        inspect(source)


@pytest.mark.parametrize("file", ["tokenizer.json", "modules.json", "README.md", "1_Pooling", "2_Dense/config.json"])
def test_a_dangling_link_stops_extend_but_not_inspect(file, source, out):
    (source / "modules.json").write_text('[{"path": "1_Pooling"}, {"path": "2_Dense"}]')
    (source / "2_Dense").mkdir()
    dangle(source / file)
    assert inspect(source).parts[0].length == tiny.LENGTH
    with pytest.raises(FileNotFoundError, match=f"{file} of .* is a link to ../blobs/gone, which does not exist"):
        extend(source, out, length=32, method="interpolate", check=False)
    assert not out.exists()


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_dangling_link_that_inspect_needs(file, source):
    dangle(source / file)
    with pytest.raises(FileNotFoundError, match=f"{file} of .* is a link to"):
        inspect(source)


def test_a_dangling_link_that_is_not_needed(source, out):
    expected = scores(source)
    dangle(source / "pytorch_model.bin")
    assert extend(source, out, length=32, method="interpolate", check=False).left_out == ["pytorch_model.bin"]
    for file in ("README.md", "all_results.json", "modules.json"):
        dangle(source / file)
    assert scores(source) == expected


def test_evaluate_does_not_guess_at_a_tokenizers_settings(source):
    dangle(source / "tokenizer_config.json")
    with pytest.raises(FileNotFoundError, match="tokenizer_config.json of .* is a link to"):
        scores(source)
