"""Writing a checkpoint that takes longer text or larger images, and proving that it does."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from posenc import _extras, _files, checks
from posenc._progress import ProgressCallback, silent
from posenc.pretrained import capping, engines, limits, methods, record, running, verification
from posenc.pretrained.checkpoint import CONFIG, INDEX, Checkpoint
from posenc.pretrained.defaults import COSTS, NoDefaultError, default_method
from posenc.pretrained.description import Model, describe, settings_of, warnings_of
from posenc.pretrained.engines import Verdict
from posenc.pretrained.evaluation import SAMPLES, Evaluation, check_causal, default_methods, evaluate
from posenc.pretrained.inspection import python_for
from posenc.pretrained.kinds import EXTRAPOLATE, REPEAT, Change, Request
from posenc.pretrained.loading import check_recorded
from posenc.pretrained.parts import describe_checkpoint, with_weights
from posenc.pretrained.verification import Difference

BEST = "best"
MAX_SIZE = 2**24
_CHUNKING = "embedding chunks of the old length, and taking their mean or the best, retrieves at least as well"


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
    _check_input(found, source, takes_text=image_size is None)
    methods.check_trained_length(found, trained_length)

    def plan(name: str) -> _Plan:
        return _plan(found, source, Request(name, size, trained_length), replace_scaling, engine)

    if method == BEST and text is None:
        raise ValueError("the best method is found by measuring; give text= a long text")
    if method == BEST:
        checks.integer("samples", samples, 1)
    is_default = method is None
    if method is None:
        if replace_scaling:
            raise ValueError("replace_scaling=True needs method= the rule to put in its place, such as yarn")
        method = _default(found, source, Request("", size, trained_length), engine)
    plans = _possible(found, source, plan) if method == BEST else [plan(methods.check_method(found, method))]
    chosen, measured = plans[0], None
    if text is not None:
        measured = evaluate(
            model, text, length=size, methods=[each.method for each in plans], trained_length=trained_length,
            device=device, revision=source.commit or revision, subfolder=subfolder, samples=samples, report=report,
        )  # fmt: skip
        chosen = _best(plans, measured) if method == BEST else chosen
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
        _name_tokenizer(source, documents)
    ran = difference = None
    with _files.atomic_folder(output) as partial:
        changed = _write(source, partial, documents, change, report)
        if check:
            ran, difference = verification.run(source, partial, size, trained_length, torch.device(device), report)
        if difference is not None and is_default and found.text_parts and not difference.is_rounding:
            raise ValueError(f"nothing was written, since under {method} {difference}; name a method= to allow that")
    encodings = _encodings(found, change)
    left_out = sorted(set(source.files) - {*source.standard_files(), *changed})
    return Extension(
        source.name, output, method, before, size, encodings, changed, left_out, ran, notes, source.commit, verdicts,
        measured, difference,
    )  # fmt: skip


class _Plan(NamedTuple):
    method: str
    change: Change
    notes: list[str]
    verdicts: list[Verdict]


def _plan(model: Model, source: Checkpoint, request: Request, replace_scaling: bool, engine: str | None) -> _Plan:
    """What a method would write, or the reason why it cannot."""
    method, model_type = request.method, model.main.model_type
    if model.text_parts:
        _check_length(model, source, request, replace_scaling)
    change = methods.lengthen(model, source.config, request)
    notes = [*warnings_of(model.main), *change.notes, *_notes(model, source, method)]
    if method in capping.METHODS:
        if engine not in (None, "transformers"):
            engines.refuse_recorded(engine, model_type, method)
        check_recorded(change.config)
        return _Plan(method, change, notes, engines.verdicts_on_recorded())
    settings = settings_of(model.main, change.config)
    if engine is not None:
        notes += engines.prepare(engine, model_type, method, settings, request.size)
    verdicts = engines.verdicts(model_type, settings, request.size, is_native=model.family.native)
    return _Plan(method, change, notes, verdicts)


def _default(model: Model, source: Checkpoint, request: Request, engine: str | None) -> str:
    method, cause = default_method(model, source, request, engine)
    if method is not None:
        return method
    choices, errors = [], []
    for name in (*methods.methods_for(model), *methods.capping_methods(model)):
        try:
            _plan(model, source, replace(request, method=name), True, engine)
        except ValueError as error:
            errors.append(error)
        else:
            choices.append(name)
    if errors and not choices:
        raise errors[0]
    raise NoDefaultError(cause, choices)


def _possible(model: Model, source: Checkpoint, plan: Callable[[str], _Plan]) -> list[_Plan]:
    """Those that the other options allow. If there is none, the error is that of the first."""
    check_causal(model, source, "the best method")
    plans = []
    for method in default_methods(model):
        with suppress(ValueError):
            plans.append(plan(method))
    return plans or [plan(methods.check_method(model, None))]


def _best(plans: list[_Plan], measured: Evaluation) -> _Plan:
    advice = measured.recommendation
    if advice is None or not advice.ranking:
        causes = [note for note in measured.notes if note not in plans[0].notes]
        raise ValueError(f"no method can be chosen: {'; '.join(causes)}")
    best = next(plan for plan in plans if plan.method == advice.ranking[0])
    if advice.method is None:
        best.notes.append(f"{best.method} ranks first, but was not shown to find more than the source does")
    return best


def _encodings(model: Model, change: Change) -> dict[str, str]:
    names, method = {part.name for part in model.main.parts}, record.method_in(change.config)
    return {
        part.name: python_for(part.encoding, method if part.row.can_cap(part) else None)
        for part in describe(change.config).main.parts
        if part.name in names
    }


def _check_input(model: Model, source: Checkpoint, takes_text: bool) -> None:
    if not methods.growing_parts(model):
        raise ValueError(f"{source.name} is only an audio encoder, and extend takes models of text or images")
    if bool(model.text_parts) != takes_text:
        wanted = "text, so give length=" if model.text_parts else "images, so give image_size="
        raise ValueError(f"{source.name} takes {wanted}")
    if not takes_text and model.family.towers:
        raise ValueError(
            f"{source.name} has more than its image encoder, and the rest may depend on the size of images"
        )
    if model.family.flat_is_old and not model.main.path:
        raise ValueError(f"transformers 5 ignores the settings of {source.name}; move them into a text_config object")
    if not model.family.native and source.config.get("auto_map"):
        raise ValueError(
            f"{source.name} needs the code that auto_map names, which extend neither copies nor runs; "
            "use a copy with a model_type that transformers has"
        )


def _check_length(model: Model, source: Checkpoint, request: Request, replace_scaling: bool) -> None:
    part, method, length = model.text_parts[0], request.method, request.size
    rule = part.rule
    scales = method not in (EXTRAPOLATE, *capping.METHODS) and EXTRAPOLATE in methods.methods_for(model)
    least = (request.trained_length or part.trained_length) if scales and (replace_scaling or not rule) else part.length
    if method in capping.METHODS:
        least = request.trained_length or least
    if (old := record.method_in(source.config)) and old.length:  # another method may take its place at its length
        least = max(least or 0, old.length - (old.method != method))
        least = old.length if length <= least else least
    if least is not None and length <= least:
        raise ValueError(f"the model already takes {least:,} tokens; give length= a larger number")
    if rule and scales and not replace_scaling:
        raise ValueError(
            f"the model already scales its positions by {rule}, and was probably trained so; pass replace_scaling=True "
            f"to put {method} in its place, or method='extrapolate' to keep it"
        )


def _notes(model: Model, source: Checkpoint, method: str) -> Iterator[str]:
    if model.text_parts and method != capping.REROPE:
        yield COSTS[method]
    if method == REPEAT:
        yield _CHUNKING
    if (old := record.summary(source.config)) and old != method:
        yield f"{method} replaces the {old} that the source records"
    if 0 < len(model.text_parts) < len(model.main.parts):
        yield "only the decoder is longer: the encoder takes as much audio as before"
    if len(model.towers) > 1:
        yield f"only the {model.main.name or 'outer'} model is longer"
    if source.config.get("auto_map"):
        yield "auto_map is dropped from the config, since the code that it names is not copied"
    if source.cached_only:
        yield "the hub was out of reach, so only the files in its cache were copied"


def _name_tokenizer(source: Checkpoint, documents: limits.Files) -> None:
    """AutoTokenizer also goes by the model's type, which a sealed config hides."""
    if limits.has_tokenizer(source):
        with suppress(ValueError):  # one that cannot be loaded here keeps the class that it names
            name = type(running.load_tokenizer(source.fetch())).__name__
            documents.setdefault(limits.TOKENIZER_CONFIG, {})["tokenizer_class"] = name


