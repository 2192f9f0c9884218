"""What the page computes and prints is what the library does."""

import re

import pytest
import torch
from torch.nn.functional import cosine_similarity

import posenc
from posenc import lab
from posenc.lab.explorer import SENTENCE, models
from tests.lab.pages import agree, call, number, settled

pytestmark = pytest.mark.browser
FLOAT64 = {"dtype": torch.float64}


def slot(page, parent, name):
    return number(page.locator(f"#{parent} [data-slot={name}]").first.text_content())


def reading(page, chart):
    """The numbers with a point that are said under a chart."""
    return [number(text) for text in re.findall(r"−?\d+\.\d+", page.text_content(f"#{chart}-reading"))]


def embeddings(page, words, dim):
    return torch.tensor([call(page, "sentence", "embedding", word, dim) for word in words], **FLOAT64)


@pytest.mark.parametrize("causal", [False, True])
def test_context_vectors(visit, causal):
    order = [2, 0, 4, 1, 3]
    page = visit(f"order=2,0,4,1,3&causal={str(causal).lower()}")
    x = embeddings(page, SENTENCE.split(), 8)[None, None]
    for name, pe in (("without", posenc.Encoding()), ("with", posenc.Sinusoidal(8))):
        before, after = (pe.attend(*[pe.embed(y[0])[None]] * 3, causal=causal)[0, 0] for y in (x, x[:, :, order]))
        after = after[torch.tensor(order).argsort()]
        cells = page.locator(f"#{name}-numbers td").all_text_contents()
        agree(list(map(number, cells)), torch.stack((before, after), 2).flatten())
        moved = page.locator(f"#{name}-positions td:last-child").all_text_contents()
        assert moved == [f"{distance:.3f}" for distance in (before - after).norm(dim=1)]
        assert (set(moved) == {"0.000"}) == (name == "without" and not causal)


def test_the_index_and_the_counter(visit):
    page = visit("index=10&count=22")
    lion, tiger = (posenc.IndexColumn()(x[None], offset=9)[0] for x in embeddings(page, ["lion", "tiger"], 8))
    assert slot(page, "index-readout", "index") == lion[-1] == 10
    agree(slot(page, "index-readout", "similarity"), cosine_similarity(lion, tiger, dim=0))
    assert page.text_content("#counter-readout [data-slot=values]") == ", ".join(reversed(f"{22:05b}"))


