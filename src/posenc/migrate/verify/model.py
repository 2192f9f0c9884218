"""What only the model as a whole shows: whether anything tells it where a token is, and whether that was read."""

from collections.abc import Iterator, Sequence

from posenc.migrate.fit.layers import FEWEST_TOKENS, Reading
from posenc.migrate.fit.sites import adds_a_table
from posenc.migrate.probe.attention import Survey, varies
from posenc.migrate.probe.experiments import Experiments
from posenc.migrate.record.events import Attention, Site
from posenc.migrate.report.problems import Problem
from posenc.migrate.report.result import Finding


def model_problems(
    experiments: Experiments, survey: Survey | None, findings: Sequence[Finding], readings: Sequence[Reading]
) -> dict[Problem, str]:
    problems: dict[Problem, str] = {}
    named = {problem for finding in findings for problem in finding.problems}
    named |= {problem for reading in readings for problem in reading.details}
    attention = experiments.attention_across_rows()
    if attention is not None:
        problems["wrong_axis"] = f"{attention or 'the model'} attends across the batch, so change its batch_first"
    elif "wrong_axis" not in named and experiments.rows_differ():
        problems["wrong_axis"] = "equal rows of a batch give different outputs"

    # A learned table may start as zeros, and 16 bits may round a small effect away.
    is_coarse = any(x.is_floating_point() and x.itemsize == 2 for x in experiments.base.outputs)
    may_be_hidden = any(not finding.problems and (finding.kind == "learned" or is_coarse) for finding in findings)
    may_be_hidden |= any(reading.kind != "none" and not reading.details for reading in readings)
    has_none = survey is not None and _has_no_positions(survey, readings)
    lead = experiments.example.lead
    if (has_none or not may_be_hidden) and experiments.is_order_blind():
        problems["order_blind"] = f"these were the tokens of the input of shape {tuple(lead.shape)}"  # type: ignore[union-attr]
    elif has_none and experiments.example.length is None and all(reading.sees_all for reading in readings):
        problems["order_blind"] = "equal patches are equal in every layer, and each sees all the others"
    elif has_none and not problems and not named:
        problems["no_positions"] = "equal tokens get equal queries, keys and scores in every layer"
    elif survey and not problems and not named and (first := _stack_without_positions(survey, readings)):
        problems["no_positions"] = f"equal tokens get equal queries, keys and scores in every layer from {first} on"
    if survey and (dropped := _dropped(survey)):
        what = "rotation" if dropped.turns else "table"
        unused = f"the {what} at {dropped.line or dropped.path} never reaches the output"
        if "no_positions" in problems:
            problems["no_positions"] += f"; {unused}"
        elif not problems and not named:
            problems["constant"] = unused
    return problems


def model_doubts(survey: Survey, findings: Sequence[Finding], readings: Sequence[Reading]) -> Iterator[str]:
    """What matters and was not read, apart from the unexplained findings and layers."""
    trace = survey.real.trace
    if survey.example.lead is None:
        yield "the example holds no tensor; give the tokens as one, or in a list, tuple or dict"
        return
    if not readings:
        yield (
            "no self-attention was seen, as a softmax over products of queries and keys; "
            "give the model that holds the attention, and an example that reaches it"
        )
        return
    read = {site.line for reading in readings for site in reading.sites} | {site.line for site in trace.crossed}
    paths = {site.path for reading in readings for site in reading.sites} | {site.path for site in trace.crossed}
    for site in trace.sites:
        if site.turns and site.is_waves and site in trace.reached and (site.line not in read or site.path not in paths):
            yield f"the rotation in {site.path or 'the model'} at {site.line} reaches no softmax, so it was not read"
            break
    if turned := next((site for site in survey.short.on_values if site.turns), None):
        yield f"the values are turned too, at {turned.line or turned.path}, so the output depends on more than distance"
    is_told = findings or _has_other_means(survey) or any(reading.kind != "none" for reading in readings)
    if not is_told and _tokens_differ(survey):
        yield "equal tokens differ before attention, but no table, rotation, bias or convolution was seen to cause that"


def _has_no_positions(survey: Survey, readings: Sequence[Reading]) -> bool:
    reaching = [reading for reading in readings if reading.attention.mark in survey.short.reached]
    if not reaching or any(reading.kind != "none" for reading in reaching):
        return False
    trace = survey.real.trace
    tables = [site for site in trace.sites if site in trace.reached and site.kind == "table"]
    return not (any(map(_is_a_table, tables)) or _has_other_means(survey) or _tokens_differ(survey))


def _stack_without_positions(survey: Survey, readings: Sequence[Reading]) -> str:
    """The path of its first layer. A decoder may have been forgotten, while its encoder has positions."""
    real = survey.real.trace.attentions
    if len(real) != len(readings) or _has_other_means(survey):
        return ""
    for first in (each for each in real if not each.earlier):
        stack = [n for n, each in enumerate(real) if each is first or first.mark in each.earlier]
        has_table = any(site.kind == "table" and _is_a_table(site) for n in stack for site in real[n].earlier_sites)
        if not has_table and all(readings[n].kind == "none" and not _differ_in(real[n]) for n in stack):
            return first.path or "the model"
    return ""


def _is_a_table(site: Site) -> bool:
    """A trainable one counts even while it is zeros."""
    spans = sum(size >= FEWEST_TOKENS for size in site.operand.shape)
    return spans > 1 if site.is_trainable else adds_a_table(site)


def _has_other_means(survey: Survey) -> bool:
    return survey.real.trace.has_convolution or survey.real.has_recurrence


def _tokens_differ(survey: Survey) -> bool:
    trace = survey.real.trace
    return any(_differ_in(attention) for attention in trace.attentions if attention.mark in trace.reached)


def _differ_in(attention: Attention) -> bool:
    """Whether equal tokens do, in the later part of the sequence, since a model may put its own first and last."""
    if attention.arranged is None or (tokens := attention.arranged.q.shape[1]) < FEWEST_TOKENS:
        return False
    return any(varies(x[:, tokens // 3 : tokens - 1], attention.dtype) for x in attention.arranged[:2])


def _dropped(survey: Survey) -> Site | None:
    """A line that applies positions, and none of whose results is used."""
    trace = survey.real.trace
    sites = [site for site in trace.sites if (site.turns and site.is_waves) or adds_a_table(site)]
    # A tower whose whole result the example does not need has still used its positions.
    in_attention = trace.reached.union(*(each.sites | each.earlier_sites for each in trace.attentions))
    used = {(site.path, site.line) for site in sites if site in in_attention}
    return next((site for site in sites if (site.path, site.line) not in used), None) if trace.attentions else None