def _write(
    source: Checkpoint, folder: Path, documents: limits.Files, change: Change, report: ProgressCallback
) -> list[str]:
    """Return the names of the files that are not plain copies."""
    tensors, growth = _replacements(source, change)
    rewritten = {source.tensors[name] for name in tensors}
    files, config = list(dict.fromkeys([*source.standard_files(), *documents])), documents[CONFIG]
    index = source.read_json(INDEX) if INDEX in files else {}
    totals = index.get("metadata")
    if isinstance(totals, dict):
        totals |= {key: totals[key] + extra for key, extra in growth.items() if isinstance(totals.get(key), int)}
        documents = documents | {INDEX: index}
    documents = {file: content for file, content in documents.items() if content != source.read_json(file)}
    changed = [*documents, *rewritten]
    documents[CONFIG] = config  # written afresh, since transformers fails at a byte order mark
    if record.KEY in config:
        (folder / record.CODE_FILE).write_text(record.CODE, encoding="utf-8")
        changed.append(record.CODE_FILE)

    for done, file in enumerate(files):
        report("writing", done, len(files))
        target = folder / file
        target.parent.mkdir(parents=True, exist_ok=True)
        if file in documents:
            target.write_text(json.dumps(documents[file], indent=2) + "\n", encoding="utf-8")
        elif file in rewritten:
            _write_weights(source, file, target, tensors)
        else:
            shutil.copyfile(source.path(file), target)
    report("writing", len(files), len(files))
    return sorted(changed)