@pytest.mark.parametrize(("dim", "base", "cell"), [(64, 10000, (20, 12)), (256, 100, (255, 31))])
def test_a_cell_of_the_sinusoid(visit, dim, base, cell):
    page = visit(f"dim={dim}&base={base}&length=256&cell={cell[0]},{cell[1]}")
    pe = posenc.Sinusoidal(dim, base=base)
    table = pe.table(256, **FLOAT64)
    agree(slot(page, "cell-formula", "value"), table[cell])
    agree(slot(page, "cell-formula", "angle"), cell[0] * pe.frequencies()[cell[1] // 2])
    agree(call(page, "encodings", "sinusoid", cell[0], dim, base), table[cell[0]])


def test_the_sums_are_those_of_explain_and_follow_the_base(visit):
    page = visit("sentence=the+cat+saw+the+dog&width=6")
    steps = lab.explain("the cat saw the dog", 6)
    expected = torch.tensor([[step.embedding, step.encoding, step.sum] for step in steps], **FLOAT64).mT
    agree(list(map(number, page.locator("#sums td").all_text_contents())), expected.flatten())
    page.press("[name=base]", "Home")
    waves = settled(page).locator("#sums td:nth-child(3)").all_text_contents()
    agree(list(map(number, waves)), posenc.Sinusoidal(6, base=2).table(5, **FLOAT64).flatten())


def test_the_rotation_takes_one_position_to_the_other(visit):
    page = visit("position=150&offset=37&pair=2")
    table = posenc.Sinusoidal(16).table(200, **FLOAT64)[:, 4:6]
    for suffix, position in (("Before", 150), ("", 37), ("After", 187)):
        shown = [slot(page, "rotation", wave + suffix) for wave in ("sin", "cos")]
        assert shown == [round(value, 3) for value in table[position].tolist()]


def test_scores(visit):
    page = visit("shift=300&scoreCell=25,4&alibiHead=2&t5Head=3&placesBack=50")
    word, at = embeddings(page, ["lion"], 16).expand(2, -1), torch.tensor([325, 304])
    for name, pe in (("added", posenc.Sinusoidal(16)), ("rotary", posenc.Rotary(16))):
        query, key = pe(word, at)
        agree(reading(page, f"{name}-chart"), [query @ key / 4])
    near = posenc.ALiBi(8).at(-torch.arange(32), torch.float64)[2].softmax(0)[:4].sum()
    assert page.text_content("#alibi-readout [data-slot=near]") == f"{near:.0%}"
    agree(reading(page, "alibi-chart"), posenc.ALiBi(8).at(torch.tensor([-4]), torch.float64)[2])
    t5 = models.trained()["t5"].encoding.at(-torch.arange(161), torch.float32)
    agree(slot(page, "t5-readout", "bias"), t5[3, 50])
    agree([call(page, "transformer", "t5Bias", 1, back) for back in range(161)], t5[1])


def test_a_bucket_is_called_untrained_from_the_first_that_training_did_not_reach(visit):
    buckets = torch.tensor(posenc.functional.t5_buckets(bidirectional=False)[128::-1])
    first = int((buckets > buckets[models.TRAINED_LENGTH - 1]).nonzero()[0])
    page = visit(f"placesBack={first - 1}&at=scores")
    assert "which it learned" in page.inner_text("#t5-readout")
    page.press("[name=placesBack]", "ArrowRight")
    assert "untrained" in settled(page).inner_text("#t5-readout")


@pytest.mark.parametrize("scheme", posenc.SCHEMES)
def test_a_models_logits_within_and_past_its_trained_length(visit, scheme):
    model = models.trained()[scheme].double()
    length = models.TRAINED_LENGTH if scheme == "learned" else models.LONGEST
    tokens = models.texts(1, length, torch.Generator().manual_seed(5))
    agree(call(visit(), "transformer", "run", scheme, tokens[0].tolist())["logits"], model(tokens)[0])


def test_a_model_with_another_scheme_and_its_answers_on_the_page(visit):
    text = "a swapped scheme, read by other weights"
    alphabet = list(dict.fromkeys(text))
    tokens = torch.tensor([[alphabet.index(character) for character in text]])
    model = models.trained()["alibi"].double()
    model.encoding = posenc.Rotary(models.DIM // models.HEADS)
    page = visit(f"model=alibi&swap=rotary&reach={len(text)}&text={text}")
    agree(call(page, "transformer", "run", "alibi", tokens[0].tolist(), "rotary")["logits"], model(tokens)[0])
    is_right = model(tokens).argmax(-1)[0, models.LAG :] == tokens[0, : -models.LAG]
    counts = re.findall(r"(\d+) of", page.text_content("#answers-readout"))
    assert sum(map(int, counts)) == page.locator("#answers .right").count() == is_right.sum() < 20


def test_bfloat16_angles(visit):
    page = visit("start=4096")
    pe = posenc.Sinusoidal(32)
    angles = (torch.arange(4096, 4128).bfloat16()[:, None] * pe.frequencies().bfloat16()).double()
    rounded = torch.stack((angles.sin(), angles.cos()), -1).flatten(1)
    assert f"get {len(rounded.unique(dim=0))} distinct codes" in page.inner_text("#precision-readout")
    agree(slot(page, "precision-readout", "error"), (rounded - pe.table(32, offset=4096, **FLOAT64)).abs().max())


@pytest.mark.parametrize(("fragment", "position"), [("", 257), ("start=4096&roundedCell=20,0", 4116)])
def test_the_positions_that_merge(visit, fragment, position):
    page = visit(fragment)
    stored = torch.arange(2 * position).bfloat16().long()
    first, *_, last = (stored == stored[position]).nonzero().flatten().tolist()
    said = re.findall(r"[\d,]+", page.text_content("#merge-readout"))
    assert list(map(number, said)) == [first, last, stored[position]]
    rows = [row.split("\t") for row in page.locator("#digits tr").all_inner_texts()]
    assert rows == [[f"{n:,}", f"{n:b}", f"{stored[n]:,}"] for n in range(position - 2, position + 3)]
    start = number(page.text_content("#precision-readout [data-slot=start]"))
    sizes = stored[int(start) : int(start) + 32].unique(return_counts=True)[1]
    assert page.locator("#rounded-chart > svg line.second").count() == (sizes > 1).sum()


def test_image_patches(visit):
    page = visit("patch=9,5")
    blank = torch.zeros(1, 196, 256, **FLOAT64)
    grid = posenc.SinusoidalGrid(256)(blank, posenc.positions.grid(14, 14))
    for name, table in (("flat", posenc.Sinusoidal(256)(blank)), ("grid", grid)):
        similarity = cosine_similarity(table[0], table[0, 9 * 14 + 5]).view(14, 14)
        agree(reading(page, f"{name}-chart"), [similarity[9, 4], similarity[8, 5]])
