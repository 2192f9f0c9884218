import copy
import random
import re
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

import posenc
from tests.migrate import pasted
from tests.migrate.pasted import DECEPTIVE, DIM, LIMIT, PATH, Model, Stored, by_channel, table
from tests.oracle import close


def tokens(*shape):
    return torch.randint(pasted.VOCABULARY, shape or (3, 9))


def only_finding(model, *example, **options):
    (finding,) = posenc.audit(model, example or (tokens(),), **options).findings
    return finding


def test_what_is_said_of_a_sound_module():
    module = Stored(table(start=1, base=500, halves=True), "L1d", batch_first=False, scale=4.0, dropout=0.3)
    audit = posenc.audit(Model(module, batch_first=False), (tokens(9, 3),), batch_dim=1)
    (found,) = audit.findings
    assert (audit.problems, found.path, found.kind, found.max_length) == ((), PATH, "sinusoid", LIMIT)
    assert found.convention == posenc.migrate.Convention(DIM, 500, "sin_cos", 0, 1, 4, 0, 0.3)
    assert found.checkpoint_bytes == LIMIT * DIM * 4
    exact = posenc.Sinusoidal(DIM, base=500, layout="sin_cos", start=1).table(LIMIT, dtype=torch.float64)
    assert found.error == pytest.approx(float((module.pe[:, 0] - exact).abs().max()))
    sinusoid = "posenc.Sinusoidal(dim=16, base=500.0, layout='sin_cos', start=1, input_scale=4.0, seq_dim=0)"
    assert found.python == f"posenc.migrate.drop_in({sinusoid}, tables={{'pe': (300, 1, 16)}}, dropout=0.3)"
    assert found.python in str(audit)


@pytest.mark.parametrize("shape", [(3, 9), (1, 9), (9, 9), (16, 16)])
@pytest.mark.parametrize("batch_first", [True, False])
def test_the_wrong_axis(batch_first, shape):
    example, batch_dim = tokens(*shape if batch_first else shape[::-1]), int(not batch_first)
    right = Model(Stored(batch_first=batch_first), batch_first=batch_first)
    wrong = Model(Stored(batch_first=not batch_first), batch_first=batch_first)
    audit = posenc.audit(wrong, (example,), batch_dim=batch_dim)
    assert (audit.problems, audit.findings[0].replacement) == (("wrong_axis", "order_blind"), None)
    assert posenc.audit(right, (example,), batch_dim=batch_dim).problems == ()
    x = torch.randn(4, 5, DIM)
    close(eval(audit.findings[0].python)(x), right.module(x), 1e-5)
    assert "retrain" in str(audit)


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (lambda: Model(pasted.OneRow()), "constant"),
        (lambda: Model(pasted.variant(lambda self, x: x + self.pe[:, :1])), "constant"),
        (lambda: Model(pasted.variant(lambda self, x: x + self.pe[0, : len(x), None])), "wrong_axis"),
        (lambda: Model(pasted.ForALength(), lambda module, ids, x: x + module(len(x))[:, None]), "wrong_axis"),
        (lambda: Model(pasted.Alone(), lambda module, ids, x: x + module(ids.T).transpose(0, 1)), "wrong_axis"),
        (lambda: Model(Stored(torch.randn(LIMIT, DIM), storage="trained", batch_first=False)), "wrong_axis"),
        (
            lambda: Model(nn.Embedding(9, DIM), lambda module, ids, x: x + module(torch.arange(len(x)))[:, None]),
            "wrong_axis",
        ),
        (lambda: Model(posenc.compat.PositionalEncoding(DIM, 0.1, batch_first=False)), "wrong_axis"),
        (lambda: Model(Stored(by_channel(lambda c: 2 * (c - c % 2) / DIM))), "wrong_frequencies"),
        (lambda: Model(Stored(by_channel(lambda c: 2 * c / DIM))), "wrong_frequencies"),
        (lambda: Model(Stored(by_channel(lambda c: c / DIM), storage="frozen")), "wrong_frequencies"),
        (lambda: Model(pasted.CountsInItsDtype()).bfloat16(), "merged_positions"),
        (lambda: Model(pasted.CountsInItsDtype()).half(), "merged_positions"),
    ],
)
def test_a_fault_is_named_and_left_alone(model, problem):
    model = model()
    module, audit = model.module, posenc.replace(model, (tokens(),))
    assert ([(found.path, found.problems) for found in audit.findings], model.module) == ([(PATH, (problem,))], module)
    assert re.search(f"{problem} .*to mend it", str(audit), re.DOTALL)


