"""One column of the table in docs/pretrained.md: `evaluate`'s needles and losses, with no method dropped early.

python -m tools.long_context MODEL TEXT --length N [--samples 3] [--loss] [ROW ...]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from posenc._progress import silent
from posenc.pretrained.describe.methods import lengthen
from posenc.pretrained.describe.parts import describe_checkpoint
from posenc.pretrained.describe.readers import Change, Request
from posenc.pretrained.evaluation import needles, samples
from posenc.pretrained.evaluation.scoring import Clock, Scorer
from posenc.pretrained.runtime import running
from posenc.pretrained.source import record
from posenc.pretrained.source.checkpoint import Checkpoint

#: The character at which the samples begin. ReRoPE's defaults were chosen on the text before it.
START = 400_000
INSIDE, SLIDING, PUBLISHED = "inside", "sliding", "rerope-published"


def change_for(row: str, checkpoint: Checkpoint, length: int, trained: int) -> Change:
    if row in (INSIDE, SLIDING, "unchanged"):
        return Change(checkpoint.config)
    method = "rerope" if row == PUBLISHED else row
    change = lengthen(describe_checkpoint(checkpoint), checkpoint.config, Request(method, length))
    if row == PUBLISHED:
        change.config[record.KEY] |= {"window": trained // 2, "far_temperature": 1.0, "log_scale": True}
    return change


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("rows", nargs="*", default=[INSIDE, "rerope", PUBLISHED, "self-extend", SLIDING, "yarn"])
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--loss", action="store_true", help="also that past the trained length, in the first sample")
    options = parser.parse_intermixed_args()
    length, checkpoint = options.length, Checkpoint(options.model)
    trained, folder = describe_checkpoint(checkpoint).text_parts[0].length, checkpoint.fetch()
    tokenizer, pieces = running.load_tokenizer(folder), iter([options.text.read_text(encoding="utf-8")])
    wanted = length * options.samples + 1
    (ids,) = samples.read(pieces, tokenizer, [START], wanted, wanted, "give a longer text")
    texts, words = samples.stretches([ids], length, False), needles.words_of(tokenizer)
    count = needles.count_for(trained, len(words))
    for row in options.rows:
        change, size = change_for(row, checkpoint, length, trained), trained if row == INSIDE else length
        scorer = Scorer(folder, change, 0, torch.device("cpu"), torch.float32, Clock(silent, 1))
        scorer.cap()
        haystacks = [needles.plant(text[:size], words, count, seed) for seed, text in enumerate(texts)]
        if row == SLIDING:
            haystacks = [replace(each, ids=each.ids[needles.WORDS - trained :]) for each in haystacks]
        found = scorer.retrieval(row, haystacks, [(size * i // 4, size * (i + 1) // 4) for i in range(4)])
        quarters = " ".join(f"{rate.rate:.0%}" for rate in found.by_distance)
        line = f"{row}: {found.overall} of {found.overall.asked}; by distance {quarters}; control {found.control}"
        if options.loss and row == SLIDING:
            line += f"; loss {torch.cat([*scorer.sliding(row, [ids], trained, length, False)]).mean():.3f}"
        elif options.loss and row != INSIDE:
            line += f"; loss {scorer.losses(row, [ids], length)[trained:].mean():.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
