"""The page's listings, run as they are printed: they give its numbers, and its `audit` calls find them."""

import ast
from functools import partial

import pytest
import torch
from torch import nn

import posenc
from posenc.lab.explorer import models
from tests.lab.pages import agree, call, settled

pytestmark = pytest.mark.browser
PROMPT = 16
HEAD_DIM = models.DIM // models.HEADS


class Listed(nn.Module):
    """One of the page's models, with a listing in the place of those lines of its own."""

    def __init__(self, bug, listing):
        super().__init__()
        self.bug, self.listing = bug, listing
        trained = models.trained()["sinusoidal" if bug == "batch" else "rotary"].double()
        self.embedding, self.layers, self.norm, self.head = (
            trained.embedding,
            trained.layers,
            trained.norm,
            trained.head,
        )
        if bug == "batch":
            self.positions = AddTable(listing)

    def forward(self, tokens, cache=None):
        cache = {} if cache is None else cache
        cached, new = cache[0][0].size(2) if cache else 0, tokens.size(1)
        p = run(self.listing, cached=cached, new=new)["p"] if self.bug == "cache" else cached + torch.arange(new)
        x = self.positions(self.embedding(tokens)) if self.bug == "batch" else self.embedding(tokens)
        for index, layer in enumerate(self.layers):
            q, k, v = layer.project(x)
            q, k = self.rotate(q, p), self.rotate(k, p)
            if cached:
                k, v = (torch.cat(both, 2) for both in zip(cache[index], (k, v), strict=True))
            cache[index] = k, v
            x = layer.mix(x, nn.functional.scaled_dot_product_attention(q, k, v, is_causal=not cached))
        return self.head(self.norm(x))

    def rotate(self, x, p):
        rotary = posenc.Rotary(HEAD_DIM)
        if self.bug == "layout":
            return run(self.listing, x=x, angles=p[:, None] * rotary.frequencies())["x"]
        return rotary(x, p) if self.bug == "cache" else x

    def in_steps(self, tokens):
        cache = {}
        return torch.cat([self(part, cache) for part in (tokens[:, :PROMPT], *tokens[:, PROMPT:].split(1, 1))], 1)


class AddTable(nn.Module):
    def __init__(self, listing):
        super().__init__()
        self.listing = listing
        self.register_buffer("pe", posenc.Sinusoidal(models.DIM).table(500, dtype=torch.float64)[:, None])

    def forward(self, x):
        return run(self.listing, x=x, pe=self.pe)["x"]


def run(source, **names):
    exec(source, {"torch": torch}, names)
    return names


@pytest.mark.parametrize("bug", ["batch", "layout", "cache"])
def test_a_bug_breaks_the_model_as_its_line_does_and_audit_finds_it(visit, bug):
    page = visit(f"bug={bug}&at=bugs")
    pictures = []
    for kind, is_on in (("sound", False), ("faulty", True)):
        page.set_checked("[name=broken]", is_on)
        running = settled(page).locator(".listing:has(.running:visible)")
        assert running.get_attribute("data-code") == kind
        model = Listed(bug, running.locator("pre").inner_text())
        found = call(page, "bugs", "outcome", bug, is_on)
        tokens = torch.tensor(found["ids"][: models.TRAINED_LENGTH]).repeat(2, 1)
        logits = (model.in_steps(tokens) if bug == "cache" else model(tokens))[0]
        agree(found["logits"], logits)

        is_right = logits.argmax(-1)[models.LAG :] == tokens[0, : -models.LAG]
        assert f"{is_right.sum()} of 30" in page.inner_text("#bug-readout")
        assert page.locator("#bug-answers .wrong").count() == (~is_right).sum()
        assert is_right.sum() < 20 if is_on else is_right.all()
        assert bug != "cache" or is_right[: PROMPT - models.LAG].all()
        pictures.append(page.eval_on_selector("#bug-scores canvas", "canvas => canvas.toDataURL()"))

        names = {"posenc": posenc, "model": model, "tokens": tokens, "generate": partial(model.in_steps, tokens)}
        problems = eval(page.inner_text(f"#{bug}-audit code"), names)
        assert problems == (ast.literal_eval(page.inner_text(f"#{bug}-audit samp")) if is_on else ())
    assert pictures[0] != pictures[1]