def test_attention_across_the_batch_and_a_step_that_only_looks_constant():
    audit = posenc.audit(Model(Stored(), batch_first=False), (tokens(),))
    assert (audit.problems, audit.findings[0].problems) == (("wrong_axis",), ())
    assert "layer.self_attn attends across the batch" in audit.model_problems["wrong_axis"]

    def by_steps(module, ids, x):
        return torch.cat([module(x[:, [step]], step) for step in range(x.size(1))], 1)

    assert (
        posenc.audit(Model(pasted.variant(lambda self, x, step: x + self.pe[:, step]), by_steps), (tokens(),)).problems
        == ()
    )


def test_a_class_token_does_not_hide_blindness_and_numpy_noise_is_no_fault():
    with_class_token = Model(nn.Identity(), lambda module, ids, x: nn.functional.pad(x, (0, 0, 1, 0)))
    assert posenc.audit(with_class_token, (tokens(),)).problems == ("order_blind",)
    noisy = Model(Stored(), lambda module, ids, x: module(x * torch.tensor(np.random.rand(*x.shape)).float()))
    assert posenc.audit(noisy, (tokens(),)).problems == ()


def test_the_formula_that_fits_and_the_first_merge_are_given():
    wrong = only_finding(Model(Stored(by_channel(lambda c: 2 * c / DIM))))
    assert "cos(p / 10000^((4k+2)/d))" in wrong.details["wrong_frequencies"]
    assert wrong.python == "posenc.migrate.drop_in(posenc.Sinusoidal(dim=16), ignored=['pe'])"
    assert "256 and 257" in only_finding(Model(pasted.CountsInItsDtype()).bfloat16()).details["merged_positions"]


@pytest.mark.parametrize("name", DECEPTIVE)
def test_a_module_that_only_looks_like_the_sinusoid_is_unexplained(name):
    make, reason = DECEPTIVE[name]
    found = only_finding(Model(make()))
    assert (found.path, found.kind, found.replacement, found.python, found.problems) == (
        PATH,
        "unexplained",
        None,
        None,
        (),
    )
    assert reason in found.notes[0]


@pytest.mark.parametrize(
    "model",
    [
        lambda: Model(Stored(torch.randn(LIMIT, DIM), storage="trained")),
        lambda: Model(Stored(torch.randn(LIMIT, DIM), storage="frozen")),
        lambda: Model(Stored(table(), storage="trained")),
        lambda: Model(Stored(torch.zeros(LIMIT, DIM), storage="trained")),
        lambda: Model(pasted.Lookup(freeze=False)),
        lambda: Model(nn.Embedding(LIMIT, DIM), lambda module, ids, x: x + module(torch.arange(x.size(1)))),
    ],
)
def test_learned_tables(model):
    audit = posenc.audit(model(), (torch.arange(18).view(2, 9),))  # tokens that count up are no positions
    assert [(found.kind, found.max_length, found.replacement) for found in audit.findings] == [("learned", LIMIT, None)]
    assert (audit.problems, audit.findings[0].path.startswith(PATH)) == ((), True)


class Inline(nn.Module):
    def __init__(self, values, rows):
        super().__init__()
        self.embedding, self.rows = nn.Embedding(pasted.VOCABULARY, DIM), rows
        self.layer = nn.TransformerEncoderLayer(DIM, 2, 16, batch_first=True)
        self.register_buffer("pe", values)

    def forward(self, ids):
        return self.layer(self.embedding(ids) + self.rows(self.pe, *ids.shape)).mean(1)