def _replacements(source: Checkpoint, change: Change) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The new tensors in their stored shapes, and what they add to the totals of an index of shards."""
    tensors, growth = {}, {"total_size": 0, "total_parameters": 0}
    for name, table in change.tables.items():
        new: dict[str, Any] = {name: table}
        # Some checkpoints store an id and a type for each row beside the table, and loaders insist that they agree.
        prefix = name.rpartition("position_embedding")[0]
        beside = {"position_ids": torch.arange(len(table)), "token_type_ids": torch.zeros(len(table))}
        new |= {prefix + key: values for key, values in beside.items() if prefix + key in source.tensors}
        for key, values in new.items():
            old = source.tensor(key)
            tensors[key] = values.reshape((1,) * (old.ndim - values.ndim) + values.shape).to(old.dtype).contiguous()
            growth["total_size"] += tensors[key].nbytes - old.nbytes
            growth["total_parameters"] += values.numel() - old.numel() if key == name else 0
    return tensors, growth


def _write_weights(source: Checkpoint, file: str, target: Path, tensors: dict[str, Tensor]) -> None:
    with source.open(file) as weights:
        names, metadata = weights.keys(), weights.metadata()
        content = {name: tensors[name] if name in tensors else weights.get_tensor(name) for name in names}
    target.touch()
    usual = target.stat().st_mode
    try:
        save_file(content, target, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from None
    target.chmod(usual)  # safetensors leaves a file that only its owner can read
