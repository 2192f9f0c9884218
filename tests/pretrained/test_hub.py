"""Models on a hub, through the real client."""

import logging
import re
import threading
import time

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from posenc.pretrained import extend, inspect, load, load_model
from posenc.pretrained.source import hub_errors
from posenc.pretrained.source.checkpoint import Checkpoint
from tests.pretrained import mock_hub, tiny

TABLE = "transformer.wpe.weight"


@pytest.fixture
def remote(tmp_path):
    tiny.save(tmp_path / "remote", "gpt2")
    return tmp_path / "remote"


@pytest.fixture
def hub(remote, tmp_path, monkeypatch):
    """A hub with one tiny GPT-2, and an empty cache."""
    with mock_hub.Hub() as server:
        server.publish(remote)
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def table(folder):
    return load_file(folder / "model.safetensors")[TABLE]


def test_load_fetches_only_the_header_and_the_table(hub, remote):
    save_file({TABLE: table(remote).clone(), "other": torch.zeros(10**6)}, remote / "model.safetensors")
    assert torch.equal(load("owner/model").weight, table(remote))
    assert hub.downloads == {"config.json"}
    assert hub.ranged <= 1000 + table(remote).nbytes < (remote / "model.safetensors").stat().st_size / 5


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_long_header_and_a_late_tensor(hub, remote, honours_range):
    wanted = torch.randn(300, 100)
    save_file(
        {"a": torch.randn(10**5), "b": wanted, "c": torch.ones(9)}, remote / "model.safetensors", {"": "x" * 2**18}
    )
    hub.honours_range = honours_range
    checkpoint = Checkpoint("owner/model")
    assert list(checkpoint.tensors) == ["a", "b", "c"]
    assert torch.equal(checkpoint.tensor("b"), wanted)


@pytest.mark.parametrize("honours_range", [True, False])
@pytest.mark.parametrize("kept", [0, 8, 100, 5000])
def test_truncated_weights(hub, remote, honours_range, kept):
    weights = remote / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    hub.honours_range = honours_range
    with pytest.raises(ValueError, match="model.safetensors of owner/model is truncated or damaged"):
        load("owner/model")


@pytest.mark.parametrize("header", [b"[]", b'{"wpe.weight": 3}', b'{"wpe.weight": {}}'])
def test_a_header_of_another_shape(hub, remote, header):
    (remote / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match="truncated or damaged"):
        load("owner/model")


def test_a_name_without_an_owner(hub, remote):
    assert torch.equal(load("model").weight, table(remote))


def test_a_push_in_the_middle_changes_nothing(hub, remote, tmp_path):
    checkpoint, first = Checkpoint("owner/model"), hub.refs["main"]
    tiny.save(tmp_path / "newer", "gpt2")
    second = hub.publish(tmp_path / "newer")
    assert torch.equal(checkpoint.tensor(TABLE), table(remote))
    assert torch.equal(table(checkpoint.fetch()), table(remote))
    assert hub.revisions == {checkpoint.commit} == {first}
    assert Checkpoint("owner/model").commit == second


@pytest.mark.parametrize("subfolder", [None, "text/encoder"])
@pytest.mark.parametrize("ref", ["v2", "refs/pr/1", None])
def test_a_revision_online_and_then_from_the_cache(hub, remote, tmp_path, ref, subfolder):
    Checkpoint("owner/model").fetch()
    folder = tmp_path / "other" / (subfolder or "")
    tiny.save(folder, "gpt2")
    commit = hub.publish(tmp_path / "other", ref or "unnamed")
    for is_down in (False, True):
        hub.is_down = is_down
        checkpoint = Checkpoint("owner/model", revision=ref or commit, subfolder=subfolder)
        assert (checkpoint.commit, checkpoint.cached_only) == (commit, is_down)
        assert checkpoint.files == sorted(path.name for path in folder.iterdir())
        assert torch.equal(checkpoint.tensor(TABLE), table(folder))
        assert torch.equal(table(checkpoint.fetch()), table(folder))
    assert torch.equal(load("owner/model").weight, table(remote))
    with pytest.raises(ConnectionError, match="cannot reach the hub"):
        Checkpoint("owner/model", revision="never-fetched")


def test_what_the_hub_does_not_have(hub, remote):
    with pytest.raises(FileNotFoundError, match="has no owner/model at revision='v9'; name one of its branches"):
        Checkpoint("owner/model", revision="v9")
    with pytest.raises(FileNotFoundError, match="owner/model has no files in subfolder='token'"):
        Checkpoint("owner/model", subfolder="token")
    hub.failures["api"] = 404, {}  # as a mirror answers
    with pytest.raises(FileNotFoundError, match="at revision='v9'"):
        Checkpoint("owner/model", revision="v9")


def test_extend_downloads_no_pickle_and_no_code(hub, remote, tmp_path):
    for file in ("pytorch_model.bin", "modeling.py"):
        (remote / file).write_text("unread")
    tasks = []
    done = extend(
        "owner/model", tmp_path / "out", length=32, method="interpolate", report=lambda *call: tasks.append(call)
    )
    assert done.left_out == ["modeling.py", "pytorch_model.bin"]
    assert not hub.downloads & set(done.left_out)
    size = (remote / "model.safetensors").stat().st_size
    assert ("downloading model.safetensors", size, size) in tasks


