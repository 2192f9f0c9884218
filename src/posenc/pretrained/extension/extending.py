"""Writing a checkpoint that takes longer text or larger images, and proving that it does."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from posenc import _extras, _files, checks
from posenc._progress import ProgressCallback, silent
from posenc.pretrained.describe import methods
from posenc.pretrained.describe.description import Model
from posenc.pretrained.describe.inspection import python_for
from posenc.pretrained.describe.parts import describe_checkpoint, with_weights
from posenc.pretrained.describe.readers import Request
from posenc.pretrained.evaluation.evaluating import SAMPLES, Evaluation, evaluate
from posenc.pretrained.extension import engines, plan, verify, write
from posenc.pretrained.extension.engines import Verdict
from posenc.pretrained.extension.verify import Difference
from posenc.pretrained.source import capping, limits, record
from posenc.pretrained.source.checkpoint import CONFIG, Checkpoint

BEST = "best"
MAX_SIZE = 2**24


@dataclass(frozen=True)
class Extension:
    """What `extend` wrote.

    Attributes:
        before: the old length in tokens, or image height in pixels; None if the model had no limit.
        after: the new one.
        encodings: for each part, the Python that builds its new encoding.
        changed: the files that differ from the source's.
        left_out: the source's files that were not copied, such as weights in other formats.
        proof: how the result was run; None if `check` was off.
        commit: that of a source on the hub.
        engines: whether each program that serves models will honour the result.
        evaluation: what was measured on `text`.
        difference: between the source and the result, on input that both take; None if `check` was off.
    """

    model: str
    output: Path
    method: str
    before: int | None
    after: int
    encodings: dict[str, str]
    changed: list[str]
    left_out: list[str]
    proof: str | None
    notes: list[str]
    commit: str | None = None
    engines: list[Verdict] = field(default_factory=list)
    evaluation: Evaluation | None = None
    difference: Difference | None = None


def extend(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    length: int | None = None,
    image_size: int | None = None,
    method: str | None = None,
    replace_scaling: bool = False,
    trained_length: int | None = None,
    check: bool = True,
    device: str | torch.device = "cpu",
    engine: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    text: str | Path | Iterable[str] | None = None,
    samples: int = SAMPLES,
    report: ProgressCallback = silent,
) -> Extension:
    """Write a copy of a model that takes `length` tokens or `image_size` pixels.

    The folder `output` must not exist. It appears only once the copy has been reloaded and run at the new size.

    Without a `method`, text that the source could take gives the same result as before. A causal rotary model gets
    `"rerope"`, an encoder whose output is pooled `"repeat"`, and a sinusoid, ALiBi or T5 `"extrapolate"`. An image
    model gets `"interpolate"`. For any other model, a `ValueError` lists the methods with what each costs.

    Args:
        method: `"rerope"`, `"self-extend"` or `"window"` for a causal rotary model, whose folder then needs posenc to
            load; `"yarn"`, `"linear"`, `"ntk"`, `"dynamic"` or `"llama3"` for any rotary model; `"interpolate"`,
            `"append"` or `"repeat"` for a learned table; `"extrapolate"` only raises the limits. `"best"` is the one
            that finds the most needles in `text`, or for a model that cannot retrieve, has the lowest loss.
        replace_scaling: allow a rule that the model already has to be replaced.
        trained_length: the length to scale from, where the config does not tell the truth about it.
        check: run the result. Turn it off only for a model too large to run here.
        device: where to run it.
        engine: write what `"vllm"`, `"sglang"`, `"llama.cpp"`, `"mlx-lm"`, `"transformers"` or `"transformers-4"`
            needs, and refuse unless it is known to honour the result.
        revision: as in `load`, and so is `subfolder`.
        text: measure the method on it first, as `evaluate` does with so many `samples`.

    Examples:
        >>> extend("distilbert/distilgpt2", "gpt2-2k", length=2048, method="append").proof  # doctest: +SKIP
        'reloaded as GPT2LMHeadModel and run on 2,048 tokens; its weights loaded, with the intended table'
    """
    if (length is None) == (image_size is None):
        raise ValueError("give either length=, in tokens, or image_size=, in pixels")
    size = checks.integer("length" if image_size is None else "image_size", length or image_size or 0, 1, MAX_SIZE)
    if engine is not None:
        checks.choice("engine", engine, engines.ENGINES)
    output = Path(output).expanduser()
    _files.check_new_folder(output)
    if check:
        _extras.require("transformers")
        device = checks.device(device)
    source = Checkpoint(model, report, revision=revision, subfolder=subfolder)
    if source.folder is not None and source.folder.resolve() in output.resolve().parents:
        raise ValueError(f"{output} is inside the source, which must stay as it is; choose a folder outside it")
    found = with_weights(describe_checkpoint(source), source)
    plan.check_input(found, source, takes_text=image_size is None)
    methods.check_trained_length(found, trained_length)

    def plan_for(name: str) -> plan.Plan:
        return plan.for_method(found, source, Request(name, size, trained_length), replace_scaling, engine)

    if method == BEST and text is None:
        raise ValueError("the best method is found by measuring; give text= a long text")
    if method == BEST:
        checks.integer("samples", samples, 1)
    is_default = method is None
    if method is None:
        if replace_scaling:
            raise ValueError("replace_scaling=True needs method= the rule to put in its place, such as yarn")
        method = plan.default(found, source, Request("", size, trained_length), engine)
    plans = (
        plan.possible(found, source, plan_for) if method == BEST else [plan_for(methods.check_method(found, method))]
    )
    chosen, measured = plans[0], None
    if text is not None:
        measured = evaluate(
            model, text, length=size, methods=[each.method for each in plans], trained_length=trained_length,
            device=device, revision=source.commit or revision, subfolder=subfolder, samples=samples, report=report,
        )  # fmt: skip
        chosen = plan.best(plans, measured) if method == BEST else chosen
    method, change, notes, verdicts = chosen
    if trained_length and trained_length < (limit := methods.length_of(found, source.config) or 0):
        notes.append(f"input of {trained_length + 1:,} to {limit:,} tokens, which the source took, may change too")
    if check and measured is None and found.text_parts:
        remedy = "give text= a long text to measure that" if found.main.causal else "test that on your task"
        notes.append(f"the check does not show that the model uses distant text; {remedy}")

    if found.text_parts:
        before = methods.length_of(found, source.config)
        documents = limits.with_length(source, before, max(size, before or 0))
        if before is not None and size < before:
            notes.append(f"the limits stay at {before:,} tokens")
            before = trained_length or found.text_parts[0].trained_length
    else:
        before = found.image_size and found.image_size[0]
        documents = limits.with_image_size(source, size)
    documents[CONFIG] = methods.for_disk(found, change.config)

    source.fetch()
    if method in capping.METHODS:
        write.name_tokenizer(source, documents)
    ran = difference = None
    with _files.atomic_folder(output) as partial:
        changed = write.write(source, partial, documents, change, report)
        if check:
            ran, difference = verify.run(source, partial, size, trained_length, torch.device(device), report)
        if difference is not None and is_default and found.text_parts and not difference.is_rounding:
            raise ValueError(f"nothing was written, since under {method} {difference}; name a method= to allow that")
    encodings = _encodings(found, Checkpoint(output))
    left_out = sorted(set(source.files) - {*source.standard_files(), *changed})
    return Extension(
        source.name, output, method, before, size, encodings, changed, left_out, ran, notes, source.commit, verdicts,
        measured, difference,
    )  # fmt: skip


def _encodings(model: Model, written: Checkpoint) -> dict[str, str]:
    names, method = {part.name for part in model.main.parts}, record.method_in(written.config)
    return {
        part.name: python_for(part.encoding, method if part.can_cap else None)
        for part in with_weights(describe_checkpoint(written), written).main.parts
        if part.name in names
    }
