"""What each method would write, and which of them `extend` takes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from posenc.pretrained.describe import methods
from posenc.pretrained.describe.description import Model, settings_of, warnings_of
from posenc.pretrained.describe.readers import EXTRAPOLATE, REPEAT, Change, Request
from posenc.pretrained.evaluation.evaluating import Evaluation, check_causal, default_methods
from posenc.pretrained.extension import engines
from posenc.pretrained.extension.defaults import COSTS, NoDefaultError, default_method
from posenc.pretrained.extension.engines import Verdict
from posenc.pretrained.runtime.loading import check_recorded
from posenc.pretrained.source import capping, limits, record
from posenc.pretrained.source.checkpoint import Checkpoint

_CHUNKING = "embedding chunks of the old length, and taking their mean or the best, retrieves at least as well"


class Plan(NamedTuple):
    method: str
    change: Change
    notes: list[str]
    verdicts: list[Verdict]


def for_method(model: Model, source: Checkpoint, request: Request, replace_scaling: bool, engine: str | None) -> Plan:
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
        return Plan(method, change, notes, engines.verdicts_on_recorded())
    settings = settings_of(model.main, change.config)
    if engine is not None:
        notes += engines.prepare(engine, model_type, method, settings, request.size)
    verdicts = engines.verdicts(model_type, settings, request.size, is_native=model.family.native)
    return Plan(method, change, notes, verdicts)


def default(model: Model, source: Checkpoint, request: Request, engine: str | None) -> str:
    method, cause = default_method(model, source, request, engine)
    if method is not None:
        return method
    choices, errors = [], []
    for name in (*methods.methods_for(model), *methods.capping_methods(model)):
        try:
            for_method(model, source, replace(request, method=name), True, engine)
        except ValueError as error:
            errors.append(error)
        else:
            choices.append(name)
    if errors and not choices:
        raise errors[0]
    raise NoDefaultError(cause, choices)


def possible(model: Model, source: Checkpoint, plan: Callable[[str], Plan]) -> list[Plan]:
    """Those that the other options allow. If there is none, the error is that of the first."""
    check_causal(model, source, "the best method")
    plans = []
    for method in default_methods(model):
        with suppress(ValueError):
            plans.append(plan(method))
    return plans or [plan(methods.check_method(model, None))]


def best(plans: list[Plan], measured: Evaluation) -> Plan:
    advice = measured.recommendation
    if advice is None or not advice.ranking:
        causes = [note for note in measured.notes if note not in plans[0].notes]
        raise ValueError(f"no method can be chosen: {'; '.join(causes)}")
    first = next(plan for plan in plans if plan.method == advice.ranking[0])
    if advice.method is None:
        first.notes.append(f"{first.method} ranks first, but was not shown to find more than the source does")
    return first


def check_input(model: Model, source: Checkpoint, takes_text: bool) -> None:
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
    if method == "dynamic" and not model.main.causal and not limits.sentence_modules(source):
        yield "without a modules.json, sentence-transformers cuts text at the old length until max_seq_length is set"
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
        yield "the hub did not answer, so only the files in its cache were copied"