@pytest.fixture
def waits(monkeypatch):
    """The seconds that would have been slept."""
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    return slept


EXPIRED = {"X-Error-Message": "Invalid credentials in Authorization header"}


@pytest.mark.parametrize("request_", ["api", "HEAD", "GET", "Range"])
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((401, {"X-Error-Code": "RepoNotFound"}), "no such model on the hub; check the spelling"),
        ((401, EXPIRED), "the token is wrong or has expired"),
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated; accept its terms"),
        ((403, {}), "the token lacks the right to read it, or a mirror or proxy does not serve it"),
        ((403, {"X-Error-Message": "Access to this resource is disabled."}), "the hub has disabled owner/model"),
        ((429, {"Retry-After": 300}), "try again in 300 s"),
        ((503, {}), "the hub answered 503 (Service Unavailable)"),
    ],
)
def test_each_failure_of_the_hub_names_its_cause(hub, cli, capsys, waits, request_, failure, message):
    hub.failures[request_] = failure
    capsys.readouterr()
    status, out, err = cli("inspect", "owner/model")
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1]


def test_a_hub_that_is_down_is_not_waited_for(hub, waits):
    hub.is_down = True
    with pytest.raises(ConnectionError, match="cannot reach the hub to get owner/model; check the network"):
        inspect("owner/model")
    assert waits == []


@pytest.mark.parametrize("request_", ["api", "HEAD", "GET", "Range"])
@pytest.mark.parametrize("failure", [(503, {}), (429, {"Retry-After": 7})])
def test_a_passing_failure_is_tried_again_and_no_wait_is_silent(
    hub, remote, waits, caplog, monkeypatch, request_, failure
):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    hub.failures[request_] = [failure] * 2
    assert torch.equal(load("owner/model").weight, table(remote))
    assert hub.failures[request_] == []
    assert waits
    assert len(re.findall(r"(?:in|Waiting) [\d.]+ ?s", caplog.text)) == len(waits)
    assert min(waits) >= failure[1].get("Retry-After", 1)


def test_the_tries_end(hub, waits):
    hub.failures["api"] = 429, {"Retry-After": 7}
    with pytest.raises(ConnectionError, match="429"):
        inspect("owner/model")
    assert waits == [7] * len(hub_errors.WAITS)


@pytest.mark.parametrize("failure", [(403, {}), (404, {}), (401, {"X-Error-Code": "RepoNotFound"})])
def test_a_name_that_lacks_its_owner(hub, failure):
    hub.failures["api"] = failure
    with pytest.raises(FileNotFoundError, match="a name on the hub needs its owner: OWNER/model"):
        inspect("model")


def test_load_model_uses_the_token_and_the_cache_that_it_is_given(hub, remote, tmp_path):
    hub.token = "secret"
    with pytest.raises(FileNotFoundError, match="if it is private"):
        load_model("owner/model")
    for hub.is_down in (False, True):
        model = load_model("owner/model", token="secret", cache_dir=tmp_path / "mine")
        assert torch.equal(model.get_parameter(TABLE), table(remote))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("failure", [(404, {}), (403, {}), (503, {}), (429, {"Retry-After": 50})])
def test_a_model_in_the_cache_is_served_without_a_long_wait(hub, remote, waits, failure):
    Checkpoint("owner/model").fetch()
    hub.failures["api"] = failure
    assert torch.equal(load("owner/model").weight, table(remote))
    assert sum(waits) <= 1


def test_a_cache_that_lacks_a_file_names_why_the_hub_did_not_serve_it(hub):
    load("owner/model")
    hub.failures["api"] = 401, EXPIRED
    with pytest.raises(ConnectionError, match="is not in the cache, and the hub answered 401"):
        load("owner/model")


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match="unset HF_HUB_OFFLINE"):
        inspect("owner/model")


def test_without_a_network_the_cache_serves(hub, remote, tmp_path):
    load("owner/model")
    hub.is_down = True
    with pytest.raises(ConnectionError, match="model.safetensors of owner/model is not in the cache"):
        load("owner/model")
    hub.is_down = False
    extend("owner/model", tmp_path / "first", length=32, method="interpolate", check=False)
    hub.is_down = True
    assert torch.equal(load("owner/model").weight, table(remote))
    notes = extend("owner/model", tmp_path / "second", length=32, method="interpolate", check=False).notes
    assert any("only the files in its cache" in note for note in notes)


def test_wrapped_names_are_refused_before_the_weights_are_downloaded(hub, remote):
    save_file({f"_orig_mod.{TABLE}": table(remote).clone()}, remote / "model.safetensors")
    with pytest.raises(ValueError, match="torch.compile"):
        Checkpoint("owner/model").fetch()
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("name", ["./absent", "a/b/c", "", "my model"])
def test_a_path_is_never_sought_on_the_hub(hub, name):
    with pytest.raises(FileNotFoundError, match="there is no folder .*, and a name on the hub looks like"):
        inspect(name)
