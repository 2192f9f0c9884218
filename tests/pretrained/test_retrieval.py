"""The probe, against plain passes over each question; and the advice that follows from it."""

import json
import random
import shlex

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from posenc.pretrained import Probe, Rate, Retrieval, evaluate, extend, patch, plots
from posenc.pretrained.evaluation import needles, questions
from posenc.pretrained.evaluation.recommendation import Rival, is_clearly_behind, recommend
from posenc.pretrained.runtime import running
from tests.pretrained import tiny

WORDS = [*tiny.WORDS[:4], *(f"word{index}" for index in range(200))]
TEXT = " ".join(random.Random(0).choices(WORDS[4:], k=700))
TRAINED, LONG = 160, 320


def tokenizer(words=WORDS):
    table = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    table.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=table, unk_token="<unk>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.build("llama", vocab_size=len(WORDS), max_position_embeddings=TRAINED).save_pretrained(path)
    tokenizer().save_pretrained(path)
    return path


class Copier(questions.Reader):
    """A model that finds every needle in the last `reach` tokens that it has read, and otherwise guesses."""

    def __init__(self, ids, reach):
        self.seen = ids[-reach:].unfold(0, needles.WORDS, 1)

    def begin(self, planted):
        is_seen = (planted[:, None] == self.seen).all(2).any(1)
        return torch.diag(is_seen * 5.0) + torch.eye(len(planted)).roll(1, 1) - 9

    def rest(self, planted, pairs):
        return torch.zeros(len(pairs))


@pytest.fixture
def copying(monkeypatch):
    """Only a model under ReRoPE reaches past its trained length."""
    read, last = running.read_in_chunks, {}

    def recording(network, ids, first=0):
        last["ids"] = ids
        return read(network, ids, first)

    def reader_for(network, *_):
        return Copier(last["ids"], LONG if getattr(network, "method", None) == "rerope" else TRAINED)

    def noting(network, **options):
        network.method = options.get("method")
        return patch(network, **options)

    monkeypatch.setattr(running, "read_in_chunks", recording)
    monkeypatch.setattr(questions, "reader_for", reader_for)
    monkeypatch.setattr("posenc.pretrained.evaluation.scoring.patch", noting)


@pytest.mark.parametrize(
    ("model_type", "options", "branches"),
    [
        ("llama", {}, True),
        ("llama", {"method": "rerope"}, True),
        ("llama", {"method": "self-extend", "length": 60}, True),
        ("gpt2", {}, True),
        ("gpt_oss", {}, False),
        ("bloom", {}, False),
    ],
)
def test_each_answer_is_that_of_a_plain_pass(model_type, options, branches):
    model = tiny.build(model_type, **({"n_positions": 52} if model_type == "gpt2" else {}))
    model = patch(model, **options) if options else model
    text, planted = tiny.ids(40)[0], torch.randint(4, len(tiny.WORDS), (6, needles.WORDS))
    pairs = [(cue, other) for cue in range(6) for other in range(6)]
    ids = torch.stack([torch.cat((text, planted[cue, :8], planted[other, 8:])) for cue, other in pairs])
    with torch.inference_mode():
        scores = model(input_ids=ids[:, :-1]).logits[:, -4:].log_softmax(2).gather(2, ids[:, -4:, None])
        expected = scores.sum((1, 2)).view(6, 6)
        *_, chunk = running.read_in_chunks(model, text, len(text))
        reader = questions.reader_for(model, chunk.cache, False)
        assert isinstance(reader, questions.BranchingReader) == branches
        found = reader.begin(planted) + reader.rest(planted, pairs).view(6, 6)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert questions.found(reader, planted) == (expected.argmax(1) == torch.arange(6)).tolist()


def test_a_model_with_a_mask_of_its_own_gets_no_branches():
    config = transformers.GPTNeoConfig(
        vocab_size=32,
        hidden_size=8,
        num_layers=1,
        attention_types=[[["local"], 1]],
        num_heads=2,
        max_position_embeddings=32,
    )
    model = transformers.GPTNeoForCausalLM(config).eval()
    *_, chunk = running.read_in_chunks(model, tiny.ids(9)[0], 9)
    assert type(questions.reader_for(model, chunk.cache, False)) is questions.Reader