@pytest.mark.parametrize(
    ("rows", "problems"),
    [
        (lambda pe, batch, length: pe[:length], ()),
        (lambda pe, batch, length: pe[:batch, None], ("wrong_axis", "order_blind")),
        (lambda pe, batch, length: pe[length], ("constant", "order_blind")),
        (lambda pe, batch, length: table(batch)[:, None], ("wrong_axis", "order_blind")),
        (lambda pe, batch, length: 0, ("order_blind",)),
    ],
)
def test_a_table_that_the_model_adds_by_itself(rows, problems):
    audit = posenc.audit(Inline(table(), rows), (tokens(),))
    assert [(found.path, found.kind, found.replacement) for found in audit.findings] == [("pe", "sinusoid", None)]
    assert audit.problems == problems


class Classifier(nn.Module):
    def __init__(self, position, causal=False, noise=0.0):
        super().__init__()
        self.embedding, self.position = nn.Embedding(pasted.VOCABULARY, DIM), position
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, 16, batch_first=True), 2)
        self.causal, self.noise = causal, noise

    def forward(self, ids, padding=None):
        mask = torch.ones(ids.size(1), ids.size(1), dtype=torch.bool).triu(1) if self.causal else None
        vectors = self.encoder(self.position(self.embedding(ids)), mask, padding)
        return {"logits": vectors[:, -1 if self.causal else 0] + self.noise * torch.randn(len(ids), DIM)}


