import io
import json
import sys

import pytest

from tests.pretrained import tiny

PNG = b"\x89PNG"


@pytest.fixture
def saved(tmp_path, capsys):
    def save(model_type, name="model"):
        tiny.save(tmp_path / name, model_type)
        capsys.readouterr()
        return tmp_path / name

    return save


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(tiny.TEXT, encoding="utf-8")
    return path


def test_inspect(cli, saved):
    status, out, err = cli("inspect", saved("whisper"))
    assert (status, err) == (0, "")
    assert "table     whisper, rounded to float32" in out
    assert "takes     16 positions; a longer input fails" in out
    assert "python    posenc.Learned(max_length=16, dim=16)" in out


def test_inspect_as_json(cli, saved):
    tiny.edit(model := saved("gpt_neox"), rope_theta=5)
    found = json.loads(cli("inspect", model, "--json")[1])
    assert found["parts"][0]["python"] == "posenc.Rotary(head_dim=16, base=500.0, rotary_dim=8)"
    assert found["parts"][0]["settings"]["rotary_dim"] == 8
    assert found["warnings"] == ["transformers ignores rope_theta=5, which gpt_neox does not read"]


def test_a_config_cannot_write_to_the_terminal(cli, tmp_path):
    tiny.edit(tmp_path, **{"model_type": "llama", "rope_\x1b[2J[bold]": 1})
    assert r"rope_\x1b[2J[bold]=1" in cli("inspect", tmp_path)[1]


@pytest.mark.parametrize("model_type", ["gemma3_text", "whisper", "t5", "bloom", "vit"])
def test_inspect_plots_every_scheme(cli, saved, tmp_path, model_type):
    assert cli("inspect", saved(model_type, r"$\odd$"), "--plot", tmp_path / "plot.png")[0] == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


def test_evaluate(cli, saved, text, tmp_path):
    arguments = "evaluate", saved("gpt2"), text, "--length", 32, "--buckets", 2
    status, out, err = cli(*arguments, "--plot", tmp_path / "loss.png")
    assert (status, err) == (0, "")
    assert (tmp_path / "loss.png").read_bytes().startswith(PNG)
    found = json.loads(cli(*arguments, "--json")[1])
    assert found["buckets"] == [[0, 16], [16, 32]]
    assert {score["method"] for score in found["scores"]} == {"unchanged", "sliding window", "interpolate", "append"}
    for score, line in zip(found["scores"], out.splitlines()[4:8], strict=True):
        far = "cannot run" if score["method"] == "unchanged" else f"{score['buckets'][1]:.2f}"
        assert " ".join(line.split()).startswith(f"{score['method']} {score['buckets'][0]:.2f} {far}")


def test_evaluate_reads_text_however_it_was_saved(cli, saved, text, monkeypatch):
    arguments = "evaluate", saved("llama"), "--length", 32, "--method", "YaRN,linear", "--json"
    expected = cli(*arguments, text)
    assert len(json.loads(expected[1])["scores"]) == 4
    text.write_text(tiny.TEXT, encoding="cp1252")
    assert "--encoding" in cli(*arguments, text)[2]
    assert cli(*arguments, text, "--encoding", "cp1252") == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(tiny.TEXT.encode("utf-16"))))
    assert cli(*arguments, "-") == expected


def test_a_plot_is_not_written_over(cli, text, tmp_path):
    (taken := tmp_path / "mine.png").write_text("mine")
    status, _, err = cli("evaluate", tmp_path / "absent", text, "--length", 32, "--plot", taken)
    assert (status, taken.read_text()) == (1, "mine")
    assert "--force" in err


def test_extend(cli, saved, tmp_path):
    status, out, err = cli("extend", model := saved("llama"), "--length", 64, "-o", tmp_path / "out")
    assert (status, err) == (0, "")
    assert "from 16 to 64 tokens, by rerope" in out
    assert "window=10, capped_from=16, far_temperature=0.4)" in out
    assert "compared  the output on 16 tokens is identical to the source's" in out
    assert "reloaded as LlamaForCausalLM and run on 64 tokens" in out
    assert "has not been run" in cli("extend", model, "--length", 64, "-o", tmp_path / "unchecked", "--no-check")[1]


def test_extend_asks_for_a_method(cli, saved, tmp_path):
    status, out, err = cli("extend", saved("gpt2"), "--length", 64, "-o", tmp_path / "out")
    assert (status, out, (tmp_path / "out").exists()) == (1, "", False)
    assert "Give --method one of these. interpolate: every position moves" in err


def test_extend_an_image_model_as_json(cli, saved, tmp_path):
    done = json.loads(cli("extend", saved("vit"), "--image-size", 24, "-o", tmp_path / "out", "--json")[1])
    assert (done["before"], done["after"]) == (16, 24)
    assert done["changed"] == ["config.json", "model.safetensors", "preprocessor_config.json"]


@pytest.mark.parametrize("command", ["inspect", "evaluate", "extend"])
def test_a_damaged_model_is_one_line(cli, saved, text, tmp_path, command):
    weights = (model := saved("gpt2")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:999])
    more = {"inspect": (), "evaluate": (text, "--length", 32), "extend": ("--length", 32, "-o", tmp_path / "out")}
    status, out, err = cli(command, model, *more[command])
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "truncated or damaged" in err


def test_a_missing_extra_names_the_install_command(cli, saved, text, monkeypatch):
    model = saved("gpt2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert cli("inspect", model)[0] == 0
    assert 'pip install ".[hf]"' in cli("evaluate", model, text, "--length", 32)[2]
