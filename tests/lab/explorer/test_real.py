"""The section on real models: the ones that ship, and any checkpoint."""

import base64
import dataclasses
import json
import re

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

import posenc
from posenc import pretrained
from posenc.lab import explorer
from posenc.lab.explorer import exhibits
from tests.lab.pages import PHONE, call, cut_off, number, settled
from tests.pretrained import tiny
from tools import published

MARKUP = "<img src=x onerror=alert(1)><script>{{7*7}}&amp;"


def values(panel):
    packed = np.frombuffer(base64.b64decode(panel["values"]), "<f2")
    return torch.tensor(packed).float().view(*panel["shape"])


def labels(axis, count):
    return torch.tensor(axis["names"]) if axis["names"] else axis["first"] + axis["step"] * torch.arange(count)


def close(panel, expected):
    torch.testing.assert_close(values(panel), expected.detach().float(), rtol=1e-3, atol=1e-6)  # float16's rounding


def found_with(*encodings, model="some/model", **facts):
    blank = {"scheme": "", "settings": {}, "python": "posenc.Encoding()", "table": None, "hard_limit": False}
    blank |= {"length": None, "trained_length": None, "image_size": None} | facts
    parts = [pretrained.Finding(name=f"part {n} of them", encoding=each, **blank) for n, each in enumerate(encodings)]
    return pretrained.Inspection(model, "some_type", parts, [], "0" * 40)


def panels_of(encoding, **facts):
    return exhibits.exhibit(found_with(encoding, **facts))["parts"][0]["panels"]


@pytest.mark.parametrize("length", [40, 5000])
def test_a_learned_table_is_beside_the_sinusoid_which_goes_on_past_its_end(length):
    learned = posenc.Learned(length, 48, start=2)
    table, sinusoid, *similarities = panels_of(learned, length=length, trained_length=length)
    assert table["shape"][1] < sinusoid["shape"][1] == table["columns"]
    for encoding, panel, alike in zip((learned, posenc.Sinusoidal(48)), (table, sinusoid), similarities, strict=True):
        channels, positions = (labels(panel[axis], count) for axis, count in zip("yx", panel["shape"], strict=True))
        close(panel, encoding.encode(positions).T[channels])
        vectors = encoding.encode(labels(alike["x"], alike["shape"][0]))
        close(alike, cosine_similarity(vectors[:, None], vectors, dim=2))


@pytest.mark.parametrize("bias", [posenc.T5Bias(3), posenc.T5Bias(3, bidirectional=False), posenc.ALiBi(12)], ids=repr)
def test_a_bias_is_shown_by_head_and_distance(bias):
    (panel,) = panels_of(bias, trained_length=2048)
    distances = labels(panel["x"], panel["shape"][1])
    close(panel, bias.at(distances, torch.float32))
    assert (distances[-1] > 0, panel["end"]) == (getattr(bias, "bidirectional", False), -2048)


def test_a_large_grid_is_sampled_without_its_class_token():
    grid = posenc.LearnedGrid((37, 20), 8, prefix_tokens=1)
    (panel,) = panels_of(grid)
    vectors = grid.weight[1:].view(37, 20, 8)[:: panel["y"]["step"], :: panel["x"]["step"]]
    assert panel["grid"] == vectors.shape[:2]
    close(panel, cosine_similarity(vectors.flatten(0, 1)[:, None], vectors.flatten(0, 1), dim=2))


def test_only_a_rule_that_changes_wavelengths_has_the_unscaled_ones_beside_them():
    plain = panels_of(posenc.Rotary(16, base=100))[0]
    linear, dynamic = (
        panels_of(posenc.Rotary(16, base=100, scaling=rule))[0]
        for rule in (posenc.scaling.Linear(4), posenc.scaling.DynamicNTK(4, 16))
    )
    assert linear["unscaled"] == pytest.approx(plain["wavelengths"])
    assert linear["wavelengths"] == pytest.approx([4 * length for length in plain["wavelengths"]])
    assert "unscaled" not in plain | dynamic
    assert panels_of(posenc.MultiAxisRotary(16, (4, 4)), trained_length=99)[0]["end"] == 99


