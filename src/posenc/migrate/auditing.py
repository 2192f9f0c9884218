"""`audit`, in five steps: record, probe, fit, verify and report."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from posenc import Encoding, checks
from posenc.migrate.fit.findings import find_modules
from posenc.migrate.fit.layers import Reading, numbers_in, read_layers
from posenc.migrate.probe.attention import Survey, cropped, survey
from posenc.migrate.probe.experiments import Experiments, UnwatchableError
from posenc.migrate.probe.steps import stitched
from posenc.migrate.record.example import Example
from posenc.migrate.record.recorder import Recorder
from posenc.migrate.record.sandbox import all_tensors, tensors_in
from posenc.migrate.report.layers import layer_of
from posenc.migrate.report.result import Audit
from posenc.migrate.verify import decoding
from posenc.migrate.verify.model import model_doubts, model_problems
from posenc.migrate.verify.outcome import Outcome
from posenc.migrate.verify.reference import Side, compare_with_model, compare_with_scheme


def audit(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    batch_dim: int | None = 0,
    run: Callable[[], Any] | None = None,
    reference: nn.Module | None = None,
) -> Audit:
    """Read a model's positions from what it does, and name their faults. It changes nothing, and needs no training.

    Args:
        args: example inputs, as for `model(*args, **kwargs)`. The first ids or embeddings among them are the tokens.
        batch_dim: the batch axis of that input, or None if it has none.
        run: a function of no arguments that drives the model, such as `lambda: model.generate(...)`, to check where
            its decoding puts each token. The tokens that it generates meanwhile mean nothing.
        reference: what the model is a port of: a model that takes the same inputs, or a posenc scheme for every layer.

    Examples:
        >>> import posenc
        >>> model = nn.Sequential(nn.Embedding(9, 8), posenc.attach(nn.TransformerEncoderLayer(8, 2), posenc.Rotary(4)))
        >>> found = audit(model, (torch.randint(9, (5, 2)),), batch_dim=1)
        >>> found.verdict, found.layers[0].encoding
        ('sound', Rotary(head_dim=4))
    """
    if run is not None and not callable(run):
        raise TypeError(f"run must be a function, such as lambda: model.generate(x), but got {checks.describe(run)}")
    if reference is not None and not isinstance(reference, Encoding):
        _check_model("reference", reference)
    try:
        return audit_of(experiments_on(model, args, kwargs, batch_dim), run, reference)
    except UnwatchableError as error:
        return Audit((), doubts=(str(error),))


def experiments_on(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, batch_dim: int | None) -> Experiments:
    _check_model("model", model)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of example inputs, such as (x,), but got {checks.describe(args)}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict of example inputs, but got {checks.describe(kwargs)}")
    if any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
        raise ValueError("the example is on the meta device, so it has no values; give a real one")
    batch_dim = None if batch_dim is None else checks.integer("batch_dim", batch_dim, 0)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UnwatchableError("the model holds TorchScript, which cannot be watched; pass the original nn.Module")
    return Experiments(model, Example.of(model, (tuple(args), dict(kwargs or {})), batch_dim))


def audit_of(
    experiments: Experiments, run: Callable[[], Any] | None = None, reference: nn.Module | None = None
) -> Audit:
    recorder = experiments.recorder
    try:
        surveyed = survey(recorder, experiments.example)
    except Exception as error:
        findings = find_modules(experiments, None)
        doubt = f"its attention could not be watched, since the model then raised {type(error).__name__}: {error}"
        return Audit(findings, model_problems(experiments, None, findings, ()), doubts=(doubt,))

    findings = find_modules(experiments, surveyed)
    attentions = surveyed.short.attentions
    if run is not None and experiments.example.length == 1:
        attentions = stitched(recorder, run, surveyed)
    readings = read_layers(surveyed, attentions, numbers_in(recorder.model))

    problems = model_problems(experiments, surveyed, findings, readings)
    doubts = list(model_doubts(surveyed, findings, readings))
    if run is not None and readings:
        decoded = decoding.check_decoding(recorder, run, surveyed, readings)
        problems |= {"cache_positions": decoded.problem} if decoded.problem else {}
        doubts.append(decoded.doubt)
    if reference is not None and readings:
        compared = _compare(experiments, surveyed, readings, reference)
        problems |= {"differs": compared.problem} if compared.problem else {}
        doubts.append(compared.doubt)
    return Audit(findings, problems, layers=tuple(map(layer_of, readings)), doubts=tuple(filter(None, doubts)))


def _compare(experiments: Experiments, surveyed: Survey, readings: list[Reading], reference: nn.Module) -> Outcome:
    if isinstance(reference, Encoding):
        return compare_with_scheme(surveyed, readings, reference)
    try:
        recorder, example = Recorder(reference), experiments.short.with_variety()
        other = survey(recorder, experiments.example)
        here, there = (each.run(example, flow={"on_attention": cropped}) for each in (experiments.recorder, recorder))
    except Exception as error:
        return Outcome(doubt=f"the reference raised {type(error).__name__} on the example, while watched: {error}")
    theirs = read_layers(other, other.short.attentions, ())
    return compare_with_model(Side(surveyed, readings, here.trace), Side(other, theirs, there.trace))


def _check_model(name: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, but got {checks.describe(model)}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError(f"the {name} has lazy layers, which a run would initialise; call it once first")
    if any(tensor.is_meta for tensor in all_tensors(model).values()):
        raise ValueError(f"the {name} is on the meta device, so it has no values; load it first")
