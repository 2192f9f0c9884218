"""The method that `extend` takes when none is named: one that is useful, and changes no result that the source gave."""

from dataclasses import replace

from posenc.pretrained.describe import methods
from posenc.pretrained.describe.description import Model
from posenc.pretrained.describe.readers import EXTRAPOLATE, REPEAT, Request
from posenc.pretrained.runtime.loading import check_recorded
from posenc.pretrained.source import capping, limits, record
from posenc.pretrained.source.checkpoint import Checkpoint

_SCALED = "short input changes too, and without fine-tuning little of the distant text is used"
#: What is lost by each method.
COSTS = {
    **dict.fromkeys(("yarn", "linear", "ntk", "llama3"), _SCALED),
    "dynamic": "short input stays, but without fine-tuning little of the distant text is used",
    "interpolate": "every position moves, so short input changes too, and the model needs fine-tuning",
    "append": "short input stays, but the new rows are noise until the model is fine-tuned",
    REPEAT: "short input stays, but tokens that are one old length apart share a position",
    EXTRAPOLATE: "only the limits move, and the model has never seen the new positions",
    capping.REROPE: "short input stays, but only posenc loads the result",
    capping.SELF_EXTEND: "input past a quarter of the old length changes, and only posenc loads the result",
    capping.WINDOW: "short input stays, but distant text is not seen, and only posenc loads the result",
}


class NoDefaultError(ValueError):
    """Says why, and lists the choices."""

    def __init__(self, cause: str, choices: list[str]) -> None:
        by_cost = {COSTS[name]: [other for other in choices if COSTS[other] == COSTS[name]] for name in choices}
        listed = " ".join(f"{', '.join(names)}: {cost}." for cost, names in by_cost.items())
        super().__init__(f"no method is both harmless and useful, since {cause}. Give method= one of these. {listed}")


def default_method(model: Model, source: Checkpoint, request: Request, engine: str | None) -> tuple[str | None, str]:
    """The method, or None and the reason why there is none."""
    if not model.text_parts:
        return methods.check_method(model, None), ""
    if recorded := record.summary(source.config):
        if recorded not in (capping.REROPE, capping.WINDOW):
            return None, f"the source's {recorded} would have to change"
        wanted = {recorded}
    else:
        wanted = {part.reader.default_method(part) for part in model.text_parts} - {EXTRAPOLATE}
    if not wanted:
        return EXTRAPOLATE, ""
    if wanted == {REPEAT}:
        return (REPEAT, "") if _is_pooled(model, source) else (None, "its table ends, and its output is not pooled")
    method, *others = wanted
    if others or method not in methods.capping_methods(model):
        return None, "ReRoPE cannot replace its attention" if model.main.causal else "it looks both ways"
    try:
        check_recorded(methods.lengthen(model, source.config, replace(request, method=method)).config)
    except capping.OnlyWindowsError:
        return EXTRAPOLATE, ""
    except ValueError as error:
        return None, str(error)
    if engine not in (None, "transformers"):
        return None, f"{engine} cannot run {method}"
    if limits.sentence_modules(source):
        return None, f"sentence-transformers cannot run {method}"
    return method, ""


def _is_pooled(model: Model, source: Checkpoint) -> bool:
    """Whether it is an encoder that makes one vector of a whole text."""
    classifies = "ForSequenceClassification" in str(source.config.get("architectures"))
    is_encoder = not (model.main.causal or source.config.get("is_decoder") or source.config.get("is_encoder_decoder"))
    return is_encoder and (classifies or "Pooling" in limits.sentence_modules(source))
