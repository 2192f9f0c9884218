"""Folders, and a hub that is a mock."""

import io
import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors

from posenc.pretrained import extend, inspect, load
from tests.pretrained import tiny


def answer(kind, status):
    return kind("line one\nline two", response=SimpleNamespace(status_code=status, headers={}, request=None))


def failing(error):
    def call(*arguments, **options):
        raise error

    return call


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with one tiny GPT-2, an empty cache, and a record of what was fetched."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    state = SimpleNamespace(model=tiny.save(remote, "gpt2"), remote=remote, cache=cache, files=set(), read=0)
    cache.mkdir()

    def download(name, file, tqdm_class):
        state.files.add(file)
        with tqdm_class(total=(size := (cache / file).write_bytes((remote / file).read_bytes()))) as bar:
            bar.update(size)
        return str(cache / file)

    def info(name, timeout):
        names = ".gitattributes", *(path.name for path in remote.iterdir())
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in names])

    def header(name, file):
        data = (remote / file).read_bytes()
        entries = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return SimpleNamespace(tensors={k: SimpleNamespace(**v) for k, v in entries.items() if k != "__metadata__"})

    class Remote(io.BytesIO):
        def read(self, size):
            state.read += size
            return super().read(size)

    files = SimpleNamespace(open=lambda path, **options: Remote((remote / path.split("/")[-1]).read_bytes()))
    mocks = {
        "model_info": info,
        "hf_hub_download": download,
        "parse_safetensors_file_metadata": header,
        "HfFileSystem": lambda: files,
        "try_to_load_from_cache": lambda name, file: str(cache / file) if (cache / file).exists() else None,
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(huggingface_hub, name, mock)
    return state


def test_load_fetches_only_the_bytes_of_the_table(hub):
    table = hub.model.transformer.wpe.weight
    assert torch.equal(load("owner/model").weight, table)
    assert hub.files == {"config.json"}
    assert hub.read == 8 + table.nbytes


def test_extend_downloads_no_pickle_and_no_code(hub, tmp_path):
    for file in ("pytorch_model.bin", "modeling.py"):
        (hub.remote / file).write_text("unread")
    tasks = []
    done = extend("owner/model", tmp_path / "out", length=32, report=lambda *call: tasks.append(call))
    assert done.left_out == ["modeling.py", "pytorch_model.bin"]
    assert not hub.files & set(done.left_out)
    size = (hub.remote / "model.safetensors").stat().st_size
    assert ("downloading model.safetensors", size, size) in tasks


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (
            "model_info",
            answer(errors.RepositoryNotFoundError, 401),
            "no such model on the hub; check the spelling",
        ),
        ("hf_hub_download", answer(errors.GatedRepoError, 403), "is gated; accept its terms"),
        ("model_info", answer(errors.HfHubHTTPError, 503), "the hub answered 503"),
        ("model_info", errors.HTTPError("no route"), "cannot reach the hub to get owner/model; check the network"),
        ("model_info", errors.OfflineModeIsEnabled(), "unset HF_HUB_OFFLINE"),
        ("hf_hub_download", errors.LocalEntryNotFoundError("lost"), "cannot reach the hub"),
        ("parse_safetensors_file_metadata", errors.SafetensorsParsingError("bad"), "truncated or damaged"),
    ],
)
def test_each_failure_of_the_hub_is_one_line(hub, cli, capsys, monkeypatch, function, error, message):
    monkeypatch.setattr(huggingface_hub, function, failing(error))
    capsys.readouterr()
    status, out, err = cli("inspect", "owner/model")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_without_a_network_the_cache_serves(hub, tmp_path, monkeypatch):
    load("owner/model")
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub, "model_info", failing(errors.HTTPError("no route")))
        with pytest.raises(ConnectionError, match="model.safetensors of owner/model is not in the cache"):
            load("owner/model")
    extend("owner/model", tmp_path / "first", length=32, check=False)
    monkeypatch.setattr(huggingface_hub, "model_info", failing(errors.HTTPError("no route")))
    assert torch.equal(load("owner/model").weight, hub.model.transformer.wpe.weight)
    assert "only the files in its cache" in extend("owner/model", tmp_path / "second", length=32, check=False).notes[-1]


@pytest.mark.parametrize("name", ["./absent", "a/b/c", "", "my model"])
def test_a_path_is_never_sought_on_the_hub(hub, name):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        inspect(name)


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
def test_damaged_files(hub, file, damage, message):
    path = hub.remote / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        load(hub.remote)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{\r\n"model_type": "llama"}', encoding=encoding)
    assert load(tmp_path).head_dim == 128


def test_a_pickle_is_refused(hub):
    (hub.remote / "model.safetensors").rename(hub.remote / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="has pytorch_model.bin but no model.safetensors, and a pickle"):
        load(hub.remote)


def test_a_shard_must_be_in_the_folder(hub):
    (hub.remote / "model.safetensors").rename(hub.cache / "model.safetensors")
    tiny.edit(hub.remote, "model.safetensors.index.json", weight_map={"wpe.weight": "../cache/model.safetensors"})
    with pytest.raises(FileNotFoundError, match="has no ../cache/model.safetensors"):
        load(hub.remote)


def test_a_file_in_place_of_its_folder(hub):
    with pytest.raises(NotADirectoryError, match="name the model's folder"):
        load(hub.remote / "config.json")