@pytest.mark.parametrize("seed", range(5))
def test_ruling_rivals_out_changes_no_answer(seed):
    generator = torch.Generator().manual_seed(seed)
    firsts, rests = -4 * torch.rand(2, 32, 32, generator=generator) + 2.5 * torch.eye(32) * torch.rand(32) - 2.5

    class Table(questions.Reader):
        def begin(self, planted):
            return firsts

        def rest(self, planted, pairs):
            return torch.stack([rests[pair] for pair in pairs])

    expected = ((firsts + rests).argmax(1) == torch.arange(32)).tolist()
    assert 0 < sum(expected) < 32
    assert questions.found(Table(None, None), torch.zeros(32, 12)) == expected


@pytest.mark.parametrize("length", [157, 1000, 2048, 8192])
def test_needles_are_whole_spread_evenly_and_share_no_word(length):
    count = needles.count_for(length, 1000)
    haystack = needles.plant(torch.zeros(length, dtype=torch.long), list(range(1, 1001)), count, seed=length)
    assert len(haystack.ids) == length - 12
    assert haystack.ids[0] == 0
    for needle, distance in zip(haystack.needles, haystack.distances, strict=True):
        assert torch.equal(haystack.ids[-distance:][:12], needle)
    assert torch.bincount(torch.tensor(haystack.distances) * 4 // length).tolist() == [count // 4] * 4
    assert len(torch.cat((haystack.needles, haystack.controls)).unique()) == 24 * count
    assert not torch.isin(haystack.controls, haystack.ids).any()


def test_wilson_intervals():
    rate = Rate.of([True] * 8 + [False] * 2)
    assert (rate.rate, round(rate.low, 4), round(rate.high, 4)) == (0.8, 0.4902, 0.9433)
    assert (str(rate), str(Rate.of([False] * 32)), str(Rate.of([]))) == ("80% (49-94)", "0% (0-11)", "")


@pytest.mark.parametrize(
    ("inside", "counts", "method", "summary"),
    [
        (50, (15, 56, 1), "rerope", "Use rerope: it finds 56 of 64 needles, and the sliding window 15 of 64."),
        (50, (15, 56, 53), "rerope", "cannot tell it from yarn"),
        (50, (15, 20, 1), None, "cannot be told apart"),
        (50, (15, 21, 1), "rerope", "Use rerope"),
        (50, (15, 3, 1), None, "Do not extend this way"),
        (50, (15, 1, 40), "yarn", "Its loss is 0.50 above"),
        (4, (2, 30, 1), None, "cannot retrieve"),
    ],
)
def test_advice(inside, counts, method, summary):
    def retrieval(count):
        outcomes = [index < count for index in range(64)]
        return Retrieval(Rate.of(outcomes), [], Rate.of([]), outcomes)

    names = "sliding window", "rerope", "yarn"
    found, losses = dict(zip(names, map(retrieval, counts), strict=True)), dict(zip(names, (3, 3, 3.5), strict=True))
    advice = recommend(Probe(2, 32, 1 / 32, retrieval(inside)), found, losses, ("sliding window", "unchanged"))
    assert advice.method == method
    assert summary in advice.summary


def test_a_random_model_cannot_retrieve_and_the_probe_leaves_the_losses_alone(folder):
    reports = []
    found = evaluate(folder, TEXT, length=LONG, methods=["rerope"], report=lambda *call: reports.append(call))
    assert (found.probe.samples, found.probe.needles, found.probe.chance, found.starts) == (2, 4, 0.25, [0])
    assert "cannot retrieve" in found.recommendation.summary
    plain = evaluate(folder, TEXT, length=LONG, methods=["rerope"], samples=0)
    assert [score.curve for score in plain.scores] == [score.curve for score in found.scores]
    assert (plain.probe, plain.recommendation, plain.notes) == (None, None, [])
    shares = [done / total for task, done, total in reports if task == "all methods"]
    assert shares == sorted(shares)
    assert shares[-2] > 0.9
    assert shares[-1] == 1


def test_the_best_method_is_recommended_and_written(folder, copying, tmp_path):
    options = {"length": LONG, "text": " ".join([TEXT] * 3), "samples": 6}
    done = extend(folder, tmp_path / "out", method="best", **options)
    assert done.method == done.evaluation.recommendation.method == tiny.read(tmp_path / "out")["posenc"]["method"]
    assert done.method == "rerope"
    assert not any("shows only that the model runs" in note for note in done.notes)
    found = {score.method: score.retrieval for score in done.evaluation.scores}
    assert [rate.found for rate in found["rerope"].by_distance] == [6] * 4
    assert [rate.found for rate in found["sliding window"].by_distance][::3] == [6, 0]
    assert (done.evaluation.probe.inside.overall.rate, found["rerope"].control.found) == (1, 0)
    assert len(plots.evaluation(done.evaluation).axes) == 2


def test_a_method_that_is_clearly_behind_is_dropped_and_the_advice_stays(folder, copying, monkeypatch):
    def run():
        return evaluate(folder, " ".join([TEXT] * 5), length=LONG, methods=["yarn", "rerope"], samples=10)

    found = run()
    asked = {score.method: score.retrieval.overall.asked for score in found.scores}
    assert asked["rerope"] == asked["sliding window"] == 40 > asked["yarn"] == asked["unchanged"]
    assert found.notes == ["clearly behind, and so asked for fewer needles or none: yarn, unchanged"]
    monkeypatch.setattr("posenc.pretrained.evaluation.evaluating.is_clearly_behind", lambda *_: False)
    assert run().recommendation == found.recommendation


@pytest.mark.parametrize(
    ("found", "loss", "outcomes", "is_behind"),
    [
        (20, 3.6, [], True),
        (20, 3.4, [], False),
        (15, 9.0, [], False),  # the rival does not find most needles, so one with a worse loss may still find more
        (11, 3.0, [False] * 32, True),
        (10, 3.0, [False] * 32, False),
    ],
)
def test_what_is_clearly_behind(found, loss, outcomes, is_behind):
    assert is_clearly_behind([Rival([index < found for index in range(32)], 3.0)], loss, outcomes) == is_behind


def test_a_method_that_got_no_needle_is_still_reported(folder, copying, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("posenc.pretrained.evaluation.recommendation._BROKEN", -9)
    (tmp_path / "book.txt").write_text(" ".join([TEXT] * 3), encoding="utf-8")
    options = "--length", LONG, "--method", "rerope,yarn", "--samples", 6, "--plot", tmp_path / "plot.png"
    status, out, _ = cli("evaluate", folder, tmp_path / "book.txt", *options)
    assert (status, out.count("\nyarn"), out.count("\nrerope")) == (0, 1, 2)
    assert "Use rerope: it finds 24 of 24 needles" in out
    assert "cannot tell it from" not in out


def test_the_command_ends_with_one_that_applies_its_advice(folder, copying, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(" ".join([TEXT] * 3), encoding="utf-8")
    arguments = "evaluate", folder, "book.txt", "--length", LONG, "--method", "rerope", "--samples", 6
    lines = cli(*arguments)[1].splitlines()
    assert lines[-2].startswith("Use rerope: it finds 24 of 24 needles")
    assert any(line.split()[:3] == ["rerope", "100%", "(61-100)"] for line in lines)
    assert json.loads(cli(*arguments, "--json")[1])["command"] == lines[-1].strip()
    assert "give --text a long text" in cli(*shlex.split(lines[-1])[1:])[1]
    assert tiny.read(tmp_path / f"{folder.name}-{LONG}")["posenc"]["method"] == "rerope"


def test_a_tokenizer_with_few_words_is_named_as_the_cause(tmp_path):
    tiny.build("llama", vocab_size=len(WORDS), max_position_embeddings=TRAINED).save_pretrained(tmp_path)
    tokenizer(WORDS[:50]).save_pretrained(tmp_path)
    found = evaluate(tmp_path, TEXT, length=LONG, methods=[])
    assert found.notes == ["retrieval was not measured: the tokenizer has 46 one-token words, and the needles need 96"]
    assert [score.retrieval for score in found.scores] == [None, None]