def test_a_length_is_called_trained_only_as_far_as_the_config_tells():
    def facts(**lengths):
        return exhibits.exhibit(found_with(posenc.Rotary(8), **lengths))["parts"][0]["facts"]

    assert facts(length=64, trained_length=16) == ["Its trained length ends at 16 tokens, and its config allows 64."]
    assert "unless it was raised since" in facts(length=64, trained_length=64)[0]
    assert facts() == ["Its config does not tell the trained length."]


def test_what_cannot_be_drawn_is_said():
    broken = posenc.Learned(8, 4).requires_grad_(False)
    broken.weight[3] = torch.nan
    found = found_with(broken, posenc.Learned(8, 4, device="meta"), posenc.Encoding(), length=8)
    for part, reason in zip(exhibits.exhibit(found)["parts"], ("NaN", "no safetensors", "no table"), strict=True):
        assert not part["panels"]
        assert reason in part["facts"][-1]


def test_the_largest_model_keeps_the_page_under_3_mb():
    page = explorer.render(model=found_with(*[posenc.Learned(1024, 64)] * 9, length=1024))
    assert len(page.encode()) < 3_000_000
    assert "It has 9 encodings, and the page shows 6" in page


def test_the_command_adds_a_folder_by_its_name_alone(cli, tmp_path):
    tiny.save(tmp_path / "my llama", "llama")
    output = tmp_path / "page.html"
    assert cli("explore", "--model", tmp_path / "my llama", "--no-open", "-o", output)[0] == 0
    page = output.read_text(encoding="utf-8")
    assert "Your model: <bdi>my llama</bdi>" in page
    assert "Its config gives a length of 16 tokens" in page
    assert str(tmp_path) not in page


def test_a_model_that_cannot_be_read_writes_nothing(cli, tmp_path):
    for arguments, message in ((["--model", tmp_path], "config.json"), (["--revision", "v2"], "add --model")):
        status, _, error = cli("explore", *arguments, "--no-open", "-o", tmp_path / "page.html")
        assert (status, list(tmp_path.iterdir())) == (1, [])
        assert message in error
    with pytest.raises(TypeError, match="pretrained.inspect"):
        explorer.render(model="openai-community/gpt2")


def test_the_published_models_are_as_the_page_says():
    shipped = exhibits.published()
    table, _, similarity, _ = map(values, shipped["gpt"]["parts"][0]["panels"])
    assert table[:, 1:].diff().abs().mean() < table.std() / 20  # smooth
    assert similarity.diagonal(1).median() > 0.99 > similarity.diagonal(8).max()

    patches = values(shipped["vit"]["parts"][0]["panels"][0])
    apart = (posenc.positions.grid(14, 14)[:, None] - posenc.positions.grid(14, 14)).abs()
    around, in_line = apart.sum(2) == 1, (apart.amin(2) == 0) & (apart.sum(2) > 1)
    assert patches[around].mean() > patches[in_line].mean() > patches[apart.amin(2) > 0].mean() + 0.3

    encoder, decoder = (part["panels"][0] for part in shipped["t5"]["parts"])
    favoured = labels(encoder["x"], encoder["shape"][1])[values(encoder).argmax(1)]
    assert {-1, 1} <= set(favoured.tolist())
    last, others = values(decoder)[:, 0], values(decoder)[:, -90:]
    assert (last > others.amax(1) + 20).any()
    assert (last < others.amin(1) - 20).any()


@pytest.mark.pretrained
@pytest.mark.parametrize("key", published.MODELS)
def test_the_shipped_data_is_what_its_source_gives(key):
    fresh, shipped = json.loads(json.dumps(published.reduced(*published.MODELS[key]))), exhibits.published()[key]
    for ours, theirs in zip(
        *([p for part in e["parts"] for p in part["panels"]] for e in (fresh, shipped)), strict=True
    ):
        close(ours, values(theirs))
        del ours["values"], theirs["values"]
    assert fresh | {"commit": None} == shipped | {"commit": None}