@pytest.mark.parametrize("ids", [tokens(), torch.zeros(3, 9, dtype=torch.long)])
@pytest.mark.parametrize("padding", [None, torch.arange(9) >= torch.tensor([[9], [6], [7]])])
def test_whether_the_model_sees_order(ids, padding):
    def problems(model):
        return posenc.audit(model, (ids,), {"padding": padding}).problems

    assert problems(Classifier(nn.Identity())) == ("order_blind",)
    assert problems(Classifier(nn.Identity(), noise=1.0)) == ("order_blind",)
    assert problems(Classifier(nn.Identity(), causal=True)) == ("no_positions",)
    assert problems(Classifier(Stored())) == ()
    assert problems(posenc.attach(Classifier(nn.Identity()), posenc.Rotary(DIM // 2))) == ()


def test_what_is_known_of_modules_that_cannot_be_replaced():
    whole = pasted.variant(lambda self, x: self.rows.repeat(len(x), 1, 1))
    whole.rows = nn.Parameter(torch.randn(9, DIM))
    assert only_finding(Model(whole, pasted.add_result)).kind == "learned"

    wrong = by_channel(lambda c: c / DIM, 9)
    resampled = pasted.variant(
        lambda self, x: x + nn.functional.interpolate(wrong.T[None], x.size(1), mode="linear").mT
    )
    assert only_finding(Model(resampled)).problems == ("wrong_frequencies",)

    with_tokens = pasted.variant(lambda self, ids: self.words(ids) + self.pe[:, : ids.size(1)])
    with_tokens.words, with_tokens.pe = nn.Embedding(pasted.VOCABULARY, DIM), table(base=100)[None]
    found = only_finding(Model(with_tokens, lambda module, ids, x: module(ids)))
    assert (found.kind, found.convention.base, "k/d and not 2k/d" in found.notes[-1]) == ("sinusoid", 100, True)


def test_a_module_with_an_argument_of_its_own_is_sound_and_stays():
    def masked(self, x, mask=None):
        return x + self.pe[:, : x.size(1)] * (1 if mask is None else mask[..., None])

    audit = posenc.replace(Model(pasted.variant(masked)), (tokens(),))
    assert (audit.verdict, audit.replaced, audit.findings[0].kind) == ("sound", (), "sinusoid")
    assert "It stays, since its argument mask" in audit.findings[0].notes[0]


def test_a_model_with_a_fixed_batch_size_and_one_without_a_batch():
    def use(module, ids, x):
        return module(x.view(3, 9, DIM))

    assert only_finding(Model(Stored(batch_first=False), use)).problems == ("wrong_axis",)
    assert only_finding(Model(Stored(), use)).problems == ()
    assert only_finding(Model(pasted.AtEachCall()), tokens(9), batch_dim=None).replacement is not None


def test_ordinary_modules_are_no_findings():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.bias = nn.Parameter(torch.randn(DIM)), nn.Parameter(torch.randn(DIM))

        def forward(self, x):
            return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1) * self.gain + self.bias

    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(pasted.VOCABULARY, DIM)

        def forward(self, ids):
            return self.table(ids) * 4

    assert posenc.audit(nn.Sequential(nn.Embedding(4, DIM)), (tokens() % 4,)).findings == ()
    model = nn.Sequential(Words(), Norm(), nn.GRU(DIM, DIM, batch_first=True))
    for frozen in (False, True):
        audit = posenc.audit(model.requires_grad_(not frozen), (tokens(),))
        assert (audit.findings, audit.problems) == ((), ())


def test_nothing_is_changed():
    class Restless(Model):
        def forward(self, ids, cache):
            ids.clamp_(max=5), cache.append(1), self.history.append(1), self.calls.add_(1)
            self.counts.update(["calls"]), self.nested["keys"].append(torch.rand(1, generator=self.generator))
            self.last = torch.rand(1) + random.random() + np.random.rand()
            self.layer.linear1.weight.data = self.layer.linear1.weight.data * 0.5
            return super().forward(ids)

    model, ids, cache = Restless(pasted.Growing()), tokens(), []
    model.history, model.tokens.max_norm = [], 1.0
    model.config = type("Frozen", (dict,), {"update": None, "clear": None})(depth=1)
    model.counts, model.nested, model.generator = Counter(calls=3), {"keys": deque()}, torch.Generator()
    model.register_buffer("calls", torch.zeros(()))
    model.layer.eval()
    model.module.register_forward_hook(lambda *arguments: None)

    def state():
        attributes = [(sorted(vars(m)), m.training, len(m._forward_hooks)) for m in model.modules()]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        tensors = [x.tolist() for x in (*model.state_dict().values(), model.module.pe, ids)]
        return copy.deepcopy(
            (
                attributes,
                generators,
                tensors,
                model.history,
                model.counts,
                model.nested,
                model.generator.get_state().tolist(),
                cache,
                [id(p) for p in model.parameters()],
            )
        )

    before = state()
    assert only_finding(model, ids, cache).replacement is not None
    assert state() == before
    with pytest.raises(TypeError, match="cache"):
        posenc.audit(model, (ids,))
    assert state() == before


def test_it_works_in_inference_mode_and_on_a_compiled_model(device):
    with torch.inference_mode():
        assert only_finding(Model(pasted.Lookup())).max_length == LIMIT
    assert only_finding(torch.compile(Model(Stored()), backend="eager")).replacement is not None


def test_names_stay_text():
    model = nn.Sequential(nn.Embedding(pasted.VOCABULARY, DIM))
    model.add_module("<script>\x1b[2J", Stored())
    audit = posenc.audit(model, (tokens(),))
    assert ("\x1b" in str(audit), "<script>" in audit._repr_html_()) == (False, False)
    assert "&lt;script&gt;" in audit._repr_html_()


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (Stored, (tokens(),), {}, "must be an nn.Module"),
        (nn.Identity(), tokens(), {}, r"tuple of example inputs, such as \(x,\)"),
        (nn.Identity(), (tokens(),), {"batch_dim": 2}, r"batch_dim=2 is no axis .*\(3, 9\)"),
        (nn.LazyLinear(2), (torch.ones(2, 2),), {}, "call it once first"),
        (nn.Linear(2, 2, device="meta"), (torch.ones(2, 2),), {}, "meta device"),
    ],
)
def test_wrong_arguments(model, args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        posenc.audit(model, args, **options)
