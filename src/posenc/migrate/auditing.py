"""Finding a model's position modules, and what is wrong with them."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from posenc import Additive, Encoding, RotaryBase, checks
from posenc.identify import with_options
from posenc.migrate.fit.tables import Fit, fit_module, stored_identity
from posenc.migrate.form import Form
from posenc.migrate.probe.experiments import Experiments, batch_axes
from posenc.migrate.record.recorder import Call
from posenc.migrate.record.sandbox import all_tensors, joined, own_tensors, tensors_in
from posenc.migrate.replacement import Replacement
from posenc.migrate.report import wording
from posenc.migrate.report.audit import Audit, Convention, Finding, Problem

_NOT_ALONE = "This table stays, since replace swaps only modules that do nothing but add or return such a table."
_BASE_100 = "Base 100 is also what base 10000 gives if the exponent is k/d and not 2k/d. Check that it is meant."


def audit(
    model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None, *, batch_dim: int | None = 0
) -> Audit:
    """Find a model's position modules by what they do, and name their faults. It changes nothing.

    It runs the model several times in eval mode, and holds one copy of the weights on the CPU meanwhile.

    Args:
        args: example inputs, as for `model(*args, **kwargs)`. The first ids or embeddings among them are the tokens.
        batch_dim: the batch axis of that input, or None if it has none.

    Examples:
        >>> import posenc
        >>> model = nn.Sequential(nn.Embedding(9, 8), posenc.Sinusoidal(8, seq_dim=0))
        >>> audit(model, (torch.randint(9, (2, 5)),)).problems
        ('wrong_axis', 'order_blind')
    """
    return audit_of(experiments_on(model, args, kwargs, batch_dim))


def experiments_on(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, batch_dim: int | None) -> Experiments:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {checks.describe(model)}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of example inputs, such as (x,), but got {checks.describe(args)}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict of example inputs, but got {checks.describe(kwargs)}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("the model holds TorchScript, whose modules cannot be watched; pass the original nn.Module")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy layers, which a run would initialise; call it once first")
    if any(tensor.is_meta for tensor in (*all_tensors(model).values(), *tensors_in((args, kwargs)))):
        raise ValueError("the model or its example is on the meta device, so it has no values; load it first")
    batch_dim = None if batch_dim is None else checks.integer("batch_dim", batch_dim, 0)
    return Experiments(model, (tuple(args), dict(kwargs or {})), batch_dim)


def audit_of(experiments: Experiments) -> Audit:
    findings = _Search(experiments).within("", experiments.recorder.model)
    problems: dict[Problem, str] = {}
    attention = experiments.attention_across_rows()
    if attention is not None:
        problems["wrong_axis"] = f"{attention or 'the model'} attends across the batch, so change its batch_first"
    elif not any("wrong_axis" in finding.problems for finding in findings) and experiments.rows_differ():
        problems["wrong_axis"] = "equal rows of a batch give different outputs"
    # A learned table may start as zeros, and 16 bits may round a small effect away.
    is_coarse = any(x.is_floating_point() and x.itemsize == 2 for x in experiments.base.outputs)
    may_be_hidden = any(not finding.problems and (finding.kind == "learned" or is_coarse) for finding in findings)
    if not may_be_hidden and experiments.is_order_blind():
        problems["order_blind"] = f"these were the tokens of the input of shape {tuple(experiments.lead.shape)}"  # type: ignore[union-attr]
    return Audit(tuple(findings), problems)


class _Search:
    def __init__(self, experiments: Experiments) -> None:
        self.experiments, self.base = experiments, experiments.base
        self.model = experiments.recorder.model
        self.paths = {module: path for path, module in self.model.named_modules()}
        self.saved = self.model.state_dict(keep_vars=True)

    def within(self, path: str, module: nn.Module) -> list[Finding]:
        """The innermost modules that explain themselves, except that a lookup table yields to its owner."""
        if isinstance(module, (Encoding, Replacement)):
            return [self.own(path, module)]
        children = [(joined(path, name), child) for name, child in module.named_children()]
        inner = [found for at, child in children if self.paths[child] == at for found in self.within(at, child)]
        lookups = {at for at, child in children if isinstance(child, nn.Embedding)}
        calls = self.base.calls.get(path)
        may_own = not inner or (path and all(finding.path in lookups for finding in inner))
        fit = fit_module(module, calls) if calls and may_own else None
        if fit and (fit.kind != "unexplained" or fit.details):
            return [self.finding(path, module, fit)]
        if isinstance(module, nn.Embedding) and self.is_given_a_count(path):
            fit = Fit("learned", max_length=module.num_embeddings)
            fit.keep_sample(module.weight)
            return [self.finding(path, module, fit)]
        tables = list(self.tables(path, module))
        if fit and not inner:
            return [self.finding(path, module, _merged(fit, [table for _, table in tables]))]
        if not inner and not tables and len(self.base.waves.get(path, ())) == 2:
            return [
                self.finding(path, module, Fit("unexplained", reason="it computes sines and cosines among other work"))
            ]
        return [self.table_finding(at, module, table) for at, table in tables] + inner

    def own(self, path: str, module: Encoding | Replacement) -> Finding:
        fit = Fit("posenc", sample=module.sinusoid if isinstance(module, Replacement) else module)
        if isinstance(module, Replacement):
            fit.form = module._form
        elif (
            isinstance(module, (Additive, RotaryBase))
            and module.axes is None
            and self.counts_rows(path, module.seq_dim)
        ):
            fit.details["wrong_axis"] = ""
        return self.finding(path, module, fit)

    def tables(self, path: str, module: nn.Module) -> Iterator[tuple[str, Fit]]:
        """The module's own tensors that are sinusoids, or are trained and added along the tokens."""
        for name, tensor in own_tensors(module).items():
            at = joined(path, name)
            additions = self.base.additions.get(at, [])
            spans = [[axis for axis in range(2) if addition.rows[axis] > 1] for addition in additions]
            found = None if tensor.requires_grad or isinstance(module, nn.Linear) else stored_identity(tensor)
            if found is None and not (isinstance(tensor, nn.Parameter) and any(spans)):
                continue
            fit = Fit("sinusoid" if found else "learned", max_length=tensor.numel() // tensor.shape[-1])
            fit.keep_sample(tensor.reshape(-1, tensor.shape[-1]))
            if found:
                fit.sinusoid = found.sinusoid(tensor.squeeze().shape[-1])
                fit.details |= {"wrong_frequencies": found.formula} if found.formula else {}
                fit.error = None if found.formula else found.residual
            other = self.experiments.other_batch if additions else None
            for before, after, span in zip(
                additions, other.additions.get(at, []) if other else [], spans, strict=False
            ):
                batch = batch_axes(before.x, after.x)
                if batch and batch[0] < 2 and before.x.shape[1 - batch[0]] > 1 and 1 - batch[0] not in span:
                    fit.details["wrong_axis" if after.rows[batch[0]] > 1 else "constant"] = ""
            yield at, fit

    def finding(self, path: str, module: nn.Module, fit: Fit) -> Finding:
        form, sinusoid, details = fit.form, fit.sinusoid, dict(fit.details)
        meant = sinusoid
        if self.is_on_the_wrong_axis(path, module, form):
            details = {"wrong_axis": ""} | details  # type: ignore[assignment]
            if form and sinusoid and form.seq_axis is not None:
                form = form._replace(seq_axis=-2 if form.seq_axis == 0 else 0)
                meant = with_options(sinusoid, seq_dim=form.seq_axis)
        replacement = None if details else fit.replacement
        notes = [f"{fit.reason[0].upper()}{fit.reason[1:]}."] if fit.reason else []
        notes += [wording.in_words(fit.form)] if fit.form and fit.kind != "unexplained" else []
        notes += [_BASE_100] if sinusoid and sinusoid.base == 100 else []
        notes += _lost_methods(module) if replacement is not None else []
        python = wording.in_python(form, meant, fit.dropout) if meant and fit.kind == "sinusoid" else None
        return Finding(
            path=path,
            class_name=type(module).__name__,
            kind=fit.kind,
            problems=tuple(details),
            replacement=replacement,
            python=self.learned_python(path, module) if fit.kind == "learned" else python,
            convention=self.convention(path, fit),
            error=fit.error,
            max_length=fit.max_length,
            checkpoint_bytes=sum(
                tensor.nbytes for tensor in module.state_dict().values() if isinstance(tensor, Tensor)
            ),
            notes=tuple(filter(None, notes)),
            details=details,
            sample=fit.sample,
        )

    def table_finding(self, path: str, owner: nn.Module, fit: Fit) -> Finding:
        return Finding(
            path=path,
            class_name=f"a tensor of {type(owner).__name__}",
            kind=fit.kind,
            problems=tuple(fit.details),
            python=wording.in_python(None, fit.sinusoid, 0.0) + f".table({fit.max_length})" if fit.sinusoid else None,
            convention=self.convention(path, fit),
            error=fit.error,
            max_length=fit.max_length,
            checkpoint_bytes=self.saved[path].nbytes if path in self.saved else 0,
            notes=(_NOT_ALONE,) if fit.sinusoid else (),
            details=fit.details,
            sample=fit.sample,
        )

    def convention(self, path: str, fit: Fit) -> Convention | None:
        if fit.sinusoid is None:
            return None
        axis = fit.form.seq_axis if fit.form else None
        axis = None if axis is None else axis % self.base.calls[path][0].first.ndim
        options = {name: getattr(fit.sinusoid, name) for name in ("dim", "base", "layout", "freq_shift", "start")}
        return Convention(**options, input_scale=fit.sinusoid.input_scale, axis=axis, dropout=fit.dropout)

    def learned_python(self, path: str, module: nn.Module) -> str:
        name, weight = max(module.named_parameters(), key=lambda item: item[1].numel())
        table = f"model.get_parameter({joined(path, name)!r}){'.squeeze()' * (weight.ndim > 2)}"
        return f"posenc.Learned.from_weight({table})"

    def pairs(self, path: str) -> Iterator[tuple[Call, Call]]:
        """Each call of a module, with the same call in a run whose batch differs."""
        other = self.experiments.other_batch
        return zip(self.base.calls.get(path, []), other.calls.get(path, []) if other else [], strict=False)

    def is_on_the_wrong_axis(self, path: str, module: nn.Module, form: Form | None) -> bool:
        if isinstance(module, nn.Embedding) or (form and form.main == "positions"):
            return any(
                _counts_along(after.first, batch_axes(before.first, after.first)) for before, after in self.pairs(path)
            )
        if form and form.main == "length":
            return any(before.first != after.first for before, after in self.pairs(path))
        return bool(form and form.seq_axis is not None and self.counts_rows(path, form.seq_axis))

    def counts_rows(self, path: str, seq_axis: int) -> bool:
        """Whether a module that is given no positions counts along an axis that follows the batch."""
        return any(
            batch_axes(before.first, after.first) == [seq_axis % before.first.ndim]
            for before, after in self.pairs(path)
            if not any(x.ndim and x.dtype != torch.bool for x in tensors_in(tuple(before))[1:])
        )

    def is_given_a_count(self, path: str) -> bool:
        """Whether an `nn.Embedding` looks up 0, 1, 2, … whatever the tokens are."""
        calls = self.base.calls.get(path)
        ids = calls[0].first if calls else None
        if not isinstance(ids, Tensor) or not _counts_along(ids, list(range(ids.ndim))):
            return False
        other = self.experiments.other_tokens
        return other is None or all(torch.equal(call.first, ids) for call in other.calls.get(path, [])[:1])


def _counts_along(ids: Any, axes: list[int]) -> bool:
    return any(ids.shape[axis] > 1 and bool((ids.diff(dim=axis) == 1).all()) for axis in axes)


def _merged(fit: Fit, tables: list[Fit]) -> Fit:
    """An unexplained module's tables may still show a convention, or a fault."""
    for table in tables:
        fit.sinusoid, fit.max_length = fit.sinusoid or table.sinusoid, fit.max_length or table.max_length
        fit.details |= table.details
        fit.sample = table.sample if fit.sample is None else fit.sample
    return fit


def _lost_methods(module: nn.Module) -> list[str]:
    methods = [name for name, _ in inspect.getmembers(type(module), inspect.isfunction)]
    lost = [name for name in methods if not name.startswith("_") and not hasattr(Replacement, name)]
    return (
        [f"A replacement lacks its methods {', '.join(lost)}."] if lost and not isinstance(module, nn.Embedding) else []
    )