@pytest.mark.browser
def test_the_page_reads_out_the_librarys_numbers(visit, tmp_path):
    learned, grid, t5 = posenc.Learned(40, 8), posenc.LearnedGrid((3, 5), 8), posenc.T5Bias(4)
    rotary = posenc.Rotary(16, scaling=posenc.scaling.YaRN(4, 40))
    found = found_with(learned, grid, t5, posenc.ReRoPE(rotary, window=8), length=40, trained_length=40)
    explorer.write(tmp_path / "page.html", model=found)
    cursors = "own0rows=5,39&own0matrix=7,30&own1patches=2,3&own2rows=3,134&own3wavelengths=0,6"
    page = visit(cursors, url=(tmp_path / "page.html").as_uri())

    def said(chart):
        return list(map(number, re.findall(r"−?\d[\d,]*(?:\.\d+)?", page.text_content(f"#{chart}-reading"))))

    patches = grid.weight.view(3, 5, 8)
    expected = {
        "own0-0": [5, 39, learned.weight[39, 5]],
        "own0-1": [5, 39, posenc.Sinusoidal(8).table(40)[39, 5]],
        "own0-2": [7, 30, cosine_similarity(learned.weight[7], learned.weight[30], dim=0)],
        "own1-0": [2, 3, *(cosine_similarity(patches[2, 3], other, dim=0) for other in (patches[2, 2], patches[1, 3]))],
        "own2-0": [3, -10, t5.at(torch.tensor([-10]), torch.float32)[3, 0]],
        "own3-0": [6, *(2 * torch.pi / each.frequencies()[6] for each in (rotary, posenc.Rotary(16)))],
    }
    for chart, numbers in expected.items():
        assert said(chart) == pytest.approx([torch.as_tensor(n).item() for n in numbers], rel=6e-3), chart  # 3 digits
    assert page.locator("#own0 .legend, #own3 .legend").filter(has_text="trained length").count() == 3
    page.press("#own0-0", "ArrowRight")
    assert "past the table" in settled(page).inner_text("#own0-0-reading")


@pytest.mark.browser
def test_every_finite_float16_is_unpacked(visit):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    every = every[every.isfinite()][::7]
    text = base64.b64encode(every.contiguous().numpy().tobytes()).decode()
    assert list(call(visit(), "data", "unpack", text)) == every.tolist()


@pytest.mark.browser
def test_every_other_kind_is_drawn_on_a_phone_and_names_stay_text(visit, tmp_path):
    others = (
        posenc.GridBias((7, 7), 3), posenc.ShawBias(16, left=8, right=8), posenc.TransformerXL(32, 2),
        posenc.MultiAxisRotary(16, (4, 4)), posenc.SinusoidalGrid(16), posenc.Sinusoidal(9),
    )  # fmt: skip
    found = found_with(*others, model=MARKUP, python=MARKUP * 9, remarks=(MARKUP,))
    parts = [dataclasses.replace(part, name=f"</script>{MARKUP}") for part in found.parts]
    explorer.write(tmp_path / "page.html", model=dataclasses.replace(found, parts=parts, warnings=[MARKUP]))
    page = visit(url=(tmp_path / "page.html").as_uri(), **PHONE)
    assert page.inner_text("#own") == f"Your model: {MARKUP}"
    assert page.inner_text("#real").count(MARKUP) == 2 + 11 * len(others)
    assert page.locator("figure[id^=own]:has(.cursor)").count() == len(others)
    assert (page.locator("img").count(), cut_off(page)) == (0, [])
    assert not re.search("NaN|undefined", page.inner_html("#real"))


@pytest.mark.browser
def test_every_curve_has_a_scale(visit):
    page = visit("gpt0rows=0,5&at=real")
    for _ in range(32):
        assert settled(page).locator("#gpt0-0-row text.end").count() >= 2
        page.press("#gpt0-0", "ArrowDown")
